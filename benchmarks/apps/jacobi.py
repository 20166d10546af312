"""Jacobi on slabs of rows. A step sweeps, swaps the halo, and sums the squared changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numba import njit

import rmacore as rma
from benchmarks import peers, shared_memory
from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray


@njit(cache=True, fastmath=True)
def sweep(new: Any, old: Any) -> float:
    squares = 0.0
    for i in range(1, new.shape[0] - 1):
        for j in range(new.shape[1] - 2):
            mean = 0.25 * (old[i - 1, j + 1] + old[i + 1, j + 1] + old[i, j] + old[i, j + 2])
            squares += (mean - old[i, j + 1]) ** 2
            new[i, j + 1] = mean
    return squares


def padded_rows(rank: int, side: int) -> slice:
    return slice(rank * side // 2, (rank + 1) * side // 2 + 2)


def solving(
    rank: int, fields: Sequence[NumPyArray], finishes: Sequence[Callable[[float], Any]]
) -> Method:
    """``finishes[i]`` fills the ghosts of ``fields[i]``, and sums a number over the ranks."""
    side = fields[0].shape[1] - 2
    rows, first = padded_rows(rank, side), np.random.default_rng(0).random((side + 2, side + 2))
    turns = [(fields[1], fields[0], finishes[1]), (fields[0], fields[1], finishes[0])]
    residual = 0.0

    def run(times: int) -> None:
        nonlocal residual
        for new, old, finish in itertools.islice(itertools.cycle(turns), 2 * times):
            if (residual := finish(sweep(new, old))) < 0:
                break

    def reset() -> None:
        fields[0][...] = fields[1][...] = first[rows]

    def check() -> bool:
        u = first.copy()
        for _ in range(2):
            before = u.copy()
            u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        wanted = ((u - before) ** 2).sum()
        return np.allclose(fields[0], u[rows]) and bool(np.isclose(residual, wanted))

    return Method(run, reset, check, divisor=2)


def by_halo(team: Any, stack: ExitStack, side: int) -> Method:
    layout, allreduce = rma.Block((side, side), (team.size, 1)), team.allreduce
    shape = layout.local_shape(team.rank, halo=1)
    fields = [stack.enter_context(team.window(shape, "f8")).local for _ in "ab"]
    halos = [stack.enter_context(rma.plan_halo(team, u, layout, corners=False)) for u in fields]

    def finish(halo: Any, own: float) -> Any:
        halo.start()
        total = allreduce(own)
        halo.wait()
        return total

    return solving(team.rank, fields, [partial(finish, halo) for halo in halos])


def by_view(team: Any, stack: ExitStack, side: int) -> Method:
    shape = 0 if team.rank else (2, side + 2, side + 2)
    both = stack.enter_context(team.window(shape, "f8")).view(0)
    return solving(team.rank, list(both[:, padded_rows(team.rank, side)]), [team.allreduce] * 2)


def by_requests(comm: Any, stack: ExitStack, side: int, *, together: bool) -> Method:
    from mpi4py import MPI

    peer, fields = 1 - comm.rank, [np.zeros((side // 2 + 2, side + 2)) for _ in "ab"]
    edge, ghost = (1, 0) if comm.rank else (-2, -1)
    mine, total = np.zeros(1).data, np.zeros(1).data
    start_all, wait_all, allreduce = MPI.Prequest.Startall, MPI.Request.Waitall, comm.Allreduce
    summing = [peers.freed(stack, comm.Allreduce_init(mine, total))] if together else []

    def finish(requests: list[Any], own: Any) -> Any:
        mine[0] = own
        start_all(requests)
        if not together:
            allreduce(mine, total)
        wait_all(requests)
        return total[0]

    halos = [peers.swap(stack, comm, peer, u[edge, 1:-1], u[ghost, 1:-1]) for u in fields]
    return solving(comm.rank, fields, [partial(finish, halo + summing) for halo in halos])


def by_sendrecv(comm: Any, stack: ExitStack, side: int) -> Method:
    peer, fields = 1 - comm.rank, [np.zeros((side // 2 + 2, side + 2)) for _ in "ab"]
    edge, ghost = (1, 0) if comm.rank else (-2, -1)
    mine, total = np.zeros(1).data, np.zeros(1).data

    def finish(out: NumPyArray, back: NumPyArray, own: Any) -> Any:
        mine[0] = own
        comm.Sendrecv(out, peer, 0, back, peer, 0)
        comm.Allreduce(mine, total)
        return total[0]

    finishes = [partial(finish, u[edge, 1:-1], u[ghost, 1:-1]) for u in fields]
    return solving(comm.rank, fields, finishes)


def by_shared_array(comm: Any, stack: ExitStack, side: int) -> Method:
    both = peers.shared_array(stack, comm, (2, side + 2, side + 2), "f8")
    total = shared_memory.summing(stack, comm)
    return solving(comm.rank, list(both[:, padded_rows(comm.rank, side)]), [total] * 2)


def by_shared_ghosts(comm: Any, stack: ExitStack, side: int) -> Method:
    _, parts = peers.shared_window(stack, comm, (2, side // 2 + 2, side + 2), "f8")
    fields, theirs = list(parts[comm.rank]), parts[1 - comm.rank]
    edge, ghost = (1, -1) if comm.rank else (-2, 0)
    total = shared_memory.summing(stack, comm)

    def finish(into: Any, out_of: Any, own: float) -> float:
        into[:] = out_of
        return total(own)

    finishes = [partial(finish, theirs[i, ghost].data, fields[i][edge].data) for i in range(2)]
    return solving(comm.rank, fields, finishes)


def alone(team: Any, stack: ExitStack, side: int) -> Method:
    return solving(team.rank, [np.zeros((side // 2 + 2, side + 2)) for _ in "ab"], [abs] * 2)


APPLICATION = Application(
    rmacore={"plan_halo, allreduce": by_halo},
    rmacore_on_a_node={"one array, allreduce": by_view},
    mpi4py={
        "persistent halo around Allreduce": partial(by_requests, together=False),
        "all persistent, together": partial(by_requests, together=True),
        "Sendrecv, Allreduce": by_sendrecv,
    },
    mpi4py_on_a_node={"one shared array": by_shared_array, "shared ghosts": by_shared_ghosts},
    computing=alone,
)
