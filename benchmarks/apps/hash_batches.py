"""A hash table whose owners do the probing. A step inserts a batch of keys, and looks up another.

Each rank looks up what the other has just inserted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray, looped

BATCHES, SLOTS = 8, 1 << 14


@njit(inline="always")
def hash_of(key: int) -> int:
    return np.int64(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))


@njit(inline="always")
def slot_of(table: Any, key: int) -> int:
    """Where the key is, or would go. Keys are positive, and an empty slot has 0."""
    slot = hash_of(key) // 2 % SLOTS
    while table[slot, 0] != key and table[slot, 0] != 0:
        slot = (slot + 1) % SLOTS
    return slot


@njit(cache=True)
def find_owners(keys: Any, owners: Any) -> Any:
    for i in range(len(keys)):
        owners[i] = hash_of(keys[i]) % 2


@njit(cache=True)
def insert(table: Any, keys: Any, values: Any) -> None:
    for i in range(len(keys)):
        slot = slot_of(table, keys[i])
        table[slot, 0], table[slot, 1] = keys[i], values[i]


@njit(cache=True)
def look_up(table: Any, keys: Any) -> None:
    """Replaces each key by its value."""
    for i in range(len(keys)):
        keys[i] = table[slot_of(table, keys[i]), 1]


@njit(cache=True)
def _pack(keys: Any, values: Any, owners: Any, counts: Any, out: Any) -> None:
    seconds = 0
    for i in range(len(keys)):
        owner = np.uint32(owners[i])
        place = np.uint64(seconds if owner else i - seconds)
        out[owner, place, 0], out[owner, place, 1], seconds = keys[i], values[i], seconds + owner
    counts[0], counts[1] = len(keys) - seconds, seconds


@njit(cache=True)
def _pack_keys(keys: Any, owners: Any, counts: Any, out: Any, places: Any) -> None:
    seconds = 0
    for i in range(len(keys)):
        owner = np.uint32(owners[i])
        place = np.uint64(seconds if owner else i - seconds)
        out[owner, place], places[i] = keys[i], owner * len(keys) + np.int64(place)
        seconds += owner
    counts[0], counts[1] = len(keys) - seconds, seconds


def solving(
    rank: int,
    count: int,
    store: Callable[[NumPyArray, NumPyArray, NumPyArray, NumPyArray], object],
    fetch: Callable[[NumPyArray, NumPyArray, NumPyArray], NumPyArray],
) -> Method:
    """They are called as ``store(table, keys, values, owners)``, ``fetch(table, keys, owners)``."""
    keys = np.random.default_rng(0).integers(1, 1 << 62, (BATCHES, 2, count))
    table, owners = np.zeros((SLOTS, 2), np.int64), np.zeros(count, np.int32)
    batches = itertools.cycle([(both[rank], -both[rank], both[1 - rank]) for both in keys])
    asked = found = keys[0, 0]

    def step() -> None:
        nonlocal asked, found
        new, values, asked = next(batches)
        find_owners(new, owners)
        store(table, new, values, owners)
        find_owners(asked, owners)
        found = fetch(table, asked, owners)

    return Method(looped(step), partial(table.fill, 0), lambda: np.array_equal(found, -asked))


def by_router(team: Any, stack: ExitStack, count: int) -> Method:
    router = stack.enter_context(team.router())

    def store(table: NumPyArray, keys: NumPyArray, values: NumPyArray, owners: NumPyArray) -> None:
        insert(table, *router.send([keys, values], owners).arrays)

    def fetch(table: NumPyArray, keys: NumPyArray, owners: NumPyArray) -> Any:
        delivery = router.send(keys, owners)
        look_up(table, delivery.arrays)
        return delivery.reply(delivery.arrays)

    return solving(team.rank, count, store, fetch)


def by_sendrecv(comm: Any, stack: ExitStack, count: int) -> Method:
    from mpi4py import MPI

    # Room for the worst case spares a round of counts. Arrivals land behind the rows that stay.
    rank, peer, status, sendrecv = comm.rank, 1 - comm.rank, MPI.Status(), comm.Sendrecv
    pairs, asked = np.zeros((2, 2 * count, 2), np.int64), np.zeros((2, count), np.int64)
    counts, (places, inbox, found) = np.zeros(2, np.int64), np.zeros((3, count), np.int64)
    (staying, leaving), sizes = pairs[:: 1 - 2 * rank], counts.data

    def store(table: NumPyArray, keys: NumPyArray, values: NumPyArray, owners: NumPyArray) -> None:
        _pack(keys, values, owners, counts, pairs)
        sendrecv(leaving[: sizes[peer]], peer, 0, staying[sizes[rank] :], peer, 0, status)
        held = sizes[rank] + status.count // 16
        insert(table, staying[:held, 0], staying[:held, 1])

    def fetch(table: NumPyArray, keys: NumPyArray, owners: NumPyArray) -> Any:
        _pack_keys(keys, owners, counts, asked, places)
        out = asked[peer, : sizes[peer]]
        sendrecv(out, peer, 0, inbox, peer, 0, status)
        arrived = inbox[: status.count // 8]
        look_up(table, arrived)
        look_up(table, asked[rank, : sizes[rank]])
        sendrecv(arrived, peer, 0, out, peer, 0)
        return asked.take(places, None, found, "clip")

    return solving(rank, count, store, fetch)


def by_alltoallv(comm: Any, stack: ExitStack, count: int) -> Method:
    pairs, asked = np.zeros((2, count, 2), np.int64), np.zeros((2, count), np.int64)
    (counts, received), (places, found) = np.zeros((2, 2), np.int64), np.zeros((2, count), np.int64)
    inbox = np.zeros(4 * count, np.int64)

    def store(table: NumPyArray, keys: NumPyArray, values: NumPyArray, owners: NumPyArray) -> None:
        _pack(keys, values, owners, counts, pairs)
        comm.Alltoall(counts, received)
        out, back = [2 * n for n in counts.tolist()], [2 * n for n in received.tolist()]
        comm.Alltoallv([pairs, (out, (0, 2 * count))], [inbox, back])
        insert(table, inbox[: sum(back) : 2], inbox[1 : sum(back) : 2])

    def fetch(table: NumPyArray, keys: NumPyArray, owners: NumPyArray) -> Any:
        _pack_keys(keys, owners, counts, asked, places)
        comm.Alltoall(counts, received)
        out, back = [asked, (counts.tolist(), (0, count))], received.tolist()
        comm.Alltoallv(out, [inbox, back])
        look_up(table, inbox[: sum(back)])
        comm.Alltoallv([inbox, back], out)
        return asked.take(places, None, found, "clip")

    return solving(comm.rank, count, store, fetch)


def alone(team: Any, stack: ExitStack, count: int) -> Method:
    def fetch(table: NumPyArray, keys: NumPyArray, owners: NumPyArray) -> NumPyArray:
        found = keys.copy()
        look_up(table, found)
        return found

    return solving(team.rank, count, lambda table, *pairs: insert(table, *pairs[:2]), fetch)


APPLICATION = Application(
    rmacore={"router": by_router},
    mpi4py={"Numba packing, Sendrecv": by_sendrecv, "Numba packing, Alltoallv": by_alltoallv},
    computing=alone,
)
