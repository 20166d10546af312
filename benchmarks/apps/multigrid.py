"""A V-cycle for Poisson's equation, on slabs of rows, down to one point that rank 0 alone holds.

Each grid has ``2**k - 1`` points a side, inside a boundary of zeros. Rank 0 has the odd row, so a
part's first row on one grid is twice its first on the next, and kernels need no offsets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numba import njit

import rmacore as rma
from benchmarks import peers, shared_memory
from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray, Work

Field: TypeAlias = tuple[NumPyArray, list[Work]]
"""This rank's padded part of a grid, and the calls that fill its ghosts."""


@njit(cache=True, fastmath=True)
def smooth(new: Any, old: Any, load: Any) -> None:
    for i in range(1, new.shape[0] - 1):
        for j in range(new.shape[1] - 2):
            around = old[i - 1, j + 1] + old[i + 1, j + 1] + old[i, j] + old[i, j + 2]
            new[i, j + 1] = 0.2 * (old[i, j + 1] + around + load[i, j + 1])


@njit(cache=True, fastmath=True)
def scale(new: Any, load: Any, weight: float) -> None:
    for i in range(1, new.shape[0] - 1):
        for j in range(new.shape[1] - 2):
            new[i, j + 1] = weight * load[i, j + 1]


@njit(cache=True, fastmath=True)
def find_residual(residual: Any, u: Any, load: Any) -> float:
    squares = 0.0
    for i in range(1, u.shape[0] - 1):
        for j in range(u.shape[1] - 2):
            around = u[i - 1, j + 1] + u[i + 1, j + 1] + u[i, j] + u[i, j + 2]
            residual[i, j + 1] = left = load[i, j + 1] + around - 4 * u[i, j + 1]
            squares += left**2
    return squares


@njit(cache=True, fastmath=True)
def restrict(coarse: Any, fine: Any) -> None:
    for i in range(1, coarse.shape[0] - 1):
        above, row, below = 2 * i - 1, 2 * i, 2 * i + 1
        for j in range(coarse.shape[1] - 2):
            left, middle, right = 2 * j + 1, 2 * j + 2, 2 * j + 3
            sides = fine[above, middle] + fine[below, middle] + fine[row, left] + fine[row, right]
            corners = (
                fine[above, left] + fine[above, right] + fine[below, left] + fine[below, right]
            )
            coarse[i, j + 1] = fine[row, middle] + 0.5 * sides + 0.25 * corners


@njit(cache=True, fastmath=True)
def correct(fine: Any, coarse: Any) -> None:
    for i in range(1, fine.shape[0] - 1):
        above, below = i // 2, (i + 1) // 2
        for j in range(coarse.shape[1] - 1):
            left, right = (
                coarse[above, j] + coarse[below, j],
                coarse[above, j + 1] + coarse[below, j + 1],
            )
            fine[i, 2 * j + 1] += 0.25 * (left + right)
            fine[i, 2 * j + 2] += 0.5 * right


def padded_rows(rank: int, side: int) -> slice:
    middle = (side + 1) // 2
    return slice(middle, side + 2) if rank else slice(0, middle + 2)


def padded_shape(rank: int, side: int) -> tuple[int, int]:
    return (side + 1 - rank) // 2 + 2, side + 2


def plan_cycle(
    make: Callable[[int], Field], u: Field, load: NumPyArray, is_finest: bool
) -> Iterator[Work]:
    """The calls of a cycle. On a coarse grid it starts from zero, and need not read ``u``."""
    side = load.shape[1] - 2
    if side == 1:
        yield from (partial(scale, u[0], load, 0.25), *u[1])
        return
    spare, residual, coarse = make(side), make(side), make(side // 2)
    coarse_load = np.zeros_like(coarse[0])
    there, back = partial(smooth, spare[0], u[0], load), partial(smooth, u[0], spare[0], load)
    yield from (there if is_finest else partial(scale, spare[0], load, 0.2), *spare[1], back, *u[1])
    yield from (partial(find_residual, residual[0], u[0], load), *residual[1])
    yield partial(restrict, coarse_load, residual[0])
    yield from plan_cycle(make, coarse, coarse_load, is_finest=False)
    yield from (partial(correct, u[0], coarse[0]), *u[1], there, *spare[1], back, *u[1])


def solving(
    rank: int, side: int, make: Callable[[int], Field], total: Callable[[float], Any]
) -> Method:
    """A step is a cycle and the residual's norm. ``make(side)`` is collective."""
    whole_load = np.pad(np.random.default_rng(0).normal(size=(side, side)), 1)
    rows, u = padded_rows(rank, side), make(side)
    load, left, norm = whole_load[rows], np.zeros_like(u[0]), 0.0
    calls = list(plan_cycle(make, u, load, is_finest=True))

    def run(times: int) -> None:
        nonlocal norm
        for _ in range(times):
            for call in calls:
                call()
            norm = total(find_residual(left, u[0], load))

    def check() -> bool:
        def make_whole(side: int) -> Field:
            return np.zeros((side + 2, side + 2)), []

        serial = make_whole(side)
        for call in plan_cycle(make_whole, serial, whole_load, is_finest=True):
            call()
        wanted = find_residual(np.zeros_like(whole_load), serial[0], whole_load)
        converges = wanted < 0.05 * np.square(whole_load).sum()
        return converges and np.allclose(u[0], serial[0][rows]) and np.isclose(norm, wanted)

    return Method(run, partial(u[0].fill, 0), check)


def by_halos(team: Any, stack: ExitStack, side: int) -> Method:
    def make(side: int) -> Field:
        layout = rma.Block((side,), (team.size,))
        shape = *layout.local_shape(team.rank, halo=1), side + 2
        u = stack.enter_context(team.window(shape, "f8")).local
        return u, [stack.enter_context(rma.plan_halo(team, u, layout, fill_empty=True)).run]

    return solving(team.rank, side, make, team.allreduce)


def by_view(team: Any, stack: ExitStack, side: int) -> Method:
    def make(side: int) -> Field:
        window = stack.enter_context(team.window(0 if team.rank else (side + 2, side + 2), "f8"))
        return window.view(0)[padded_rows(team.rank, side)], [team.barrier]

    return solving(team.rank, side, make, team.allreduce)


def by_messages(comm: Any, stack: ExitStack, side: int, *, persistent: bool) -> Method:
    from mpi4py import MPI

    peer, (edge, ghost) = 1 - comm.rank, (1, 0) if comm.rank else (-2, -1)

    def make(side: int) -> Field:
        u = np.zeros(padded_shape(comm.rank, side))
        if side == 1:  # The empty part only receives.
            return u, [partial(comm.Recv, u[0], 0) if comm.rank else partial(comm.Send, u[1], 1)]
        if not persistent:
            return u, [partial(comm.Sendrecv, u[edge], peer, 0, u[ghost], peer, 0)]
        requests = peers.swap(stack, comm, peer, u[edge], u[ghost])
        return u, [partial(call, requests) for call in (MPI.Prequest.Startall, MPI.Request.Waitall)]

    return solving(comm.rank, side, make, peers.summing(stack, comm, persistent=False))


def by_shared_arrays(comm: Any, stack: ExitStack, side: int) -> Method:
    meet = shared_memory.counts(stack, comm, [1 - comm.rank]).meet

    def make(side: int) -> Field:
        whole = peers.shared_array(stack, comm, (side + 2, side + 2), "f8")
        return whole[padded_rows(comm.rank, side)], [meet]

    return solving(comm.rank, side, make, shared_memory.summing(stack, comm))


def by_shared_ghosts(comm: Any, stack: ExitStack, side: int) -> Method:
    rank, meet = comm.rank, shared_memory.counts(stack, comm, [1 - comm.rank]).meet

    def fill(into: Any, out_of: Any) -> None:
        into[:] = out_of
        meet()

    def make(side: int) -> Field:
        _, parts = peers.shared_window(stack, comm, padded_shape(0, side), "f8")
        u, theirs = (parts[r][: padded_shape(r, side)[0]] for r in (rank, 1 - rank))
        u.fill(0)
        comm.Barrier()
        into, out_of = (theirs[-1], u[1]) if rank else (theirs[0], u[-2])
        return u, [partial(fill, into.data, out_of.data)]

    return solving(rank, side, make, shared_memory.summing(stack, comm))


def alone(team: Any, stack: ExitStack, side: int) -> Method:
    return solving(team.rank, side, lambda side: (np.zeros(padded_shape(team.rank, side)), []), abs)


APPLICATION = Application(
    rmacore={"plan_halo, allreduce": by_halos},
    rmacore_on_a_node={"whole arrays, barrier, allreduce": by_view},
    mpi4py={
        "persistent halos": partial(by_messages, persistent=True),
        "Sendrecv": partial(by_messages, persistent=False),
    },
    mpi4py_on_a_node={"shared arrays": by_shared_arrays, "shared ghosts": by_shared_ghosts},
    computing=alone,
)
