"""How the mpi4py peers synchronise on ``Win.Allocate_shared``: by spinning on counts in one."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.case import Work, in_turn


def is_possible(comm: Any) -> bool:
    """Collective. Whether all ranks are on one host, and may use that."""
    from mpi4py import MPI

    if not peers.may_share_memory:
        return False
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    together = node.size == comm.size
    node.Free()
    return bool(together)


def is_crowded(comm: Any) -> bool:
    """Collective. Whether ranks share cores, so that one that spins holds up another."""
    return len(set().union(*comm.allgather(os.sched_getaffinity(0)))) < comm.size


def needs_sync() -> bool:
    """x86 keeps stores in order, and loads too, so there an expert leaves out ``Win.Sync``."""
    return platform.machine() != "x86_64"


class Counts(NamedTuple):
    post: Work
    """Adds 1 to this rank's count."""
    wait: Work
    """Waits until each neighbour's count is 1 more than at the last wait."""
    meet: Work
    """Both: a barrier with the neighbours."""


def counts(stack: ExitStack, comm: Any, neighbours: Iterable[int]) -> Counts:
    """Collective. A count for each rank, on cache lines of its own."""
    window, parts = peers.shared_window(stack, comm, (32,), "i8")
    # A memoryview is indexed in half of NumPy's time.
    mine, others = parts[comm.rank].data, [parts[rank].data for rank in set(neighbours)]
    mine[0] = posted = awaited = 0
    crowded = is_crowded(comm)

    def post() -> None:
        nonlocal posted
        mine[0] = posted = posted + 1

    def wait() -> None:
        nonlocal awaited
        awaited += 1
        for theirs in others:
            while theirs[0] < awaited:
                if crowded:
                    os.sched_yield()

    def meet() -> None:
        nonlocal posted
        mine[0] = posted = posted + 1
        for theirs in others:
            while theirs[0] < posted:
                if crowded:
                    os.sched_yield()

    if needs_sync():
        before, after = [window.Sync, post], [wait, window.Sync]
        return Counts(in_turn(before), in_turn(after), in_turn(before + after))
    return Counts(post, wait, meet)


def summing(stack: ExitStack, comm: Any) -> Callable[[float], float]:
    """Collective, for two ranks. A function that sums a number over them, and is a barrier too."""
    window, parts = peers.shared_window(stack, comm, (32,), "f8")
    # A count, and then a number for odd and for even turns, all on one cache line.
    lines = [part[-part.ctypes.data % 64 // 8 :].data for part in parts]
    mine, theirs = lines[comm.rank], lines[1 - comm.rank]
    mine[0] = turn = 0
    crowded, syncs = is_crowded(comm), needs_sync()

    def total(own: Any) -> float:
        nonlocal turn
        turn += 1
        place = 1 + turn % 2
        mine[place] = own
        if syncs:
            window.Sync()
        mine[0] = turn
        while theirs[0] < turn:
            if crowded:
                os.sched_yield()
        if syncs:
            window.Sync()
        return own + theirs[place]  # type: ignore[no-any-return]

    return total
