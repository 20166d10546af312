"""The order of a run: repeatable, hostile, and fair to loops that poll."""

import numpy as np
import pytest

import rmacore as rma

SEEDS = range(8)


def simulate(program, ranks, seed, *args):
    return rma.run(program, ranks, backend="sim", args=args, options={"seed": seed})


def busy(team, log):
    tickets, window = team.window(1, "i8").at(0)[0], team.window((3, team.size), "i8")
    flags, stream = [team.flag() for _ in range(team.size)], team.stream()
    for step in range(3):
        log.append((team.rank, "ticket", tickets.fetch_add(1)))
        stream.launch(log.append, (team.rank, "kernel", step))
        for rank in range(team.size):
            window.at(rank)[step, team.rank].put(1, flag=flags[team.rank])
        arrived = rma.wait_some([(flag, step + 1) for flag in flags])
        log.append((team.rank, arrived, window.local.tolist()))


def test_a_seed_replays_its_run_and_others_differ():
    def trace(seed):
        log = []
        simulate(busy, 4, seed, log)
        return repr(log)

    traces = [trace(seed) for seed in SEEDS]
    assert [trace(seed) for seed in SEEDS] == traces
    assert len(set(traces)) == len(SEEDS)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("waits", [False, True])
def test_a_read_without_its_wait_is_wrong(seed, waits):
    def main(team):
        window, arrived, done = team.window(1, "i8"), team.flag(), team.flag()
        window.at(1 - team.rank).put(7, flag=arrived, local_flag=done)
        done.wait(1)
        team.allgather(None)
        if waits:
            arrived.wait(1)
        return int(window.local[0])

    assert simulate(main, 2, seed) == [7 * waits] * 2


@pytest.mark.parametrize("seed", SEEDS)
def test_one_senders_flag_brings_no_other_senders_data(seed):
    def main(team):
        window, arrived = team.window(2, "i8"), [team.flag(), team.flag()]
        if team.rank < 2:
            window.at(2)[team.rank].put(7, flag=arrived[team.rank])
        team.allgather(None)
        if team.rank == 2:
            arrived[0].wait(1)
        seen = window.local.tolist()
        team.allgather(None)
        return seen

    assert simulate(main, 3, seed)[2] == [7, 0]


@pytest.mark.parametrize("seed", SEEDS)
def test_gets_streams_and_schedules_are_late(seed):
    def main(team):
        window, done, stream = team.window(2, "i8"), team.flag(), team.stream()
        window.local[0] = 7
        plan = rma.plan_exchange(team, [(window.local[:1], window.at(1 - team.rank)[1:])])
        out, ran = np.zeros(1, "i8"), []
        window.at(1 - team.rank)[:1].get(out, local_flag=done)
        plan.start()
        stream.launch(ran.append, 7)
        early = [out[0], window.local[1], sum(ran)]
        done.wait(1)
        plan.wait()
        stream.synchronize()
        return early, [out[0], window.local[1], sum(ran)]

    assert simulate(main, 2, seed) == [([0, 0, 0], [7, 7, 7])] * 2


def test_a_source_is_read_late():
    def main(team):
        window, done, source = team.window(1, "i8"), team.flag(), np.array([1])
        window.at(0).put(source, local_flag=done)
        source[0] = 2
        team.flush()
        return int(window.local[0])

    assert rma.run(main, 1, backend="sim", options={"races": False}) == [2]


def test_some_seed_overwrites_data_that_was_released_too_soon():
    def main(team, fixed):
        window, arrived, released, seen = team.window(1, "i8"), team.flag(), team.flag(), []
        for step in range(20):
            if team.rank == 0:
                released.wait(step)
                window.at(1).put(step, flag=arrived)
                continue
            arrived.wait(step + 1)
            value = int(window.local[0])
            released.add(rank=0)
            seen.append(value if fixed else int(window.local[0]))
        return seen

    for fixed in False, True:
        assert fixed == all(simulate(main, 2, seed, fixed)[1] == [*range(20)] for seed in SEEDS)


def expires(flag):
    try:
        flag.wait(1, timeout=0)
    except rma.WaitTimeout:
        return True
    return False


POLLS = {
    "test": lambda team, window, flag: flag.test(1),
    "value": lambda team, window, flag: flag.value,
    "wait": lambda team, window, flag: not expires(flag),
    "progress": lambda team, window, flag: team.progress() or window.local[0],
    "read_value": lambda team, window, flag: window.at(0)[1].read_value(),
    "fetch_add": lambda team, window, flag: window.at(0)[1].fetch_add(0),
    "get": lambda team, window, flag: window.at(0)[1].get(),
}


@pytest.mark.parametrize("poll", POLLS)
def test_a_polling_loop_lets_others_run_and_their_data_land(poll):
    def main(team):
        window, flag, stream = team.window(2, "u8"), team.flag(), team.stream()
        if team.rank == 0:
            while not POLLS[poll](team, window, flag):
                pass
        else:
            window.at(0)[0].put(7, flag=flag, stream=stream)
            window.at(0)[1].write_value(1, stream=stream)
            stream.synchronize()
        seen = int(window.local[0])
        team.allgather(None)
        return seen

    for seed in SEEDS:
        assert simulate(main, 2, seed) == [7, 0]
