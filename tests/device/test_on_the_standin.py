"""The backend's own cases on each kind of machine, and the command that checks a real GPU."""

from pathlib import Path

import pytest
import standin

HERE = Path(__file__).parent
ALL = HERE / "stream_cases.py", HERE / "kernel_cases.py"
# What the machine offers changes only how streams wait, and how atomics take turns.
WAITS = *ALL, "-k", "schedule or plan or its_turn or atomics or expired"


@pytest.mark.parametrize(
    ("machine", "cases"),
    [
        ({}, ALL),
        ({"one_queue": True, "gpus": 1, "lacks": ["mps", "flush"]}, ALL[:1]),
        ({"lacks": ["atomics", "flush", "memops"]}, WAITS),
    ],
    ids=["a GPU each", "one GPU and one queue", "the least that works"],
)
def test_the_backends_own_cases(shell, machine, cases):
    command = *shell.rmacore, "conformance", "device", "-n", 2, "-q", *cases
    assert " passed" in shell.output(*command, env=standin.environment(**machine), limit=300)


def test_the_gpu_check_runs_the_examples_and_the_benchmark(shell):
    check = HERE.parent.parent / "benchmarks/gpu_check.py"
    arguments = "--quick", "--only", "examples", "--only", "benchmark"
    output = shell.output(*shell.python, check, *arguments, env=standin.environment(), limit=300)
    for step in "heat.py", "fft3d.py", "mesh.py", "the benchmark on 2 GPU(s)":
        assert f"passed: {step}" in output
    assert "on: stand-in driver, not a GPU" in output
