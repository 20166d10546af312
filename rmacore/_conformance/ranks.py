"""The ranks' side: start them, then run each case that the controller sends.

Everything passes through the job's private directory, which holds the files named here.
"""

from __future__ import annotations

import faulthandler
import math
import os
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NamedTuple

import rmacore as rma
from rmacore._launch import pickling
from rmacore.api import Capabilities

SETTINGS, SOCKET, CASE, OUTCOME = "settings", "socket", "case", "outcome"
# MPICH keeps SIGUSR1 for itself.
DUMP_STACK = signal.SIGUSR2
# How long after the controller's deadline a rank concludes that the controller has died.
_WATCHDOG_MARGIN = 30.0


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """How to start a job."""

    backend: str
    size: int
    case_timeout: float
    options: Mapping[str, Any] = field(default_factory=dict)
    team_timeout: float = math.inf
    launcher: Sequence[str] = ()
    """A command that starts the ranks, in place of ``rma.run``."""
    launcher_args: Sequence[str] = ()


class Hello(NamedTuple):
    """A rank's first message. Each later one is a ``CaseFailure``, or None for a pass."""

    rank: int
    pid: int
    capabilities: Capabilities


class CaseFailure(NamedTuple):
    summary: str
    traceback: str


class Case(NamedTuple):
    """A call of ``function(team=..., **arguments)`` on every rank."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]


def save(value: object, path: Path) -> None:
    """Pickles to a file, with the places of functions' source, which tracebacks need."""
    with path.open("wb") as file:
        pickling.dump(value, file)


def stack_file(directory: Path, pid: int) -> Path:
    """Where a process writes its threads' stacks, when it is asked to and when it crashes."""
    return directory / f"stack-{pid}"


def start(directory: Path) -> None:
    """Is one rank of a custom launcher's job, or else runs the whole job."""
    settings: JobSettings = pickle.loads((directory / SETTINGS).read_bytes())
    common: dict[str, Any] = {"timeout": settings.team_timeout, "options": settings.options}
    if settings.launcher:
        with rma.init(settings.backend, **common) as team:
            _serve(team, directory, settings)
        return
    common |= {"backend": settings.backend, "launcher_args": settings.launcher_args}
    try:
        results = rma.run(_serve, settings.size, args=(directory, settings), **common)
    except rma.RankError as error:
        # Pickling an exception drops its cause.
        save((None, error, error.__cause__), directory / OUTCOME)
        raise
    save((results, None, None), directory / OUTCOME)


def _serve(team: rma.Team, directory: Path, settings: JobSettings) -> Any:
    if team.size != settings.size:
        raise RuntimeError(f"wanted a team of {settings.size}, but the launcher made {team.size}")
    # Never closed: a crash may come as late as the interpreter's exit.
    stacks = os.open(stack_file(directory, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(DUMP_STACK, stacks)
    warnings.simplefilter("error")

    with Client(str(directory / SOCKET)) as controller:
        controller.send(Hello(team.rank, os.getpid(), team.capabilities))
        while True:
            # Where ranks take turns, one that blocks outside rmacore stops them all.
            # Past this barrier every rank has reported, so the controller can answer.
            team.barrier()
            faulthandler.cancel_dump_traceback_later()
            is_last = controller.recv()
            limit = settings.case_timeout + _WATCHDOG_MARGIN
            faulthandler.dump_traceback_later(limit, exit=True, file=stacks)
            case: Case = pickle.loads((directory / CASE).read_bytes())
            if is_last:
                return case.function(team, **case.arguments)
            _run_on_fresh_team(team, case, controller)


def _run_on_fresh_team(parent: rma.Team, case: Case, controller: Connection) -> None:
    try:
        team = parent.split(0, parent.rank)
        case.function(team=team, **case.arguments)
        team.close()
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        controller.send(CaseFailure(summary, traceback.format_exc()))
        # Peers stay where they are until the controller has their stacks, and ends the job.
        controller.recv()
        raise
    controller.send(None)
