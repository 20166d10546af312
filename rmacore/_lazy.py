"""Names that a package imports on first use, so that a program loads only what it needs."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def on_first_use(
    namespace: dict[str, Any], names: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A module's ``__getattr__`` and ``__dir__``. ``names`` lists them by module."""
    sources = {name: module for module, given in names.items() for name in given}

    def find(name: str) -> object:
        if name not in sources:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(f"rmacore.{sources[name]}"), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *sources})
