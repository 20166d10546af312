"""The plasma of ``examples/pic.py``, in Numba and on slabs. Its serial solver checks the charge.

A particle is a row of its position and its velocity. Kernels wrap the second axis themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numba import njit

import rmacore as rma
from benchmarks import peers, shared_memory
from benchmarks.apps.application import Application, example
from benchmarks.case import Method, NumPyArray, Work, in_turn, looped

PLASMA = example("pic.py")
TIME_STEP, SWEEPS, SCREENING = PLASMA.TIME_STEP, PLASMA.SWEEPS, PLASMA.SCREENING
SIDE, ROWS, STEPS = 64, 32, 10


@njit(inline="always")
def locate(particles: Any, p: int) -> tuple[int, int, int, float, float]:
    """The local row, the column and the next, and how far into that cell the particle is."""
    i, j = int(particles[p, 0]), int(particles[p, 1])
    return i % ROWS, j % SIDE, (j + 1) % SIDE, particles[p, 0] - i, particles[p, 1] - j


@njit(cache=True)
def deposit(charge: Any, particles: Any, count: int) -> None:
    charge[:] = 0
    for p in range(count):
        i, j, k, down, right = locate(particles, p)
        charge[i, j] += (1 - down) * (1 - right)
        charge[i, k] += (1 - down) * right
        charge[i + 1, j] += down * (1 - right)
        charge[i + 1, k] += down * right


@njit(cache=True, fastmath=True)
def relax(new: Any, old: Any, charge: Any, weight: float) -> None:
    for i in range(ROWS):
        new[i + 1, 0] = old[i + 1, SIDE - 1] + old[i + 1, 1]
        new[i + 1, SIDE - 1] = old[i + 1, SIDE - 2] + old[i + 1, 0]
        for j in range(SIDE - 2):
            new[i + 1, j + 1] = old[i + 1, j] + old[i + 1, j + 2]
        for j in range(SIDE):
            around = new[i + 1, j] + old[i, j] + old[i + 2, j]
            new[i + 1, j] = (around + weight * charge[i, j] - 1) / (4 + SCREENING)


@njit(inline="always")
def move(particles: Any, p: int, potential: Any) -> int:
    """Pushes one particle, and returns its owner."""
    i, j, k, down, right = locate(particles, p)
    a, b, c, d = potential[i + 1, j], potential[i + 1, k], potential[i + 2, j], potential[i + 2, k]
    particles[p, 2] -= TIME_STEP * ((c - a) * (1 - right) + (d - b) * right)
    particles[p, 3] -= TIME_STEP * ((b - a) * (1 - down) + (d - c) * down)
    for axis in range(2):
        place = particles[p, axis] + TIME_STEP * particles[p, 2 + axis]
        if not 0 <= place < SIDE:
            place = place % SIDE % SIDE  # A tiny negative number wraps to SIDE at first.
        particles[p, axis] = place
    return int(particles[p, 0]) // ROWS


@njit(cache=True)
def push(particles: Any, count: int, potential: Any, owners: Any) -> None:
    for p in range(count):
        owners[p] = move(particles, p, potential)


@njit(cache=True)
def _push_and_pack(particles: Any, count: int, potential: Any, rank: int, out: Any) -> int:
    left = 0
    for p in range(count - 1, -1, -1):
        if move(particles, p, potential) != rank:
            for k in range(4):
                out[left, k], particles[p, k] = particles[p, k], particles[count - 1 - left, k]
            left += 1
    return left


serial_charge = functools.cache(PLASMA.simulate_serially)


def solving(
    rank: int,
    total: int,
    charge: NumPyArray,
    add_ghosts: Work,
    potentials: Sequence[NumPyArray],
    fills: Sequence[Work],
    advance: Callable[[NumPyArray, int, NumPyArray], int],
) -> Method:
    """``advance(particles, count, potential)`` pushes and migrates, and returns the new count."""
    first = np.hstack(PLASMA.create(total, SIDE))
    first = first[first[:, 0] // ROWS == rank]
    particles = np.zeros((total, 4))
    turns = [(potentials[1], potentials[0], fills[1]), (potentials[0], potentials[1], fills[0])]
    sweeps, weight, zeros = turns * (SWEEPS // 2), SIDE**2 / total, np.zeros_like(potentials[0])

    def simulate() -> None:
        count = len(first)
        particles[:count] = first
        for step in range(STEPS):
            deposit(charge, particles, count)
            add_ghosts()
            for number, (new, old, fill) in enumerate(sweeps):
                relax(new, old if step or number else zeros, charge, weight)
                fill()
            count = advance(particles, count, potentials[0])

    def check() -> bool:
        wanted = serial_charge(SIDE, total, STEPS)[rank * ROWS : (rank + 1) * ROWS]
        return np.allclose(charge[:ROWS], wanted, rtol=0, atol=1e-8)

    return Method(looped(simulate), partial(charge.fill, np.nan), check, divisor=STEPS)


def by_router(team: Any, stack: ExitStack, total: int) -> Method:
    layout, keep = rma.Block((SIDE,), (team.size,)), stack.enter_context
    charge, *potentials = (keep(team.window((ROWS + n, SIDE), "f8")).local for n in (1, 2, 2))
    adding = keep(rma.plan_halo(team, charge, layout, [(0, 1)], periodic=True, reverse="sum"))
    fills = [keep(rma.plan_halo(team, u, layout, periodic=True)).run for u in potentials]
    router, owners = keep(team.router()), np.zeros(total, np.int32)

    def advance(particles: NumPyArray, count: int, potential: NumPyArray) -> Any:
        push(particles, count, potential, owners)
        return router.migrate(particles, owners[:count])[1]

    return solving(team.rank, total, charge, adding.run, potentials, fills, advance)


def by_requests(comm: Any, stack: ExitStack, total: int) -> Method:
    from mpi4py import MPI

    rank, peer, status, double = comm.rank, 1 - comm.rank, MPI.Status(), MPI.DOUBLE
    charge, *potentials = (np.zeros((ROWS + n, SIDE)) for n in (1, 2, 2))
    ghost, out = np.zeros(SIDE), np.zeros((total, 4))

    def swapping(*pairs: tuple[NumPyArray, NumPyArray]) -> list[Work]:
        requests = [each for pair in pairs for each in peers.swap(stack, comm, peer, *pair)]
        return [partial(call, requests) for call in (MPI.Prequest.Startall, MPI.Request.Waitall)]

    def advance(particles: NumPyArray, count: int, potential: NumPyArray) -> int:
        left = _push_and_pack(particles, count, potential, rank, out)
        room = [particles[count - left :], double]
        comm.Sendrecv([out, 4 * left, double], peer, 0, room, peer, 0, status)
        return int(count - left + status.count // 32)

    add = in_turn([*swapping((charge[-1], ghost)), partial(np.add, charge[0], ghost, charge[0])])
    fills = [in_turn(swapping((u[1], u[-1]), (u[-2], u[0]))) for u in potentials]
    return solving(rank, total, charge, add, potentials, fills, advance)


def by_shared_windows(comm: Any, stack: ExitStack, total: int) -> Method:
    rank, peer = comm.rank, 1 - comm.rank
    meet = shared_memory.counts(stack, comm, [peer]).meet
    _, charges = peers.shared_window(stack, comm, (ROWS + 1, SIDE), "f8")
    _, fields = peers.shared_window(stack, comm, (2, ROWS + 2, SIDE), "f8")
    _, boxes = peers.shared_window(stack, comm, (total + 1, 4), "f8")  # A last row has the count.
    charge, inbox, outbox = charges[rank], boxes[rank], boxes[peer]
    arrived, sent = inbox[-1].data, outbox[-1].data

    def fill(top: Any, last: Any, bottom: Any, first: Any) -> None:
        top[:], bottom[:] = last, first
        meet()

    def advance(particles: NumPyArray, count: int, potential: NumPyArray) -> int:
        sent[0] = left = _push_and_pack(particles, count, potential, rank, outbox)
        meet()
        count, arrivals = count - left, int(arrived[0])
        particles[count : count + arrivals] = inbox[:arrivals]
        return count + arrivals

    add = in_turn([meet, partial(np.add, charge[0], charges[peer][-1], charge[0])])
    pairs = zip(fields[rank], fields[peer], strict=True)
    fills = [partial(fill, v[0].data, u[-2].data, v[-1].data, u[1].data) for u, v in pairs]
    return solving(rank, total, charge, add, list(fields[rank]), fills, advance)


def alone(team: Any, stack: ExitStack, total: int) -> Method:
    charge, *potentials = (np.zeros((ROWS + n, SIDE)) for n in (1, 2, 2))
    owners = np.zeros(total, np.int32)

    def advance(particles: NumPyArray, count: int, potential: NumPyArray) -> int:
        push(particles, count, potential, owners)
        return count

    return solving(team.rank, total, charge, int, potentials, [int] * 2, advance)


APPLICATION = Application(
    rmacore={"plan_halo both ways, migrate": by_router},
    mpi4py={"persistent halos, Sendrecv": by_requests},
    mpi4py_on_a_node={"shared windows": by_shared_windows},
    computing=alone,
)
