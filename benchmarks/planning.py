"""What one rank spends on planning, as the ranks and the elements grow. No rank is started.

Each time covers the planner and the normal form of every transfer, but not the collective calls.
Run it alone with ``python -m benchmarks.planning``.
"""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import rmacore as rma
from rmacore._layouts import Layout
from rmacore._memory.forms import Form
from rmacore._planners.halo import halo_traffic
from rmacore._planners.picks import Transfer
from rmacore._planners.reshard import reshard_traffic

Case = Callable[[int, int], Sequence[Transfer]]
"""Plans for a number of ranks and a scale of the elements, and returns one rank's sends."""


def halo(ranks: int, scale: int) -> Sequence[Transfer]:
    shape = (1024 * scale, 1024, 1024)
    layout = rma.Block(shape, rma.balanced_grid((1024, 1024, 1024), ranks))
    sends, receives = halo_traffic(layout, ranks // 2, [(1, 1)] * 3, (True, True, True), True)
    _build_forms([*sends, *receives], layout.local_shape(ranks // 2, halo=1))
    return sends


def slabs_to_half_the_ranks(ranks: int, scale: int) -> Sequence[Transfer]:
    shape = (8192 * scale, 8192)
    return _reshard(rma.Block(shape, (ranks, 1)), rma.Block(shape, (ranks // 2, 1)))


def transpose(ranks: int, scale: int) -> Sequence[Transfer]:
    shape = (8192 * scale, 8192)
    return _reshard(rma.Block(shape, (ranks, 1)), rma.Block(shape, (1, ranks)))


def block_cyclic(ranks: int, scale: int) -> Sequence[Transfer]:
    shape, grid = (10**6 * scale, 10**6), (math.isqrt(ranks),) * 2
    return _reshard(rma.BlockCyclic(shape, grid, 64), rma.BlockCyclic(shape, grid, 96))


CASES: dict[str, Case] = {
    "periodic halo with corners": halo,
    "slabs to half the ranks": slabs_to_half_the_ranks,
    "transpose": transpose,
    "block-cyclic, 64 to 96": block_cyclic,
}


def measure(quick: bool = False) -> list[dict[str, Any]]:
    """One row for each case and number of ranks."""
    return list(_rows((64, 256) if quick else (64, 256, 1024, 4096), 1 if quick else 5))


def _rows(team_sizes: Sequence[int], repeats: int) -> Iterator[dict[str, Any]]:
    for name, case in CASES.items():
        for ranks in team_sizes:
            plans = (functools.partial(case, ranks, scale) for scale in (1, 10))
            once, tenfold = (min(timeit.repeat(plan, number=1, repeat=repeats)) for plan in plans)
            yield {
                "case": name,
                "ranks": ranks,
                "peers": len({send.peer for send in case(ranks, 1)}),
                "ms": round(1e3 * once, 3),
                "ms at 10x the elements": round(1e3 * tenfold, 3),
            }


def _reshard(source: Layout, target: Layout, rank: int = 1) -> Sequence[Transfer]:
    sends, receives = reshard_traffic(source, target, rank)
    _build_forms(sends, source.local_shape(rank))
    _build_forms(receives, target.local_shape(rank))
    return sends


def _build_forms(transfers: Sequence[Transfer], shape: Sequence[int]) -> None:
    element = Form.run(8)
    strides = [element.nbytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for transfer in transfers:
        transfer.form(element, shape, strides)


if __name__ == "__main__":
    rows = measure()
    for name, *figures in [list(rows[0]), *(list(row.values()) for row in rows)]:
        print("{:28}{:>7}{:>7}{:>10}{:>24}".format(name, *figures))
