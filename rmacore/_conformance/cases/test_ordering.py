"""The seven rules of completion and order.

Nothing but the flag stands between a put and the reading of its data: a barrier there would hide
a flag that overtakes it.
"""

import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read, write

# Backends choose a route by size and shape, and each route must keep the rules.
layouts = pytest.mark.parametrize(
    ("shape", "index"),
    [
        pytest.param((1,), np.s_[:], id="word"),
        pytest.param((40, 3), np.s_[:, 1], id="column"),
        pytest.param((40_000,), np.s_[:], id="long"),
        pytest.param((6, 9000), np.s_[:, 1:], id="rows"),
    ],
)


@layouts
def test_rule_1_a_source_is_free_when_put_returns(team, shape, index):
    left, right = neighbours(team)
    window = team.window(shape, "i8")
    region = window.at(right)[index]
    source = own(team, np.full(region.shape, team.rank + 1))
    region.put(source)
    write(source, -1)
    team.barrier()
    assert (read(window, index) == left + 1).all()


@layouts
def test_rule_1_a_source_is_free_when_local_flag_says_so(team, shape, index):
    left, right = neighbours(team)
    window, done = team.window(shape, "i8"), team.flag()
    region = window.at(right)[index]
    source = own(team, np.full(region.shape, team.rank + 1))
    region.put(source, local_flag=done)
    done.wait(1)
    write(source, -1)
    team.barrier()
    assert (read(window, index) == left + 1).all()
    assert done.value == 1


@layouts
def test_rule_1_a_get_is_filled_when_local_flag_says_so(team, shape, index):
    _, right = neighbours(team)
    window, done = filled(team, np.full(shape, team.rank + 1)), team.flag()
    got = window.at(right)[index].get(local_flag=done)
    done.wait(1)
    assert (read(got) == right + 1).all()


def test_rule_1_a_source_that_is_dropped_stays_alive(team):
    left, right = neighbours(team)
    window, arrived, done = team.window((8, 5000), "i8"), team.flag(), team.flag()
    for row in range(8):
        region = window.at(right)[row]
        region.put(own(team, np.full(5000, row + team.rank)), flag=arrived, local_flag=done)
    arrived.wait(8)
    assert (read(window) == np.arange(8)[:, None] + left).all()
    done.wait(8)


@layouts
def test_rule_2_a_flag_follows_every_byte_once(team, shape, index):
    left, right = neighbours(team)
    window, arrived, released = team.window(shape, "i8"), team.flag(), team.flag()
    region = window.at(right)[index]
    for step in range(1, 6):
        region.put(own(team, np.full(region.shape, 10 * step + team.rank)), flag=arrived)
        arrived.wait(step)
        assert (read(window, index) == 10 * step + left).all()
        assert arrived.value == step
        released.add(rank=left)
        released.wait(step)


@layouts
def test_rule_2_a_gets_flag_frees_the_owners_memory(team, shape, index):
    _, right = neighbours(team)
    window = filled(team, np.full(shape, team.rank + 1))
    was_read, done = team.flag(), team.flag()
    got = window.at(right)[index].get(flag=was_read, local_flag=done)
    was_read.wait(1)
    write(window, -1)
    done.wait(1)
    assert (read(got) == right + 1).all()


def test_rule_2_empty_transfers_raise_their_flags(team):
    window, arrived, done = team.window(4, "f8"), team.flag(), team.flag()
    nothing = window.at(neighbours(team)[1])[2:2]
    nothing.put(np.empty(0), flag=arrived, local_flag=done)
    nothing.get(flag=arrived, local_flag=done)
    nothing.accumulate(np.empty(0), flag=arrived, local_flag=done)
    rma.wait_all([(arrived, 3), (done, 3)])
    team.barrier()
    assert (arrived.value, done.value) == (3, 3)


@pytest.mark.parametrize("signal", ["put", "empty put", "add", "value"])
def test_rule_3_a_signal_follows_all_that_was_sent_before(team, signal):
    left, right = neighbours(team)
    large, strided = team.window(60_000, "i8"), team.window((30, 2), "i8")
    sums, words = team.window(20, "i8"), team.window(1, "u8")
    earlier, last, done = team.flag(), team.flag(), team.flag()

    large.at(right).put(own(team, np.full(60_000, team.rank + 1)), local_flag=done)
    strided.at(right)[:, 1].put(team.rank + 1)
    sums.at(right).accumulate(team.rank + 1)
    earlier.add(rank=right)
    if signal == "value":
        words.at(right)[0].write_value(1)
        words.at(team.rank)[0].wait_value(1)
    else:
        if signal == "add":
            last.add(rank=right)
        else:
            words.at(right)[: int(signal == "put")].put(1, flag=last)
        last.wait(1)

    for found in (read(large), read(strided)[:, 1], read(sums)):
        assert (found == left + 1).all()
    assert earlier.value == 1


@layouts
def test_rule_4_flush_completes_at_the_target(team, shape, index):
    """A third rank, where there is one, looks for the data."""
    left, right = neighbours(team)
    window, flushed, done = team.window(shape, "i8"), team.flag(), team.flag()
    window.at(right)[index].put(team.rank + 1, local_flag=done)
    team.flush()
    assert done.value == 1
    flushed.add(rank=left)
    flushed.wait(1)
    assert (read(window.at((right + 1) % team.size)[index].get()) == right + 1).all()


def test_rule_4_barrier_includes_flush(team):
    window, arrived, done = team.window((team.size, 20_000), "i8"), team.flag(), team.flag()
    for rank in range(team.size):
        window.at(rank)[team.rank].put(team.rank + 1, flag=arrived, local_flag=done)
    team.barrier()
    assert (read(window) == np.arange(team.size)[:, None] + 1).all()
    assert (arrived.value, done.value) == (team.size, team.size)


def test_rule_5_order_is_transitive(team):
    """A token visits the ranks in turn, and each sees what all before it stored and flushed."""
    stored, put, token = team.window(1, "i8"), team.window(team.size, "i8"), team.flag()
    if team.rank:
        token.wait(1)
    for rank in range(team.rank):
        assert_holds(stored.at(rank).get(), [rank + 1])
        assert_holds(put.at(0)[rank].get(), rank + 1)
    write(stored, team.rank + 1)
    put.at(0)[team.rank].put(team.rank + 1)
    team.flush()
    token.add(rank=neighbours(team)[1])


@pytest.mark.parametrize(
    "collective",
    [
        pytest.param(lambda team: team.allgather(None), id="allgather"),
        pytest.param(lambda team: team.allreduce(1), id="allreduce"),
        pytest.param(lambda team: team.exchange({}), id="exchange"),
        pytest.param(lambda team: team.flag(), id="flag"),
    ],
)
def test_rule_5_a_collective_orders_local_stores(team, collective):
    _, right = neighbours(team)
    window = team.window(100, "i8")
    write(window, team.rank + 1)
    collective(team)
    assert_holds(window.at(right).get(), np.full(100, right + 1))


def test_rule_6_a_flush_orders_two_puts_to_the_same_bytes(team):
    left, right = neighbours(team)
    window, arrived = team.window(40_000, "i8"), team.flag()
    window.at(right).put(-1)
    team.flush()
    window.at(right)[-1].put(team.rank + 1, flag=arrived)
    arrived.wait(1)
    assert_holds(read(window, np.s_[-2:]), [-1, left + 1])


def test_rule_6_neighbouring_bytes_need_no_order(team):
    window, arrived = team.window((25, team.size + 1), "u1"), team.flag()
    for rank in range(team.size):
        window.at(rank)[:, team.rank].put(team.rank + 1, flag=arrived)
    write(window, team.size + 1, np.s_[:, -1])
    arrived.wait(team.size)
    assert (read(window) == np.arange(team.size + 1) + 1).all()


def use_every_peer(team, window):
    for rank in range(1, team.size):
        window.at(rank)[0].put(7)
        team.flush()
        assert_holds(window.at(rank)[0].get(), 7)
        assert window.at(rank)[1].fetch_add(1) == 0


@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("call", ["barrier", "wait", "test", "value", "progress"])
def test_rule_7_a_call_on_one_team_serves_the_others(team, tmp_path, call):
    window = team.window(2, "i8")
    with team.split(0) as other:
        finished = other.flag()
        if team.rank == 0:
            use_every_peer(team, window)
            (tmp_path / "finished").touch()
            for rank in range(team.size):
                finished.add(rank=rank)
        elif call == "wait":
            finished.wait(1)
        elif call != "barrier":
            poll = {
                "test": lambda: finished.test(1),
                "value": lambda: finished.value,
                "progress": lambda: other.progress() or (tmp_path / "finished").exists(),
            }[call]
            while not poll():
                time.sleep(1e-4)
        other.barrier()


@pytest.mark.needs("async_progress")
@pytest.mark.ranks(least=2)
def test_rule_7_async_progress_needs_no_call_at_the_target(team, tmp_path):
    window = team.window(2, "i8")
    if team.rank == 0:
        use_every_peer(team, window)
        (tmp_path / "finished").touch()
    while not (tmp_path / "finished").exists():
        time.sleep(1e-3)


@pytest.mark.slow
@pytest.mark.ranks(most=8)  # Its memory grows with the square of the team.
def test_ranks_that_flood_each_other_do_not_deadlock(team):
    window, arrived = team.window((team.size, 150, 500), "i8"), team.flag()
    source = own(team, np.full(500, team.rank + 1))
    for row in range(150):
        for rank in range(team.size):
            window.at(rank)[team.rank, row].put(source, flag=arrived)
    arrived.wait(150 * team.size)
    assert (read(window) == np.arange(team.size)[:, None, None] + 1).all()
