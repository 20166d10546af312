"""Small updates at places that change with every call, and a large one that needs no atomics."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers, shared_memory, touching
from benchmarks.case import Case, Method, NumPyArray, Work, in_turn, looped

_SLOTS, _INSERTS = 1024, 1000
_LENGTH, _INDICES, _INDEX_SETS = 100_000, 100, 200


def cases(quick: bool) -> list[Case]:
    length = 1 << (10 if quick else 17)
    return [
        Case(
            name="atomics/hash",
            title="A hash insert: an indexed `compare_swap` and `accumulate`",
            rmacore=_rmacore_hash,
            mpi4py=_mpi4py_hash,
            must=1,
            goal=3,
            must_on_fast_link=1,
            must_on_two_hosts=1,
        ),
        *(
            Case(
                name=f"atomics/fresh-{call}",
                title=f"A {call} through {_INDICES} fresh indices",
                rmacore=partial(_fresh_indices, call, True),
                baseline=partial(_fresh_indices, call, False),
                must=1 / 5,
                goal=1 / 2,
            )
            for call in ("put", "get")
        ),
        Case(
            name="atomics/plain",
            title="`accumulate(atomic=False)` of 1 MiB",
            rmacore=partial(_rmacore_sum, length),
            mpi4py=partial(_mpi4py_sum, length),
            must=1,
        ),
    ]


def _open_windows(stack: ExitStack, comm: Any, shape: tuple[int, ...], dtype: str) -> list[Any]:
    """Each kind of window, open to all: its name, itself, this rank's part, and the peer's."""
    plain, own = peers.window(stack, comm, shape, dtype)
    plain.Lock_all()
    stack.callback(plain.Unlock_all)
    kinds: list[Any] = [("", plain, own, None)]
    if shared_memory.is_possible(comm):
        shared, parts = peers.shared_window(stack, comm, shape, dtype)
        kinds.append((", shared window", shared, parts[comm.rank], parts[1 - comm.rank]))
    return kinds


def _synchronizing(comm: Any, window: Any) -> Work:
    return in_turn([window.Flush_all, window.Sync, comm.Barrier, window.Sync])


# A hash table of keys and their counts, with linear probing. Each rank fills the other's.


def _keys(rank: int) -> NumPyArray:
    """Some of them repeat, and the table ends up a quarter full."""
    rng = np.random.default_rng(rank)
    return rng.choice(rng.integers(1, 2**62, _SLOTS // 4), _INSERTS)


def _hash_method(insert_all: Work, barrier: Work, table: NumPyArray, rank: int) -> Method:
    """A run inserts every key. The owner then reads its table, and empties it."""
    seen = np.empty_like(table)
    read, clear = peers.assignment(seen, table), partial(table.fill, 0)

    def check() -> bool:
        keys, counts = np.unique(_keys(1 - rank), return_counts=True)
        found = seen[np.argsort(seen[:, 0])][-keys.size :]
        return np.array_equal(found, np.c_[keys, counts])

    return Method(
        looped(in_turn([insert_all, barrier, read, clear, barrier])), clear, check, _INSERTS
    )


def _rmacore_hash(team: Any, stack: ExitStack) -> dict[str, Method]:
    window = stack.enter_context(team.window((_SLOTS, 2), "i8"))
    table = window.at(1 - team.rank)

    def insert_all(keys: list[Any]) -> None:
        for key in keys:
            slot = key % _SLOTS
            while table[slot, 0].compare_swap(0, key) not in (0, key):
                slot = (slot + 1) % _SLOTS
            table[slot, 1].accumulate(1)

    keys = _keys(team.rank)
    return {
        name: _hash_method(partial(insert_all, listed), team.barrier, window.local, team.rank)
        for name, listed in (("Python integers", keys.tolist()), ("NumPy integers", list(keys)))
    }


def _mpi4py_hash(comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    peer, keys = 1 - comm.rank, _keys(comm.rank).tolist()
    # Python reads and writes a memoryview sooner than an array, and so does mpi4py.
    new, old, zero, one = (np.array([value], "i8").data for value in (0, 0, 0, 1))
    typed_new, typed_old, typed_zero, typed_one, typed_spare = (
        [buffer, MPI.INT64_T] for buffer in (new, old, zero, one, bytearray(8))
    )

    def insert_all(window: Any, fetching: bool) -> None:
        compare_and_swap, complete = window.Compare_and_swap, window.Flush_local
        accumulate, fetch_and_op = window.Accumulate, window.Fetch_and_op
        for key in keys:
            slot, new[0] = key % _SLOTS, key
            while True:
                compare_and_swap(typed_new, typed_zero, typed_old, peer, 16 * slot)
                complete(peer)
                if old[0] in (0, key):
                    break
                slot = (slot + 1) % _SLOTS
            if fetching:
                fetch_and_op(typed_one, typed_spare, peer, 16 * slot + 8)
            else:
                accumulate(typed_one, peer, 16 * slot + 8)

    return {
        f"Compare_and_swap, {call}{kind}": _hash_method(
            partial(insert_all, window, call == "Fetch_and_op"),
            _synchronizing(comm, window),
            own,
            comm.rank,
        )
        for kind, window, own, _ in _open_windows(stack, comm, (_SLOTS, 2), "i8")
        for call in ("Accumulate", "Fetch_and_op")
    }


def _fresh_indices(call: str, by_region: bool, team: Any, stack: ExitStack) -> dict[str, Method]:
    """The cost of indexing alone. Nobody else reads meanwhile: cache misses would hide it."""
    window, rng = stack.enter_context(team.window(_LENGTH, "f8")), np.random.default_rng(0)
    target = window.at(1 - team.rank) if by_region else window.local
    indices = [rng.choice(_LENGTH, _INDICES, replace=False) for _ in range(_INDEX_SETS)]
    values, got = np.arange(-_INDICES, 0.0), np.empty(_INDICES)

    def put() -> None:
        for index in indices:
            target[index].put(values)

    def assign() -> None:
        for index in indices:
            target[index] = values

    def get() -> None:
        for index in indices:
            result = target[index].get()
        got[:] = result

    def subscript() -> None:
        for index in indices:
            result = target[index]
        got[:] = result

    def reset() -> None:
        window.local[:], got[:] = np.arange(_LENGTH), -1

    def check() -> bool:
        team.barrier()
        pair = (window.local[indices[-1]], values) if call == "put" else (got, indices[-1])
        return np.array_equal(*pair)

    work = {"put": (assign, put), "get": (subscript, get)}[call][by_region]
    name = f"region[indices].{call}" if by_region else "NumPy's own indexing"
    return {name: Method(looped(work), reset, check, _INDEX_SETS)}


# Each rank writes an array, and adds it to the other's total, which its owner then reads.


def _sum_method(
    add: Callable[[NumPyArray], object], release: Work, total: NumPyArray, rank: int
) -> Method:
    source = np.full_like(total, rank + 1)
    steps = [touching.rewriting(source), partial(add, source), touching.reading(total), release]
    return Method(
        looped(in_turn(steps)), partial(total.fill, 10), lambda: bool((total == 12 - rank).all())
    )


def _rmacore_sum(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    window, peer = stack.enter_context(team.window(length, "f8")), 1 - team.rank
    added, read = stack.enter_context(team.flag()), stack.enter_context(team.flag())
    theirs, steps = window.at(peer), 0

    def add(atomic: bool, source: NumPyArray) -> None:
        nonlocal steps
        read.wait(steps)
        steps += 1
        theirs.accumulate(source, flag=added, atomic=atomic)
        added.wait(steps)

    release = partial(read.add, rank=peer)
    return {
        name: _sum_method(partial(add, atomic), release, window.local, team.rank)
        for name, atomic in (("accumulate(atomic=False)", False), ("accumulate", True))
    }


def _mpi4py_sum(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    peer, total, inbox = 1 - comm.rank, np.empty(length), np.empty(length)

    def by_message(source: NumPyArray) -> None:
        comm.Sendrecv(source, peer, 0, inbox, peer)
        np.add(total, inbox, total)

    def by_window(window: Any, theirs: NumPyArray | None, source: NumPyArray) -> None:
        read.wait()
        if theirs is None:
            window.Accumulate(source, peer)
            window.Flush(peer)
        else:
            np.add(theirs, source, theirs)
        added.meet()

    added, read = (shared_memory.counts(stack, comm, [peer]) for _ in range(2))
    read.post()
    methods = {"Sendrecv, NumPy's add": _sum_method(by_message, tuple, total, comm.rank)}
    for kind, window, own, theirs in _open_windows(stack, comm, (length,), "f8"):
        ways = {"Accumulate": None} | ({} if theirs is None else {"NumPy's add": theirs})
        for name, mapped in ways.items():
            add = partial(by_window, window, mapped)
            methods[name + kind] = _sum_method(add, read.post, own, comm.rank)
    return methods
