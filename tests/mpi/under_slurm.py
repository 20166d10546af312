"""A real Slurm of one node. pytest takes this file only when it is named, inside one-slurm-node."""

import os
from pathlib import Path

import numpy as np
import pytest

from rmacore_mpi import _library

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
# It starts processes of its own, so no launcher can spread it.
NOT_FOR_MPI = {"reshard_weights.py"}
RIGHT, WRONG = ("pmix", "pmi2") if _library.vendor() == "Open MPI" else ("pmi2", "pmix")
SRUN = "srun", f"--mpi={RIGHT}", "-K"
HELLO = "import rmacore; team = rmacore.init(); print('team:', team.backend, team.size)"

CHECKPOINTING = """
    import os, signal, time, rmacore as rma

    team, asked = rma.init(), []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    team.barrier()
    print(os.environ["SLURM_JOB_ID"], flush=True)
    while not asked:
        time.sleep(0.01)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    open(f"checkpoint {team.rank} of {team.allreduce(1)}", "w").close()
"""


@pytest.fixture
def hello(shell):
    return *shell.python, shell.write("hello.py", HELLO)


@pytest.mark.parametrize("name", sorted({p.name for p in EXAMPLES.glob("*.py")} - NOT_FOR_MPI))
def test_an_example_runs_unchanged(shell, name):
    arguments = []
    if name == "fft3d.py":
        np.save(shell.folder / "in.npy", np.ones((6, 5, 7)))
        arguments = ["in.npy", "out.npy"]
    shell.output(*SRUN, "-n", 2, *shell.python, EXAMPLES / name, *arguments)


def test_the_tasks_of_a_step_are_a_team_and_one_task_needs_no_mpi(shell, hello):
    assert shell.output(*SRUN, "-n", 2, *hello) == "team: mpi 2\n" * 2
    assert shell.output(*SRUN, "-n", 1, *hello) == "team: shm 1\n"


def test_python_in_an_interactive_shell_is_alone(shell, hello):
    screen, terminal = os.openpty()
    with open(screen, "r+b", buffering=0) as keyboard, open(terminal, "wb"):
        ends = {"stdin": terminal, "stdout": terminal}
        srun = shell.start("srun", f"--mpi={RIGHT}", "-n", 2, "--pty", "bash", "--norc", **ends)
        shell.read_until(screen, b"# ")
        keyboard.write(" ".join(hello).encode() + b"\n")
        shell.read_until(screen, b"team: shm 1")
        keyboard.write(b"exit\n")
        shell.finish(srun)


def test_a_driver_starts_jobs_of_its_own(shell, hello):
    script = """
    import os, subprocess, sys, rmacore as rma

    print(rma.init().size, rma.run(lambda team: team.size, 2, backend="mpi"), flush=True)
    subprocess.run(sys.argv[1:], check=True, env={**os.environ, "SLURM_OVERLAP": "1"})
    """
    driver = *shell.python, shell.write("driver.py", script), *shell.mpiexec(2), *hello
    out = shell.output(*SRUN, "-n", 1, "-c", 2, *driver)
    assert out == "1 [2, 2]\n" + "team: mpi 2\n" * 2


def test_the_wrong_process_interface_gets_the_right_one_named(shell, hello):
    done = shell.run("srun", f"--mpi={WRONG}", "-n", 2, *hello)
    assert done.returncode != 0
    assert f"srun --mpi={RIGHT}" in done.stderr


def test_a_failing_task_ends_the_step(shell):
    script = "import rmacore; team = rmacore.init(); team.rank and exit(3); team.flag().wait(1)"
    assert shell.run("srun", f"--mpi={RIGHT}", "-n", 2, *shell.python, "-c", script).returncode


@pytest.mark.parametrize("backend", ["shm", "mpi", None])
def test_scancel_with_a_signal_makes_every_rank_save(shell, backend):
    launcher = "-n", 1, "-c", 2, *shell.rmacore, "run", "--backend", backend
    start = launcher if backend else ("-n", 2, *shell.python)
    step = shell.start(*SRUN, *start, shell.write("job.py", CHECKPOINTING))
    job, _ = shell.read_lines(step, 2)
    shell.output("scancel", "--signal=USR1", job)
    done = shell.finish(step)
    assert done.returncode == 0, done.stderr
    assert len(list(shell.folder.glob("checkpoint ? of 2"))) == 2
