"""Checks the device backend on this machine's GPUs: conformance, the examples, and a benchmark.

It needs a clone, rmacore installed with its "cuda" and "conformance" extras, and no network.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rmacore as rma

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("conformance", "examples", "benchmark")
EXAMPLES = ("heat.py", "fft3d.py", "mesh.py", "particles.py", "pic.py")
LIMIT_SECONDS = 3600


def count_gpus() -> int:
    """Raises ``BackendUnavailable`` if the backend cannot run."""

    def count(team: rma.Team) -> int:
        from cuda.bindings import driver

        return int(driver.cuDeviceGetCount()[1])

    return rma.run(count, 1, backend="device")[0]


def steps(part: str, gpus: int, quick: bool, folder: Path) -> Iterator[tuple[str, list[object]]]:
    """Each step's name, and its arguments to the ``rmacore`` command."""
    run = ["run", "--backend", "device", "-n"]
    if part == "conformance":
        suite = ["conformance", "device", "-q", *["--quick"] * quick]
        yield "the conformance suite", [*suite]
        yield "the backend's own cases", [*suite, *sorted(ROOT.glob("tests/device/*_cases.py"))]
    elif part == "examples":
        np.save(folder / "in.npy", np.random.default_rng(0).random((6, 10, 12)))
        arguments = {"fft3d.py": [folder / "in.npy", folder / "out.npy"]}
        for name in EXAMPLES:
            example = ROOT / "examples" / name
            yield name, [*run, 2 if quick else 4, example, *arguments.get(name, [])]
    else:
        # Ranks that share a GPU take turns on it, and their times would say nothing.
        for size in sorted({1, min(gpus, 2), 1 if quick else gpus}):
            benchmark = [*run, size, ROOT / "benchmarks/gpu.py", *["--quick"] * quick]
            yield f"the benchmark on {size} GPU(s)", benchmark


def passes(arguments: list[object], folder: Path) -> bool:
    command = [sys.executable, "-m", "rmacore", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            return process.wait(LIMIT_SECONDS) == 0
        except subprocess.TimeoutExpired:
            process.terminate()
            return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer cases, and tiny data")
    parser.add_argument("--only", action="append", choices=PARTS, help="this part (repeatable)")
    options = parser.parse_args()
    try:
        gpus = count_gpus()
    except rma.BackendUnavailable as error:
        parser.exit(2, f"{error}\n")
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for part in options.only or PARTS:
            for name, arguments in steps(part, gpus, options.quick, Path(folder)):
                print(f"\n== {name}", flush=True)
                outcomes[name] = passes(arguments, Path(folder))
    print()
    for name, passed in outcomes.items():
        print(f"{'passed' if passed else 'FAILED'}: {name}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
