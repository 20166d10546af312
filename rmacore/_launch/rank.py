"""The life of a rank that is a process: it runs the program and reports how that went."""

from __future__ import annotations

import ast
import atexit
import contextlib
import enum
import io
import mmap
import os
import sys
import time
from dataclasses import replace
from types import ModuleType

from rmacore._launch import channel, environment, pickling
from rmacore._launch.exits import exit_now, flush_output
from rmacore._launch.failures import Blame, Failure
from rmacore._launch.joining import Placement, Settings, place_process
from rmacore._launch.orders import Orders
from rmacore._launch.programs import Script


class Stage(enum.IntEnum):
    """How far a rank has come: its byte of the memory that it shares with its keeper."""

    LOADING = 0
    LOADED = 1
    FINISHED = 2


class Rank:
    def __init__(
        self, orders: Orders, rank: int, supervisor: channel.Channel | None, stages: mmap.mmap
    ) -> None:
        self._orders = orders
        self._rank = rank
        self._supervisor = supervisor
        self._stages = stages
        self._failed = False
        options = ast.literal_eval(orders.options)
        self._placement = Placement(
            Settings(orders.backend, orders.size, options, orders.timeout, orders.trace),
            name=None if orders.under_launcher else orders.job,
            rank=rank,
            on_join=lambda: self._report("joining"),
            is_script=orders.script is not None,
        )

    def run(self, program: int | None) -> None:
        """Runs the script, or else the function that is pickled in the file ``program``."""
        self._connect_streams()
        if self._orders.under_launcher:
            environment.claim_mpi_place()
        sys.argv, sys.path[:] = self._orders.argv, self._orders.path
        place_process(self._placement)
        try:
            if program is None:
                self._run_script(Script(sys.argv[0], tuple(sys.argv[1:])))
            else:
                self._run_function(program)
        except BaseException as error:
            if self._is_forked_child():
                raise
            sys.exit(self._fail(error))

    def _run_script(self, script: Script) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        self._placement.main_globals = vars(main)
        self._placement.start_trace()
        # The script's threads and its own exit handlers may still use the teams.
        atexit.register(self._finish_script)
        script.run(self._placement)

    def _finish_script(self) -> None:
        if self._failed or self._is_forked_child():
            return
        try:
            self._placement.teams.close_patiently()
            self._placement.end_trace()
        except BaseException as error:
            exit_now(self._fail(error))
        self._finish()

    def _run_function(self, program: int) -> None:
        function, self._placement.settings = channel.unpickle(program)
        os.close(program)
        self._wait_until_all_have_loaded()
        result = function.run(self._placement)
        if self._is_forked_child():
            return
        self._placement.teams.close_patiently()
        with channel.memory_file() as file:
            try:
                pickling.dump(result, file)
            except Exception as error:
                error.add_note("The result of a rank must be picklable, to be returned by run.")
                raise
            self._finish(file.fileno())

    def _wait_until_all_have_loaded(self) -> None:
        """Keeps the time that the function's imports take from counting against the timeout."""
        self._stages[self._rank] = Stage.LOADED
        # Under a launcher, the other ranks have other keepers, and starting MPI waits for them.
        while not self._orders.under_launcher and Stage.LOADING in self._stages[:]:
            time.sleep(0.001)

    def _finish(self, *result: int) -> None:
        flush_output()
        self._stages[self._rank] = Stage.FINISHED
        self._report("finished", *result)

    def _fail(self, error: BaseException) -> int:
        """Tells people and the supervisor before the peers, whose launcher may then kill us."""
        self._failed = True
        failure = Failure.of_exception(self._rank, error)
        failure.while_joining = not (self._placement.is_script or self._placement.started)
        if self._placement.is_script:
            _show(failure, error)
        flush_output()
        self._placement.end_trace()
        with channel.memory_file() as file:
            pickling.dump((replace(failure, error=None), _pickled_if_possible(error)), file)
            self._report("failed", file.fileno())
        self._placement.teams.abort(failure.status)
        return failure.status

    def _connect_streams(self) -> None:
        """Gives the supervisor a pipe for each stream, so that it can keep lines whole."""
        if self._supervisor:
            pipes = os.pipe(), os.pipe()
            self._report("output", *(read for read, _ in pipes))
            for standard, (read, write) in enumerate(pipes, start=1):
                os.dup2(write, standard)
                os.close(read)
                os.close(write)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True, write_through=False)
        if self._rank:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)

    def _report(self, kind: str, *descriptors: int) -> None:
        if self._supervisor:
            # If the supervisor has gone, the keeper is about to end this process.
            with contextlib.suppress(ConnectionError):
                self._supervisor.send(kind, descriptors, rank=self._rank)

    def _is_forked_child(self) -> bool:
        return os.getpid() != self._placement.pid


def _show(failure: Failure, error: BaseException) -> None:
    """Prints what Python would, but only a line for what follows from another rank's failure."""
    with contextlib.suppress(Exception):
        if isinstance(error, SystemExit):
            if not isinstance(error.code, int):
                print(error.code, file=sys.stderr)
        elif failure.blame == Blame.EFFECT:
            print(failure, file=sys.stderr)
        else:
            sys.excepthook(type(error), error, error.__traceback__)


def _pickled_if_possible(error: BaseException) -> bytes | None:
    file = io.BytesIO()
    try:
        pickling.dump(error, file)
    except Exception:
        return None
    return file.getvalue()
