"""The supervisor's one child process: a keeper, or an outside launcher that starts keepers."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import NoReturn

from rmacore._launch import system
from rmacore._launch.keeper import keep
from rmacore._launch.orders import Orders


class Child:
    """It has a session of its own, so that the ranks get each Ctrl-C once, from the supervisor."""

    def __init__(
        self,
        orders: Orders,
        launcher: Sequence[str],
        environment: Mapping[str, str],
        output: tuple[int, int],
    ) -> None:
        self.status = 0
        self._process = None
        if orders.is_script and not launcher:
            # The command has imported what a keeper needs, and no script has run in it.
            self._pid = system.fork() or _become_keeper(orders, environment)
        else:
            self._process = subprocess.Popen(
                [*launcher, *orders.command()],
                env=environment,
                # A function's ranks are given the input directly, since mpiexec would use it up.
                stdin=None if orders.is_script else subprocess.DEVNULL,
                stdout=output[0],
                stderr=output[1],
                start_new_session=True,
            )
            self._pid = self._process.pid

    def watch(self) -> int:
        """A new descriptor that becomes readable when it ends, as a pidfd does since Linux 5.3."""
        ended, alive = os.pipe()
        self._watcher = threading.Thread(target=self._await_end, args=(alive,), daemon=True)
        self._watcher.start()
        return ended

    def signal(self, number: int) -> None:
        # It is not reaped before the very end, so its id cannot have been reused.
        with contextlib.suppress(ProcessLookupError):
            try:
                os.killpg(self._pid, number)
            except ProcessLookupError:  # It has yet to make its session.
                os.kill(self._pid, number)

    def reap(self) -> None:
        if hasattr(self, "_watcher"):
            self._watcher.join()
        if self._process:
            self.status = self._process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                self.status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _await_end(self, alive: int) -> None:
        with contextlib.suppress(ChildProcessError):  # The program may ignore SIGCHLD.
            os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(BrokenPipeError):
            os.write(alive, b".")
        os.close(alive)


def _become_keeper(orders: Orders, environment: Mapping[str, str]) -> NoReturn:
    try:
        os.setsid()
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.environ.clear()
        os.environ.update(environment)
        keep(orders)
    except SystemExit as request:
        print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        system.exit_now(1)
