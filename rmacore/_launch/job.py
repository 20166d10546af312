"""The ``api.Job`` that a backend is given to launch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rmacore import api
from rmacore._errors import BackendUnavailable
from rmacore._launch import plugins, signals, system
from rmacore._launch.environment import job_environment
from rmacore._launch.orders import Orders, this_python, tied_to_this_process
from rmacore._launch.outcome import Outcome
from rmacore._launch.placement import fresh_name
from rmacore._launch.programs import Function, PythonScript
from rmacore._launch.settings import LaunchSettings
from rmacore._launch.supervisor import Supervisor


class JobToLaunch(api.Job):
    def __init__(
        self,
        program: Function | PythonScript,
        plugin: plugins.Plugin,
        settings: LaunchSettings,
        launcher_args: Sequence[str] = (),
        grace: float = signals.GRACE_SECONDS,
    ) -> None:
        self.size = settings.size
        self.variant = plugin.variant
        self.options = settings.options
        self.launcher_args = tuple(launcher_args)
        self.in_threads = False
        self._program = program
        self._plugin = plugin
        self._settings = settings
        self._grace = grace
        self._outcome = Outcome(self.size, needs_results=isinstance(program, Function))

    def __repr__(self) -> str:
        return f"<Job of {self.size} ranks on {self._plugin.name!r}>"

    def launch(self) -> Outcome:
        """Has the backend run the ranks, and returns what became of them."""
        system.open_closed_standard_streams()
        self.in_threads = not self._plugin.probe().processes
        with contextlib.ExitStack() as scope:
            if self.in_threads:
                from rmacore._launch import threads  # It imports NumPy.

                self._refuse_launcher_args()
                scope.enter_context(threads.hosting(self._program, self._outcome, self._grace))
            try:
                self._plugin.backend.launch(self)
            except Exception:
                if not self.in_threads or self._outcome.cause() is None:
                    raise
        for rank in range(self.size):
            if rank not in self._outcome.ended and isinstance(self._program, Function):
                self._outcome.lost(rank, f"was never run by backend {self._plugin.name!r}", 1)
        return self._outcome

    def run_processes(self) -> None:
        self._refuse_launcher_args()
        self._outcome.may_leave_early = isinstance(self._program, PythonScript)
        self._supervise([], {})

    def run_launcher(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        import shutil  # Other launchers start sooner without it.

        if shutil.which(command[0], path=job_environment(environment).get("PATH")) is None:
            raise BackendUnavailable(
                f"the launcher {command[0]!r} of backend {self._plugin.name!r} was not found; "
                "install it, or put it on PATH"
            )
        self._supervise(tied_to_this_process(command), environment)

    def run_rank(self, name: str, rank: int) -> bool:
        from rmacore._launch import threads

        return threads.run_rank(self._program, self._settings, name, rank, self._outcome)

    def _refuse_launcher_args(self) -> None:
        if self.launcher_args:
            raise ValueError(
                f"backend {self._plugin.name!r} uses no outside launcher, "
                f"so nothing would get the arguments {list(self.launcher_args)}"
            )

    def _supervise(self, launcher: Sequence[str], environment: Mapping[str, str]) -> None:
        orders = self._orders(under_launcher=bool(launcher))
        function = self._program if isinstance(self._program, Function) else None
        with system.memory_file() as file:
            if function:
                function.dump(file, self._settings)
            supervisor = Supervisor(orders, self._outcome, self._grace, function, file.fileno())
            supervisor.run(launcher, job_environment(environment))

    def _orders(self, *, under_launcher: bool) -> Orders:
        script = self._program if isinstance(self._program, PythonScript) else None
        return Orders(
            job=fresh_name(),
            under_launcher=under_launcher,
            backend=self._settings.backend,
            backend_source=self._plugin.source,
            size=self.size,
            timeout=self._settings.timeout,
            trace=self._settings.trace,
            is_script=script is not None,
            options=repr(dict(self.options) if script else {}),
            python=this_python(),
            argv=script.python_arguments() if script else (),
            path=[entry for entry in sys.path if isinstance(entry, str)],
            terminals=[_terminal_size(sys.stdout), _terminal_size(sys.stderr)],
        )


def _terminal_size(stream: Any) -> tuple[int, int] | None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if stream.isatty():
            size = os.get_terminal_size(stream.fileno())
            return size.lines, size.columns
    return None
