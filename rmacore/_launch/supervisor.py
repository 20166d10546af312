"""Runs a job's processes from the caller: hears their reports, shows their output, ends them."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import selectors
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rmacore._errors import BackendUnavailable
from rmacore._launch import channel, signals
from rmacore._launch.channel import JobSocket
from rmacore._launch.child import Child
from rmacore._launch.failures import RankFailure
from rmacore._launch.orders import Orders
from rmacore._launch.outcome import Outcome
from rmacore._launch.programs import Function
from rmacore._launch.relay import Console

# How long ranks get to see PeerError after a failure.
_GRACE_AFTER_FAILURE = 2.0
# How long keepers, and then an outside launcher, get to clean up before they are killed.
_GRACE_TO_CLEAN_UP = 1.0
# How long after Ctrl-C people are told why nothing seems to happen.
_SECONDS_TO_EXPLAIN = 2.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_sockets() -> None:
    """Keepers learn of the caller's death by these, so a fork of it must not keep them open."""
    for each in list(_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_sockets)


class Supervisor:
    """``program`` is the file in which the ``function``, if the job has one, is pickled."""

    def __init__(
        self,
        orders: Orders,
        outcome: Outcome,
        grace: float,
        function: Function | None,
        program: int,
    ) -> None:
        self._orders, self._outcome, self._grace = orders, outcome, grace
        self._function, self._program = function, program
        self._keepers: dict[JobSocket, set[int]] = {}
        self._consoles: dict[Console, list[int]] = {Console("stdout"): [], Console("stderr"): []}
        self._early_signals: list[int] = []
        self._grace_ends = math.inf
        self._child_ended = self._released = False

    def run(self, launcher: Sequence[str], environment: Mapping[str, str]) -> None:
        """Returns, or raises, only once the job's processes have ended."""
        _allow_descriptors(self._orders.size)
        with contextlib.ExitStack() as cleanup:
            self._events = cleanup.enter_context(selectors.DefaultSelector())
            self._listener = channel.listen(self._orders.job, self._orders.size)
            _sockets.add(cleanup.enter_context(self._listener))
            self._events.register(self._listener, selectors.EVENT_READ, self._accept)
            cleanup.callback(self._close_connections)
            self._start(launcher, environment, cleanup)
            try:
                with signals.handling([*signals.PASSED_ON, signal.SIGTSTP], self._on_signal):
                    self._serve_until_the_end()
            finally:
                self._stop()
        if not self._outcome.cut_short:
            self._account_for_silent_ranks()

    def _start(
        self, launcher: Sequence[str], environment: Mapping[str, str], cleanup: contextlib.ExitStack
    ) -> None:
        with contextlib.ExitStack() as ours:
            out, err = (self._pipe_to(console, ours) for console in self._consoles)
            self._child = Child(self._orders, launcher, environment, (out, err))
        cleanup.callback(self._kill_and_reap)
        ended = self._child.watch()
        cleanup.callback(os.close, ended)
        self._events.register(ended, selectors.EVENT_READ, partial(self._on_child_end, ended))
        woken, self._wake = map(cleanup.enter_context, socket.socketpair())
        self._events.register(woken, selectors.EVENT_READ, partial(woken.recv, 4096))

    def _pipe_to(self, console: Console, closing: contextlib.ExitStack) -> int:
        read, write = os.pipe()
        closing.callback(os.close, write)
        self._relay(read, console)
        return write

    def _relay(self, pipe: int, console: Console) -> None:
        os.set_blocking(pipe, False)
        self._consoles[console].append(pipe)
        self._events.register(pipe, selectors.EVENT_READ, partial(self._on_output, pipe, console))

    # Serving

    def _serve_until_the_end(self) -> None:
        outcome = self._outcome
        self._serve(lambda: 0 if outcome.stopped_by else outcome.failed_at + _GRACE_AFTER_FAILURE)
        if not outcome.stopped_by:
            return
        explain_at = time.monotonic() + _SECONDS_TO_EXPLAIN
        self._serve(lambda: min(explain_at, self._grace_ends))
        if outcome.stopped_by == signal.SIGINT and self._grace_is_running():
            print("rmacore: waiting for the ranks; Ctrl-C again kills them", file=sys.stderr)
        self._serve(lambda: self._grace_ends)
        outcome.cut_short = not self._child_ended and not outcome.all_have_stopped()

    def _grace_is_running(self) -> bool:
        return not self._child_ended and time.monotonic() < self._grace_ends

    def _serve(self, deadline: Callable[[], float]) -> None:
        """Handles events until the child has ended, or until the deadline."""
        while not self._child_ended and time.monotonic() < deadline():
            due = min(deadline(), *(console.deadline() for console in self._consoles))
            for key, _ in self._events.select(min(due - time.monotonic(), 3600)):
                key.data()
            for console in self._consoles:
                console.write_what_is_due()

    def _serve_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._serve(lambda: deadline)

    def _on_child_end(self, ended: int) -> None:
        self._events.unregister(ended)
        self._child_ended = True

    def _on_output(self, pipe: int, console: Console) -> None:
        if console.read(pipe) is False:
            self._events.unregister(pipe)

    def _accept(self) -> None:
        try:
            keeper = JobSocket(self._listener.accept()[0])
        except (BlockingIOError, PermissionError):
            return
        _sockets.add(keeper.socket)
        keeper.socket.setblocking(False)
        self._events.register(keeper.socket, selectors.EVENT_READ, partial(self._hear, keeper))
        if self._function:
            keeper.send("program", [self._program, 0])
        self._keepers[keeper] = set()
        while self._early_signals:
            keeper.send("signal", number=self._early_signals.pop(0))

    def _hear(self, keeper: JobSocket) -> None:
        """Handles every message that is waiting."""
        try:
            while True:
                self._on_message(keeper, *keeper.receive())
        except BlockingIOError:
            pass
        except EOFError:
            for rank in sorted(self._keepers.pop(keeper) - self._outcome.ended):
                self._outcome.lost(rank, "was killed along with its parent", 128 + signal.SIGKILL)
            self._events.unregister(keeper.socket)
            keeper.socket.close()
        if self._outcome.stopped_by and not self._released and self._outcome.all_have_stopped():
            self._released = True
            self._tell_keepers("release")

    def _on_message(
        self, keeper: JobSocket, message: dict[str, Any], descriptors: list[int]
    ) -> None:
        rank = message["rank"]
        try:
            match message["kind"]:
                case "output":
                    self._keepers[keeper].add(rank)
                    self._outcome.started.add(rank)
                    for console in self._consoles:
                        self._relay(descriptors.pop(0), console)
                case "joining":
                    self._outcome.joining(rank)
                case "lookup" if self._function:
                    self._function.dump_definition(message["name"], descriptors[0])
                    with contextlib.suppress(BrokenPipeError):
                        os.write(descriptors[1], b".")
                case "finished":
                    self._outcome.finished(rank, descriptors[0] if descriptors else None)
                case "failed":
                    self._outcome.raised(descriptors[0])
                case "ended":
                    self._outcome.exited(rank, message["code"], message["when"])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    # Signals

    def _on_signal(self, number: int) -> None:
        """Runs as a handler, so that a blocked write of the ranks' output does not delay it."""
        if number == signal.SIGTSTP:
            signals.suspend(lambda each: self._tell_keepers("signal", number=each))
            return
        if number == signal.SIGINT and self._outcome.stopped_by:
            raise KeyboardInterrupt
        if number in signals.STOPPING and not self._outcome.stopped_by:
            self._outcome.stopped_by, self._grace_ends = number, time.monotonic() + self._grace
            self._wake.send(b".")
        if self._orders.under_launcher and len(self._outcome.started) < self._orders.size:
            self._child.signal(number)  # Only the launcher reaches the ranks of other hosts.
        elif self._keepers:
            self._tell_keepers("signal", number=number)
        else:
            self._early_signals.append(number)

    def _tell_keepers(self, kind: str, **fields: Any) -> None:
        for keeper in list(self._keepers):
            keeper.send(kind, **fields)

    # Ending

    def _stop(self) -> None:
        """Asks keepers to kill and reap their ranks, then an outside launcher to give up."""
        if not self._child_ended:
            self._hear_all()
            for keeper in self._keepers:
                keeper.socket.shutdown(socket.SHUT_WR)
            self._serve_for(_GRACE_TO_CLEAN_UP)
        if not self._child_ended and self._orders.under_launcher:
            self._child.signal(signal.SIGTERM)
            self._serve_for(_GRACE_TO_CLEAN_UP)
        self._hear_all()

    def _hear_all(self) -> None:
        self._accept()
        for keeper in list(self._keepers):
            self._hear(keeper)

    def _kill_and_reap(self) -> None:
        # After a good end the keeper has sent SIGTERM to what the ranks left, to let it clean up.
        if not self._child_ended or len(self._outcome.ended) < self._orders.size:
            self._child.signal(signal.SIGKILL)
        self._child.reap()

    def _close_connections(self) -> None:
        with contextlib.ExitStack() as each:
            for keeper in self._keepers:
                each.callback(keeper.socket.close)
            for console, pipes in self._consoles.items():
                for pipe in pipes:
                    each.callback(os.close, pipe)
                each.callback(console.drain, pipes)

    def _account_for_silent_ranks(self) -> None:
        """A script's ranks on other hosts are known only by the launcher's status."""
        orders, outcome, code = self._orders, self._outcome, self._child.status
        silent = [rank for rank in range(orders.size) if rank not in outcome.ended]
        if orders.under_launcher and orders.is_script:
            unseen = [rank for rank in silent if rank not in outcome.started]
            if code and unseen:
                outcome.launcher_status = RankFailure.of_exit(unseen[0], code).status
            silent = [rank for rank in silent if rank in outcome.started]
        elif orders.under_launcher and not (outcome.started or outcome.ended or outcome.stopped_by):
            raise BackendUnavailable(
                f"the launcher of backend {orders.backend!r} ended with status {code} before any "
                "rank had started on this host; see what it printed"
            )
        for rank in silent:
            how = RankFailure.of_exit(rank, code)
            outcome.lost(rank, f"gave no result: the process that ran it {how.what}", how.status)


def _allow_descriptors(size: int) -> None:
    """Raises the soft limit if it is too low for each rank's two pipes and socket."""
    needed = 3 * size + 64
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise ValueError(f"{size} ranks need {needed} open files, and `ulimit -Hn` allows {hard}")
    if soft != resource.RLIM_INFINITY and needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
