"""The lower half of a team that spans nodes: its life, its waits, its collectives, its memory."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from mpi4py import MPI

from rmacore import api, toolkit
from rmacore.api import Counter, Segment
from rmacore_mpi import _exit, _group
from rmacore_mpi._group import Group
from rmacore_mpi._messages import Messages
from rmacore_mpi._node import Node
from rmacore_mpi._onesided import OneSided
from rmacore_mpi._options import MpiOptions
from rmacore_mpi._route import Route
from rmacore_mpi._tasks import ACTIVITY, LOCK, Task, Work

T = TypeVar("T")

ROUTES: dict[str, Callable[[Group], Route]] = {"messages": Messages, "rma": OneSided}

# A wait polls this often before it starts to serve other teams and to look at the clock.
_SPINS = range(100)
# Before that, a wait for MPI requests tests nothing but them so many times.
_BURST = 16
_WAITS_PER_SERVICE = 32
# No sleep until nothing has moved for this long: a large message shows no sign of progress, and
# advances only while both ends poll.
_QUIET_SECONDS = 2e-3
_SHORTEST_SLEEP = 200e-6
_THREAD_PAUSE = 200e-6


class Topology(NamedTuple):
    """What the ranks of a team have agreed on."""

    name: str
    nodes: Sequence[int]
    """For each rank, a number that it shares with the ranks that it maps."""
    crowded: bool
    options: MpiOptions


class _Started(Protocol):
    def advance(self) -> bool: ...


@dataclass(eq=False)
class SpreadSegment(Segment):
    """A segment under the team's key, since each node numbers its own."""

    shared: Segment


class SpreadBase(toolkit.BaseTransport):
    """Memory comes from ``node``, which maps it for neighbours; ``link`` reaches the rest."""

    def __init__(self, comm: MPI.Intracomm, topology: Topology, timeout: float) -> None:
        capabilities = api.Capabilities(
            async_progress=topology.options.progress_thread,
            threads=MPI.Query_thread() >= MPI.THREAD_SERIALIZED,
        )
        super().__init__(comm.Get_rank(), comm.Get_size(), capabilities, timeout)
        self.topology = topology
        self.started: set[_Started] = set()
        self._crowded = topology.crowded
        self.burst = range(0 if self._crowded else _BURST)
        self._waits = itertools.count(1)
        self._keys = itertools.count()
        self._segments: dict[int, Segment] = {}
        self._failure: api.RmaError | None = None
        self._ended = False
        self._activity = (0, 0.0)
        self._stop_thread = threading.Event()
        own = topology.nodes[self.rank]
        members = [rank for rank, node in enumerate(topology.nodes) if node == own]
        self.node = Node(f"{topology.name}.{own}", members, self.rank, timeout, self._check_peers)
        with LOCK:
            self.group = Group(comm)
            self.link: Route = Messages(self.group)
        _exit.opened(self._close_for_finalize)

    def open(self) -> None:
        with self.node.renumbering_errors():
            self.node.open()
        super().open()
        self.link.counters = self.counter_word(Counter(self.rank, 0)).segment
        if self.capabilities.async_progress:
            # The thread cannot run while another holds the GIL, and is slower to answer.
            self.engine.add(self._serve_quietly)

    def start_thread(self) -> None:
        """Serves peers from now on, whatever the application does."""
        threading.Thread(target=self._keep_serving, name="rmacore progress", daemon=True).start()

    def switch_route(self, name: str) -> None:
        """Collective. If the route cannot be had, it raises and the team keeps its old one."""
        self.flush()
        self.barrier()
        if name == self.link.name:
            return
        with LOCK:
            link = ROUTES[name](self.group)
        link.counters = self.link.counters
        try:
            with LOCK:
                for segment in self._segments.values():
                    link.attach(segment)
        except MemoryError:
            self.drive(link.close(), _COLLECTIVE)
            raise
        self.drive(self.link.close(), "the other ranks to change route")
        self.link = link
        self.barrier()

    # Ending

    def retire(self) -> None:
        super().retire()
        self._stop_thread.set()
        self.engine.remove(self._serve_quietly)
        self.node.retire()

    def close(self, abandoned: bool) -> None:
        if self._ended:
            return
        try:
            if not abandoned:
                self._finish_together()
        finally:
            with LOCK:
                clean, self._ended = self._ended, True
                self._failure = self._failure or api.ClosedError("the team is closed")
                if not clean and _exit.is_running():
                    self.link.abandon()
                    self.group.abandon()
                self.started.clear()
            self.node.close(not clean)
            self._segments = {}
            _exit.closed(self._close_for_finalize)

    def _finish_together(self) -> None:
        # Not by ``block``, which a retired transport refuses.
        def finish() -> Work[None]:
            for rank in list(self.link.incomplete()):
                yield self.link.submit(rank, self.link.complete(rank)).is_done
            yield from self.group.barrier()
            yield from self.link.close()
            self.group.close()
            self._ended, self._failure = True, api.ClosedError("the team is closed")

        _group.run(finish(), self.timeout, self.rank, "the other ranks to close", self._poll)

    def _close_for_finalize(self) -> None:
        self.retire()
        with contextlib.suppress(api.RmaError):
            self.close(abandoned=False)
        self._failure = api.ClosedError("the team was closed when the application finalised MPI")

    # Waiting

    def require_sound(self) -> None:
        """Raises if the team is closed or broken."""
        if self._failure:
            raise self._failure.with_traceback(None)

    def _check_peers(self) -> None:
        with LOCK:
            self.require_sound()
            self.group.poke()

    def _poll(self) -> None:
        with LOCK:
            self.require_sound()
            for _ in _SPINS:
                if not self.link.poll():
                    break
                ACTIVITY.steps += 1
            for run in list(self.started):
                run.advance()
            self.group.poke()

    def progress(self, pause: float) -> None:
        self._poll()
        if not pause:
            return
        now = time.monotonic()
        if ACTIVITY.steps != self._activity[0]:
            self._activity = ACTIVITY.steps, now
        awake_until = max(self._activity[1] + _QUIET_SECONDS, self.link.awake_until)
        if pause < _SHORTEST_SLEEP or now < awake_until:
            os.sched_yield()
            return
        with LOCK:
            _group.discard_late_messages()
        time.sleep(pause)

    def begin_wait(self) -> None:
        """Waits that end at once serve nothing, so one in so many serves everything first."""
        if not next(self._waits) % _WAITS_PER_SERVICE:
            self.engine.serve()

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        self.begin_wait()
        if ready():
            return True
        if timeout and not self._crowded:
            for spin in _SPINS:
                with LOCK:
                    self.require_sound()
                    self.link.poll()
                if ready():
                    return True
                if spin % 8 == 7:  # The kernel may have put the peer on this core.
                    os.sched_yield()
        return super().block(ready, timeout, what)

    def await_end(self, ended: Callable[[], bool], what: str) -> None:
        """Serves until ``ended()``, which is called with the lock. Giving up breaks the team."""

        def ready() -> bool:
            with LOCK:
                self.require_sound()
                return ended()

        try:
            if not self.block(ready, self.timeout, what):
                raise api.WaitTimeout(f"rank {self.rank} waited {self.timeout:g} s for {what}")
        except BaseException as error:
            _exit.keep_for_ever(ended)
            if not isinstance(error, api.PeerError):
                cause = f"the team is broken: {type(error).__name__} ended a wait for {what}"
                self._failure = self._failure or api.ClosedError(cause)
            raise

    def drive(self, work: Work[T], what: str) -> T:
        """Does work that belongs to no one peer."""
        task = Task(work)
        self.await_end(task.advance, what)
        result: T = task.result
        return result

    def ask(self, rank: int, work: Work[T]) -> T:
        """Does work of the route's, in its turn."""
        with LOCK:
            self.require_sound()
            task = self.link.submit(rank, work)
        if not task.done:
            self.await_end(task.is_done, f"rank {rank} to take part in a transfer")
        result: T = task.result
        return result

    def _serve_quietly(self) -> None:
        with contextlib.suppress(api.RmaError):
            self._poll()

    def _keep_serving(self) -> None:
        while not self._stop_thread.wait(_THREAD_PAUSE):
            self.engine.serve()

    def stream(self, foreign: Any = None) -> api.Queue:
        if not self.capabilities.threads:
            raise api.RmaError(
                "a stream is a thread, but the application started MPI for one thread only: "
                "ask for MPI_THREAD_MULTIPLE, which is mpi4py's default"
            )
        return super().stream(foreign)

    # Collectives

    def barrier(self) -> None:
        """After it, a blocking collective of MPI's keeps nobody waiting for long."""
        self.drive(self.group.barrier(), _COLLECTIVE)

    def allgather(self, data: bytes) -> list[bytes]:
        return self.drive(_group.allgather(self.group.comm, data), _COLLECTIVE)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        return self.drive(self.group.exchange(messages), _COLLECTIVE)

    def flush(self, rank: int | None = None) -> None:
        with LOCK:
            self.require_sound()
            link = self.link
            ranks = [peer for peer in link.incomplete() if rank in (None, peer)]
            tasks = [link.submit(peer, link.complete(peer)) for peer in ranks]
        for peer, task in zip(ranks, tasks, strict=True):
            self.await_end(task.is_done, f"rank {peer} to complete what was sent to it")

    # Memory

    def allocate(self, nbytes: int) -> Segment:
        def share() -> Segment:
            with self.node.renumbering_errors():
                return self.node.allocate(nbytes)

        shared = toolkit.together(self, share, self.node.free)
        segment = SpreadSegment(next(self._keys), shared.address, nbytes, shared.owner, shared)
        with LOCK:
            self.link.attach(segment)
        self._segments[segment.key] = segment
        return segment

    def free(self, segment: Segment) -> None:
        assert isinstance(segment, SpreadSegment)
        with LOCK:
            self.require_sound()
            self.link.detach(segment)
        del self._segments[segment.key]
        self.node.free(segment.shared)

    def mapped(self, segment: Segment, rank: int) -> int | None:
        assert isinstance(segment, SpreadSegment)
        index = self.node.index.get(rank)
        return None if index is None else self.node.mapped(segment.shared, index)

    def route(self, rank: int) -> str:
        index = self.node.index.get(rank)
        return self.link.description if index is None else self.node.route(index)

    def __repr__(self) -> str:
        return f"<mpi transport: rank {self.rank} of {self.size}, by {self.link.description}>"


_COLLECTIVE = "the other ranks in a collective call"
