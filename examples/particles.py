"""Particles drift through a periodic box, and migrate in place to the rank that owns their slab.

    rmacore run -n 4 examples/particles.py

A router carries them to the slabs within reach. At the end, each rank checks its particles
against a serial run.
"""

import argparse
import math
from typing import Any, NamedTuple

import numpy as np

import rmacore as rma

TIME_STEP = 0.02
MOST_SPEED = 3.0  # They start below 2, and the well can add less than 1.


class Particles(NamedTuple):
    """Arrays that travel together: row ``i`` of each belongs to one particle."""

    ids: Any
    positions: Any
    velocities: Any

    def select(self, index: Any) -> "Particles":
        return Particles(*(array[index] for array in self))


def create(total: int) -> Particles:
    rng = np.random.default_rng(0)
    return Particles(np.arange(total), rng.random((total, 3)), rng.uniform(-2, 2, (total, 3)))


def push(particles: Particles) -> None:
    """One step in a harmonic well, in place."""
    _, positions, velocities = particles
    velocities += TIME_STEP * (0.5 - positions)
    positions += TIME_STEP * velocities
    positions %= 1.0


def owners(particles: Particles, size: int) -> Any:
    return (particles.positions[:, 0] * size).astype(np.int64) % size


def simulate(team: rma.Team, store: Particles, steps: int) -> tuple[Particles, int]:
    """Returns the arrays, which grow when they must, and the count of particles at their front."""
    count = len(store.ids)
    reach = math.ceil(MOST_SPEED * TIME_STEP * team.size)
    nearby = [(team.rank + offset) % team.size for offset in range(-reach, reach + 1)]
    with team.router(neighbors=nearby) as router:
        for _ in range(steps):
            live = store.select(slice(count))
            push(live)
            store, count = router.migrate(store, owners(live, team.size))
    return store, count


def on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--particles", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    with rma.init() as team:
        serial = create(options.particles)
        mine = serial.select(owners(serial, team.size) == team.rank)
        store, count = simulate(team, Particles(*map(team.xp.asarray, mine)), options.steps)

        for _ in range(options.steps):
            push(serial)
        expected = serial.select(owners(serial, team.size) == team.rank)
        result = Particles(*map(on_host, store.select(slice(count))))
        for array, wanted in zip(result.select(np.argsort(result.ids)), expected, strict=True):
            np.testing.assert_allclose(array, wanted, rtol=1e-12)
        counts = team.allgather(count)
        if team.rank == 0:
            print(f"{sum(counts)} particles match a serial run; the ranks hold {counts}")


if __name__ == "__main__":
    main()
