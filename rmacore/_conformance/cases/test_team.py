"""The team and its collectives."""

import dataclasses
import functools
import itertools
import os
import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own
from rmacore.api import Capabilities


def test_ranks_are_numbered_from_zero(team):
    assert team.allgather((team.rank, team.size)) == [(r, team.size) for r in range(team.size)]


def test_a_team_describes_itself(team):
    assert isinstance(team.capabilities, Capabilities)
    with pytest.raises(dataclasses.FrozenInstanceError):
        team.capabilities.threads = False
    assert (team.xp is np) == team.capabilities.host_memory
    assert team.backend in repr(team)
    assert len(set(team.allgather((team.backend, team.capabilities)))) == 1


def test_ranks_are_processes_only_if_declared(team):
    processes = set(team.allgather(os.getpid()))
    assert len(processes) == (team.size if team.capabilities.processes else 1)


def test_allgather_takes_objects_of_any_length(team):
    def contribution(rank):
        return [None, "", {"rank": rank}, bytes([rank]) * (300_000 * rank if rank < 4 else rank)]

    assert team.allgather(contribution(team.rank)) == [contribution(r) for r in range(team.size)]


def test_allgather_takes_arrays(team):
    for rank, array in enumerate(team.allgather(np.arange(2 * team.rank)[::2])):
        assert_holds(array, np.arange(2 * rank)[::2])


def test_collectives_in_a_row_stay_apart(team):
    for step in range(20):
        assert team.allgather(step + team.rank) == [step + r for r in range(team.size)]
        assert team.exchange({step % team.size: step}) == (
            dict.fromkeys(range(team.size), step) if team.rank == step % team.size else {}
        )


def test_exchange_delivers_any_pattern(team, rng):
    for density in (0, 0.5, 1):
        sends = rng.random((team.size, team.size)) < density
        mine = {int(peer): (team.rank, peer) for peer in np.flatnonzero(sends[team.rank])}
        senders = np.flatnonzero(sends[:, team.rank])
        assert team.exchange(mine) == {sender: (sender, team.rank) for sender in senders}


def test_exchange_carries_large_messages_both_ways(team):
    peers = {(team.rank + step) % team.size for step in range(-2, 3)}
    received = team.exchange({r: bytes([team.rank, r]) * 400_000 for r in peers})
    assert received == {r: bytes([r, team.rank]) * 400_000 for r in peers}


def test_barrier_waits_for_a_late_rank(team, tmp_path):
    if team.rank == team.size - 1:
        time.sleep(0.02)
        (tmp_path / "arrived").touch()
    team.barrier()
    assert (tmp_path / "arrived").exists()


@pytest.mark.parametrize(("op", "reduce"), [("sum", sum), ("min", min), ("max", max)])
def test_allreduce_promotes_numbers_as_python_does(team, op, reduce):
    for numbers in ([3, -1, 7, 2], [2**70, 1, -(2**65), 5], [1, 0.5, 2, True]):
        wanted = reduce(numbers[r % 4] for r in range(team.size))
        assert team.allreduce(numbers[team.rank % 4], op=op) == wanted
    assert type(team.allreduce(1, op=op)) is int


@pytest.mark.parametrize("op", ["sum", "min", "max"])
def test_allreduce_of_arrays_is_elementwise(team, rng, op):
    parts = rng.integers(-99, 99, (team.size, 3, 5), dtype="i4")
    mine = own(team, parts[team.rank])
    assert_holds(team.allreduce(mine, op=op), getattr(parts, op)(axis=0).astype("i4"))
    assert_holds(mine, parts[team.rank])


def test_allreduce_gives_the_same_bits_everywhere(team, rng):
    parts = rng.normal(size=(team.size, 200)) * 10.0 ** rng.integers(-8, 8, (team.size, 200))
    total = team.allreduce(parts[team.rank])
    assert len(set(team.allgather(total.tobytes()))) == 1
    assert np.allclose(total, parts.sum(axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("op", "ufunc"), [("sum", np.add), ("min", np.minimum), ("max", np.maximum)]
)
def test_allreduce_folds_in_rank_order_for_every_dtype_and_shape(team, rng, op, ufunc):
    dtypes = ["i1", "u2", "i8", "f2", "f4", "f8", "g", ">f8"] + ["c8"] * (op == "sum")
    for dtype, shape in itertools.product(dtypes, [(), (0,), (37,), (3, 2)]):
        parts = (rng.random((team.size, *shape)) * 120).astype(dtype)
        if parts.dtype.kind == "f":
            parts.reshape(team.size, -1)[-1, 1:2] = np.nan
        terms = [parts[rank, ...].T for rank in range(team.size)]
        while len(terms) > 1:  # Each run of 64 is folded from the left, and then the results.
            terms = [
                functools.reduce(ufunc, terms[at : at + 64]) for at in range(0, len(terms), 64)
            ]
        (expected,) = terms
        total = team.allreduce(parts[team.rank, ...].T, op=op)
        assert (total.dtype, total.shape, total.flags.writeable) == (dtype, shape[::-1], True)
        assert np.array_equal(total, expected, equal_nan=True), dtype


@pytest.mark.parametrize("dtype", ["f8", ">f8"])
def test_allreduce_of_a_large_strided_array(team, dtype):
    total = team.allreduce(np.arange(20_000, dtype=dtype)[::2])
    assert total.dtype == dtype
    assert np.array_equal(total, np.arange(0, 20_000, 2) * team.size)


def test_allreduce_of_numbers_neither_wraps_nor_loses_a_nan(team):
    for large in 2**32 - 1, 2**32, 2**63 - 1, np.int64(-(2**63)):
        assert team.allreduce(large) == int(large) * team.size
    assert type(team.allreduce(np.float32(0.5))) is float
    assert repr(team.allreduce(-0.0)) == repr(sum([-0.0] * team.size))
    for op, rank in itertools.product(["sum", "min", "max"], [0, team.size - 1]):
        assert np.isnan(team.allreduce(np.nan if team.rank == rank else 1.0, op=op))


def test_allreduce_refuses_an_unknown_operation(team):
    with pytest.raises(ValueError, match="median"):
        team.allreduce(1, op="median")


def test_split_groups_by_color_and_orders_by_key(team):
    members = [r for r in reversed(range(team.size)) if r % 2 == team.rank % 2]
    with team.split(team.rank % 2, key=-team.rank) as half:
        assert (half.rank, half.size) == (members.index(team.rank), len(members))
        assert half.backend == team.backend
        assert half.allgather(team.rank) == members


def test_a_rank_with_no_color_joins_no_team(team):
    rest = team.split(None if team.rank == 0 else "rest")
    if team.rank == 0:
        assert rest is None
    else:
        assert rest.allgather(team.rank) == list(range(1, team.size))


def test_a_split_team_has_its_own_windows_and_flags(team):
    whole = filled(team, [team.rank])
    members = [r for r in range(team.size) if r // 2 == team.rank // 2]
    with team.split(team.rank // 2) as pair:
        left, right = neighbours(pair)
        window, arrived = pair.window(1, "i8"), pair.flag()
        window.at(right).put(team.rank + 10, flag=arrived)
        arrived.wait(1)
        assert_holds(window, [members[left] + 10])
        with pair.split(pair.rank) as alone:
            assert alone.allgather(team.rank) == [team.rank]
    assert_holds(whole.at(0).get(), [0])


CALLS = {
    "barrier": lambda team: team.barrier(),
    "allgather": lambda team: team.allgather(0),
    "exchange": lambda team: team.exchange({}),
    "allreduce": lambda team: team.allreduce(0),
    "window": lambda team: team.window(1, "f8"),
    "flag": lambda team: team.flag(),
    "split": lambda team: team.split(0),
    "plan_exchange": lambda team: rma.plan_exchange(team, []),
}


@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("call", CALLS)
def test_different_collective_calls_are_a_mismatch(team, call):
    names = list(CALLS)
    other = names[names.index(call) - 1]
    with pytest.raises(rma.MismatchError):
        CALLS[call if team.rank == 0 else other](team)


@pytest.mark.ranks(least=2)
def test_different_reductions_are_a_mismatch(team):
    with pytest.raises(rma.MismatchError):
        team.allreduce(1, op="min" if team.rank == 0 else "max")
