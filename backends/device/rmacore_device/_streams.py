"""``team.stream()``, and the application's own CUDA streams."""

from __future__ import annotations

import itertools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

from rmacore import api
from rmacore_device import _counters, _cupy, _interop
from rmacore_device._blocking import await_gpu
from rmacore_device._driver import call, cu, finished
from rmacore_device._lanes import (
    ABORTED,
    COMPARISONS,
    FAILURE,
    FLUSH,
    GATE,
    PASSED,
    REACHED,
    SEEN,
    Test,
)
from rmacore_device._movers import HostStep, Mover
from rmacore_device._rank import Rank
from rmacore_device._runs import DeviceRun, commit_started

P = ParamSpec("P")

# A stream that is being closed counts as blocked when one wait has taken this long.
_GRACE = 0.5
# A kernel that is this late with its deadline has not been able to start.
_OVERDUE = 1.0


@dataclass
class _Wait:
    """A queued wait, as errors describe it."""

    what: object
    expired: Callable[[int], api.WaitTimeout]
    """Given the value that the wait last saw."""
    is_over: Callable[[], bool]
    check_hope: Callable[[], None] = lambda: None
    late_run: DeviceRun | None = None
    """A run whose own waits may hold up this one's deadline, in a shared hardware queue."""
    patience: float = math.inf
    reached_at: float | None = None


def _queued(
    operation: Callable[Concatenate[Stream, P], None],
) -> Callable[Concatenate[Stream, P], None]:
    """Submits an operation after the caller's own GPU work, unless the stream has failed."""

    @wraps(operation)
    def submit(self: Stream, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with self._lock:
            if self._accepts():
                _interop.follow(self._rank.gpu, _interop.current_stream(), self.handle)
                try:
                    operation(self, *args, **kwargs)
                finally:
                    self._lane.mark()

    return submit


class Stream(Mover, api.Queue):
    """A queue onto a CUDA stream: one of its own, or the application's ``foreign`` one."""

    def __init__(self, rank: Rank, foreign: object = None, handle: int = 0) -> None:
        super().__init__(rank, handle or rank.gpu.take_stream())
        self.handle = self._lane.handle
        self.foreign = foreign
        self._lock = threading.RLock()
        self._error: BaseException | None = None
        self._closed = False
        self._tickets = itertools.count(ABORTED + 1)
        self._waits: weakref.WeakValueDictionary[int, _Wait] = weakref.WeakValueDictionary()
        self._steps: deque[tuple[int, HostStep, bool]] = deque()
        self._stepping = threading.Lock()
        self._joined: dict[DeviceRun, int] = {}
        self._rescues: deque[tuple[int, int, int]] = deque()
        rank.watcher.watched.add(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def _accepts(self) -> bool:
        if self._closed:
            raise api.ClosedError("the stream is closed")
        self._rank.gpu.enter()
        lane = self._lane
        if self.foreign is not None:
            self.report()
        elif self._error or lane.failed:
            return False
        if lane.guarded and lane.idle() and not self._steps and not lane.failed:
            self._reset()
        return True

    def _reset(self) -> None:
        with self._stepping:
            self._joined.clear()
            self._rescues.clear()
            self._lane.reset()

    @_queued
    def put(
        self,
        source: api.Local,
        target: api.Remote,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        self.move(source, self._rank.segments.local(target))
        self._signal(signal, done)

    @_queued
    def get(
        self,
        source: api.Remote,
        target: api.Local,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        self.move(self._rank.segments.local(source), target)
        self._signal(signal, done)

    @_queued
    def accumulate(
        self,
        source: api.Local,
        target: api.Remote,
        reduction: api.Reduction,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        self.reduce_into(source, target, reduction)
        self._signal(signal, done)

    @_queued
    def copy(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None = None
    ) -> None:
        self.move(source, target, reduction)

    @_queued
    def signal(self, counter: api.Counter, amount: int) -> None:
        self._signal(counter, amount=amount)

    def _signal(self, *counters: api.Counter | None, amount: int = 1) -> None:
        addresses = [self._rank.counters.signal_address(each) for each in counters if each]
        self._lane.signal(addresses, amount)

    @_queued
    def write_value(self, word: api.Word, value: int) -> None:
        self._lane.write(self._address(word), value)

    @_queued
    def wait(self, condition: api.Condition, timeout: float) -> None:
        rank, lane, place = self._rank, self._lane, condition.place
        commit_started(rank.gpu)
        expired = partial(condition.expired, timeout=timeout)
        comparison = COMPARISONS[condition.comparison]
        if isinstance(place, api.Counter):
            counters = rank.counters
            column = counters.word(place).address, counters.terms, _counters.STEP
            wait = _Wait(condition, expired, lambda: condition.holds(counters.read(place)))
            lane.wait([Test(*column, comparison, condition.value)], timeout, self._ticket(wait))
            return
        test = Test(self._address(place), 1, 0, comparison, condition.value)
        ticket: int = self._ticket(_Wait(condition, expired, lambda: lane.words[PASSED] >= ticket))
        parks = rank.parks_values and (condition.comparison != "nor" or rank.gpu.has_nor)
        if parks and timeout == math.inf:
            self._park_on_value(test, ticket)
        else:
            lane.wait([test], timeout, ticket)
        lane.note(PASSED, ticket)

    def _park_on_value(self, test: Test, ticket: int) -> None:
        flags = test.comparison | FLUSH * self._rank.flushes
        satisfying = 0 if test.comparison == COMPARISONS["nor"] else test.value
        self._rescues.append((ticket, test.address, satisfying))
        self._lane.block_by(
            partial(call, cu.cuStreamWaitValue64, self.handle, test.address, test.value, flags)
        )

    def _ticket(self, wait: _Wait) -> int:
        """Numbers a wait that comes next, and has the stream say when it gets there."""
        ticket = next(self._tickets)
        self._waits[ticket] = wait
        self._lane.held.append(wait)
        self._lane.note(REACHED, ticket)
        return ticket

    def start(self, run: api.Run) -> None:
        assert isinstance(run, DeviceRun)
        run.skipped = True
        self._start(run)

    @_queued
    def _start(self, run: DeviceRun) -> None:
        run.check()
        if run.in_flight and self._joined.get(run) != run.number:
            self._join(run, math.inf)
        with run.lock:
            for source, target in run.mirrors.uploads:
                self.move(source, target)
            run.begin(self.handle, self._lane.status if self._lane.guarded else 0)
            self._lane.held.append(run)

    @_queued
    def finish(self, run: api.Run, timeout: float) -> None:
        assert isinstance(run, DeviceRun)
        run.check_started()
        self._join(run, timeout)
        for source, target in run.mirrors.downloads:
            self.move(source, target)

    def _join(self, run: DeviceRun, timeout: float) -> None:
        """The deadline is on this stream's wait alone, so a run that is late still goes on."""
        number = run.number
        is_over, check_hope = partial(run.has_passed, number), partial(run.check_hope, number)
        wait = _Wait(run.name, lambda _: run.expired(number, timeout), is_over, check_hope)
        wait.late_run, wait.patience = run, timeout + _OVERDUE
        ticket = self._ticket(wait)
        commit_started(self._rank.gpu, run)
        with run.lock:
            run.commit()
        if timeout == math.inf:
            self._joined[run] = number
            self._lane.block_by(partial(call, cu.cuStreamWaitEvent, self.handle, run.lane.tail, 0))
        else:
            self._lane.wait([run.passed(number)], timeout, ticket)
        self._lane.signal([], upstream=run.lane.status)

    @_queued
    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        thread = self._rank.thread
        outer, thread.launching = thread.launching, self
        try:
            with _cupy.as_current(self.handle):
                function(*args)
        except Exception as error:
            self._error = self._error or error
        finally:
            thread.launching = outer

    def _in_turn(self, step: HostStep, *, always: bool = False) -> None:
        lane = self._lane
        its_turn = not self._steps and finished(cu.cuStreamQuery, self.handle)
        if its_turn and ((lane.failed and not always) or step() is not False):
            return
        # The stream says when it has come this far, and stops at a gate until the step is done.
        ticket = next(self._tickets)
        self._steps.append((ticket, step, always))
        lane.note(REACHED, ticket)
        if self._rank.gpu.has_memops:
            lane.park([(lane.word(GATE), ticket)])
        else:
            lane.wait([Test(lane.word(GATE).address, 1, 0, COMPARISONS["geq"], ticket)])
        self._rank.watcher.wake()

    def watch(self) -> bool:
        lane = self._lane
        with self._stepping:
            while self._steps:
                ticket, step, always = self._steps[0]
                # In this order: a stream that has come this far has failed already, or will not.
                reached, failed = lane.words[REACHED] >= ticket, lane.failed
                if failed:
                    if always:
                        step()
                elif not reached or not self._try(step):
                    break
                else:
                    lane.words[GATE] = ticket
                self._steps.popleft()
                self._rank.watcher.wake()
            self._enforce_deadline()
            if lane.failed:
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
        ticket = self._lane.words[REACHED]
        wait = self._waits.get(ticket)
        if wait and wait.late_run and wait is self.blocked_in():
            wait.reached_at = wait.reached_at or time.monotonic()
            if time.monotonic() > wait.reached_at + wait.patience:
                self._lane.words[FAILURE] = ticket
                wait.late_run.abort()

    def _release(self) -> None:
        self._lane.release()
        for run, number in tuple(self._joined.items()):
            if not run.has_passed(number):
                run.abort()
        passed, gpu = self._lane.words[PASSED], self._rank.gpu
        for ticket, address, satisfying in tuple(self._rescues):
            if ticket > passed:
                gpu.enter()
                call(cu.cuStreamWriteValue64, gpu.rescue_stream, address, satisfying, 0)
                break

    def abort(self) -> None:
        self._lane.abort()

    def _drained(self) -> bool:
        self.watch()
        # The application may have destroyed its stream since, so only our event is asked.
        if self.foreign is not None:
            return self._lane.idle() and not self._steps
        return finished(cu.cuStreamQuery, self.handle) and not self._steps

    def blocked_in(self) -> _Wait | None:
        """The wait that holds the stream up now."""
        wait = self._waits.get(self._lane.words[REACHED])
        return wait if wait and not wait.is_over() and not self._lane.failed else None

    def synchronize(self, timeout: float) -> None:
        if not self._drain(timeout):
            wait = self.blocked_in()
            raise api.WaitTimeout(
                f"rank {self._rank.number} waited {timeout:g} s for a stream, which "
                + (f"is waiting for {wait.what}" if wait else "still has work to do")
            )
        if error := self._take_error():
            raise error

    def _drain(self, timeout: float) -> bool:
        """Waits for the stream. An interruption, or a lost peer, releases it."""

        def ready() -> bool:
            if wait := self.blocked_in():
                wait.check_hope()
            return self._drained()

        self._rank.gpu.enter()
        try:
            return await_gpu(self._rank, ready, timeout, "a stream")
        except BaseException:
            self.abort()
            self._lane.settle(self.watch)
            self._take_error()
            raise

    def _take_error(self) -> BaseException | None:
        """The stream's first error. It is forgotten, unless more work has come meanwhile."""
        with self._lock:
            idle = self._drained()
            failure, seen = self._lane.words[FAILURE], self._lane.words[SEEN]
            error = self._error
            if wait := self._waits.get(failure):
                error = wait.expired(seen)
            elif failure and not error:
                error = self._rank.watcher.failure or api.RmaError(
                    "the stream was interrupted, or a schedule that it waited for was broken off; "
                    "its later work was skipped"
                )
            if idle:
                if failure:
                    # Sending a code may be among what was skipped.
                    self._codes.clear()
                self._error = None
                self._reset()
            return error

    def report(self) -> None:
        """Raises the error of a stream that nobody synchronises through rmacore, if it has one."""
        if self._lane.failed:
            self.synchronize(self._rank.timeout)

    @property
    def is_spent(self) -> bool:
        """Whether closing it would lose nothing."""
        return self._drained() and not self._lane.failed

    def close(self, abandoned: bool) -> None:
        if self._closed:
            return
        try:
            if not abandoned and self._drain_unless_blocked() and (error := self._take_error()):
                raise error
        finally:
            # Before the lock: another thread may hold it, stuck in a launch queue that is full.
            self.abort()
            self._rank.gpu.enter()
            with self._lock:
                self._closed = True
                self.watch()
                self._lane.settle(self.watch)
                self._rank.watcher.watched.discard(self)
                self._lane.retire(owned=self.foreign is None)

    def _drain_unless_blocked(self) -> bool:
        deadline = time.monotonic() + self._rank.timeout
        while True:
            # Another stream's wait counts too, since the two may share a hardware queue.
            streams = [
                each for each in tuple(self._rank.watcher.watched) if isinstance(each, Stream)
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
