"""The command. It fails if a result is wrong or a job breaks, never for a missed target."""

from __future__ import annotations

import argparse
import fnmatch
import json
import math
import os
import platform
import re
import shutil
import signal
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import (
    blocks_planning,
    collectives_planning,
    planning,
    programs,
    report,
    scale,
    tensors_planning,
)
from benchmarks.case import Setting
from benchmarks.catalogue import all_cases
from benchmarks.contenders import Contender, contenders
from benchmarks.measure import Arena, Effort
from benchmarks.results import Result

# These have no peers, and give tables of their own.
_PLANNING = {
    "planning/layouts": planning.measure,
    "planning/blocks": blocks_planning.measure,
    "planning/scale": scale.measure,
    "planning/collectives": collectives_planning.measure,
    "planning/tensors": tensors_planning.measure,
}


def _python(path: str) -> str:
    found = shutil.which(path)
    if found is None:
        raise argparse.ArgumentTypeError(f"{path} is not a program")
    # Following the link would lead out of the virtual environment.
    return os.path.abspath(found)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    environment: dict[str, Any] = {"type": _python, "metavar": "PYTHON"}
    add("--mpich", **environment, help="a Python with rmacore, mpi4py and MPICH")
    add("--openmpi", **environment, help="a Python with rmacore, mpi4py and Open MPI")
    add("--torch", **environment, help="a Python with PyTorch, to add DTensor and gloo as peers")
    add("--only", action="append", metavar="PATTERN", help="such as halo, halo/16 or '*/face-*'")
    add("--list", action="store_true", help="name the cases, and run none")
    add("--backends", help="default: shm,mpi; on two hosts mpi,mpi:rma,mpi:messages,ucx")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--fast-link", action="store_true", help="only mpi:messages on one host")
    where("--two-hosts", action="store_true", help="between two network namespaces; needs root")
    add("--quick", action="store_true", help="a smoke test on small data: ignore its figures")
    add("--rounds", type=int, help="samples of each method (default: 5 to 15, in about 2.5 s)")
    add("--json", type=Path, metavar="FILE", help="write every sample here")
    add("--plots", type=Path, metavar="DIR", help="draw SVG plots here; needs Matplotlib")
    return parser


def _progress(place: str, activity: str) -> None:
    if sys.stderr.isatty():
        line = f"{place}: {activity}" if activity else ""
        sys.stderr.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()


def _machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    quick, two_hosts = options.quick, options.two_hosts

    def chosen(name: str) -> bool:
        patterns = options.only or ["*"]
        return any(fnmatch.fnmatch(n, p) for p in patterns for n in (name, name.partition("/")[0]))

    given = {"MPICH": options.mpich, "Open MPI": options.openmpi}
    mpis = {name: python for name, python in given.items() if python}
    backends = options.backends or ("mpi,mpi:rma,mpi:messages,ucx" if two_hosts else "shm,mpi")
    entered = contenders(mpis, options.torch, backends.split(","), two_hosts)
    settings: dict[Setting, list[Contender]] = {}
    if not options.fast_link:
        settings["two hosts" if two_hosts else "mapped"] = entered
    if not two_hosts and (mpis or options.fast_link or options.list):
        settings["fast link"] = contenders(mpis, None, ["mpi:messages"], two_hosts=False)
    named = [case for case in all_cases(quick) if chosen(case.name)]
    cases = [(case, setting) for setting in settings for case in named if case.runs_in(setting)]
    wholes = [p for p in programs.all_programs() if chosen(p.name) and "mapped" in settings]
    plans = [name for name in _PLANNING if chosen(name) and "mapped" in settings]
    if options.list:
        lines = [f"{case.name:32}{setting:11}{case.title}" for case, setting in cases]
        lines += [f"{program.name:43}{program.title}" for program in wholes]
        print(*lines, *plans, sep="\n")
        return 0
    if not (cases or wholes or plans):
        parser.error("no case matches --only: --list names them")
    if "mapped" not in settings and not mpis:
        parser.error("--fast-link and --two-hosts need --mpich or --openmpi")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.plots:
        from benchmarks import plots  # Before the long wait, in case Matplotlib is missing.
    rounds, budget = options.rounds or (1 if quick else 15), math.inf if options.rounds else 2.5
    effort = Effort(quick, rounds, 0.001 if quick else 0.02, budget)

    results: list[Result] = []
    began = time.monotonic()

    def place(name: str) -> str:
        elapsed = time.monotonic() - began
        return f"[{len(results) + 1}/{len(cases) + len(wholes)}, {elapsed:.0f} s] {name}"

    def show(result: Result) -> None:
        _progress("", "")
        print(place(report.in_full(result)), end="\n\n", flush=True)
        results.append(result)

    # A time limit from outside must end the ranks too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with closing(Arena(effort)) as arena:
        for case, setting in cases:
            progress = partial(_progress, place(case.name))
            show(arena.measure(case, setting, settings[setting], progress))
    for program in wholes:
        show(programs.measure(program, entered, effort, partial(_progress, place(program.name))))
    tables = {name: _PLANNING[name](quick) for name in plans}
    for name, rows in tables.items():
        print(name, report.table(rows), sep="\n\n", end="\n\n")
    # The whole programs came last, and belong with the mapped cases.
    print(report.summary(sorted(results, key=lambda result: result.setting != "mapped")))
    if quick:
        print("\nThis was a smoke test, with one short sample on small data: ignore its figures.")

    if options.json:
        record = {
            "machine": _machine(),
            "versions": sorted(filter(None, arena.versions)),
            "quick": quick,
            "two_hosts": two_hosts,
            "cases": [result.as_json() for result in results],
            **tables,
        }
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(record, indent=1, default=str) + "\n")
    if options.plots:
        plots.draw(results, options.plots, "two-hosts-" if two_hosts else "")
    failed = [result.name for result in results if any(t.error for t in result.timings)]
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
