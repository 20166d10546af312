"""What collective calls cost one rank as the team grows, on a mirrored link. No rank is started.

Run it alone with ``python -m benchmarks.scale``.
"""

from __future__ import annotations

import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import rmacore as rma
from benchmarks import report
from benchmarks.mirror import mirrored_team


def calls(team: rma.Team) -> dict[str, Callable[[], object]]:
    """Each makes one call. What that gives is kept by nobody."""
    window = team.window(6, "f8")
    layout = rma.Block((4 * team.size,), (team.size,))
    neighbours = dict.fromkeys([(team.rank + step) % team.size for step in (-1, 1)], "hello")
    small = np.ones(16)
    return {
        "barrier": team.barrier,
        "allreduce of a float": lambda: team.allreduce(0.5),
        "allreduce of 16 floats": lambda: team.allreduce(small),
        "flag": team.flag,
        "window": lambda: team.window(6, "f8"),
        "exchange with 2 peers": lambda: team.exchange(neighbours),
        "plan_halo": lambda: rma.plan_halo(team, window, layout, periodic=True),
    }


def peak_bytes(call: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(quick: bool = False) -> list[dict[str, Any]]:
    """One row for each call."""
    sizes, repeats = ((10, 100), 1) if quick else ((100, 10_000), 15)
    (small, small_link), (large, large_link) = map(mirrored_team, sizes)
    rows = []
    with small, large:
        for (name, one), other in zip(calls(small).items(), calls(large).values(), strict=True):
            # In turn, so that both meet the same noise.
            times = [
                [timeit.timeit(call, number=5) / 5 for call in (one, other)] for _ in range(repeats)
            ]
            seconds = np.min(times, axis=0)
            before = small_link.nbytes, large_link.nbytes
            memory = peak_bytes(one), peak_bytes(other)
            rows.append(
                {
                    "call": name,
                    **{f"µs at {n}": round(1e6 * s) for n, s in zip(sizes, seconds, strict=True)},
                    "time ratio": round(seconds[1] / seconds[0], 2),
                    "bytes": f"{small_link.nbytes - before[0]} to {large_link.nbytes - before[1]}",
                    "peak memory": f"{memory[0]} to {memory[1]}",
                }
            )
    return rows


if __name__ == "__main__":
    print(report.table(measure()))
