"""A contender's ranks, kept alive from case to case, as the controller sees them."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender, confined

_PATIENCE = 120


class JobFailed(Exception):
    """A rank raised, died or did not answer. The job has been ended."""


class Job:
    """Starts the ranks and returns. The first ``ask`` waits for them."""

    def __init__(self, contender: Contender, ranks: int, quick: bool) -> None:
        self.contender, self.ranks, self.version, self.alive = contender, ranks, "", True
        self._connections: list[Connection] = []
        self._pidfds: list[int] = []
        self._temporary = tempfile.TemporaryDirectory(prefix="rmacore-bench-")
        folder = Path(self._temporary.name)
        # Ranks see this package and not its neighbours, so they import the installed rmacore.
        (folder / "benchmarks").symlink_to(Path(__file__).resolve().parent)
        (folder / "main.py").write_text("from benchmarks.rank import main\n\nmain()\n")
        self._listener = socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)
        self._log = folder / "log"
        script = [str(folder / "main.py"), str(folder), contender.library, contender.backend or "-"]
        with self._log.open("w") as log:
            self._launchers = [
                subprocess.Popen(
                    confined(ranks, command),
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                for command in contender.commands(ranks, script + ["--quick"] * quick)
            ]

    def ask(self, *order: object) -> list[Any]:
        """Each rank's answer to a method of ``rank.Orders``, or ``JobFailed``."""
        if not self.alive:
            raise JobFailed("its ranks ended after an earlier failure")
        try:
            self.wait_for_ranks()
            for connection in self._connections:
                connection.send(order)
            return self._answers()
        except (JobFailed, OSError, EOFError) as error:
            message = f"{error or 'a rank died'}\n{self._log.read_text()[-2000:]}".strip()
            self.close(patience=0)
            raise JobFailed(message) from None

    def wait_for_ranks(self) -> None:
        if self._connections:
            return
        deadline = time.monotonic() + _PATIENCE
        while len(self._connections) < self.ranks:
            if wait([self._listener], 0.2):
                self._connections.append(Connection(self._listener.accept()[0].detach()))
                self._pidfds.append(os.pidfd_open(self._connections[-1].recv()))
            elif time.monotonic() > deadline or any(p.poll() is not None for p in self._launchers):
                raise JobFailed("its ranks did not start")
        self.version = self._answers()[0]

    def _answers(self) -> list[Any]:
        answers, pending = {}, list(self._connections)
        while pending:
            ready: list[Any] = wait(pending, _PATIENCE)
            if not ready:
                raise JobFailed(f"no answer in {_PATIENCE} s")
            for connection in ready:
                outcome, rank, answer = connection.recv()
                if outcome == "failed":
                    raise JobFailed(answer)
                answers[rank] = answer
                pending.remove(connection)
        return [answers[rank] for rank in range(self.ranks)]

    def dismiss(self) -> None:
        """Tells the ranks to end, and does not wait."""
        while self._connections:
            with self._connections.pop() as connection, suppress(OSError):
                connection.send(None)

    def close(self, patience: float = 10) -> None:
        """Ends the job, by force after ``patience`` seconds."""
        self.alive = False
        self.dismiss()
        self._listener.close()
        for launcher in self._launchers:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(patience)
        while self._pidfds:
            pidfd = self._pidfds.pop()
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)
        for launcher in self._launchers:
            launcher.terminate()
            launcher.wait()
        self._temporary.cleanup()
