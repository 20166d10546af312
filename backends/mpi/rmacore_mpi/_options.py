"""The backend's options, checked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

ROUTES = ("rma", "messages")

MEANINGS = {
    "route": "between nodes: 'rma', or 'messages' (also 'auto', the default)",
    "progress_thread": "serve peers from a thread (default: true under MPI_THREAD_MULTIPLE)",
    "staging": "the most that is packed for one message, in bytes (default 1 MiB)",
    "ranks_per_node": "map at most this many ranks of a machine together, as if it were several",
    "launcher": "the program that starts the ranks (default: the library's mpiexec)",
}

_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class MpiOptions(NamedTuple):
    """The options of one team. None leaves the choice to the backend."""

    route: str | None
    progress_thread: bool | None
    staging: int | None
    ranks_per_node: int | None
    launcher: str | None


def parse(variant: str | None, given: Mapping[str, Any]) -> MpiOptions:
    """Checks the options. Each may be text, as it comes from a command line."""
    route = given.get("route", "auto")
    if route not in ("auto", *ROUTES):
        raise ValueError(f"the option route is {route!r}; wanted 'auto', 'rma' or 'messages'")
    if variant is not None and route not in ("auto", variant):
        raise ValueError(f"the option route={route!r} contradicts the backend mpi:{variant}")
    thread = given.get("progress_thread")
    if thread is not None and str(thread).lower() not in _TRUTH:
        raise ValueError(f"the option progress_thread is {thread!r}; wanted true or false")
    launcher = given.get("launcher")
    if launcher is not None and not isinstance(launcher, str | os.PathLike):
        raise TypeError(f"the option launcher is {launcher!r}; wanted the path of a program")
    ranks_per_node = _integer(given, "ranks_per_node", 1, 2**31)
    return MpiOptions(
        route=variant or (None if route == "auto" else route),
        progress_thread=_TRUTH.get(str(thread).lower()),
        staging=_integer(given, "staging", 64, 2**30),
        ranks_per_node=1 if variant else ranks_per_node,
        launcher=None if launcher is None else os.fspath(launcher),
    )


def _integer(given: Mapping[str, Any], name: str, least: int, most: int) -> int | None:
    value = given.get(name)
    if value is None:
        return None
    if not (str(value).isdecimal() and least <= int(value) <= most):
        raise ValueError(f"the option {name} is {value!r}; wanted an integer, {least} to {most}")
    return int(value)
