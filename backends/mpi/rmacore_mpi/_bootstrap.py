"""The one collective that a team makes on the application's communicator, as it forms."""

from __future__ import annotations

import time

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.api import WaitTimeout
from rmacore.toolkit._tasks import LOCK, keep_for_ever
from rmacore.toolkit._waiting import WaitLoop

_WHAT = "the others to join"
_wait_loop = WaitLoop(toolkit.PROCESS, lambda ready, pause: time.sleep(pause), spin_seconds=2e-3)


def allgather(comm: MPI.Intracomm, data: bytes, timeout: float) -> list[bytes]:
    """Every rank's ``data``. The process's open teams are served meanwhile."""

    def finish(request: MPI.Request) -> None:
        def has_ended() -> bool:
            with LOCK:
                return request.Test()

        try:
            if not _wait_loop.until(has_ended, timeout, _WHAT):
                raise WaitTimeout(f"rank {comm.Get_rank()} waited {timeout:g} s for {_WHAT}")
        except BaseException:
            keep_for_ever((request, buffers))
            raise

    length, lengths = np.array([len(data)]), np.empty(comm.Get_size(), np.int64)
    buffers: list[object] = [data, length, lengths]
    with LOCK:
        request = comm.Iallgather(length, lengths)
    finish(request)
    gathered = np.empty(lengths.sum(), np.uint8)
    buffers.append(gathered)
    with LOCK:
        request = comm.Iallgatherv([data, MPI.BYTE], [gathered, lengths.tolist(), MPI.BYTE])
    finish(request)
    return [part.tobytes() for part in np.split(gathered, lengths.cumsum()[:-1])]
