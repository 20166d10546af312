"""Host streams: a worker thread that takes tasks in order."""

import contextlib
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from rmacore import api
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Run, Word
from rmacore.toolkit._reference.watch import Watch, Watchers

THREAD_NAME = "stream of rmacore"
# A stream that is being closed counts as blocked when one wait has taken this long.
_GRACE_SECONDS = 0.5
# Every rank runs a schedule, so one that waits is far more likely to have a slow peer than none.
_SCHEDULE_GRACE_SECONDS = 10.0
_SERVE_SECONDS = 1e-3


class _Released(BaseException):
    """Ends a cancelled task's wait. Not an Exception, so that no kernel swallows it."""


@dataclass(eq=False)
class _Task:
    work: Callable[[], object]
    watch: Watch | None = None
    if_skipped: Callable[[], None] | None = None
    grace: float = _GRACE_SECONDS
    release_at: float = math.inf
    over: bool = False

    def begin_grace(self) -> None:
        self.release_at = min(self.release_at, time.monotonic() + self.grace)


_current = threading.local()


def release_if_cancelled() -> None:
    """Called by waits. On a stream's thread, raises once the stream has given up on the task."""
    task: _Task | None = getattr(_current, "task", None)
    if task is not None and time.monotonic() >= task.release_at:
        raise _Released


@dataclass
class _Turns:
    """Keeps the calls for one run in order, across streams and the host."""

    last: _Task | None = None
    state: Literal["unknown", "started", "finished", "skipped"] = "unknown"

    def start(self, transport: api.Transport, run: Run, after: _Task | None) -> None:
        _follow(transport, run, after, transport.timeout)
        if self.state == "started":
            raise api.RmaError("the schedule's last wait did not end: wait again before a start")
        run.start()
        self.state = "started"

    def finish(
        self, transport: api.Transport, run: Run, after: _Task | None, timeout: float
    ) -> None:
        _follow(transport, run, after, timeout)
        if self.state == "skipped":
            raise api.RmaError("the schedule was not started: its stream skipped that")
        if self.state != "finished":
            self.state = "started"
            run.finish(timeout)
            self.state = "finished"

    def skip_start(self) -> None:
        if self.state != "started":
            self.state = "skipped"


_turns: "weakref.WeakKeyDictionary[Run, _Turns]" = weakref.WeakKeyDictionary()


def _turns_of(run: Run) -> _Turns:
    return _turns.get(run) or _turns.setdefault(run, _Turns())


def _follow(transport: api.Transport, run: Run, task: _Task | None, timeout: float) -> None:
    if task and not task.over and not transport.block(lambda: task.over, timeout, run):
        raise api.WaitTimeout(
            f"rank {transport.rank} waited {timeout:g} s for a stream to get to {run}"
        )


def start_in_turn(transport: api.Transport, run: Run) -> None:
    turns = _turns_of(run)
    turns.start(transport, run, turns.last)


def finish_in_turn(transport: api.Transport, run: Run, timeout: float) -> None:
    turns = _turns_of(run)
    turns.finish(transport, run, turns.last, timeout)


class HostQueue(api.Queue):
    """Does a transport's own operations later, on a thread."""

    def __init__(self, transport: api.Transport, watchers: Watchers | None = None) -> None:
        self._transport = transport
        self._tasks: deque[_Task] = deque()  # The first is the one being done.
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._closing = self._released = False
        self._watching = contextlib.ExitStack()
        if watchers:
            self._watching.enter_context(watchers.including(self._test_front))
        self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        self._launch_then(partial(self._transport.put, source, target, signal, None), done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        self._launch_then(partial(self._transport.get, source, target, signal, None), done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        self._launch_then(
            partial(self._transport.accumulate, source, target, reduction, signal, None), done
        )

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        self.launch(self._transport.copy, (source, target, reduction))

    def signal(self, counter: Counter, amount: int) -> None:
        self.launch(self._transport.signal, (counter, amount))

    def write_value(self, word: Word, value: int) -> None:
        self.launch(self._transport.write_value, (word, value))

    def wait(self, condition: Condition, timeout: float) -> None:
        if isinstance(condition.place, Counter):
            self.launch(self._transport.wait, (condition, timeout))
        else:
            watch = Watch(self._transport, condition)
            self._add(_Task(partial(watch.wait, timeout), watch))

    def start(self, run: Run) -> None:
        turns = _turns_of(run)
        work = partial(turns.start, self._transport, run, turns.last)
        turns.last = self._add(_Task(work, if_skipped=turns.skip_start))

    def finish(self, run: Run, timeout: float) -> None:
        turns = _turns_of(run)
        work = partial(turns.finish, self._transport, run, turns.last, timeout)
        turns.last = self._add(_Task(work, grace=_SCHEDULE_GRACE_SECONDS))

    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._add(_Task(partial(function, *args)))

    def synchronize(self, timeout: float) -> None:
        if threading.current_thread() is self._thread:
            raise api.RmaError("a kernel cannot synchronize its own stream, which waits for it")
        if not self._drain(timeout):
            raise api.WaitTimeout(
                f"rank {self._transport.rank} waited {timeout:g} s for a stream, which still has "
                f"{len(self._tasks)} operation(s) to do"
            )
        self._raise_error()

    def close(self, abandoned: bool) -> bool:
        with self._changed:
            self._closing = True
            if self._tasks:
                self._tasks[0].begin_grace()
            self._changed.notify_all()
        try:
            if not abandoned and threading.current_thread() is not self._thread:
                self.synchronize(self._transport.timeout + _SCHEDULE_GRACE_SECONDS)
                self._thread.join()
        finally:
            self._cancel()
            self._watching.close()
        return not (abandoned or self._released)

    def _launch_then(self, operation: Callable[[], None], done: Counter | None) -> None:
        """The next task may use the local buffer, so the operation is not left to finish later."""
        self.launch(operation, ())
        if done is not None:
            self.signal(done, 1)

    def _add(self, task: _Task) -> _Task:
        with self._changed:
            self._tasks.append(task)
            self._changed.notify_all()
        return task

    def _drain(self, timeout: float) -> bool:
        with self._changed:
            if not self._tasks:
                return True
            last = self._tasks[-1]
        deadline = time.monotonic() + timeout
        try:
            while True:
                left = deadline - time.monotonic()
                with self._changed:
                    if self._changed.wait_for(lambda: last.over, min(left, _SERVE_SECONDS)):
                        return True
                if left <= 0:
                    return False
                # A dead peer fails the task that needs it, and that error is the one to raise.
                with contextlib.suppress(api.PeerError):
                    self._transport.serve()
        except KeyboardInterrupt:
            self._cancel()
            raise

    def _cancel(self) -> None:
        with self._changed:
            for task in self._tasks:
                task.release_at = 0

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _test_front(self) -> None:
        with self._changed:
            front = []
            for task in self._tasks:
                if task.watch is None:
                    break
                front.append(task.watch)
        all(watch.test() for watch in front)

    def _work(self) -> None:
        while task := self._next_task():
            self._do(task)
            with self._changed:
                self._tasks.popleft()
                # Otherwise a chain of finished tasks would keep their arrays alive.
                task.work, task.watch, task.over = tuple, None, True
                self._changed.notify_all()

    def _next_task(self) -> _Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._closing)
            if not self._tasks:
                return None
            task = self._tasks[0]
            if self._closing:
                task.begin_grace()
            return task

    def _do(self, task: _Task) -> None:
        if self._error or not task.release_at:
            if task.if_skipped:
                task.if_skipped()
            return
        _current.task = task
        try:
            task.work()
        except _Released:
            self._released = self._closing
            self._cancel()
        except BaseException as error:
            self._error = error
