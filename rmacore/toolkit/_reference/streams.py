"""Host streams: a worker thread that takes tasks in order."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from rmacore import api
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Run, Segment, Word
from rmacore.toolkit._engine import PROCESS
from rmacore.toolkit._reference.run_order import order_of
from rmacore.toolkit._reference.watch import Watch, Watchers
from rmacore.toolkit._tasks import Ready
from rmacore.toolkit._waiting import DRAINING, WaitLoop, mark_idle, this_thread

THREAD_NAME = "stream of rmacore"
# A stream that is being closed counts as blocked when one wait has taken this long.
_GRACE_SECONDS = 0.5
# Every rank runs a schedule, so one that waits is far more likely to have a slow peer than none.
_SCHEDULE_GRACE_SECONDS = 10.0
_SERVE_SECONDS = 1e-3


class _Released(BaseException):
    """Ends a cancelled task's wait. Not an Exception, so that no kernel swallows it."""


@dataclass(eq=False)
class _QueuedWork:
    work: Callable[[], object]
    uses: tuple[Counter | Segment | None, ...] = ()
    watch: Watch | None = None
    at_end: Callable[[], None] | None = None
    """Called whether the task was done, failed or was skipped."""
    revoked: Exception | None = None
    """The error to fail with, once something that it uses has been closed."""
    grace: float = _GRACE_SECONDS
    release_at: float = math.inf
    over: bool = False

    def begin_grace(self) -> None:
        self.release_at = min(self.release_at, time.monotonic() + self.grace)

    def release_if_cancelled(self) -> bool:
        """Called by its waits. Raises once it has been given up, and says if it soon will be."""
        if self.revoked:
            raise self.revoked
        if time.monotonic() >= self.release_at:
            raise _Released
        return self.release_at < math.inf


class HostQueue(api.Queue):
    """Does a transport's own operations later, on a thread."""

    def __init__(self, transport: api.Transport, watchers: Watchers | None = None) -> None:
        self._transport = transport
        self._tasks: deque[_QueuedWork] = deque()  # The first is the one being done.
        # Not a Condition, whose Python code an interrupt can leave with the lock held.
        self._lock = threading.RLock()
        self._added: SimpleQueue[None] = SimpleQueue()
        self._ended = threading.Lock()
        """Released as each task ends, to wake a thread that waits for one."""
        self._error: BaseException | None = None
        self._closing = self._released = self._skipped = False
        engine = getattr(transport, "engine", PROCESS)
        self._wait_loop = WaitLoop(
            engine, self._sleep, longest_pause=_SERVE_SECONDS, spin_seconds=0
        )
        self._watching = contextlib.ExitStack()
        if watchers:
            self._watching.enter_context(watchers.including(self._test_front))
        self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        work = partial(self._transport.put, source, target, signal, None)
        self._add_transfer(work, target, signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        work = partial(self._transport.get, source, target, signal, None)
        self._add_transfer(work, source, signal, done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        work = partial(self._transport.accumulate, source, target, reduction, signal, None)
        self._add_transfer(work, target, signal, done)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        self.launch(self._transport.copy, (source, target, reduction))

    def signal(self, counter: Counter, amount: int) -> None:
        self._add(_QueuedWork(partial(self._transport.signal, counter, amount), (counter,)))

    def write_value(self, word: Word, value: int) -> None:
        self._add(_QueuedWork(partial(self._transport.write_value, word, value), (word.segment,)))

    def wait(self, condition: Condition, timeout: float) -> None:
        if isinstance(place := condition.place, Counter):
            self._add(_QueuedWork(partial(self._transport.wait, condition, timeout), (place,)))
        else:
            watch = Watch(self._transport, condition)
            self._add(_QueuedWork(partial(watch.wait, timeout), (place.segment,), watch))

    def start(self, run: Run) -> None:
        order = order_of(run)
        call = order.queue_start()
        work = partial(order.start, self._transport, run, call)
        self._add(_QueuedWork(work, at_end=partial(order.end, call)))

    def finish(self, run: Run, timeout: float) -> None:
        order = order_of(run)
        call = order.queue_finish(run)
        work = partial(order.finish, self._transport, run, timeout, call)
        self._add(_QueuedWork(work, at_end=partial(order.end, call), grace=_SCHEDULE_GRACE_SECONDS))

    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._add(_QueuedWork(partial(function, *args)))

    def synchronize(self, timeout: float) -> None:
        if threading.current_thread() is self._thread:
            raise api.RmaError("a kernel cannot synchronize its own stream, which waits for it")
        self._drain(timeout)
        skipped, self._skipped = self._skipped, False
        self._raise_error()
        if skipped:
            raise api.RmaError("the stream was interrupted, and its later work was skipped")

    def close(self, abandoned: bool) -> bool:
        with self._lock:
            self._closing = True
            if self._tasks:
                self._tasks[0].begin_grace()
            self._added.put(None)
        try:
            if threading.current_thread() is self._thread:
                return not abandoned and len(self._tasks) == 1
            if not abandoned:
                self._drain(self._transport.timeout + _SCHEDULE_GRACE_SECONDS)
                self._raise_error()
                self._thread.join()
        finally:
            self._cancel()
            self._watching.close()
        return not (abandoned or self._released)

    def _is_idle(self) -> bool:
        return not self._tasks

    def _revoke(self, is_closed: Callable[[object], bool], error: Exception) -> None:
        """Fails the tasks that use a closed counter or segment, unless they get done soon."""
        with self._lock:
            users = [task for task in self._tasks if any(map(is_closed, task.uses))]
        try:
            while users and not users[-1].over and threading.current_thread() is not self._thread:
                with self._lock:
                    front = self._tasks[0] if self._tasks else users[-1]
                if not self._await(front, _GRACE_SECONDS):
                    break
        finally:
            for task in users:
                task.revoked = error

    def _add_transfer(
        self, work: Callable[[], None], place: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        """The next task may use the local buffer, so the transfer is not left to finish later."""
        self._add(_QueuedWork(work, (place.segment, signal, done)))
        if done is not None:
            self.signal(done, 1)

    def _add(self, task: _QueuedWork) -> None:
        with self._lock:
            if not self._tasks:
                self._added.put(None)
                mark_idle(self._thread, False)
            self._tasks.append(task)

    def _drain(self, timeout: float) -> None:
        """Waits for the tasks that are queued now. Ctrl-C cancels them."""
        with self._lock:
            if not self._tasks:
                return
            last = self._tasks[-1]
        try:
            drained = self._await(last, timeout)
        except KeyboardInterrupt:
            self._cancel()
            raise
        if not drained:
            raise api.WaitTimeout(
                f"rank {self._transport.rank} waited {timeout:g} s for a stream, which still has "
                f"{len(self._tasks)} operation(s) to do"
            )

    def _await(self, task: _QueuedWork, timeout: float) -> bool:
        return self._wait_loop.until(lambda: task.over, timeout, DRAINING)

    def _sleep(self, ready: Ready, pause: float) -> bool:
        self._ended.acquire(timeout=pause)
        if ready():
            return True
        # A dead peer fails the task that needs it, and that error is the one to raise.
        with contextlib.suppress(api.PeerError):
            self._transport.progress(0)
        return False

    def _cancel(self) -> None:
        with self._lock:
            for task in self._tasks:
                task.release_at = 0

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _test_front(self) -> None:
        with self._lock:
            front = []
            for task in self._tasks:
                if task.watch is None:
                    break
                front.append(task.watch)
        all(watch.test() for watch in front)

    def _work(self) -> None:
        while task := self._next_task():
            self._do(task)
            if task.at_end:
                task.at_end()
            with self._lock:
                self._tasks.popleft()
                # Otherwise the last task would keep its arrays alive.
                task.work, task.uses, task.watch, task.over = tuple, (), None, True
            if self._ended.locked():
                self._ended.release()

    def _next_task(self) -> _QueuedWork | None:
        while True:
            with self._lock:
                if self._tasks:
                    if self._closing:
                        self._tasks[0].begin_grace()
                    return self._tasks[0]
                if self._closing:
                    return None
                mark_idle(self._thread)
            self._added.get()

    def _do(self, task: _QueuedWork) -> None:
        self._error = self._error or task.revoked
        if self._error:
            return
        if not task.release_at:
            self._skipped = True
            return
        this_thread.release = task.release_if_cancelled
        try:
            task.work()
        except _Released:
            self._skipped, self._released = True, self._closing
            self._cancel()
        except BaseException as error:
            self._error = task.revoked or error
