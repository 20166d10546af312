"""Conjugate gradients on the matrix of ``examples/mesh.py``, by rows. A step is one iteration."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit

import rmacore as rma
from benchmarks import peers, shared_memory
from benchmarks.apps.application import Application, example
from benchmarks.case import Method, NumPyArray, Work, in_turn, looped

ITERATIONS = 25


@njit(cache=True, fastmath=True)
def multiply(starts: Any, columns: Any, values: Any, vector: Any, own: Any, image: Any) -> float:
    """``image = A @ vector``. Returns its product with ``own``, this rank's part of the vector."""
    product = 0.0
    for row in range(len(image)):
        total, k = 0.0, starts[row]
        while k < starts[row + 1]:
            total += values[k] * vector[columns[k]]
            k += np.uint64(1)
        image[row] = total
        product += total * own[row]
    return product


@njit(cache=True, fastmath=True)
def advance(solution: Any, residual: Any, direction: Any, image: Any, step: float) -> float:
    norm = 0.0
    for row in range(len(image)):
        solution[row] += step * direction[row]
        residual[row] -= step * image[row]
        norm += residual[row] ** 2
    return norm


@njit(cache=True, fastmath=True)
def turn(direction: Any, residual: Any, weight: float) -> None:
    for row in range(len(direction)):
        direction[row] = residual[row] + weight * direction[row]


@njit(cache=True)
def _pack(out: Any, vector: Any, rows: Any) -> None:
    for i in range(len(rows)):
        out[i] = vector[rows[i]]


class Rows(NamedTuple):
    """One rank's rows of the matrix, in compressed form. Vertices are numbered rank by rank."""

    owned: NumPyArray
    ghosts: NumPyArray
    starts: NumPyArray
    columns: NumPyArray
    values: NumPyArray
    load: NumPyArray

    def local_columns(self) -> NumPyArray:
        """The columns as places in a vector of the owned vertices and then the ghosts."""
        vertices = np.r_[self.owned, self.ghosts]
        order = vertices.argsort()
        return order[vertices.searchsorted(self.columns, sorter=order)].astype(np.uint32)


@functools.cache
def rows_of(rank: int, side: int, ranks: int = 2) -> Rows:
    meshes = example("mesh.py")
    mesh, count = meshes.make_mesh(side), side**2 // ranks
    # Within a part, near vertices get near numbers, as after a reordering for the cache.
    order = np.lexsort((*mesh.points.round().T, meshes.partition(mesh, 2)))
    one, other = order.argsort()[mesh.edges].T
    every, weights = np.arange(side**2), np.r_[mesh.weights, mesh.weights]
    rows, columns = np.r_[one, other, every], np.r_[other, one, every]
    values = np.r_[-weights, 1 + np.bincount(np.r_[one, other], weights)]
    entries = np.lexsort((columns, rows))
    entries = entries[rows[entries] // count == rank]
    owned = every[rank * count : (rank + 1) * count]
    starts = np.r_[rows[entries].searchsorted(owned), len(entries)].astype(np.uint64)
    ghosts, columns = np.setdiff1d(columns[entries], owned), columns[entries].astype(np.uint32)
    return Rows(owned, ghosts, starts, columns, values[entries], mesh.load[order][owned])


def solving(
    rank: int, side: int, vector: NumPyArray, fill: Work, total: Callable[[float], Any]
) -> Method:
    """``vector`` is the whole direction, or this rank's part and the ghosts that ``fill`` fills."""
    rows, is_whole = rows_of(rank, side), len(vector) == side**2
    first, count = rows.owned[0] if is_whole else 0, len(rows.owned)
    starts, columns = rows.starts, rows.columns if is_whole else rows.local_columns()
    values, direction = rows.values, vector[first : first + count]
    solution, residual, image = np.zeros((3, count))
    first_norm = float(np.square(rows_of(0, side, 1).load).sum())

    def solve() -> None:
        solution[:], residual[:], norm, weight = 0, rows.load, first_norm, 0.0
        for _ in range(ITERATIONS):
            turn(direction, residual, weight)
            fill()
            step = norm / total(multiply(starts, columns, values, vector, direction, image))
            previous, norm = norm, total(advance(solution, residual, direction, image, step))
            weight = norm / previous

    def check() -> bool:
        whole = rows_of(0, side, 1)
        wanted = np.zeros(side**2)
        for _ in range(100):  # Richardson's iteration, which shares nothing with the kernels.
            products = whole.values * wanted[whole.columns]
            wanted += 0.3 * (whole.load - np.add.reduceat(products, whole.starts[:-1].astype(int)))
        return np.allclose(solution, wanted[rows.owned], rtol=0, atol=1e-9)

    return Method(looped(solve), partial(solution.fill, np.nan), check, divisor=ITERATIONS)


def by_ghosts(team: Any, stack: ExitStack, side: int) -> Method:
    owned, ghosts = rows_of(team.rank, side)[:2]
    vector = stack.enter_context(team.window(len(owned) + len(ghosts), "f8")).local
    plan = stack.enter_context(rma.plan_ghosts(team, vector, owned, ghosts, ghosts // len(owned)))
    return solving(team.rank, side, vector, plan.run, team.allreduce)


def by_view(team: Any, stack: ExitStack, side: int) -> Method:
    vector = stack.enter_context(team.window(0 if team.rank else side**2, "f8")).view(0)
    return solving(team.rank, side, vector, team.barrier, team.allreduce)


def by_requests(comm: Any, stack: ExitStack, side: int, *, persistent_sums: bool) -> Method:
    from mpi4py import MPI

    (owned, ghosts), peer = rows_of(comm.rank, side)[:2], 1 - comm.rank
    wanted = (comm.sendrecv(ghosts, peer) - owned[0]).astype(np.uint32)
    vector, out = np.zeros(len(owned) + len(ghosts)), np.zeros(len(wanted))
    requests = peers.swap(stack, comm, peer, out, vector[len(owned) :])
    start_all, wait_all = MPI.Prequest.Startall, MPI.Request.Waitall

    def fill() -> None:
        _pack(out, vector, wanted)
        start_all(requests)
        wait_all(requests)

    return solving(comm.rank, side, vector, fill, peers.summing(stack, comm, persistent_sums))


def by_shared_array(comm: Any, stack: ExitStack, side: int) -> Method:
    vector = peers.shared_array(stack, comm, (side**2,), "f8")
    meet = shared_memory.counts(stack, comm, [1 - comm.rank]).meet
    return solving(comm.rank, side, vector, meet, shared_memory.summing(stack, comm))


def by_shared_ghosts(comm: Any, stack: ExitStack, side: int) -> Method:
    (owned, ghosts), peer = rows_of(comm.rank, side)[:2], 1 - comm.rank
    wanted = (comm.sendrecv(ghosts, peer) - owned[0]).astype(np.uint32)
    _, parts = peers.shared_window(stack, comm, (len(owned) + max(len(ghosts), len(wanted)),), "f8")
    vector, meet = parts[comm.rank], shared_memory.counts(stack, comm, [peer]).meet
    fill = in_turn([partial(_pack, parts[peer][len(owned) :], vector, wanted), meet])
    return solving(comm.rank, side, vector, fill, shared_memory.summing(stack, comm))


def alone(team: Any, stack: ExitStack, side: int) -> Method:
    owned, ghosts = rows_of(team.rank, side)[:2]
    return solving(team.rank, side, np.zeros(len(owned) + len(ghosts)), int, abs)


APPLICATION = Application(
    rmacore={"plan_ghosts, allreduce": by_ghosts},
    rmacore_on_a_node={"one array, barrier, allreduce": by_view},
    mpi4py={
        "persistent ghosts, Allreduce": partial(by_requests, persistent_sums=False),
        "all persistent": partial(by_requests, persistent_sums=True),
    },
    mpi4py_on_a_node={"one shared array": by_shared_array, "shared ghosts": by_shared_ghosts},
    computing=alone,
)
