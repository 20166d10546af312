"""``init``: works out where this process or thread belongs, and joins its team."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from rmacore import api
from rmacore._errors import BackendUnavailable
from rmacore._launch import environment, exits, plugins
from rmacore._team.team import Team

if TYPE_CHECKING:
    from rmacore._launch.trace import Recorder


@dataclass(frozen=True)
class Settings:
    """What was chosen for a whole job."""

    backend: str
    size: int
    options: Mapping[str, Any]
    timeout: float
    trace: str | None = None

    def options_for(self, backend: str) -> Mapping[str, Any]:
        """The job's options, unless the program has asked for another backend."""
        return self.options if backend.partition(":")[0] == self.backend.partition(":")[0] else {}


@dataclass
class Placement:
    """The place that rmacore's launcher gave to one rank."""

    settings: Settings
    name: str | None
    """None under an MPI launcher."""
    rank: int
    on_join: Callable[[], None] = lambda: None
    is_script: bool = False
    is_thread: bool = False
    recorder: Recorder | None = None
    teams: exits.OpenTeams = field(default_factory=exits.OpenTeams)
    main_globals: dict[str, Any] = field(default_factory=dict)
    joined: int = 0
    started: bool = False
    """Whether the function of ``run`` has been called."""
    pid: int = field(default_factory=os.getpid)

    def next_name(self) -> str | None:
        """The name of the next team of all the job's ranks."""
        self.on_join()
        earlier, self.joined = self.joined, self.joined + 1
        return f"{self.name}.{earlier}" if self.name and earlier else self.name

    def start_trace(self) -> None:
        if self.settings.trace:
            from rmacore._launch.trace import Recorder

            self.recorder = Recorder(self.settings.trace, self.rank)

    def end_trace(self) -> None:
        if self.recorder:
            self.recorder.flush()


_of_process: Placement | None = None
_of_thread = threading.local()


def place_process(placement: Placement) -> None:
    global _of_process
    _of_process = placement


@contextmanager
def placed_thread(placement: Placement) -> Iterator[None]:
    outer = getattr(_of_thread, "placement", None)
    _of_thread.placement = placement
    try:
        yield
    finally:
        _of_thread.placement = outer


def current_placement() -> Placement | None:
    """This thread's placement, else this process's. A forked child has none."""
    placement = getattr(_of_thread, "placement", None) or _of_process
    return placement if placement and placement.pid == os.getpid() else None


def fresh_name() -> str:
    return os.urandom(12).hex()


def init(
    backend: str | None = None,
    *,
    comm: Any = None,
    timeout: float | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    rank: int | None = None,
    size: int | None = None,
) -> Team:
    """Joins a team. Collective: it returns once every rank has joined.

    The team is that of the ranks which ``rmacore run``, ``mpiexec`` or ``srun`` started; a program
    started plainly gets a team of one. Each call makes a new team. One that is still open is closed
    at a normal exit, and abandoned after an uncaught exception or a nonzero ``sys.exit``.

    Args:
        backend: ``name`` or ``name:variant``. By default, that of ``rmacore run``, else
            ``RMACORE_BACKEND``, else ``mpi`` under an MPI launcher or with ``comm``, else ``shm``.
        comm: An mpi4py communicator, whose processes form the team.
        timeout: The team's default limit for each wait, in seconds. By default, that of
            ``rmacore run``, else ``RMACORE_TIMEOUT``, else none.
        options: The backend's own settings.
        name: With ``rank`` and ``size``, joins processes that something else started. No other
            team of this user on this machine may be joining under the same name.
        rank: This process's rank in the team called ``name``.
        size: The number of ranks in the team called ``name``.

    Raises:
        BackendUnavailable: The backend cannot run here, or cannot join these processes.
        ValueError: An option is unknown, or the arguments contradict each other.
        WaitTimeout: Some rank did not join in time.
    """
    named = _named_request(comm, name, rank, size)
    placement = current_placement()
    mpi_place = None if placement or named else environment.mpi_place()

    if placement:
        backend = placement.settings.backend if backend is None else backend
        timeout = placement.settings.timeout if timeout is None else timeout
    plugin = plugins.choose(backend, "mpi" if mpi_place or comm is not None else "shm")
    options = plugin.checked_options(options)
    timeout = environment.resolve_timeout(timeout)
    capabilities = plugin.probe()

    if named:
        request = named
    elif comm is not None:
        request = api.Request(comm=comm)
    elif placement:
        _check_kind_of_rank(plugin, capabilities, placement)
        request = api.Request(
            name=placement.next_name(), rank=placement.rank, size=placement.settings.size
        )
    elif mpi_place:
        request = api.Request(rank=mpi_place.rank, size=mpi_place.size)
    else:
        request = _request_alone()
    if request.name is None and not plugin.backend.joins_mpi_jobs:
        request = _request_outside_mpi(plugin, request)
    if placement:
        options = {**placement.settings.options_for(plugin.name), **options}
    if mpi_place:
        environment.claim_mpi_place()

    request = replace(request, variant=plugin.variant, options=options, timeout=timeout)
    teams = placement.teams if placement else exits.teams_ended_at_exit()
    teams.use(plugin.backend)
    team = _join(plugin, request, placement.recorder if placement else None)
    teams.add(team)
    return team


def _named_request(
    comm: Any, name: str | None, rank: int | None, size: int | None
) -> api.Request | None:
    if name is None and rank is None and size is None:
        return None
    if comm is not None:
        raise ValueError("give either comm, or name, rank and size, but not both")
    if name is None or rank is None or size is None:
        raise ValueError(f"name, rank and size go together; got {name=}, {rank=}, {size=}")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    if not name:
        raise ValueError("name must not be empty")
    size = environment.checked_integer("size", size, 1, environment.MOST_RANKS)
    rank = environment.checked_integer("rank", rank, 0, size - 1)
    return api.Request(name=name, rank=rank, size=size)


def _request_alone() -> api.Request:
    if (workers := environment.torchrun_size()) and workers > 1:
        raise ValueError(
            f"torchrun started {workers} workers, and each would get a team of one; "
            "join them with init(name=..., rank=..., size=...)"
        )
    return api.Request(name=fresh_name(), rank=0, size=1)


def _request_outside_mpi(plugin: plugins.Plugin, request: api.Request) -> api.Request:
    if request.comm is not None:
        raise BackendUnavailable(
            f"backend {plugin.name!r} cannot join an MPI communicator; choose the backend 'mpi'"
        )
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
    if placement.settings.size > 1 and capabilities.processes == placement.is_thread:
        raise BackendUnavailable(
            f"backend {plugin.name!r} cannot join ranks that were started for "
            f"{placement.settings.backend!r}; name the backend when starting them, not in init"
        )


def _join(plugin: plugins.Plugin, request: api.Request, recorder: Recorder | None) -> Team:
    backend = plugin.backend
    if recorder:
        from rmacore._launch.trace import traced

        backend = traced(backend, recorder)
    transport = backend.join(request)
    if request.size not in (None, transport.size):
        transport.close(abandoned=True)
        raise BackendUnavailable(
            f"{request.size} ranks were started, but backend {plugin.name!r} found a team of "
            f"{transport.size}; start them with `rmacore run --backend {plugin.name}`, or with "
            "the launcher of the MPI library that mpi4py loads"
        )
    return Team(transport, backend, plugin.name, request)


# `sys.exit(main())` looks `exit` up before `main` calls `init`, so that would be too late.
if environment.mpi_place() or environment.torchrun_size():
    exits.watch_sys_exit()
