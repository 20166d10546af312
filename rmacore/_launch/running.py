"""``run`` and ``run_script``: start a job, wait for it, and say how it went."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rmacore._errors import BackendUnavailable, RankError
from rmacore._launch import environment, plugins, settings, signals
from rmacore._launch.failures import Blame
from rmacore._launch.job import JobToLaunch
from rmacore._launch.placement import current_placement
from rmacore._launch.programs import Function, PythonScript
from rmacore._launch.settings import LaunchSettings

T = TypeVar("T")


def run(
    fn: Callable[..., T],
    size: int,
    *,
    backend: str | None = None,
    args: Iterable[Any] = (),
    timeout: float | None = None,
    options: Mapping[str, Any] | None = None,
    launcher_args: Sequence[str] = (),
) -> list[T]:
    """Starts ``size`` ranks, calls ``fn(team, *args)`` on each, and returns the results by rank.

    It is not collective: one process calls it. On return, or on any error, every rank has ended.
    Ranks are fresh processes with the caller's ``sys.path``, ``sys.argv``, folder and environment,
    unless the backend makes them threads. Their output goes to ``sys.stdout`` and ``sys.stderr``.
    Ctrl-C and SIGTERM are passed on to them, and take effect in the caller once they have ended,
    which is within 30 seconds. A second Ctrl-C kills them at once.

    Args:
        fn: Any function, closures and those of a notebook included. It, its arguments and its
            result are pickled.
        size: The number of ranks.
        backend: ``name`` or ``name:variant``; by default ``RMACORE_BACKEND``, else ``shm``.
        args: Further arguments for ``fn``.
        timeout: The team's default limit for each wait, in seconds; by default
            ``RMACORE_TIMEOUT``, else none. It is not a deadline for the job.
        options: The backend's own settings.
        launcher_args: Arguments for ``mpiexec``, if the backend uses it.

    Raises:
        RankError: For the first rank that raised, exited or was killed. The others have two
            seconds to see ``PeerError`` before they are killed.
        BackendUnavailable: The backend cannot run here.
        TypeError: ``fn`` or an argument cannot be pickled.
        ValueError: An option is unknown, or a number is out of range.
    """
    _refuse_in_spawned_worker()
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the team, not {fn!r}")
    spreadable = isinstance(args, Iterable) and not isinstance(args, str | bytes | Mapping)
    if not spreadable or hasattr(args, "__array__"):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(value,)")
    if isinstance(launcher_args, str):
        raise TypeError(f"launcher_args must be a list of strings, not {launcher_args!r}")
    plugin, chosen = _settings(backend, size, timeout, options)
    outcome = JobToLaunch(Function(fn, tuple(args)), plugin, chosen, launcher_args).launch()
    if outcome.stopped_by:
        signal.raise_signal(outcome.stopped_by)
    failure = outcome.cause()
    if failure is None:
        return outcome.results
    if failure.while_joining and isinstance(failure.error, BackendUnavailable):
        raise failure.error
    raise RankError(f"{failure}\n\n{failure.traceback}".rstrip(), failure.rank) from failure.error


def run_script(
    script: PythonScript,
    size: int,
    *,
    backend: str | None = None,
    timeout: float | None = None,
    options: Mapping[str, Any] | None = None,
    launcher_args: Sequence[str] = (),
    trace: str | None = None,
    grace: float = signals.GRACE_SECONDS,
) -> int:
    """Runs a script on every rank. Returns 0, or says which rank failed and returns its status."""
    plugin, chosen = _settings(backend, size, timeout, options)
    with contextlib.ExitStack() as scope:
        if trace is not None:
            from rmacore._launch.trace.events import collecting

            chosen = chosen._replace(trace=scope.enter_context(collecting(trace)))
        job = JobToLaunch(script, plugin, chosen, launcher_args, grace)
        outcome = job.launch()
    failure = outcome.cause()
    if outcome.stopped_by and outcome.cut_short:
        name = signal.Signals(outcome.stopped_by).name
        print(f"rmacore: the ranks were killed after {name}; see --grace", file=sys.stderr)
        return 128 + outcome.stopped_by
    if outcome.launcher_status and (failure is None or failure.blame == Blame.EFFECT):
        print(f"rmacore: the launcher ended with status {outcome.launcher_status}", file=sys.stderr)
        return outcome.launcher_status
    if failure is None:
        return 0
    if job.in_threads:  # A rank that is a process has printed its own.
        sys.stderr.write(failure.traceback)
    print(f"rmacore: {failure}", file=sys.stderr)
    return failure.status


def _refuse_in_spawned_worker() -> None:
    """Each worker of each rank would start the job again, without end."""
    process = sys.modules.get("multiprocessing.process")
    importing = process and getattr(process.current_process(), "_inheriting", False)
    if importing and os.environ.get(environment.PLACEMENT) == "":
        raise RuntimeError(
            "a worker of multiprocessing is importing the script, which calls rma.run; "
            'put that call under `if __name__ == "__main__":`'
        )


def _settings(
    backend: str | None,
    size: int,
    timeout: float | None,
    options: Mapping[str, Any] | None,
) -> tuple[plugins.Plugin, LaunchSettings]:
    size = settings.checked_integer("size", size, 1, settings.MOST_RANKS)
    # What `rmacore run` was told holds for a script that calls `run`, as for one that calls `init`.
    placement = current_placement()
    outer = placement.settings if placement and placement.is_script else None
    if outer:
        backend = outer.backend if backend is None else backend
        timeout = outer.timeout if timeout is None else timeout
    plugin = plugins.choose(backend)
    options = {
        **(outer.options_for(plugin.name) if outer else {}),
        **plugin.checked_options(options),
    }
    return plugin, LaunchSettings(plugin.name, size, options, settings.resolve_timeout(timeout))
