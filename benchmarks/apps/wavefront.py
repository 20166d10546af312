"""A wavefront over two strips of columns: a cell needs those above it and to its left.

Rank 0 passes on the last number of each row as soon as it has it. A step is a whole sweep, whose
last cell then goes back to the first corner, so that sweeps do not overlap.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from benchmarks import peers
from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray, Work, looped

WIDTH = 32


@njit(cache=True)
def fill_row(grid: Any, i: int) -> None:
    last = grid[i, 0]
    for j in range(WIDTH):
        last += grid[i - 1, j + 1] - grid[i - 1, j]
        grid[i, j + 1] = last


def solving(rank: int, grid: NumPyArray, sweep: Work) -> Method:
    """``grid`` has a row of boundary, and a first column of boundary or of ghosts."""
    rows = len(grid) - 1
    # Rank 0's columns are 0 to WIDTH, and a cell comes out as the sum of its two indices.
    wanted = np.add.outer(np.arange(rows + 1), np.arange(WIDTH + 1) + rank * WIDTH)

    def reset() -> None:
        grid[0], grid[1:], grid[1:, 0] = wanted[0], -1, -1 if rank else wanted[1:, 0]

    def check() -> bool:
        corner = WIDTH if rank else rows + 2 * WIDTH
        return grid[0, 0] == corner and np.array_equal(grid[1:], wanted[1:])

    return Method(looped(sweep), reset, check)


def cells(rank: int, grid: NumPyArray) -> tuple[Sequence[NumPyArray], NumPyArray]:
    """The cell of each row that crosses ranks, and the corner that does."""
    return (list(grid[1:, :1]), grid[-1, -1:]) if rank else (list(grid[1:, -1:]), grid[0, :1])


def by_puts(team: Any, stack: ExitStack, rows: int) -> Method:
    window = stack.enter_context(team.window((rows + 1, WIDTH + 1), "f8"))
    grid, other, arrived = window.local, window.at(1 - team.rank), stack.enter_context(team.flag())
    (edge, corner), counts = cells(team.rank, grid), itertools.count(1)
    turns = [(i, other[i, :1], cell) for i, cell in enumerate(edge, 1)]

    def lead() -> None:
        for i, ghost, cell in turns:
            fill_row(grid, i)
            ghost.put(cell, flag=arrived)
        arrived.wait(next(counts))

    def follow() -> None:
        for i, count in zip(range(1, rows + 1), counts, strict=False):
            arrived.wait(count)
            fill_row(grid, i)
        other[0, :1].put(corner, flag=arrived)

    return solving(team.rank, grid, follow if team.rank else lead)


def by_sends(comm: Any, stack: ExitStack, rows: int) -> Method:
    grid, send, receive = np.zeros((rows + 1, WIDTH + 1)), comm.Send, comm.Recv
    edge, corner = cells(comm.rank, grid)
    turns = list(enumerate(edge, 1))

    def lead() -> None:
        for i, cell in turns:
            fill_row(grid, i)
            send(cell, 1)
        receive(corner, 1)

    def follow() -> None:
        for i, cell in turns:
            receive(cell, 0)
            fill_row(grid, i)
        send(corner, 0)

    return solving(comm.rank, grid, follow if comm.rank else lead)


def by_requests(comm: Any, stack: ExitStack, rows: int, *, ahead: bool) -> Method:
    from mpi4py import MPI

    grid, make = np.zeros((rows + 1, WIDTH + 1)), comm.Recv_init if comm.rank else comm.Send_init
    edge, corner = cells(comm.rank, grid)
    requests = [peers.freed(stack, make(cell, 1 - comm.rank)) for cell in edge]
    turns = list(enumerate(requests, 1))

    def lead() -> None:
        for i, request in turns:
            fill_row(grid, i)
            request.Start()
        MPI.Request.Waitall(requests)
        comm.Recv(corner, 1)

    def follow() -> None:
        if ahead:
            MPI.Prequest.Startall(requests)
        for i, request in turns:
            if not ahead:
                request.Start()
            request.Wait()
            fill_row(grid, i)
        comm.Send(corner, 0)

    return solving(comm.rank, grid, follow if comm.rank else lead)


def alone(team: Any, stack: ExitStack, rows: int) -> Method:
    grid = np.zeros((rows + 1, WIDTH + 1))

    def sweep() -> None:
        for i in range(1, rows + 1):
            fill_row(grid, i)

    return solving(team.rank, grid, sweep)


APPLICATION = Application(
    rmacore={"put with a flag": by_puts},
    mpi4py={
        "Send and Recv": by_sends,
        "persistent": partial(by_requests, ahead=False),
        "persistent, receives posted ahead": partial(by_requests, ahead=True),
    },
    computing=alone,
)
