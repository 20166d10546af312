"""A team whose ranks all map each other's memory."""

from __future__ import annotations

from dataclasses import replace

from mpi4py import MPI

from rmacore import toolkit
from rmacore.toolkit._tasks import LOCK

_RARE_TAG = 32767


class OneNode(toolkit.MappedTransport):
    """A team on one node. It holds nothing of MPI's, and is as fast as ``shm``."""

    # The launcher ends the job when a rank dies, perhaps before a survivor has noticed.
    capabilities = replace(toolkit.MappedTransport.capabilities, detects_peer_failure=False)
    _takes_extended_ops = True

    def progress(self, pause: float) -> None:
        super().progress(pause)
        # A peer may be held up by one of the application's own sends, which MPI must push along.
        with LOCK:
            if not MPI.Is_finalized() and (
                MPI.Query_thread() == MPI.THREAD_MULTIPLE or MPI.Is_thread_main()
            ):
                # From this rank, because a probe that finds a message makes no progress.
                MPI.COMM_WORLD.Iprobe(MPI.COMM_WORLD.Get_rank(), _RARE_TAG)

    def __repr__(self) -> str:
        return f"<mpi transport: rank {self.rank} of {self.size} on one node>"
