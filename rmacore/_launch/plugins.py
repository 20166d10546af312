"""Finds backends by entry point. Only the one that is chosen is imported."""

from __future__ import annotations

import ast
import glob
import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

from rmacore import api
from rmacore._errors import BackendUnavailable

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "rmacore"


class Source(NamedTuple):
    """What a backend's entry point says."""

    target: str
    origin: str
    """Its package, to name in errors."""


_loaded: dict[str, tuple[api.Backend, Source]] = {}


@dataclass(frozen=True)
class Plugin:
    """A loaded backend, with the variant that was asked for."""

    name: str
    """``name`` or ``name:variant``."""
    backend: api.Backend
    variant: str | None
    source: Source

    def probe(self) -> api.Capabilities:
        """Raises ``BackendUnavailable`` unless the backend can run here."""
        with _blaming(self.name):
            return self.backend.probe(self.variant)

    def describe(self) -> str:
        with _blaming(self.name):
            return self.backend.describe(self.variant)

    def checked_options(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        """A copy of ``options``, all of which the backend takes."""
        if options is None:
            return {}
        if not isinstance(options, Mapping):
            raise TypeError(f"options must be a mapping, not {type(options).__name__}")
        for key in options:
            if key not in self.backend.options:
                known = ", ".join(sorted(self.backend.options)) or "none"
                raise ValueError(f"backend {self.name!r} has no option {key!r}; it takes {known}")
        return dict(options)


def installed() -> list[str]:
    """The names of the installed backends, whether or not they work."""
    return sorted({entry.name for entry in _entry_points()})


def choose(name: str | None, default: str = "shm") -> Plugin:
    """Loads the backend named by the argument, else by ``RMACORE_BACKEND``, else ``default``."""
    if name is None:
        name = os.environ.get("RMACORE_BACKEND") or default
    return load(name)


def find_for_addresses() -> Plugin:
    """The backend that joins addresses by default. rmacore's own come before other packages'."""
    for entry in sorted(
        _entry_points(), key=lambda e: (not _origin(e).startswith("rmacore "), e.name)
    ):
        with suppress(BackendUnavailable):
            if (plugin := load(entry.name)).backend.joins_addresses:
                return plugin
    raise BackendUnavailable("no installed backend can join ranks on several hosts without MPI")


def load(name: str, source: Source | None = None) -> Plugin:
    """Loads ``name`` or ``name:variant``, or raises ``BackendUnavailable``.

    A ``source`` that the launcher has found saves each rank the search of all installed packages.
    """
    if not isinstance(name, str):
        raise TypeError(f"backend must be a name such as 'shm', not {type(name).__name__}")
    base, colon, variant = name.partition(":")
    if base != base.lower() and source is None:
        base = _spelling(base, installed())
    if base not in _loaded:
        source = source or _find(base)
        _loaded.setdefault(base, (_backend(base, source), source))
    backend, source = _loaded[base]
    variant = _spelling(variant, backend.variants)
    if colon and variant not in backend.variants:
        known = ", ".join([base, *(f"{base}:{each}" for each in backend.variants)])
        raise BackendUnavailable(f"backend {base!r} has no variant {variant!r}; use {known}")
    return Plugin(base + colon + variant, backend, variant or None, source)


def parse_option(text: str) -> tuple[str, Any]:
    """Splits ``KEY=VALUE``. The value is read as Python or JSON, or else stays text."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError(f"an option must be KEY=VALUE, not {text!r}")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError):
            # It reaches the ranks as a literal, which infinity, for one, is not.
            return key, ast.literal_eval(repr(parse(value)))
    return key, value


def _spelling(name: str, known: Sequence[str]) -> str:
    """``name``, in lower case if only that is known."""
    return name.lower() if name not in known and name.lower() in known else name


def _entry_points() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    return list(entry_points(group=GROUP))


def _find(name: str) -> Source:
    if len(found := _find_in_folders(name)) == 1:
        return found[0]
    entries = [entry for entry in _entry_points() if entry.name == name]
    if not entries:
        raise BackendUnavailable(
            f"no backend named {name!r} is installed; install its package, "
            f"or choose one of: {', '.join(installed()) or 'none'}"
        )
    if len(entries) > 1:
        raise BackendUnavailable(
            f"backend {name!r} is provided more than once, by "
            f"{' and '.join(sorted(map(_origin, entries)))}; uninstall all but one"
        )
    (entry,) = entries
    return Source(f"{entry.module}:{entry.attr or ''}", _origin(entry))


def _find_in_folders(name: str) -> list[Source]:
    """The usual case, without ``importlib.metadata``, whose import is a tenth of a short job."""
    section = re.compile(rf"^\[{GROUP}\]\n(?:(?!\[).*\n)*?{re.escape(name)} *= *([\w.:]+)$", re.M)
    found = []
    for folder in dict.fromkeys(os.path.realpath(entry) for entry in sys.path):
        for info in glob.glob("*-info/entry_points.txt", root_dir=folder):
            with suppress(OSError, ValueError), open(os.path.join(folder, info)) as file:
                if entry := section.search(file.read()):
                    package = re.split(r"-|\.\w+-info", info)[0]
                    found.append(Source(entry[1], f"{package} ({entry[1]})"))
    return found


def _backend(name: str, source: Source) -> api.Backend:
    # A manager for each plugin, so that one that is broken cannot spoil the hook for the others.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(api)
    with _blaming(name):
        manager.register(pkgutil.resolve_name(source.target), name)
        backend = manager.hook.rmacore_backend()

    if backend is None:
        raise BackendUnavailable(
            f"backend {name!r} from {source.origin} is broken: it needs a function "
            "rmacore_backend(), marked with @rmacore.api.hookimpl, that returns a Backend"
        )
    version = getattr(backend, "api_version", None)
    if version != api.API_VERSION:
        raise BackendUnavailable(
            f"backend {name!r} from {source.origin} has api_version {version!r}, and this "
            f"rmacore needs {api.API_VERSION}; install versions that match"
        )
    if not isinstance(backend, api.Backend):
        raise BackendUnavailable(
            f"backend {name!r} from {source.origin} is broken: its hook returned "
            f"{backend!r}, which is not an instance of rmacore.api.Backend"
        )
    return backend


def _origin(entry: EntryPoint) -> str:
    return f"{entry.dist.name} ({entry.value})" if entry.dist else entry.value


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except BackendUnavailable:
        raise
    except (Exception, SystemExit) as error:
        raise BackendUnavailable(
            f"backend {name!r} is broken: {type(error).__name__}: {error}; "
            "reinstall or update its package"
        ) from error
