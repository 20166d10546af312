"""The one wait loop in Python: spin, then yield, then sleep, and all the while serve the rank.

The native one is in ``_native/engine/wait.c``. It waits for one slice, and then this takes over.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic

from rmacore import api
from rmacore._native import core
from rmacore.toolkit._engine import Engine, Server
from rmacore.toolkit._tasks import ACTIVITY, Ready

POLL_SECONDS = 500e-6
_SPIN_SECONDS = 200e-6
# A wait sleeps for this share of the time it has taken so far, so it is never much later for it.
_BACK_OFF = 1 / 8
# A wait that polls a network does so this often before it serves other teams or reads the clock.
_QUICK_POLLS = range(32)
_POLLS_PER_YIELD = 4
_WAITS_PER_SERVICE = 32
# From this age on, a wait is looked at this often for a reason why it cannot end.
LONG_SECONDS, REVIEW_SECONDS = 0.2, 0.03

Idle = Callable[[Ready, float], bool | None]
"""Serves its own team, and passes up to so many seconds. True if it found the wait to be over."""


class Passive:
    """What a wait is for, if only other ranks or threads can end it, and none in particular."""

    def __init__(self, text: str) -> None:
        self._text = text

    def _awaited_ranks(self) -> Iterable[int]:
        return ()

    def __str__(self) -> str:
        return self._text


MEETING = Passive("the other ranks in a collective call")
DRAINING = Passive("a stream to do its work")


@dataclass(eq=False)
class LongWait:
    """A wait that has lasted, as those who review it see it."""

    loop: WaitLoop
    what: object
    began: float
    timeout: float
    thread: int
    tested: float = 0.0
    """When the latest test began that found it unmet."""
    may_be_released: bool = False
    """Whether a stream that is closing will soon give it up."""
    reviewed: float = 0.0
    is_reported: bool = False
    error: Exception | None = None
    """What it is to end in."""


long_waits: dict[int, LongWait] = {}
"""By thread."""
reviewers: list[Callable[[LongWait], None]] = []
"""Each is called in the waiting thread, about thirty times a second."""


class _ThisThread(threading.local):
    release: Callable[[], bool] | None = None
    """On a stream's thread: raises once the stream gives up its task, and says if it soon will."""


this_thread = _ThisThread()


def mark_idle(thread: threading.Thread, idle: bool = True) -> None:
    """Says that a thread of rmacore's own has nothing to signal, so that no wait counts on it.

    The launcher and the backends, which cannot import this, set the attribute themselves.
    """
    vars(thread)["_signals_nothing"] = idle


def threads_that_may_signal() -> set[int]:
    """All that run Python, however they were started, but for those that are marked idle."""
    marked = {each.ident for each in threading.enumerate() if vars(each).get("_signals_nothing")}
    return sys._current_frames().keys() - marked


class WaitLoop:
    """The waits of one transport. ``own`` is its server, whose work ``idle`` does instead."""

    def __init__(
        self,
        engine: Engine,
        idle: Idle,
        own: Server | None = None,
        *,
        longest_pause: float = POLL_SECONDS,
        spin_seconds: float = _SPIN_SECONDS,
        poll: Callable[[], object] | None = None,
        crowded: bool = False,
    ) -> None:
        self._engine, self._idle, self._own, self._poll = engine, idle, own, poll
        self._longest_pause, self._spin_seconds = longest_pause, spin_seconds
        self._quick_polls = range(0) if crowded else _QUICK_POLLS
        self._waits = 0
        self.closed = False

    def until(self, ready: Ready, timeout: float, what: object) -> bool:
        """``Transport.block``."""
        if poll := self._poll:
            # Waits that end at once serve nothing, so one in so many serves everything first.
            self._waits += 1
            if not self._waits % _WAITS_PER_SERVICE:
                self._engine.serve()
            for turn in self._quick_polls if timeout else ():
                if ready():
                    return True
                poll()
                if turn % _POLLS_PER_YIELD == 1:  # The kernel may have put the peer on this core.
                    os.sched_yield()
        began = busy = now = monotonic()
        wait = outer = None
        may_be_released = False
        try:
            while not ready():
                if wait:
                    wait.tested, wait.may_be_released = now, may_be_released
                if self.closed:
                    raise api.ClosedError(f"the team was closed during the wait for {what}")
                if (release := this_thread.release) and not isinstance(what, str):
                    may_be_released = release()
                now = monotonic()
                if self._engine.serve(self._own):
                    busy = now
                    ACTIVITY.work += 1
                pause = self._pause(now - busy, began + timeout - now)
                try:
                    if now - began > LONG_SECONDS:
                        if not wait:
                            wait = LongWait(self, what, began, timeout, threading.get_ident())
                            outer, long_waits[wait.thread] = long_waits.get(wait.thread), wait
                        _review(wait, now)
                    if self._idle(ready, pause):
                        break
                except api.PeerError:
                    # What the peer sent before it went still counts.
                    if ready():
                        break
                    raise
                if now - began >= timeout:
                    return ready()
                if not pause:
                    core.yield_cpu()
            return True
        finally:
            if outer:
                long_waits[outer.thread] = outer
            elif wait and wait.thread in long_waits:
                del long_waits[wait.thread]

    def _pause(self, quiet: float, left: float) -> float:
        if quiet < self._spin_seconds:
            return 0.0
        longest = POLL_SECONDS if self._engine.servers else self._longest_pause
        # A wait that does not spin is woken at once, so it loses nothing by a long sleep.
        wanted = quiet * _BACK_OFF if self._spin_seconds else math.inf
        return max(min(wanted, longest, left), 0.0)


def _review(wait: LongWait, now: float) -> None:
    if now - wait.reviewed > REVIEW_SECONDS:
        wait.reviewed = now
        for reviewer in reviewers:
            reviewer(wait)
    if wait.error:
        raise wait.error


os.register_at_fork(after_in_child=long_waits.clear)
