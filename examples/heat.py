"""Heat spreads over a cylinder whose ends are kept cold: a stencil solver on ``plan_halo``.

    rmacore run -n 4 examples/heat.py

Each step updates the interior while the halo travels. The result is checked against serial NumPy.
"""

import argparse
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rmacore as rma

RATE = 0.2


def initial(rows: NDArray[np.int64], columns: NDArray[np.int64], size: int) -> NDArray[np.float64]:
    """The temperature at the start, at the given rows and columns of the whole grid."""
    y, x = np.ix_(rows / size, columns / size)
    return np.asarray(y + np.cos(7 * x + 11 * y) ** 2, np.float64)


def update(new: Any, old: Any, top: int, bottom: int, left: int, right: int) -> None:
    """One time step on ``[top:bottom, left:right]``, which reads one cell further each way."""
    if top >= bottom or left >= right:
        return
    rows, columns = slice(top, bottom), slice(left, right)
    around = (
        old[top - 1 : bottom - 1, columns]
        + old[top + 1 : bottom + 1, columns]
        + old[rows, left - 1 : right - 1]
        + old[rows, left + 1 : right + 1]
    )
    new[rows, columns] = (1 - 4 * RATE) * old[rows, columns] + RATE * around


def solve(team: rma.Team, layout: rma.Block, steps: int) -> Any:
    """This rank's part of the temperature after ``steps`` steps."""
    fields = [team.window(layout.local_shape(team.rank, halo=1), "f8") for _ in range(2)]
    # Ghosts beyond the two ends are left alone, so they stay at zero.
    halos = [rma.plan_halo(team, u, layout, periodic=(False, True), corners=False) for u in fields]
    rows, columns = layout.indices(team.rank)
    fields[0].local[1:-1, 1:-1] = team.xp.asarray(initial(rows, columns, layout.shape[0]))

    height, width = layout.local_shape(team.rank)
    for step in range(steps):
        old, new, halo = fields[step % 2].local, fields[1 - step % 2].local, halos[step % 2]
        halo.start()
        update(new, old, 2, height, 2, width)
        halo.wait()
        if height and width:
            for row in 1, height:
                update(new, old, row, row + 1, 1, width + 1)
            for column in 1, width:
                update(new, old, 2, height, column, column + 1)
    return fields[steps % 2].local[1:-1, 1:-1]


def solve_serially(size: int, steps: int) -> NDArray[np.float64]:
    u = initial(np.arange(size), np.arange(size), size)
    for _ in range(steps):
        cooled = np.pad(u, ((1, 1), (0, 0)))
        around = cooled[:-2] + cooled[2:] + np.roll(u, 1, axis=1) + np.roll(u, -1, axis=1)
        u = (1 - 4 * RATE) * u + RATE * around
    return u


def main() -> int:
    parser = argparse.ArgumentParser(description="Solves the heat equation on a cylinder.")
    parser.add_argument("--size", type=int, default=125, help="cells a side (%(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="time steps (%(default)s)")
    options = parser.parse_args()
    if options.size < 1 or options.steps < 0:
        parser.error("--size must be at least 1, and --steps at least 0")
    shape = (options.size, options.size)

    with rma.init() as team:
        layout = rma.Block(shape, rma.balanced_grid(shape, team.size))
        whole = rma.gather(team, solve(team, layout, options.steps), layout)
        if whole is None:
            return 0
        expected = team.xp.asarray(solve_serially(options.size, options.steps))
        error = float(abs(whole - expected).max())
        correct = error < 1e-12
        print(
            f"heat: {options.steps} steps of {layout} on {team.backend}, "
            f"off serial NumPy by {error:.1e}: {'ok' if correct else 'WRONG'}"
        )
        return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
