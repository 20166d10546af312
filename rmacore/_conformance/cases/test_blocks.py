"""``plan_blocks``: redistribution in place."""

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import own, read, write

SLOTS = 12
WIDTH = 3
BLOCK_BYTES = 8 * WIDTH

planners = pytest.mark.parametrize("planner", ["balanced", "cyclic"])
kinds = pytest.mark.parametrize("kind", ["window", "own"])


def make(team, kind, shape, dtype="i8"):
    return team.window(shape, dtype) if kind == "window" else own(team, np.zeros(shape, dtype))


class Map:
    """Every rank's map, from ``goes_to``: for each slot of the team, another one or -1."""

    def __init__(self, team, capacities, goes_to):
        self.team, self.goes_to = team, np.asarray(goes_to)
        firsts = np.r_[0, np.cumsum(capacities)]
        self.mine = np.arange(firsts[team.rank], firsts[team.rank + 1])
        targets = self.goes_to[self.mine]
        self.ranks = np.searchsorted(firsts, targets, side="right") - 1
        self.indices = np.where(targets < 0, -77, targets - firsts[self.ranks])
        self.shape = (self.mine.size, WIDTH)

    def values(self, slots, step):
        return 1000 * slots[:, None] + 10 * np.arange(WIDTH) + step

    def run(self, plan, blocks, step=0):
        """Fills the blocks, runs the plan, and checks each slot that gets a block."""
        write(blocks, self.values(self.mine, step))
        plan.run()
        self.check(plan, blocks, step)

    def check(self, plan, blocks, step=0):
        sources = np.flatnonzero(np.isin(self.goes_to, self.mine))
        slots = np.searchsorted(self.mine, self.goes_to[sources])
        assert plan.count == sources.size
        np.testing.assert_array_equal(read(blocks)[slots], self.values(sources, step))


def pattern(name, team, rng):
    size, total = team.size, team.size * SLOTS
    slots, even = np.arange(total), [SLOTS] * size
    match name:
        case "shift":
            return Map(team, even, (slots + SLOTS) % total)
        case "transpose":
            return Map(team, even, slots.reshape(SLOTS, size).T.ravel())
        case "random":
            return Map(team, even, rng.permutation(total))
        case "one chain":
            return Map(team, even, np.r_[slots[1:], -1])
        case "one cycle":
            tour = rng.permutation(total)
            return Map(team, even, np.roll(tour, -1)[np.argsort(tour)])
        case "all to one":
            return Map(
                team,
                [total, *even[1:]],
                np.r_[slots[:SLOTS], np.full(total - SLOTS, -1), slots[SLOTS:]],
            )
        case "identity":
            return Map(team, even, slots)
        case "reversal":
            return Map(team, even, slots[::-1])
        case "half dead":
            return Map(team, even, np.where(rng.random(total) < 0.5, -1, rng.permutation(total)))
        case "uneven":
            capacities = [(17, 0, 5, 1)[rank % 4] for rank in range(size)]
            return Map(team, capacities, rng.permutation(sum(capacities)))


@planners
@kinds
@pytest.mark.parametrize(
    "name",
    [
        "random",
        "shift",
        "transpose",
        "one chain",
        "one cycle",
        "all to one",
        "identity",
        "reversal",
        "half dead",
        "uneven",
    ],
)
def test_blocks_reach_their_slots_run_after_run(team, rng, name, kind, planner):
    """With one block of scratch, with budgets that differ between ranks, and with the default."""
    moves = pattern(name, team, rng)
    blocks = make(team, kind, moves.shape)
    for scratch in BLOCK_BYTES, (2 + 3 * team.rank) * BLOCK_BYTES + 1, None:
        with rma.plan_blocks(
            team, blocks, moves.ranks, moves.indices, scratch=scratch, planner=planner, edge_chunk=2
        ) as plan:
            for step in range(2):
                moves.run(plan, blocks, step)


@planners
@pytest.mark.parametrize("scratch", [3 * 8, None])
@pytest.mark.parametrize("order", ["source", "any"])
def test_without_indices_blocks_end_packed(team, rng, order, scratch, planner):
    """Windows and own arrays end alike. The last slots lie past the end of ``dest_ranks``."""
    live = 60
    ranks = np.where(
        rng.random((team.size, live)) < 0.8,
        np.c_[: team.size],
        rng.integers(-1, team.size, (team.size, live)),
    )
    names = 1000 * np.c_[: team.size] + np.arange(live)
    expected = names[ranks == team.rank]
    results = []
    for kind in "window", "own":
        blocks = make(team, kind, max(live, expected.size) + 5 * team.rank)
        write(blocks, names[team.rank], slice(live))
        mine = own(team, ranks[team.rank].astype("i2"))
        with rma.plan_blocks(
            team, blocks, mine, scratch=scratch, planner=planner, order=order
        ) as plan:
            assert plan.count == expected.size
            plan.run()
        results.append(read(blocks)[: plan.count])
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(
        results[0] if order == "source" else np.sort(results[0]), expected
    )
    if order == "any":
        unmoved = np.flatnonzero(ranks[team.rank, : expected.size] == team.rank)
        np.testing.assert_array_equal(results[0][unmoved], names[team.rank, unmoved])


@pytest.mark.parametrize("name", ["random", "all to one", "half dead"])
@pytest.mark.parametrize("kind", ["window", "own", "both"])
def test_views_and_lists_travel_together(team, rng, kind, name):
    """What lies between the elements of a view is left alone."""
    moves = pattern(name, team, rng)
    count = moves.mine.size
    wide = make(team, "own" if kind == "own" else "window", (2 * count, 2 * WIDTH))
    columns = make(team, "window" if kind == "window" else "own", (WIDTH, count), "i4")
    first, second = (getattr(each, "local", each) for each in (wide, columns))
    views = [first[::-2, ::2], second.T, first[::2, 1::2], first[::2, :0]]
    with rma.plan_blocks(team, views, moves.ranks, moves.indices, scratch=150) as plan:
        for step, view in enumerate(views[:3]):
            write(view, moves.values(moves.mine, step))
        plan.run()
        for step, view in enumerate(views[:3]):
            moves.check(plan, view, step)
    assert not read(wide)[::2, ::2].any() and not read(wide)[1::2, 1::2].any()


@planners
def test_a_rank_with_no_slots_may_pass_none(team, rng, planner):
    capacities = [SLOTS * (rank % 2) for rank in range(team.size)]
    moves = Map(team, capacities, rng.permutation(sum(capacities)))
    blocks = make(team, "own", moves.shape)
    arguments = (blocks, moves.ranks, moves.indices) if team.rank % 2 else (None, [])
    with rma.plan_blocks(team, *arguments, scratch=BLOCK_BYTES, planner=planner) as plan:
        moves.run(plan, blocks)


@kinds
def test_runs_need_no_barrier_between_them(team, rng, kind):
    once = pattern("random", team, rng)
    blocks = make(team, kind, once.shape)
    write(blocks, once.values(once.mine, 0))
    goes_to = np.arange(once.goes_to.size)
    with (
        rma.plan_blocks(team, blocks, once.ranks, once.indices, scratch=2 * BLOCK_BYTES) as plan,
        team.stream() as stream,
    ):
        for _ in range(3):
            plan.run()
            plan.start()
            plan.wait()
            plan.run(stream=stream)
            stream.synchronize()
            goes_to = once.goes_to[once.goes_to[once.goes_to[goes_to]]]
        Map(team, [SLOTS] * team.size, goes_to).check(plan, blocks)


def test_progress_grows_to_the_total(team, rng):
    moves = pattern("one cycle", team, rng)
    blocks = make(team, "window", moves.shape)
    with rma.plan_blocks(team, blocks, moves.ranks, moves.indices, scratch=BLOCK_BYTES) as plan:
        for step in range(2):
            reports = []
            write(blocks, moves.values(moves.mine, step))
            plan.run(progress=lambda done, total, into=reports: into.append((done, total)))
            moves.check(plan, blocks, step)
            done, totals = zip(*reports, strict=True)
            assert done[0] == 0 and list(done) == sorted(done)
            assert set(totals) == {done[-1]} and done[-1] >= SLOTS * BLOCK_BYTES


@planners
@pytest.mark.ranks(least=2)
def test_explain_gives_rounds_bytes_scratch_and_metadata(team, rng, planner):
    moves = pattern("shift", team, rng)
    blocks = make(team, "window", moves.shape)
    arguments = blocks, moves.ranks, moves.indices
    with rma.plan_blocks(team, *arguments, scratch=5 * BLOCK_BYTES, planner=planner) as plan:
        text = plan.explain()
    for words in "rounds: 3", planner, str(SLOTS * BLOCK_BYTES), "scratch: 120", "metadata":
        assert words in text


def spoil(fault, arguments, team):
    """Makes one rank's arguments wrong. Returns the error, and words that its message must hold."""
    culprit, last = team.rank == team.size - 1, team.size - 1
    ranks, indices = arguments["dest_ranks"], arguments["dest_indices"]

    def change(**wrong):
        arguments.update(wrong if culprit else {})

    def with_entry(array, value):
        return np.r_[array[:5], np.array([value], array.dtype), array[6:]]

    match fault:
        case "two for one slot":
            change(dest_indices=with_entry(indices, 7))
            return ValueError, [
                "slot 7 of rank 0 is",
                f"slot 5 of rank {last} and slot 7 of rank {last}",
            ]
        case "rank too high":
            change(dest_ranks=with_entry(ranks, team.size))
            return IndexError, [f"slot 5 of rank {last} goes to rank {team.size}"]
        case "rank too low":
            change(dest_ranks=with_entry(ranks, -2))
            return IndexError, [f"slot 5 of rank {last} goes to rank -2"]
        case "index too high" | "index too low" | "index past 32 bits":
            index = {"index too high": SLOTS, "index too low": -1}.get(fault, 2**32 + 5)
            change(dest_indices=with_entry(indices, index))
            return IndexError, [f"slot 5 of rank {last} goes to index {index} of rank 0"]
        case "little scratch":
            change(scratch=BLOCK_BYTES - 1)
            return ValueError, [f"{BLOCK_BYTES - 1} bytes on rank {last}", str(BLOCK_BYTES)]
        case "fractions":
            change(dest_ranks=ranks + 0.5)
            return TypeError, [f"dest_ranks on rank {last}", "float64"]
        case "long map":
            change(dest_ranks=np.r_[ranks, -1], dest_indices=np.r_[indices, 0])
            return ValueError, [f"rank {last} has {SLOTS + 1} entries"]
        case "one array twice":
            arguments["blocks"] = [arguments["blocks"]] * 2
            return ValueError, ["overlap"]
        case "block shape":
            change(blocks=arguments["blocks"].local[:, 1:])
            return rma.MismatchError, ["block shapes", str(last), "(2,)", "(3,)"]
        case "indices on one rank":
            change(dest_indices=None)
            return rma.MismatchError, ["dest_indices"]


@pytest.mark.parametrize(
    "fault",
    [
        "two for one slot",
        "rank too high",
        "rank too low",
        "index too high",
        "index too low",
        "index past 32 bits",
        "little scratch",
        "fractions",
        "long map",
        "one array twice",
        pytest.param("block shape", marks=pytest.mark.ranks(least=2)),
        pytest.param("indices on one rank", marks=pytest.mark.ranks(least=2)),
    ],
)
def test_bad_input_is_one_error_on_every_rank_and_moves_nothing(team, rng, fault):
    moves = pattern("shift", team, rng)
    blocks = make(team, "window", moves.shape)
    write(blocks, moves.values(moves.mine, 5))
    good = {"blocks": blocks, "dest_ranks": moves.ranks, "dest_indices": moves.indices}
    bad = dict(good)
    kind, words = spoil(fault, bad, team)
    with pytest.raises(kind) as raised:
        rma.plan_blocks(team, **bad)
    assert all(each in str(raised.value) for each in words), raised.value
    assert len(set(team.allgather(str(raised.value)))) == 1
    np.testing.assert_array_equal(read(blocks), moves.values(moves.mine, 5))
    with rma.plan_blocks(team, **good) as plan:
        moves.run(plan, blocks)


@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("indexed", [False, True])
def test_too_few_slots_says_how_many_are_needed(team, indexed):
    blocks = make(team, "own", SLOTS)
    indices = team.rank * SLOTS + np.arange(SLOTS) if indexed else None
    needed = team.size * SLOTS
    with pytest.raises(rma.CapacityError, match=f"rank 1 has {SLOTS} and needs {needed}") as raised:
        rma.plan_blocks(team, blocks, [1] * SLOTS, indices)
    assert raised.value.needed == [needed * (rank == 1) for rank in range(team.size)]
