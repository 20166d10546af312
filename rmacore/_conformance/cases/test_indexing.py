"""Every NumPy index and every fixed-size dtype, compared with NumPy."""

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.indices import advanced, basic, chain, follow
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read, write

SHAPE = (4, 5, 3)
TRIALS = 25
chains = pytest.mark.parametrize(
    "kinds",
    [(basic,), (basic, basic), (advanced,), (advanced, basic), (basic, advanced, advanced)],
    ids=lambda kinds: "-".join(kind.__name__ for kind in kinds),
)
PARTICLE = np.dtype([("id", "i2"), ("at", "f8", 3), ("spin", [("up", "?"), ("z", "f4")])], True)


def numbered(rank, shape=SHAPE):
    return (1 + 10_000 * rank + np.arange(np.prod(shape, dtype=int), dtype="i4")).reshape(shape)


def repeats(places):
    return np.unique(places).size < places.size


def noise(rng, shape, dtype):
    """Any bits at all, so that a copy through another type shows."""
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def read_as_bytes(window, dtype):
    """A GPU array can hold any dtype, but works only with numbers."""
    return read(window.local.view("u1")).view(dtype)


@chains
def test_get_returns_what_numpy_would(team, rng, kinds):
    _, right = neighbours(team)
    window = filled(team, numbered(team.rank), order=str(rng.choice(["C", "F"])))
    for _ in range(TRIALS):
        indices, places = chain(rng, SHAPE, kinds)
        region = follow(window.at(right), indices)
        assert (region.shape, region.dtype) == (places.shape, np.dtype("i4")), indices
        assert_holds(region.get(), numbered(right).ravel()[places], indices)


@chains
def test_put_writes_what_numpy_would_and_nothing_else(team, rng, kinds):
    left, right = neighbours(team)
    window = team.window((TRIALS, *SHAPE), "i4", order=str(rng.choice(["C", "F"])))
    arrived = team.flag()
    trials = [chain(rng, SHAPE, kinds) for _ in range(TRIALS)]
    for trial, (indices, places) in enumerate(trials):
        region = follow(window.at(right)[trial], indices)
        source = own(team, numbered(team.rank, places.shape))
        if repeats(places):
            with pytest.raises(ValueError, match=r"repeat|twice|more than once"):
                region.put(source, flag=arrived)
        else:
            region.put(source, flag=arrived)

    arrived.wait(sum(not repeats(places) for _, places in trials))
    for found, (indices, places) in zip(read(window), trials, strict=True):
        expected = np.zeros(SHAPE, "i4")
        if not repeats(places):
            expected.ravel()[places] = numbered(left, places.shape)
        assert_holds(found, expected, indices)


@chains
def test_local_regions_are_sources(team, rng, kinds):
    left, right = neighbours(team)
    mine = own(team, numbered(team.rank))
    trials = [chain(rng, SHAPE, kinds) for _ in range(TRIALS)]
    window = team.window((TRIALS, 2 * max(places.size for _, places in trials)), "i4")
    arrived = team.flag()
    slots = [2 * np.arange(places.size).reshape(places.shape) for _, places in trials]
    for trial, (indices, _) in enumerate(trials):
        window.at(right)[trial, slots[trial]].put(follow(rma.local(mine), indices), flag=arrived)

    arrived.wait(TRIALS)
    for found, slot, (indices, places) in zip(read(window), slots, trials, strict=True):
        assert_holds(found[slot], numbered(left).ravel()[places], indices)
        assert np.count_nonzero(found) == places.size


@chains
def test_local_regions_are_outs(team, rng, kinds):
    _, right = neighbours(team)
    window = filled(team, numbered(team.rank).ravel())
    for _ in range(TRIALS):
        indices, places = chain(rng, SHAPE, kinds)
        mine, expected = own(team, np.zeros(SHAPE, "i4")), np.zeros(SHAPE, "i4")
        picks = rng.integers(expected.size, size=places.shape)
        source, out = window.at(right)[picks], follow(rma.local(mine), indices)
        if repeats(places):
            with pytest.raises(ValueError, match=r"repeat|twice|more than once"):
                source.get(out)
        else:
            source.get(out)
            expected.ravel()[places] = numbered(right).ravel()[picks]
        assert_holds(mine, expected, indices)


def test_strided_views_go_to_strided_regions(team, rng):
    left, right = neighbours(team)
    window, arrived = team.window((TRIALS, 8, 10, 6), "i4"), team.flag()
    mine, expected = own(team, numbered(team.rank, (6, 10, 8))), np.zeros((TRIALS, 8, 10, 6), "i4")

    def half_of_each_axis():
        choices = [np.s_[::2], np.s_[1::2], np.s_[::-2]]
        return tuple([*choices, np.s_[1 : 1 + length]][rng.integers(4)] for length in SHAPE)

    for trial in range(TRIALS):
        source, target = half_of_each_axis(), half_of_each_axis()
        window.at(right)[trial][target].put(mine.T[source], flag=arrived)
        expected[trial][target] = numbered(left, (6, 10, 8)).T[source]
    arrived.wait(TRIALS)
    assert_holds(window, expected)


def test_an_index_array_is_read_once(team):
    _, right = neighbours(team)
    window, picks = filled(team, numbered(team.rank, (9,))), np.array([7, 0, 3])
    region = window.at(right)[picks]
    picks[:] = 1
    assert_holds(region.get(), numbered(right, (9,))[[7, 0, 3]])


def test_wrong_indices_fail_as_in_numpy(team):
    window = team.window((3, 4), "f8")
    wrong = [3, -4, (0, 4), (0, 0, 0), 1.0, (..., ...), [0, 3], [0.5], "field", np.ones(4, bool)]
    wrong += [([0, 1], [0, 1, 2]), np.s_[::0], np.s_[0.5:], 2**70]
    for region in (window.at(neighbours(team)[1]), rma.local(own(team, np.zeros((3, 4))))):
        for index in wrong:
            with pytest.raises((IndexError, ValueError, TypeError)) as numpys:
                np.zeros((3, 4))[index]
            with pytest.raises(numpys.type):
                region[index]


@pytest.mark.parametrize(
    "dtypes",
    [
        pytest.param(["?", "i1", "u2", "i4", "u8"], id="integers"),
        pytest.param(["f2", "f4", "f8", "c8", "c16"], id="floats"),
        # One team size only, since each rank takes a second to import ml_dtypes.
        pytest.param(["bfloat16"], id="bfloat16", marks=pytest.mark.ranks(least=2, most=2)),
        pytest.param([">i4", ">f8"], id="big-endian"),
        pytest.param(["M8[ns]", "m8[s]"], id="times"),
        pytest.param(["S5", "V7", "V100"], id="bytes"),
        pytest.param([[("a", "u1"), ("b", "f8")], PARTICLE], id="structured"),
    ],
)
def test_dtypes_travel_bit_for_bit(team, rng, dtypes):
    left, right = neighbours(team)
    arrived = team.flag()
    for count, name in enumerate(dtypes, 1):
        window = team.window((6, 5), name)
        dtype = np.dtype(name)
        parts = noise(rng, (team.size, 3, 4), dtype)
        region = window.at(right)[::2, :0:-1]
        region.put(parts[team.rank], flag=arrived)
        arrived.wait(count)
        expected = np.zeros((6, 5), dtype)
        expected[::2, :0:-1] = parts[left]
        assert_holds(read_as_bytes(window, dtype), expected)
        team.barrier()
        assert_holds(region.get(np.empty((3, 4), dtype)), parts[team.rank])


def test_field_indices_touch_their_fields_alone(team, rng):
    left, right = neighbours(team)
    before, parts = noise(rng, (6,), PARTICLE), noise(rng, (team.size, 6), PARTICLE)
    window, arrived = team.window(6, PARTICLE), team.flag()
    write(window.local.view("u1"), before.view("u1"))
    team.barrier()
    there, mine = window.at(right), rma.local(parts[team.rank])
    assert (there["at"].shape, there["at"].dtype) == ((6, 3), np.dtype("f8"))
    there["at"][[4, 1], ::2].put(mine[:2]["at"][:, 1:], flag=arrived)
    there[1::2]["spin"]["z"].put(mine["spin"]["z"][[5, 0, 2]], flag=arrived)
    there[["id", "spin"]][0].put(mine[["id", "spin"]][3], flag=arrived)
    arrived.wait(3)

    expected = before.copy()
    expected["at"][[4, 1], ::2] = parts[left]["at"][:2, 1:]
    expected["spin"]["z"][1::2] = parts[left]["spin"]["z"][[5, 0, 2]]
    expected[["id", "spin"]][:1] = parts[left][["id", "spin"]][3:4]
    assert_holds(read_as_bytes(window, PARTICLE), expected)
    with pytest.raises(ValueError, match="mass"):
        there["mass"]


@pytest.mark.slow
@pytest.mark.parametrize("index", [np.s_[:, :], np.s_[::-1, 3:-2]], ids=["whole", "rows"])
def test_transfers_of_megabytes(team, index):
    left, right = neighbours(team)
    window, arrived = team.window((37, 30_011), "i4"), team.flag()
    region = window.at(right)[index]
    region.put(own(team, numbered(team.rank, region.shape)), flag=arrived)
    arrived.wait(1)
    assert_holds(read(window, index), numbered(left, region.shape))
    write(window, numbered(team.rank, region.shape), index)
    team.barrier()
    assert_holds(region.get(), numbered(right, region.shape))
