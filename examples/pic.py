"""Particle in cell: a periodic plasma on two axes, with its mesh and its particles in blocks.

    rmacore run -n 4 examples/pic.py

Particles deposit charge on the mesh, ghosts included, and a reverse halo adds the ghosts to their
owners. Jacobi sweeps relax the potential, whose slope pushes the particles, and a router carries
them to their new owners. At the end, the gathered charge is checked against a serial run.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rmacore as rma

Floats = NDArray[np.float64]

TIME_STEP, SWEEPS, SCREENING = 0.5, 4, 0.1
# A particle touches the cell that it is in and the next, so only the high side needs ghosts.
CLOUD = [(0, 1), (0, 1)]


def create(total: int, size: int) -> tuple[Floats, Floats]:
    """Positions, in cells, and velocities: two streams that run against each other."""
    rng = np.random.default_rng(0)
    positions, velocities = rng.uniform(0, size, (total, 2)), rng.normal(0, 0.2, (total, 2))
    velocities[:, 0] += rng.choice([-1, 1], total)
    return positions, velocities


def corners(positions: Floats) -> Iterator[tuple[tuple[Any, Any], Floats, Floats]]:
    """The four mesh points around each particle: their index, weight, and the weight's slope."""
    cells, beyond = np.divmod(positions, 1)
    for corner in map(np.array, itertools.product((0, 1), repeat=2)):
        rows, columns = (cells.astype(int) + corner).T
        shares = np.where(corner, beyond, 1 - beyond)
        yield (rows, columns), shares.prod(axis=1), (2 * corner - 1) * shares[:, ::-1]


def deposit(shape: tuple[int, ...], positions: Floats) -> Floats:
    charge = np.zeros(shape)
    for index, weight, _ in corners(positions):
        np.add.at(charge, index, weight)
    return charge


def relaxed(potential: Any, source: Any) -> Any:
    """One Jacobi sweep of a screened Poisson equation. ``potential`` has one ghost all around."""
    around = potential[:-2, 1:-1] + potential[2:, 1:-1] + potential[1:-1, :-2] + potential[1:-1, 2:]
    return (around + source) / (4 + SCREENING)


def push(positions: Floats, velocities: Floats, potential: Floats, origin: Any, size: int) -> None:
    """One step, in place. ``potential[0, 0]`` lies at ``origin``."""
    for index, _, slope in corners(positions - origin):
        velocities -= TIME_STEP * potential[index][:, None] * slope
    positions += TIME_STEP * velocities
    positions %= size
    positions[positions == size] = 0  # A tiny negative number wraps to that.


def on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def simulate(team: rma.Team, layout: rma.Block, total: int, steps: int) -> Any:
    """This rank's part of the charge, as the last step deposited it."""
    rank, size, xp = team.rank, layout.shape[0], team.xp
    charge = team.window(layout.local_shape(rank, CLOUD), "f8").local
    potential = team.window(layout.local_shape(rank, 1), "f8").local
    add_ghosts = rma.plan_halo(team, charge, layout, CLOUD, periodic=True, reverse="sum")
    fill_ghosts = rma.plan_halo(team, potential, layout, periodic=True)
    router = team.router()
    origin = [part.start for part in layout.slices(rank)]
    own_charge = charge[layout.interior(rank, CLOUD)]

    def owners(positions: Floats) -> Any:
        return layout.owner(*positions.astype(int).T)

    positions, velocities = create(total, size)
    mine = owners(positions) == rank
    store, count = [positions[mine], velocities[mine]], int(mine.sum())
    for _ in range(steps):
        positions, velocities = (array[:count] for array in store)
        charge[...] = xp.asarray(deposit(charge.shape, positions - origin))
        add_ghosts.run()
        source = own_charge * (size**2 / total) - 1
        for _ in range(SWEEPS):
            potential[layout.interior(rank, 1)] = relaxed(potential, source)
            fill_ghosts.run()
        push(positions, velocities, on_host(potential[1:, 1:]), origin, size)
        store, count = router.migrate(store, owners(positions))
    return own_charge


def simulate_serially(size: int, total: int, steps: int) -> Floats:
    positions, velocities = create(total, size)
    charge, potential = np.zeros((2, size, size))
    for _ in range(steps):
        padded = deposit((size + 1, size + 1), positions)
        padded[0] += padded[-1]
        padded[:, 0] += padded[:, -1]
        charge = padded[:-1, :-1]
        for _ in range(SWEEPS):
            potential = relaxed(np.pad(potential, 1, "wrap"), charge * (size**2 / total) - 1)
        push(positions, velocities, np.pad(potential, CLOUD, "wrap"), 0, size)
    return np.asarray(charge)


def main() -> int:
    parser = argparse.ArgumentParser(description="Simulates a plasma of two streams.")
    parser.add_argument("--size", type=int, default=32, help="cells a side (%(default)s)")
    parser.add_argument("--particles", type=int, default=10_000, help="in all (%(default)s)")
    parser.add_argument("--steps", type=int, default=10, help="time steps (%(default)s)")
    options = parser.parse_args()
    size, total, steps = options.size, options.particles, options.steps
    if min(size, total, steps) < 1:
        parser.error("--size, --particles and --steps must each be at least 1")

    with rma.init() as team:
        layout = rma.Block((size, size), rma.balanced_grid((size, size), team.size))
        charge = rma.gather(team, simulate(team, layout, total, steps), layout)
        if charge is None:
            return 0
        # The sums are in another order, and over many steps the plasma amplifies their rounding.
        error = abs(on_host(charge) - simulate_serially(size, total, steps)).max() * size**2 / total
        correct = error < 1e-8
        print(
            f"pic: {steps} steps of {total} particles in {layout} on {team.backend}, "
            f"off serial NumPy by {error:.1e}: {'ok' if correct else 'WRONG'}"
        )
        return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
