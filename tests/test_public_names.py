"""Whatever is public stays for good, so a change to it must show in ``public_names.txt``.

After a deliberate one: ``python tests/test_public_names.py --update``.
"""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

import rmacore
import rmacore.api
import rmacore.toolkit

LISTING = Path(__file__).with_name("public_names.txt")
MODULES = [rmacore, rmacore.api, rmacore.toolkit]
# Users never call these classes, so their constructors may change.
MADE_BY_CALLS = (
    "Datatype",
    "Delivery",
    "Flag",
    "GlobalArray",
    "Router",
    "Layout",
    "Region",
    "Schedule",
    "Stream",
    "Team",
    "Window",
)
PROTOCOLS = {"__enter__", "__exit__", "__getitem__", "__len__", "__iter__", "__call__"}


def signature(function):
    """Without annotations, whose text differs between versions of Python and NumPy."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return "(...)"
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"=<.*?>", "=...", str(bare))


def members(cls):
    """What rmacore's own classes give ``cls``: not the methods of tuples and exceptions."""
    for base in cls.__mro__:
        if base.__module__.startswith("rmacore"):
            names = {*vars(base), *inspect.get_annotations(base)}
            yield from (name for name in names if name[0] != "_" or name in PROTOCOLS)


def describe(name, value):
    if inspect.isclass(value):
        if issubclass(value, Exception):
            bases = [base.__name__ for base in value.__mro__[1:-2] if base.__name__[0] != "_"]
            yield f"{name}: {', '.join(bases)}"
        else:
            yield name + ("" if name.endswith(MADE_BY_CALLS) else signature(value))
        for member in sorted(set(members(value))):
            attribute = getattr(value, member, None)
            call = (
                signature(attribute)
                if callable(attribute) and not inspect.isclass(attribute)
                else ""
            )
            yield f"{name}.{member}{call}"
    else:
        yield name + (signature(value) if inspect.isroutine(value) else "")


def listing():
    return [
        line
        for module in MODULES
        for name in sorted(module.__all__)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_names_and_signatures_are_as_listed():
    assert listing() == LISTING.read_text().splitlines()


def test_no_other_module_is_public():
    found = {module.name for module in pkgutil.iter_modules(rmacore.__path__)}
    assert {name for name in found if name[0] != "_"} == {"api", "toolkit"}


if __name__ == "__main__":
    if sys.argv[1:] != ["--update"]:
        sys.exit(__doc__)
    LISTING.write_text("".join(f"{line}\n" for line in listing()))
