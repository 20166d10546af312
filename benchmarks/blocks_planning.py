"""How the planning of in-place blocks grows, with the blocks and with the ranks. No rank starts.

Times leave out the collective calls, whose number is given instead. The map is a random
permutation with no free slot. Run it alone with ``python -m benchmarks.blocks_planning``.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rmacore._planners.blocks.actions import Action, Conversation, Counts, Load, in_lock_step
from rmacore._planners.blocks.balanced import plan_balanced
from rmacore._planners.blocks.cyclic import plan_cyclic
from rmacore._planners.blocks.landing import choose_mode, land
from rmacore._planners.blocks.routing import arrive_at, depart
from rmacore._planners.blocks.shuffle import plan_shuffle

Planner = Callable[[int, Sequence[Load], Counts, Counts], Conversation[list[Action]]]

PLANNERS: dict[str, Planner] = {
    "balanced": plan_balanced,
    "cyclic": lambda rank, loads, sends, receives: plan_cyclic(rank, loads, sends, 64),
}


def measure(quick: bool = False) -> list[dict[str, Any]]:
    """Rows for two ranks with more and more blocks, then for more and more ranks."""
    rows = [by_blocks(count) for count in ((200, 2000) if quick else (20_000, 200_000, 2_000_000))]
    for size in (4, 16) if quick else (4, 16, 64, 256, 1024):
        rows += by_ranks(size, blocks=256, scratch=16)
    return rows


def by_blocks(count: int) -> dict[str, Any]:
    """The work on rank 0's slots, with a sixty-fourth of them as scratch."""
    ranks, indices = np.divmod(np.random.default_rng(0).permutation(2 * count), count)
    theirs = depart(1, 2, ranks[count:], indices[count:])
    scratch, times = math.ceil(count / 64), []
    for _ in range(3):
        began = time.perf_counter()
        mine = depart(0, 2, ranks[:count], indices[:count])
        assert mine.finals and theirs.finals
        arrivals = arrive_at(0, count, mine.slots[0], {0: mine.finals[0], 1: theirs.finals[0]})
        way, load = choose_mode(0, mine, arrivals, scratch, exposed=True)
        counts = [{1: load.incoming}, {0: load.incoming}]
        plans = in_lock_step([plan_balanced(r, [load] * 2, counts[r], counts[r]) for r in (0, 1)])
        land(way, plans[0], mine, arrivals)
        plan_shuffle(arrivals.origin, scratch)
        times.append(time.perf_counter() - began)
    return _row("slots", 2, count, min(times), 1, plans, math.ceil(load.incoming / scratch))


def by_ranks(size: int, blocks: int, scratch: int) -> Iterator[dict[str, Any]]:
    """The work on counts, of rank 0: the root of the cyclic planner."""
    targets = np.random.default_rng(0).permutation(size * blocks).reshape(size, blocks) // blocks
    sends = [dict(Counter(row[row != rank].tolist())) for rank, row in enumerate(targets)]
    receives: list[dict[int, int]] = [{} for _ in sends]
    for sender, row in enumerate(sends):
        for receiver, count in row.items():
            receives[receiver][sender] = count
    loads = [Load(len(row), sum(row.values()), 0, scratch, scratch) for row in sends]
    least = math.ceil(max(load.incoming for load in loads) / scratch)
    for name, planner in PLANNERS.items():
        ranks = [planner(rank, loads, sends[rank], receives[rank]) for rank in range(size)]
        turns: list[float] = []
        plans = in_lock_step([_timed(ranks[0], turns), *ranks[1:]])
        yield _row(name, size, blocks, sum(turns), len(turns) - 1, plans, least)


def _timed(inner: Conversation[list[Action]], turns: list[float]) -> Conversation[list[Action]]:
    answer = None
    while True:
        began = time.perf_counter()
        try:
            request = inner.send(answer)
        except StopIteration as end:
            return list(end.value)
        finally:
            turns.append(time.perf_counter() - began)
        answer = yield request


def _row(
    part: str,
    ranks: int,
    blocks: int,
    seconds: float,
    collectives: int,
    plans: Sequence[Sequence[Action]],
    least: int,
) -> dict[str, Any]:
    return {
        "part": part,
        "ranks": ranks,
        "blocks a rank": blocks,
        "ms": round(1e3 * seconds, 2),
        "collectives": collectives,
        "rounds": max(sum(action.times for action in actions) for actions in plans),
        "least rounds": least,
    }


if __name__ == "__main__":
    rows = measure()
    for figures in [list(rows[0]), *(row.values() for row in rows)]:
        print("".join(f"{figure:>14}" for figure in figures))
