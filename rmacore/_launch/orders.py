"""What the supervisor tells a keeper, and the command that starts one."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rmacore._launch.environment import PLACEMENT
from rmacore._launch.system import PR_SET_PDEATHSIG

# rmacore may be importable only through the caller's path. Until the keeper is ready,
# Ctrl-C should end it without a traceback. Its id in the placement tells `import rmacore`
# that it is no rank of an MPI launcher.
_START_KEEPER = (
    "import json, os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "orders = json.loads(sys.argv[1]); sys.path[:] = orders['path']; "
    f"os.environ[{PLACEMENT!r}] = json.dumps([os.getpid(), None]); "
    "from rmacore._launch.keeper import Orders, keep; "
    f"os.environ[{PLACEMENT!r}] = ''; keep(Orders(**orders))"
)

_EXEC_TIED_TO_PARENT = f"""\
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl({PR_SET_PDEATHSIG}, ctypes.c_ulong(signal.SIGTERM))
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])
"""


class Orders(NamedTuple):
    """What a keeper must know even if it cannot reach the supervisor."""

    job: str
    under_launcher: bool
    backend: str
    backend_source: tuple[str, str]
    size: int
    timeout: float
    trace: str | None
    is_script: bool
    options: str
    """A script's options, as a Python literal. A function's are pickled with it."""
    python: Sequence[str] = ()
    argv: Sequence[str] = ()
    """The arguments that make that Python run a script."""
    path: Sequence[str] = ()
    terminals: Sequence[tuple[int, int] | None] = (None, None)
    """The rows and columns of the caller's output and error, where those are terminals."""

    def command(self) -> list[str]:
        return [*self.python, "-P", "-c", _START_KEEPER, json.dumps(self._asdict())]


def this_python() -> list[str]:
    """The interpreter, with the flags, such as -O and -W, that multiprocessing would pass on."""
    import subprocess  # A rank can do without it.

    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def tied_to_this_process(command: Sequence[str]) -> list[str]:
    """``command``, changed so that it gets SIGTERM if the thread that starts it dies."""
    return [sys.executable, "-I", "-S", "-c", _EXEC_TIED_TO_PARENT, str(os.getpid()), *command]
