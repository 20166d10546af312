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
        if MPI.Is_finalized():
            return
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            _make_progress()
        elif MPI.Is_thread_main():
            with LOCK:
                _make_progress()

    def __repr__(self) -> str:
        return f"<mpi transport: rank {self.rank} of {self.size} on one node>"


def _make_progress() -> None:
    # From this rank, because a probe that finds a message makes no progress.
    MPI.COMM_WORLD.Iprobe(MPI.COMM_WORLD.Get_rank(), _RARE_TAG)
