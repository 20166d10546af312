"""From slabs of the first axis to slabs of the second, as in an FFT, and a matrix transpose."""

from __future__ import annotations

import importlib.util
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from benchmarks import peers, shared_memory
from benchmarks.case import Case, Method, NumPyArray, Work, fastest, in_turn, looped, one_copy
from benchmarks.touching import reading, rewriting


def cases(quick: bool) -> list[Case]:
    def case(name: str, title: str, problem: Problem, **targets: Any) -> Case:
        return Case(
            name=name,
            title=title,
            rmacore=partial(_rmacore, problem),
            mpi4py=partial(_mpi4py_transpose if problem.transposed else _mpi4py_slabs, problem),
            torch=partial(_dtensor, problem),
            limit=one_copy(problem.nbytes),
            **targets,
        )

    def slabs(name: str, n: int) -> Case:
        title, problem = f"Slab to slab, {n}³ complex", Problem((n, n, n), "c16")
        return case(name, title, problem, must=1.25, goal=2, must_on_two_hosts=1 / 1.1)

    small = slabs("slab/64", 16 if quick else 64)
    own = replace(
        small,
        name="slab/64-own",
        title=f"{small.title}, from own arrays",
        rmacore=partial(_own_arrays, Problem((16 if quick else 64,) * 3, "c16")),
        mapped=False,
        must_on_fast_link=0.9,
        must_on_two_hosts=0.9,
    )
    n = 200 if quick else 4000
    matrix = Problem((n, n), "f8", transposed=True)
    return [
        small,
        own,
        slabs("slab/256", 32 if quick else 256),
        case("transpose/4000", f"Transpose, {n}² float64", matrix, must=2, goal=3),
    ]


@dataclass(frozen=True)
class Problem:
    """A global array on two ranks. If ``transposed``, the target is stored with axes reversed."""

    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False

    @property
    def source_shape(self) -> tuple[int, ...]:
        return (self.shape[0] // 2, *self.shape[1:])

    @property
    def target_shape(self) -> tuple[int, ...]:
        shape = (self.shape[0], self.shape[1] // 2, *self.shape[2:])
        return shape[::-1] if self.transposed else shape

    @cached_property
    def nbytes(self) -> int:
        return int(np.prod(self.source_shape)) * np.dtype(self.dtype).itemsize

    def half(self, axis: int, rank: int) -> tuple[slice, ...]:
        """The share of ``rank`` along an axis."""
        length = self.shape[axis] // 2
        share = slice(rank * length, (rank + 1) * length)
        return tuple(share if other == axis else slice(None) for other in range(len(self.shape)))

    def source(self, rank: int) -> NumPyArray:
        """Each element holds its place in the global array."""
        count = int(np.prod(self.source_shape))
        array = np.arange(rank * count, (rank + 1) * count, dtype=self.dtype)
        if array.dtype.kind == "c":
            array *= 1 + 2j
        return array.reshape(self.source_shape)

    def method(
        self, work: Work, rank: int, source: NumPyArray, target: NumPyArray, **notes: object
    ) -> Method:
        """Writes the source, does the work, and reads the target."""

        def check() -> bool:
            # A few rows at a time, which spares memory as large as the data.
            rows = target.T if self.transposed else target
            row = np.arange(np.prod(self.shape[1:])).reshape(1, *self.shape[1:])
            mine, scale = row[self.half(1, rank)], 1 + 2j if target.dtype.kind == "c" else 1
            step = max(1, 2**16 // mine.size)
            for first in range(0, len(rows), step):
                some = rows[first : first + step]
                starts = np.arange(first, first + len(some)) * row.size
                if not np.array_equal(some, np.add.outer(starts, mine[0]) * scale):
                    return False
            return True

        run = looped(rewriting(source), work, reading(target))
        return Method(run, lambda: target.fill(-1), check, notes=notes)


def planned(problem: Problem, team: Any, stack: ExitStack, *, windows: bool) -> Method:
    """``plan_reshard`` between two windows, or between two arrays of the application's."""
    import rmacore as rma

    source = problem.source(team.rank)
    if windows:
        values, source = source, stack.enter_context(team.window(source.shape, source.dtype)).local
        source[...] = values
        target = stack.enter_context(team.window(problem.target_shape, problem.dtype)).local
    else:
        target = np.empty(problem.target_shape, problem.dtype)
    rest = (1,) * (len(problem.shape) - 2)
    rows, columns = (rma.Block(problem.shape, (*grid, *rest)) for grid in ((2, 1), (1, 2)))
    plan = rma.plan_reshard(team, source, rows, target.T if problem.transposed else target, columns)
    stack.enter_context(plan)
    scratch = [line.strip() for line in plan.explain().splitlines() if "scratch" in line.lower()]
    return problem.method(plan.run, team.rank, source, target, explain="; ".join(scratch))


def _rmacore(problem: Problem, team: Any, stack: ExitStack) -> dict[str, Method]:
    return {
        "plan_reshard": planned(problem, team, stack, windows=True),
        **_own_arrays(problem, team, stack),
    }


def _own_arrays(problem: Problem, team: Any, stack: ExitStack) -> dict[str, Method]:
    return {"plan_reshard, own arrays": planned(problem, team, stack, windows=False)}


def _overlapped(comm: Any, stack: ExitStack, send: Any, receive: Any, meanwhile: Work) -> Work:
    from mpi4py import MPI

    made = comm.Recv_init(receive, 1 - comm.rank), comm.Send_init(send, 1 - comm.rank)
    requests = [peers.freed(stack, request) for request in made]
    start, wait = partial(MPI.Prequest.Startall, requests), partial(MPI.Request.Waitall, requests)
    return in_turn([start, meanwhile, wait])


def _mpi4py_slabs(problem: Problem, comm: Any, stack: ExitStack) -> dict[str, Method]:
    rank, peer = comm.rank, 1 - comm.rank
    source, target = problem.source(rank), np.empty(problem.target_shape, problem.dtype)
    window, exposed = peers.window(stack, comm, target.shape, target.dtype)
    columns, rows = ([problem.half(axis, r) for r in (0, 1)] for axis in (1, 0))
    sent = [peers.subarray(stack, source.shape, box, source.dtype) for box in columns]
    received = [peers.subarray(stack, target.shape, box, target.dtype) for box in rows]
    messages = [source, sent], [target, received]
    planned_alltoallw = peers.freed(stack, comm.Alltoallw_init(*messages))
    buffer = np.empty((2, *target[rows[0]].shape), target.dtype)
    packs = [peers.copier(buffer[r], source[columns[r]]) for r in (0, 1)]
    keep = peers.copier(target[rows[rank]], source[columns[rank]])
    typed, arrival = [source, 1, sent[peer]], target[rows[peer]]
    works: dict[str, Work] = {
        "Alltoallw": partial(comm.Alltoallw, *messages),
        "persistent Alltoallw": in_turn([planned_alltoallw.Start, planned_alltoallw.Wait]),
        "NumPy packing, Alltoall": in_turn([*packs, partial(comm.Alltoall, buffer, target)]),
        "persistent subarray": _overlapped(comm, stack, typed, arrival, keep),
        "NumPy packing, persistent send": in_turn(
            [packs[peer], _overlapped(comm, stack, buffer[peer], arrival, keep)]
        ),
    }
    if importlib.util.find_spec("mpi4py_fft"):
        from mpi4py_fft.pencil import Pencil, Subcomm

        grid = Subcomm(comm, [2, 1, 1])
        stack.callback(grid.destroy)
        pencil = Pencil(grid, problem.shape, axis=1)
        transfer = pencil.transfer(pencil.pencil(0), problem.dtype)
        stack.callback(transfer.destroy)
        works["mpi4py-fft"] = partial(transfer.forward, source, target)
    methods = {name: problem.method(work, rank, source, target) for name, work in works.items()}
    put = partial(window.Put, typed, peer, (rank * arrival.nbytes, arrival.size, _basic(source)))
    keep_exposed = peers.copier(exposed[rows[rank]], source[columns[rank]])
    fenced = in_turn([window.Fence, put, keep_exposed, window.Fence])
    methods["Put and Fence"] = problem.method(fenced, rank, source, exposed)
    return methods | _shared(problem, comm, stack, source, target)


def _shared(
    problem: Problem, comm: Any, stack: ExitStack, source: NumPyArray, target: NumPyArray
) -> dict[str, Method]:
    """Each rank writes the other's target, or reads its source. The other array is its own."""
    if not shared_memory.is_possible(comm):
        return {}
    rank, peer = comm.rank, 1 - comm.rank
    _, sources = peers.shared_window(stack, comm, source.shape, source.dtype)
    _, targets = peers.shared_window(stack, comm, target.shape, target.dtype)
    sources[rank][...], targets[rank][...] = source, 0
    meet = shared_memory.counts(stack, comm, [peer]).meet
    copier = _transposer if problem.transposed else peers.copier

    def copy(into: NumPyArray, out_of: NumPyArray, sender: int, receiver: int) -> Work:
        place = problem.half(int(problem.transposed), sender)
        return copier(into[place], out_of[problem.half(1, receiver)])

    push = [copy(targets[other], source, rank, other) for other in (peer, rank)]
    pull = [copy(target, sources[other], other, rank) for other in (peer, rank)]
    arrays = {"push": (push, source, targets[rank]), "pull": (pull, sources[rank], target)}
    return {
        f"shared window, {way}": problem.method(in_turn([meet, *copies, meet]), rank, *sides)
        for way, (copies, *sides) in arrays.items()
    }


def _basic(array: NumPyArray) -> Any:
    from mpi4py import MPI

    return MPI.Datatype.fromcode(array.dtype.char)


def _transposer(target: NumPyArray, source: NumPyArray) -> Work:
    """NumPy's quickest ``target[...] = source.T``: whole, or in tiles that fit the caches."""

    def tiled(height: int, width: int) -> Work:
        tops, lefts = range(0, len(target), height), range(0, len(source), width)
        tiles = [np.s_[i : i + height, j : j + width] for i in tops for j in lefts]
        return in_turn(peers.assignment(target[tile], source.T[tile]) for tile in tiles)

    n = max(target.shape)
    return fastest(*(tiled(*tile) for tile in [(n, n), (n, 32), (n, 256), (64, 64), (256, 256)]))


def _mpi4py_transpose(problem: Problem, comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    rank, peer, n = comm.rank, 1 - comm.rank, problem.shape[0]
    source, target = problem.source(rank), np.empty(problem.target_shape)
    halves = [problem.half(1, r) for r in (0, 1)]
    squares = [peers.subarray(stack, source.shape, box, "f8") for box in halves]
    column = peers.freed(stack, MPI.DOUBLE.Create_vector(n // 2, 1, n))
    turned = peers.freed(stack, column.Create_hvector(n // 2, 1, 8).Commit())
    buffer = np.zeros((n // 2, n // 2))
    window, exposed = peers.window(stack, comm, buffer.shape, "f8")
    exposed.fill(0)
    keep = _transposer(target[halves[rank]], source[halves[rank]])
    typed, arrival = [source, 1, squares[peer]], target[halves[peer]]
    put = partial(window.Put, typed, peer, (0, buffer.size, MPI.DOUBLE))
    works: dict[str, Work] = {
        "Alltoallw": partial(
            comm.Alltoallw, [source, squares], [target, ([1, 1], [0, 4 * n]), [turned, turned]]
        ),
        "persistent subarray, NumPy transpose": in_turn(
            [_overlapped(comm, stack, typed, buffer, keep), _transposer(arrival, buffer)]
        ),
        "NumPy transpose, persistent subarray": in_turn(
            [
                _transposer(buffer, source[halves[peer]]),
                _overlapped(comm, stack, buffer, [target, 1, squares[peer]], keep),
            ]
        ),
        "Put and Fence, NumPy transpose": in_turn(
            [window.Fence, put, keep, window.Fence, _transposer(arrival, exposed)]
        ),
    }
    methods = {name: problem.method(work, rank, source, target) for name, work in works.items()}
    return methods | _shared(problem, comm, stack, source, target)


def _dtensor(problem: Problem, distributed: Any, stack: ExitStack) -> dict[str, Method]:
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    rank, mesh = distributed.get_rank(), init_device_mesh("cpu", (2,))
    # Gloo moves no complex numbers, so they go as pairs along the last axis.
    values = problem.source(rank)
    source = DTensor.from_local(torch.from_numpy(values.view("f8")), mesh, [Shard(0)])
    results: list[Any] = []

    def work() -> None:
        part = source.redistribute(mesh, [Shard(1)]).to_local()
        results[:] = [(part.T if problem.transposed else part).contiguous()]
        reading(results[0].numpy())()

    def check() -> bool:
        return problem.method(work, rank, values, results[0].numpy().view(problem.dtype)).check()

    return {"DTensor": Method(looped(rewriting(values), work), results.clear, check)}
