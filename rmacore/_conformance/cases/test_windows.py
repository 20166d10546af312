"""Making windows, and what a region is."""

import gc

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, read, write


def test_local_is_a_plain_array_of_zeros(team):
    window = team.window((3, 5), "f4")
    assert type(window.local) is team.xp.ndarray
    assert_holds(window, np.zeros((3, 5), "f4"))


def test_reused_memory_is_zero_again(team):
    for _ in range(3):
        with team.window(5000, "u1") as window:
            assert not read(window).any()
            write(window, 255)


@pytest.mark.parametrize("order", ["C", "F"])
def test_shapes_differ_by_rank_and_may_be_empty(team, order):
    def part(rank):
        return np.arange(3.0 * rank * (rank + 1)).reshape(rank, 3, rank + 1)

    window = filled(team, part(team.rank), order)
    if team.rank:
        assert window.local.strides == np.empty(part(team.rank).shape, order=order).strides
    for rank in range(team.size):
        region = window.at(rank)
        assert (region.shape, region.dtype) == (part(rank).shape, np.dtype("f8"))
        assert_holds(region.get(), part(rank))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_windows_of_one_element_or_none(team, shape):
    left, right = neighbours(team)
    window, arrived = team.window(shape, "i2"), team.flag()
    window.at(right).put(np.full(shape, team.rank + 1, "i2"), flag=arrived)
    arrived.wait(1)
    assert_holds(window, np.full(shape, left + 1, "i2"))


def test_every_rank_reaches_every_rank(team):
    window, arrived = team.window(team.size, "i8"), team.flag()
    for rank in range(team.size):
        window.at(rank)[team.rank].put(100 * team.rank + rank, flag=arrived)
    arrived.wait(team.size)
    assert_holds(window, 100 * np.arange(team.size) + team.rank)


def test_windows_do_not_share_memory(team):
    left, right = neighbours(team)
    windows = [team.window(n + 1, "u1") for n in range(6)]
    windows.pop(2).close()
    windows.append(team.window(3, "u1"))
    for n, window in enumerate(windows):
        window.at(right).put((10 * team.rank + n) % 256)
    team.barrier()
    for n, window in enumerate(windows):
        assert (read(window) == (10 * left + n) % 256).all()


def test_a_region_is_a_place_and_can_be_reused(team):
    _, right = neighbours(team)
    window = team.window(4, "i8")
    region = window.at(right)[1:3]
    for step in range(1, 4):
        write(window, step * (team.rank + 1))
        team.barrier()
        assert_holds(region.get(), [step * (right + 1)] * 2)
        team.barrier()


def test_local_outlives_its_window_and_team(team):
    with team.split(0) as inner:
        view = filled(inner, np.arange(4096)).local[1::2]
    del inner
    gc.collect(1)
    filled(team, np.full(4096, -1))
    assert_holds(view, np.arange(4096)[1::2])


def test_a_rank_outside_the_team_is_an_index_error(team):
    window = team.window(1, "f8")
    for rank in (-1, team.size):
        with pytest.raises(IndexError, match=str(rank)):
            window.at(rank)
    with pytest.raises(TypeError):
        window.at(0.0)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        pytest.param({"shape": (2, -1)}, ValueError, id="negative"),
        pytest.param({"shape": 2.5}, TypeError, id="fraction"),
        pytest.param({"dtype": object}, TypeError, id="object"),
        pytest.param({"order": "Z"}, ValueError, id="order"),
    ],
)
def test_one_ranks_wrong_argument_is_raised_on_all(team, wrong, error):
    arguments = {"shape": 2, "dtype": "f8"} | (wrong if team.rank == team.size - 1 else {})
    with pytest.raises(error):
        team.window(**arguments)
    assert_holds(filled(team, [team.rank]).at(team.size - 1).get(), [team.size - 1])


def test_a_window_too_large_for_one_rank_fails_on_all(team):
    with pytest.raises(MemoryError):
        team.window(2**60 if team.rank == team.size - 1 else 8, "u1")
    assert_holds(filled(team, [team.rank]).at(0).get(), [0])


@pytest.mark.ranks(least=2)
def test_different_dtypes_are_a_mismatch(team):
    with pytest.raises(rma.MismatchError, match="dtype"):
        team.window(2, "f8" if team.rank else "i8")
    assert team.allreduce(1) == team.size


def test_local_takes_an_update_in_place_and_no_other_array(team):
    window = team.window(3, "i8")
    window.local += 1
    with pytest.raises(AttributeError, match=r"local\[\.\.\.\] ="):
        window.local = window.local + 1
    assert_holds(window.at(team.rank).get(), [1, 1, 1])
