"""The six faces of a periodic halo, one cell wide, around a cube of float64 on each rank."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.case import Case, Method, NumPyArray, Work, fastest, in_turn, looped, one_copy

Grid = tuple[int, int, int]
Box = tuple[slice, ...]
INSIDE = slice(1, -1)


def cases(quick: bool) -> list[Case]:
    def case(name: str, n: int, grid: Grid, **targets: Any) -> Case:
        ranks = math.prod(grid)
        remark = ", split across its rows" if grid[2] > grid[0] else ""
        remark += f", {ranks} ranks on 2 cores" if ranks > 2 else ""
        return Case(
            name=f"halo/{name}",
            title=f"Six-face halo, {n}³ a rank{remark}",
            rmacore=partial(_rmacore, n, grid),
            mpi4py=partial(_mpi4py, n, grid),
            limit=one_copy(6 * n * n * 8),
            ranks=ranks,
            **targets,
        )

    pair = (2, 1, 1)
    return [
        case("16", 16, pair, must=1.5, goal=3),
        case("32", 32, pair, must=1.5, goal=3, must_on_two_hosts=1 / 1.25),
        case("128", 8 if quick else 128, pair, must=1.1, goal=1.5, must_on_two_hosts=1 / 1.25),
        case("across", 32, (1, 1, 2), must=1.5, goal=3),
        case("crowded", 32, (3, 1, 1) if quick else (2, 2, 2), must=1.25, goal=3),
    ]


class Face(NamedTuple):
    """Cells that go to ``to``, and the ghosts on the far side, which come from ``origin``."""

    axis: int
    cells: Box
    ghosts: Box
    to: int
    origin: int


class Cube:
    """One rank's part, and what its ghosts must come to hold."""

    def __init__(self, n: int, grid: Grid, rank: int) -> None:
        self.n, self.rank, self.shape = n, rank, (n + 2,) * 3
        place = np.array(np.unravel_index(rank, grid))
        x, y, z = np.ix_(*(np.arange(n * at - 1, n * at + n + 1) for at in place))
        self.expected = x % (n * grid[0]) * 1e6 + y % (n * grid[1]) * 1e3 + z % (n * grid[2])
        self.faces = []
        for axis, step in enumerate(np.eye(3, dtype=int)):
            down, up = (int(np.ravel_multi_index(place + s, grid, "wrap")) for s in (-step, step))
            self.faces.append(Face(axis, _plane(axis, 1), _plane(axis, n + 1), down, up))
            self.faces.append(Face(axis, _plane(axis, n), _plane(axis, 0), up, down))

    def method(self, work: Work, array: NumPyArray) -> Method:
        inside = (INSIDE,) * 3

        def reset() -> None:
            array.fill(-1)
            array[inside] = self.expected[inside]

        def check() -> bool:
            boxes = [inside, *(face.ghosts for face in self.faces)]
            return all(np.array_equal(array[box], self.expected[box]) for box in boxes)

        return Method(looped(work), reset, check)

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


def _rmacore(n: int, grid: Grid, team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    cube, layout = Cube(n, grid, team.rank), rma.Block([n * parts for parts in grid], grid)
    window, own = stack.enter_context(team.window(cube.shape, "f8")), np.zeros(cube.shape)
    methods = {}
    for name, array in ("plan_halo", window.local), ("plan_halo, own array", own):
        plan = rma.plan_halo(team, array, layout, periodic=True, corners=False)
        methods[name] = cube.method(stack.enter_context(plan).run, array)
    return methods


def _mpi4py(n: int, grid: Grid, comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    cube = Cube(n, grid, comm.rank)
    array, remote = np.zeros(cube.shape), [face for face in cube.faces if face.to != comm.rank]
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
    planes = persistent(remote, lambda box: array[box[0]]) if grid[1:] == (1, 1) else []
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
    return {**methods, "Put and Fence": _fenced(cube, remote, comm, stack)}


def _fenced(cube: Cube, remote: list[Face], comm: Any, stack: ExitStack) -> Method:
    window, array = peers.window(stack, comm, cube.shape, "f8")
    array.fill(0)
    puts: list[Work] = []
    for face in remote:
        cells, ghosts = (peers.subarray(stack, cube.shape, box, "f8") for box in face[1:3])
        puts.append(partial(window.Put, [array, 1, cells], face.to, (0, 1, ghosts)))
    # The first fence says that the ghosts may be overwritten, as a schedule's start does.
    return cube.method(in_turn([window.Fence, *puts, *cube.wrap(array), window.Fence]), array)
