"""The command that starts a keeper, and what it tells it."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

_PR_SET_PDEATHSIG = 1

# rmacore may be importable only through the caller's path. Until the keeper is ready,
# Ctrl-C should end it without a traceback.
_START_KEEPER = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "orders = json.loads(sys.argv[1]); sys.path[:] = orders['import_path']; "
    "from rmacore._launch.keeper import main; main(orders)"
)

_EXEC_TIED_TO_PARENT = f"""\
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl({_PR_SET_PDEATHSIG}, ctypes.c_ulong(signal.SIGTERM))
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])
"""


@dataclass(frozen=True, kw_only=True)
class Orders:
    """What a keeper must know even if it cannot reach the supervisor."""

    job: str
    under_launcher: bool
    backend: str
    backend_source: tuple[str, str]
    size: int
    timeout: float
    trace: str | None
    script: str | None
    options: str
    """A script's options, as a Python literal. A function's are pickled with it."""
    argv: list[str]
    import_path: list[str]
    path: list[str]

    def command(self) -> list[str]:
        import subprocess  # A keeper can do without it.

        # The flags, such as -O and -W, that multiprocessing would pass on.
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [sys.executable, *flags, "-P", "-c", _START_KEEPER, json.dumps(asdict(self))]


def tied_to_this_process(command: Sequence[str]) -> list[str]:
    """``command``, changed so that it gets SIGTERM if the thread that starts it dies."""
    return [sys.executable, "-I", "-S", "-c", _EXEC_TIED_TO_PARENT, str(os.getpid()), *command]


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent dies, if that has not already happened."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
