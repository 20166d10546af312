"""Deadlocks, and timeouts in simulated time. No wait here takes as long as its limit says."""

import inspect

import pytest

import rmacore as rma

SEEDS = range(4)
A_DAY = 86_400


def simulate(program, ranks=2, seed=0, **settings):
    return rma.run(program, ranks, backend="sim", options={"seed": seed}, **settings)


def deadlock_of(program, ranks=2, seed=0, **settings):
    with pytest.raises(rma.RankError) as failed:
        simulate(program, ranks, seed, **settings)
    assert isinstance(failed.value.__cause__, rma.DeadlockError), failed.value
    return failed.value.__cause__


def line(program, text):
    lines, first = inspect.getsourcelines(program)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def wait_then_signal(team):
    ping, pong = team.flag("ping"), team.flag("pong")
    if team.rank == 0:
        pong.wait(1)
        ping.add(rank=1)
    else:
        ping.wait(1)
        pong.add(rank=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_rank_is_named_with_its_flag_and_line(seed):
    error = deadlock_of(wait_then_signal, seed=seed)
    assert str(error).splitlines() == [
        f"no rank or stream can go on (seed {seed}):",
        f"  rank 0 waits at {line(wait_then_signal, 'pong.wait')} for flag 'pong' to reach 1 "
        "(it is 0)",
        f"  rank 1 waits at {line(wait_then_signal, 'ping.wait')} for flag 'ping' to reach 1 "
        "(it is 0)",
    ]
    assert not isinstance(error, rma.WaitTimeout)


def test_under_a_default_timeout_a_deadlock_is_both_errors():
    error = deadlock_of(wait_then_signal, timeout=A_DAY)
    assert isinstance(error, rma.WaitTimeout)
    assert "86400 s" in str(error)


def test_streams_and_kernels_are_named():
    def main(team):
        never, word = team.flag("never"), team.window(1, "u8").at(0)[0]
        one, two = team.stream(), team.stream()

        def kernel():
            word.wait_value(3, "eq")

        never.wait(2, stream=one)
        two.launch(kernel)
        one.synchronize()

    text = str(deadlock_of(main, 1))
    assert f"rank 0 waits at {line(main, 'synchronize')} for stream 1 of rank 0" in text
    assert f"stream 1 of rank 0 waits at {line(main, 'never.wait')} for flag 'never'" in text
    assert f"stream 2 of rank 0 waits at {line(main, 'wait_value')} for the word" in text


def test_a_rank_that_has_finished_waits_to_close():
    def main(team):
        flag = team.flag("late")
        if team.rank == 2:
            flag.wait(1)

    with pytest.raises(rma.RankError) as failed:
        simulate(main, 3)
    assert failed.value.rank == 2
    assert "rank 0, rank 1 wait at the end of its program for rank(s) 2 to join in close()" in str(
        failed.value
    )


def test_collectives_of_two_teams_in_different_orders():
    def main(team):
        inner = team.split(0)
        (inner if team.rank else team).barrier()

    text = str(deadlock_of(main))
    for rank in 0, 1:
        assert f"rank {rank} waits at {line(main, 'barrier')} for rank(s) {1 - rank} to" in text


def test_a_schedule_and_a_wait_for_several_flags():
    def main(team):
        window, a, b = team.window(2, "i8"), team.flag("a"), team.flag("b")
        plan = rma.plan_exchange(team, [(window.local[:1], window.at(1 - team.rank)[1:])])
        if team.rank:
            rma.wait_any([(a, 1), (b, 2)])
        plan.run()

    text = str(deadlock_of(main))
    assert f"rank 0 waits at {line(main, 'plan.run')} for the schedule" in text
    assert "any of: flag 'a' to reach 1, flag 'b' to reach 2" in text


def test_a_program_may_catch_it_and_go_on():
    def main(team):
        flag = team.flag()
        if team.rank == 0:
            with pytest.raises(rma.DeadlockError):
                flag.wait(1)
        return team.allreduce(1)

    assert simulate(main) == [2, 2]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_waits_own_timeout_expires_in_order_and_only_when_nothing_can_go_on(seed):
    def main(team):
        flag = team.flag()
        if team.rank == 0:
            with pytest.raises(rma.WaitTimeout) as expired:
                flag.wait(1, timeout=A_DAY)
            assert not isinstance(expired.value, rma.DeadlockError)
            assert "rank 1 waits at" in expired.value.__notes__[0]
            flag.add(rank=1)
            flag.wait(1, timeout=1e-9)
        else:
            flag.wait(1, timeout=2 * A_DAY)
            flag.add(rank=0)

    simulate(main, seed=seed)


def test_a_timeout_expires_while_a_peer_polls():
    def main(team):
        flag = team.flag()
        if team.rank == 0:
            with pytest.raises(rma.WaitTimeout):
                flag.wait(1, timeout=0.01)
            flag.add(rank=1)
        while team.rank == 1 and not flag.test(1):
            pass

    simulate(main)


def test_a_peer_that_works_through_many_gets_lets_no_timeout_expire():
    def main(team):
        window, flag = team.window(500, "i8"), team.flag()
        if team.rank == 0:
            flag.wait(1, timeout=0.01)
        else:
            for place in range(500):
                window.at(0)[place].get()
            flag.add(rank=0)

    simulate(main)


def test_retrying_for_ever_ends_at_a_peers_default_timeout():
    def main(team):
        flag = team.flag()
        while team.rank == 0:
            try:
                flag.wait(1, timeout=1)
            except rma.WaitTimeout:
                continue
        flag.wait(1)

    with pytest.raises(rma.RankError, match="rank 1 raised DeadlockError"):
        simulate(main, timeout=30.5)
