"""``close`` and ``with``."""

import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, neighbours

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
