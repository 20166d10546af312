"""``schedule.bind``, for every kind of plan that has it."""

import gc
import time
import weakref

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, own, read, write

WIDTH = 6


def values(step, rank, shape):
    return 1000 * np.arange(np.prod(shape)).reshape(shape) + 10 * step + rank + 1


def array(team, place, shape):
    """Collective. Zeros that lie as ``place`` says."""
    if place == "mixed":
        window = array(team, "window", shape)
        return window if team.rank % 2 else array(team, "own", shape)
    if place == "window":
        return team.window(shape, "i8")
    if place == "in a window":
        return team.window((3, *shape), "i8").local[1]
    if place == "strided":
        return own(team, np.zeros((shape[0], 2 * shape[1]), "i8"))[:, ::2]
    if place == "transposed":
        return own(team, np.zeros(shape[::-1], "i8")).T
    return own(team, np.zeros(shape, "i8"))


class Plan:
    """One kind of plan, whose arrays all have one shape, and its result by NumPy."""

    count = 1

    def __init__(self, team, rows=4):
        self.team, self.shape = team, (rows, WIDTH)

    def arrays(self, place):
        return [array(self.team, place, self.shape) for _ in range(self.count)]

    def check_a_run(self, schedule, arrays, step):
        write(arrays[0], values(step, self.team.rank, self.shape))
        schedule.run()
        self.check(arrays, step)

    def check(self, arrays, step):
        everyone = [values(step, rank, self.shape) for rank in range(self.team.size)]
        assert_holds(arrays[-1], self.expected(everyone), f"in run {step}")

    def around(self, everyone, offset):
        return everyone[(self.team.rank + offset) % self.team.size]


class Halo(Plan):
    def plan(self, u):
        size = self.team.size
        layout = rma.Block((size * (self.shape[0] - 2),), (size,))
        return rma.plan_halo(self.team, u, layout, periodic=True)

    def expected(self, everyone):
        left, here, right = (self.around(everyone, offset) for offset in (-1, 0, 1))
        return np.concatenate([left[-2:-1], here[1:-1], right[1:2]])


class Ghosts(Plan):
    def plan(self, u):
        rank, rows = self.team.rank, self.shape[0]
        right = (rank + 1) % self.team.size
        ids = rank * rows + np.arange(rows - 1)
        return rma.plan_ghosts(self.team, u, ids, [right * rows], [right], reverse="sum")

    def expected(self, everyone):
        here = self.around(everyone, 0).copy()
        here[0] += self.around(everyone, -1)[-1]
        return here


class Reshard(Plan):
    count = 2

    def plan(self, source, target):
        size = self.team.size
        shape = (size * self.shape[0],)
        shifted = rma.Block(shape, (size,), ranks=[*range(1, size), 0])
        return rma.plan_reshard(self.team, source, rma.Block(shape, (size,)), target, shifted)

    def expected(self, everyone):
        return self.around(everyone, -1)


class Allreduce(Plan):
    def plan(self, u):
        return rma.plan_allreduce(self.team, u)

    def expected(self, everyone):
        return sum(everyone)


class AllreduceOut(Allreduce):
    count = 2

    def plan(self, u, out):
        return rma.plan_allreduce(self.team, u, out=out)


class ReducingReshard(Allreduce):
    count = 2

    def plan(self, source, target):
        layout = rma.Boxes(self.shape[:1], [(slice(None),)] * self.team.size)
        return rma.plan_reshard(self.team, source, layout, target, layout, op="sum")


class Blocks(Plan):
    def plan(self, blocks):
        ranks = np.full(self.shape[0], (self.team.rank + 1) % self.team.size)
        indices = np.arange(self.shape[0])[::-1].copy()
        schedule = rma.plan_blocks(self.team, blocks, ranks, indices)
        ranks[:] = indices[:] = 0  # A later bind must not look at them.
        return schedule

    def expected(self, everyone):
        return self.around(everyone, -1)[::-1]


KINDS = {
    kind.__name__: kind
    for kind in (Halo, Ghosts, Reshard, Allreduce, AllreduceOut, ReducingReshard, Blocks)
}
# Between them, arrays move to others that lie alike, and to every other kind of place.
PLACES = [
    "own",
    "own",
    "window",
    "window",
    "in a window",
    "mixed",
    "mixed",
    "strided",
    "transposed",
]


def test_every_kind_of_plan_moves_to_other_arrays_and_leaves_the_old_alone(team):
    for kind in KINDS.values():
        check_binds(kind(team), PLACES)


@pytest.mark.parametrize("kind", ["Reshard", "AllreduceOut"])
def test_large_arrays(team, kind):
    check_binds(KINDS[kind](team, rows=6000), ["own", "own", "own", "window", "window", "window"])


def check_binds(kind, places):
    arrays = kind.arrays(places[0])
    schedule = kind.plan(*arrays)
    for step, place in enumerate(places[1:]):
        kind.check_a_run(schedule, arrays, step)
        old, contents = arrays, [read(each) for each in arrays]
        arrays = kind.arrays(place)
        assert schedule.bind(*arrays) is schedule
        kind.check_a_run(schedule, arrays, step + 50)
        for each, content in zip(old, contents, strict=True):
            assert_holds(each, content, f"{type(kind).__name__} touched an old array")
            if isinstance(each, rma.Window) and place != "mixed" and places[step] != "mixed":
                each.close()
    schedule.close()


@pytest.mark.parametrize("place", ["own", "window"])
def test_an_omitted_argument_keeps_its_arrays(team, place):
    kind = Reshard(team)
    (source, target), (other, another) = kind.arrays(place), kind.arrays(place)
    schedule = kind.plan(source, target)
    kind.check_a_run(schedule.bind(target=other), [source, other], 0)
    kind.check_a_run(schedule.bind(another), [another, other], 1)
    kind.check_a_run(schedule.bind(), [another, other], 2)
    kind.check_a_run(schedule.bind(other, another), [other, another], 3)
    # The ranks need not give the same ones.
    schedule.bind(**({"source": source} if team.rank else {}))
    kind.check_a_run(schedule, [source if team.rank else other, another], 4)


def test_arrays_of_one_window_may_move_apart(team):
    kind = Halo(team)
    window = team.window((4, *kind.shape), "i8")
    given = [window.local[0], window.local[1]]
    schedule = kind.plan(given)
    given.clear()
    for step, pair in enumerate([(2, 3), (1, 0), (0, 3)]):
        arrays = [window.local[n] for n in pair]
        write(arrays[1], values(step + 20, team.rank, kind.shape))
        kind.check_a_run(schedule.bind(arrays).bind(), arrays[:1], step)
        kind.check(arrays, step + 20)


def test_a_source_that_was_given_twice_may_become_two(team):
    kind = Reshard(team)
    (source, first), (other, second) = kind.arrays("own"), kind.arrays("own")
    schedule = kind.plan([source, source], [first, second]).bind([source, other])
    write(other, values(1, team.rank, kind.shape))
    kind.check_a_run(schedule, [source, first], 0)
    kind.check([second], 1)


def test_a_rank_with_no_part_binds_none(team):
    layout = rma.Block((4,), (1,))
    new = own(team, np.zeros(6, "i8")) if team.rank == 0 else None
    old = own(team, np.zeros(6, "i8")) if team.rank == 0 else None
    halo = rma.plan_halo(team, old, layout, periodic=True).bind(new)
    if team.rank == 0:
        write(new, [0, 1, 2, 3, 4, 0])
    halo.run()
    if team.rank == 0:
        assert_holds(new, [4, 1, 2, 3, 4, 1])


def test_one_ranks_wrong_argument_is_raised_on_all_and_changes_nothing(team):
    kind = Reshard(team)
    arrays, (source, target) = kind.arrays("own"), kind.arrays("own")
    schedule = kind.plan(*arrays)
    wrong = [
        (ValueError, "shape", (source[1:], target), {}),
        (TypeError, "dtype", (source, own(team, np.zeros(kind.shape, "f8"))), {}),
        (ValueError, "overlap", (source, source), {}),
        (ValueError, "overlap", (arrays[1],), {}),
        (ValueError, "2 array", ([source, source], target), {}),
        (ValueError, "None", (None, target), {}),
        (TypeError, "window or an array", (source, 1.5), {}),
        (TypeError, "source and target", (source, target, target), {}),
        (TypeError, "source and target", (source,), {"source": source}),
        (TypeError, "source and target", (), {"array": source}),
    ]
    for step, (error, text, args, named) in enumerate(wrong):
        if team.rank != team.size - 1:
            args, named = (source, target), {}
        with pytest.raises(error, match=text):
            schedule.bind(*args, **named)
        kind.check_a_run(schedule, arrays, step)
    assert not read(target).any()


def test_bind_is_refused_during_a_run(team):
    kind = Halo(team)
    arrays, others = kind.arrays("own"), kind.arrays("own")
    schedule = kind.plan(*arrays)
    write(arrays[0], values(0, team.rank, kind.shape))
    schedule.start()
    with pytest.raises(rma.RmaError, match=r"wait\(\) for it before bind"):
        schedule.bind(*others)
    schedule.wait()
    kind.check(arrays, 0)


@pytest.mark.ranks(2)
def test_ranks_that_have_not_run_equally_often_cannot_bind(team):
    # Rank 0 sends to nobody, so its run ends by itself.
    layout, array = rma.Block((4,), (1,)), None if team.rank else own(team, np.zeros(6))
    schedule = rma.plan_halo(team, array, layout, periodic=True)
    if team.rank == 0:
        schedule.run()
    with pytest.raises(rma.MismatchError, match="the runs so far"):
        schedule.bind()


def test_bind_is_refused_while_a_run_is_queued(team):
    kind = Halo(team)
    arrays, others = kind.arrays("window"), kind.arrays("window")
    schedule, gate = kind.plan(*arrays), team.flag()
    write(arrays[0], values(0, team.rank, kind.shape))
    with team.stream() as stream:
        gate.wait(1, stream=stream)
        schedule.run(stream=stream)
        with pytest.raises(rma.RmaError, match="before bind"):
            schedule.bind(*others)
        gate.add(rank=team.rank)
        stream.synchronize()
        kind.check(arrays, 0)
        write(others[0], values(1, team.rank, kind.shape))
        schedule.bind(*others).run(stream=stream)
        stream.synchronize()
    kind.check(others, 1)


def test_a_plan_of_puts_and_a_closed_plan_have_no_bind(team):
    with pytest.raises(TypeError, match="no arrays to bind"):
        rma.plan_exchange(team, []).bind()
    kind = Halo(team)
    schedule = kind.plan(*kind.arrays("own"))
    schedule.close()
    with pytest.raises(rma.ClosedError):
        schedule.bind()


@pytest.mark.parametrize("place", ["own", "strided"])
def test_the_old_arrays_are_let_go(team, place):
    for kind in (each(team) for each in KINDS.values()):
        arrays = [np.zeros(kind.shape, "i8") for _ in range(kind.count)]
        schedule, references = kind.plan(*arrays), [weakref.ref(each) for each in arrays]
        arrays = kind.arrays(place)
        schedule.bind(*arrays)
        if any(reference() is not None for reference in references):
            gc.collect()
        assert all(reference() is None for reference in references), type(kind).__name__
        kind.check_a_run(schedule, arrays, 0)


def test_closing_the_new_window_closes_the_plan(team):
    kind = Halo(team)
    (old,), (new,) = kind.arrays("window"), kind.arrays("window")
    schedule = kind.plan(old).bind(new)
    new.close()
    with pytest.raises(rma.ClosedError, match="window"):
        schedule.run()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["run", "test", "another plan", "queued", "queued for ever"])
def test_a_run_that_waits_for_a_rank_inside_bind_is_a_mismatch(team, how):
    kind = Allreduce(team)
    arrays, others = kind.arrays("own"), kind.arrays("own")
    schedule = kind.plan(*arrays)
    running = kind.plan(*kind.arrays("own")) if how == "another plan" else schedule
    kind.check_a_run(schedule, arrays, 0)
    if team.rank and how.startswith("queued"):
        stream = team.stream()
        running.run(stream=stream, timeout=np.inf if how == "queued for ever" else None)
        with pytest.raises(rma.MismatchError, match="is in bind"):
            stream.synchronize()
    elif team.rank:
        running.start()
        with pytest.raises(rma.MismatchError, match="is in bind"):
            while how == "test" and not running.test():
                time.sleep(0.002)
            running.wait()
    # Joining the bind gives that run up.
    kind.check_a_run(schedule.bind(*others), others, 1)
    kind.check_a_run(schedule.bind(*arrays), arrays, 2)


@pytest.mark.ranks(2)
def test_a_slow_rank_ends_its_run_while_the_others_are_inside_bind(team):
    kind = Halo(team)
    arrays, others = kind.arrays("window"), kind.arrays("window")
    schedule = kind.plan(*arrays)
    write(arrays[0], values(0, team.rank, kind.shape))
    if team.rank == 0:
        time.sleep(0.3)
    schedule.run()
    kind.check(arrays, 0)
    if team.rank == 1:
        time.sleep(0.3)
    kind.check_a_run(schedule.bind(*others), others, 1)
