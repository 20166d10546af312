"""Empty programs, from the launcher's start to its end."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import Contender
from benchmarks.measure import Effort
from benchmarks.results import Result, Timing

_LEAST_ROUNDS, _ROUNDS = 3, 5
_PATIENCE = 120
_RUN = "import rmacore; assert rmacore.run(lambda t: t.rank, 4, backend={!r}) == [0, 1, 2, 3]"


class Program(NamedTuple):
    """An empty job."""

    name: str
    title: str
    is_script: bool = False
    """Whether the empty job is a script on 2 ranks, and not ``rma.run`` on 4."""
    must: float | None = None
    within: float | None = None

    def command(self, contender: Contender) -> list[str] | None:
        if contender.library == "torch":
            return None
        if contender.library == "mpi4py":
            ranks = 2 if self.is_script else 4
            return contender.commands(ranks, ["-c", "import numpy, mpi4py.MPI"])[0]
        if self.is_script:  # The target is for rmacore's own launcher.
            return None if contender.mpi else contender.commands(2, ["empty.py"])[0]
        return [contender.python, "-c", _RUN.format(contender.backend)]


def all_programs() -> list[Program]:
    return [
        Program(
            "program/script",
            "An empty script on 2 ranks, from start to end",
            is_script=True,
            must=0.9,
        ),
        Program("program/start", "Python, with rma.run of 4 ranks, from start to end", within=1.0),
    ]


def measure(
    program: Program,
    contenders: Sequence[Contender],
    effort: Effort,
    progress: Callable[[str], None],
) -> Result:
    result = Result(program.name, program.title, must=program.must, within=program.within)
    commands = []
    for contender in contenders:
        if command := program.command(contender):
            commands.append(command)
            ours = contender.library == "rmacore"
            result.timings.append(
                Timing(contender.name, "whole run", "rmacore" if ours else "peer")
            )
    rounds = effort.rounds if program.is_script else min(effort.rounds, _ROUNDS)
    with tempfile.TemporaryDirectory(prefix="rmacore-bench-") as folder:
        Path(folder, "empty.py").write_text("import numpy, rmacore\n\nrmacore.init()\n")
        deadline = time.monotonic() + effort.budget
        for number in range(rounds):
            if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
                break
            progress(f"round {number + 1} of {rounds}")
            for timing, command in zip(result.timings, commands, strict=True):
                if not timing.error:
                    _run(command, folder, timing)
    return result


def _run(command: list[str], folder: str, timing: Timing) -> None:
    limited, start = ["timeout", "-k", "5", str(_PATIENCE), *command], time.perf_counter()
    done = subprocess.run(
        limited, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    timing.seconds.append(time.perf_counter() - start)
    if done.returncode:
        timing.error = f"exit status {done.returncode}\n{(done.stdout + done.stderr)[-2000:]}"
