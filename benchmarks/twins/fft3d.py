"""examples/fft3d.py in mpi4py, for a cube that the ranks divide: ``fft3d.py IN.npy OUT.npy``."""

import sys
from pathlib import Path

import mpi4py
import numpy as np
from example import functions_of

mpi4py.rc.thread_level = "single"
from mpi4py import MPI  # noqa: E402

fft3d, comm = functions_of("fft3d.py"), MPI.COMM_WORLD
signal = fft3d.load(Path(sys.argv[1])) if comm.rank == 0 else None
n = comm.bcast(None if signal is None else len(signal))
share = n // comm.size


def boxes(shape: tuple[int, ...], axis: int) -> list[MPI.Datatype]:
    """Each rank's share, along ``axis``, of an array of ``shape``."""
    part = [share if other == axis else length for other, length in enumerate(shape)]
    corners = ([rank * share * (other == axis) for other in range(3)] for rank in range(comm.size))
    return [MPI.C_DOUBLE_COMPLEX.Create_subarray(shape, part, at).Commit() for at in corners]


planes, lines = np.empty((share, n, n), complex), np.empty((n, share, n), complex)
sent, received, gathered = boxes(planes.shape, 1), boxes(lines.shape, 0), boxes((n, n, n), 1)
comm.Scatter(signal, planes)
for axis in 2, 1:
    planes[...] = np.fft.fft(planes, axis=axis)
comm.Alltoallw([planes, sent], [lines, received])
lines[...] = np.fft.fft(lines, axis=0)

sending = comm.Isend(lines, 0)
if signal is not None:
    result = np.empty_like(signal)
    MPI.Request.Waitall([comm.Irecv([result, 1, box], rank) for rank, box in enumerate(gathered)])
    fft3d.check(result, signal)
    fft3d.save(Path(sys.argv[2]), result)
sending.Wait()
for datatype in (*sent, *received, *gathered):
    datatype.Free()
