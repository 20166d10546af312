"""``close`` and ``with``."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, neighbours, own

# How to make each kind of object, and a use of it.
KINDS = {
    "team": (lambda team: team.split(0), lambda team: team.barrier()),
    "window": (lambda team: team.window(1, "f8"), lambda window: window.at(0).get()),
    "flag": (lambda team: team.flag(), lambda flag: flag.wait(0)),
    "private flag": (lambda team: team.private_flag(), lambda flag: flag.wait(0)),
    "schedule": (lambda team: rma.plan_exchange(team, []), lambda plan: plan.run()),
    "stream": (lambda team: team.stream(), lambda stream: stream.launch(int)),
}
kinds = pytest.mark.parametrize("kind", KINDS)


@kinds
def test_with_closes_and_closing_again_does_nothing(team, kind):
    make, use = KINDS[kind]
    made = make(team)
    with made as entered:
        assert entered is made
        use(made)
    if team.rank == 0:
        made.close()
    with pytest.raises(rma.ClosedError):
        use(made)
    assert team.allreduce(1) == team.size


def test_closing_a_team_closes_what_it_made(team):
    made = [(make(team), use) for make, use in KINDS.values()]
    team.close()
    for one, use in made:
        with pytest.raises(rma.ClosedError):
            use(one)
        one.close()
    for make, _ in KINDS.values():
        with pytest.raises(rma.ClosedError):
            make(team)


def test_a_region_in_use_notices_that_its_window_or_flag_has_closed(team):
    window, flag = team.window(team.size, "i8"), team.flag()
    region = window.at(neighbours(team)[1])[team.rank]
    region.put(1, flag=flag)
    flag.close()
    with pytest.raises(rma.ClosedError):
        region.put(2, flag=flag)
    window.close()
    for use in (lambda: region.put(3), region.get, lambda: region.fetch_add(1)):
        with pytest.raises(rma.ClosedError):
            use()


def test_closing_a_window_completes_the_puts_to_it(team):
    left, right = neighbours(team)
    with team.window(30_000, "i8") as window:
        local = window.local
        window.at(right).put(team.rank + 1)
    assert_holds(local, [left + 1] * 30_000)


def test_a_schedule_cannot_run_on_a_closed_window(team):
    window = team.window(2, "i8")
    plan = rma.plan_exchange(team, [(window.local[:1], window.at(neighbours(team)[1])[1:])])
    plan.run()
    window.close()
    with pytest.raises(rma.ClosedError):
        plan.run()


@pytest.mark.parametrize("kind", ["window", "flag", "schedule"])
def test_leaving_by_an_exception_communicates_nothing(team, kind):
    made = KINDS[kind][0](team)
    if team.rank == 0:
        with pytest.raises(KeyError), made:
            raise KeyError
    assert team.allgather(team.rank) == list(range(team.size))


@pytest.mark.needs("threads")
def test_a_thread_that_waits_on_what_is_closed_gets_closed_error(team):
    flag, private, window = team.flag(), team.private_flag(), team.window(1, "u8")
    word = window.at(team.rank)[0]
    waits = [
        lambda: flag.wait(1),
        lambda: private.wait(1, timeout=30),
        lambda: rma.wait_any([(flag, 1)]),
        lambda: word.wait_value(1),
    ]
    with ThreadPoolExecutor(len(waits)) as pool:
        outcomes = [pool.submit(wait) for wait in waits]
        time.sleep(0.02)
        for made in flag, private, window:
            made.close()
        for successor in team.flag(), team.private_flag():
            successor.add(rank=team.rank)
        team.barrier()
        for outcome in outcomes:
            assert isinstance(outcome.exception(20), rma.ClosedError)


def test_closing_completes_the_queued_operations_that_are_not_blocked(team):
    window, flag, stream = team.window(1, "i8"), team.flag(), team.stream()
    local, source = window.local, own(team, [1])
    for count in range(1, 21):
        window.at(team.rank).accumulate(source, flag=flag, stream=stream)
        flag.wait(count, stream=stream)
    flag.close()
    window.close()
    stream.synchronize()
    assert_holds(local, [20])


# Each stream is given half a second, so the uses are spread over the ranks.
QUEUED_USES = {
    "flag": [
        lambda flag, word, go, **queued: flag.wait(1, **queued),
        lambda flag, word, go, **queued: (go(), word.put(1, flag=flag, **queued)),
        lambda flag, word, go, **queued: (go(), word.put(1, local_flag=flag, **queued)),
    ],
    "window": [
        lambda flag, word, go, **queued: word.wait_value(1, **queued),
        lambda flag, word, go, **queued: (go(), word.put(1, **queued)),
        lambda flag, word, go, **queued: (go(), word.write_value(1, **queued)),
    ],
}


@pytest.mark.ranks(least=3)
@pytest.mark.parametrize("kind", QUEUED_USES)
def test_a_blocked_stream_that_uses_what_is_closed_gets_closed_error(team, kind):
    window, flag, gate, stream = team.window(1, "u8"), team.flag(), team.flag(), team.stream()
    local, use = window.local, QUEUED_USES[kind][team.rank % 3]
    use(flag, window.at(team.rank)[0], lambda: gate.wait(1, stream=stream), stream=stream)
    (flag if kind == "flag" else window).close()
    successor = team.flag()
    gate.add(rank=team.rank)
    with pytest.raises(rma.ClosedError):
        stream.synchronize(timeout=20)
    assert successor.value == 0
    assert_holds(local, [0])


@pytest.mark.ranks(least=2)
def test_a_queued_put_notices_that_a_peer_has_closed_its_private_flag(team):
    window, gate, private = team.window(1, "i8"), team.flag(), team.private_flag()
    right, stream, source = neighbours(team)[1], team.stream(), own(team, [1])
    theirs = team.allgather(private.id)[right]
    if team.rank == 0:
        gate.wait(1, stream=stream)
        window.at(right).put(source, flag=theirs, stream=stream)
    team.barrier()
    if team.rank:
        private.close()
    successor = team.private_flag()
    team.barrier()
    if team.rank == 0:
        gate.add(rank=0)
        with pytest.raises(rma.ClosedError):
            stream.synchronize()
    team.barrier()
    assert successor.value == 0
