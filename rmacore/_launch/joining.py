"""``init``: works out where this process or thread belongs, and joins its team."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rmacore import api
from rmacore._errors import BackendUnavailable
from rmacore._launch import environment, exits, plugins, settings, stores
from rmacore._launch.meeting import AddressRequest, meet
from rmacore._launch.open_teams import OpenTeams
from rmacore._launch.placement import Placement, current_placement, fresh_name
from rmacore._team.team import Team


def init(
    backend: str | None = None,
    *,
    comm: Any = None,
    timeout: float | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    address: str | None = None,
    group: Any = None,
) -> Team:
    """Joins a team. Collective: it returns once every rank has joined.

    The team is that of the ranks which ``rmacore run``, ``mpiexec``, ``srun`` or ``torchrun``
    started; a program started plainly gets a team of one. Each call makes a new team. One that is
    still open is closed at a normal exit, and abandoned at one whose status is not 0.

    Args:
        backend: ``name`` or ``name:variant``. By default, that of ``rmacore run``, else
            ``RMACORE_BACKEND``, else ``mpi`` under an MPI launcher or with ``comm``, else ``ucx``
            with ``address`` or for PyTorch's workers on several hosts, else ``shm``.
        comm: An mpi4py communicator, whose processes form the team.
        timeout: The team's default limit for each wait, in seconds. By default, that of
            ``rmacore run``, else ``RMACORE_TIMEOUT``, else none.
        options: The backend's own settings.
        name: With ``rank`` and ``size``, joins processes that something else started. No other
            team of this user on this machine may be joining under the same name.
        rank: This process's rank, with ``name`` or ``address``.
        size: The number of ranks, with ``name`` or ``address``.
        address: ``"host:port"``, in place of ``name``, for processes on any hosts. Rank 0 listens
            there, and all need the same ``RMACORE_SECRET``.
        group: A ``torch.distributed`` process group, whose processes form the team.

    Raises:
        BackendUnavailable: The backend cannot run here, or cannot join these processes.
        ValueError: An option is unknown, or the arguments contradict each other. With ``comm``,
            or under an MPI launcher, a wrong option on one rank raises on all.
        WaitTimeout: Some rank did not join in time.
    """
    is_named = any(each is not None for each in (name, rank, size, address, group))
    placement = current_placement()
    position = None if placement or is_named else environment.position()
    if position:
        environment.claim_position()
    is_mpi_rank = comm is not None or bool(position and position.launcher.starts_mpi)
    if placement:
        backend = placement.settings.backend if backend is None and not address else backend
        timeout = placement.settings.timeout if timeout is None else timeout
    teams = exits.open_teams(placement)

    plugin, limit = None, math.inf
    try:
        plugin = plugins.choose(backend, "mpi" if is_mpi_rank else "shm")
        limit = settings.resolve_timeout(timeout)
        named = None
        if group is not None:
            if any(each is not None for each in (comm, name, rank, size, address)):
                raise ValueError("group goes with none of comm, name, address, rank and size")
            named = stores.request_in_group(group, limit)
        elif is_named:
            named = _named_request(comm, name, address, rank, size)
        elif comm is None and position and position.launcher is environment.TORCHRUN:
            named = stores.request_under_torchrun(position.rank, position.size or 1, limit)
        if isinstance(named, AddressRequest):
            if backend is None and not os.environ.get("RMACORE_BACKEND"):
                plugin = plugins.find_for_addresses()
            if not plugin.backend.joins_addresses:
                raise BackendUnavailable(
                    f"backend {plugin.name!r} cannot join ranks by address, or on several hosts "
                    f"without MPI; choose the backend {plugins.find_for_addresses().name!r}"
                )
        options = plugin.checked_options(options)
        capabilities = plugin.probe()
        if comm is not None and not plugin.backend.joins_mpi_jobs:
            raise BackendUnavailable(
                f"backend {plugin.name!r} cannot join an MPI communicator; choose the backend 'mpi'"
            )
    except (TypeError, ValueError, BackendUnavailable) as error:
        if is_mpi_rank or (placement and placement.name is None and not is_named):
            _fail_together(plugin, api.Request(comm=comm, timeout=limit), error, teams)
        raise

    if named:
        request = named
    elif comm is not None:
        request = api.Request(comm=comm)
    elif placement:
        _check_kind_of_rank(plugin, capabilities, placement)
        request = api.Request(
            name=placement.next_name(), rank=placement.rank, size=placement.settings.size
        )
    elif position:
        request = _request_at(position)
    else:
        request = api.Request(name=fresh_name(), rank=0, size=1)
    if request.name is None and not plugin.backend.joins_mpi_jobs:
        request = _request_outside_mpi(plugin, request)
    if placement:
        options = {**placement.settings.options_for(plugin.name), **options}

    request = replace(request, variant=plugin.variant, options=options, timeout=limit)
    teams.use(plugin.backend)
    team = _join(plugin, request, placement)
    teams.add(team)
    return team


def _fail_together(
    plugin: plugins.Plugin | None, request: api.Request, error: Exception, teams: OpenTeams
) -> None:
    """Has the other ranks of an MPI job raise ``error`` too, instead of waiting for this one."""
    has_comm = request.comm is not None and "mpi4py.MPI" in sys.modules
    if plugin is None or (has_comm and not plugin.backend.joins_mpi_jobs):
        plugin = plugins.load("mpi")  # That is where the others wait.
    backend = plugin.backend
    if join_with_error := getattr(backend, "_join_with_error", None):
        teams.use(backend)
        # What is raised there is this error, another rank's, or the reason why none can join.
        with contextlib.suppress(Exception):
            join_with_error(request, error)


def _named_request(
    comm: Any, name: str | None, address: str | None, rank: int | None, size: int | None
) -> api.Request:
    if comm is not None:
        raise ValueError("give either comm, or a name or address with rank and size, but not both")
    if address is not None:
        if name is not None:
            raise ValueError("give either name or address, but not both")
        if rank is None or size is None:
            raise ValueError(f"address, rank and size go together; got {rank=}, {size=}")
        host, port = _parse_address(address)
        named = _named_request(None, address, None, rank, size)
        return AddressRequest(name=address, rank=named.rank, size=named.size, host=host, port=port)
    if name is None or rank is None or size is None:
        raise ValueError(f"name, rank and size go together; got {name=}, {rank=}, {size=}")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    if not name:
        raise ValueError("name must not be empty")
    size = settings.checked_integer("size", size, 1, settings.MOST_RANKS)
    rank = settings.checked_integer("rank", rank, 0, size - 1)
    return api.Request(name=name, rank=rank, size=size)


def _parse_address(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f"address must be a str such as 'node1:29400', not {address!r}")
    found = re.fullmatch(r"(?:\[([^\s\[\]]+)\]|([^\s:/\[\]]+)):([0-9]{1,5})", address)
    if not found or not 0 < int(found[3]) < 2**16:
        raise ValueError(f"address must be 'host:port', with a port from 1 to 65535: {address!r}")
    return found[1] or found[2], int(found[3])


def _request_at(position: environment.LaunchedRank) -> api.Request:
    if not position.launcher.starts_mpi:
        raise ValueError(
            f"{position.launcher.name} started {position.size} workers, and each would get a team "
            "of one; join them with init(group=...), init(address=..., rank=..., size=...) "
            "or, on one host, init(name=..., rank=..., size=...)"
        )
    return api.Request(rank=position.rank, size=position.size)


def _request_outside_mpi(plugin: plugins.Plugin, request: api.Request) -> api.Request:
    if request.size != 1:
        raise BackendUnavailable(
            f"backend {plugin.name!r} cannot join ranks that an MPI launcher started; choose the "
            f"backend 'mpi', start them with `rmacore run --backend {plugin.name}`, "
            "or give init a name, rank and size"
        )
    return api.Request(name=fresh_name(), rank=0, size=1)


def _check_kind_of_rank(
    plugin: plugins.Plugin, capabilities: api.Capabilities, placement: Placement
) -> None:
    if placement.settings.size > 1 and capabilities.processes == (placement.keeper is None):
        raise BackendUnavailable(
            f"backend {plugin.name!r} cannot join ranks that were started for "
            f"{placement.settings.backend!r}; name the backend when starting them, not in init"
        )
    if placement.settings.size > 1 and placement.is_script and placement.keeper is None:
        here = sys._getframe()
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(here))
        if "importlib._bootstrap" in modules:
            raise BackendUnavailable(
                f"the ranks of backend {plugin.name!r} are threads that share their modules, so "
                "only one runs an import; call init in the script, or in a function that it calls"
            )


def _join(plugin: plugins.Plugin, request: api.Request, placement: Placement | None) -> Team:
    backend = plugin.backend
    if placement and placement.recorder:
        from rmacore._launch.trace.proxies import traced

        backend = traced(backend, placement.recorder)
    with (meet if plugin.backend.joins_addresses else contextlib.nullcontext)(request) as met:
        transport = backend.join(met)
    if request.size not in (None, transport.size) or (request.rank or 0) >= transport.size:
        transport.close(abandoned=True)
        raise BackendUnavailable(
            f"{request.size or 'several'} ranks were started, but backend {plugin.name!r} found "
            f"a team of {transport.size}; start them with `rmacore run --backend {plugin.name}`, "
            "or with the launcher of the MPI library that mpi4py loads"
        )
    return Team(transport, backend, plugin.name, request)
