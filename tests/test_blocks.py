"""What ``plan_blocks`` costs, and what the conformance cases cannot see of it."""

import math
import re
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import rmacore as rma

MIB = 1 << 20
LIMIT = 60


def permuted(team, count, width):
    """Blocks, a random map with no free slot, and the first column that a run should leave."""
    goes_to = np.random.default_rng(0).permutation(team.size * count)
    mine = slice(team.rank * count, (team.rank + 1) * count)
    blocks = np.empty((count, width), "i8")
    blocks[:] = np.arange(mine.start, mine.stop)[:, None]
    return blocks, np.divmod(goes_to[mine], count), np.argsort(goes_to)[mine]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("planner", ["balanced", "cyclic"])
def test_peak_memory_is_under_a_twentieth_of_the_data(planner):
    def main(team):
        # The first plan loads code, which is no cost of the data's. It has a team of its own, so
        # that the scratch which it leaves behind does not serve the plan that is measured.
        small, small_map, _ = permuted(team, 64, 1)
        with team.split(0) as other:
            rma.plan_blocks(other, small, *small_map, scratch=8, planner=planner).run()
        blocks, big_map, expected = permuted(team, 128 * MIB // 4096, 512)
        before = resident("VmRSS")
        with rma.plan_blocks(team, blocks, *big_map, scratch=2 * MIB, planner=planner) as plan:
            plan.run()
            extra = resident("VmHWM") - before
        assert (blocks[:, 0] == expected).all() and (blocks[:, -1] == expected).all()
        return extra / blocks.nbytes

    assert max(rma.run(main, 2, backend="shm", timeout=LIMIT)) < 0.05


@pytest.mark.parametrize("scratch", [8, 4096])
def test_a_plan_keeps_at_most_24_bytes_a_block_however_many_rounds(scratch):
    def main(team):
        rma.plan_blocks(team, None, []).close()
        blocks, moves, expected = permuted(team, 50_000, 1)
        tracemalloc.start()
        with rma.plan_blocks(team, blocks, *moves, scratch=scratch) as plan:
            kept, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            plan.run()
            stated = int(re.search(r"metadata: (\d+) bytes", plan.explain())[1])
        assert (blocks[:, 0] == expected).all()
        assert 0.9 * kept < stated <= kept
        return kept / len(blocks)

    assert max(rma.run(main, 2, backend="shm", timeout=LIMIT)) <= 24


def test_progress_is_reported_while_a_peer_is_late_and_a_timeout_loses_nothing():
    def main(team):
        blocks, moves, expected = permuted(team, 100, 1)
        reports = []
        with rma.plan_blocks(team, blocks, *moves, scratch=16) as plan:
            if team.rank == 0:
                with pytest.raises(rma.WaitTimeout, match=r"0\.2 s.*rank\S* 1"):
                    plan.run(timeout=0.2, progress=lambda *report: reports.append(report))
                assert len(reports) > 1 and reports[-1][0] < reports[-1][1]
                team.barrier()
                plan.wait()
            else:
                team.barrier()
                plan.run(timeout=math.inf, progress=lambda *report: None)
        assert (blocks[:, 0] == expected).all()

    rma.run(main, 2, backend="shm", timeout=LIMIT)


def random_map(rng, size):
    """The ranks' capacities, and each live block's rank, slot, new rank and new slot."""
    capacities = rng.integers(0, 300, size)
    owners = np.repeat(np.arange(size), capacities)
    slots = np.concatenate([np.arange(capacity) for capacity in capacities])
    goes_to = np.arange(owners.size)
    moving = np.flatnonzero(rng.random(owners.size) < rng.choice([0.05, 0.5, 1]))
    goes_to[moving] = rng.permutation(moving)
    live = rng.random(owners.size) < rng.choice([0.3, 0.9, 1])
    return capacities, owners[live], slots[live], owners[goes_to[live]], slots[goes_to[live]]


def test_random_maps_budgets_and_arrays():
    """Every way to receive and to plan, the one for many ranks included."""

    def main(team):
        from rmacore._planners.blocks import balanced

        rng, ways = np.random.default_rng(0), set()
        window = team.window((300, 3), "i4").local
        for trial in range(100):
            balanced.MATRIX_RANKS = rng.choice([1, 256])
            capacities, sources, slots, targets, finals = random_map(rng, team.size)
            mine, coming, count = sources == team.rank, targets == team.rank, capacities[team.rank]
            ranks, indices = np.full((2, count), -1)
            ranks[slots[mine]], indices[slots[mine]] = targets[mine], finals[mine]
            memory = window if (rng.random(team.size) < 0.7)[team.rank] else window.copy()
            blocks = memory[:count, : rng.choice([2, 3])]
            blocks[:] = 1000 * team.rank + np.arange(count)[:, None]
            settings = {
                "scratch": 12 * rng.choice([1, 3, 20, 100, 999], team.size)[team.rank],
                "planner": ("balanced", "cyclic")[trial % 2],
            }
            packed = rng.random() < 0.5
            with rma.plan_blocks(
                team, blocks, ranks, None if packed else indices, **settings
            ) as plan:
                plan.run()
                ways.update(re.findall("arrivals: (.*)", plan.explain()))
            result = blocks[: plan.count] if packed else blocks[finals[coming]]
            assert (result == (1000 * sources + slots)[coming, None]).all(), trial
        return ways

    assert [len(ways) for ways in rma.run(main, 4, backend="shm", timeout=LIMIT)] == [3] * 4


@pytest.fixture
def team():
    with rma.init("shm", timeout=LIMIT) as team:
        yield team


def test_padding_and_other_fields_are_left_alone(team):
    records = np.array([(1, 2, 3), (4, 5, 6)], [("a", "i4"), ("b", "i2"), ("c", "f8")])
    with rma.plan_blocks(team, records[["a", "c"]], [0, 0], [1, 0]) as plan:
        plan.run()
    assert records.tolist() == [(4, 2, 6), (1, 5, 3)]


def test_blocks_of_no_bytes_are_still_counted(team):
    with rma.plan_blocks(team, np.zeros((3, 0)), [0, -1, 0], scratch=0) as plan:
        plan.run()
    assert plan.count == 2


def test_a_plan_that_fails_late_on_one_rank_or_closes_gives_back_what_it_took():
    def main(team):
        transport = team._transport
        blocks, moves, _ = permuted(team, 100, 1)

        def next_free():
            scratch, counters = transport.reserve(64), [transport.new_counter("") for _ in range(4)]
            transport.release(scratch)
            for counter in counters:
                transport.free_counter(counter)
            return scratch, set(counters)

        before = next_free()
        rma.plan_blocks(team, blocks, *moves).close()
        assert next_free() == before
        if team.rank == 1:
            transport.plan_steps = Mock(side_effect=MemoryError("no room for the steps"))
        with pytest.raises(MemoryError, match="no room"):
            rma.plan_blocks(team, blocks, *moves)
        assert next_free() == before

    rma.run(main, 2, backend="shm", timeout=LIMIT)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"planner": "greedy"}, ValueError, "'greedy'.*'balanced' or 'cyclic'"),
        ({"order": "C"}, ValueError, "'C'.*'source' or 'any'"),
        ({"edge_chunk": 0}, ValueError, "edge_chunk is 0"),
        ({"scratch": 1e6}, TypeError, "scratch on rank 0 must be an integer"),
        ({"scratch": -1}, ValueError, "at least one block"),
        ({"dest_ranks": [True, False]}, TypeError, "bool"),
        ({"dest_ranks": [[0, 0]]}, ValueError, r"shape is \(1, 2\)"),
        ({"dest_ranks": np.array([0, 2**64 - 1], "u8")}, IndexError, "slot 1 of rank 0"),
        ({"dest_ranks": np.ma.array([0, 0], mask=[0, 1])}, TypeError, "mask"),
        ({"dest_indices": [0]}, ValueError, "1 entries, but dest_ranks has 2"),
        ({"blocks": None}, ValueError, "0 slots"),
        ({"blocks": np.zeros(())}, ValueError, "no axis"),
        ({"blocks": [np.zeros(2), np.zeros(3)]}, ValueError, r"\[2, 3\]"),
        ({"blocks": [np.zeros(2), None]}, TypeError, r"blocks\[1\]"),
        ({"blocks": np.zeros(2, object)}, TypeError, "object"),
        ({"blocks": np.broadcast_to(0, 2)}, ValueError, "read-only"),
        (
            {"blocks": np.lib.stride_tricks.as_strided(np.zeros(3), (2, 2), (8, 8))},
            ValueError,
            "overlap",
        ),
        ({"blocks": np.empty((2**31, 0))}, ValueError, "larger blocks"),
    ],
)
def test_wrong_arguments_are_named(team, wrong, error, message):
    with pytest.raises(error, match=message):
        rma.plan_blocks(team, **{"blocks": np.zeros(2), "dest_ranks": [0, 0], **wrong})


def test_progress_needs_a_callable_and_no_stream(team):
    with rma.plan_blocks(team, np.zeros(2), [0, 0]) as plan, team.stream() as stream:
        with pytest.raises(ValueError, match="stream"):
            plan.run(progress=print, stream=stream)
        with pytest.raises(TypeError, match="progress"):
            plan.run(progress=True)
        plan.run()
