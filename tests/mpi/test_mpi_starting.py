"""Starting and embedding, as a user would."""

import os
import sys

import pytest

import rmacore as rma
from rmacore_mpi import _library

pytest.importorskip("mpi4py")

RING = """
    def ring(team):
        window, arrived = team.window(1, "i8"), team.flag()
        window.at((team.rank + 1) % team.size).put(team.rank, flag=arrived)
        arrived.wait(1, timeout=30)
        assert window.local[0] == (team.rank - 1) % team.size
"""


def test_run_is_silent_with_more_ranks_than_cores(capfd):
    def main(team):
        team.window(0, "f8")
        return team.backend, team.allreduce(team.rank)

    size = min(len(os.sched_getaffinity(0)) + 1, 8)
    results = rma.run(main, size, backend="mpi:rma", timeout=30)
    assert results == [("mpi:rma", sum(range(size)))] * size
    assert capfd.readouterr() == ("", "")


def test_the_command_passes_launcher_arguments(shell):
    script = shell.write("job.py", "import os, rmacore; rmacore.init(); print(os.getcwd())")
    (shell.folder / "there").mkdir()
    arguments = "--backend", "mpi", "--launcher-args=-wdir there"
    done = shell.run(*shell.rmacore, "run", *arguments, script)
    assert (done.stdout, done.stderr) == (f"{shell.folder}/there\n" * 2, "")


def test_plain_mpiexec_is_silent_and_closes_what_is_left_open(shell):
    script = (
        RING
        + """
    import rmacore as rma
    team = rma.init()
    assert (team.backend, team.size, team.capabilities.async_progress) == ("mpi", 2, True)
    ring(team)
    ring(rma.init(options={"ranks_per_node": 1}))
    ring(rma.init("mpi:rma"))
    """
    )
    done = shell.run(*shell.mpiexec(2), *shell.python, shell.write("job.py", script))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_teams_on_the_applications_communicators(shell):
    script = (
        RING
        + """
    import mpi4py
    mpi4py.rc.initialize = False
    import pytest, rmacore as rma
    from mpi4py import MPI

    MPI.Init_thread(MPI.THREAD_SERIALIZED)
    world = MPI.COMM_WORLD
    anything = world.irecv()
    backwards = world.Split(world.rank > 0, -world.rank)
    teams = [rma.init(name, comm=backwards) for name in ("mpi", "mpi:messages")]
    assert teams[0].rank == backwards.rank
    backwards.Free()
    for team in teams:
        ring(team)
        team.close()
    assert not anything.Test()
    world.Barrier()
    world.send("own", (world.rank + 1) % 3)
    assert anything.wait() == "own"

    with pytest.raises(TypeError, match="intracommunicator"):
        rma.init(comm="world")
    with pytest.raises(ValueError, match="COMM_NULL"):
        rma.init(comm=MPI.COMM_NULL)
    with pytest.raises(rma.MismatchError, match="disagree on the mpi backend's staging"):
        rma.init(comm=world, options={"staging": 4096 + world.rank})
    with pytest.raises(rma.BackendUnavailable, match="MPI_THREAD_MULTIPLE"):
        rma.init(comm=world, options={"progress_thread": True})
    with pytest.raises(rma.BackendUnavailable, match="'shm' cannot join an MPI communicator"):
        rma.init("shm" if world.rank == 1 else "mpi", comm=world)
    with pytest.raises(ValueError, match="'shm' has no option 'staging'"):
        rma.init("shm" if world.rank == 1 else "mpi", comm=world, options={"staging": 4096})

    left_open = rma.init("mpi:rma", comm=world)
    ring(left_open)
    assert not MPI.Is_finalized()
    MPI.Finalize()
    with pytest.raises(rma.ClosedError):
        left_open.barrier()
    """
    )
    done = shell.run(*shell.mpiexec(3), *shell.python, shell.write("job.py", script))
    assert done.returncode == 0, done.stderr


def test_a_wait_on_one_node_keeps_the_applications_messages_moving(shell):
    script = """
    import numpy as np, rmacore as rma
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    team = rma.init(comm=world, timeout=20)
    data = np.zeros(1 << 20)
    if team.rank == 0:
        request = world.Irecv(data, 1)
        team.barrier()
        team.barrier()
        request.Wait()
    else:
        team.barrier()
        world.Ssend(data, 0)
        team.barrier()
    """
    shell.output(*shell.mpiexec(2), *shell.python, shell.write("job.py", script))


def test_without_a_library_the_error_says_how_to_get_one(shell):
    code = "import rmacore; rmacore.init('mpi')"
    done = shell.run(*shell.python, "-c", code, env={"MPI4PY_LIBMPI": "no-such-library.so"})
    assert "BackendUnavailable: mpi4py cannot load an MPI library" in done.stderr
    assert "pip install mpich" in done.stderr


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [
        ({"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, "--mpi="),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}, "own mpiexec"),
    ],
)
def test_a_launcher_that_the_library_does_not_hear_is_named(shell, environment, remedy):
    done = shell.run(*shell.python, "-c", "import rmacore; rmacore.init()", env=environment)
    assert "The launcher belongs to another MPI" in done.stderr
    assert remedy in done.stderr


def test_another_librarys_mpiexec_is_not_used(shell, monkeypatch):
    other = "HYDRA build details" if _library.vendor() == "Open MPI" else "mpirun (Open MPI) 5"
    os.chmod(shell.write("bin/mpiexec", f"#!/bin/sh\necho '{other}'\n"), 0o700)
    monkeypatch.setattr(sys, "prefix", str(shell.folder))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(rma.BackendUnavailable, match="belongs to another MPI"):
        rma.run(print, 2, backend="mpi")


def test_processes_cannot_join_by_name():
    with pytest.raises(rma.BackendUnavailable, match="cannot join processes by name"):
        rma.init("mpi", name="job", rank=0, size=2)


@pytest.mark.parametrize("outer", ["srun", "mpiexec"])
def test_a_driver_that_is_a_rank_can_start_a_job_of_its_own(shell, outer):
    hello = shell.write("hello.py", "import rmacore; print(rmacore.init().size)")
    script = """
    import subprocess, sys, rmacore as rma

    rma.init()
    subprocess.run([sys.executable, sys.argv[-1]], check=True)
    subprocess.run(sys.argv[1:], check=True)
    """
    driver = (
        *shell.python,
        shell.write("driver.py", script),
        *shell.mpiexec(2),
        *shell.python,
        hello,
    )
    if outer == "srun":
        step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}
        assert sorted(shell.output(*driver, env=step).split()) == ["1", "2", "2"]
    elif _library.vendor() == "Open MPI":
        pytest.skip("Open MPI's mpiexec does not run inside itself")
    else:
        assert sorted(shell.output(*shell.mpiexec(2), *driver).split()) == list("112222")


def test_an_early_failure_ends_a_job_that_a_rank_has_started(shell):
    early = """
        import os, rmacore as rma
        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            exit(3)
        rma.init()
    """
    inner = [*shell.mpiexec(2), *shell.python, shell.write("early.py", early)]
    driver = shell.write("driver.py", f"import subprocess; exit(subprocess.call({inner}))")
    assert shell.run(*shell.rmacore, "run", "-n", 1, driver, limit=30).returncode != 0


def test_the_command_binds_ranks_as_the_librarys_mpiexec_does(shell):
    script = shell.write("job.py", "import os; print(sorted(os.sched_getaffinity(0)))")
    plainly = "env", "-u", "PRTE_MCA_rmaps_default_mapping_policy"
    expected = shell.output(*plainly, *shell.mpiexec(1), *shell.python, script)
    run = *shell.rmacore, "run", "-n", 1, "--backend", "mpi"
    assert shell.output(*plainly, *run, script) == expected
