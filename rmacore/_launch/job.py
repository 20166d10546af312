"""The ``api.Job`` that a backend is given to launch."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from rmacore import api
from rmacore._errors import BackendUnavailable
from rmacore._launch import channel, plugins
from rmacore._launch.environment import job_environment
from rmacore._launch.failures import Failure
from rmacore._launch.joining import Placement, Settings, fresh_name, placed_thread
from rmacore._launch.orders import Orders, tied_to_this_process
from rmacore._launch.outcome import Outcome
from rmacore._launch.programs import Function, Script
from rmacore._launch.supervisor import Supervisor


class Job(api.Job):
    def __init__(
        self,
        program: Function | Script,
        plugin: plugins.Plugin,
        settings: Settings,
        launcher_args: Sequence[str] = (),
    ) -> None:
        self.size = settings.size
        self.variant = plugin.variant
        self.options = settings.options
        self.launcher_args = tuple(launcher_args)
        self.in_threads = False
        self._program = program
        self._plugin = plugin
        self._settings = settings
        self._outcome = Outcome(self.size)

    def __repr__(self) -> str:
        return f"<Job of {self.size} ranks on {self._plugin.name!r}>"

    def launch(self) -> Outcome:
        """Has the backend run the ranks, and returns what became of them."""
        self.in_threads = not self._plugin.probe().processes
        program = self._program
        with ExitStack() as scope:
            if self.in_threads and isinstance(program, Script):
                scope.enter_context(program.as_main_of_threads())
            try:
                self._plugin.backend.launch(self)
            except Exception:
                if not self.in_threads or self._outcome.cause() is None:
                    raise
        for rank in range(self.size):
            if rank not in self._outcome.ended and not isinstance(program, Script):
                self._outcome.lost(rank, f"was never run by backend {self._plugin.name!r}", 1)
        return self._outcome

    def run_processes(self) -> None:
        self._refuse_launcher_args()
        self._outcome.must_finish = isinstance(self._program, Function)
        self._supervise([], self._share_of_threads())

    def run_launcher(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        if shutil.which(command[0], path=job_environment(environment).get("PATH")) is None:
            raise BackendUnavailable(
                f"the launcher {command[0]!r} of backend {self._plugin.name!r} was not found; "
                "install it, or put it on PATH"
            )
        if isinstance(self._program, Function):  # A script's ranks may be on other hosts.
            environment = {**self._share_of_threads(), **environment}
        self._supervise(tied_to_this_process(command), environment)

    def run_rank(self, name: str, rank: int) -> bool:
        is_script = isinstance(self._program, Script)
        placement = Placement(self._settings, name, rank, is_script=is_script, is_thread=True)
        with placed_thread(placement):
            try:
                self._refuse_launcher_args()
                placement.start_trace()
                result = self._program.run(placement)
                placement.teams.close_patiently()
                self._outcome.results[rank] = result
            except BaseException as error:
                failure = Failure.of_exception(rank, error)
                failure.while_joining = not (is_script or placement.started)
                self._outcome.fail(failure)
                placement.teams.abandon()
                return False
            finally:
                placement.end_trace()
                self._outcome.ended.add(rank)
        return True

    def _share_of_threads(self) -> dict[str, str]:
        """Each rank's BLAS would otherwise start a thread for every core."""
        share = max(1, len(os.sched_getaffinity(0)) // self.size)
        return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}

    def _refuse_launcher_args(self) -> None:
        if self.launcher_args:
            raise ValueError(
                f"backend {self._plugin.name!r} uses no outside launcher, "
                f"so nothing would get the arguments {list(self.launcher_args)}"
            )

    def _supervise(self, launcher: Sequence[str], environment: Mapping[str, str]) -> None:
        orders = self._orders(under_launcher=bool(launcher))
        with channel.memory_file() as file:
            if isinstance(self._program, Function):
                self._program.dump(file, self._settings)
            supervisor = Supervisor(orders, self._outcome, None if orders.script else file.fileno())
            supervisor.run([*launcher, *orders.command()], job_environment(environment))

    def _orders(self, *, under_launcher: bool) -> Orders:
        script = self._program if isinstance(self._program, Script) else None
        import_path = [entry for entry in sys.path if isinstance(entry, str)]
        return Orders(
            job=fresh_name(),
            under_launcher=under_launcher,
            backend=self._settings.backend,
            backend_source=self._plugin.source,
            size=self.size,
            timeout=self._settings.timeout,
            trace=self._settings.trace,
            script=script.path if script else None,
            options=repr(dict(self.options) if script else {}),
            argv=[script.path, *script.args] if script else sys.argv[:1],
            import_path=import_path,
            path=script.search_path() if script else import_path,
        )
