"""``plan_exchange``, and the rules that every schedule keeps."""

import gc
import time
import weakref

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import (
    assert_holds,
    filled,
    interrupt,
    neighbours,
    own,
    read,
    write,
)

kinds = pytest.mark.parametrize("kind", ["windows", "scattered", "own source", "own arrays"])


class Shift:
    """A schedule that moves each rank's array to the rank on its right."""

    def __init__(self, team, kind="windows", length=64, step=1):
        self.team, self.length = team, length

        def array(in_window):
            if kind == "scattered":
                return team.window(2 * length, "i8")
            if in_window:
                return team.window(length, "i8")
            return own(team, np.zeros(length * step, "i8"))[::step]

        self.source, self.target = array(kind == "windows"), array(kind != "own arrays")
        if kind == "own arrays":
            shape, grid = (team.size * length,), (team.size,)
            shifted = rma.Block(shape, grid, ranks=[*range(1, team.size), 0])
            self.plan = rma.plan_reshard(
                team, self.source, rma.Block(shape, grid), self.target, shifted
            )
        elif kind == "scattered":
            region = self.target.at(neighbours(team)[1])[::2]
            self.source, self.target = self.source.local[::2], self.target.local[::2]
            self.plan = rma.plan_exchange(team, [(self.source, region)])
        else:
            source = self.source.local if kind == "windows" else rma.local(self.source)
            self.plan = rma.plan_exchange(team, [(source, self.target.at(neighbours(team)[1]))])

    def fill(self, step):
        write(self.source, self._values(step, self.team.rank))

    def check(self, step):
        assert_holds(self.target, self._values(step, neighbours(self.team)[0]), f"in run {step}")

    def _values(self, step, rank):
        return 1000 * np.arange(self.length) + 10 * step + rank + 1


def test_any_fixed_set_of_puts(team, rng):
    """Each target element is fed by a random element of a random rank, or by none."""
    length = 40
    senders = rng.integers(-1, team.size, (team.size, length))
    picks = rng.integers(length, size=(team.size, length))
    source, target = team.window(length, "i8"), team.window(length, "i8")
    pairs = []
    for rank in range(team.size):
        mine = rng.permutation(length)
        for places in np.array_split(mine[senders[rank, mine] == team.rank], 2):
            pairs.append((source.at(team.rank)[picks[rank, places]], target.at(rank)[places]))
    with rma.plan_exchange(team, pairs) as plan:
        for step in range(1, 4):
            write(source, step * (100 * (team.rank + 1) + np.arange(length)))
            plan.run()
            sender, pick = senders[team.rank], picks[team.rank]
            assert_holds(target, np.where(sender < 0, 0, step * (100 * (sender + 1) + pick)))


def test_one_window_holds_sources_and_targets(team):
    left, right = neighbours(team)
    window = filled(team, np.full((5, 4), team.rank))
    edges = [
        (window.local[:, 2], window.at(right)[:, 0]),
        (window.local[:, 1], window.at(left)[:, 3]),
    ]
    rma.plan_exchange(team, edges).run()
    assert_holds(window, [[left, team.rank, team.rank, right]] * 5)


def test_ranks_may_have_nothing_to_do(team):
    window = filled(team, [team.rank + 1, 0])
    pairs = [(window.local[:1], window.at(team.size - 1)[1:])] if team.rank == 0 else []
    for plan in (rma.plan_exchange(team, pairs), rma.plan_exchange(team, [])):
        plan.run()
        plan.run()
    assert_holds(window, [team.rank + 1, team.rank == team.size - 1])


@kinds
def test_planning_moves_nothing(team, kind):
    shift = Shift(team, kind)
    shift.fill(0)
    team.barrier()
    assert not read(shift.target).any()
    assert str(neighbours(team)[1]) in shift.plan.explain()


@kinds
def test_a_fast_rank_never_overwrites_a_slow_one(team, kind):
    shift = Shift(team, kind)
    for step in range(3 * min(team.size, 4)):
        shift.fill(step)
        shift.plan.run()
        # The source is free as soon as the wait returns.
        write(shift.source, -1)
        if team.rank == step // 3:
            time.sleep(0.003)
            team.progress()
        shift.check(step)


@kinds
def test_start_waits_for_no_peer_and_releases_the_targets(team, kind):
    shift = Shift(team, kind)
    shift.fill(0)
    if team.rank == 0:
        shift.plan.start()
    team.barrier()
    if team.rank:
        assert not read(shift.target).any()
        shift.plan.start()
    shift.plan.wait()
    shift.check(0)


@kinds
def test_any_blocking_call_serves_a_started_schedule(team, kind):
    shift = Shift(team, kind, length=50_000)
    shift.fill(0)
    if team.rank == 0:
        shift.plan.start()
    team.barrier()
    if team.rank:
        shift.plan.run()
    team.barrier()
    if team.rank == 0:
        shift.plan.wait()
    shift.check(0)


def test_schedules_are_started_and_awaited_in_any_order(team, rng):
    shifts = [Shift(team, kind) for kind in ("windows", "own source", "own arrays", "own arrays")]
    for step in range(4):
        orders = rng.permuted(np.tile(np.arange(4), (team.size, 2, 1)), axis=2)
        starting, waiting = orders[team.rank]
        for n in starting:
            shifts[n].fill(4 * step + n)
            shifts[n].plan.start()
        for n in waiting:
            shifts[n].plan.wait()
            shifts[n].check(4 * step + n)


@pytest.mark.parametrize("step", [1, 2], ids=["adjacent", "strided"])
def test_own_arrays_may_be_larger_than_staging(team, step):
    """A backend may read long runs of a peer's own array directly, but hardly short ones."""
    shift = Shift(team, "own arrays", length=600_011, step=step)
    for run in range(2):
        shift.fill(run)
        shift.plan.run()
        shift.check(run)


@pytest.mark.ranks(least=2)
@kinds
def test_an_expired_wait_can_be_tried_again(team, kind):
    shift = Shift(team, kind)
    shift.fill(0)
    if team.rank == 0:
        with pytest.raises(rma.WaitTimeout, match="rank 0"):
            shift.plan.run(timeout=0.01)
        with pytest.raises(rma.WaitTimeout):
            shift.plan.wait(timeout=0)
    team.barrier()
    if team.rank:
        shift.plan.start()
    shift.plan.wait()
    shift.check(0)


def test_starting_twice_is_an_error(team):
    shift = Shift(team)
    shift.fill(0)
    shift.plan.start()
    with pytest.raises(rma.RmaError):
        shift.plan.start()
    shift.plan.wait()
    shift.check(0)


@pytest.mark.parametrize("synchronized", [False, True])
def test_a_wait_with_no_start_is_an_error_after_a_run_on_a_stream_too(team, synchronized):
    shift, stream = Shift(team), team.stream()
    with pytest.raises(rma.RmaError, match="not started"):
        shift.plan.wait()
    shift.fill(0)
    shift.plan.run(stream=stream)
    if synchronized:
        stream.synchronize()
    for where in None, stream:
        with pytest.raises(rma.RmaError, match="not started"):
            shift.plan.wait(stream=where)
    stream.synchronize()
    shift.fill(1)
    shift.plan.run()
    shift.check(1)


@pytest.mark.needs("host_memory")
@pytest.mark.ranks(least=2)
def test_a_queued_wait_that_expired_can_be_tried_again(team):
    shift, stream = Shift(team), team.stream()
    shift.fill(0)
    if team.rank == 0:
        shift.plan.run(timeout=0.01, stream=stream)
        with pytest.raises(rma.WaitTimeout):
            stream.synchronize()
        with pytest.raises(rma.RmaError, match="wait again"):
            shift.plan.start()
    team.barrier()
    if team.rank:
        shift.plan.start()
    shift.plan.wait()
    shift.check(0)


class Interruption(Exception):
    pass


@pytest.mark.ranks(most=3)
@pytest.mark.parametrize(
    ("call", "error"),
    [("run", KeyboardInterrupt), ("start", Interruption), ("wait", Interruption)],
)
def test_after_an_exception_a_schedule_makes_a_whole_run_or_refuses(team, call, error):
    """The exception comes before, or after, each function that the schedule itself calls."""
    window = team.window((100, 2), "i8")
    for point in range(100):
        pair = window.local[point]
        plan = rma.plan_exchange(team, [(pair[:1], window.at(team.rank)[point, 1:])])
        write(pair, [1, 0])
        if call == "wait":
            plan.start()
        points = iter(range(point, -1, -1))

        def is_due(frame, event, points=points, plan=plan):
            inside = frame.f_back.f_locals.get("self") is plan
            return inside and event in ("call", "return") and not next(points)

        interrupted = interrupt(getattr(plan, call), error, is_due)
        try:
            plan.wait()
        except rma.RmaError:
            pass
        else:
            assert_holds(pair, [1, 1], f"at point {point}")
        try:
            plan.run()
            write(pair, [2, 0])
            plan.run()
        except rma.RmaError:
            assert interrupted
        else:
            assert_holds(pair, [2, 2], f"at point {point}")
        plan.close()
        if not team.allreduce(int(interrupted)):
            break
    assert 0 < point < 99


@pytest.mark.ranks(least=2)
def test_after_an_interrupted_run_only_wait_resumes_it(team):
    def blocks_for_peers(frame, event):
        return frame.f_code.co_name == "block" and frame.f_locals["timeout"] <= 0.05

    shift = Shift(team)
    shift.fill(0)
    if team.rank == 0:
        assert interrupt(lambda: shift.plan.run(timeout=0.05), KeyboardInterrupt, blocks_for_peers)
        with pytest.raises(rma.RmaError, match="interrupted"):
            shift.plan.run()
    team.barrier()
    if team.rank:
        shift.plan.start()
    shift.plan.wait()
    shift.check(0)


def test_a_new_schedule_is_untouched_by_a_closed_one(team):
    for step in range(3):
        shift = Shift(team, "own arrays")
        with shift.plan:
            for run in range(3 - step):
                shift.fill(3 * step + run)
                shift.plan.run()
                shift.check(3 * step + run)


WRONG_PAIRS = {
    "a copy": (TypeError, "rma.local", lambda w: [(w.local[[0, 1]], w.at(0)[2:])]),
    "dtype": (TypeError, "float32", lambda w: [(rma.local(np.ones(2, "f4")), w.at(0)[2:])]),
    "shape": (ValueError, "3", lambda w: [(rma.local(np.ones(3)), w.at(0)[2:])]),
    "same target": (ValueError, None, lambda w: [(w.local[:2], w.at(0)[2:])] * 2),
}


@pytest.mark.parametrize("wrong", WRONG_PAIRS)
def test_one_ranks_wrong_pair_is_raised_on_all(team, wrong):
    error, words, pairs = WRONG_PAIRS[wrong]
    window = team.window(4, "f8")
    with pytest.raises(error, match=words):
        rma.plan_exchange(team, pairs(window) if team.rank == team.size - 1 else [])
    shift = Shift(team)
    shift.fill(0)
    shift.plan.run()
    shift.check(0)


def test_a_dropped_schedule_lets_go_of_its_arrays_and_the_ranks_need_not_drop_together(team):
    layout = rma.Block((team.size,), (team.size,))
    left, right = neighbours(team)
    plans, arrays = [], []
    for turn in range(4):
        array = own(team, [0, team.rank + turn, 0])
        plans.append(rma.plan_halo(team, array, layout, periodic=True))
        plans[-1].run()
        assert_holds(array, [left + turn, team.rank + turn, right + turn])
        arrays.append(weakref.ref(array))
        del array
        if (team.rank + turn) % 2:
            plans.clear()
    plans.clear()
    rma.plan_exchange(team, []).close()
    gc.collect()
    assert [array() for array in arrays] == [None] * 4


def test_a_schedule_that_is_dropped_while_started_or_queued_still_does_its_part(team):
    layout = rma.Block((team.size,), (team.size,))
    left, right = neighbours(team)
    started, queued = (filled(team, [0, team.rank, 0]) for _ in range(2))
    with team.stream() as stream:
        plans = [rma.plan_halo(team, each, layout, periodic=True) for each in (started, queued)]
        plans[0].start()
        plans[1].run(stream=stream)
        if team.rank == 0:
            plans.clear()
        rma.plan_exchange(team, []).close()
        if team.rank:
            plans[0].wait()
            assert_holds(started, [left, team.rank, right])
        stream.synchronize()
    team.barrier()
    assert_holds(queued, [left, team.rank, right])
