"""What an application is: programs that share their kernels, and differ in how they communicate."""

from __future__ import annotations

import ast
import inspect
import runpy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

from benchmarks import shared_memory
from benchmarks.case import Method

Program: TypeAlias = Callable[[Any, ExitStack, int], Method]
"""Given a team or a communicator, and the problem's size. Its body is the communication code."""


@dataclass(frozen=True, kw_only=True)
class Application:
    rmacore: Mapping[str, Program]
    """These run anywhere. The targets apply to the first."""
    rmacore_on_a_node: Mapping[str, Program] = field(default_factory=dict)
    """These work on one array, through ``window.view``."""
    mpi4py: Mapping[str, Program]
    mpi4py_on_a_node: Mapping[str, Program] = field(default_factory=dict)
    """These use shared windows."""
    computing: Program
    """The kernels alone. With nothing exchanged, the check must fail, which shows that it can."""

    def methods(
        self, part: str, handle: Any, stack: ExitStack, size: int
    ) -> Iterator[tuple[str, Method]]:
        """Collective. Sets up the programs of one field of a ``Case``."""
        if part == "computing":
            alone = self.computing(handle, stack, size)
            yield "computing alone", replace(alone, check=lambda: not alone.check())
            return
        anywhere, on_a_node = getattr(self, part), getattr(self, f"{part}_on_a_node")
        is_one_node = _is_mapped if part == "rmacore" else shared_memory.is_possible
        for name, program in (anywhere | on_a_node if is_one_node(handle) else anywhere).items():
            notes = {"lines": count_lines(program), "one node": name in on_a_node}
            yield name, replace(program(handle, stack, size), notes=notes)


def _is_mapped(team: Any) -> bool:
    with team.window(1, "u1") as window:
        return all(window.view(rank) is not None for rank in range(team.size))


def count_lines(program: Any) -> int:
    """The lines of code in a program and in the private functions that it names, as formatted."""
    function = getattr(program, "func", program)  # It may be a partial.
    found, pending, lines = set(), [function], 0
    while pending:
        source = inspect.getsource(pending.pop())
        tree = ast.parse(source)
        stripped = [line.strip() for line in source.splitlines()]
        lines += sum(bool(line) and not line.startswith(("#", '"""')) for line in stripped)
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - found
        found |= names
        private = (name for name in names if name.startswith("_") and name in function.__globals__)
        pending += [function.__globals__[name] for name in private]
    return lines


def example(name: str) -> Any:
    """The names of one of ``examples/``, whose problem and serial solver an application borrows."""
    path = Path(__file__).resolve().parents[2] / "examples" / name
    return SimpleNamespace(**runpy.run_path(str(path)))
