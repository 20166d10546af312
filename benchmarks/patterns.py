"""The access patterns of real codes, after DDTBench: each goes to the other rank and back.

A rank reads and rewrites what it got before it sends it back.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers, shared_memory
from benchmarks.case import Case, Method, NumPyArray, Work, fastest, in_turn, looped, one_copy
from benchmarks.touching import rewriting


class Selection(NamedTuple):
    """The part of an array that travels: a basic index, or a list of rows."""

    shape: tuple[int, ...]
    dtype: str
    where: Any


def cases(quick: bool) -> list[Case]:
    n, rows, listed = (16, 500, 30) if quick else (128, 50_000, 3000)
    shuffled = np.random.default_rng(0).permutation(rows)[:listed]

    def face(index: Any) -> list[Selection]:
        return [Selection((n + 2,) * 3, "f8", index)]

    def atoms(dtype: str, *row: int) -> Selection:
        return Selection((rows, *row), dtype, shuffled)

    def rows_of(width: int) -> list[Selection]:
        return [Selection((n // 2,) * 3 + (width,), "f8", np.s_[:, :, 1])]

    patterns = {
        "face-0": (f"{n}² face of a cube, across axis 0", face(np.s_[1, 1:-1, 1:-1])),
        "face-1": (f"{n}² face of a cube, across axis 1", face(np.s_[1:-1, 1, 1:-1])),
        "face-2": (f"{n}² face of a cube, across axis 2", face(np.s_[1:-1, 1:-1, 1])),
        "rows-3": (f"{n // 2}² strided rows of 3 float64", rows_of(3)),
        "rows-5": (f"{n // 2}² strided rows of 5 float64", rows_of(5)),
        "list-1": (f"{listed} shuffled float32", [atoms("f4")]),
        "list-3": (f"{listed} shuffled rows of 3 float32", [atoms("f4", 3)]),
        "atoms": (
            f"{listed} shuffled rows of 5 arrays, one flag",
            [atoms("f8", 3), atoms("f8", 3), atoms("f8"), atoms("i4"), atoms("i4")],
        ),
        "fields": (
            "Edges of 4 arrays, 3 cells wide, one flag",
            [Selection((n // 4, n // 2, n // 2), "f4", np.s_[:, :, 3:6])] * 3
            + [Selection((n // 2, n // 2), "f4", np.s_[:, 3:6])],
        ),
    }
    return [
        Case(
            name=f"pattern/{name}",
            title=title,
            rmacore=partial(_rmacore, parts),
            mpi4py=partial(_mpi4py, parts),
            limit=one_copy(sum(np.empty(p.shape, p.dtype)[p.where].nbytes for p in parts)),
            must=1,
        )
        for name, (title, parts) in patterns.items()
    ]


def _method(
    run: Callable[[int], None], rank: int, parts: list[Selection], arrays: list[NumPyArray]
) -> Method:
    def values(number: int) -> NumPyArray:
        shape, dtype, _ = parts[number]
        return np.arange(number, number + np.prod(shape), dtype=dtype).reshape(shape)

    def reset() -> None:
        for number, array in enumerate(arrays):
            array[...] = values(number) if rank == 0 else -1

    def check() -> bool:
        for number, (part, array) in enumerate(zip(parts, arrays, strict=True)):
            expected = values(number) if rank == 0 else np.full_like(array, -1)
            expected[part.where] = values(number)[part.where]
            if not np.array_equal(array, expected):
                return False
        return True

    return Method(run, reset, check, divisor=2)


def _update(parts: list[Selection], arrays: list[NumPyArray]) -> Work:
    return in_turn(rewriting(a, [part.where]) for a, part in zip(arrays, parts, strict=True))


def _there_and_back(
    rank: int, parts: list[Selection], arrays: list[NumPyArray], out: list[Work], back: list[Work]
) -> Method:
    out = [_update(parts, arrays), *out]
    return _method(looped(*(out + back if rank == 0 else back + out)), rank, parts, arrays)


def _rmacore(parts: list[Selection], team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    windows = [stack.enter_context(team.window(part.shape, part.dtype)) for part in parts]
    arrived = stack.enter_context(team.flag())
    pairs = [
        (rma.local(window.local)[part.where], window.at(1 - team.rank)[part.where])
        for window, part in zip(windows, parts, strict=True)
    ]
    *others, (last_source, last) = pairs
    arrays = [window.local for window in windows]
    trips, answers, update = 0, team.rank == 1, _update(parts, arrays)

    def run(times: int) -> None:
        nonlocal trips
        for count in range(trips + 1, trips + times + 1):
            if answers:
                arrived.wait(count)
            update()
            for source, region in others:
                region.put(source)
            last.put(last_source, flag=arrived)
            if not answers:
                arrived.wait(count)
        trips += times

    plans = [rma.plan_exchange(team, pairs if team.rank == sender else []) for sender in (0, 1)]
    runs = [stack.enter_context(plan).run for plan in plans]
    out, back = runs[team.rank], runs[1 - team.rank]
    return {
        "kept regions": _method(run, team.rank, parts, arrays),
        "plan_exchange": _there_and_back(team.rank, parts, arrays, [out], [back]),
    }


def _mpi4py(parts: list[Selection], comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    arrays = [np.zeros(part.shape, part.dtype) for part in parts]
    selections = [(array, part.where) for array, part in zip(arrays, parts, strict=True)]

    def method(message: Any, packs: list[Work], unpacks: list[Work]) -> Method:
        send = peers.freed(stack, comm.Send_init(message, 1 - comm.rank))
        receive = peers.freed(stack, comm.Recv_init(message, 1 - comm.rank))
        out, back = [*packs, send.Start, send.Wait], [receive.Start, receive.Wait, *unpacks]
        return _there_and_back(comm.rank, parts, arrays, out, back)

    members, addresses = zip(*(_datatype(stack, *each) for each in selections), strict=True)
    struct = MPI.Datatype.Create_struct([1] * len(parts), addresses, members)
    typed = [MPI.BOTTOM, 1, peers.freed(stack, struct.Commit())]
    if len(parts) == 1:
        typed = [MPI.buffer.fromaddress(addresses[0], 0), 1, members[0].Commit()]

    buffer = np.zeros(_packed_ends(parts, arrays)[-1], "u1")
    methods = {
        "persistent datatype": method(typed, [], []),
        "NumPy packing": method(buffer, *_packings(parts, arrays, buffer)),
    }
    return methods | (_shared(parts, comm, stack) if shared_memory.is_possible(comm) else {})


def _shared(parts: list[Selection], comm: Any, stack: ExitStack) -> dict[str, Method]:
    rank = comm.rank
    windows = [peers.shared_window(stack, comm, part.shape, part.dtype)[1] for part in parts]
    mine, theirs = ([window[r] for window in windows] for r in (rank, 1 - rank))
    # One buffer serves both ways, since the ranks take turns.
    buffer = peers.shared_window(stack, comm, (_packed_ends(parts, mine)[-1],), "u1")[1][0]
    for array in *mine, buffer:
        array.fill(0)
    post, wait, _ = shared_memory.counts(stack, comm, [1 - rank])

    def copies(targets: list[NumPyArray], sources: list[NumPyArray]) -> list[Work]:
        if isinstance(parts[0].where, np.ndarray):
            # NumPy cannot copy from one list of rows to another without a buffer.
            own = np.zeros_like(buffer)
            return _packings(parts, sources, own)[0] + _packings(parts, targets, own)[1]
        triples = zip(parts, targets, sources, strict=True)
        return [peers.copier(target[p.where], source[p.where]) for p, target, source in triples]

    packs, unpacks = _packings(parts, mine, buffer)
    ways = {
        "push": ([*copies(theirs, mine), post], [wait]),
        "pull": ([post], [wait, *copies(mine, theirs)]),
        "NumPy packing": ([*packs, post], [wait, *unpacks]),
    }
    return {
        f"shared window, {way}": _there_and_back(rank, parts, mine, *steps)
        for way, steps in ways.items()
    }


def _packed_ends(parts: list[Selection], arrays: list[NumPyArray]) -> NumPyArray:
    """Where each array's packed bytes end."""
    return np.cumsum([array[part.where].nbytes for array, part in zip(arrays, parts, strict=True)])


def _packings(
    parts: list[Selection], arrays: list[NumPyArray], buffer: NumPyArray
) -> tuple[list[Work], list[Work]]:
    """The copies from the arrays to ``buffer``, and back."""
    pieces = zip(arrays, parts, np.split(buffer, _packed_ends(parts, arrays)[:-1]), strict=True)
    pairs = [_packing(array, part.where, piece) for array, part, piece in pieces]
    return [pack for pack, _ in pairs], [unpack for _, unpack in pairs]


def _datatype(stack: ExitStack, array: NumPyArray, where: Any) -> tuple[Any, int]:
    """The datatype of ``array[where]``, and the address of its origin."""
    from mpi4py import MPI

    made = MPI.Datatype.fromcode(array.dtype.char)
    if isinstance(where, np.ndarray):
        width = array[0].size
        made = made.Create_indexed_block(width, (where * width).tolist())
        return peers.freed(stack, made), array.ctypes.data
    view = array[where]
    axes = list(zip(view.shape, view.strides, strict=True))
    block = axes.pop()[0] if view.strides[-1] == view.itemsize else 1
    for count, stride in reversed(axes):
        made, block = peers.freed(stack, made.Create_hvector(count, block, stride)), 1
    return made, view.ctypes.data


def _packing(array: NumPyArray, where: Any, piece: NumPyArray) -> tuple[Work, Work]:
    """NumPy's quickest copies from ``array[where]`` to the bytes ``piece``, and back."""
    packed = piece.view(array.dtype).reshape(array[where].shape)
    if not isinstance(where, np.ndarray):
        return peers.copier(packed, array[where]), peers.copier(array[where], packed)
    row = f"V{array[0].nbytes}"
    pairs = [(array, packed), (array.reshape(-1).view(row), piece.view(row))]
    # Any mode but "raise" lets take write straight to its output.
    takes = [partial(whole.take, where, 0, out, "clip") for whole, out in pairs]
    stores = [partial(whole.__setitem__, where, values) for whole, values in pairs]
    return fastest(*takes), fastest(*stores, partial(pairs[1][0].put, where, pairs[1][1], "clip"))
