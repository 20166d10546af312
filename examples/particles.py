"""Particles drift through a periodic box, and migrate in place to the rank that owns their slab.

    rmacore run -n 4 examples/particles.py

Every step makes a new plan. At the end, each rank checks its particles against a serial run.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np

import rmacore as rma

TIME_STEP = 0.02
HEADROOM = 1.02


class Particles(NamedTuple):
    """Arrays that travel together: row ``i`` of each belongs to one particle."""

    ids: Any
    positions: Any
    velocities: Any

    def select(self, index: Any) -> "Particles":
        return Particles(*(array[index] for array in self))


def create(total: int) -> Particles:
    rng = np.random.default_rng(0)
    return Particles(np.arange(total), rng.random((total, 3)), rng.normal(size=(total, 3)))


def push(particles: Particles) -> None:
    """One step in a harmonic well, in place."""
    _, positions, velocities = particles
    velocities += TIME_STEP * (0.5 - positions)
    positions += TIME_STEP * velocities
    positions %= 1.0


def owners(particles: Particles, size: int) -> Any:
    return (particles.positions[:, 0] * size).astype(np.int64) % size


def with_room(team: rma.Team, particles: Particles, needed: int) -> Particles:
    """The particles at the front of new arrays, which have a little more than ``needed`` slots."""
    count = len(particles.ids)
    slots = int(HEADROOM * max(needed, count))
    store = Particles(*(team.xp.zeros((slots, *a.shape[1:]), a.dtype) for a in particles))
    for array, values in zip(store, particles, strict=True):
        array[:count] = team.xp.asarray(values)
    return store


def migrate(team: rma.Team, store: Particles, count: int) -> tuple[Particles, int]:
    """Sends the first ``count`` particles to their owners. Returns the arrays and the new count."""
    live = store.select(slice(count))
    ranks = owners(live, team.size)
    try:
        plan = rma.plan_blocks(team, list(store), ranks, order="any")
    except rma.CapacityError as error:  # raised on every rank, and nothing has moved
        if error.needed[team.rank] > len(store.ids):
            store = with_room(team, live, error.needed[team.rank])
        plan = rma.plan_blocks(team, list(store), ranks, order="any")
    with plan:
        plan.run()
    return store, plan.count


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
        count = len(mine.ids)
        store = with_room(team, mine, count)
        for _ in range(options.steps):
            push(store.select(slice(count)))
            store, count = migrate(team, store, count)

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
