"""What one rank spends on planning a collective of 8 MiB, with 8 ranks a node. No rank is started.

Run it alone with ``python -m benchmarks.collectives_planning``.
"""

from __future__ import annotations

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rmacore._planners.collectives import copies, reductions
from rmacore._planners.collectives.steps import CollectivePlan

_BYTES, _RANKS_A_NODE = 8 << 20, 8
_ARRAY = reductions.Folding(_BYTES, 0, 1, 0, commutes=True)

Planner = Callable[[CollectivePlan, int, Sequence[int]], None]
"""Adds a rank's steps to a plan, given every rank's node."""


def _all_pairs(plan: CollectivePlan, rank: int, nodes: Sequence[int]) -> None:
    parcels = [copies.Parcel(peer, peer, _BYTES // len(nodes)) for peer in range(len(nodes))]
    copies.add_pairwise(plan, rank, len(nodes), parcels, parcels)


PLANNERS: dict[str, Planner] = {
    "allreduce": lambda plan, rank, nodes: reductions.add_allreduce(plan, rank, nodes, _ARRAY),
    "scan": lambda plan, rank, nodes: reductions.add_scan(plan, rank, len(nodes), _ARRAY, False),
    "broadcast": lambda plan, rank, nodes: copies.add_broadcast(
        plan, rank, nodes, 0, _BYTES, range(2)
    ),
    "alltoallv": _all_pairs,
}


def measure(quick: bool = False) -> list[dict[str, Any]]:
    """One row for each call and number of ranks. It is the last rank's, which folds the most."""
    rows = []
    for name, planner in PLANNERS.items():
        for size in (100,) if quick else (100, 1000, 10_000):
            work = partial(_plan, planner, [rank - rank % _RANKS_A_NODE for rank in range(size)])
            seconds, plan = min(timeit.repeat(work, number=1, repeat=1 if quick else 5)), work()
            rows.append(
                {
                    "case": name,
                    "ranks": size,
                    "peers": len({*plan.sent, *plan.received}),
                    "ms": round(1e3 * seconds, 3),
                    "KiB of staging": plan.staging_bytes >> 10,
                }
            )
    return rows


def _plan(planner: Planner, nodes: Sequence[int]) -> CollectivePlan:
    planner(plan := CollectivePlan(), len(nodes) - 1, nodes)
    return plan


if __name__ == "__main__":
    table = measure()
    for name, *figures in [list(table[0]), *(list(row.values()) for row in table)]:
        print("{:12}{:>7}{:>7}{:>10}{:>16}".format(name, *figures))
