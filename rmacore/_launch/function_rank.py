"""The life of a rank of ``run`` that is a process: it calls the function, and reports its end."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import pickle
import signal
import sys
import time
from types import ModuleType
from typing import Any

from rmacore._launch import channel, environment, pickling, system
from rmacore._launch.failures import RankFailure
from rmacore._launch.joining import init
from rmacore._launch.orders import Orders
from rmacore._launch.placement import Placement, place_process


def run_function(
    orders: Orders, rank: int, keeper: channel.JobSocket, program: int, loaded: mmap.mmap
) -> None:
    """Runs the function that is pickled in the file ``program``.

    ``loaded`` has a byte for each of the keeper's ranks, set once that has unpickled the function.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    environment.claim_position()
    placement = Placement.of_process(orders, rank, keeper)
    place_process(placement)
    main = sys.modules["__main__"] = _CallersMain(placement)
    try:
        with channel.mapped(program) as contents:
            sys.argv = pickle.load(contents)  # First, for the modules that the function imports.
            (function, placement.settings), definitions = pickle.load(contents)
        os.close(program)
        main._define(definitions)
        # The time that the function's imports take must not count against the timeout.
        loaded[rank % len(loaded)] = 1
        while 0 in loaded[:]:
            time.sleep(0.001)
        team = init()
        placement.started = True
        result = function.function(team, *function.args)
        if os.getpid() == placement.pid:
            placement.teams.close_patiently()
            _return(result, placement, main)
    except BaseException as error:
        if os.getpid() != placement.pid:  # The function has forked.
            raise
        failure = RankFailure.of_exception(rank, error)
        pickled = io.BytesIO()
        with contextlib.suppress(Exception):
            pickling.dump(error, pickled, known=main._names)
        placement.fail(failure, pickled.getvalue())
        sys.exit(failure.status)


def _return(result: object, placement: Placement, main: _CallersMain) -> None:
    with system.memory_file() as file:
        try:
            pickling.dump(result, file, known=main._names)
        except Exception as error:
            error.add_note("The result of a rank must be picklable, to be returned by run.")
            raise
        system.flush_output()
        placement.report("finished", file.fileno())


class _CallersMain(ModuleType):
    """Stands for the caller's ``__main__``, in which pickle looks for its classes and functions."""

    __slots__ = ("_names", "_placement")

    def __init__(self, placement: Placement) -> None:
        super().__init__("__main__")
        self._placement = placement
        self._names: set[str] = set()

    def _define(self, definitions: dict[str, Any]) -> None:
        vars(self).update(definitions)
        self._names.update(definitions)

    def __getattr__(self, name: str) -> Any:
        """Fetches what the function does not refer to, but a checkpoint may."""
        if name.isidentifier() and not name.startswith("__"):
            answered, answering = os.pipe()
            with system.memory_file() as file, open(answered, "rb") as end:
                self._placement.report("lookup", file.fileno(), answering, name=name)
                os.close(answering)
                end.read(1)
                if os.fstat(file.fileno()).st_size:
                    self._define(channel.unpickle(file.fileno())[1])
        if name not in vars(self):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return vars(self)[name]
