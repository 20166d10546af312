"""Keeps the starts and waits of a schedule in order, whichever streams they come by."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Literal

from rmacore import api


@dataclass(eq=False)
class QueuedCall:
    """A start or a wait that is on a stream."""

    is_start: bool
    over: bool = False


class RunOrder:
    """What has become of the calls for one run. Every kind of stream uses it.

    ``Schedule`` knows only which calls were made, and a queued one may yet fail or be skipped.
    """

    def __init__(self) -> None:
        self.state: Literal["started", "finished", "skipped"] | None = None
        """None until a stream is involved."""
        self._queued: deque[QueuedCall] = deque()
        self._last: QueuedCall | None = None

    def queue_start(self) -> QueuedCall:
        return self._queue(QueuedCall(is_start=True))

    def queue_finish(self, run: api.Run) -> QueuedCall:
        self.require_start(run)
        return self._queue(QueuedCall(is_start=False))

    def end(self, call: QueuedCall) -> None:
        """Notes that a queued call was made, has failed or was skipped."""
        if call.is_start:
            self.skip_unless_started()
        call.over = True
        self._queued.remove(call)

    def start(self, transport: api.Transport, run: api.Run, call: QueuedCall | None = None) -> None:
        """Starts the run, after the calls that were queued before ``call``, or else after all."""
        self._await_earlier(transport, run, call, transport.timeout)
        if self.state == "started":
            raise api.RmaError(f"the last wait for {run} did not end: wait again before a start")
        run.start()
        self.state = "started"

    def finish(
        self, transport: api.Transport, run: api.Run, timeout: float, call: QueuedCall | None = None
    ) -> None:
        """Waits for the run, in the same order."""
        if call is None:
            self.require_start(run)
        self._await_earlier(transport, run, call, timeout)
        self.require_running(run)
        run.finish(timeout)
        self.state = "finished"

    def skip_unless_started(self) -> None:
        if self.state != "started":
            self.state = "skipped"

    def require_start(self, run: api.Run) -> None:
        """Raises if there is neither a start for a new wait to end, nor a failed wait to retry."""
        last = self._last
        if last is None and self.state is None:
            self.state = "started"  # Directly, before any stream was involved.
        waited_for = not last.is_start if last and not last.over else self.state == "finished"
        if waited_for:
            raise _not_started(run)

    def require_running(self, run: api.Run) -> None:
        if self.state == "skipped":
            raise api.RmaError(f"{run} is not started: its stream had failed, and skipped that")
        if self.state == "finished":
            raise _not_started(run)

    def _queue(self, call: QueuedCall) -> QueuedCall:
        self._queued.append(call)
        self._last = call
        return call

    def _await_earlier(
        self, transport: api.Transport, run: api.Run, call: QueuedCall | None, timeout: float
    ) -> None:
        def is_first() -> bool:
            return self._queued[0] is call if call else not self._queued

        if not is_first() and not transport.block(is_first, timeout, run):
            raise api.WaitTimeout(
                f"rank {transport.rank} waited {timeout:g} s for a stream to get to {run}"
            )


_orders: weakref.WeakKeyDictionary[api.Run, RunOrder] = weakref.WeakKeyDictionary()


def order_of(run: api.Run) -> RunOrder:
    return _orders.get(run) or _orders.setdefault(run, RunOrder())


def _not_started(run: api.Run) -> api.RmaError:
    return api.RmaError(f"{run} is not started: call start() first, or run()")
