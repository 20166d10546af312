"""examples/heat.py in mpi4py, on slabs of rows: ``heat.py --size N --steps N``."""

import sys

import mpi4py
import numpy as np
from example import functions_of

mpi4py.rc.thread_level = "single"
from mpi4py import MPI  # noqa: E402

heat, comm = functions_of("heat.py"), MPI.COMM_WORLD
size, steps = int(sys.argv[2]), int(sys.argv[4])
height, update = size // comm.size, heat.update
above, below = comm.Create_cart([comm.size], [False]).Shift(0, 1)

fields = [np.zeros((height + 2, size + 2)) for _ in range(2)]
fields[0][1:-1, 1:-1] = heat.initial(np.arange(height) + comm.rank * height, np.arange(size), size)
halos = [
    [
        comm.Recv_init(u[0, 1:-1], above),
        comm.Recv_init(u[-1, 1:-1], below),
        comm.Send_init(u[1, 1:-1], above),
        comm.Send_init(u[-2, 1:-1], below),
    ]
    for u in fields
]
for step in range(steps):
    old, new, halo = fields[step % 2], fields[1 - step % 2], halos[step % 2]
    MPI.Prequest.Startall(halo)
    old[1:-1, 0], old[1:-1, -1] = old[1:-1, -2], old[1:-1, 1]
    update(new, old, 2, height, 2, size)
    MPI.Request.Waitall(halo)
    for row in 1, height:
        update(new, old, row, row + 1, 1, size + 1)
    for column in 1, size:
        update(new, old, 2, height, column, column + 1)

for request in (*halos[0], *halos[1]):
    request.Free()
whole = np.empty((size, size)) if comm.rank == 0 else None
comm.Gather(fields[steps % 2][1:-1, 1:-1].copy(), whole)
if whole is not None and not abs(whole - heat.solve_serially(size, steps)).max() < 1e-12:
    sys.exit("heat: WRONG")
