"""Generators of random numbers, whose copies would give every rank the same numbers."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

# Behind functions such as random.random. Each process has its own, with a seed of its own.
_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
_CLASSES = (
    ("random", "Random"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "BitGenerator"),
    ("torch", "Generator"),
)


def name_if_global(obj: object) -> str | None:
    """``module:name``, if it is a library's own generator."""
    for module, name in _GLOBAL:
        if module in sys.modules and obj is getattr(sys.modules[module], name, _GLOBAL):
            return f"{module}:{name}"
    return None


def captured_by(holder: object) -> Iterator[str]:
    """The variables, and their attributes, in which a callable keeps any other generator."""
    for name, value in _variables(holder):
        if _is_generator(value):
            yield name
        elif not isinstance(value, type | ModuleType):
            attributes = getattr(value, "__dict__", {}).items()
            yield from (f"{name}.{key}" for key, each in attributes if _is_generator(each))


def _is_generator(value: object) -> bool:
    if type(value).__name__ in ("method", "builtin_function_or_method"):
        value = value.__self__  # type: ignore[attr-defined]
    classes = tuple(getattr(sys.modules.get(module), name, ()) for module, name in _CLASSES)
    return isinstance(value, classes) and not name_if_global(value)


def _variables(holder: object) -> Iterable[tuple[str, object]]:
    if isinstance(holder, FunctionType):
        return _variables_of_function(holder)
    if isinstance(holder, type):
        return ((f"{holder.__name__}.{name}", value) for name, value in vars(holder).items())
    return [("self", holder.__self__ if isinstance(holder, MethodType) else holder)]


def _variables_of_function(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name in _names(code) & function.__globals__.keys():
        yield name, function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    parameters = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
