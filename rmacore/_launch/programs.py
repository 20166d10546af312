"""What a rank runs: a function with its arguments, or a script."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import IO, Any, NamedTuple

from rmacore._launch.settings import LaunchSettings


class Function:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args
        self._sent: set[str] = set()

    def dump(self, file: IO[bytes], settings: LaunchSettings) -> None:
        """Pickles ``sys.argv``, and then ``(self, settings)`` with what it took from the script."""
        from rmacore._launch import generators, pickling  # A script's launcher needs neither.

        pickle.dump(sys.argv, file)
        pickler = pickling.JobPickler(file)
        pickler.definitions.update(_origin_of_main())
        try:
            with pickling.by_value_unless_importable(self.function):
                pickler.dump(((self, settings), pickler.definitions))
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(
                "the function, what it refers to and its arguments must be picklable, "
                f"to be sent to the ranks: {error}"
            ) from error
        file.flush()
        self._sent.update(pickler.definitions)
        if not isinstance(self.function, FunctionType):  # Its object travels by value.
            pickler.captured_generators.update(generators.captured_by(self.function))
        if pickler.captured_generators and settings.size > 1:
            names = ", ".join(map(repr, sorted(pickler.captured_generators)))
            warnings.warn(
                f"every rank gets a copy of the generator {names}, "
                "and so draws the same random numbers; make it inside the function, as in "
                "np.random.default_rng([seed, team.rank]), or pass it in args if that is meant",
                RuntimeWarning,
                stacklevel=_depth_of_caller(),
            )

    def dump_definition(self, name: str, descriptor: int) -> None:
        """Pickles a class or function of ``__main__`` that a rank asks for, or leaves no bytes."""
        from rmacore._launch import pickling

        definition = getattr(sys.modules["__main__"], name, None)
        if isinstance(definition, type | FunctionType):
            data = io.BytesIO()
            pickler = pickling.JobPickler(data, self._sent)
            with contextlib.suppress(Exception), open(descriptor, "wb", closefd=False) as file:
                pickler.dump((definition, pickler.definitions))
                file.write(data.getvalue())


class PythonScript(NamedTuple):
    """A file, a folder or a zip file with a ``__main__.py``, or a module as for ``python -m``."""

    target: str
    args: tuple[str, ...]
    is_module: bool = False

    def python_arguments(self) -> list[str]:
        return ["-m" if self.is_module else "--", self.target, *self.args]


def _origin_of_main() -> dict[str, object]:
    """The attributes by which the spawned workers of multiprocessing import the script."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return {"__spec__": ModuleSpec(spec.name, None)}
    return {"__file__": main.__file__} if hasattr(main, "__file__") else {}


def _depth_of_caller() -> int:
    """The ``stacklevel`` of the line that called ``run``, which a backend's frames lie below."""
    stack = traceback.walk_stack(sys._getframe(1))
    modules = [frame.f_globals.get("__name__") for frame, _ in stack]
    return modules.index("rmacore._launch.running") + 2
