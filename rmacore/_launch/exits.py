"""Ends the teams that a program leaves open: together after success, abandoned after failure.

rmacore's own launcher sees how a program ends. Under any other, ``atexit`` is not told, and the
hooks here work it out.
"""

from __future__ import annotations

import atexit
import contextlib
import dis
import functools
import io
import math
import os
import sys
import threading
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from rmacore import api
from rmacore._errors import ClosedError

if TYPE_CHECKING:
    from rmacore._team.team import Team


class OpenTeams:
    """The teams that one rank has joined and not closed."""

    def __init__(self) -> None:
        self._teams: list[Team] = []
        self._backends: list[api.Backend] = []

    def use(self, backend: api.Backend) -> None:
        if backend not in self._backends:
            self._backends.append(backend)

    def add(self, team: Team) -> None:
        self._teams = [*(other for other in self._teams if not other._closed), team]

    def close(self) -> None:
        """Collective. The newest goes first, which is an order that all ranks share."""
        while self._teams:
            try:
                self._teams[-1].close()
            except ClosedError:  # The program has finalised MPI, say.
                self._teams[-1]._abandon()
            self._teams.pop()

    def close_patiently(self) -> None:
        """Like ``close``, however long the other ranks go on working.

        The timeout is no deadline for the job, and a launcher ends one whose ranks are stuck.
        """
        for team in self._teams:
            for each in team._family():
                each._transport.timeout = math.inf
        self.close()

    def abandon(self) -> None:
        while self._teams:
            # The rank is failing already. Another error must not hide the first, or stop the exit.
            with contextlib.suppress(Exception):
                self._teams.pop()._abandon()

    def abort(self, status: int) -> None:
        """Abandons the teams, and tells the backends that this process is about to fail."""
        flush_output()
        self.abandon()
        for backend in self._backends:
            backend.abort(status)


def exit_status(code: object) -> int:
    """The status that ``sys.exit(code)`` asks for."""
    if code is None:
        return 0
    return code if isinstance(code, int) else 1


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The program may have closed or removed them.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def exit_now(status: int) -> NoReturn:
    """Ends the process, which is the only way to set its status from an exit hook."""
    flush_output()
    os._exit(status)


_requested_status = 0


@functools.cache
def watch_sys_exit() -> None:
    """Makes ``sys.exit`` remember the status that the main thread asked for."""
    original = sys.exit

    @functools.wraps(original)
    def remembering_exit(code: Any = None, /) -> NoReturn:
        global _requested_status
        if threading.current_thread() is threading.main_thread():
            _requested_status = exit_status(code)
        original(code)

    sys.exit = remembering_exit


@functools.cache
def _print_tracebacks_in_whole_lines() -> None:
    """Peers fail together, and under ``python -u`` their words would be shuffled."""
    original = sys.excepthook

    def in_whole_lines(*error: Any) -> None:
        if isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.closed:
            sys.stderr.reconfigure(line_buffering=True, write_through=False)
        original(*error)

    sys.excepthook = in_whole_lines


def teams_ended_at_exit() -> OpenTeams:
    """Where to keep this process's teams, if rmacore did not start it."""
    return _exit_hooks(os.getpid()).teams


@functools.cache
def _exit_hooks(pid: int) -> _ExitHooks:
    return _ExitHooks(pid)


class _ExitHooks:
    def __init__(self, pid: int) -> None:
        self.teams = OpenTeams()
        self._pid = pid
        stack = _main_stack()
        self._outermost = stack[-1] if stack else None
        self._bootstrap = next(filter(_is_multiprocessing_bootstrap, stack), None)
        watch_sys_exit()
        _print_tracebacks_in_whole_lines()
        atexit.register(self._at_exit)
        # This hook runs after the traceback is printed and before other threads are joined, which
        # may be waiting for a peer. It is also the only one that a multiprocessing child runs.
        with contextlib.suppress(RuntimeError):  # The main thread has already ended.
            threading._register_atexit(self._after_main)  # type: ignore[attr-defined]

    def _after_main(self) -> None:
        if os.getpid() != self._pid:
            return
        if status := self._status():
            self.teams.abort(status)
        elif self._bootstrap is not None:
            self._at_exit()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            self.teams.close()
        except BaseException:
            traceback.print_exc()
            self.teams.abort(1)
            exit_now(1)

    def _status(self) -> int:
        if self._bootstrap is not None:
            return int(self._bootstrap.f_locals.get("exitcode", 1))
        # A caught SystemExit, or an error that a test runner showed, leaves the same traces as a
        # fatal one. But then the program's outermost frame goes on to return.
        if self._outermost is None or _has_returned(self._outermost):
            return 0
        return _requested_status or int(hasattr(sys, "last_value"))


def _main_stack() -> list[FrameType]:
    """The main thread's frames, from the innermost."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def _is_multiprocessing_bootstrap(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return (module, frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap")


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
