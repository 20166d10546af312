"""A failing rank ends the job, and a caught failure does not."""

import contextlib
import gc
import os
import signal
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import rmacore as rma

pytest.importorskip("mpi4py")

# Rank 0 is in the application's own call, where no rmacore error can reach it.
FAILING = """
import sys, threading, time, rmacore as rma

team = rma.init(sys.argv[1])
team.window(1, "f8")
if team.rank == 0:
    from mpi4py import MPI
    MPI.COMM_WORLD.recv()
"""


@pytest.mark.parametrize(
    ("backend", "ending", "status"),
    [
        ("mpi", "raise KeyError('lost')", None),
        ("mpi:rma", "with team: raise KeyError('lost')", None),
        (
            "mpi:messages",
            "threading.Thread(target=time.sleep, args=[99]).start(); {}['lost']",
            None,
        ),
        ("mpi:messages", "sys.exit(7)", 7),
        ("mpi", "exit(3)", 3),
        ("mpi", "raise SystemExit(4)", 4),
        ("mpi", "sys.exit(\"KeyError: 'lost'\")", None),
    ],
)
def test_one_failing_rank_ends_the_job(shell, backend, ending, status):
    script = shell.write("job.py", FAILING + ending)
    done = shell.run(*shell.mpiexec(2), *shell.python, script, backend)
    if status is None:
        assert done.returncode != 0
        assert "KeyError: 'lost'" in done.stderr
    else:
        assert done.returncode == status
    assert not shell.leftovers()


def test_a_caught_failure_reaches_every_peer_and_the_job_goes_on(shell):
    script = """
    import pytest, rmacore as rma

    for route in "messages", "rma":
        options = {"ranks_per_node": 2, "route": route}
        with pytest.raises((KeyError, rma.PeerError)) as caught, rma.init(options=options) as team:
            window, never = team.window(4, "f8"), team.flag()
            plan = rma.plan_exchange(team, [(window.local[:2], window.at(2 - team.rank)[2:])])
            if team.rank == 2:
                raise KeyError
            plan.start()
            never.wait(1, timeout=20)
        assert team.rank == 2 or caught.value.rank == 2
    assert rma.init("mpi:messages").allreduce(1) == 3
    """
    done = shell.run(*shell.mpiexec(3), *shell.python, shell.write("job.py", script))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("how", ["raises", "is killed", "exits silently"])
def test_run_names_the_rank(how):
    def main(team):
        team.barrier()
        if team.rank == 1:
            if how == "raises":
                raise KeyError("lost")
            if how == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            os._exit(0)
        team.barrier()

    with pytest.raises(rma.RankError) as caught:
        rma.run(main, 2, backend="mpi:messages", timeout=30)
    assert caught.value.rank == 1
    assert isinstance(caught.value.__cause__, KeyError) == (how == "raises")


def test_an_exit_that_was_looked_up_before_the_import_ends_the_job(shell):
    script = "import sys\nsys.exit(exec(sys.argv.pop()) or 5)"
    done = shell.run(*shell.mpiexec(2), *shell.python, "-c", script, "mpi", FAILING)
    assert done.returncode == 5


@pytest.mark.parametrize("first", ["", "from mpi4py import MPI"])
def test_a_failure_before_init_ends_the_job(shell, first):
    script = f"""
    import os, time, rmacore as rma
    {first}
    if "1" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
        while not os.path.exists("joining"):
            time.sleep(0.01)
        raise SystemExit("no input")
    open("joining", "w").close()
    rma.init()
    """
    done = shell.run(*shell.mpiexec(2), *shell.python, shell.write("job.py", script))
    assert done.returncode != 0
    assert "no input" in done.stderr


@pytest.mark.parametrize(
    ("pytest_command", "fixture"),
    [("pytest", "return rma.init()"), ("python -m pytest", "with rma.init() as team: yield team")],
)
def test_a_failed_assertion_on_one_rank_is_seen(shell, pytest_command, fixture):
    script = f"""
    import pytest, rmacore as rma

    @pytest.fixture
    def team():
        {fixture}

    def test_it(team):
        never = team.flag()
        assert team.rank == 0, "only rank 1 fails"
        never.wait(1)
    """
    program, *words = pytest_command.split()
    command = os.path.join(os.path.dirname(sys.executable), program), *words
    done = shell.run(*shell.mpiexec(2), *command, shell.write("test_it.py", script))
    assert done.returncode != 0
    assert "AssertionError: only rank 1 fails" in done.stdout


@pytest.mark.parametrize("comm", ["MPI.COMM_WORLD", "None"])
def test_a_bad_argument_on_one_rank_raises_on_all(shell, comm):
    script = f"""
    import pytest, rmacore as rma
    from mpi4py import MPI

    for wrong, error, message in [
        ({{"options": {{"stagin": 1}}}}, ValueError, "no option 'stagin'"),
        ({{"options": {{"staging": 1}}}}, ValueError, "staging is 1"),
        ({{"options": ["staging"]}}, TypeError, "mapping"),
        ({{"timeout": -1}}, ValueError, "0 or more"),
        ({{"backend": "mpi:tcp"}}, rma.BackendUnavailable, "no variant"),
    ]:
        with pytest.raises(error, match=message):
            rma.init(comm={comm}, **(wrong if MPI.COMM_WORLD.rank == 1 else {{}}))
    assert rma.init(comm={comm}).allreduce(1) == 2
    """
    shell.output(*shell.mpiexec(2), *shell.python, shell.write("job.py", script))


def test_a_rank_that_finalises_mpi_has_finished_on_all_its_teams(shell):
    script = """
    import pytest, rmacore as rma
    from mpi4py import MPI

    team = rma.init("mpi:messages")
    flag, half = team.flag(), team.split(team.rank // 2)
    if team.rank:
        with pytest.raises(rma.PeerError, match="rank 0 has finished"):
            flag.wait(1)
    MPI.Finalize()
    """
    shell.output(*shell.mpiexec(3), *shell.python, shell.write("job.py", script))


def test_a_collective_that_fails_keeps_the_array_that_the_link_is_sending():
    def main(team):
        from mpi4py import MPI

        from rmacore._team.collectives import runner

        array = np.ones(1 << 20)
        sent = weakref.ref(array)
        other = rma.init("mpi:messages", comm=MPI.COMM_WORLD, timeout=20)
        with contextlib.suppress(KeyError, rma.PeerError), other:
            if team.rank == 1:
                with mock.patch.object(runner._CompiledPlan, "run", side_effect=KeyError):
                    other.allreduce(array)
            with contextlib.suppress(rma.PeerError):
                other.allreduce(array)
            del array
            gc.collect()
            is_kept = sent() is not None
            raise KeyError
        return team.rank == 1 or is_kept

    assert rma.run(main, 2, backend="mpi", timeout=30) == [True, True]


def test_after_mpi_is_finalised_a_schedule_raises_and_no_thread_calls_it(shell):
    script = """
    import time, pytest, rmacore as rma
    from mpi4py import MPI

    plans = []
    for route in "messages", "rma":
        team = rma.init(f"mpi:{route}")
        window = team.window(3, "f8")
        plans.append(rma.plan_halo(team, window, rma.Block((2,), (2,)), periodic=True))
        plans[-1].run()
    MPI.Finalize()
    time.sleep(0.05)
    for plan in plans:
        with pytest.raises(rma.ClosedError, match="finalised"):
            plan.run()
    """
    shell.output(*shell.mpiexec(2), *shell.python, shell.write("job.py", script))
