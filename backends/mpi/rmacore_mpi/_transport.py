"""A team that spans nodes: the toolkit's cluster, with MPI's own ways to move data."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

from mpi4py import MPI

from rmacore import api
from rmacore.toolkit._agreement import Agreement, Round, bare_record, naming_rank, take_together
from rmacore.toolkit._cluster.topology import Topology
from rmacore.toolkit._cluster.transport import ClusterTransport
from rmacore.toolkit._memory import Converted
from rmacore.toolkit._schedule.executor import ServedRun
from rmacore.toolkit._tasks import LOCK
from rmacore_mpi import _exit, _pipes
from rmacore_mpi._atomics import open_one_sided
from rmacore_mpi._link import MpiLink
from rmacore_mpi._onesided import OneSided
from rmacore_mpi._options import MpiOptions
from rmacore_mpi._pulls import plan_pulls
from rmacore_mpi._runs import MessageRun

_transports: weakref.WeakSet[MpiTransport] = weakref.WeakSet()


class MpiTransport(ClusterTransport):
    def __init__(
        self, comm: MPI.Intracomm, topology: Topology, options: MpiOptions, timeout: float
    ) -> None:
        capabilities = api.Capabilities(
            async_progress=options.progress_thread,
            threads=MPI.Query_thread() >= MPI.THREAD_SERIALIZED,
        )
        with LOCK:
            self.link = MpiLink(comm)
        super().__init__(self.link, topology, capabilities, timeout)
        self.options = options
        _transports.add(self)
        _exit.opened(self._close_for_finalize)

    def open(self) -> None:
        # One rank needs no route, and Open MPI 4 would make it no window.
        if self.options.route == "rma" and self.size > 1:
            self.barrier()
            with LOCK:
                self._progress.route = open_one_sided(self.link.comm)
        super().open()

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
        self._progress.failure = api.ClosedError(cause)

    def stream(self, foreign: Any = None) -> api.Queue:
        if not self.capabilities.threads:
            raise api.RmaError(
                "a stream is a thread, but the application started MPI for one thread only: "
                "ask for MPI_THREAD_MULTIPLE, which is mpi4py's default"
            )
        return super().stream(foreign)

    def _plan_between_nodes(
        self, exchange: api.Exchange, budget: int, report: Callable[[], None]
    ) -> ServedRun:
        """By persistent messages, unless some rank has too many peers to give each a buffer."""
        if isinstance(route := self._progress.route, OneSided):
            run = plan_pulls(self, route, exchange, budget, report)
            return run or super()._plan_between_nodes(exchange, budget, report)

        def choose(own: Round) -> None:
            with naming_rank(self.rank):
                report()
            own.marks["halvings"] = 0 if self.options.staging else _pipes.halvings(exchange, budget)
            own.marks["casts"] = any(
                isinstance(leg.here, Converted) for leg in chain(*exchange[1:])
            )

        _, team = Agreement(self).agree("sizing messages", choose, shared=MemoryError)
        staging = self.options.staging or _pipes.LARGEST_MESSAGE >> team.marks["halvings"]
        if team.marks["casts"] or (not self.options.staging and staging < _pipes.LEAST_MESSAGE):
            return super()._plan_between_nodes(exchange, budget, report)

        def plan() -> ServedRun:
            with LOCK:
                return MessageRun(self, self._progress, self.link, exchange, staging)

        return take_together(self, plan, lambda run: run.close(False))

    def __repr__(self) -> str:
        way = self._progress.route.description
        return f"<mpi transport: rank {self.rank} of {self.size}, by {way}>"
