"""One-sided communication for NumPy and CuPy, on shared memory, MPI, UCX and CUDA."""

import importlib as _importlib
import os as _os
import typing as _typing

from rmacore import _moved as _moved
from rmacore._errors import (
    BackendUnavailable,
    CapacityError,
    ClosedError,
    DeadlockError,
    MismatchError,
    PeerError,
    RaceError,
    RankError,
    RmaError,
    WaitTimeout,
)
from rmacore._lazy import on_first_use as _on_first_use

if _typing.TYPE_CHECKING:
    from rmacore import api
    from rmacore._datatypes import Datatype
    from rmacore._launch.joining import init
    from rmacore._launch.running import run
    from rmacore._layouts import Block, BlockCyclic, Boxes, Layout, balanced_grid
    from rmacore._plans.allreduce import plan_allreduce
    from rmacore._plans.blocks import plan_blocks
    from rmacore._plans.blocks_schedule import BlockSchedule
    from rmacore._plans.exchange import plan_exchange
    from rmacore._plans.gather import gather, scatter
    from rmacore._plans.ghosts import plan_ghosts
    from rmacore._plans.halo import plan_halo
    from rmacore._plans.reshard import plan_reshard
    from rmacore._plans.tensors import plan_tensors
    from rmacore._plans.tensors_arguments import Part
    from rmacore._team.flags import Flag, wait_all, wait_any, wait_some
    from rmacore._team.global_arrays import GlobalArray, global_array
    from rmacore._team.regions.region import Region, local
    from rmacore._team.regions.typed import pack, typed, unpack
    from rmacore._team.routers.router import Delivery, Router
    from rmacore._team.schedules import Schedule
    from rmacore._team.streams import Stream
    from rmacore._team.team import Team
    from rmacore._team.windows import Window
    from rmacore.api import Capabilities

# The same names, by module. Each is imported on first use, so that the launcher loads no NumPy.
_LAZY_NAMES = {
    "_datatypes": ("Datatype",),
    "_launch.joining": ("init",),
    "_launch.running": ("run",),
    "_layouts": ("Block", "BlockCyclic", "Boxes", "Layout", "balanced_grid"),
    "_plans.allreduce": ("plan_allreduce",),
    "_plans.blocks": ("plan_blocks",),
    "_plans.blocks_schedule": ("BlockSchedule",),
    "_plans.exchange": ("plan_exchange",),
    "_plans.gather": ("gather", "scatter"),
    "_plans.ghosts": ("plan_ghosts",),
    "_plans.halo": ("plan_halo",),
    "_plans.reshard": ("plan_reshard",),
    "_plans.tensors": ("plan_tensors",),
    "_plans.tensors_arguments": ("Part",),
    "_team.flags": ("Flag", "wait_all", "wait_any", "wait_some"),
    "_team.global_arrays": ("GlobalArray", "global_array"),
    "_team.regions.region": ("Region", "local"),
    "_team.regions.typed": ("pack", "typed", "unpack"),
    "_team.routers.router": ("Delivery", "Router"),
    "_team.schedules": ("Schedule",),
    "_team.streams": ("Stream",),
    "_team.team": ("Team",),
    "_team.windows": ("Window",),
    "api": ("Capabilities",),
}

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailable",
    "Block",
    "BlockCyclic",
    "BlockSchedule",
    "Boxes",
    "Capabilities",
    "CapacityError",
    "ClosedError",
    "Datatype",
    "DeadlockError",
    "Delivery",
    "Flag",
    "GlobalArray",
    "Layout",
    "MismatchError",
    "Part",
    "PeerError",
    "RaceError",
    "RankError",
    "Region",
    "RmaError",
    "Router",
    "Schedule",
    "Stream",
    "Team",
    "WaitTimeout",
    "Window",
    "api",
    "balanced_grid",
    "gather",
    "get_include",
    "global_array",
    "init",
    "local",
    "pack",
    "plan_allreduce",
    "plan_blocks",
    "plan_exchange",
    "plan_ghosts",
    "plan_halo",
    "plan_reshard",
    "plan_tensors",
    "run",
    "scatter",
    "typed",
    "unpack",
    "wait_all",
    "wait_any",
    "wait_some",
]


def get_include() -> str:
    """The folder of ``rmacore.h``, by which C and CUDA kernels write and await a word."""
    return _os.path.join(_os.path.dirname(__file__), "include")


if not _typing.TYPE_CHECKING:
    _find, __dir__ = _on_first_use(globals(), _LAZY_NAMES)

    def __getattr__(name: str) -> object:
        if name in ("api", "toolkit"):
            return _importlib.import_module(f"rmacore.{name}")
        return _find(name)


# A rank of an MPI launcher that fails before `init` would leave the others waiting in it.
# The processes of rmacore's own launcher, whose placement begins with their id, need no watch.
_is_placed = _os.environ.get("RMACORE_PLACEMENT", "").startswith(f"[{_os.getpid()},")
if _os.environ.keys() & {"PMI_RANK", "PMIX_RANK"} and not _is_placed:
    _importlib.import_module("rmacore._launch.exits").watch_mpi_rank()
