"""A hash table whose owners take no part: a rank claims a slot by compare and swap.

A step empties the table, inserts keys one by one, and looks up those of the other rank. A slot is
a key and its value, probing is linear, and the table ends a quarter full.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray, Work, looped

SLOTS_A_KEY = 4


def solving(
    rank: int,
    table: NumPyArray,
    claim: Callable[[int, int, int, int], bool],
    read: Callable[[int, int], object],
    entry: NumPyArray,
    barrier: Work,
) -> Method:
    """``claim(owner, slot, key, value)`` fills a slot if it is empty. ``read`` sets ``entry``."""
    slots, seen = len(table), entry.data
    keys = np.random.default_rng(0).integers(1, 1 << 62, (2, slots // SLOTS_A_KEY))
    own, others, found = keys[rank].tolist(), keys[1 - rank].tolist(), list[int]()

    def step() -> None:
        table.fill(0)
        found.clear()
        barrier()
        for key in own:
            slot, owner = divmod(key % (2 * slots), 2)
            while not claim(owner, slot, key, -key):
                slot = (slot + 1) % slots
        barrier()
        for key in others:
            slot, owner = divmod(key % (2 * slots), 2)
            read(owner, slot)
            while seen[0] and seen[0] != key:
                slot = (slot + 1) % slots
                read(owner, slot)
            found.append(seen[1])
        barrier()

    return Method(looped(step), found.clear, lambda: found == [-key for key in others])


def by_atomics(team: Any, stack: ExitStack, count: int) -> Method:
    window = stack.enter_context(team.window((SLOTS_A_KEY * count, 2), "i8"))
    tables, entry = [window.at(rank) for rank in range(team.size)], np.zeros(2, np.int64)

    def claim(owner: int, slot: int, key: int, value: int) -> bool:
        if tables[owner][slot, 0].compare_swap(0, key):
            return False
        tables[owner][slot, 1].put(value)
        return True

    def read(owner: int, slot: int) -> None:
        tables[owner][slot].get(entry)

    return solving(team.rank, window.local, claim, read, entry, team.barrier)


def by_rma(comm: Any, stack: ExitStack, count: int) -> Method:
    from mpi4py import MPI

    window, table = peers.window(stack, comm, (SLOTS_A_KEY * count, 2), "i8")
    window.Lock_all(MPI.MODE_NOCHECK)
    stack.callback(window.Unlock_all)
    new, empty, old, *outs = (np.zeros(1, np.int64).data for _ in range(5))
    entry, flush = np.zeros(2, np.int64), window.Flush_local

    def claim(owner: int, slot: int, key: Any, value: Any) -> bool:
        new[0] = key
        window.Compare_and_swap(new, empty, old, owner, 16 * slot)
        flush(owner)
        if old[0]:
            return False
        outs[owner][0] = value  # That flush also ended the last put to this owner.
        window.Put(outs[owner], owner, 16 * slot + 8)
        return True

    def read(owner: int, slot: int) -> None:
        window.Get(entry, owner, 16 * slot)
        flush(owner)

    def barrier() -> None:
        window.Flush_all()
        window.Sync()
        comm.Barrier()

    return solving(comm.rank, table, claim, read, entry, barrier)


def alone(team: Any, stack: ExitStack, count: int) -> Method:
    table, entry = np.zeros((SLOTS_A_KEY * count, 2), np.int64), np.zeros(2, np.int64)
    return solving(team.rank, table, lambda *_: True, lambda *_: None, entry, int)


APPLICATION = Application(
    rmacore={"compare_swap, put, get": by_atomics},
    mpi4py={"Compare_and_swap, Put, Get": by_rma},
    computing=alone,
)
