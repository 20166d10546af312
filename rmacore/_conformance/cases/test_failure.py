"""Ranks that raise, exit, are killed or interrupted, or abandon their team."""

import asyncio
import os
import signal

import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, neighbours, own

WAITS = {
    "flag": lambda team, window, flag, plan: flag.wait(1),
    "value": lambda team, window, flag, plan: window.at(team.rank)[0].wait_value(9),
    "barrier": lambda team, window, flag, plan: team.barrier(),
    "schedule": lambda team, window, flag, plan: [plan.run() for _ in range(team.size)],
    "async flag": lambda team, window, flag, plan: asyncio.run(flag.wait_async(1)),
    "async schedule": lambda team, window, flag, plan: [
        asyncio.run(plan.start() or plan.wait_async()) for _ in range(team.size)
    ],
}


@pytest.mark.needs("detects_peer_failure")
@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("wait", WAITS)
def test_abandoning_a_team_ends_its_peers_waits(team, wait):
    quitter, ready = team.size - 1, team.flag()
    doomed = team.split(0)
    window, flag = doomed.window(2, "u8"), doomed.flag()
    plan = rma.plan_exchange(doomed, [(window.local[:1], window.at(neighbours(team)[1])[1:])])
    ready.add(rank=quitter)
    if team.rank == quitter:
        ready.wait(team.size)
        with pytest.raises(KeyError), doomed:
            raise KeyError
    else:
        with pytest.raises(rma.PeerError) as lost:
            WAITS[wait](doomed, window, flag, plan)
        assert lost.value.rank == quitter
    # The team that it was split from is unharmed.
    assert team.allreduce(1) == team.size


def interrupted(wait, *args):
    """Does what Ctrl-C does, soon after the wait has begun."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    wait(*args)


# Alone, since a backend need not survive an interrupt in the middle of a peer's message.
@pytest.mark.needs("processes")
@pytest.mark.ranks(most=1)
def test_an_interrupt_ends_a_wait(team):
    flag = team.flag()
    with pytest.raises(KeyboardInterrupt):
        interrupted(flag.wait, 1)


@pytest.mark.needs("processes")
@pytest.mark.ranks(most=1)
def test_an_interrupt_releases_a_blocked_stream(team):
    window, never, source = team.window(1, "i8"), team.flag(), own(team, [1])
    with pytest.raises(KeyboardInterrupt), team.stream() as stream:
        never.wait(1, stream=stream)
        window.at(team.rank).put(source, stream=stream)
        interrupted(stream.synchronize)
    team.barrier()
    assert_holds(window, [0])


def lose_the_last_rank(job, directory, ending):
    """The job's error, after checking that survivors were told, where the backend promises it."""

    def main(team):
        flag, ready = team.flag(), team.flag()
        try:
            ready.add(rank=team.size - 1)
            if team.rank == team.size - 1:
                ready.wait(team.size)
                ending()
            flag.wait(1)
        except rma.PeerError as error:
            (directory / str(team.rank)).write_text(str(error.rank))
            raise

    with pytest.raises(rma.RankError) as failed:
        job(main)
    if job.capabilities.detects_peer_failure:
        told = {int(file.name): int(file.read_text()) for file in directory.iterdir()}
        assert told == dict.fromkeys(range(job.size - 1), job.size - 1)
    return failed.value


@pytest.mark.ranks(most=3)
def test_a_rank_that_raises_ends_the_job(job, tmp_path):
    def look_up_the_missing():
        raise KeyError("missing")

    error = lose_the_last_rank(job, tmp_path, look_up_the_missing)
    assert error.rank == job.size - 1
    assert "look_up_the_missing" in str(error)
    assert repr(error.__cause__) == "KeyError('missing')"


@pytest.mark.needs("processes")
@pytest.mark.ranks(most=3)
@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGKILL), id="killed"),
        pytest.param(lambda: os._exit(0), id="exits", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_dies_ends_the_job(job, tmp_path, ending):
    error = lose_the_last_rank(job, tmp_path, ending)
    if job.capabilities.detects_peer_failure:
        assert error.rank == job.size - 1


@pytest.mark.slow
@pytest.mark.ranks(most=1)
def test_waits_inherit_the_teams_timeout(job):
    def main(team):
        with team.split(0) as inner:
            for flag in (team.flag(), inner.flag()):
                with pytest.raises(rma.WaitTimeout, match=r"0\.05 s"):
                    flag.wait(1)
        return "usable"

    assert job(main, timeout=0.05) == ["usable"]


# Where ranks are threads, a backend can see this deadlock at once, and report it to either.
@pytest.mark.needs("processes")
@pytest.mark.slow
@pytest.mark.ranks(least=2, most=2)
def test_a_collective_that_expires_breaks_the_team(job):
    def main(team):
        never = team.flag()
        if team.rank == 0:
            with pytest.raises(rma.WaitTimeout):
                team.barrier()
            with pytest.raises(rma.ClosedError, match="broken"):
                team.flag()
            raise KeyError("broken as it should be")
        never.wait(1, timeout=50)

    with pytest.raises(rma.RankError, match="broken as it should be"):
        job(main, timeout=2)
