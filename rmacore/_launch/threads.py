"""Ranks that are threads of the caller, and what makes a script feel alone among them."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from rmacore._launch.failures import RankFailure, exit_status
from rmacore._launch.joining import init
from rmacore._launch.outcome import Outcome
from rmacore._launch.placement import Placement, current_placement, placed_thread
from rmacore._launch.programs import Function, PythonScript
from rmacore._launch.settings import LaunchSettings
from rmacore._launch.thread_signals import RankSignals


def run_rank(
    program: Function | PythonScript,
    settings: LaunchSettings,
    name: str,
    rank: int,
    outcome: Outcome,
) -> bool:
    """Runs one rank in this thread, and returns whether it succeeded."""
    placement = Placement(settings, name, rank, is_script=isinstance(program, PythonScript))
    with placed_thread(placement):
        try:
            if isinstance(program, PythonScript):
                _run_script(program, placement.main_globals)
            else:
                team = init()
                placement.started = True
                outcome.results[rank] = program.function(team, *program.args)
            placement.teams.close_patiently()
        except BaseException as error:
            failure = RankFailure.of_exception(rank, error)
            failure.while_joining = not placement.started
            outcome.fail(failure)
            placement.teams.abandon()
            return False
        finally:
            placement.end_trace()
            outcome.ended.add(rank)
    return True


@contextlib.contextmanager
def hosting(program: Function | PythonScript, outcome: Outcome, grace: float) -> Iterator[None]:
    """Prepares this process for the ranks. It stays a script's until it ends."""
    import_public_names()
    if isinstance(program, Function):
        yield
        return
    sys.argv = [program.target, *program.args]
    if not sys.flags.safe_path:
        sys.path[0] = _first_search_path(program)
    # Looking further would import the package here, where `init` gives a team of one.
    if program.is_module and not importlib.util.find_spec(top := program.target.partition(".")[0]):
        raise ValueError(f"No module named {top}")
    sys.modules["__main__"] = _MainOfCurrentRank("__main__")
    sys.stdin = _InputOfCurrentRank(sys.stdin)
    atexit.register(_release_globals)  # Now, so that it runs after the script's own handlers.
    with RankSignals(outcome, grace).installed():
        yield


def import_public_names() -> None:
    """An import by a rank could take so long that the order of a seeded run changes."""
    for module in map(importlib.import_module, ["rmacore", "rmacore._team.optional"]):
        for name in module.__all__:
            getattr(module, name)


_all_globals: list[dict[str, Any]] = []


def _run_script(script: PythonScript, namespace: dict[str, Any]) -> None:
    code, spec = _find_main(script)
    if script.is_module:
        sys.argv[0] = code.co_filename
    namespace.update(vars(ModuleType("__main__")), __builtins__=builtins, __cached__=None)
    namespace.update(__file__=code.co_filename, __spec__=spec, __package__=spec and spec.parent)
    _all_globals.append(namespace)
    try:
        exec(code, namespace)
    except SystemExit as request:
        if exit_status(request.code):
            raise


def _release_globals() -> None:
    """Closes the scripts' files, as Python does with ``__main__``'s: the newest object first."""
    for namespace in _all_globals:
        while namespace:
            namespace.popitem()


def _find_main(script: PythonScript) -> tuple[CodeType, Any]:
    """The code that Python would run, and its module's spec if it has one."""
    if script.is_module:
        _, spec, code = runpy._get_module_details(script.target)  # type: ignore[attr-defined]
        return code, spec
    path = os.path.abspath(script.target)
    if (importer := pkgutil.get_importer(path)) and (spec := importer.find_spec("__main__")):
        return spec.loader.get_code("__main__"), spec  # type: ignore[union-attr]
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True), None


def _first_search_path(script: PythonScript) -> str:
    if script.is_module:
        return os.getcwd()
    path = os.path.abspath(script.target)
    return path if pkgutil.get_importer(path) else os.path.dirname(os.path.realpath(path))


class _MainOfCurrentRank(ModuleType):
    """Lets pickle find a script's classes, of which each thread has made its own."""

    def __getattr__(self, name: str) -> Any:
        placement = current_placement()
        if placement is None or name not in placement.main_globals:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return placement.main_globals[name]


class _InputOfCurrentRank:
    """``sys.stdin`` for rank 0, and an empty file for the others."""

    def __init__(self, real: Any) -> None:
        self._empty = io.TextIOWrapper(open(os.devnull, "rb"), "utf-8")  # noqa: SIM115
        atexit.register(self._empty.close)
        self._real = real or self._empty

    def _stream(self) -> Any:
        placement = current_placement()
        return self._empty if placement and placement.rank else self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)

    def __iter__(self) -> Any:
        return iter(self._stream())

    def __next__(self) -> Any:
        return next(self._stream())

    def __enter__(self) -> Any:
        return self._stream()

    def __exit__(self, *error: object) -> None:
        """Leaves the file open, since other ranks share it."""
