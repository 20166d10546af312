"""The planners of collectives, run by a model of a team. No process is started."""

import functools
import itertools
import random
from collections import Counter, deque

import numpy as np
import pytest

from rmacore._planners.collectives import copies, reductions
from rmacore._planners.collectives.copies import Parcel
from rmacore._planners.collectives.reductions import Folding
from rmacore._planners.collectives.steps import (
    STAGING,
    STAGING_BYTES,
    AwaitPeer,
    CollectivePlan,
    Inlet,
    Move,
    RepeatSteps,
    SignalPeer,
)

SOURCE, TARGET, DIVISORS = range(3)
UFUNCS = [np.add, np.divide, np.subtract]
ADD, DIVIDE, SUBTRACT = range(3)


def unrolled(plan):
    for step in plan.steps:
        if not isinstance(step, RepeatSteps):
            yield step
            continue
        for turn in range(step.times):
            for each, (first, second) in zip(step.steps, step.advances, strict=True):
                if isinstance(each, AwaitPeer):
                    each = each._replace(times=each.times + turn * first)
                elif isinstance(each, Move):
                    source = each.source._replace(start=each.source.start + turn * first)
                    target = each.target._replace(start=each.target.start + turn * second)
                    each = each._replace(source=source, target=target)
                yield each


def run(plans, buffers, seed=0, runs=1):
    """Lets a random rank go as far as it can, until all have ended. The data is float32."""
    staging = [np.zeros(plan.staging_bytes // 4, "f4") for plan in plans]
    assert max(plan.staging_bytes for plan in plans) <= STAGING_BYTES
    counts = [Counter() for _ in plans]

    def view(rank, position, nbytes):
        buffer, start = position
        if isinstance(buffer, Inlet):
            array = staging[buffer.peer]
            start += plans[buffer.peer].inlets[rank][buffer.number]
        else:
            array = staging[rank] if buffer == STAGING else buffers[rank][buffer]
        assert start + nbytes <= array.nbytes
        return array[start // 4 : (start + nbytes) // 4]

    def follow(rank, plan):
        for number in range(runs):
            for step in unrolled(plan):
                if isinstance(step, AwaitPeer):
                    key = step.peer, step.event
                    while counts[rank][key] < step.times + number * plan.awaited[key]:
                        yield
                elif isinstance(step, SignalPeer):
                    signal(rank, *step)
                else:
                    source, target = (view(rank, end, step.nbytes) for end in step[:2])
                    if step.reduction is None:
                        target[:] = source
                    else:
                        UFUNCS[step.reduction](target, source, out=target)
                    if isinstance(step.target.buffer, Inlet):
                        signal(rank, step.target.buffer.peer, "arrived")

    def signal(rank, peer, event):
        counts[peer][rank, event] += 1
        if peer not in woken:
            woken.add(peer)
            (ready.append if shuffler.random() < 0.5 else ready.appendleft)(peer)

    shuffler = random.Random(seed)
    ranks = dict(enumerate(itertools.starmap(follow, enumerate(plans))))
    ready, woken = deque(shuffler.sample(list(ranks), len(ranks))), set(ranks)
    while ready:
        woken.remove(rank := ready.pop())
        if rank in ranks and next(ranks[rank], "ended"):
            del ranks[rank]
    assert not ranks, "deadlock"
    for plan, seen in zip(plans, counts, strict=True):
        assert seen == Counter({key: runs * count for key, count in plan.awaited.items()})


def planned(add, *arguments):
    plan = CollectivePlan()
    add(plan, *arguments)
    return plan


def values(size, length, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(size, length)) * 10.0 ** rng.integers(-3, 4, (size, 1))).astype("f4")


def by_the_rule(ufunc, parts):
    while len(parts) > 1:
        parts = [functools.reduce(ufunc, parts[at : at + 64]) for at in range(0, len(parts), 64)]
    return parts[0]


def blocked(size, each):
    return [rank - rank % each for rank in range(size)]


def dealt(size, count):
    return [rank % count for rank in range(size)]


def crossing(plans, nodes):
    """The bytes that each node sends to others."""
    totals = Counter()
    for rank, plan in enumerate(plans):
        totals[nodes[rank]] += sum(n for peer, n in plan.sent.items() if nodes[peer] != nodes[rank])
    return totals


PLACINGS = [
    ([0], 5000),
    ([0, 0], 1),
    ([0, 0], 700_001),
    ([0] * 5, 300_007),
    ([0] * 64, 70_001),
    ([0] * 65, 20_001),
    (blocked(7, 3), 400_003),
    (blocked(130, 8), 9001),
    (blocked(150, 100), 4001),
    (dealt(12, 3), 700_001),
    (dealt(70, 4), 3001),
    (list(range(67)), 33),
    (blocked(4100, 16), 17),
]


@pytest.mark.parametrize(("nodes", "length"), PLACINGS, ids=np.size)
@pytest.mark.parametrize("in_place", [False, True])
def test_allreduce_keeps_the_rule_on_bits_however_ranks_are_placed(nodes, length, in_place):
    # A subtraction shows any change of order, and a sum may swap two operands.
    reduction = SUBTRACT if in_place else ADD
    array = Folding(4 * length, SOURCE, TARGET, reduction, commutes=reduction == ADD)
    plans = [planned(reductions.add_allreduce, r, nodes, array) for r in range(len(nodes))]
    parts = values(len(nodes), length)
    expected = by_the_rule(UFUNCS[reduction], parts).copy()
    results = parts if in_place else np.zeros_like(parts)
    run(plans, list(zip(parts, results, strict=True)), runs=1 if in_place else 2)
    assert (results == expected).all()


@pytest.mark.parametrize("nodes", [[0] * 3, blocked(6, 2), blocked(65, 64)], ids=len)
def test_a_mean_is_divided_once(nodes):
    size, length = len(nodes), 5001
    array = Folding(4 * length, SOURCE, TARGET, ADD, True, (DIVISORS, DIVIDE))
    plans = [planned(reductions.add_allreduce, r, nodes, array) for r in range(size)]
    parts = values(size, length)
    expected = by_the_rule(np.add, parts) / size
    run(plans, [(part, part, np.full(length, size, "f4")) for part in parts])
    assert (parts == expected).all()


@pytest.mark.parametrize("each", [2, 8, 32])
def test_an_allreduce_sends_one_array_each_way_between_two_nodes(each):
    array = Folding(1 << 20, SOURCE, TARGET, ADD, True)
    for nodes, exact in (blocked(2 * each, each), False), (dealt(2 * each, 2), True):
        plans = [planned(reductions.add_allreduce, r, nodes, array, exact) for r in range(2 * each)]
        assert list(crossing(plans, nodes).values()) == [array.nbytes] * 2


def test_exact_arithmetic_may_be_folded_by_node():
    nodes, parts = dealt(9, 2), np.arange(9 * 5000, dtype="f4").reshape(9, -1)
    expected, array = parts.sum(axis=0), Folding(20_000, SOURCE, SOURCE, ADD, True)
    run(
        [planned(reductions.add_allreduce, r, nodes, array, True) for r in range(9)], parts[:, None]
    )
    assert (parts == expected).all()


@pytest.mark.parametrize(("size", "length"), [(2, 700_001), (3, 2500), (7, 300_001)])
@pytest.mark.parametrize("seed", range(3))
def test_mapped_ranks_read_results_from_each_others_staging(size, length, seed):
    array, parts = Folding(4 * length, SOURCE, TARGET, SUBTRACT, False), values(size, length)
    plans = [
        planned(reductions.add_allreduce, r, [0] * size, array, False, True) for r in range(size)
    ]
    results = np.zeros_like(parts)
    run(plans, list(zip(parts, results, strict=True)), seed, runs=2)
    assert (results == by_the_rule(np.subtract, parts)).all()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_mapped_ranks_reduce_several_arrays_where_they_lie(size):
    lengths = [1, 100_001, 0, 40]
    wholes = [values(size, length, seed=length) for length in lengths]
    expected = [by_the_rule(np.subtract, parts).copy() for parts in wholes]
    arrays = [Folding(4 * n, i * size, i * size, SUBTRACT, False) for i, n in enumerate(lengths)]
    plans = [planned(reductions.add_mapped_allreduce, r, size, arrays) for r in range(size)]
    run(plans, [[part for parts in wholes for part in parts]] * size)
    assert all((parts == total).all() for parts, total in zip(wholes, expected, strict=True))
    assert not any(plan.staging_bytes for plan in plans)


@pytest.mark.parametrize(
    ("size", "length"), [(1, 9), (4, 300_001), (9, 5), (70, 9001), (9, 400_000)]
)
@pytest.mark.parametrize("exclusive", [False, True])
def test_scan_gives_each_prefix(size, length, exclusive):
    parts = np.random.default_rng(0).integers(-99, 99, (size, length)).astype("f4")
    array, results = Folding(4 * length, SOURCE, TARGET, ADD, True), np.zeros_like(parts)
    plans = [planned(reductions.add_scan, r, size, array, exclusive) for r in range(size)]
    run(plans, list(zip(parts, results, strict=True)), runs=2)
    assert (results == parts.cumsum(axis=0) - exclusive * parts).all()


@pytest.mark.parametrize(("nodes", "length"), PLACINGS[:-1], ids=np.size)
def test_a_broadcast_enters_each_node_once(nodes, length):
    size, whole = len(nodes), values(1, length)[0]
    for root in {0, size // 2, size - 1}:
        plans = [
            planned(copies.add_broadcast, r, nodes, root, 4 * length, range(2)) for r in range(size)
        ]
        results = np.zeros((size, length), "f4")
        run(plans, [(whole if r == root else None, results[r]) for r in range(size)], runs=2)
        assert (results == whole).all()
        assert crossing(plans, nodes).total() == (len(set(nodes)) - 1) * 4 * length


@pytest.mark.parametrize(
    ("size", "messages", "longest"), [(1, 3, 99), (3, 12, 400_000), (99, 600, 20_000)]
)
@pytest.mark.parametrize("seed", range(3))
def test_pairwise_messages_arrive_in_order(size, messages, longest, seed):
    rng = np.random.default_rng(seed)
    buffers, sends, receives = ([[] for _ in range(size)] for _ in range(3))
    pairs = []
    for sender, receiver in rng.integers(0, size, (messages, 2)).tolist():
        data = rng.random(int(longest * max(rng.uniform(-0.2, 1), 0) ** 2), "f4")
        pairs.append((data, np.zeros_like(data)))
        sends[sender].append(Parcel(receiver, len(buffers[sender]), data.nbytes))
        buffers[sender].append(data)
        receives[receiver].append(Parcel(sender, len(buffers[receiver]), data.nbytes))
        buffers[receiver].append(pairs[-1][1])
    plans = [planned(copies.add_pairwise, r, size, sends[r], receives[r]) for r in range(size)]
    run(plans, buffers, seed, runs=2)
    assert all((data == arrived).all() for data, arrived in pairs)


def rows(plan):
    return sum(len(step.steps) if isinstance(step, RepeatSteps) else 1 for step in plan.steps)


@pytest.mark.parametrize("each", [1, 8, 100, 10_000])
@pytest.mark.parametrize("nbytes", [40_000, 8 << 20, 8 << 30])
def test_a_rank_of_ten_thousand_has_a_small_plan(each, nbytes):
    size = 10_000
    nodes, array = blocked(size, each), Folding(nbytes, SOURCE, TARGET, ADD, True)
    for rank in 0, 63, 4032, 4095, 8191, size - 1:
        for plan, peers, arrays in [
            (planned(reductions.add_allreduce, rank, nodes, array), 200, 16),
            (planned(reductions.add_scan, rank, size, array, True), 28, 15),
            (planned(copies.add_broadcast, rank, nodes, 4095, nbytes, range(2)), 5, 4),
        ]:
            assert len({*plan.sent, *plan.received}) <= peers
            assert plan.sent.total() <= arrays * nbytes
            assert plan.staging_bytes <= STAGING_BYTES
            assert rows(plan) <= 40 * peers


def test_the_root_of_ten_thousand_gathers_within_the_staging():
    receives = [Parcel(peer, peer, 1 << 16) for peer in range(1, 10_000)]
    plan = planned(copies.add_pairwise, 0, 10_000, [], receives)
    assert plan.staging_bytes <= STAGING_BYTES
    assert plan.received.total() == 9999 << 16
