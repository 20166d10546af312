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

from rmacore import api, toolkit
from rmacore_device import _interop, _phases
from rmacore_device._blocking import Calls, await_gpu
from rmacore_device._driver import call, cu, finished
from rmacore_device._gpu import PATIENCE, Gpu, Launch
from rmacore_device._lanes import COMPARISONS, PASSED, Lane, Test, signal_launches
from rmacore_device._mirrors import Mirrors
from rmacore_device._phases import Count, Phase
from rmacore_device._rank import Rank


class _Stage(NamedTuple):
    """A phase, ready to submit."""

    waits: list[Count]
    launches: list[Launch]
    nbytes: int


class DeviceRun(api.Run):
    """A planned schedule."""

    def __init__(
        self,
        rank: Rank,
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
        """Of the latest run."""
        self.order = toolkit.BaseTransport._order_of(self)
        """A wait counts as finished once it is submitted, until its stream is found to fail."""
        self.lock = threading.RLock()
        self._rank = rank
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
        self._stages = [
            _Stage(
                phase.waits,
                launches + signal_launches(phase.signals),
                sum(each.source.nbytes for group in phase.groups for each in group),
            )
            for phase, launches in zip(phases, work, strict=True)
        ]
        self._peers = {count.peer for phase in phases for count in phase.waits}
        self._next = len(self._stages)
        self._ended = True
        self._closed = False
        self.lane = Lane(rank.gpu, rank.gpu.take_stream())
        self.lane.guarded = True
        self.lane.held = [program, self.mirrors, rank.counters, *(side.owner for side in sides)]
        rank.watcher.watched.add(self)

    # Calls without a stream

    def start(self) -> None:
        if queue := self._rank.thread.launching:
            queue.start(self)
            return
        self._rank.gpu.enter()
        stream = _interop.current_stream()
        with self.lock:
            self.check()
            if self.in_flight:
                self.commit()
                call(cu.cuStreamWaitEvent, stream, self.lane.tail, 0)
            if self.mirrors.uploads:
                with self._calls() as mover:
                    for source, target in self.mirrors.uploads:
                        mover.move(source, target)
            self.begin(stream, 0)

    def finish(self, timeout: float) -> None:
        if queue := self._rank.thread.launching:
            queue.finish(self, timeout)
            return
        self._rank.gpu.enter()
        self.check_started()
        if not await_gpu(self._rank, self._done, timeout, self.name):
            raise self.expired(self.number, timeout)
        self.check()
        if self.mirrors.downloads:
            with self._calls() as mover:
                for source, target in self.mirrors.downloads:
                    mover.move(source, target)
        self._ended, self.order.state = True, "finished"

    def _done(self) -> bool:
        self._serve()
        if self.lane.failed:
            return True
        if self._next == len(self._stages) and finished(cu.cuStreamQuery, self.lane.handle):
            return True
        self.check_hope(self.number)
        return False

    def _serve(self) -> bool:
        """Submits the phases whose waits are over. True if there were any."""
        # Whoever has the lock is submitting already.
        if not self.lock.acquire(blocking=False):
            return False
        try:
            first = self._next
            while self._next < len(self._stages) and not self._unmet(self._next, self.number):
                self._rank.gpu.enter()
                self._submit(waiting=False)
            return self._next > first
        finally:
            self.lock.release()

    def _serve_quietly(self) -> bool:
        # The run is broken off, and its own wait will say so.
        with contextlib.suppress(api.RmaError, MemoryError):
            return self._serve()
        return False

    def _unmet(self, index: int, number: int) -> Count | None:
        waits = self._stages[index].waits
        return next((count for count in waits if count.seen() < count.wanted(number)), None)

    # What streams use too, with the lock held

    @property
    def in_flight(self) -> bool:
        """Whether the latest run may not have ended."""
        return not (self._ended or self.has_passed(self.number))

    def begin(self, stream: int, status: int) -> None:
        """Starts a run in a stream's order. If that stream's ``status`` fails, the run does."""
        gpu = self._rank.gpu
        for array in self._foreign_arrays:
            _interop.follow_producer(gpu, array, stream)
        for launch in signal_launches(self._opening, upstream=status):
            launch.submit(gpu, stream, self.lane.status)
        gpu.order(stream, self.lane.handle)
        self.number += 1
        self._next = 0
        self._ended, self.order.state = False, "started"
        if self._stages:
            gpu.started[self] = None
            self._rank.engine.add(self._serve_quietly)
        self._serve()

    def commit(self) -> None:
        """Submits the rest of the run. ``PASSED`` then counts it, and the lane's tail ends it."""
        while self._next < len(self._stages):
            self._submit(waiting=True)
        self.lane.note(PASSED, self.number + 1)
        call(cu.cuEventRecord, self.lane.tail, self.lane.handle)

    def commit_one(self) -> bool:
        """Submits one more phase. False if none is left that a peer could be waiting for."""
        with self.lock:
            if self._next == len(self._stages) or not self._stages[self._next].launches:
                return False
            self._submit(waiting=True)
            return True

    def _submit(self, *, waiting: bool) -> None:
        stage = self._stages[self._next]
        try:
            if waiting and stage.waits:
                self._submit_waits(stage.waits)
            for launch in stage.launches:
                self.lane.launch(launch)
        except BaseException:
            # Part of a phase cannot be taken back, nor safely repeated.
            self.abort()
            raise
        finally:
            self._next += 1
            if self._next == len(self._stages):
                self._stop_serving()

    def _stop_serving(self) -> None:
        self._rank.gpu.started.pop(self, None)
        self._rank.engine.remove(self._serve_quietly)

    def _submit_waits(self, waits: list[Count]) -> None:
        number = self.number
        if self._rank.parks_schedules and all(count.terms == 1 for count in waits):
            counts = [(count.first, count.wanted(number)) for count in waits]
            self.lane.park(counts, self._rank.flushes)
        else:
            self.lane.wait([count.test(number) for count in waits])

    def passed(self, number: int) -> Test:
        """What holds once that run, which is committed, has ended."""
        return Test(self.lane.word(PASSED).address, 1, 0, COMPARISONS["geq"], number + 1)

    def has_passed(self, number: int) -> bool:
        return bool(self.lane.words[PASSED] > number)

    def check(self) -> None:
        """Raises if the schedule has been broken off."""
        if self.lane.failed:
            raise self._rank.watcher.failure or api.RmaError(
                f"{self.name} was broken off on rank {self._rank.number}, because a stream that "
                "ran it failed or was closed: close it and plan again"
            )

    def check_started(self) -> None:
        if self.order.state != "started":
            self.check()
            self.order.require_running(self)

    def check_hope(self, number: int) -> None:
        """Raises ``PeerError`` if that run needs a rank that has finished."""
        me, is_closing = self._rank.number, self._rank.counters.is_closing
        for peer in self._peers:
            # In this order: what a closing rank has not sent by now, it never will.
            if peer != me and is_closing(peer):
                waits = (count for stage in self._stages for count in stage.waits)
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
        unmet = (self._unmet(index, number) for index in range(len(self._stages)))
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
        self.lane.release()
        return False

    def abort(self) -> None:
        self.lane.abort()

    def __str__(self) -> str:
        return self.name

    def moved(self) -> int:
        return sum(stage.nbytes for stage in self._stages[: self._next]) if self.number >= 0 else 0

    def route(self, peer: int) -> str:
        return self._route(peer)

    def close(self, abandoned: bool) -> None:
        if self._closed:
            return
        self._closed = True
        rank = self._rank
        rank.gpu.enter()
        whole = False
        try:
            if not abandoned:
                queued = self._next == len(self._stages)
                with contextlib.suppress(api.PeerError):
                    whole = queued and await_gpu(rank, self._done, PATIENCE, self.name)
                whole &= not self.lane.failed
        finally:
            with self.lock:
                self._stop_serving()
                self._next = len(self._stages)
                if not whole:
                    self.abort()
                    self.lane.mark()
                    self.lane.settle(self.watch)
                rank.watcher.watched.discard(self)
                self.lane.retire(owned=True)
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
