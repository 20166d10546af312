"""The collective calls that a solver makes at every step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.case import Case, Method, in_turn, looped

_LENGTH = 100


def cases(quick: bool) -> list[Case]:
    return [
        Case(
            name="collective/number",
            title="allreduce of a float",
            rmacore=partial(_rmacore, float),
            mpi4py=_mpi4py_number,
        ),
        Case(
            name="collective/array",
            title=f"allreduce of {_LENGTH} float64",
            rmacore=partial(_rmacore, partial(np.full, _LENGTH, dtype="f8")),
            mpi4py=partial(_mpi4py_buffers, _LENGTH),
        ),
    ]


def _returning(work: Callable[[], Any]) -> Method:
    """Ranks 0 and 1 give 1 and 2."""
    results: list[Any] = []

    def run(times: int) -> None:
        for _ in range(times):
            result = work()
        results.append(result)

    return Method(run, results.clear, lambda: bool(np.all(results[0] == 3)))


def _rmacore(make: Callable[[int], Any], team: Any, stack: ExitStack) -> dict[str, Method]:
    return {"allreduce": _returning(partial(team.allreduce, make(team.rank + 1)))}


def _mpi4py_buffers(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    own, total = np.full(length, comm.rank + 1.0), np.empty(length)
    request = peers.freed(stack, comm.Allreduce_init(own, total))
    works = {
        "Allreduce": partial(comm.Allreduce, own, total),
        "persistent Allreduce": in_turn([request.Start, request.Wait]),
    }
    return {
        name: Method(looped(work), lambda: total.fill(0), lambda: bool(np.all(total == 3)))
        for name, work in works.items()
    }


def _mpi4py_number(comm: Any, stack: ExitStack) -> dict[str, Method]:
    pickled = _returning(partial(comm.allreduce, comm.rank + 1.0))
    return {"allreduce": pickled, **_mpi4py_buffers(1, comm, stack)}
