"""Cases for the conformance runner that aim at the limits inside the routes.

The runner gives each a fresh team. ``test_mpi_routes.py`` and ``two_hosts.py`` start it.
"""

import itertools
import re
import time
from pathlib import Path

import numpy as np
import pytest

import rmacore as rma


def neighbours(team):
    return (team.rank - 1) % team.size, (team.rank + 1) % team.size


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_explain_names_the_route(team):
    window = team.window(2, "f8")
    peer = (team.rank + team.size // 2) % team.size
    plan = rma.plan_exchange(team, [(window.local[:1], window.at(peer)[1:])])
    routes = {"mpi:rma": ["MPI one-sided calls"], "mpi:messages": ["MPI messages"]}
    wanted = routes.get(team.backend, ["MPI one-sided calls", "MPI messages"])
    assert any(route in plan.explain() for route in wanted)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, :2048], np.s_[:, ::2]], ids=str)
def test_transfers_of_many_pieces(team, index):
    left, right = neighbours(team)
    window, arrived = team.window((100, 4096), "f8"), team.flag()
    values = np.arange(window.local.size, dtype="f8").reshape(window.local.shape)
    window.at(right)[index].put((values + team.rank)[index], flag=arrived)
    arrived.wait(1)
    expected = np.zeros_like(values)
    expected[index] = values[index] + left
    np.testing.assert_array_equal(window.local, expected)
    team.barrier()
    out = np.zeros_like(values)
    window.at(right)[index].get(out[index])
    np.testing.assert_array_equal(out[index], values[index] + team.rank)


# Runs of 128 KiB or more cross a link in place. A last run brings each list to the same total.
RUNS = {
    "around the least": [131_072, 1_170_001, 131_071, 5],
    "more than the credits": [131_072] * 30,
    "slightly longer": [131_080] * 30,
    "a long form": [200_000] * 4 + [1, 2, 3] * 400,
}


@pytest.mark.parametrize(("here", "there"), list(itertools.pairwise([*RUNS, "around the least"])))
def test_long_runs_that_end_at_different_places_on_each_side(team, here, there):
    def with_gaps(name):
        lengths = [*RUNS[name], 4_100_000 - sum(RUNS[name])]
        starts = np.cumsum([0, *lengths[:-1]]) + 3 * np.arange(len(lengths))
        places = np.concatenate([s + np.arange(n) for s, n in zip(starts, lengths, strict=True)])
        return rma.Datatype.indexed(lengths, starts, "u1"), places

    left, right = neighbours(team)
    (source, taken), (target, filled) = with_gaps(here), with_gaps(there)
    window, arrived, freed = team.window(4_200_000, "u1"), team.flag(), team.flag()
    values = np.random.default_rng(0).integers(1, 200, 4_200_000, "u1")
    sent = values + team.rank
    region = rma.typed(window.at(right), target)
    region.put(rma.typed(sent, source), flag=arrived, local_flag=freed)
    freed.wait(1)
    sent[:] = 0
    arrived.wait(1)
    expected = np.zeros_like(values)
    expected[filled] = values[taken] + left
    np.testing.assert_array_equal(window.local, expected)
    team.barrier()
    out, expected = np.zeros((2, len(values)), "u1")
    region.get(rma.typed(out, source))
    expected[taken] = values[taken] + team.rank
    np.testing.assert_array_equal(out, expected)


def test_more_and_larger_layouts_than_the_cache_holds(team, rng):
    left, right = neighbours(team)
    window, arrived = team.window(200_000, "i4"), team.flag()
    indices = [rng.choice(200_000, 9, replace=False) for _ in range(270)]
    indices += [rng.permutation(200_000)[:100_000], indices[0]]
    expected = np.zeros_like(window.local)
    for turn, index in enumerate(indices):
        window.at(right)[index].accumulate(turn + team.rank, flag=arrived)
        expected[index] += turn + left
    arrived.wait(len(indices))
    np.testing.assert_array_equal(window.local, expected)


def test_a_flag_never_overtakes_a_small_put_in_another_window(team):
    left, right = neighbours(team)
    one, two = team.window(1, "i8"), team.window(1, "i8")
    arrived, read = team.flag(), team.flag()
    for turn in range(1, 100):
        one.at(right).put(np.array([turn]))
        two.at(right).put(np.array([-turn]), flag=arrived)
        arrived.wait(turn)
        assert (one.local[0], two.local[0]) == (turn, -turn)
        read.add(rank=left)
        read.wait(turn)


def test_every_route_updates_one_word_and_one_flag(team):
    window, counted = team.window(40, "i8"), team.flag()
    owner = window.at(0)
    tickets = []
    for _ in range(20):
        tickets.append(owner[0].fetch_add(1))
        owner[:].accumulate(1, flag=counted)
        owner[[0, 3, 0, 9, 17, 30]].accumulate(1, flag=counted)
    if team.rank == 0:
        counted.wait(40 * team.size)
        assert window.local[[0, 1, 3]].tolist() == [n * team.size for n in (80, 20, 40)]
    everyone = np.concatenate(team.allgather(tickets))
    assert np.unique(everyone).size == everyone.size


@pytest.mark.parametrize(("nbytes", "times"), [(8, 150), (1 << 20, 60)])
def test_a_flood_neither_deadlocks_nor_grows(team, nbytes, times):
    peer = (team.rank + team.size // 2) % team.size
    window, arrived = team.window(nbytes, "u1"), team.flag()
    region, data = window.at(peer), np.ones(nbytes, "u1")
    for _ in range(4):
        region.put(data, flag=arrived)
    before = resident_bytes()
    time.sleep(0.1 * (team.rank == 0))
    for _ in range(times):
        region.put(data, flag=arrived)
    arrived.wait(4 + times)
    assert resident_bytes() - before < 24 << 20


def test_a_sender_cannot_run_far_ahead_of_its_receiver(team):
    window = team.window(2, "i8")
    last = team.size - 1
    plan = rma.plan_exchange(team, [(window.local[:1], window.at(last)[1:])] * (team.rank == 0))
    runs = 0
    if team.rank == 0:
        with pytest.raises(rma.WaitTimeout):
            for runs in range(40):
                window.local[0] = runs
                plan.run(timeout=0.1)
    team.barrier()
    if team.rank == 0:
        plan.wait()
        runs += 1
    for turn in range(runs, 40):
        window.local[0] = turn
        plan.run()
        assert team.rank != last or window.local[1] == turn


def test_many_schedules_started_at_once_are_awaited_in_any_order(team):
    peer = (team.rank + team.size // 2) % team.size
    window = team.window((70, 2), "i8")
    window.local[:, 0] = np.arange(70)
    plans = [
        rma.plan_exchange(team, [(window.local[i, :1], window.at(peer)[i, 1:])]) for i in range(70)
    ]
    if team.rank == 0:
        for plan in plans:
            plan.start()
    team.barrier()
    for plan in reversed(plans):
        plan.wait() if team.rank == 0 else plan.run()
    np.testing.assert_array_equal(window.local[:, 1], np.arange(70))


@pytest.mark.ranks(least=3)
def test_an_expired_halo_names_only_the_late_rank_and_can_be_resumed(team):
    window, last = team.window(3, "i8"), team.size - 1
    window.local[1] = team.rank + 1
    plan = rma.plan_halo(team, window, rma.Block((team.size,), (team.size,)), periodic=True)
    if team.rank != last:
        plan.start()
    team.barrier()
    if team.rank == 0:
        with pytest.raises(rma.WaitTimeout, match=rf"rank\(s\) {last} have not"):
            plan.wait(timeout=0.5)
    team.barrier()
    plan.run() if team.rank == last else plan.wait()
    left, right = neighbours(team)
    assert window.local.tolist() == [left + 1, team.rank + 1, right + 1]


def test_a_long_schedule_is_pipelined_through_bounded_staging(team):
    shape = (256 * team.size, 2048)
    rows, columns = rma.Block(shape, (team.size, 1)), rma.Block(shape, (1, team.size))
    whole = np.arange(np.prod(shape), dtype="f8").reshape(shape)
    source = whole[rows.slices(team.rank)].copy()
    target = np.zeros(columns.local_shape(team.rank), order="F")
    plan = rma.plan_reshard(team, source, rows, target, columns)
    assert int(re.search(r"scratch: (\d+)", plan.explain())[1]) <= 2 << 20
    for turn in range(2):
        plan.run()
        np.testing.assert_array_equal(target, whole[columns.slices(team.rank)] + turn)
        source += 1


def test_sums_from_every_route_are_added_in_one_order(team):
    window = team.window(2, "f8")
    window.local[0] = [1e16, 1.0, -1e16, 1.0][team.rank % 4]
    plan = rma.plan_exchange(team, [(window.local[:1], window.at(0)[1:])], op="sum")
    sums = set()
    for late in range(team.size):
        window.local[1] = 0.5
        time.sleep(0.02 * (team.rank == late))
        plan.run()
        sums.add(float(window.local[1]))
    assert len(sums) == 1


def test_collectives_carry_long_and_uneven_data(team):
    def data(rank):
        return bytes([rank]) * (100_000 * rank + 230)

    assert team.allgather(data(team.rank)) == [data(rank) for rank in range(team.size)]
    left, right = neighbours(team)
    assert team.exchange({right: data(team.rank)}) == {left: data(left)}


@pytest.mark.parametrize("call", ["fetch_add", "swap", "compare_swap"])
def test_an_atomic_on_elements_that_fill_several_messages(team, rng, call):
    # With MPI's atomics the owner makes a call for each element, which Open MPI sends over TCP.
    count = 300 if "one-sided" in repr(team._transport) else 70_000
    window, places, old = team.window(count, "i8"), rng.permutation(count), []
    values = np.arange(1, count + 1)
    for operands in [0, values], [values, -values]:
        region = window.at((team.rank + team.size // 2) % team.size)[places]
        old.append(getattr(region, call)(*operands[call != "compare_swap" :]))
    np.testing.assert_array_equal(old, [0 * values, values])
    team.barrier()
    np.testing.assert_array_equal(window.local[places], -values * (call != "fetch_add"))


def test_short_operations_never_overtake_long_ones(team):
    """Long data travels apart from its message, and some is received ahead of its turn."""
    _, right = neighbours(team)
    window, arrived, free = team.window(300_000, "i8"), team.flag(), team.flag()
    theirs, expected = window.at(right), np.zeros(300_000, "i8")
    sources = [
        np.repeat(np.arange(150_000) + turn, 2)[:: 1 + turn % 2][:150_000] for turn in range(6)
    ]
    for turn, source in enumerate(sources):
        part = slice(150_000 * (turn % 2), 150_000 * (turn % 2 + 1))
        theirs[part].put(source, local_flag=free)
        expected[part] = source
        arrived.add(rank=right)
        if turn % 2:
            arrived.wait(turn + 1)
            np.testing.assert_array_equal(window.local, expected)
            free.wait(turn + 1)
            team.barrier()


def test_ranks_may_get_long_data_from_each_other_at_once(team):
    peer, done = (team.rank + team.size // 2) % team.size, team.flag()
    window = team.window((4, 100_000), "i8")
    window.local[:] = np.arange(100_000) + team.rank
    team.barrier()
    indices = [np.s_[0], np.s_[1, :3], np.s_[2, ::2], np.s_[3]] * 4
    results = [window.at(peer)[index].get(local_flag=done) for index in indices]
    done.wait(len(indices))
    for index, result in zip(indices, results, strict=True):
        np.testing.assert_array_equal(result, window.local[index] - team.rank + peer)
