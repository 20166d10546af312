"""The faces of a periodic halo, one cell wide, around a cube of float64 on each rank."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers, shared_memory
from benchmarks.case import Case, Method, NumPyArray, Work, fastest, in_turn, looped, one_copy
from benchmarks.touching import reading, rewriting

Grid = tuple[int, int, int]
Box = tuple[slice, ...]
INSIDE = slice(1, -1)


def cases(quick: bool) -> list[Case]:
    def case(name: str, n: int, grid: Grid, remark: str = "", **targets: Any) -> Case:
        shape = Shape(n, grid, targets.pop("axes", 3), targets.pop("twisted", False))
        return Case(
            name=f"halo/{name}",
            title=f"{'Six' if shape.axes == 3 else 'Two'}-face halo, {n}³ a rank{remark}",
            rmacore=partial(_rmacore, shape),
            mpi4py=partial(_mpi4py, shape),
            limit=one_copy(2 * shape.axes * n * n * 8),
            ranks=math.prod(grid),
            **targets,
        )

    pair, large, crowd = (2, 1, 1), 8 if quick else 128, (3, 1, 1) if quick else (2, 2, 2)
    remote = ", all to the other rank"
    return [
        case("16", 16, pair, must=1.5, goal=3),
        case("32", 32, pair, must=1.5, goal=3, must_on_two_hosts=1 / 1.25, must_on_ucx=1),
        case("128", large, pair, must=1.1, goal=1.5, must_on_two_hosts=1 / 1.25),
        case("across", 32, (1, 1, 2), ", split across its rows", must=1.5, goal=3),
        case("crowded", 32, crowd, f", {math.prod(crowd)} ranks on 2 cores", must=1.25, goal=3),
        # Above, four of a pair's six faces are copies within a rank. Here none is.
        case("remote-two-32", 32, pair, remote, axes=1),
        case("remote-two-128", large, pair, remote, axes=1),
        case("remote-six-32", 32, pair, remote, twisted=True),
        case("remote-six-128", large, pair, remote, twisted=True),
    ]


class Shape(NamedTuple):
    """Cubes of side ``n`` on a grid, with faces on the first ``axes`` axes."""

    n: int
    grid: Grid
    axes: int
    twisted: bool
    """Whether the other of two ranks lies beyond every face, as on a checkerboard."""


class Face(NamedTuple):
    """Cells that go to ``to``, and the ghosts on the far side, which come from ``origin``."""

    axis: int
    cells: Box
    ghosts: Box
    to: int
    origin: int


class Cube:
    """One rank's part, and what its ghosts must come to hold."""

    def __init__(self, shape: Shape, rank: int) -> None:
        n, grid = shape.n, shape.grid
        self.n, self.rank, self.shape = n, rank, (n + 2,) * 3
        place = np.array(np.unravel_index(rank, grid))
        self.faces = []
        for axis, step in enumerate(np.eye(3, dtype=int)[: shape.axes]):
            down, up = (int(np.ravel_multi_index(place + s, grid, "wrap")) for s in (-step, step))
            if shape.twisted:
                down = up = 1 - rank
            self.faces.append(Face(axis, _plane(axis, 1), _plane(axis, n + 1), down, up))
            self.faces.append(Face(axis, _plane(axis, n), _plane(axis, 0), up, down))
        self.remote = [face for face in self.faces if face.to != rank]

    def method(self, work: Work, array: NumPyArray) -> Method:
        """Writes the cells that go to other ranks, does the work, and reads what came."""
        inside = (INSIDE,) * 3

        def reset() -> None:
            array.fill(-1)
            array[inside] = self._values(self.rank, inside)

        def check() -> bool:
            wanted = [(inside, self._values(self.rank, inside))]
            wanted += [(face.ghosts, self._values(face.origin, face.cells)) for face in self.faces]
            return all(np.array_equal(array[box], values) for box, values in wanted)

        write = rewriting(array, (face.cells for face in self.remote))
        read = reading(array, (face.ghosts for face in self.remote))
        return Method(looped(write, work, read), reset, check)

    def _values(self, rank: int, box: Box) -> NumPyArray:
        x, y, z = np.ix_(*(np.arange(self.n + 2)[part] for part in box))
        return rank * 1e9 + x * 1e6 + y * 1e3 + z

    def wrap(self, array: NumPyArray) -> list[Work]:
        """NumPy's quickest way to fill the ghosts of which this rank is its own neighbour."""
        steps: list[Work] = []
        for low, high in zip(self.faces[::2], self.faces[1::2], strict=True):
            if low.to == self.rank:
                each = [peers.copier(array[face.ghosts], array[face.cells]) for face in (low, high)]
                lines = np.moveaxis(array, low.axis, 0)[:, INSIDE, INSIDE]
                both = peers.copier(lines[:: self.n + 1], lines[self.n : 0 : 1 - self.n])
                steps += [both] if fastest(in_turn(each), both) is both else each
        return steps


def _plane(axis: int, at: int) -> Box:
    return tuple(slice(at, at + 1) if other == axis else INSIDE for other in range(3))


def _rmacore(shape: Shape, team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    cube = Cube(shape, team.rank)
    window = stack.enter_context(team.window(cube.shape, "f8"))
    if shape.twisted:
        # No layout has these neighbours, so the faces are listed.
        pairs = [(window.local[f.cells], window.at(f.to)[f.ghosts]) for f in cube.faces]
        plan = stack.enter_context(rma.plan_exchange(team, pairs))
        return {"plan_exchange": cube.method(plan.run, window.local)}
    layout = rma.Block([shape.n * parts for parts in shape.grid], shape.grid)
    periodic = [axis < shape.axes for axis in range(3)]
    methods = {}
    for name, array in ("plan_halo", window.local), ("plan_halo, own array", np.zeros(cube.shape)):
        plan = rma.plan_halo(team, array, layout, periodic=periodic, corners=False)
        methods[name] = cube.method(stack.enter_context(plan).run, array)
    return methods


def _mpi4py(shape: Shape, comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    cube = Cube(shape, comm.rank)
    array, remote = np.zeros(cube.shape), cube.remote
    wrap = cube.wrap(array)

    def yielding(requests: list[Any]) -> None:
        while not MPI.Request.Testall(requests):
            os.sched_yield()

    waits: dict[str, Callable[[list[Any]], object]] = {"": MPI.Request.Waitall}
    if comm.size > 2:
        # With more ranks than cores, a wait that spins holds up the rank that it waits for.
        waits[", yielding"] = yielding

    def persistent(faces: list[Face], message: Callable[[Box], Any]) -> list[Any]:
        made = [comm.Recv_init(message(f.ghosts), f.origin, tag) for tag, f in enumerate(faces)]
        made += [comm.Send_init(message(f.cells), f.to, tag) for tag, f in enumerate(faces)]
        return [peers.freed(stack, request) for request in made]

    def typed(box: Box) -> Any:
        return [array, 1, peers.subarray(stack, cube.shape, box, "f8")]

    subarrays, all_six = persistent(remote, typed), persistent(cube.faces, typed)
    # If only the first axis is split, a face and its ghost edges are adjacent bytes.
    whole = all(face.axis == 0 for face in remote)
    planes = persistent(remote, lambda box: array[box[0]]) if whole else []
    buffers = {str(box): np.zeros(array[box].shape) for face in remote for box in face[1:3]}
    packed = persistent(remote, lambda box: buffers[str(box)])
    packs = [peers.copier(buffers[str(f.cells)], array[f.cells]) for f in remote]
    unpacks = [peers.copier(array[f.ghosts], buffers[str(f.ghosts)]) for f in remote]
    exchanges = [
        partial(comm.Sendrecv, typed(f.cells), f.to, tag, typed(f.ghosts), f.origin, tag)
        for tag, f in enumerate(remote)
    ]
    works = {"Sendrecv subarrays": in_turn([*exchanges, *wrap])}
    for suffix, wait in waits.items():

        def around(requests: list[Any], *meanwhile: Work, wait: Any = wait) -> list[Work]:
            return [partial(MPI.Prequest.Startall, requests), *meanwhile, partial(wait, requests)]

        works[f"persistent subarrays{suffix}"] = in_turn(around(subarrays, *wrap))
        works[f"NumPy packing{suffix}"] = in_turn([*packs, *around(packed, *wrap), *unpacks])
        if planes:
            works[f"persistent whole planes{suffix}"] = in_turn([*wrap, *around(planes)])
        if wrap:
            works[f"persistent subarrays, to self too{suffix}"] = in_turn(around(all_six))
    methods = {name: cube.method(work, array) for name, work in works.items()}
    methods["Put and Fence"] = _fenced(cube, comm, stack)
    return methods | (_shared(cube, comm, stack) if shared_memory.is_possible(comm) else {})


def _fenced(cube: Cube, comm: Any, stack: ExitStack) -> Method:
    window, array = peers.window(stack, comm, cube.shape, "f8")
    array.fill(0)
    puts: list[Work] = []
    for face in cube.remote:
        cells, ghosts = (peers.subarray(stack, cube.shape, box, "f8") for box in face[1:3])
        puts.append(partial(window.Put, [array, 1, cells], face.to, (0, 1, ghosts)))
    # The first fence says that the ghosts may be overwritten, as a schedule's start does.
    return cube.method(in_turn([window.Fence, *puts, *cube.wrap(array), window.Fence]), array)


def _shared(cube: Cube, comm: Any, stack: ExitStack) -> dict[str, Method]:
    _, arrays = peers.shared_window(stack, comm, cube.shape, "f8")
    array, remote = arrays[cube.rank], cube.remote
    array.fill(0)
    meet = shared_memory.counts(stack, comm, (face.to for face in remote)).meet
    wrap = cube.wrap(array)

    def copy(target: NumPyArray, source: NumPyArray, face: Face) -> Work:
        boxes = [face.ghosts, face.cells]
        if all(each.axis == 0 for each in remote):
            boxes = [box[:1] for box in boxes]  # Whole planes, which are adjacent bytes.
        return peers.copier(target[boxes[0]], source[boxes[1]])

    ways = {
        "push": [copy(arrays[face.to], array, face) for face in remote],
        "pull": [copy(array, arrays[face.origin], face) for face in remote],
    }
    works = {
        f"shared window, {way}, {name}": in_turn([*wrap, sync, *copies, sync])
        for way, copies in ways.items()
        for name, sync in (("spinning", meet), ("Barrier", comm.Barrier))
    }
    # Two sets of buffers take turns, so that one meeting a run is enough.
    _, buffers = peers.shared_window(stack, comm, (2, len(remote), cube.n, cube.n), "f8")
    buffers[cube.rank].fill(0)
    comm.Barrier()
    turns = []
    for turn in range(2):
        packs, unpacks = [], []
        for number, face in enumerate(remote):
            out, back = (buffers[rank][turn, number] for rank in (cube.rank, face.origin))
            packs.append(peers.copier(out, array[face.cells].squeeze(face.axis)))
            unpacks.append(peers.copier(array[face.ghosts].squeeze(face.axis), back))
        turns.append(in_turn([*packs, *wrap, meet, *unpacks]))
    alternating = itertools.cycle(turns)
    works["shared window, NumPy packing"] = lambda: next(alternating)()
    return {name: cube.method(work, array) for name, work in works.items()}
