"""A team that spans nodes: the toolkit's cluster, on MPI's messages."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple

from mpi4py import MPI

from rmacore import api
from rmacore.toolkit._agreement import bare_record
from rmacore.toolkit._cluster.messenger import PIECE_BYTES
from rmacore.toolkit._cluster.topology import Topology
from rmacore.toolkit._cluster.transport import ClusterTransport
from rmacore.toolkit._tasks import LOCK
from rmacore_mpi import _exit
from rmacore_mpi._link import MpiLink, NativeMpiLink
from rmacore_mpi._options import MpiOptions

_transports: weakref.WeakSet[MpiTransport] = weakref.WeakSet()


class Settings(NamedTuple):
    """What the ranks of a team have agreed on, and its parts keep."""

    options: MpiOptions
    has_thread: bool
    is_native: bool


class MpiTransport(ClusterTransport):
    def __init__(
        self, comm: MPI.Intracomm, topology: Topology, settings: Settings, timeout: float
    ) -> None:
        capabilities = api.Capabilities(
            async_progress=settings.has_thread,
            threads=MPI.Query_thread() >= MPI.THREAD_SERIALIZED,
        )
        with LOCK:
            self.link = (NativeMpiLink if settings.is_native else MpiLink)(comm)
        piece_bytes = settings.options.staging or PIECE_BYTES
        super().__init__(self.link, topology, capabilities, timeout, piece_bytes)
        self.settings = settings
        _transports.add(self)
        _exit.opened(self._close_for_finalize)

    def barrier(self) -> None:
        """After it, a blocking collective of MPI's keeps nobody waiting for long."""
        self._merge_records(bare_record("a collective of MPI's"))

    def close(self, abandoned: bool) -> None:
        if not self._ended:
            try:
                super().close(abandoned)
            finally:
                _exit.closed(self._close_for_finalize)

    def _abandon_link(self) -> None:
        if _exit.is_running():
            super()._abandon_link()

    def _close_for_finalize(self) -> None:
        # All first, since a peer may be waiting on any of them.
        for transport in _transports:
            transport._notices.is_leaving = True
        self.retire()
        with contextlib.suppress(api.RmaError):
            self.close(abandoned=False)
        cause = "the team was closed when the application finalised MPI"
        self._messenger.failure = api.ClosedError(cause)

    def stream(self, foreign: Any = None) -> api.Queue:
        if not self.capabilities.threads:
            raise api.RmaError(
                "a stream is a thread, but the application started MPI for one thread only: "
                "ask for MPI_THREAD_MULTIPLE, which is mpi4py's default"
            )
        return super().stream(foreign)

    def __repr__(self) -> str:
        return f"<mpi transport: rank {self.rank} of {self.size}, by {self.description}>"
