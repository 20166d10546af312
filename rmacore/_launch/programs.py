"""What a rank runs: a function with its arguments, or a script."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any

from rmacore._launch.exits import exit_status
from rmacore._launch.joining import Placement, current_placement, init


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]
    args: tuple[Any, ...]

    def run(self, placement: Placement) -> Any:
        team = init()
        placement.started = True
        return self.function(team, *self.args)

    def dump(self, file: IO[bytes], *beside: object) -> None:
        """Pickles ``(self, *beside)`` for another process."""
        from rmacore._launch import pickling

        try:
            with pickling.by_value_unless_importable(self.function):
                pickling.dump((self, *beside), file)
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(
                "the function, what it refers to and its arguments must be picklable, "
                f"to be sent to the ranks: {error}"
            ) from error


@dataclass(frozen=True)
class Script:
    path: str
    args: tuple[str, ...]

    def run(self, placement: Placement) -> None:
        """Runs it as ``python path`` would, with the placement's globals."""
        path = os.path.abspath(self.path)
        placement.main_globals.update(
            vars(ModuleType("__main__")), __file__=path, __cached__=None, __builtins__=builtins
        )
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        try:
            exec(code, placement.main_globals)
        except SystemExit as request:
            if exit_status(request.code):
                raise

    def search_path(self) -> list[str]:
        """``sys.path``, with the script's folder where Python put that of this program."""
        if sys.flags.safe_path:
            return list(sys.path)
        return [os.path.dirname(os.path.realpath(self.path)), *sys.path[1:]]

    @contextmanager
    def as_main_of_threads(self) -> Iterator[None]:
        """Makes this process look like the script's, to ranks that are its threads."""
        saved = sys.argv, sys.path[:], sys.modules["__main__"]
        sys.argv, sys.path[:] = [self.path, *self.args], self.search_path()
        sys.modules["__main__"] = _MainOfCurrentRank("__main__")
        try:
            yield
        finally:
            sys.argv, sys.path[:], sys.modules["__main__"] = saved


class _MainOfCurrentRank(ModuleType):
    """Lets pickle find a script's classes, of which each thread has made its own."""

    def __getattr__(self, name: str) -> Any:
        placement = current_placement()
        if placement is None or name not in placement.main_globals:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return placement.main_globals[name]
