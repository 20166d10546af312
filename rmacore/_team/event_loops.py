"""Waits for asyncio. The event loop's own thread serves them, so none needs another.

Between mapped ranks the loop listens on a socket, to which whoever rings this rank's doorbell sends
an empty datagram. Everywhere a timer serves the team and looks at what is awaited.
"""

from __future__ import annotations

import asyncio
import bisect
import copy
import itertools
import math
import socket
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from rmacore._native import core
from rmacore._team.group import Group
from rmacore.toolkit._shortcuts import shortcut
from rmacore.toolkit._tasks import ACTIVITY
from rmacore.toolkit._waiting import LONG_SECONDS, LongWait, Passive

# Where the doorbell wakes the loop, the timer is only for a peer's death and the like.
_WOKEN_SECONDS, _POLLED_SECONDS, _LONGEST_POLL_SECONDS = 16e-3, 4e-3, 12e-3
# Where the backend serves peers by itself, the timer slows to this share of the time that it idles.
_BACK_OFF = 1 / 8
# How often long waits are looked at for a reason why they cannot end.
_REVIEW_SECONDS = 0.1
# With so many waits that a look at them is slow, the timer slows to keep to this share of a core.
_MOST_LOAD = 0.03
# Without a doorbell, an answer is looked for in every turn of the loop for this long.
_EAGER_SECONDS = 0.5e-3

_numbers = itertools.count()
_Future = asyncio.Future[bool]


class Rising(Protocol):
    """A flag."""

    def _open_value(self) -> int: ...
    def _condition(self, n: int) -> object: ...


async def flag_reaches(group: Group, flag: Rising, n: int, timeout: float) -> bool:
    """False if time ran out."""
    waits = _waits_of(group)
    future: _Future = waits.loop.create_future()
    # The lowest count comes last, where it is cheapest to remove.
    entry, queue = (-n, next(_numbers), future), waits.flags.setdefault(flag, [])
    bisect.insort(queue, entry)
    timer = waits.begin(future, timeout, lambda: flag._condition(n))
    try:
        waits.look_at_flag(flag)
        return await future
    finally:
        waits.end(future)
        if timer:
            timer.cancel()
        at = bisect.bisect_left(queue, entry[:2])
        if at < len(queue) and queue[at] is entry:
            del queue[at]


async def run_ends(
    group: Group, what: object, test: Callable[[], bool], moved: Callable[[], int], timeout: float
) -> bool:
    """``test`` serves the run, and ``moved`` shows whether that did work. False if time ran out."""
    # Tasks that began together then all find the run still started, however soon it ends.
    await asyncio.sleep(0)
    if (has_ended := test()) or not timeout:
        return has_ended
    waits = _waits_of(group)
    future: _Future = waits.loop.create_future()
    waits.runs[future] = test, moved, -1
    timer = waits.begin(future, timeout, lambda: what)
    try:
        waits.look_soon()
        return await future
    finally:
        waits.end(future)
        if timer:
            timer.cancel()
        waits.runs.pop(future, None)


class _TeamWaits:
    """The pending waits of one team in one loop. Only the loop and those waits keep it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop, group: Group) -> None:
        self.loop, self._group = loop, group
        self.flags: dict[Rising, list[tuple[int, int, _Future]]] = {}
        self.runs: dict[_Future, tuple[Callable[[], bool], Callable[[], int], int]] = {}
        self._pending: dict[_Future, Callable[[], object]] = {}
        """Both kinds, the oldest first, each with what gives its description."""
        self._oldest: _Future | None = None
        self._long_wait: LongWait | None = None
        self._eager_until = self._quiet_since = self._review_at = 0.0
        self._is_due = self._was_used = False
        self._socket: socket.socket | None = None
        if own_doorbell := shortcut(group.transport, "_own_doorbell"):
            self._doorbell, self._memory = own_doorbell()
            self._socket = socket.socket(type=socket.SOCK_DGRAM, family=socket.AF_UNIX)
            self._close_socket = weakref.finalize(self, self._socket.close)
            self._socket.setblocking(False)
            self._socket.bind("")  # Linux picks an abstract name of five hexadecimal digits.
            self._name = int(self._socket.getsockname()[1:], 16)
            loop.add_reader(self._socket.fileno(), self._on_ring, self._socket)
        loop.call_later(_POLLED_SECONDS, self._on_timer)

    def begin(
        self, future: _Future, timeout: float, what: Callable[[], object]
    ) -> asyncio.TimerHandle | None:
        """Starts to watch for a new wait, which must then be looked at once more."""
        self._was_used, self._pending[future] = True, what
        if self._socket:
            core.arm_socket(self._doorbell, self._name)
        else:
            self._eager_until = monotonic() + _EAGER_SECONDS
            self.look_soon()
        return self.loop.call_later(timeout, _end, future, False) if timeout < math.inf else None

    def end(self, future: _Future) -> None:
        del self._pending[future]
        ACTIVITY.work += 1  # Its task goes on, and may signal.

    def look_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.loop.call_soon(self._on_turn)

    def look_at_flag(self, flag: Rising, failure: Exception | None = None) -> None:
        """Ends the waits that are met. With a ``failure``, the others end in that."""
        queue = self.flags[flag]
        try:
            value = flag._open_value()
        except Exception as error:
            value, failure = -1, error
        while queue and -queue[-1][0] <= value:
            _end(queue.pop()[2], True)
        while queue and failure:
            _end(queue.pop()[2], copy.copy(failure))
        if not queue:
            del self.flags[flag]

    def _on_ring(self, listener: socket.socket) -> None:
        try:  # noqa: SIM105  (this is on the path of every waking)
            listener.recv(1)
        except BlockingIOError:
            pass
        for flag in list(self.flags):
            self.look_at_flag(flag)
        if self.flags or self.runs:
            self._look()

    def _on_turn(self) -> None:
        self._is_due = False
        self._look(self._serve())

    def _on_timer(self) -> None:
        began = monotonic()
        if self.flags or self.runs:
            self._look(self._serve())
        elif not self._was_used:
            self._retire()
            return
        if self._was_used:
            self._was_used, self._quiet_since = False, began
        seconds = (monotonic() - began) / _MOST_LOAD
        needs_polls = self._engine_has_servers()
        if self._socket and not needs_polls:
            seconds = max(seconds, _WOKEN_SECONDS)
        else:
            if self._group.transport.capabilities.async_progress and not (needs_polls or self.runs):
                seconds = max(seconds, (began - self._quiet_since) * _BACK_OFF)
            seconds = min(max(seconds, _POLLED_SECONDS), _LONGEST_POLL_SECONDS)
        timer = self.loop.call_later(seconds, self._on_timer)
        self._review(began, timer)

    def _review(self, tested: float, timer: asyncio.TimerHandle) -> None:
        """Reports the oldest wait if it stalls, and fails them all if none can ever end."""
        oldest = next(iter(self._pending), None)
        if oldest is not self._oldest:
            self._oldest, self._long_wait, self._review_at = oldest, None, tested + LONG_SECONDS
        if not oldest or oldest.done() or tested < self._review_at or self._group.closed_because:
            return
        self._review_at = tested + _REVIEW_SECONDS
        what = Passive(str(self._pending[oldest]()))
        is_blocked = _is_empty(self.loop, timer, self._socket)
        self._long_wait = self._group.monitor.review_loop(what, self._long_wait, tested, is_blocked)
        if error := self._long_wait and self._long_wait.error:
            for future in self._pending:
                _end(future, copy.copy(error))

    def _engine_has_servers(self) -> bool:
        """Whether another team of this process needs polling."""
        return bool(self._group.transport.engine.servers)  # type: ignore[attr-defined]

    def _serve(self) -> Exception | None:
        try:
            if not self._group.closed_because:
                self._group.transport.serve()
        except Exception as error:
            return error
        return None

    def _look(self, failure: Exception | None = None) -> None:
        if self._socket:
            core.arm_socket(self._doorbell, self._name)
        for flag in list(self.flags):
            self.look_at_flag(flag, failure)
        has_worked = False
        for future, (test, moved, before) in list(self.runs.items()):
            try:
                outcome: bool | Exception = test()
            except Exception as error:
                outcome = error
            if outcome:
                del self.runs[future]
                _end(future, outcome)
            elif (now := moved()) != before:
                self.runs[future], has_worked = (test, moved, now), True
        if has_worked and not self._socket:
            self._eager_until = monotonic() + _EAGER_SECONDS
        if (self.flags or self.runs) and (has_worked or monotonic() < self._eager_until):
            self.look_soon()

    def _retire(self) -> None:
        del _all_waits[id(self.loop), self._group.number]
        if self._socket:
            self.loop.remove_reader(self._socket.fileno())
            self._close_socket()
            self._socket = None


_all_waits: weakref.WeakValueDictionary[tuple[int, int], _TeamWaits] = weakref.WeakValueDictionary()


def _waits_of(group: Group) -> _TeamWaits:
    loop = asyncio.get_running_loop()
    key = id(loop), group.number
    if (waits := _all_waits.get(key)) is None:
        waits = _all_waits[key] = _TeamWaits(loop, group)
    return waits


def _is_empty(loop: Any, timer: asyncio.TimerHandle, listener: socket.socket | None) -> bool:
    """Whether the loop has no cause to run anything, but for that timer and that socket.

    No public call says so, and so only asyncio's own loop is ever found to be empty.
    """
    if not hasattr(loop, "_selector") or loop._ready or loop._stopping or loop._signal_handlers:
        return False
    files = len(loop._selector.get_map()) - 1  # By one, other threads wake it.
    timers = (each for each in loop._scheduled if each is not timer and not each.cancelled())
    return files == bool(listener) and not any(timers)


def _end(future: _Future, outcome: bool | Exception) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
