"""The collective calls that a solver makes at every step.

Where arrays move, each sender fills its array before every call, and each receiver reads all of
its result afterwards. The peers receive into arrays that they keep, so each result is done with
before the next call. rmacore's ``gather`` and ``alltoallv`` make a new array every time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers, shared_memory
from benchmarks.case import Case, Method, NumPyArray, Work, in_turn, looped

_LENGTH = 100
_KIB, _MIB = 1 << 10, 1 << 20
# What a peer passes through a shared window between two barriers, in float64.
_CHUNK = 32 << 10


def cases(quick: bool) -> list[Case]:
    sizes = {"64KiB": 64 * _KIB, "8MiB": 256 * _KIB if quick else 8 * _MIB}
    between = {"4KiB": 4 * _KIB, "32KiB": 32 * _KIB, "33KiB": 33 * _KIB, "1MiB": _MIB}
    between = {} if quick else between | {"64MiB": 64 * _MIB}
    bucket = (256 * _KIB if quick else 25 * _MIB) // 4
    small, large = _sized("allreduce", sizes, _allreduce, _mpi4py_allreduce, must=1.2, goal=2)
    return [
        Case(
            name="collective/barrier",
            title="barrier",
            rmacore=lambda team, stack: {"barrier": _meeting(team.barrier)},
            mpi4py=_mpi4py_barrier,
            must=1,
            goal=2,
            must_on_fast_link=0.8,
            must_on_two_hosts=0.9,
        ),
        Case(
            name="collective/number",
            title="allreduce of a float",
            rmacore=partial(_rmacore, float),
            mpi4py=_mpi4py_number,
            must=1,
            goal=2,
            must_on_fast_link=1,
            must_on_two_hosts=0.9,
        ),
        Case(
            name="collective/array",
            title=f"allreduce of {_LENGTH} float64",
            rmacore=partial(_rmacore, partial(np.full, _LENGTH, dtype="f8")),
            mpi4py=partial(_mpi4py_buffers, _LENGTH),
        ),
        small,
        replace(large, must_on_fast_link=0.9, must_on_two_hosts=0.9),
        Case(
            name="collective/allreduce-25MiB",
            title="allreduce of 25 MiB a rank, which is a bucket of DDP's",
            rmacore=partial(_allreduce_in_place, bucket),
            torch=partial(_gloo_allreduce, bucket),
            mapped=False,
            must_on_ucx=1,
        ),
        *_sized("allreduce", between, _allreduce, _mpi4py_allreduce),
        *_sized("plan_allreduce", {"8MiB": sizes["8MiB"]}, _plan, _mpi4py_plan, must=0.9, goal=1.2),
        *_sized("broadcast", sizes, _broadcast, _mpi4py_broadcast, must=1, goal=2),
        *_sized("gather", sizes, _gather, _mpi4py_gather, must=1, goal=2),
        *_sized("alltoallv", sizes, _alltoallv, _mpi4py_alltoallv, must=1, goal=2),
    ]


def _sized(call: str, sizes: dict[str, int], ours: Any, theirs: Any, **aims: Any) -> Iterator[Case]:
    for name, nbytes in sizes.items():
        yield Case(
            name=f"collective/{call}-{name}",
            title=f"{call} of {name[:-3]} {name[-3:]} a rank",
            rmacore=partial(ours, nbytes // 8),
            mpi4py=partial(theirs, nbytes // 8),
            **aims,
        )


# A barrier and a few numbers


def _meeting(barrier: Work) -> Method:
    return Method(looped(barrier), lambda: None, lambda: True)


def _mpi4py_barrier(comm: Any, stack: ExitStack) -> dict[str, Method]:
    request = peers.freed(stack, comm.Barrier_init())
    methods = {
        "Barrier": _meeting(comm.Barrier),
        "persistent Barrier": _meeting(in_turn([request.Start, request.Wait])),
    }
    if shared_memory.is_possible(comm):
        methods["Allocate_shared"] = _meeting(_polled_barrier(comm, stack))
    return methods


def _polled_barrier(comm: Any, stack: ExitStack) -> Work:
    return shared_memory.counts(stack, comm, [1 - comm.rank]).meet


def _returning(work: Callable[[], Any]) -> Method:
    """Ranks 0 and 1 give 1 and 2."""
    results: list[Any] = []

    def run(times: int) -> None:
        for _ in range(times):
            result = work()
        results.append(result)

    return Method(run, results.clear, lambda: bool(np.all(results[0] == 3)))


def _rmacore(make: Callable[[int], Any], team: Any, stack: ExitStack) -> dict[str, Method]:
    return {"allreduce": _returning(partial(team.allreduce, make(team.rank + 1)))}


def _mpi4py_buffers(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    own, total = np.full(length, comm.rank + 1.0), np.empty(length)
    request = peers.freed(stack, comm.Allreduce_init(own, total))
    works = {
        "Allreduce": partial(comm.Allreduce, own, total),
        "persistent Allreduce": in_turn([request.Start, request.Wait]),
    }
    return {
        name: Method(looped(work), lambda: total.fill(0), lambda: bool(np.all(total == 3)))
        for name, work in works.items()
    }


def _mpi4py_number(comm: Any, stack: ExitStack) -> dict[str, Method]:
    number = comm.rank + 1.0
    methods = {
        "allreduce": _returning(partial(comm.allreduce, number)),
        **_mpi4py_buffers(1, comm, stack),
    }
    if not shared_memory.is_possible(comm):
        return methods
    _, parts = peers.shared_window(stack, comm, [16], "f8")
    first, second, own = parts[0].data, parts[1].data, parts[comm.rank].data
    turns = itertools.cycle([0, 8])

    def shared() -> Any:
        own[turn := next(turns)] = number
        barrier()
        return first[turn] + second[turn]

    barrier = _polled_barrier(comm, stack)
    return methods | {"Allocate_shared": _returning(shared)}


# Arrays. Rank ``r`` fills its own with ``r + 1``.


def _method(source: NumPyArray | None, rank: int, work: Work, wanted: NumPyArray | None) -> Method:
    """``work`` returns the result, which is ``wanted``, or None on a rank that has none."""
    results: list[Any] = [None]
    read = np.maximum.reduce

    def run(times: int) -> None:
        for _ in range(times):
            if source is not None:
                source.fill(rank + 1)
            result = None
            result = work()
            if wanted is not None:
                read(result)
        results[0] = result

    def check() -> bool:
        if wanted is None:
            return True
        right = np.array_equal(results[0], wanted)
        results[0].fill(0)  # The next method may have the same array.
        return right

    return Method(run, lambda: None, check)


def _into(target: NumPyArray | None, *steps: Work) -> Work:
    def work() -> NumPyArray | None:
        for step in steps:
            step()
        return target

    return work


def _persistent(stack: ExitStack, target: NumPyArray | None, request: Any) -> Work:
    return _into(target, peers.freed(stack, request).Start, request.Wait)


def _through_window(
    comm: Any, stack: ExitStack, length: int, outgoing: Any, incoming: Any
) -> list[Work]:
    """Passes ``length`` elements to the other rank, a chunk at a time. Either array may be None."""
    chunk = min(length // 2, _CHUNK)
    _, parts = peers.shared_window(stack, comm, [2, chunk], "f8")
    barrier, steps = _polled_barrier(comm, stack), list[Work]()
    for number, start in enumerate(range(0, length, chunk)):
        piece = slice(start, start + chunk)
        if outgoing is not None:
            steps.append(peers.copier(parts[comm.rank][number % 2], outgoing[piece]))
        steps.append(barrier)
        if incoming is not None:
            steps.append(peers.copier(incoming[piece], parts[1 - comm.rank][number % 2]))
    return steps


def _allreduce(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    own, total = np.zeros(length), np.zeros(length)
    work = partial(team.allreduce, own, out=total)
    return {"allreduce": _method(own, team.rank, work, np.full(length, 3.0))}


def _allreduce_in_place(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    own = np.zeros(length, "f4")
    work = partial(team.allreduce, own, out=own)
    return {"allreduce": _method(own, team.rank, work, np.full(length, 3, "f4"))}


def _gloo_allreduce(length: int, distributed: Any, stack: ExitStack) -> dict[str, Method]:
    import torch

    own = np.zeros(length, "f4")
    work = _into(own, partial(distributed.all_reduce, torch.from_numpy(own)))
    return {"gloo all_reduce": _method(own, distributed.get_rank(), work, np.full(length, 3, "f4"))}


def _mpi4py_allreduce(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    own, total = np.zeros(length), np.zeros(length)
    works = {
        "Allreduce": _into(total, partial(comm.Allreduce, own, total)),
        "persistent Allreduce": _persistent(stack, total, comm.Allreduce_init(own, total)),
    }
    wanted = np.full(length, 3.0)
    return {name: _method(own, comm.rank, work, wanted) for name, work in works.items()}


def _plan(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    window = stack.enter_context(team.window(length, "f8"))
    plan = stack.enter_context(rma.plan_allreduce(team, window))
    work = _into(window.local, plan.run)
    return {"plan_allreduce": _method(window.local, team.rank, work, np.full(length, 3.0))}


def _mpi4py_plan(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    _, parts = peers.shared_window(stack, comm, [length], "f8")
    own, other, half = parts[comm.rank], parts[1 - comm.rank], length // 2
    meet = _polled_barrier(comm, stack)

    def by_pieces(chunk: int) -> Work:
        steps: list[Work] = []
        for start in range(comm.rank * half, (comm.rank + 1) * half, chunk):
            here, there = own[start : start + chunk], other[start : start + chunk]
            steps += partial(np.add, here, there, here), peers.assignment(there, here)
        return _into(own, meet, *steps, meet)

    works = {
        "Allocate_shared": by_pieces(half),
        "Allocate_shared, in pieces": by_pieces(min(half, _CHUNK // 2)),
        "Allreduce": _into(own, partial(comm.Allreduce, MPI.IN_PLACE, own)),
    }
    wanted = np.full(length, 3.0)
    return {name: _method(own, comm.rank, work, wanted) for name, work in works.items()}


def _from_root(array: NumPyArray, rank: int, works: dict[str, Work]) -> dict[str, Method]:
    source, wanted = (None, np.ones(array.size)) if rank else (array, None)
    return {name: _method(source, rank, work, wanted) for name, work in works.items()}


def _broadcast(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    array = np.zeros(length)
    return _from_root(array, team.rank, {"broadcast": partial(team.broadcast, array, out=array)})


def _mpi4py_broadcast(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    array = np.zeros(length)
    ends = (None, array) if comm.rank else (array, None)
    works = {
        "Bcast": _into(array, partial(comm.Bcast, array)),
        "persistent Bcast": _persistent(stack, array, comm.Bcast_init(array)),
        "Allocate_shared": _into(array, *_through_window(comm, stack, length, *ends)),
    }
    return _from_root(array, comm.rank, works)


def _to_root(part: NumPyArray, rank: int, works: dict[str, Work]) -> dict[str, Method]:
    wanted = None if rank else np.repeat([1.0, 2.0], part.size)
    return {name: _method(part, rank, work, wanted) for name, work in works.items()}


def _gather(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    part, layout = np.zeros(length), rma.Block((2 * length,), (2,))
    return _to_root(part, team.rank, {"gather": partial(rma.gather, team, part, layout)})


def _mpi4py_gather(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    part, whole = np.zeros(length), None if comm.rank else np.zeros(2 * length)
    if whole is None:
        steps = _through_window(comm, stack, length, part, None)
    else:
        steps = _through_window(comm, stack, length, None, whole[length:])
        steps.insert(0, peers.copier(whole[:length], part))
    works = {
        "Gather": _into(whole, partial(comm.Gather, part, whole)),
        "persistent Gather": _persistent(stack, whole, comm.Gather_init(part, whole)),
        "Allocate_shared": _into(whole, *steps),
    }
    return _to_root(part, comm.rank, works)


def _swapping(rows: NumPyArray, rank: int, works: dict[str, Work]) -> dict[str, Method]:
    wanted = np.repeat([1.0, 2.0], rows.size // 2)
    return {name: _method(rows, rank, work, wanted) for name, work in works.items()}


def _alltoallv(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    rows, counts = np.zeros(length), np.full(2, length // 2)
    return _swapping(rows, team.rank, {"alltoallv": lambda: team.alltoallv(rows, counts)[0]})


def _mpi4py_alltoallv(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    """As in rmacore's call, a rank does not know what it will receive."""
    rows, counts, arriving = np.zeros(length), np.full(2, length // 2), np.zeros(2, int)
    room, rank, other = np.zeros(length), comm.rank, 1 - comm.rank
    _, parts = peers.shared_window(stack, comm, [2, length // 2], "f8")
    turns = itertools.cycle([(parts[rank][turn], parts[other][turn]) for turn in (0, 1)])

    def halves(array: NumPyArray, lengths: Sequence[int]) -> tuple[NumPyArray, NumPyArray]:
        return array[: lengths[0]], array[lengths[0] : lengths[0] + lengths[1]]

    def messages() -> NumPyArray:
        comm.Alltoall(counts, arriving)
        lengths = arriving.tolist()
        received = room[: sum(lengths)]
        comm.Alltoallv([rows, counts.tolist()], [received, lengths])
        return received

    def shared() -> NumPyArray:
        (outbox, inbox), sent = next(turns), halves(rows, counts.tolist())
        outbox[: len(sent[other])] = sent[other]
        comm.Alltoall(counts, arriving)
        received = halves(room, lengths := arriving.tolist())
        received[rank][...] = sent[rank]
        received[other][...] = inbox[: lengths[other]]
        return room[: sum(lengths)]

    return _swapping(rows, rank, {"Alltoall and Alltoallv": messages, "Allocate_shared": shared})
