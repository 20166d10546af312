"""A failing rank ends the job, and a caught failure does not."""

import os
import signal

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
    ],
)
def test_one_failing_rank_ends_the_job(shell, backend, ending, status):
    script = shell.write("job.py", FAILING + ending)
    done = shell.run(*shell.mpiexec(2), *shell.python, script, backend, limit=30)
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
