"""Flags as counters: waiting, expiry, several at once, and private ones."""

import math
import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, read


def test_a_flag_starts_at_zero_even_in_a_reused_slot(team):
    for _ in range(3):
        with team.flag() as flag:
            assert (flag.value, flag.test(0), flag.test(1)) == (0, True, False)
            team.barrier()
            flag.add(5, rank=neighbours(team)[1])


def test_a_flag_counts_arrivals_from_every_sender(team):
    flag = team.flag()
    for rank in range(team.size):
        for _ in range(10):
            flag.add(rank=rank)
        flag.add(rank + 2**40, rank=rank)
    total = team.size * (10 + team.rank + 2**40)
    flag.wait(total)
    team.barrier()
    assert flag.value == total


def test_waiting_consumes_nothing(team):
    flag = team.flag()
    flag.add(3, rank=neighbours(team)[1])
    for n in (3, 3, 1, 0):
        flag.wait(n, timeout=math.inf)
    assert (flag.value, flag.test(3), flag.test(4)) == (3, True, False)


def test_a_flag_only_grows(team):
    flag = team.flag()
    for error, amount, rank in [
        (ValueError, -1, 0),
        (TypeError, 1.5, 0),
        (IndexError, 1, team.size),
        (IndexError, 1, -1),
    ]:
        with pytest.raises(error):
            flag.add(amount, rank=rank)
    team.barrier()
    assert flag.value == 0


def test_a_wait_refuses_wrong_arguments(team):
    flag = team.flag()
    for error, n, timeout in [(TypeError, 0.5, 0), (ValueError, 1, -1), (ValueError, 1, math.nan)]:
        with pytest.raises(error):
            flag.wait(n, timeout=timeout)


def test_a_sleeping_wait_is_woken(team):
    flag = team.flag()
    if team.rank == 0:
        time.sleep(0.03)
        for rank in range(team.size):
            flag.add(rank=rank)
    flag.wait(1)
    assert flag.value == 1


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_an_expired_wait_says_why_and_can_be_tried_again(team, timeout):
    flag = team.flag("harvest")
    flag.add(41, rank=team.rank)
    flag.wait(41)
    with pytest.raises(rma.WaitTimeout) as expired:
        flag.wait(73, timeout=timeout)
    assert isinstance(expired.value, TimeoutError)
    for word in (f"rank {team.rank}", "harvest", "41", "73"):
        assert word in str(expired.value)
    team.barrier()
    flag.add(32, rank=neighbours(team)[1])
    flag.wait(73)
    flag.wait(73, timeout=0)


def test_wait_all_needs_every_pair(team):
    _, right = neighbours(team)
    first, second = team.flag(), team.flag("second")
    first.add(rank=right)
    first.wait(1)
    with pytest.raises(rma.WaitTimeout, match="second"):
        rma.wait_all([(first, 1), (second, 2)], timeout=0.01)
    team.barrier()
    second.add(2, rank=right)
    rma.wait_all([(first, 1), (second, 2)])
    rma.wait_all([], timeout=0)
    assert (first.value, second.value) == (1, 2)


def test_wait_any_and_wait_some_give_the_satisfied_indices(team):
    _, right = neighbours(team)
    flags = [team.flag() for _ in range(4)]
    pairs = [(flag, 1) for flag in flags]
    for wait in (rma.wait_any, rma.wait_some):
        with pytest.raises(rma.WaitTimeout):
            wait(pairs, timeout=0)
    team.barrier()
    flags[3].add(rank=right)
    assert (rma.wait_any(pairs), rma.wait_some(pairs)) == (3, [3])
    team.barrier()
    flags[1].add(rank=right)
    team.barrier()
    assert (rma.wait_any(pairs), rma.wait_some(pairs)) == (1, [1, 3])
    assert [flag.value for flag in flags] == [0, 1, 0, 1]


@pytest.mark.parametrize("wait", [rma.wait_all, rma.wait_any, rma.wait_some])
def test_each_kind_of_wait_makes_the_data_visible(team, wait):
    left, right = neighbours(team)
    window, arrived = team.window(500, "i8"), team.flag()
    window.at(right).put(team.rank + 1, flag=arrived)
    wait([(arrived, 1)])
    assert_holds(window, np.full(500, left + 1))


def test_one_wait_spans_teams(team):
    with team.split(0) as other:
        never, flag = team.flag(), other.flag()
        flag.add(rank=neighbours(other)[1])
        assert rma.wait_any([(never, 1), (flag, 1)]) == 1


def test_a_private_flag_is_not_collective(team):
    flags = [team.private_flag() for _ in range(3 * team.rank + 1)]
    assert len({flag.id for flag in flags}) == len(flags)
    assert all(0 < flag.id < 2**63 for flag in flags)
    for flag in flags[1:]:
        flag.close()
    team.window(1, "i8").at(neighbours(team)[1]).put(1, local_flag=flags[0])
    flags[0].wait(1)


def test_a_private_flags_id_can_travel_by_put(team):
    left, right = neighbours(team)
    mailbox, window, invited = team.window(1, "i8"), team.window(100, "i8"), team.flag()
    others = [team.private_flag() for _ in range(team.rank + 1)]
    mine = team.private_flag()
    mailbox.at(left).put(mine.id, flag=invited)
    invited.wait(1)
    window.at(right).put(team.rank + 1, flag=read(mailbox)[0])
    mine.wait(1)
    assert_holds(window, np.full(100, left + 1))
    team.barrier()
    assert [flag.value for flag in (mine, *others)] == [1] + [0] * len(others)


def test_id_zero_means_no_flag(team):
    left, right = neighbours(team)
    window, shared, private = team.window(1, "i8"), team.flag(), team.private_flag()
    window.at(right).put(team.rank + 1, flag=0)
    team.barrier()
    assert_holds(window, [left + 1])
    assert (shared.value, private.value) == (0, 0)


def test_a_stale_id_is_refused_and_raises_no_other_flag(team):
    _, right = neighbours(team)
    window = filled(team, [0])
    with team.private_flag() as closed:
        stale = closed.id
    successor = team.private_flag()
    assert successor.id != stale
    theirs = team.allgather(stale)[right]
    with pytest.raises((ValueError, rma.ClosedError)):
        window.at(right).put(1, flag=theirs)
    team.barrier()
    assert successor.value == 0
    assert_holds(window, [0])


@pytest.mark.ranks(least=2)
def test_a_private_flag_is_raised_only_on_its_owner(team):
    window, mine = team.window(1, "i8"), team.private_flag()
    for flag in (mine, mine.id, -1):
        with pytest.raises(ValueError):
            window.at(neighbours(team)[1]).put(1, flag=flag)
    team.barrier()
    assert_holds(window, [0])


def test_a_flag_of_another_team_is_refused(team):
    window = team.window(1, "i8")
    with team.split(0) as other, pytest.raises(ValueError, match="team"):
        window.at(0).put(1, flag=other.flag())
