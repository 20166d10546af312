"""The controller's side of a job: start its ranks, give them cases, and say what went wrong."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from rmacore._conformance import ranks
from rmacore._conformance.ranks import Case, Hello, JobSettings, save

# Starting may compile kernels, or wait for a launcher, however short the cases' limit is.
_START_TIMEOUT = 120.0
# After one rank has failed, how long the others have to report by themselves.
_GRACE = 0.2
_OUTPUT_TAIL = 8000


class JobFailed(Exception):
    """The ranks are gone. The message says what each was doing."""


class RunningJob:
    """Running ranks. Whatever raises ``JobFailed`` has ended them."""

    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings
        self._directory = Path(tempfile.mkdtemp(prefix="rmacore-"))
        self._connections: dict[int, Connection] = {}
        self._pids: dict[int, int] = {}
        self._output_seen = 0
        save(settings, self._directory / ranks.SETTINGS)
        launcher = [word.replace("{size}", str(settings.size)) for word in settings.launcher]
        command = [*launcher, sys.executable, "-P", "-m", __package__, str(self._directory)]

        with (
            socket.socket(socket.AF_UNIX) as listener,
            (self._directory / "output").open("ab") as output,
        ):
            try:
                # By path, since an abstract name is unknown to other network namespaces.
                listener.bind(str(self._directory / ranks.SOCKET))
                listener.listen(settings.size)
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                shutil.rmtree(self._directory)
                raise JobFailed(f"the ranks could not be started: {error}") from None
            try:
                self._greet(listener)
            except BaseException:
                self.kill()
                raise

    def run(self, case: Case) -> None:
        """Runs a case on a fresh team of these ranks."""
        self._send(case, is_last=False)
        deadline = time.monotonic() + self.settings.case_timeout
        reports: dict[int, str] = {}
        headline = ""
        running = {connection: rank for rank, connection in self._connections.items()}
        while running and (ready := wait(running, max(deadline - time.monotonic(), 0))):
            for connection in [connection for connection in running if connection in ready]:
                rank = running.pop(connection)
                try:
                    failure = connection.recv()
                except (EOFError, OSError):
                    self._connections.pop(rank).close()
                    headline = headline or f"rank {rank} ended in the middle of the case"
                    # At once, since the launcher is about to end the others.
                    self._signal(running.values(), ranks.DUMP_STACK)
                else:
                    reports[rank] = failure.traceback if failure else "passed\n"
                    if failure:
                        headline = headline or f"rank {rank}: {failure.summary}"
            if headline:
                deadline = min(deadline, time.monotonic() + _GRACE)
        if headline or running:
            raise self._failure(headline or self._hung(running.values()), reports)

    def finish(self, function: Callable[[Any], Any] = lambda team: None) -> Any:
        """Ends the job with ``function(team)``, and returns or raises what ``rma.run`` did."""
        self._send(Case(function, {}), is_last=True)
        try:
            status = self._process.wait(self.settings.case_timeout)
        except subprocess.TimeoutExpired:
            raise self._failure(self._hung(self._pids), {}) from None
        results = error = cause = None
        with contextlib.suppress(FileNotFoundError):
            results, error, cause = pickle.loads((self._directory / ranks.OUTCOME).read_bytes())
        if status and error is None:
            raise self._failure(f"the job ended with status {status}", {})
        self.kill()
        if error is not None:
            raise error from cause
        return results

    def kill(self) -> None:
        """Ends whatever is left of the job, and removes its directory."""
        # One by one, since a launcher may give its ranks process groups of their own.
        self._signal(self._pids, signal.SIGKILL)
        for ending in (signal.SIGTERM, signal.SIGKILL):
            if self._process.poll() is None:
                os.killpg(self._process.pid, ending)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
        while self._connections:
            self._connections.popitem()[1].close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _greet(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while len(self._pids) < self.settings.size:
            if wait([listener], 0.05):
                connection = Connection(listener.accept()[0].detach())
                try:
                    hello: Hello = connection.recv()
                except EOFError:
                    connection.close()
                    continue
                self._connections[hello.rank] = connection
                self._pids[hello.rank] = hello.pid
                self.capabilities = hello.capabilities
            elif self._process.poll() is not None or time.monotonic() > deadline:
                raise JobFailed(f"the ranks did not start\n{self._new_output()}")

    def _send(self, case: Case, is_last: bool) -> None:
        self._new_output()
        # In a file, so that sending cannot block on a rank that is not yet listening.
        save(case, self._directory / ranks.CASE)
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.send(is_last)

    def _signal(self, targets: Iterable[int], number: int) -> set[int]:
        """Signals the processes of those ranks that are alive, and returns their ids."""
        # A connection with nothing to read is still open, so its process id is not stale.
        pids = {
            self._pids[rank]
            for rank in targets
            if rank in self._connections and not self._connections[rank].poll()
        }
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    def _hung(self, stuck: Iterable[int]) -> str:
        return f"ranks {sorted(stuck)} did not finish within {self.settings.case_timeout:g} s"

    def _failure(self, headline: str, reports: dict[int, str]) -> JobFailed:
        """Ends the job, after asking for the stacks of the ranks that have not reported."""
        silent = [rank for rank in self._pids if rank not in reports]
        asked = self._signal([rank for rank in silent if not self._stack(rank)], ranks.DUMP_STACK)
        for _ in range(50):
            written = all(self._stack(rank) for rank in silent if self._pids[rank] in asked)
            # Also once they are there, since a stack is written in many pieces.
            time.sleep(0.04)
            if written:
                break
        if len(self._connections) < self.settings.size:
            # The launcher is about to say how the rank ended.
            self._signal(self._pids, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)

        # Ranks that fail alike, or are threads of one process, have the same to say.
        sayers = defaultdict(list)
        for rank in sorted(self._pids):
            sayers[reports.get(rank) or self._stack(rank) or "left no stack\n"].append(str(rank))
        text = "".join(f"\n--- rank {', '.join(who)} ---\n{said}" for said, who in sayers.items())
        if output := self._new_output():
            text += f"\n--- output ---\n{output}"
        self.kill()
        return JobFailed(f"{headline}\n{text}")

    def _stack(self, rank: int) -> str:
        return ranks.stack_file(self._directory, self._pids[rank]).read_text(errors="replace")

    def _new_output(self) -> str:
        with (self._directory / "output").open("rb") as output:
            output.seek(self._output_seen)
            new = output.read()
        self._output_seen += len(new)
        return new[-_OUTPUT_TAIL:].decode(errors="replace")
