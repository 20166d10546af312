"""The place that rmacore's launcher gave to a rank, and the rank's reports to its keeper."""

from __future__ import annotations

import ast
import contextlib
import io
import json
import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rmacore._errors import RmaError
from rmacore._launch import environment, plugins, system
from rmacore._launch.channel import JobSocket
from rmacore._launch.failures import RankFailure
from rmacore._launch.open_teams import OpenTeams
from rmacore._launch.orders import Orders
from rmacore._launch.settings import LaunchSettings

if TYPE_CHECKING:
    from rmacore._launch.trace.events import Recorder


class Placement:
    """``name`` is None under an MPI launcher. A rank that has no ``keeper`` is a thread."""

    def __init__(
        self,
        settings: LaunchSettings,
        name: str | None,
        rank: int,
        *,
        is_script: bool,
        keeper: JobSocket | None = None,
    ) -> None:
        self.settings, self.name, self.rank = settings, name, rank
        self.is_script, self.keeper = is_script, keeper
        self.pid = os.getpid()
        self.teams = OpenTeams()
        self.recorder = _recorder(settings.trace, rank) if settings.trace else None
        self.main_globals: dict[str, Any] = {}
        self.started = is_script
        """Whether the user's script or function has begun."""
        self._joined = 0

    @classmethod
    def of_process(cls, orders: Orders, rank: int, keeper: JobSocket) -> Placement:
        options = ast.literal_eval(orders.options)
        settings = LaunchSettings(
            orders.backend, orders.size, options, orders.timeout, orders.trace
        )
        plugins.load(orders.backend, plugins.Source(*orders.backend_source))
        name = None if orders.under_launcher else orders.job
        return cls(settings, name, rank, is_script=orders.is_script, keeper=keeper)

    def next_name(self) -> str | None:
        """The name of the next team of all the job's ranks."""
        self.report("joining")
        earlier, self._joined = self._joined, self._joined + 1
        return f"{self.name}.{earlier}" if self.name and earlier else self.name

    def end_trace(self) -> None:
        if self.recorder:
            self.recorder.flush()

    def report(self, kind: str, *descriptors: int, **fields: object) -> None:
        if self.keeper:
            self.keeper.send(kind, descriptors, rank=self.rank, **fields)

    def fail(self, failure: RankFailure, pickled_error: bytes | None = None) -> None:
        """Tells people and the supervisor before the peers, whose launcher may then kill us."""
        failure.while_joining = not self.started
        system.flush_output()
        self.end_trace()
        with system.memory_file() as file:
            pickle.dump((replace(failure, error=None), pickled_error), file)
            file.flush()
            self.report("failed", file.fileno())
        self.teams.abandon()
        if self.keeper and self.name is None:
            # Aborting kills the other ranks, which may be saving their work after a signal.
            with contextlib.suppress(EOFError):
                self.keeper.receive()
        self.teams.abort(failure.status)


_of_process: Placement | None = None
_of_thread = threading.local()
_reading = threading.Lock()


def place_process(placement: Placement) -> None:
    global _of_process
    _of_process = placement


@contextlib.contextmanager
def placed_thread(placement: Placement) -> Iterator[None]:
    outer = getattr(_of_thread, "placement", None)
    _of_thread.placement = placement
    try:
        yield
    finally:
        _of_thread.placement = outer


def current_placement() -> Placement | None:
    """This thread's placement, else this process's. A rank's child has none."""
    if _of_process is None and os.environ.get(environment.PLACEMENT):
        with _reading:
            _place_by_environment()
    placement = getattr(_of_thread, "placement", None) or _of_process
    return placement if placement and placement.pid == os.getpid() else None


def _place_by_environment() -> None:
    pid, rank, descriptor, relayed, fields = json.loads(os.environ[environment.PLACEMENT])
    if _of_process or pid != os.getpid():
        return
    try:
        keeper = JobSocket(socket.socket(fileno=os.dup(descriptor)))
    except OSError as error:
        raise RmaError(f"this rank has closed descriptor {descriptor}, its launcher's") from error
    place_process(Placement.of_process(Orders(*fields), rank, keeper))
    for original in (sys.__stdout__, sys.__stderr__):
        if isinstance(raw := getattr(original, "buffer", None), io.FileIO):
            # Under `python -u`, what a signal cuts off a long write would be dropped.
            vars(raw)["write"] = partial(system.write_all, raw.write)
    if not relayed:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.closed:
                stream.reconfigure(line_buffering=True, write_through=False)


def _recorder(folder: str, rank: int) -> Recorder:
    from rmacore._launch.trace.events import Recorder

    return Recorder(folder, rank)


def fresh_name() -> str:
    return os.urandom(12).hex()
