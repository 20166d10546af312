"""Checks the device backend on this machine's GPUs in under nine minutes, most telling first.

It needs a clone, rmacore installed with its "conformance" extra and "cuda" or "cuda12", and no
network. Each step has its own time limit, and writes STEP.log in the folder as it goes.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
CASES = ROOT / "tests" / "device"
# Each step's limit in seconds. With the grace of each they come to under nine minutes.
LIMITS = {
    "versions": 20,
    "smoke": 45,
    "benchmark": 90,
    "cases": 100,
    "waits": 50,
    "pytorch": 45,
    "conformance": 110,
    "failures": 40,
}
GRACE_SECONDS, CASE_SECONDS = 3, 20
PACKAGES = ("rmacore", "numpy", "cupy", "cuda-", "nvidia-cuda", "torch")
ATTRIBUTES = (
    *("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"),
    *("CAN_USE_64_BIT_STREAM_MEM_OPS", "CAN_USE_STREAM_WAIT_VALUE_NOR", "CAN_FLUSH_REMOTE_WRITES"),
    *("HOST_NATIVE_ATOMIC_SUPPORTED", "KERNEL_EXEC_TIMEOUT", "COMPUTE_MODE", "MPS_ENABLED"),
)
SAMPLE = ("kernels", "flags", "values", "streams", "ordering", "halo", "reshard", "atomics")
EXAMPLES = ("fft3d.py", "mesh.py", "particles.py", "pic.py")
# A pytest plugin. Without it, tracebacks come only at the end, which a killed run never reaches.
AT_ONCE = """
def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\\n{report.longreprtext}", flush=True)
"""

Command = list[object]


def describe() -> None:
    """Prints the versions, and what each GPU can do."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for name, version in sorted({(d.name, d.version) for d in importlib.metadata.distributions()}):
        if name.startswith(PACKAGES):
            print(name, version)
    print(*(f"{name}={text}" for name, text in os.environ.items() if name.startswith("CUDA_")))

    from rmacore_device import rmacore_backend

    rmacore_backend().probe(None)
    from cuda.bindings import driver

    print("driver", driver.cuDriverGetVersion()[1])
    gpus = range(driver.cuDeviceGetCount()[1])
    atomics = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    for gpu in gpus:
        print(f"GPU {gpu}:", driver.cuDeviceGetName(256, gpu)[1].split(b"\0")[0].decode())
        for name in ATTRIBUTES:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            error, value = driver.cuDeviceGetAttribute(code, gpu)
            print(f"  {name}: {error.name if error else value}")
        peers = [p for p in gpus if p != gpu and driver.cuDeviceCanAccessPeer(gpu, p)[1]]
        atomic = [p for p in peers if driver.cuDeviceGetP2PAttribute(atomics, gpu, p)[1]]
        print(f"  peer access to {peers}, with atomics to {atomic}")


def count_gpus() -> int:
    from cuda.bindings import driver

    return 0 if driver.cuInit(0)[0] else int(driver.cuDeviceGetCount()[1])


def benchmark(quick: bool) -> None:
    """Ranks that share a GPU take turns on it, so only their signal is timed."""
    gpus, program = count_gpus(), [ROOT / "benchmarks/gpu.py", *["--quick"] * quick]
    sizes = sorted({min(gpus, 2), 1 if quick else gpus} - {0, 1})
    jobs = ranks(1, *program), ranks(2, *program, "--one-gpu"), *(ranks(n, *program) for n in sizes)
    failures = sum(subprocess.run(python(job)).returncode != 0 for job in jobs)
    raise SystemExit(failures)


def python(command: Command) -> list[str]:
    return [sys.executable, *map(str, command)]


def ranks(size: int, *program: object) -> Command:
    return ["-m", "rmacore", "run", "--backend", "device", "-n", size, *program]


def cases(*chosen: object, only: str = "") -> Command:
    reporting = "-v", "-p", "at_once", "--tb=short", "--case-timeout", CASE_SECONDS
    return ["-m", "rmacore", "conformance", "device", "-n", 2, *reporting, *chosen, "-k", only]


def commands(step: str, quick: bool) -> Iterator[Command]:
    """Each is the arguments of a Python. What can hang in the driver is in a process of its own."""
    streams, examples = CASES / "stream_cases.py", ROOT / "examples"
    if step in ("versions", "benchmark"):
        yield [Path(__file__).resolve(), f"--{step}-alone", *["--quick"] * quick]
    elif step == "smoke":
        yield ranks(1, examples / "heat.py", "--size", 16, "--steps", 5)
        yield ranks(2, examples / "heat.py", "--size", 16, "--steps", 5)
        yield ranks(2, examples / "fused_ring.py")
    elif step == "cases":
        files = streams, CASES / "kernel_cases.py", CASES / "driver_cases.py"
        yield cases(*files, only="one_launch or ragged or gpu_index" * quick)
    elif step == "waits":
        waiting = "every_plan or within_a_kernel" + " or any_order or expire or header" * (
            not quick
        )
        for mode in "kernel", "memop":  # The step before ran "auto".
            yield cases(streams, "--option", f"waits={mode}", only=waiting)
    elif step == "pytorch":
        if importlib.util.find_spec("torch"):
            yield cases(CASES / "torch_cases.py")
    elif step == "conformance":
        yield cases("--quick", *(f"test_{name}.py" for name in SAMPLE[: 1 if quick else None]))
        yield ["-c", "import numpy; numpy.save('in.npy', numpy.arange(720.).reshape(6, 10, 12))"]
        for name in EXAMPLES:
            yield ranks(2, examples / name, *["in.npy", "out.npy"] * (name == "fft3d.py"))
    else:
        yield cases("--quick", "test_failure.py", only="dies" * quick)


def run(command: Command, deadline: float, log: TextIO, scratch: str) -> str:
    """Runs a command in a process group of its own, which is ended at the deadline."""
    print("$", shlex.join(python(command)), file=log, flush=True)
    with subprocess.Popen(
        python(command),
        cwd=scratch,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        process_group=0,
    ) as process:
        try:
            return "FAILED" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL) * (process.poll() is None):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(GRACE_SECONDS / 2)
            # Do not wait for a process that is stuck in the driver.
            process.returncode = process.returncode or 0


def check(step: str, limit: float, quick: bool, folder: Path, scratch: str) -> str:
    """Runs a step, and returns its outcome."""
    began, outcomes = time.monotonic(), []
    with open(folder / f"{step}.log", "w") as log:
        for command in commands(step, quick):
            outcomes.append(run(command, began + limit, log, scratch))
            if outcomes[-1] == "TIMED OUT":
                break
        outcome = min(outcomes, default="skipped")  # Capitals come first.
        verdict = f"{outcome}: {step} ({time.monotonic() - began:.0f} s of {limit:g})"
        print(verdict, file=log)
    print(verdict, flush=True)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path("gpu-check"), help="for the logs")
    add("--only", action="append", choices=LIMITS, help="this step (repeatable)")
    add("--limit", type=float, metavar="SECONDS", help="for each step, in place of its own")
    add("--quick", action="store_true", help="few cases and tiny data, to try the check itself")
    for step in "versions", "benchmark":
        add(f"--{step}-alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.versions_alone or options.benchmark_alone:
        describe() if options.versions_alone else benchmark(options.quick)
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.folder.mkdir(parents=True, exist_ok=True)
    outcomes = set()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "at_once.py").write_text(AT_ONCE)
        for step in (step for step in LIMITS if step in (options.only or LIMITS)):
            limit = options.limit or LIMITS[step]
            outcomes.add(outcome := check(step, limit, options.quick, options.folder, scratch))
            if step in ("versions", "benchmark"):
                print((options.folder / f"{step}.log").read_text().rsplit("\n", 2)[0], flush=True)
            if (step, outcome) == ("versions", "FAILED"):
                return 2
    return 0 if outcomes <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    raise SystemExit(main())
