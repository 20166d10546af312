"""``bind`` to arrays of the same strides. Its peer is planning again, with nothing freed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import rmacore as rma
from benchmarks.case import Case, Method, NumPyArray, looped

_SIDE = 32


class _Problem(NamedTuple):
    """After a run, the last array of the last argument has some of the other rank's first."""

    title: str
    arguments: int
    arrays: int
    """In each argument."""
    plan: Callable[..., rma.Schedule]


def _halo(team: Any, arrays: Sequence[NumPyArray]) -> rma.Schedule:
    layout = rma.Block((2 * (_SIDE - 2), _SIDE - 2, _SIDE - 2), (2, 1, 1))
    return rma.plan_halo(team, arrays, layout, periodic=True)


def _reshard(
    team: Any, sources: Sequence[NumPyArray], targets: Sequence[NumPyArray]
) -> rma.Schedule:
    shape = 2 * _SIDE, _SIDE, _SIDE
    swapped = rma.Block(shape, (2, 1, 1), ranks=[1, 0])
    return rma.plan_reshard(team, sources, rma.Block(shape, (2, 1, 1)), targets, swapped)


def cases(quick: bool) -> list[Case]:
    many = 4 if quick else 50
    problems = {
        "halo": _Problem("a periodic halo in three dimensions", 1, 1, _halo),
        "reshard": _Problem("a reshard of one array", 2, 1, _reshard),
        "reshard-list": _Problem(f"a reshard of {many} arrays", 2, many, _reshard),
        "allreduce": _Problem("an allreduce", 1, 1, rma.plan_allreduce),
    }
    return [
        Case(
            name=f"bind/{name}{'-windows' * in_windows}",
            title=f"bind of {problem.title}{', in windows' * in_windows}",
            rmacore=partial(_binding, problem, in_windows),
            baseline=partial(_planning, problem, in_windows),
            shm_only=True,
            must=10,
        )
        for name, problem in problems.items()
        for in_windows in ([False, True] if name == "halo" else [False])
    ]


def _arguments(problem: _Problem, in_windows: bool, team: Any, stack: ExitStack) -> list[list[Any]]:
    def array() -> Any:
        shape = (_SIDE,) * 3
        return (
            stack.enter_context(team.window(shape, "f8")).local if in_windows else np.zeros(shape)
        )

    return [[array() for _ in range(problem.arrays)] for _ in range(problem.arguments)]


def _method(
    team: Any, sets: Sequence[list[list[Any]]], point: Callable[[list[list[Any]]], rma.Schedule]
) -> Method:
    """``point`` gives a schedule on each set of arguments in turn."""
    turns = itertools.cycle(sets)
    latest: list[Any] = []

    def work() -> None:
        arguments = next(turns)
        latest[:] = point(arguments), arguments

    def reset() -> None:
        for arguments in sets:
            for array in itertools.chain(*arguments):
                array.fill(1 + team.rank)

    def check() -> bool:
        schedule, arguments = latest
        schedule.run()
        unused = (array for each in sets if each is not arguments for array in each[-1])
        is_alone = all((array == 1 + team.rank).all() for array in unused)
        return is_alone and arguments[-1][-1][0, 0, 0] in (2 - team.rank, 3)

    return Method(looped(work), reset, check)


def _binding(problem: _Problem, in_windows: bool, team: Any, stack: ExitStack) -> dict[str, Method]:
    sets = [_arguments(problem, in_windows, team, stack) for _ in range(2)]
    schedule = stack.enter_context(problem.plan(team, *sets[1]))
    return {"bind": _method(team, sets, lambda arguments: schedule.bind(*arguments))}


def _planning(
    problem: _Problem, in_windows: bool, team: Any, stack: ExitStack
) -> dict[str, Method]:
    sets = [_arguments(problem, in_windows, team, stack) for _ in range(2)]

    def plan(arguments: list[list[Any]]) -> rma.Schedule:
        return stack.enter_context(problem.plan(team, *arguments))

    return {"planning again": _method(team, sets, plan)}
