"""Tracks a stream's waits and host steps, reports its failure, and closes it."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rmacore import api
from rmacore_device import _interop
from rmacore_device._cuda_stream import (
    ABORTED,
    COMPARISONS,
    FAILURE,
    GATE,
    PASSED,
    REACHED,
    SEEN,
    WordTest,
)
from rmacore_device._driver import call, cu, finished
from rmacore_device._gpu import in_context
from rmacore_device._movers import HostStep, Mover
from rmacore_device._rank import RankContext
from rmacore_device._runs import DeviceRun

# A stream that is being closed counts as blocked when one wait has taken this long.
_GRACE = 0.5


@dataclass
class QueuedWait:
    """A queued wait, as errors describe it."""

    what: object
    expired: Callable[[int], Exception]
    """Given the value that the wait last saw."""
    is_over: Callable[[], bool]
    raise_if_peer_finished: Callable[[], None] = lambda: None
    run: DeviceRun | None = None
    """The awaited run, whose own waits may hold up this deadline in a shared hardware queue."""
    patience: float = math.inf
    reached_at: float | None = None


class SupervisedStream(Mover):
    """A CUDA stream that the watcher can release: its own, or the application's ``foreign`` one."""

    def __init__(self, rank: RankContext, foreign: object = None, handle: int = 0) -> None:
        super().__init__(rank, handle or rank.gpu.take_stream())
        self.handle = self._stream.handle
        self.foreign = foreign
        self._lock = threading.RLock()
        self._error: BaseException | None = None
        self._closed = False
        self._interrupted = False
        self._last_ticket = ABORTED
        self._uses: dict[api.Counter | api.Segment, int] = {}
        """The ticket that precedes, or is, the latest operation on each counter and segment."""
        self._finishes: dict[DeviceRun, tuple[int, int]] = {}
        """The run's number and the ticket of the latest wait that ends each schedule."""
        self._waits: weakref.WeakValueDictionary[int, QueuedWait] = weakref.WeakValueDictionary()
        self._steps: deque[tuple[int, HostStep, bool]] = deque()
        self._stepping = threading.Lock()
        self._awaited: dict[DeviceRun, int] = {}
        """The latest run of each schedule that the stream has a wait for."""
        self._joined: dict[DeviceRun, int] = {}
        """The same for waits by an event, which only breaking off the run can release."""
        self._rescues: deque[tuple[int, int, int]] = deque()
        rank.watcher.watched.add(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def _accepts(self) -> bool:
        if self._closed:
            raise api.ClosedError("the stream is closed")
        stream = self._stream
        if self.foreign is not None:
            self.report()
        else:
            _interop.refuse_capture(self.handle)
            if self._error or stream.failed:
                return False
        if stream.guarded:
            self.let_go()
        stream.backlog.admit()
        return True

    def _reset(self) -> None:
        with self._stepping:
            self._uses.clear()
            self._finishes.clear()
            self._awaited.clear()
            self._joined.clear()
            self._rescues.clear()
            self._stream.reset()

    def _ticket(self, wait: QueuedWait) -> int:
        """Numbers a wait that comes next, and has the stream say when it gets there."""
        ticket = self._last_ticket = self._last_ticket + 1
        self._waits[ticket] = wait
        self._stream.held.append(wait)
        self._stream.note(REACHED, ticket)
        return ticket

    def _note_use(self, place: api.Counter | api.Segment) -> None:
        self._uses[place] = self._last_ticket

    @in_context
    def _revoke(self, is_closed: Callable[[object], bool], error: Exception) -> None:
        """Fails the stream if a wait keeps it from its uses of a closed counter or segment."""
        with self._lock:
            tickets = [self._uses.pop(place) for place in list(self._uses) if is_closed(place)]
        if not tickets:
            return
        words, last = self._stream.words, max(tickets)

        def has_passed(ticket: int) -> bool:
            return words[REACHED] > ticket or self._drained()

        while not has_passed(last):
            moved_on = partial(has_passed, words[REACHED])
            try:
                if self._rank.block(moved_on, _GRACE, "a stream"):
                    continue
            except api.PeerError:
                return  # The watcher fails the stream.
            if self.blocked_in():
                self._error = self._error or error
                self.abort()
            return

    def _reopen_runs(self, failure: int) -> None:
        """Lets the waits for schedules that a failure ended, or skipped, be tried again."""
        for run, (number, ticket) in tuple(self._finishes.items()):
            if ticket >= failure and number == run.number:
                run.order.state = "started"
        self._finishes.clear()

    def _in_turn(self, step: HostStep, *, always: bool = False) -> None:
        stream = self._stream
        its_turn = not self._steps and finished(cu.cuStreamQuery, self.handle)
        if its_turn and ((stream.failed and not always) or step() is not False):
            return
        # The stream says when it has come this far, and stops at a gate until the step is done.
        ticket = self._last_ticket = self._last_ticket + 1
        self._steps.append((ticket, step, always))
        stream.note(REACHED, ticket)
        if self._rank.gpu.has_memops:
            stream.park([(stream.word(GATE), ticket)])
        else:
            stream.wait([WordTest(stream.word(GATE).address, 1, 0, COMPARISONS["geq"], ticket)])
        self._rank.watcher.wake()

    def watch(self) -> bool:
        stream = self._stream
        with self._stepping:
            while self._steps:
                ticket, step, always = self._steps[0]
                # Read the failure second: a stream that has got here cannot fail any more.
                reached, failed = stream.words[REACHED] >= ticket, stream.failed
                if failed:
                    if always:
                        step()
                elif not reached or not self._try(step):
                    break
                else:
                    stream.words[GATE] = ticket
                self._steps.popleft()
                self._rank.watcher.wake()
            self._enforce_deadline()
            if stream.failed:
                self._release()
        return bool(self._steps)

    def _try(self, step: HostStep) -> bool:
        """Whether the step is over. Its error is the stream's, not the watching thread's."""
        try:
            return step() is not False
        except Exception as error:
            self._error = self._error or error
            self.abort()
            return False

    def _enforce_deadline(self) -> None:
        ticket = self._stream.words[REACHED]
        wait = self._waits.get(ticket)
        if wait and wait.run and wait is self.blocked_in():
            wait.reached_at = wait.reached_at or time.monotonic()
            if time.monotonic() > wait.reached_at + wait.patience:
                self._stream.words[FAILURE] = ticket
                wait.run.abort()

    def _release(self) -> None:
        self._stream.release()
        for run, number in tuple(self._joined.items()):
            if not run.has_passed(number):
                run.abort()
        passed, gpu = self._stream.words[PASSED], self._rank.gpu
        for ticket, address, satisfying in tuple(self._rescues):
            if ticket > passed:
                with gpu.current():
                    call(cu.cuStreamWriteValue64, gpu.rescue_stream, address, satisfying, 0)
                break

    def abort(self) -> None:
        self._stream.abort()

    def activity(self) -> int | None:
        return 0 if self._drained() else None

    def _drained(self) -> bool:
        self.watch()
        # Ask only our own event: the application may have destroyed its stream.
        if self.foreign is not None or _interop.is_capturing(self.handle):
            return self._stream.idle() and not self._steps
        return finished(cu.cuStreamQuery, self.handle) and not self._steps

    def blocked_in(self) -> QueuedWait | None:
        """The wait that holds the stream up now."""
        wait = self._waits.get(self._stream.words[REACHED])
        return wait if wait and not wait.is_over() and not self._stream.failed else None

    @in_context
    def synchronize(self, timeout: float) -> None:
        if self.foreign is None:
            _interop.refuse_capture(self.handle)
        if not self._drain(timeout, asks_peers=True):
            wait = self.blocked_in()
            raise api.WaitTimeout(
                f"rank {self._rank.number} waited {timeout:g} s for a stream, which "
                + (f"is waiting for {wait.what}" if wait else "still has work to do")
            )
        interrupted, self._interrupted = self._interrupted, False
        if error := self._take_error():
            raise error
        if interrupted:
            raise api.RmaError("the stream was interrupted, and its later work was skipped")

    def _drain(self, timeout: float, *, asks_peers: bool = False) -> bool:
        """Waits for the stream. An interruption, or a lost peer, releases it.

        With ``asks_peers``, so does a peer that is in ``bind``, or has dropped the awaited run.
        """
        deadline = time.monotonic() + timeout
        named: DeviceRun | None = None
        awaited: DeviceRun | None = None

        def has_moved_on() -> bool:
            nonlocal awaited
            if wait := self.blocked_in():
                wait.raise_if_peer_finished()
            awaited = wait.run if wait and asks_peers else None
            return awaited is not named or self._drained()

        try:
            # The core asks the peers of the run that a wait names.
            while self._rank.block(has_moved_on, timeout, named or "a stream"):
                if awaited is named:
                    return True
                named, timeout = awaited, max(deadline - time.monotonic(), 0)
            return False
        except BaseException as error:
            self._interrupted = not isinstance(error, api.RmaError)
            if named and isinstance(error, api.MismatchError):
                named.abort()  # Its waits would keep ``bind`` from allocating.
            self.abort()
            self._stream.settle(self.watch)
            self._take_error()
            raise

    def _take_error(self) -> BaseException | None:
        """The stream's first error. It is forgotten, unless more work has come meanwhile."""
        with self._lock:
            idle = self._drained()
            failure, seen = self._stream.words[FAILURE], self._stream.words[SEEN]
            error = self._error
            if failure:
                self._reopen_runs(failure)
            if wait := self._waits.get(failure):
                error = wait.expired(seen)
            elif failure and not error:
                error = self._rank.watcher.failure or api.RmaError(
                    "the stream was interrupted, or stayed full in the middle of a call, or a "
                    "schedule that it waited for was broken off; its later work was skipped"
                )
            if idle:
                if failure:
                    # Forget the uploaded forms: an upload may have been skipped.
                    self._codes.clear()
                self._error = None
                self._reset()
            return error

    def report(self) -> None:
        """Raises the error of a stream that nobody synchronises through rmacore, if it has one."""
        if self._stream.failed:
            self.synchronize(self._rank.timeout)

    def let_go(self) -> None:
        """Drops the arrays and windows that finished work used."""
        # A thread that has the lock may be waiting for room, and then the stream is not idle.
        if self._lock.acquire(blocking=False):
            try:
                if self._stream.idle() and not self._steps and not self._stream.failed:
                    self._reset()
            finally:
                self._lock.release()

    @property
    def is_spent(self) -> bool:
        """Whether closing it would lose nothing."""
        return self._drained() and not self._stream.failed

    @in_context
    def close(self, abandoned: bool) -> bool:
        if self._closed:
            return True
        drained = False
        try:
            drained = not abandoned and self._drain_unless_blocked()
            if drained and (error := self._take_error()):
                raise error
            return drained
        finally:
            if not drained:
                self._reopen_runs(self._stream.words[FAILURE] or self._stream.words[REACHED])
            # Abort before taking the lock, whose holder may be waiting for room on the stream.
            self.abort()
            with self._lock:
                self._closed = True
                self.watch()
                self._stream.settle(self.watch)
                self._rank.watcher.watched.discard(self)
                self._stream.retire(owned=self.foreign is None)

    def _drain_unless_blocked(self) -> bool:
        deadline = time.monotonic() + self._rank.timeout
        while True:
            # Another stream's wait counts too, since the two may share a hardware queue.
            streams = [
                each
                for each in tuple(self._rank.watcher.watched)
                if isinstance(each, SupervisedStream)
            ]
            if self._drain(_GRACE / 8):
                return True
            before = [stream.blocked_in() for stream in streams]
            if self._drain(_GRACE):
                return True
            if any(
                wait and wait is each.blocked_in()
                for wait, each in zip(before, streams, strict=True)
            ):
                return False
            if time.monotonic() > deadline:
                self.synchronize(0)
