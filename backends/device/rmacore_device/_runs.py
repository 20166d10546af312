"""Runs a schedule's phases on a stream of its own, so that schedules can end in any order.

Starting submits signals only. After that, the host submits each phase once it sees that the phase's
waits are over, and no wait reaches the GPU. But when a stream is to wait for the run, all the rest
is submitted at once, waits included, and the host has no more part in it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rmacore import api
from rmacore.toolkit._reference.run_order import order_of
from rmacore_device import _interop, _phases
from rmacore_device._blocking import Calls
from rmacore_device._cuda_stream import COMPARISONS, PASSED, CudaStream, WordTest, signal_launches
from rmacore_device._driver import call, cu, finished
from rmacore_device._gpu import PATIENCE, Gpu, Launch, in_context
from rmacore_device._mirrors import Mirrors
from rmacore_device._phases import Count, Phase
from rmacore_device._rank import RankContext


class _PreparedPhase(NamedTuple):
    """A phase, ready to submit."""

    waits: list[Count]
    launches: list[Launch]
    nbytes: int


class DeviceRun(api.Run):
    """A planned schedule."""

    def __init__(
        self,
        rank: RankContext,
        calls: Calls,
        name: str,
        phases: Sequence[Phase],
        route: Callable[[int], str],
    ) -> None:
        self.name = name
        self._route = route
        self.cleanup: Callable[[], None] = lambda: None
        """Gives back its counters and staging, if it is closed with no peer still writing them."""
        self.number = -1
        """The number of the latest run, from 0."""
        self.order = order_of(self)
        """A wait counts as finished once it is submitted, until its stream is found to fail."""
        self.lock = threading.RLock()
        self._rank, self._gpu = rank, rank.gpu
        self._calls = calls
        transfers = [each for phase in phases for group in phase.groups for each in group]
        sides = [side for each in transfers for side in each[:2]]
        arrays = {}
        for side in sides:
            _interop.check_reachable(rank.gpu, side)
            if (array := _interop.foreign_array(side)) is not None:
                arrays[id(array)] = array
        self._foreign_arrays: list[Any] = list(arrays.values())
        self.mirrors = Mirrors(rank.gpu, transfers)
        self.scratch_bytes = self.mirrors.nbytes
        with calls() as mover:
            work, program = _phases.load(rank, phases, self.mirrors, mover)
        self._opening: list[int] = []
        if phases and not phases[0].waits and not phases[0].groups:
            self._opening, phases, work = phases[0].signals, phases[1:], work[1:]
        self._phases = [
            _PreparedPhase(
                phase.waits,
                launches + signal_launches(phase.signals),
                sum(each.source.nbytes for group in phase.groups for each in group),
            )
            for phase, launches in zip(phases, work, strict=True)
        ]
        self._peers = {count.peer for phase in phases for count in phase.waits}
        self._next = len(self._phases)
        self._ended = True
        self._closed = self._is_submitting = False
        self.opening_entries = len(signal_launches(self._opening)) + len(self._foreign_arrays) + 2
        """The most that ``begin`` puts on the caller's stream."""
        self.stream = CudaStream(rank.gpu, rank.gpu.take_stream(), rank.await_room)
        self.stream.guarded = True
        self._own_holdings = [program, self.mirrors, rank.counters]
        self.stream.held = [*self._own_holdings, *(side.owner for side in sides)]
        rank.watcher.watched.add(self)

    # Calls without a stream

    @in_context
    def start(self) -> None:
        if queue := self._rank.thread.launching:
            queue.start(self)
            return
        stream, *others = _interop.current_streams(self._gpu)
        with self.lock:
            self.check()
            self.admit()
            for other in others:
                _interop.follow(self._gpu, other, stream)
            if self.in_flight:
                self.commit()
                call(cu.cuStreamWaitEvent, stream, self.stream.tail, 0)
            if self.mirrors.uploads:
                with self._calls() as mover:
                    for source, target in self.mirrors.uploads:
                        mover.move(source, target)
            self.begin(stream, 0)

    @in_context
    def finish(self, timeout: float) -> None:
        if queue := self._rank.thread.launching:
            queue.finish(self, timeout)
            return
        _interop.current_streams(self._gpu)  # No replay of a graph would wait.
        self.check_started()
        if not self._rank.block(self._done, timeout, self):
            raise self.expired(self.number, timeout)
        self.check()
        if self.mirrors.downloads:
            with self._calls() as mover:
                for source, target in self.mirrors.downloads:
                    mover.move(source, target)
        self._ended, self.order.state = True, "finished"

    def _done(self) -> bool:
        self._serve()
        if self.stream.failed:
            return True
        if self._next == len(self._phases) and finished(cu.cuStreamQuery, self.stream.handle):
            return True
        self.raise_if_peer_finished(self.number)
        return False

    def _serve(self) -> bool:
        """Submits the phases whose waits are over. True if there were any."""
        # Do nothing if another thread has the lock: that one is submitting already.
        if not self.lock.acquire(blocking=False):
            return False
        try:
            first = self._next
            # This thread may be in the middle of a phase, and waiting for room.
            while not self._is_submitting and self._is_due():
                with self._gpu.current():
                    if not self.stream.backlog.has_room():
                        break
                    self._submit(waiting=False)
            return self._next > first
        finally:
            self.lock.release()

    def _is_due(self) -> bool:
        return self._next < len(self._phases) and not self._unmet(self._next, self.number)

    def _serve_quietly(self) -> bool:
        # Ignore an error: it has broken the run off, and the run's own wait will raise.
        with contextlib.suppress(api.RmaError, MemoryError):
            return self._serve()
        return False

    def _unmet(self, index: int, number: int) -> Count | None:
        waits = self._phases[index].waits
        return next((count for count in waits if count.seen() < count.wanted(number)), None)

    # What streams use too, with the lock held

    @property
    def in_flight(self) -> bool:
        """Whether the latest run may not have ended."""
        return not (self._ended or self.has_passed(self.number))

    def admit(self) -> None:
        """Waits for room for another run on the schedule's own stream, or refuses the start."""
        with self.lock:
            self.stream.backlog.admit()

    def begin(self, stream: int, status: int) -> None:
        """Starts a run in a stream's order. If that stream's ``status`` fails, the run does."""
        gpu = self._rank.gpu
        for array in self._foreign_arrays:
            _interop.follow_producer(gpu, array, stream)
        for launch in signal_launches(self._opening, upstream=status):
            launch.submit(gpu, stream, self.stream.status)
        gpu.order(stream, self.stream.handle)
        self.stream.count(1)
        self.number += 1
        self._next = 0
        self._ended, self.order.state = False, "started"
        if self._phases:
            gpu.started[self] = None
            self._rank.engine.add(self._serve_quietly)
        self._serve()

    def commit(self) -> None:
        """Submits the rest of the run. ``PASSED`` then counts it, and the stream's tail ends it."""
        while self._next < len(self._phases):
            self._submit(waiting=True)
        self.stream.note(PASSED, self.number + 1)
        call(cu.cuEventRecord, self.stream.tail, self.stream.handle)
        self.stream.count(1)

    def commit_one(self) -> bool:
        """Submits one more phase. False if none is left that a peer could be waiting for."""
        with self.lock:
            if self._next == len(self._phases) or not self._phases[self._next].launches:
                return False
            self._submit(waiting=True)
            return True

    def _submit(self, *, waiting: bool) -> None:
        phase = self._phases[self._next]
        try:
            self._is_submitting = True
            if waiting and phase.waits:
                self._submit_waits(phase.waits)
            self.stream.launch(*phase.launches)
        except BaseException:
            # Break the run off: part of a phase can be neither undone nor safely repeated.
            self.abort()
            raise
        finally:
            self._is_submitting = False
            self._next += 1
            if self._next == len(self._phases):
                self._stop_serving()

    def _stop_serving(self) -> None:
        self._rank.gpu.started.pop(self, None)
        self._rank.engine.remove(self._serve_quietly)

    def _submit_waits(self, waits: list[Count]) -> None:
        number = self.number
        if self._rank.parks_schedules and all(count.terms == 1 for count in waits):
            counts = [(count.first, count.wanted(number)) for count in waits]
            self.stream.park(counts, self._rank.flushes)
        else:
            self.stream.wait([count.test(number) for count in waits])

    def passed(self, number: int) -> WordTest:
        """The test that holds once that run has ended. The run must be committed."""
        return WordTest(self.stream.word(PASSED).address, 1, 0, COMPARISONS["geq"], number + 1)

    def has_passed(self, number: int) -> bool:
        return bool(self.stream.words[PASSED] > number)

    def check(self) -> None:
        """Raises if the schedule has been broken off."""
        if self.stream.failed:
            raise self._rank.watcher.failure or api.RmaError(
                f"{self.name} was broken off on rank {self._rank.number}, because a stream that "
                "ran it failed, stayed full or was closed: close it and plan again"
            )

    def check_started(self) -> None:
        if self.order.state != "started":
            self.check()
            self.order.require_running(self)

    def raise_if_peer_finished(self, number: int) -> None:
        """Raises ``PeerError`` if that run needs a rank that has finished."""
        me, is_closing = self._rank.number, self._rank.counters.is_closing
        for peer in self._peers:
            # Read the counts after seeing that the peer is closing, when they are final.
            if peer != me and is_closing(peer):
                waits = (count for phase in self._phases for count in phase.waits)
                if any(
                    count.peer == peer and count.seen() < count.wanted(number) for count in waits
                ):
                    raise api.PeerError(
                        f"rank {peer} has finished and is closing the team, while rank {me} still "
                        f"waits for {self.name}",
                        peer,
                    )

    def expired(self, number: int, timeout: float) -> api.WaitTimeout:
        """The error of a wait for that run."""
        unmet = (self._unmet(index, number) for index in range(len(self._phases)))
        cause = "its GPU has work left"
        if count := next(filter(None, unmet), None):
            cause = (
                f"it needs rank {count.peer}, whose count is {count.seen()} and must reach "
                f"{count.wanted(number)}"
            )
        return api.WaitTimeout(
            f"rank {self._rank.number} waited {timeout:g} s for {self.name}: {cause}"
        )

    def watch(self) -> bool:
        self.stream.release()
        return False

    def activity(self) -> int | None:
        if self.in_flight and not finished(cu.cuStreamQuery, self.stream.handle):
            return None
        return self.number * len(self._phases) + self._next

    # What the core asks of a run, to end waits for a rank that has dropped it, and to drop it

    def _set_serial(self, serial: int) -> None:
        self._serial = serial

    def _awaited_ranks(self) -> list[int]:
        unmet = (self._unmet(index, self.number) for index in range(len(self._phases)))
        return [count.peer for count in unmet if count][:1]

    def _is_over(self) -> bool:
        # A run that was broken off may count as passed, and ``bind`` must still give it up.
        return not (self.in_flight or (self.stream.failed and hasattr(self, "_has_met_bind")))

    def _drop_arrays(self) -> None:
        self.stream.held = list(self._own_holdings)
        for arrays in self._foreign_arrays, self.mirrors.uploads, self.mirrors.downloads:
            arrays.clear()

    def abort(self) -> None:
        self.stream.abort()

    def __str__(self) -> str:
        return self.name

    def moved(self) -> int:
        return sum(phase.nbytes for phase in self._phases[: self._next]) if self.number >= 0 else 0

    def route(self, peer: int) -> str:
        return self._route(peer)

    @in_context
    def close(self, abandoned: bool) -> None:
        if self._closed:
            return
        self._closed = True
        rank = self._rank
        whole = False
        try:
            if not abandoned:
                queued = self._next == len(self._phases)
                with contextlib.suppress(api.PeerError):
                    whole = queued and rank.block(self._done, PATIENCE, self.name)
                whole &= not self.stream.failed
        finally:
            with self.lock:
                self._stop_serving()
                self._next = len(self._phases)
                if not whole:
                    self.abort()
                    self.stream.mark()
                    self.stream.settle(self.watch)
                rank.watcher.watched.discard(self)
                self.stream.retire(owned=True)
        if whole:
            self.cleanup()


def commit_started(gpu: Gpu, awaited: DeviceRun | None = None) -> None:
    """Submits what peers may need of every started run. It comes before any wait is submitted.

    The runs advance side by side, phase by phase, so that ranks which started them in different
    orders do not deadlock even in one hardware queue.
    """
    runs = sorted(gpu.started, key=lambda run: run is not awaited)
    while runs:
        runs = [run for run in runs if run.commit_one()]
