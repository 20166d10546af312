"""A bucket sort of bell-shaped integers. A step is a whole sort.

The ranks sum their histograms, take runs of buckets with equal numbers of keys, and swap keys. Each
then sorts its own by counting.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numba import njit

from benchmarks import peers, shared_memory
from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray, looped

BUCKETS, SHIFT = 256, 6


@njit(cache=True)
def count_buckets(keys: Any, histogram: Any) -> None:
    histogram[:] = 0
    for key in keys:
        histogram[key >> SHIFT] += 1


@njit(cache=True)
def split(keys: Any, histogram: Any, totals: Any, out: Any, counts: Any) -> None:
    """Writes the keys to ``out`` by bucket, and how many go to each rank to ``counts``."""
    places, before, every = np.cumsum(histogram) - histogram, 0, totals.sum()
    counts[:] = 0
    for bucket in range(BUCKETS):
        counts[min(before * len(counts) // every, len(counts) - 1)] += histogram[bucket]
        before += totals[bucket]
    for key in keys:
        out[np.uint64(places[key >> SHIFT])] = key
        places[key >> SHIFT] += 1


@njit(cache=True)
def sort_by_counting(keys: Any, more: Any, out: Any) -> int:
    """Sorts two arrays of keys as one, and returns their number."""
    places, total = np.zeros(BUCKETS << SHIFT, np.uint32), 0
    for part in keys, more:
        for key in part:
            places[key] += 1
    for value in range(len(places)):
        places[value], total = total, total + places[value]
    for part in keys, more:
        for key in part:
            out[places[key]] = key
            places[key] += 1
    return total


NONE = np.zeros(0, np.uint32)


def solving(rank: int, count: int, sort: Callable[[NumPyArray, NumPyArray], int]) -> Method:
    """``sort(keys, out)`` returns how many keys this rank ends with."""
    both = np.random.default_rng(0).random((2, count, 4)).mean(axis=2) * (BUCKETS << SHIFT)
    both, out, held = both.astype(np.uint32), np.zeros(2 * count, np.uint32), 0

    def step() -> None:
        nonlocal held
        held = sort(both[rank], out)

    def check() -> bool:
        wanted = np.sort(both, axis=None)
        middle = wanted.searchsorted((wanted[count - 1] >> SHIFT) + 1 << SHIFT)
        return np.array_equal(out[:held], np.split(wanted, [middle])[rank])

    return Method(looped(step), lambda: out.fill(0), check)


def buffers(count: int) -> tuple[NumPyArray, ...]:
    """For a histogram, the sum of all, the keys by bucket, and the count for each rank."""
    return *np.zeros((2, BUCKETS), np.int64), np.zeros(count, np.uint32), np.zeros(2, np.int64)


def by_alltoallv(team: Any, stack: ExitStack, count: int) -> Method:
    histogram, totals, bucketed, counts = buffers(count)

    def sort(keys: NumPyArray, out: NumPyArray) -> int:
        count_buckets(keys, histogram)
        split(keys, histogram, team.allreduce(histogram, out=totals), bucketed, counts)
        return sort_by_counting(team.alltoallv(bucketed, counts)[0], NONE, out)

    return solving(team.rank, count, sort)


def by_mpi_alltoallv(comm: Any, stack: ExitStack, count: int) -> Method:
    histogram, totals, bucketed, counts = buffers(count)
    inbox, received = np.zeros(2 * count, np.uint32), np.zeros(2, np.int64)

    def sort(keys: NumPyArray, out: NumPyArray) -> int:
        count_buckets(keys, histogram)
        comm.Allreduce(histogram, totals)
        split(keys, histogram, totals, bucketed, counts)
        comm.Alltoall(counts, received)
        comm.Alltoallv([bucketed, counts.tolist()], [inbox, arriving := received.tolist()])
        return sort_by_counting(inbox[: sum(arriving)], NONE, out)

    return solving(comm.rank, count, sort)


def by_sendrecv(comm: Any, stack: ExitStack, count: int) -> Method:
    from mpi4py import MPI

    histogram, totals, bucketed, counts = buffers(count)
    rank, peer, inbox, status = comm.rank, 1 - comm.rank, np.zeros(count, np.uint32), MPI.Status()

    def sort(keys: NumPyArray, out: NumPyArray) -> int:
        count_buckets(keys, histogram)
        comm.Allreduce(histogram, totals)
        split(keys, histogram, totals, bucketed, counts)
        parts = bucketed[: counts[0]], bucketed[counts[0] :]
        comm.Sendrecv(parts[peer], peer, 0, inbox, peer, 0, status)
        return sort_by_counting(parts[rank], inbox[: status.count // 4], out)

    return solving(rank, count, sort)


def by_shared_keys(comm: Any, stack: ExitStack, count: int) -> Method:
    rank, totals = comm.rank, np.zeros(BUCKETS, np.int64)
    meet = shared_memory.counts(stack, comm, [1 - rank]).meet
    _, histograms = peers.shared_window(stack, comm, (BUCKETS,), np.int64)
    _, bucketed = peers.shared_window(stack, comm, (count,), np.uint32)
    _, counts = peers.shared_window(stack, comm, (2,), np.int64)

    def sort(keys: NumPyArray, out: NumPyArray) -> int:
        count_buckets(keys, histograms[rank])
        meet()
        split(keys, histograms[rank], np.add(*histograms, totals), bucketed[rank], counts[rank])
        meet()
        pairs = zip(bucketed, counts, strict=True)
        return sort_by_counting(*(u[n[0] :] if rank else u[: n[0]] for u, n in pairs), out)

    return solving(rank, count, sort)


def by_shared_inboxes(comm: Any, stack: ExitStack, count: int) -> Method:
    histogram, totals, bucketed, counts = buffers(count)
    rank, peer, meet = (
        comm.rank,
        1 - comm.rank,
        shared_memory.counts(stack, comm, [1 - comm.rank]).meet,
    )
    _, histograms = peers.shared_window(stack, comm, (BUCKETS,), np.int64)
    _, inboxes = peers.shared_window(stack, comm, (count + 1,), np.uint32)  # Keys, then how many.

    def sort(keys: NumPyArray, out: NumPyArray) -> int:
        count_buckets(keys, histogram)
        histograms[peer][:] = histogram
        meet()
        split(keys, histogram, np.add(histogram, histograms[rank], totals), bucketed, counts)
        parts = bucketed[: counts[0]], bucketed[counts[0] :]
        inboxes[peer][: counts[peer]], inboxes[peer][-1] = parts[peer], counts[peer]
        meet()
        return sort_by_counting(parts[rank], inboxes[rank][: inboxes[rank][-1]], out)

    return solving(rank, count, sort)


def alone(team: Any, stack: ExitStack, count: int) -> Method:
    histogram, _, bucketed, counts = buffers(count)

    def sort(keys: NumPyArray, out: NumPyArray) -> int:
        count_buckets(keys, histogram)
        split(keys, histogram, histogram, bucketed, counts)
        return sort_by_counting(bucketed, NONE, out)

    return solving(team.rank, count, sort)


APPLICATION = Application(
    rmacore={"allreduce, alltoallv": by_alltoallv},
    mpi4py={"Allreduce, Alltoallv": by_mpi_alltoallv, "Allreduce, Sendrecv": by_sendrecv},
    mpi4py_on_a_node={"shared keys": by_shared_keys, "shared inboxes": by_shared_inboxes},
    computing=alone,
)
