"""Each rank writes its events to a file of its own, and the launcher joins the files."""

import errno
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_HEADER = '{"displayTimeUnit": "ns", "traceEvents": ['
# A rank that is killed loses only what it has held back.
_MOST_HELD_EVENTS = 1000
_LONGEST_HOLD_NS = 100_000_000


class Recorder:
    """One rank's events. Any thread may add to them."""

    def __init__(self, folder: str, rank: int) -> None:
        self._path = Path(folder, f"{rank}.events")
        self._origin = int(Path(folder, "origin").read_text())
        self._rank = rank
        self._lock = threading.RLock()
        self._threads: set[int] = set()
        self._held: list[dict[str, Any]] = []
        self._written_at = 0
        self._add(ph="M", name="process_name", tid=0, args={"name": f"rank {rank}"})

    @contextmanager
    def span(self, category: str, name: str, **details: object) -> Iterator[None]:
        """Records the time that the calling thread spends in the block."""
        # The wall clock is the only one that ranks on several hosts share.
        began = time.time_ns()
        try:
            yield
        except BaseException as error:
            details["error"] = type(error).__name__
            raise
        finally:
            ended = time.time_ns()
            with self._lock:
                self._add(
                    ph="X",
                    cat=category,
                    name=name,
                    tid=self._thread(),
                    ts=(began - self._origin) / 1000,
                    dur=max(0, ended - began) / 1000,
                    args=details,
                )
                overdue = ended - self._written_at > _LONGEST_HOLD_NS
                if overdue or len(self._held) >= _MOST_HELD_EVENTS:
                    self.flush()

    def flush(self) -> None:
        with self._lock, self._path.open("a") as file:
            events, self._held = self._held, []
            file.writelines(json.dumps(event) + "\n" for event in events)
            self._written_at = time.time_ns()

    def _thread(self) -> int:
        tid = threading.get_native_id()
        if tid not in self._threads:
            self._threads.add(tid)
            name = threading.current_thread().name
            self._add(ph="M", name="thread_name", tid=tid, args={"name": name})
        return tid

    def _add(self, **event: object) -> None:
        self._held.append({"pid": self._rank, **event})


@contextmanager
def collecting(path: str) -> Iterator[str]:
    """Gives the folder for recorders, and writes what they left to ``path``, however the job ends.

    The folder is beside ``path``, where ranks on other hosts are likeliest to reach it.
    """
    beside = os.path.dirname(os.path.abspath(path))
    with tempfile.TemporaryDirectory(".parts", "trace-", beside) as name:
        folder = Path(name)
        (folder / "origin").write_text(str(time.time_ns()))
        try:
            yield name
        finally:
            # A job that could not start leaves an earlier trace as it is.
            if sys.exception() is None or any(folder.glob("*.events")):
                with open(path, "w") as trace:
                    _join_parts(folder, trace)


def check_destination(path: str) -> None:
    """Refuses a path at which writing a trace would fail, or destroy something else."""
    beside = os.path.dirname(os.path.abspath(path))
    if not os.path.isdir(beside):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if os.path.isfile(path) or os.path.isdir(path):
        with open(path, "r+", errors="replace") as file:
            if file.read(len(_HEADER)) not in ("", _HEADER):
                raise ValueError(
                    f"--trace would overwrite {path!r}, which is not a trace; "
                    "name the file to write first, as in --trace out.json"
                )


def _join_parts(folder: Path, trace: IO[str]) -> None:
    trace.write(_HEADER)
    separator = "\n"
    for part in sorted(folder.glob("*.events"), key=lambda part: int(part.stem)):
        with part.open() as lines:
            for line in lines:
                if line.endswith("\n"):  # A rank may have been killed in mid-line.
                    trace.write(separator + line[:-1])
                    separator = ",\n"
    trace.write("\n]}\n")
