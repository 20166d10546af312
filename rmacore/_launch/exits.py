"""The exit handlers of a script, which end the teams that it leaves open."""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from rmacore._launch import environment, plugins, system
from rmacore._launch.ending import Ending
from rmacore._launch.failures import RankFailure, follows_from_peer
from rmacore._launch.open_teams import OpenTeams
from rmacore._launch.placement import Placement


def open_teams(placement: Placement | None) -> OpenTeams:
    """Where to keep this rank's teams, so that they end with it."""
    if placement and not (placement.is_script and placement.keeper):
        return placement.teams  # Whoever called the function or the script sees how it ends.
    hooks = _exit_hooks(os.getpid())
    hooks.placement = placement
    return placement.teams if placement else hooks.teams


def watch_mpi_rank() -> None:
    """Makes a rank of an MPI launcher end its job even if it fails before it has joined."""
    found = environment.position()
    if found and found.launcher.starts_mpi and found.size != 1:
        _exit_hooks(os.getpid()).is_mpi_rank = True


@functools.cache
def _exit_hooks(pid: int) -> _ExitHooks:
    return _ExitHooks(pid)


class _ExitHooks:
    def __init__(self, pid: int) -> None:
        self.teams = OpenTeams()
        self.placement: Placement | None = None
        self.is_mpi_rank = False
        self._pid = pid
        self._ending = Ending()
        self._failed = False
        self._original_excepthook, sys.excepthook = sys.excepthook, self._show
        # The script's exit handlers may use the teams, even those that it registered earlier.
        # Python drops the handlers once it has called them all.
        atexit.register(id, _CallWhenDropped(self._close))
        # This hook runs after the traceback is printed and before other threads are joined, which
        # may be waiting for a peer. It is also the only one that a multiprocessing child runs.
        with contextlib.suppress(RuntimeError):  # The main thread has already ended.
            threading._register_atexit(self._after_main)  # type: ignore[attr-defined]

    def _show(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        """Prints what Python would, but only a line if the launcher will name another rank."""
        if isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.closed:
            # Peers fail together, and under `python -u` their words would be shuffled.
            sys.stderr.reconfigure(line_buffering=True, write_through=False)
        if self.placement and os.getpid() == self._pid and follows_from_peer(error):
            print(RankFailure.of_exception(self.placement.rank, error), file=sys.stderr)
        else:
            self._original_excepthook(kind, error, traceback)

    def _after_main(self) -> None:
        if os.getpid() != self._pid:
            return
        # Its frames hold the script's globals, and would change the order in which those close.
        ending = self._ending
        del self._ending
        if (error := ending.error()) is not None:
            self._fail(error)
        elif ending.multiprocessing_frame:
            self._close()

    def _close(self) -> None:
        if self._failed or os.getpid() != self._pid:
            return
        try:
            if self.placement:
                self.placement.teams.close_patiently()
                self.placement.end_trace()
                self.placement.report("finished")
            else:
                self.teams.close()
        except BaseException as error:
            self._show(type(error), error, error.__traceback__)
            system.exit_now(self._fail(error))  # Nothing else can set the status by now.

    def _fail(self, error: BaseException) -> int:
        self._failed = True
        failure = RankFailure.of_exception(self.placement.rank if self.placement else 0, error)
        if self.placement:
            self.placement.fail(failure)
            return failure.status
        if self.is_mpi_rank:
            self.teams.use(plugins.load("mpi").backend)
        self.teams.abort(failure.status)
        return failure.status


class _CallWhenDropped:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()
