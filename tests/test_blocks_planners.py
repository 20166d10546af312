"""The planners of in-place redistribution, alone: all ranks in one thread, and no team."""

import math
import tracemalloc
from collections import Counter, defaultdict, deque

import numpy as np
import pytest

from rmacore._planners.blocks import balanced
from rmacore._planners.blocks.actions import Load, SendMessages, in_lock_step
from rmacore._planners.blocks.credits import plan_by_credits
from rmacore._planners.blocks.cyclic import plan_cyclic
from rmacore._planners.blocks.landing import ReceiveMode, choose_mode, land
from rmacore._planners.blocks.routing import NO_SLOTS, arrive_at, depart
from rmacore._planners.blocks.shuffle import Rotation, Slide, plan_shuffle

PLANNERS = {
    "balanced": balanced.plan_balanced,
    "credits": lambda rank, loads, sends, receives: plan_by_credits(rank, loads[rank], receives),
    "cyclic": lambda rank, loads, sends, receives: plan_cyclic(rank, loads, sends, 64),
    "cyclic by 1": lambda rank, loads, sends, receives: plan_cyclic(rank, loads, sends, 1),
}


def transposed(rows):
    columns = [{} for _ in rows]
    for sender, row in enumerate(rows):
        for receiver, count in row.items():
            columns[receiver][sender] = count
    return columns


def plan(planner, loads, rows, **listening):
    ranks = enumerate(zip(rows, transposed(rows), strict=True))
    return in_lock_step(
        [PLANNERS[planner](rank, loads, *counts) for rank, counts in ranks], **listening
    )


def full_ranks(rng, size, blocks, scratch):
    """The loads and counts of a random permutation of ranks that have no free slot."""
    targets = rng.permutation(size * blocks).reshape(size, blocks) // blocks
    rows = [dict(Counter(row[row != rank].tolist())) for rank, row in enumerate(targets)]
    return [Load(len(row), sum(row.values()), 0, scratch, scratch) for row in rows], rows


def check_actions(plans, loads, rows):
    """Every block is sent once, no rank overflows, and no rank waits for ever."""
    sent, received = defaultdict(list), defaultdict(list)
    for rank, (actions, load) in enumerate(zip(plans, loads, strict=True)):
        spare = load.spare
        for times, sends, receives in actions:
            arriving = sum(receives.values())
            gain = arriving - sum(sends.values())
            least = min(spare, spare - (times - 1) * gain)
            assert times > 0 and arriving <= min(load.intake, least + load.overflow)
            spare -= times * gain
            for peer, count in sends.items():
                sent[rank, peer].append((times, count))
            for peer, count in receives.items():
                received[peer, rank].append((times, count))
    assert sent == received
    totals = {pair: sum(map(math.prod, parts)) for pair, parts in sent.items()}
    assert totals == {(i, j): n for i, row in enumerate(rows) for j, n in row.items()}

    # An action can end once each of its peers has reached the action that it shares with it.
    queues = [deque(actions) for actions in plans]
    entered, ended = Counter(), Counter()

    def links(rank):
        _, sends, receives = queues[rank][0] if queues[rank] else (0, (), ())
        return [(rank, peer, "to") for peer in sends] + [(rank, peer, "from") for peer in receives]

    for rank in range(len(plans)):
        entered.update(links(rank))
    opposite = {"to": "from", "from": "to"}
    candidates = set(range(len(plans)))
    while candidates:
        rank = candidates.pop()
        mine = links(rank)
        if mine and all(entered[j, i, opposite[side]] > ended[i, j, side] for i, j, side in mine):
            ended.update(mine)
            queues[rank].popleft()
            entered.update(links(rank))
            candidates.update([rank], (peer for _, peer, _ in links(rank)))
    assert not any(queues), "deadlock"


def rounds(plans):
    return max(sum(action.times for action in actions) for actions in plans)


@pytest.mark.parametrize(
    ("planner", "size", "blocks", "scratch"),
    [(planner, *shape) for planner in PLANNERS for shape in [(2, 99, 1), (7, 50, 3), (24, 30, 4)]]
    + [("balanced", 1024, 24, 8), ("cyclic", 1024, 12, 4)],
)
def test_full_ranks_can_be_permuted_at_random(planner, size, blocks, scratch):
    loads, rows = full_ranks(np.random.default_rng(size), size, blocks, scratch)
    check_actions(plan(planner, loads, rows), loads, rows)


@pytest.mark.parametrize("scratch", [1, 5, 64, 1000])
@pytest.mark.parametrize("size", [2, 3, 16])
def test_balanced_takes_the_least_number_of_rounds(size, scratch):
    loads, rows = full_ranks(np.random.default_rng(size), size, 200, scratch)
    busiest = max(load.incoming for load in loads)
    assert rounds(plan("balanced", loads, rows)) == math.ceil(busiest / scratch)


def test_many_ranks_plan_without_the_matrix_in_about_as_many_rounds():
    loads, rows = full_ranks(np.random.default_rng(0), balanced.MATRIX_RANKS + 1, 128, 16)

    def listen(requests):
        assert all(
            isinstance(each, SendMessages) or isinstance(each.value, int) for each in requests
        )

    assert rounds(plan("balanced", loads, rows, listen=listen)) <= 2 * 128 / 16


@pytest.mark.parametrize("planner", PLANNERS)
def test_the_number_of_actions_does_not_grow_with_the_rounds(planner):
    rows = [{(rank + 1) % 5: 10**9} for rank in range(5)]
    loads = [Load(1, 10**9, 0, 1, 1)] * 5
    plans = plan(planner, loads, rows)
    assert rounds(plans) == 10**9
    assert max(map(len, plans)) <= 3


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_rank_with_room_takes_everything_at_once(planner):
    rows = [{}, {0: 100}, {0: 100}]
    loads = [Load(0, 200, 200, 200, 0), *[Load(1, 0, 0, 1, 1)] * 2]
    assert rounds(plan(planner, loads, rows)[1:]) == 1


def test_the_cyclic_root_asks_for_edges_in_chunks():
    loads, rows = full_ranks(np.random.default_rng(0), 12, 100, 4)
    chunks, batches, asked = [], [], {}

    def listen(requests):
        if isinstance(next(iter(requests[0].messages.values()), None), tuple):
            asked.update({rank: order.edges_wanted for rank, order in requests[0].messages.items()})
            batches.extend(len(order.moves) for order in requests[0].messages.values())
            return
        for rank, request in enumerate(requests):
            for receiver, edges in request.messages.items():
                assert (receiver, len(edges)) == (0, asked.pop(rank))
                chunks.append(len(edges))

    plans = in_lock_step([plan_cyclic(rank, loads, rows[rank], 3) for rank in range(12)], listen)
    check_actions(plans, loads, rows)
    assert sum(chunks) == sum(map(len, rows))
    assert max(chunks) == 3 and max(batches) <= 3


def test_the_memory_of_the_cyclic_root_does_not_grow_with_the_edges():
    size = 96

    def peak(degree):
        """Plays the other ranks, which make up their edges only when asked."""
        loads = [Load(degree, degree, 0, 1, 1)] * size
        root = plan_cyclic(0, loads, {}, 4)
        steps = [iter(range(1, degree + 1)) for _ in loads]
        tracemalloc.start()
        try:
            orders = next(root).messages
            while not any(order.is_last for order in orders.values()):
                root.send({})
                chunks = {
                    rank: [((rank + next(steps[rank])) % size, 1) for _ in range(edges_wanted)]
                    for rank, (_, edges_wanted, _) in orders.items()
                }
                orders = root.send(chunks).messages
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(90) < 1.5 * peak(12)


def shuffled(values, moves):
    for move in moves:
        if isinstance(move, Slide):
            assert (np.diff(move.sources) > 0).all() and (np.diff(move.targets) > 0).all()
            assert len(set(np.sign(move.sources - move.targets))) == 1
            values[move.targets] = values[move.sources]
        else:
            slots, width, turn = move
            assert np.unique(slots).size == slots.size
            values[slots] = np.r_[values[slots[width:]], np.roll(values[slots[:width]], -turn)]
    return values


@pytest.mark.parametrize("width", [1, 2, 7, 1000])
def test_any_local_moves_are_slides_or_two_rotations(width):
    rng = np.random.default_rng(width)
    for length in [*range(12)] * 10 + [500, 30_000] * 5:
        origin = rng.permutation(length).astype(np.int32)
        origin[rng.random(length) < rng.choice([0, 0.001, 0.3])] = -1
        wanted = origin >= 0
        if rng.random() < 0.3:
            origin[wanted] = np.sort(origin[wanted])
        moves = plan_shuffle(origin.copy(), width)
        assert len(moves) <= 2
        assert all(move.width <= width for move in moves if isinstance(move, Rotation))
        assert (shuffled(np.arange(length), moves)[wanted] == origin[wanted]).all()


def test_blocks_that_stay_put_are_not_moved():
    assert plan_shuffle(np.array([0, -1, 2, 3], np.int32), 4) == []
    (swap,) = plan_shuffle(np.array([0, 3, 2, 1], np.int32), 4)
    assert sorted(swap.slots) == [1, 3]


def random_map(rng):
    """Each rank's number of slots, dest_ranks and dest_indices."""
    size = rng.integers(1, 9)
    capacities = rng.integers(0, 30, size) * (rng.random(size) < 0.85)
    owners = np.repeat(np.arange(size), capacities)
    slots = np.concatenate([np.arange(capacity) for capacity in capacities])
    goes_to = rng.permutation(owners.size)
    ranks = np.where(rng.random(owners.size) < rng.choice([0, 0.1, 0.7]), -1, owners[goes_to])
    cuts = np.cumsum(capacities)[:-1]
    return capacities, np.split(ranks, cuts), np.split(slots[goes_to], cuts)


def dry_run(way, actions, landing, departures, capacity, scratch):
    """One rank's slots after its rounds. A block is (rank, its number among those sent here)."""
    array = [None] * capacity
    for slot in departures.live:
        array[slot] = "own", slot
    stage = {}
    leaving = {peer: iter(slots) for peer, slots in departures.slots.items()}
    places = {peer: iter(each) for peer, each in landing.places.items()}
    homes, arrived = iter(landing.drained), Counter()

    def store(slot, block):
        assert array[slot] is None, "a live block is overwritten"
        array[slot] = block

    for (times, sends, receives), (top, draining) in zip(actions, landing.drains, strict=True):
        starts = {peer: next(places[peer]) for peer in receives}
        for turn in range(times):
            for peer, count in receives.items():
                first = starts[peer][0] + turn * starts[peer][1]
                for position in range(first, first + count):
                    block = peer, arrived[peer]
                    arrived[peer] += 1
                    if way is ReceiveMode.DIRECT:
                        store(landing.direct[peer][position], block)
                    else:
                        assert position not in stage and position < landing.scratch <= scratch
                        stage[position] = block
            for peer, count in sends.items():
                for _ in range(count):
                    array[next(leaving[peer])] = None
            for position in range(top, top + draining):
                store(next(homes), stage.pop(position))
    return array, stage


@pytest.mark.parametrize("planner", PLANNERS)
def test_every_block_reaches_its_slot_and_none_is_overwritten(planner):
    rng = np.random.default_rng(len(planner))
    ways_seen = set()
    for _ in range(100):
        capacities, ranks, indices = random_map(rng)
        size = len(capacities)
        budgets = rng.integers(1, rng.choice([2, 6, 60]), size).tolist()
        leaving = [depart(rank, size, ranks[rank], indices[rank]) for rank in range(size)]
        coming = [
            arrive_at(rank, capacities[rank], leaving[rank].slots.get(rank, NO_SLOTS), finals)
            for rank, finals in enumerate(transposed([each.finals for each in leaving]))
        ]
        ways, loads = zip(
            *(
                choose_mode(rank, leaving[rank], coming[rank], budgets[rank], rng.random() < 0.5)
                for rank in range(size)
            ),
            strict=True,
        )
        ways_seen.update(ways)
        rows = [
            {to: slots.size for to, slots in each.slots.items() if to != rank}
            for rank, each in enumerate(leaving)
        ]
        plans = plan(planner, loads, rows)
        check_actions(plans, loads, rows)

        for rank, (way, actions) in enumerate(zip(ways, plans, strict=True)):
            landing = land(way, actions, leaving[rank], coming[rank])
            array, stage = dry_run(
                way, actions, landing, leaving[rank], capacities[rank], budgets[rank]
            )
            moves = plan_shuffle(coming[rank].origin, budgets[rank] - landing.held.size)
            result = [array[slot] for slot in shuffled(np.arange(len(array)), moves)]
            for position, slot in enumerate(landing.held):
                result[slot] = stage.pop(position)
            assert not stage
            for sender in range(size):
                for number, slot in enumerate(np.flatnonzero(ranks[sender] == rank)):
                    block = ("own", slot) if sender == rank else (sender, number)
                    assert result[indices[sender][slot]] == block
    assert ways_seen == set(ReceiveMode)
