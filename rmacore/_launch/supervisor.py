"""Runs a job's processes from the caller: hears their reports, shows their output, ends them."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from rmacore._errors import BackendUnavailable
from rmacore._launch import channel
from rmacore._launch.failures import Failure
from rmacore._launch.orders import Orders
from rmacore._launch.outcome import Outcome
from rmacore._launch.relay import Relay

# How long ranks get to see PeerError after a failure, and to unwind after Ctrl-C.
_GRACE_AFTER_FAILURE = 2.0
_GRACE_AFTER_SIGNAL = 1.0
# How long keepers, and then an outside launcher, get to clean up before they are killed.
_GRACE_TO_CLEAN_UP = 1.0


class Terminated(KeyboardInterrupt):
    """Raised by the command's handler of SIGTERM, so that ranks get that in place of SIGINT."""


class Supervisor:
    def __init__(self, orders: Orders, outcome: Outcome, program: int | None) -> None:
        self._orders = orders
        self._outcome = outcome
        self._program = program
        self._keepers: dict[channel.Channel, set[int]] = {}
        self._relays: set[Relay] = set()
        self._child_ended = False

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Returns, or raises, only once the job's processes have ended."""
        _allow_descriptors(self._orders.size)
        with contextlib.ExitStack() as cleanup:
            self._events = cleanup.enter_context(selectors.DefaultSelector())
            self._listener = channel.listen(self._orders.job, self._orders.size)
            cleanup.enter_context(self._listener)
            self._events.register(self._listener, selectors.EVENT_READ, self._accept)
            cleanup.callback(self._close_connections)
            self._start(command, environment, cleanup)
            try:
                self._serve(lambda: self._outcome.failed_at + _GRACE_AFTER_FAILURE)
            except KeyboardInterrupt as interrupt:
                self._signal(signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
                self._serve_for(_GRACE_AFTER_SIGNAL)
                raise
            finally:
                self._stop()
        self._account_for_silent_ranks()

    def _start(
        self, command: Sequence[str], environment: Mapping[str, str], cleanup: contextlib.ExitStack
    ) -> None:
        with contextlib.ExitStack() as ours:
            out, err = self._pipe_to("stdout", ours), self._pipe_to("stderr", ours)
            # In a session of their own, the ranks get each Ctrl-C once, from here.
            self._child = subprocess.Popen(
                command,
                env=environment,
                stdin=None if self._orders.script else subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        cleanup.callback(self._kill_and_reap)
        ended = os.pidfd_open(self._child.pid)
        cleanup.callback(os.close, ended)
        self._events.register(ended, selectors.EVENT_READ, partial(self._on_child_end, ended))

    def _pipe_to(self, stream: Literal["stdout", "stderr"], closing: contextlib.ExitStack) -> int:
        read, write = os.pipe()
        closing.callback(os.close, write)
        self._relay(read, stream)
        return write

    def _relay(self, pipe: int, stream: Literal["stdout", "stderr"]) -> None:
        relay = Relay(pipe, stream, alone=self._orders.size == 1)
        self._relays.add(relay)
        self._events.register(relay, selectors.EVENT_READ, partial(self._on_output, relay))

    # Serving

    def _serve(self, deadline: Callable[[], float]) -> None:
        """Handles events until the child has ended, or until the deadline."""
        while not self._child_ended and (left := deadline() - time.monotonic()) > 0:
            for key, _ in self._events.select(None if left == math.inf else left):
                key.data()

    def _serve_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._serve(lambda: deadline)

    def _on_child_end(self, ended: int) -> None:
        self._events.unregister(ended)
        self._child_ended = True

    def _on_output(self, relay: Relay) -> None:
        if not relay.pump():
            self._events.unregister(relay)
            self._relays.remove(relay)
            relay.close()

    def _accept(self) -> None:
        try:
            keeper = channel.Channel(self._listener.accept()[0])
        except (BlockingIOError, PermissionError):
            return
        self._keepers[keeper] = set()
        keeper.socket.setblocking(False)
        self._events.register(keeper.socket, selectors.EVENT_READ, partial(self._hear, keeper))
        if self._program is not None:
            with contextlib.suppress(ConnectionError):
                keeper.send("program", [self._program])

    def _hear(self, keeper: channel.Channel) -> None:
        """Handles every message that is waiting."""
        try:
            while True:
                self._on_message(keeper, *keeper.receive())
        except BlockingIOError:
            pass
        except EOFError:
            self._events.unregister(keeper.socket)
            keeper.socket.close()
            for rank in sorted(self._keepers.pop(keeper) - self._outcome.ended):
                self._outcome.lost(rank, "was killed along with its parent", 128 + signal.SIGKILL)

    def _on_message(
        self, keeper: channel.Channel, message: dict[str, Any], descriptors: list[int]
    ) -> None:
        rank = message["rank"]
        try:
            match message["kind"]:
                case "output":
                    self._keepers[keeper].add(rank)
                    self._outcome.started.add(rank)
                    self._relay(descriptors.pop(), "stderr")
                    self._relay(descriptors.pop(), "stdout")
                case "joining":
                    self._outcome.joining(rank)
                case "finished":
                    self._outcome.finished(rank, descriptors[0] if descriptors else None)
                case "failed":
                    self._outcome.raised(descriptors[0])
                case "ended":
                    self._outcome.exited(rank, message["code"], message["when"])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    # Ending

    def _signal(self, number: int) -> None:
        # The child is not reaped before the very end, so its group's id cannot have been reused.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def _stop(self) -> None:
        """Asks keepers to kill and reap their ranks, then an outside launcher to give up."""
        if not self._child_ended:
            self._hear_all()
            for keeper in self._keepers:
                keeper.socket.shutdown(socket.SHUT_WR)
            self._serve_for(_GRACE_TO_CLEAN_UP)
        if not self._child_ended and self._orders.under_launcher:
            self._signal(signal.SIGTERM)
            self._serve_for(_GRACE_TO_CLEAN_UP)
        self._hear_all()

    def _hear_all(self) -> None:
        self._accept()
        for keeper in list(self._keepers):
            self._hear(keeper)

    def _kill_and_reap(self) -> None:
        if self._child.returncode is None and not self._ended_well():
            self._signal(signal.SIGKILL)
        self._child.wait()

    def _ended_well(self) -> bool:
        # Then the keeper has sent SIGTERM to what the ranks left, which may be cleaning up.
        return self._child_ended and len(self._outcome.ended) == self._orders.size

    def _close_connections(self) -> None:
        with contextlib.ExitStack() as each:
            for keeper in self._keepers:
                each.callback(keeper.socket.close)
            for relay in self._relays:
                each.callback(relay.close)

    def _account_for_silent_ranks(self) -> None:
        """A script's ranks on other hosts are known only by the launcher's status."""
        orders, outcome, code = self._orders, self._outcome, self._child.returncode
        silent = [rank for rank in range(orders.size) if rank not in outcome.ended]
        if orders.under_launcher and orders.script:
            unseen = [rank for rank in silent if rank not in outcome.started]
            if code and unseen:
                outcome.launcher_status = Failure.of_exit(unseen[0], code).status
            silent = [rank for rank in silent if rank in outcome.started]
        elif orders.under_launcher and not outcome.started and not outcome.ended:
            raise BackendUnavailable(
                f"the launcher of backend {orders.backend!r} ended with status {code} before any "
                "rank had started on this host; see what it printed"
            )
        for rank in silent:
            how = Failure.of_exit(rank, code)
            outcome.lost(rank, f"gave no result: the process that ran it {how.what}", how.status)


def _allow_descriptors(size: int) -> None:
    """Raises the soft limit if it is too low for each rank's two pipes and socket."""
    needed = 3 * size + 64
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise ValueError(f"{size} ranks need {needed} open files, and `ulimit -Hn` allows {hard}")
    if soft != resource.RLIM_INFINITY and needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
