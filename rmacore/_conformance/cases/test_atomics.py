"""``accumulate``, ``fetch_add``, ``swap``, ``compare_swap``, and schedules that reduce."""

import itertools
import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read, write

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
NUMBERS = ["f8", "i4", "u1", "c16", "f4", "i8", "u4", "u8", "i1", "i2", "u2", "f2", "c8"]
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
ALL_UFUNCS = {**UFUNCS, "prod": np.multiply, **BITWISE}
WORDS = ["i4", "u4", "i8", "u8"]
HOST_ONLY = pytest.mark.needs("host_memory")


@pytest.mark.parametrize(
    "dtype",
    [*NUMBERS, "?", *(pytest.param(name, marks=HOST_ONLY) for name in ("bfloat16", "m8[s]"))],
)
def test_accumulate_is_what_numpy_does(team, rng, dtype):
    window, arrived = team.window((5, 6), dtype), team.flag()
    left, right, count = (team.rank - 1) % team.size, (team.rank + 1) % team.size, 0
    indices = [
        ...,
        np.s_[::-2, 1::2],
        np.s_[3, 4],
        np.s_[[4, 0, 4, 4]],
        np.s_[[1, 1, 3], [2, 2, 0]],
    ]

    def numbers(*shape):
        values = rng.integers(-20, 20, (team.size, *shape))
        if dtype == "?":
            return values > 0
        if op == "prod" and window.dtype.kind not in "iu":
            values = rng.choice([-2, -1, 1, 2], values.shape)  # No product of these is rounded.
        return (values * (1 + 2j) if dtype[0] == "c" else values).astype(window.dtype)

    ops = {"c": ["sum", "prod"], "m": UFUNCS, **dict.fromkeys("fV", (*UFUNCS, "prod"))}
    for op in ops.get(window.dtype.kind, ALL_UFUNCS):
        expected = numbers(5, 6)[team.rank]
        write(window, expected)
        team.barrier()
        for index in indices:
            values = numbers(*expected[index].shape)
            source, atomic = own(team, values[team.rank]), bool(rng.integers(2))
            window.at(right)[index].accumulate(source, op, flag=arrived, atomic=atomic)
            team.flush()
            places = np.arange(30).reshape(5, 6)[index]
            ALL_UFUNCS[op].at(expected.reshape(-1), places, values[left])
        count += len(indices)
        arrived.wait(count)
        assert np.array_equal(read(window), expected), op


def test_accumulate_broadcasts_and_counts_repeats(team):
    window, arrived, done = team.window((3, 2), "i8"), team.flag(), team.flag()
    region = window.at(0)[[2, 0, 2, 2]]
    region.accumulate(1)
    region.accumulate(own(team, np.array([10, 100])), local_flag=done)
    window.at(0)[:0].accumulate(1, flag=arrived, local_flag=done)
    done.wait(2)
    if team.rank == 0:
        arrived.wait(team.size)
        assert np.array_equal(read(window), team.size * np.array([[11, 101], [0, 0], [33, 303]]))


@pytest.mark.parametrize("op", ["min", "max"])
def test_min_and_max_keep_a_nan_from_either_side(team, op):
    window = team.window(3, "f8")
    write(window, [np.nan, 1, 1])
    team.barrier()
    window.at(0).accumulate(own(team, np.array([1, np.nan, 1])), op)
    team.barrier()
    assert np.isnan(read(window)).tolist() == [True, team.rank == 0, False]


def test_accumulate_between_datatypes(team):
    window = team.window(8, "f8")
    twice = rma.Datatype.indexed([2, 2], [5, 4], "f8")
    source = rma.typed(own(team, np.arange(8.0)), rma.Datatype.vector(4, 1, 2, "f8"), 1, 8)
    rma.typed(window.at(0), twice).accumulate(source)
    team.barrier()
    expected = np.array([0, 0, 0, 0, 5, 1 + 7, 3, 0]) * team.size * (team.rank == 0)
    assert np.array_equal(read(window), expected)


def test_accumulate_reads_an_overlapping_source_first(team):
    window = team.window(50, "i8")
    write(window, 1)
    window.at(team.rank)[1:].accumulate(window.local[:-1])
    team.flush()
    assert read(window).tolist() == [1] + [2] * 49


@pytest.mark.parametrize("dtype", ["f8", "i4", "f4", "i8"])
def test_concurrent_accumulates_lose_nothing(team, dtype):
    window, ones, rounds = team.window(2000, dtype), own(team, np.ones(2000, dtype)), 40
    region = window.at(0)
    team.barrier()
    for _ in range(rounds):
        region.accumulate(ones)
    team.barrier()
    assert (read(window) == rounds * team.size * (team.rank == 0)).all()


@pytest.mark.parametrize(
    ("op", "dtype", "operand"), [("prod", "u8", 3), ("xor", "i4", 5), ("prod", "c8", 1j)]
)
def test_concurrent_products_and_bit_flips_lose_nothing(team, op, dtype, operand):
    window, stream, rounds = filled(team, np.ones(3, dtype)), team.stream(), 7
    for turn in range(rounds):
        window.at(0).accumulate(operand, op, stream=stream if turn % 2 else None)
    stream.synchronize()
    team.barrier()
    terms = np.array([1] + [operand] * rounds * team.size * (team.rank == 0), dtype)
    assert (read(window) == ALL_UFUNCS[op].reduce(terms, dtype=dtype)).all()


@HOST_ONLY
@pytest.mark.parametrize("op", UFUNCS)
def test_not_a_time_wins_from_either_side(team, op):
    window = filled(team, np.array(["NaT", 1, 1], "m8[s]"))
    window.at(0).accumulate(np.array([1, "NaT", 1], "m8[s]"), op)
    team.barrier()
    assert np.isnat(read(window)).tolist() == [True, team.rank == 0, False]


@pytest.mark.parametrize("dtype", WORDS)
def test_fetch_add_hands_out_each_number_once(team, dtype):
    window, rounds = team.window(4, dtype), 40
    # Two 32-bit words share 8 bytes, which a wider atomic must not mix up.
    first, second = window.at(0)[0], window.at(0)[1]
    team.barrier()
    tickets = [(first.fetch_add(1), second.fetch_add(3)) for _ in range(rounds)]
    assert tickets == sorted(tickets)
    ones, threes = zip(*(pair for each in team.allgather(tickets) for pair in each), strict=True)
    assert sorted(ones) == list(range(rounds * team.size))
    assert sorted(threes) == list(range(0, 3 * rounds * team.size, 3))
    if team.rank == 0:
        assert read(window).tolist() == [rounds * team.size, 3 * rounds * team.size, 0, 0]


@pytest.mark.parametrize("dtype", WORDS)
def test_atomics_wrap_and_keep_to_their_word(team, dtype):
    window, (least, most) = team.window(4, dtype), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for place in 1, 2:
        word = window.at((team.rank + 1) % team.size)[place]
        assert word.compare_swap(0, most) == 0
        assert word.fetch_add(1) == most
        assert word.compare_swap(most, 5) == least
        assert word.fetch_add(-1) == least
        assert word.compare_swap(most, least + 7) == most
        assert word.fetch_add(0) == least + 7
    team.barrier()
    assert read(window).tolist() == [0, least + 7, least + 7, 0]


@pytest.mark.parametrize("dtype", ["i8", "u4"])
def test_compare_swap_has_one_winner(team, dtype):
    window = team.window(20, dtype)
    team.barrier()
    seen = np.array(
        team.allgather([window.at(0)[i].compare_swap(0, team.rank + 1) for i in range(20)])
    )
    assert ((seen == 0).sum(axis=0) == 1).all()
    winners = (seen == 0).argmax(axis=0) + 1
    assert ((seen == 0) | (seen == winners)).all()
    if team.rank == 0:
        assert np.array_equal(read(window), winners)


@pytest.mark.parametrize("dtype", WORDS)
def test_atomics_on_many_elements_take_effect_in_order(team, rng, dtype):
    _, right = neighbours(team)
    everyone = rng.integers(0, 3, (team.size, 4, 5)).astype(dtype)
    window, model = filled(team, everyone[team.rank]), everyone[right].reshape(-1)
    repeats = rng.integers(-4, 4, (2, 9))
    indices = [..., np.s_[::-2, 1:], np.s_[1, 2:3], np.s_[:0], np.s_[:, [4, 0, 4]], tuple(repeats)]
    for index, call in itertools.product(indices, ["fetch_add", "swap", "compare_swap"]):
        places = np.arange(20).reshape(4, 5)[index]
        # An operand of every element, or one of the last axis, which is broadcast.
        wanted, new = (
            rng.integers(0, 3, places.shape[-rng.integers(2) :]).astype(dtype) for _ in range(2)
        )
        operands = [own(team, wanted), own(team, new)][call != "compare_swap" :]
        old = getattr(window.at(right)[index], call)(*operands)
        expected = []
        for place, before, after in np.broadcast(places, wanted, new):
            expected.append(model[place])
            if call != "compare_swap" or model[place] == before:
                model[place] = after + model[place] * (call == "fetch_add")
        assert isinstance(old, team.xp.ndarray)
        assert_holds(old, np.array(expected, dtype).reshape(places.shape), (call, index))
    assert_holds(window.at(right).get(), model.reshape(4, 5))


@pytest.mark.parametrize("dtype", WORDS)
def test_one_element_and_scalars_give_an_int_and_all_else_an_array(team, dtype):
    window, most = team.window((3, 2), dtype), int(np.iinfo(dtype).max)
    table, row = window.at(neighbours(team)[1]), np.uint8(1)
    ones = table[row, np.int64(-1)], table[1:2, 1:], table[[1], 1], table[1, 1, ...]
    for number, one in enumerate(ones):
        olds = (
            one.swap(new=most),
            one.fetch_add(n=np.int16(-2)),
            one.compare_swap(most - 2, number + 1),
        )
        assert olds == (number, most, most - 2)
        assert {type(old) for old in olds} == {int}
    assert_holds(table[1, 1:].swap([9]), np.array([4], dtype))
    assert_holds(table[1].fetch_add(2), np.array([0, 9], dtype))
    assert_holds(table[1].fetch_add([-1, 1]), np.array([2, 11], dtype))
    assert_holds(table[1].fetch_add(-1), np.array([1, 12], dtype))
    assert_holds(table[1].compare_swap(new=most, expected=0), np.array([0, 11], dtype))
    assert_holds(rma.typed(table, dtype, 2, 2 * window.dtype.itemsize).swap(0), [most, 11])


def test_an_atomic_reads_an_overlapping_operand_first(team):
    window = filled(team, np.arange(6))
    assert_holds(window.at(team.rank)[1:].swap(window.local[:-1]), [1, 2, 3, 4, 5])
    assert_holds(window, [0, 0, 1, 2, 3, 4])


@pytest.mark.parametrize("dtype", ["i8", "u4"])
def test_fetch_adds_on_many_elements_hand_out_each_number_once(team, dtype):
    window, rounds = team.window(3, dtype), 8
    region = window.at(0)[[2, 0, 2]]
    team.barrier()
    mine = [read(region.fetch_add(1)).tolist() for _ in range(rounds)]
    mine += [[region[0].fetch_add(1), region[1].fetch_add(1), region[2].fetch_add(1)]]
    tickets, count = np.concatenate(team.allgather(mine)), (rounds + 1) * team.size
    assert sorted(tickets[:, 1]) == list(range(count))
    assert sorted(tickets[:, ::2].flat) == list(range(2 * count))
    assert (tickets[:, 0] < tickets[:, 2]).all()


@pytest.mark.parametrize("dtype", ["i8", "u4"])
def test_swaps_and_compare_swaps_lose_no_token(team, dtype):
    window, held = filled(team, np.array([1, 2], dtype)), np.array([3, 4], dtype) + 2 * team.rank
    region = window.at(0)
    for turn in range(12):
        if (turn + team.rank) % 3 == 0:
            held = read(region.swap(own(team, held)))
        elif (turn + team.rank) % 3 == 1:
            held[0] = region[1].swap(held[0])
        else:
            seen = read(region.compare_swap(0, 0))
            old = read(region.compare_swap(own(team, seen), own(team, held)))
            held = np.where(old == seen, old, held)
    tokens = [token for each in team.allgather(held.tolist()) for token in each]
    assert sorted(tokens + read(region.get()).tolist()) == list(range(1, 2 * team.size + 3))


@pytest.mark.slow
def test_an_atomic_on_more_elements_than_a_message_holds(team, rng):
    window, places = team.window(50, "i8"), rng.integers(50, size=40_000)
    old = window.at(neighbours(team)[1])[places].compare_swap(0, own(team, np.arange(1, 40_001)))
    firsts = np.unique(places, return_index=True)[1] + 1
    assert_holds(old, np.where(firsts[places] == np.arange(1, 40_001), 0, firsts[places]))


def test_bad_atomics_are_refused_with_nothing_written(team):
    right, flag = (team.rank + 1) % team.size, team.flag()
    windows = [team.window(2, dtype) for dtype in ("i4", "u8", "i2", "f8", "c16")]
    narrow, unsigned, short, real, complex_ = (window.at(right) for window in windows)
    askew = rma.typed(unsigned, rma.Datatype.contiguous(1, "u8"), 1, 4)
    pair = rma.Datatype.struct([1, 1], [0, 8], ["u8", "f8"])
    mixed, pairs = rma.typed(unsigned, pair), rma.typed(own(team, np.ones(2)), pair)
    for error, words, call in [
        (TypeError, "int16", lambda: short[0].fetch_add(1)),
        (TypeError, "float64", lambda: real[0].compare_swap(0, 1)),
        (TypeError, "float64", lambda: real.swap(0)),
        (ValueError, "shape", lambda: narrow.fetch_add([1, 2, 3])),
        (ValueError, "shape", lambda: narrow.compare_swap([0, 0, 0], 1)),
        (TypeError, "int64", lambda: narrow.swap(own(team, np.ones(2, "i8")))),
        (TypeError, "int32", lambda: narrow.compare_swap(0, [1.0, 2.0])),
        (TypeError, "mask", lambda: narrow.swap(np.ma.array([1, 2], "i4", mask=[0, 1]))),
        (TypeError, "integer", lambda: narrow.swap(True)),
        (TypeError, "compare_swap", lambda: narrow.compare_swap(1)),
        (ValueError, "2147483647", lambda: narrow.swap(2**31)),
        (ValueError, "2147483647", lambda: narrow.fetch_add([1, 2**31])),
        (ValueError, "not -1", lambda: unsigned.swap(np.int8(-1))),
        (TypeError, "window", lambda: rma.local(np.zeros(2, "i8")).fetch_add(1)),
        (TypeError, "atomic", lambda: real.accumulate(1, atomic=None)),
        (TypeError, "integer", lambda: narrow[0].fetch_add(1.0)),
        (TypeError, "integer", lambda: narrow[0].compare_swap(0, 1.5)),
        (ValueError, "2147483647", lambda: narrow[0].fetch_add(2**32 + 1)),
        (ValueError, "2147483647", lambda: narrow[0].compare_swap(0, 2**31)),
        (ValueError, "not -1", lambda: unsigned[0].compare_swap(0, -1)),
        (ValueError, "align", lambda: askew.fetch_add(1)),
        (ValueError, "align", lambda: askew.compare_swap(0, 1)),
        (ValueError, "align", lambda: askew.accumulate(own(team, np.ones(1, "u8")), flag=flag)),
        (ValueError, "mean", lambda: real.accumulate(1, "mean", flag=flag)),
        (TypeError, "integers or booleans", lambda: real.accumulate(1, "xor", flag=flag)),
        (TypeError, "complex128", lambda: complex_.accumulate(1, "max", flag=flag)),
        (TypeError, "int32", lambda: narrow.accumulate(1.5, flag=flag)),
        (TypeError, "float32", lambda: real.accumulate(own(team, np.ones(2, "f4")), flag=flag)),
        (TypeError, "type", lambda: mixed.accumulate(pairs, flag=flag)),
        (ValueError, "shape", lambda: real.accumulate(own(team, np.ones(3)), flag=flag)),
    ]:
        with pytest.raises(error, match=words):
            call()
    team.barrier()
    assert flag.value == 0
    assert not any(read(window).any() for window in windows)


@HOST_ONLY
def test_a_misaligned_field_is_refused_and_an_aligned_one_is_not(team):
    window = team.window(9, "u1,i8")
    field = window.at((team.rank + 1) % team.size)["f1"]
    for call in lambda: field[0].fetch_add(1), lambda: field[7:].accumulate(1):
        with pytest.raises(ValueError, match="align"):
            call()
    assert field[7].fetch_add(5) == 0
    team.barrier()
    assert read(window).tolist() == [(0, 0)] * 7 + [(0, 5), (0, 0)]


@pytest.mark.parametrize("op", UFUNCS)
def test_a_schedule_reduces_into_overlapping_targets(team, rng, op):
    window = team.window(12, "i8")
    places = rng.integers(12, size=(team.size, team.size, 7))
    source, expected = own(team, np.zeros(7, "i8")), np.zeros(12, "i8")
    pairs = [(rma.local(source), window.at(r)[places[team.rank, r]]) for r in range(team.size)]
    plan = rma.plan_exchange(team, pairs, op=op)
    for _ in range(3):
        values = rng.integers(-99, 99, (team.size, 7))
        write(source, values[team.rank])
        plan.run()
        UFUNCS[op].at(expected, places[:, team.rank], values)
        assert np.array_equal(read(window), expected)


def test_a_schedules_sums_have_the_same_bits_whichever_rank_is_late(team, rng):
    window = team.window(64, "f4")
    # Terms of very different sizes, so that another order of addition rounds otherwise.
    terms = rng.standard_normal((team.size, 256)) * 10.0 ** rng.integers(-3, 4, (team.size, 256))
    terms, places = terms.astype("f4"), rng.integers(64, size=256)
    source = rma.local(own(team, terms[team.rank]))
    pairs = [(source, window.at(rank)[places]) for rank in range(team.size)]
    plan, sums = rma.plan_exchange(team, pairs, op="sum"), set()
    for late in 2 * [*range(min(team.size, 4))]:
        write(window, 0)
        time.sleep(0.004 * ((team.rank - late) % min(team.size, 4)))
        plan.run()
        sums.add(read(window).tobytes())
    assert len(sums) == 1
    exact = np.bincount(places, terms.sum(axis=0, dtype="f8"), 64)
    assert np.allclose(read(window), exact, rtol=0, atol=1e-5 * abs(terms).max())


def test_one_ranks_unknown_op_fails_the_plan_on_all(team):
    window, source = team.window(2, "f8"), rma.local(own(team, np.ones(2)))
    with pytest.raises(ValueError, match="prod"):
        rma.plan_exchange(team, [(source, window.at(0))], op="sum" if team.rank else "prod")
    rma.plan_exchange(team, [(source, window.at(0))], op="sum").run()
    assert (read(window) == team.size * (team.rank == 0)).all()
