"""Costs that users meet off the fast path. Their peer is NumPy, or rmacore on less data."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import Case, Method, NumPyArray
from benchmarks.reshard import Problem, planned

_SIDE = 32


def cases(quick: bool) -> list[Case]:
    # At full size the smaller problem's arrays, 256 MiB in all, are far past most caches.
    small = Problem((4, 8, 64) if quick else (128, 256, 256), "c16")
    large = Problem((10 * small.shape[0], *small.shape[1:]), "c16")
    return [
        Case(
            name="cost/unkept",
            title=f"w.at(r)[:, 0].put(...) of {_SIDE} numbers, the region not kept",
            rmacore=_unkept,
            baseline=_assignment,
            must=1 / 10,
        ),
        *(
            Case(
                name=f"cost/tenfold-{name}",
                title=f"Reshard of ten times the data ({large.nbytes / 2**20:.3g} MiB), {name}",
                rmacore=partial(_once, large, windows),
                baseline=partial(_ten_times, small, windows),
                shm_only=True,
                must=1,
            )
            for name, windows in (("windows", True), ("arrays", False))
        ),
    ]


def _column_method(run: Any, array: NumPyArray, column: NumPyArray) -> Method:
    def check() -> bool:
        return np.array_equal(array[:, 0], column) and not array[:, 1:].any()

    return Method(run, lambda: array.fill(0), check)


def _unkept(team: Any, stack: ExitStack) -> dict[str, Method]:
    window = stack.enter_context(team.window((_SIDE, _SIDE), "f8"))
    column, peer = np.arange(1.0, _SIDE + 1), 1 - team.rank

    def run(times: int) -> None:
        for _ in range(times):
            window.at(peer)[:, 0].put(column)

    return {"at, index and put": _column_method(run, window.local, column)}


def _assignment(team: Any, stack: ExitStack) -> dict[str, Method]:
    array, column = np.zeros((_SIDE, _SIDE)), np.arange(1.0, _SIDE + 1)

    def run(times: int) -> None:
        for _ in range(times):
            array[:, 0] = column

    return {"NumPy's a[:, 0] = ...": _column_method(run, array, column)}


def _once(problem: Problem, windows: bool, team: Any, stack: ExitStack) -> dict[str, Method]:
    return {"one run": planned(problem, team, stack, windows=windows)}


def _ten_times(problem: Problem, windows: bool, team: Any, stack: ExitStack) -> dict[str, Method]:
    method = planned(problem, team, stack, windows=windows)
    return {"ten runs on a tenth": replace(method, run=lambda times: method.run(10 * times))}
