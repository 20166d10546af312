"""The end of MPI in this process: what must come before ``MPI_Finalize``, or in place of it."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from mpi4py import MPI
from mpi4py.run import set_abort_status

from rmacore.api import PeerError
from rmacore_mpi._library import GRACE_SECONDS

# How long a failing rank's exit handlers may take. One that is collective would never return.
_LAST_WORDS = 4

_open_teams: list[Callable[[], None]] = []
_leftovers: list[Callable[[], None]] = []
_ours_to_finalize = False
_exiting = False
_failing = False


def watch(finalize: bool) -> None:
    """Call once MPI runs. With ``finalize``, nobody else is going to end it."""
    global _ours_to_finalize
    _ours_to_finalize |= finalize
    _install_hooks()


def opened(close: Callable[[], None]) -> None:
    """Notes a team, to be closed if the application finalises MPI first."""
    _open_teams.append(close)


def closed(close: Callable[[], None]) -> None:
    """The reverse of ``opened``."""
    _open_teams.remove(close)
    _settle()


def free_before_finalize(free: Callable[[], None]) -> None:
    """Puts off a collective call that an abandoned team must not wait in."""
    _leftovers.append(free)


def abort(status: int) -> None:
    """Ends the job when this process ends, since ``MPI_Finalize`` would wait for every peer."""
    global _failing
    if _failing or not is_running() or MPI.COMM_WORLD.Get_size() == 1:
        return
    _failing = True
    status = status % 256 or 1
    if isinstance(sys.exception() or getattr(sys, "last_value", None), PeerError):
        time.sleep(GRACE_SECONDS)
    main = threading.main_thread()
    if any(not thread.daemon and thread is not main for thread in threading.enumerate()):
        MPI.COMM_WORLD.Abort(status)  # Python would wait for that thread first.
    set_abort_status(status)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LAST_WORDS)


def is_running() -> bool:
    """Whether this process may still call MPI."""
    return _install_hooks() == os.getpid() and not MPI.Is_finalized()


@functools.cache
def _install_hooks() -> int:
    """Returns the process that installed them, which a forked child is not."""
    atexit.register(_at_exit)
    # The standard deletes this attribute first thing in MPI_Finalize, while MPI still works.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: _before_finalize())
    MPI.COMM_SELF.Set_attr(key, None)
    return os.getpid()


def _before_finalize() -> None:
    global _ours_to_finalize
    _ours_to_finalize = False
    for close in _open_teams[::-1]:
        close()
    _free_leftovers()


def _at_exit() -> None:
    global _exiting
    _exiting = True
    _settle()


def _settle() -> None:
    """Acts once Python is exiting and the last team is closed, whichever comes later."""
    if _exiting and not _open_teams and not _failing and is_running():
        _free_leftovers()
        if _ours_to_finalize:
            MPI.Finalize()


def _free_leftovers() -> None:
    while _leftovers:
        _leftovers.pop()()
