"""Work that waits without blocking, so that one loop can serve peers, schedules and timeouts."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from rmacore._native import core
from rmacore.api import ClosedError

T = TypeVar("T")

Ready: TypeAlias = Callable[[], bool]
Work: TypeAlias = Generator[Ready, None, T]
"""Yields a test whenever it must wait, and is resumed once that test is true."""

LOCK = core.LinkLock()
"""Held around every call of a link or a route, so that none of them needs to be thread-safe.

Native code takes it too. Its holder may take it again."""


class _Activity:
    """What this process has done so far, as counts whose changing is what matters."""

    steps = 0
    """Of anything that moved, so that a wait sleeps only when all is quiet."""
    work = 0
    """Of the application's schedules and collectives alone, which shows that they can go on."""


ACTIVITY = _Activity()


def keep_for_ever(holder: object) -> None:
    """Keeps the buffers of unfinished transfers, which a library may touch after Python ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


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
