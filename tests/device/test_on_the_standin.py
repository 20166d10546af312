"""The backend's own cases on each kind of machine, and the command that checks a real GPU."""

import runpy
import signal
import time
from pathlib import Path

import pytest
import standin

HERE = Path(__file__).parent
CHECK = HERE.parents[1] / "benchmarks/gpu_check.py"
ALL = HERE / "stream_cases.py", HERE / "kernel_cases.py"
# What the machine offers changes only how streams wait, and how atomics take turns.
WAITS = *ALL, "-k", "schedule or plan or its_turn or atomics or expired"


@pytest.mark.parametrize(
    ("machine", "cases"),
    [
        ({}, (*ALL, HERE / "driver_cases.py")),
        ({"one_queue": True, "gpus": 1, "lacks": ["mps"]}, ALL[:1]),
        ({"lacks": ["atomics", "memops"]}, WAITS),
        ({"flush": True}, (ALL[0], "-k", "every_plan or any_order")),
    ],
    ids=["a GPU each", "one GPU and one queue", "the least that works", "with a flush"],
)
def test_the_backends_own_cases(shell, machine, cases):
    command = *shell.rmacore, "conformance", "device", "-n", 2, "-q", *cases
    assert " passed" in shell.output(*command, env=standin.environment(**machine), limit=300)


def test_the_whole_gpu_check_in_its_short_form(shell):
    limits = runpy.run_path(str(CHECK))["LIMITS"]
    command = *shell.python, CHECK, "logs", "--quick", "--limit", 200
    done = shell.run(*command, env=standin.environment(torch=True), limit=600)
    logs = {path.stem: path.read_text() for path in (shell.folder / "logs").iterdir()}
    assert done.returncode == 0, "\n".join([done.stdout, done.stderr, *logs.values()])
    passed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("passed:")]
    assert (passed, sorted(logs)) == (list(limits), sorted(limits))
    assert "2 rank(s) sharing a GPU, on: stand-in driver, not a GPU" in logs["benchmark"]
    assert "CAN_FLUSH_REMOTE_WRITES: 0" in logs["versions"]


def test_the_gpu_check_fits_in_nine_minutes_and_eight_files():
    check = runpy.run_path(str(CHECK))
    assert len(check["LIMITS"]) <= 8
    assert sum(limit + check["GRACE_SECONDS"] for limit in check["LIMITS"].values()) < 9 * 60


def test_a_step_ends_at_its_limit_and_the_next_one_runs(shell):
    arguments = "logs", "--only", "smoke", "--only", "cases", "--limit", 0.2
    done = shell.run(*shell.python, CHECK, *arguments, env=standin.environment())
    assert (done.returncode, done.stdout.count("TIMED OUT")) == (1, 2)
    assert not shell.leftovers()


def test_a_killed_check_has_saved_its_tracebacks(shell):
    check = shell.write("clone/benchmarks/gpu_check.py", CHECK.read_text())
    cases = """
        import time

        def test_wrong():
            assert "saved" == "lost"

        def test_hangs():
            time.sleep(5)
    """
    shell.write("clone/tests/device/torch_cases.py", cases)
    arguments, log = ("logs", "--only", "pytorch"), shell.folder / "logs/pytorch.log"
    process = shell.start(*shell.python, check, *arguments, env=standin.environment(torch=True))
    while process.poll() is None and not (log.exists() and "test_hangs" in log.read_text()):
        time.sleep(0.02)
    seen = log.read_text()
    process.send_signal(signal.SIGTERM)
    shell.finish(process)
    assert "assert 'saved' == 'lost'" in seen.partition("test_hangs")[0]


def test_a_benchmark_that_fails_keeps_its_figures_and_the_next_one_runs(shell):
    check = shell.write("clone/benchmarks/gpu_check.py", CHECK.read_text())
    program = CHECK.with_name("gpu.py").read_text()
    shell.write("clone/benchmarks/gpu.py", program.replace("put, slab_reshard,", "put, None,"))
    arguments = "logs", "--only", "benchmark", "--quick"
    done = shell.run(*shell.python, check, *arguments, env=standin.environment(gpus=1), limit=120)
    assert done.returncode == 1
    assert "| contiguous put" in done.stdout
    assert "| a signal round 2" in done.stdout


def test_the_hosts_time_is_measured_on_a_driver_that_does_nothing(shell):
    command = *shell.python, CHECK.with_name("gpu.py"), "--quick", "--idle-driver"
    assert "time for a queued put" in shell.output(*command, env=standin.environment())
