"""Two hosts of two ranks each, made from network namespaces, so that routes mix for real.

It needs root and iproute2, so pytest takes this file only when it is named. The tests called
``everything`` are the long form.
"""

import shlex
from pathlib import Path

import numpy as np
import pytest
from route_arguments import BRIEF, CASES

TESTS = Path(__file__).resolve().parents[1]
EXAMPLES = TESTS.parent / "examples"
ROUTES = ["messages", "rma"]
# One starts processes of its own, and the other's kernels store into mapped neighbours.
ON_ONE_HOST = {"reshard_weights.py", "fused_ring.py"}


@pytest.fixture
def launcher(shell):
    return str(TESTS / "two-hosts"), shell.mpiexec(4)[0], "2"


def conformance(shell, launcher, backend, *arguments):
    # On a busy machine, each round trip of a one-sided call can cost a time slice.
    where = "-n", 4, "--launcher", shlex.join(launcher), "--case-timeout", 180
    shell.output(*shell.rmacore, "conformance", backend, *where, *arguments, limit=3000)


def test_neighbours_are_mapped_and_the_rest_get_messages(shell, launcher):
    script = """
    import rmacore as rma

    team = rma.init()
    window = team.window(2, "f8")
    near, far = (
        rma.plan_exchange(team, [(window.local[:1], window.at(team.rank ^ bit)[1:])]).explain()
        for bit in (1, 2)
    )
    assert "mapped memory" in near and "MPI" not in near
    assert "MPI" in far and "mapped memory" not in far
    assert "MPI messages" in far
    assert team.capabilities.async_progress
    assert team.split(team.rank // 2).capabilities.async_progress
    assert team.split(team.rank % 2).capabilities.async_progress
    """
    done = shell.run(*launcher, *shell.python, shell.write("job.py", script))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("route", ROUTES)
def test_the_routes_at_their_limits(shell, launcher, route):
    conformance(shell, launcher, "mpi", "--option", f"route={route}", CASES, *BRIEF[route])


def test_a_failing_rank_ends_the_job(shell, launcher):
    script = """
    import rmacore as rma

    with rma.init() as team:
        if team.rank == 3:
            raise KeyError("lost")
        team.barrier()
    """
    done = shell.run(*launcher, *shell.python, shell.write("job.py", script))
    assert done.returncode != 0
    assert "KeyError: 'lost'" in done.stderr


@pytest.mark.parametrize("ending", ["rma.init().barrier()", "exit(3)", "rma.init(); os._exit(0)"])
def test_the_command_runs_ranks_that_are_out_of_its_reach(shell, launcher, ending):
    script = f"""
    import os, rmacore as rma

    print("a", "whole", "line")
    if "3" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
        {ending}
    else:
        rma.init().barrier()
    """
    # It is given `-n 4`, which two-hosts works out by itself.
    program = Path(shell.write("launch", f'#!/bin/sh\nshift 2\nexec {shlex.join(launcher)} "$@"'))
    program.chmod(0o700)
    run = "run", "-n", 4, "--backend", "mpi", "--option", f"launcher={program}"
    done = shell.run(*shell.rmacore, *run, shell.write("job.py", script))
    assert (done.returncode == 0) == ("exit" not in ending), done.stderr
    assert done.returncode or done.stdout == "a whole line\n" * 4


def test_a_rank_that_finishes_ends_the_waits_on_both_hosts(shell, launcher):
    script = """
    import pytest, rmacore as rma

    team, _second = rma.init(), rma.init()
    flag, window = team.flag(), team.window(3, "f8")
    plan = rma.plan_halo(team, window, rma.Block((4,), (4,)), periodic=True)
    if team.rank:
        for wait in lambda: flag.wait(1), lambda: [plan.run() for _ in range(4)], team.barrier:
            with pytest.raises(rma.PeerError):
                wait()
    """
    shell.output(*launcher, *shell.python, shell.write("job.py", script))


@pytest.mark.parametrize("name", sorted({p.name for p in EXAMPLES.glob("*.py")} - ON_ONE_HOST))
def test_an_example_runs_unchanged(shell, launcher, name):
    arguments = []
    if name == "fft3d.py":
        signal = np.random.default_rng(0).normal(size=(6, 5, 7))
        np.save(shell.folder / "in.npy", signal)
        arguments = ["in.npy", "out.npy"]
    shell.output(*launcher, *shell.python, EXAMPLES / name, *arguments)
    if arguments:
        np.testing.assert_allclose(np.load(shell.folder / "out.npy"), np.fft.fftn(signal))


@pytest.mark.parametrize("route", ROUTES)
def test_everything_with_mixed_routes(shell, launcher, route):
    # On that route the owner makes an MPI atomic of each element, which Open MPI sends over TCP.
    fewer = ["-k", "not 35000"] if route == "rma" else []
    conformance(shell, launcher, "mpi", "--option", f"route={route}", CASES, *fewer)
    conformance(shell, launcher, "mpi", "--option", f"route={route}")


@pytest.mark.parametrize("route", ROUTES)
def test_everything_on_one_route(shell, launcher, route):
    conformance(shell, launcher, f"mpi:{route}")
