"""Keeps a stream's pending work within CUDA's launch queue.

About a thousand launches may be pending on a stream. The next blocks in the driver, deaf to
deadlines, peers and Ctrl-C, so the host waits for room before it comes to that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from rmacore import api
from rmacore.toolkit._common import Refusal
from rmacore_device._driver import call, cu, finished
from rmacore_device._gpu import Gpu

# A call is admitted below the first. One that has begun may go on up to the second.
ADMITTED, MOST = 880, 960
_PER_EVENT = 64

Patience = Callable[[Callable[[], bool]], None]
"""Waits until the function is true, or raises ``WaitTimeout``."""


class NoRoom(Refusal, api.WaitTimeout):
    """A stream stayed full, and the call was not queued."""


class Backlog:
    """Counts a stream's launches, memory operations and events, from above."""

    def __init__(self, gpu: Gpu, patience: Patience) -> None:
        self._gpu, self._patience = gpu, patience
        self.pending = 0
        """Some may be done: they are taken off only when room is short."""
        self._since_event = 0
        self._events: deque[tuple[Any, int]] = deque()

    def add(self, stream: int, entries: int) -> None:
        """Counts what has just been submitted."""
        self.pending += entries
        self._since_event += entries
        if self._since_event >= _PER_EVENT:
            event = self._gpu.take_event()
            call(cu.cuEventRecord, event, stream)
            self._events.append((event, self._since_event + 1))
            self.pending, self._since_event = self.pending + 1, 0

    def has_room(self, limit: int = ADMITTED) -> bool:
        while self.pending >= limit:
            if not finished(cu.cuEventQuery, self._events[0][0]):
                return False
            event, entries = self._events.popleft()
            self.pending -= entries
            self._gpu.return_event(event)
        return True

    def admit(self) -> None:
        """Waits for room for a call, or raises ``NoRoom``."""
        if self.pending >= ADMITTED and not self.has_room():
            try:
                self._patience(self.has_room)
            except api.WaitTimeout as error:
                if type(error) is not api.WaitTimeout:
                    raise
                raise NoRoom(f"{error}, so this call was not queued") from None

    def await_room(self) -> None:
        """The same in the middle of a call."""
        if not self.has_room(MOST):
            self._patience(self.has_room)

    def clear(self) -> None:
        """The stream is idle."""
        self.pending = self._since_event = 0
        while self._events:
            self._gpu.return_event(self._events.popleft()[0])
