"""rmacore inside an mpi4py program, which keeps its own communicators and messages.

    mpiexec -n 4 python examples/embed_mpi4py.py

The program splits its processes into two groups. Each group smooths a ring of numbers, with
rmacore filling the ghost cells and gathering the result, and MPI doing the rest.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import rmacore as rma

CELLS, STEPS = 101, 20


def smoothed(padded: NDArray[np.float64]) -> NDArray[np.float64]:
    return (padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4


def smooth_together(group: MPI.Comm, ring: NDArray[np.float64]) -> NDArray[np.float64]:
    # The team works on a duplicate of the communicator, so it never takes the program's messages.
    with rma.init(comm=group) as team:
        layout = rma.Block(ring.shape, (team.size,))
        part = np.zeros(layout.local_shape(team.rank, halo=1))  # The program's own array.
        part[1:-1] = ring[layout.slices(team.rank)]
        halo = rma.plan_halo(team, part, layout, periodic=True)
        for _ in range(STEPS):
            halo.run()
            part[1:-1] = smoothed(part)
            total = group.allreduce(part[1:-1].sum())
            assert np.isclose(total, ring.sum())
        return np.asarray(rma.gather(team, part[1:-1], layout, root=None))


def main() -> None:
    world = MPI.COMM_WORLD
    color = world.rank % 2
    group = world.Split(color)
    ring = np.random.default_rng(color).random(CELLS)
    result = smooth_together(group, ring)
    group.Free()

    for _ in range(STEPS):
        ring = smoothed(np.pad(ring, 1, mode="wrap"))
    if not world.allreduce(np.array_equal(result, ring), op=MPI.LAND):
        raise AssertionError("the result differs from serial NumPy")
    if world.rank == 0:
        print(f"{world.size} processes match serial NumPy")


if __name__ == "__main__":
    main()
