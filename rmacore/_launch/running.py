"""``run`` and ``run_script``: start a job, wait for it, and say how it went."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rmacore._errors import BackendUnavailable, RankError
from rmacore._launch import environment, plugins
from rmacore._launch.failures import Blame
from rmacore._launch.joining import Settings, current_placement
from rmacore._launch.programs import Function, Script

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
    Ranks are fresh processes with the caller's ``sys.path``, folder and environment, unless the
    backend makes them threads. Their output goes to ``sys.stdout`` and ``sys.stderr`` in whole
    lines. ``KeyboardInterrupt`` ends them all.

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
    from rmacore._launch.job import Job  # Ranks, which never need it, start sooner.

    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the team, not {fn!r}")
    spreadable = isinstance(args, Iterable) and not isinstance(args, str | bytes | Mapping)
    if not spreadable or hasattr(args, "__array__"):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(value,)")
    if isinstance(launcher_args, str):
        raise TypeError(f"launcher_args must be a list of strings, not {launcher_args!r}")
    plugin, settings = _settings(backend, size, timeout, options)
    outcome = Job(Function(fn, tuple(args)), plugin, settings, launcher_args).launch()
    failure = outcome.cause()
    if failure is None:
        return outcome.results
    if failure.while_joining and isinstance(failure.error, BackendUnavailable):
        raise failure.error
    raise RankError(f"{failure}\n\n{failure.traceback}".rstrip(), failure.rank) from failure.error


def run_script(
    path: str,
    args: Sequence[str],
    size: int,
    *,
    backend: str | None = None,
    timeout: float | None = None,
    options: Mapping[str, Any] | None = None,
    launcher_args: Sequence[str] = (),
    trace: str | None = None,
) -> int:
    """Runs a script on every rank. Returns 0, or says which rank failed and returns its status."""
    from rmacore._launch.job import Job

    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, "there is no such script", path)
    plugin, settings = _settings(backend, size, timeout, options, trace)
    job = Job(Script(path, tuple(args)), plugin, settings, launcher_args)
    outcome = job.launch()
    failure = outcome.cause()
    if outcome.launcher_status and (failure is None or failure.blame == Blame.EFFECT):
        print(f"rmacore: the launcher ended with status {outcome.launcher_status}", file=sys.stderr)
        return outcome.launcher_status
    if failure is None:
        return 0
    if job.in_threads:  # A rank that is a process has printed its own.
        sys.stderr.write(failure.traceback)
    print(f"rmacore: {failure}", file=sys.stderr)
    return failure.status


def _settings(
    backend: str | None,
    size: int,
    timeout: float | None,
    options: Mapping[str, Any] | None,
    trace: str | None = None,
) -> tuple[plugins.Plugin, Settings]:
    size = environment.checked_integer("size", size, 1, environment.MOST_RANKS)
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
    return plugin, Settings(plugin.name, size, options, environment.resolve_timeout(timeout), trace)
