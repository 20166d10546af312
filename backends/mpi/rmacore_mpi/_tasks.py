"""Work that waits without blocking, so that one loop can serve peers, schedules and timeouts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from rmacore.api import ClosedError

T = TypeVar("T")

Ready: TypeAlias = Callable[[], bool]
Work: TypeAlias = Generator[Ready, None, T]
"""Yields a test whenever it must wait, and is resumed once that test is true."""

LOCK = threading.RLock()
"""Held around every MPI call and every step of a task, so ``MPI_THREAD_SERIALIZED`` is enough."""


class _Activity:
    """Counts steps that moved something, so that a wait sleeps only when all is quiet."""

    steps = 0


ACTIVITY = _Activity()


def next_turn() -> Ready:
    """A test that fails once, which lets timeouts and other work in."""
    return iter((False, True)).__next__


def interrupted() -> ClosedError:
    """The error for a team whose transfer an exception, such as Ctrl-C, cut in half."""
    return ClosedError("the team is broken: an exception interrupted it in mid-transfer")


def _at_once() -> bool:
    return True


def _broken() -> bool:
    raise interrupted()


class Task:
    """Work in progress."""

    __slots__ = ("_ready", "_work", "done", "result")

    def __init__(self, work: Work[Any]) -> None:
        self._work = work
        self._ready: Ready = _at_once
        self.done = False
        self.result: Any = None

    def advance(self) -> bool:
        """Does what needs no waiting. True once the work has ended."""
        while not self.done and self._ready():
            # A generator that has raised would pass for one that has ended.
            self._ready = _broken
            ACTIVITY.steps += 1
            try:
                self._ready = next(self._work)
            except StopIteration as end:
                self.result, self.done = end.value, True
        return self.done

    def is_done(self) -> bool:
        """Whether the work has ended."""
        return self.done
