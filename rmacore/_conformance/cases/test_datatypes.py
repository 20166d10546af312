"""Typed transfers: any layout to any other, the gaps untouched, and bad input refused."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import rmacore as rma
from rmacore import Datatype
from rmacore._conformance.helpers import own, read, write
from rmacore._conformance.typemaps import Recipe, build, listing, random_recipe

ROOM = 2**13
GAP = 0xEE


class Placed(NamedTuple):
    """Arguments of ``typed`` that fit in ``ROOM`` bytes, and the bytes that they name."""

    arguments: tuple
    where: np.ndarray

    @property
    def overlaps(self):
        return np.unique(self.where).size < self.where.size


def place(recipe, count):
    offsets = listing(recipe).byte_offsets(count)
    if not 0 < offsets.size < ROOM or np.ptp(offsets) + 5 >= ROOM:
        return None
    origin = 5 + max(0, -int(offsets.min()))
    fits = origin + offsets.max() < ROOM
    return Placed((build(recipe), count, origin), origin + offsets) if fits else None


def related(rng, mixed):
    """Two layouts of one sequence of basic types. The second names no byte twice."""
    while True:
        if mixed:
            one = random_recipe(rng, 3)
            dtypes = [dtype for _, dtype in listing(one).entries]
            slots = (17 * rng.permutation(len(dtypes))).tolist()
            pair = [(one, 2), (Recipe("struct", ([1] * len(dtypes), slots, dtypes)), 2)]
        else:
            basics = [rng.choice(["u1", "i2", "f8"])]
            one, other = random_recipe(rng, 3, basics), random_recipe(rng, 2, basics)
            m, n = len(listing(one).entries), len(listing(other).entries)
            pair = [(one, n // (math.gcd(m, n) or 1)), (other, m // (math.gcd(m, n) or 1))]
        source, target = (place(*pair[i]) for i in rng.permutation(2))
        if source and target and not target.overlaps:
            return source, target


def data_of(rank):
    return np.random.default_rng(rank).integers(0, GAP, ROOM, dtype="u1")


def landed(values, where):
    expected = np.full(ROOM, GAP, "u1")
    expected[where] = values
    return expected


def neighbours(team):
    return (team.rank - 1) % team.size, (team.rank + 1) % team.size


@pytest.mark.parametrize("mixed", [False, True], ids=["one type", "mixed types"])
def test_put_between_two_related_types(team, rng, mixed):
    window, arrived, (left, right) = team.window(ROOM, "u1"), team.flag(), neighbours(team)
    data = own(team, data_of(team.rank))
    for trial in range(15):
        source, target = related(rng, mixed)
        write(window, GAP)
        team.barrier()
        region = rma.typed(window.at(right), *target.arguments)
        region.put(rma.typed(data, *source.arguments), flag=arrived)
        arrived.wait(trial + 1)
        expected = landed(data_of(left)[source.where], target.where)
        assert np.array_equal(read(window), expected), (source.arguments, target.arguments)


@pytest.mark.parametrize("mixed", [False, True], ids=["one type", "mixed types"])
def test_get_between_two_related_types(team, rng, mixed):
    window, (_, right) = team.window(ROOM, "u1"), neighbours(team)
    write(window, data_of(team.rank))
    team.barrier()
    for _ in range(10):
        source, target = related(rng, mixed)
        out = own(team, np.full(ROOM, GAP, "u1"))
        rma.typed(window.at(right), *source.arguments).get(rma.typed(out, *target.arguments))
        expected = landed(data_of(right)[source.where], target.where)
        assert np.array_equal(read(out), expected), (source.arguments, target.arguments)


def test_put_sametype(team, rng):
    window, (left, right) = team.window(ROOM, "u1"), neighbours(team)
    arrived, done, data = team.flag(), team.flag(), own(team, data_of(team.rank))
    for trial in range(10):
        # The source has no offset of its own, so the datatype itself starts past the origin.
        _, (arguments, where) = related(rng, mixed=trial % 2)
        datatype, count, origin = arguments
        moved = Datatype.hindexed([1], [origin - 3], datatype)
        moved = Datatype.resized(moved, 0, datatype.extent)
        write(window, GAP)
        team.barrier()
        window.put_sametype(
            data, count, moved, target_offset=3, rank=right, local_flag=done, flag=arrived
        )
        done.wait(trial + 1)
        arrived.wait(trial + 1)
        assert np.array_equal(read(window), landed(data_of(left)[where - 3], where)), moved


@pytest.mark.parametrize("axis", range(3))
def test_put_sametype_moves_a_face_of_a_cube_on_a_stream(team, axis):
    shape, (left, right) = (4, 5, 6), neighbours(team)
    window, arrived, stream = team.window(shape, "f8"), team.flag(), team.stream()
    cube = np.arange(1.0, 121).reshape(shape)
    face = Datatype.subarray(shape, [*shape[:axis], 1, *shape[axis + 1 :]], [0, 0, 0], "f8")
    far = (shape[axis] - 1) * cube.strides[axis]
    source = own(team, cube + 1000 * team.rank)
    window.put_sametype(source, 1, face, target_offset=far, rank=right, flag=arrived, stream=stream)
    arrived.wait(1)
    expected = np.zeros(shape)
    np.moveaxis(expected, axis, 0)[-1] = cube.take(0, axis) + 1000 * left
    assert np.array_equal(read(window), expected)
    stream.synchronize()


def test_contiguous_to_general_and_back(team):
    general, flat = team.window((4, 6), "i4"), team.window(10, "i4")
    arrived, returned, (left, right) = team.flag(), team.flag(), neighbours(team)
    columns = Datatype.resized(Datatype.vector(4, 1, 6, "i4"), 0, -8)
    values = np.arange(1, 9, dtype="i4")

    region = rma.typed(general.at(right), columns, 2, 16)
    region.put(own(team, values + 100 * team.rank), flag=arrived)
    arrived.wait(1)
    expected = np.zeros((4, 6), "i4")
    expected[:, 4:1:-2] = (values + 100 * left).reshape(2, 4).T
    assert np.array_equal(read(general), expected)

    flat.at(left)[1:9].put(rma.typed(general.local, columns, 2, 16), flag=returned)
    returned.wait(1)
    assert read(flat).tolist() == [0, *(values + 100 * team.rank), 0]


def test_a_long_irregular_transfer_resumes_where_it_stopped(team, rng):
    """Larger than a staging buffer, with runs that straddle any boundary."""
    count, (left, right) = 40_000, neighbours(team)
    window, arrived = team.window(count * 16, "f8"), team.flag()
    lengths, starts = rng.integers(1, 16, count), 16 * rng.permutation(count)
    total = int(lengths.sum())
    source = rma.typed(
        own(team, np.arange(2.0 * total) + team.rank), Datatype.vector(total, 1, 2, "f8")
    )
    rma.typed(window.at(right), Datatype.indexed(lengths, starts, "f8")).put(source, flag=arrived)
    arrived.wait(1)
    expected = np.zeros(count * 16)
    where = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(total)
    expected[where] = 2.0 * np.arange(total) + left
    assert np.array_equal(read(window), expected)


def test_an_empty_typed_put_raises_its_flags(team):
    window, arrived, done = team.window(1, "f8"), team.flag(), team.flag()
    data, (_, right) = own(team, np.ones(1)), neighbours(team)
    for count, datatype in (0, Datatype.contiguous(9, "f8")), (3, Datatype.vector(0, 1, 2, "f8")):
        window.put_sametype(data, count, datatype, rank=right, flag=arrived, local_flag=done)
    rma.wait_all([(arrived, 2), (done, 2)])
    assert read(window).tolist() == [0]


def test_a_typed_source_may_overlap_its_target(team):
    window = team.window(9, "i8")
    write(window, np.arange(9))
    odd = Datatype.vector(4, 1, 2, "i8")
    rma.typed(window.at(team.rank), odd, 1, 16).put(rma.typed(window.local, odd))
    team.flush()
    assert read(window).tolist() == [0, 1, 0, 3, 2, 5, 4, 7, 6]


def test_typed_transfers_in_a_schedule(team, rng):
    window, (left, right) = team.window(ROOM, "u1"), neighbours(team)
    data, (source, target) = own(team, data_of(team.rank)), related(rng, mixed=True)
    write(window, GAP)
    pair = rma.typed(data, *source.arguments), rma.typed(window.at(right), *target.arguments)
    plan = rma.plan_exchange(team, [pair])
    for run in range(2):
        write(data, data_of(team.rank + run))
        plan.run()
        assert np.array_equal(read(window), landed(data_of(left + run)[source.where], target.where))


@pytest.mark.needs("host_memory")
def test_structured_elements_match_their_fields_and_keep_their_padding(team):
    padded, (left, right) = np.dtype("i1,f8", align=True), neighbours(team)
    window, arrived = team.window(3, padded), team.flag()
    window.local.view("u1")[:] = GAP
    team.barrier()
    packed = np.array([(i, i + team.rank) for i in range(3)], "i1,f8")
    fields = Datatype.resized(Datatype.struct([1, 1], [0, 1], ["i1", "f8"]), 0, 9)
    window.at(right).put(rma.typed(packed, fields, 3), flag=arrived)
    arrived.wait(1)
    assert window.local.tolist() == [(i, i + left) for i in range(3)]
    assert (window.local.view("u1").reshape(3, 16)[:, 1:8] == GAP).all()


def test_pack_and_unpack(team, rng):
    data = data_of(team.rank)
    for trial in range(10):
        source, target = related(rng, mixed=trial % 2)
        packed = rma.pack(rma.typed(data, *source.arguments))
        assert packed.dtype == np.uint8
        assert np.array_equal(packed, data[source.where]), source.arguments
        out = np.full(ROOM, GAP, "u1")
        rma.unpack(packed, rma.typed(out, *target.arguments))
        assert np.array_equal(out, landed(packed, target.where)), target.arguments


def test_a_target_is_refused_exactly_if_its_entries_overlap(team, rng):
    window, outcomes = team.window(ROOM, "u1"), []
    while min(outcomes.count(True), outcomes.count(False)) < 12:
        target = place(random_recipe(rng, 3, ["u1"], grain=4), 2)
        if not target:
            continue
        source = own(team, data_of(0)[: target.where.size])
        write(window, GAP)
        outcomes.append(target.overlaps)
        try:
            rma.typed(window.at(team.rank), *target.arguments).put(source)
        except ValueError:
            assert target.overlaps, target.arguments
            assert (read(window) == GAP).all()
        else:
            assert not target.overlaps, target.arguments
            team.flush()


def doubles(count, stride=1):
    return Datatype.vector(count, 1, stride, "f8")


def refusals(window, rank, data, flag):
    """What must be refused, given 8 doubles on each side: the error, its words, and the call."""
    there, typed = window.at(rank), rma.typed
    integers, big_endian = Datatype.contiguous(2, "i8"), Datatype.contiguous(2, ">f8")
    frozen = np.frombuffer(bytes(64))
    pair, swapped = (
        Datatype.struct([1, 1], [0, 8], types) for types in (("f8", "i8"), ("i8", "f8"))
    )

    def put(target, source):
        target.put(source, flag=flag)

    def sametype(count, datatype, offset=0, to=rank):
        window.put_sametype(data, count, datatype, target_offset=offset, rank=to, flag=flag)

    def unpack(nbytes, out, datatype):
        rma.unpack(np.ones(nbytes, "u1"), typed(out, datatype))

    types, twice = "basic types", "overlap|twice|more than once"
    return [
        (TypeError, types, lambda: put(typed(there, doubles(2)), typed(data, integers))),
        (TypeError, types, lambda: put(typed(there, doubles(2)), typed(data, big_endian))),
        (TypeError, types, lambda: put(typed(there, pair, 2), typed(data, swapped, 2))),
        (TypeError, types, lambda: put(there[:2], typed(data, pair))),
        (TypeError, types, lambda: put(typed(there, pair), data[:2])),
        (TypeError, types, lambda: typed(there, pair).get(typed(data, swapped), flag=flag)),
        (ValueError, "3 x float64", lambda: put(typed(there, doubles(2)), typed(data, doubles(3)))),
        (ValueError, "3 x float64", lambda: put(typed(there, doubles(3)), data[:2])),
        (ValueError, twice, lambda: put(typed(there, doubles(2, 0)), data[:2])),
        (ValueError, twice, lambda: sametype(1, Datatype.hvector(2, 1, 7, "f8"))),
        (ValueError, twice, lambda: sametype(1, Datatype.indexed([2, 1], [3, 4], "f8"))),
        (ValueError, twice, lambda: sametype(3, Datatype.resized(doubles(2, 2), 0, 8))),
        (ValueError, twice, lambda: there[:2].get(typed(data, doubles(2, 0)), flag=flag)),
        (ValueError, twice, lambda: unpack(16, np.zeros(2), doubles(2, 0))),
        (IndexError, "outside", lambda: put(typed(there, doubles(2, 8)), data[:2])),
        (IndexError, "outside", lambda: put(typed(there, doubles(2, -1)), data[:2])),
        (IndexError, "outside", lambda: put(typed(there, doubles(8), 1, 1), data)),
        (IndexError, "outside", lambda: put(there[:2], typed(data, doubles(2, 8)))),
        (IndexError, "outside", lambda: put(there[:2], typed(data, doubles(2, -1), 1, 7))),
        (IndexError, "outside", lambda: there[:2].get(typed(data, doubles(1), 2, 56), flag=flag)),
        (IndexError, "outside", lambda: sametype(9, doubles(1))),
        (IndexError, "outside", lambda: sametype(8, doubles(1), 8)),
        (IndexError, "outside", lambda: sametype(1, doubles(1), -8)),
        (IndexError, "rank", lambda: sametype(1, doubles(1), to=-1)),
        (ValueError, "overflow", lambda: sametype(2**61, doubles(1))),
        (ValueError, "overflow", lambda: sametype(5, Datatype.resized("f8", 0, 2**62 - 8))),
        (ValueError, "overflow", lambda: sametype(1, doubles(1), 2**64)),
        (ValueError, "count", lambda: sametype(-1, doubles(1))),
        (TypeError, "integer", lambda: sametype(1.0, doubles(1))),
        (ValueError, "contiguous", lambda: put(there[:2], typed(data[::2], doubles(2)))),
        (ValueError, "read-only", lambda: there.get(frozen, flag=flag)),
        (ValueError, "read-only", lambda: there.get(typed(frozen, doubles(8)), flag=flag)),
        (ValueError, "read-only", lambda: unpack(64, frozen, doubles(8))),
        (ValueError, "15", lambda: unpack(15, np.zeros(2), doubles(2))),
    ]


def test_bad_input_is_refused_by_name_with_nothing_written(team):
    window, flag, (_, right) = team.window(8, "f8"), team.flag(), neighbours(team)
    data = own(team, np.arange(1.0, 9))
    for error, words, call in refusals(window, right, data, flag):
        with pytest.raises(error, match=words):
            call()
    team.barrier()
    assert (read(window).tolist(), flag.value) == ([0] * 8, 0)
    assert read(data).tolist() == list(range(1, 9))


def test_bounds_are_those_of_the_targets_own_part(team):
    window, arrived = team.window(team.rank + 1, "f8"), team.flag()
    data, (_, right) = own(team, np.ones(team.size + 1)), neighbours(team)
    with pytest.raises(IndexError, match="outside"):
        window.put_sametype(data, right + 2, doubles(1), rank=right)
    # Only the data must fit: the extent of the last copy may reach past the end.
    wide = Datatype.resized(doubles(right + 1), -64, 1024)
    window.put_sametype(data, 1, wide, rank=right, flag=arrived)
    arrived.wait(1)
    assert read(window).all()
