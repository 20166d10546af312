"""The whole of ``plan_tensors`` on four ranks of ``shm``, as the tensors grow in number.

Run it alone with ``python -m benchmarks.tensors_planning``.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rmacore as rma

_RANKS = 4
Mappings = dict[str, dict[str, Any]]


def _rows_to_columns(rank: int, count: int) -> Mappings:
    """Every rank holds some rows of each tensor, and wants some of its columns, transposed."""
    names = [f"layer.{number}.weight" for number in range(count)]
    return {
        "send": {name: rma.Part(np.ones((16, 64), "f4"), (16 * rank, 0)) for name in names},
        "receive": {name: rma.Part(np.zeros((16, 64), "f2").T, (0, 16 * rank)) for name in names},
    }


def _named_columns(rank: int, count: int) -> Mappings:
    """The same, where each tensor is a column of one array."""
    source, target = np.ones((256, count), "f4"), np.zeros((1024, count), "f2")
    return {
        "send": {f"{n}": rma.Part(source[:, n], (256 * rank,)) for n in range(count)},
        "receive": {f"{n}": target[:, n] for n in range(count)},
    }


def _listed_columns(rank: int, count: int) -> Mappings:
    """One tensor, whose columns are dealt out to the ranks in one way and wanted in another."""

    def columns(dtype: str, first: int, step: int) -> dict[str, Any]:
        array = np.ones((1024, count), dtype)
        return {"w": [rma.Part(array[:, n : n + 1], (0, first + step * n)) for n in range(count)]}

    return {"send": columns("f4", rank, _RANKS), "receive": columns("f2", rank * count, 1)}


CASES: dict[str, Callable[[int, int], Mappings]] = {
    "rows to columns": _rows_to_columns,
    "an array's columns, by name": _named_columns,
    "an array's columns, in a list": _listed_columns,
}


def measure(quick: bool = False) -> list[dict[str, Any]]:
    """One row for each case and number of tensors, with the slowest rank's least time."""

    def main(team: rma.Team) -> list[dict[str, Any]]:
        def timed(call: Callable[..., rma.Schedule], **arguments: Any) -> tuple[Any, float]:
            team.barrier()
            began = time.perf_counter()
            return call(**arguments), team.allreduce(1e3 * (time.perf_counter() - began), "max")

        rows = []
        for name, case in CASES.items():
            for count in (20,) if quick else (250, 1000, 4000):
                plans, binds = [], []
                for _ in range(1 if quick or count > 1000 else 3):
                    plan, ms = timed(
                        rma.plan_tensors, team=team, cast=True, **case(team.rank, count)
                    )
                    plans.append(ms)
                    binds.append(timed(plan.bind, **case(team.rank, count))[1])
                    plan.close()
                figures = {"ms": round(min(plans), 1), "ms to bind": round(min(binds), 1)}
                rows.append({"case": name, "tensors": count, **figures})
        return rows

    return rma.run(main, _RANKS, backend="shm", timeout=120)[0]


if __name__ == "__main__":
    table = measure()
    for name, *figures in [list(table[0]), *(list(row.values()) for row in table)]:
        print("{:32}{:>9}{:>9}{:>12}".format(name, *figures))
