"""One-sided communication for NumPy and CuPy, on shared memory, MPI and CUDA."""

import pathlib as _pathlib

from rmacore import _moved as _moved
from rmacore import api
from rmacore._datatypes import Datatype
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
from rmacore._launch import init, run
from rmacore._layouts import Block, BlockCyclic, Boxes, Layout, balanced_grid
from rmacore._plans.blocks import plan_blocks
from rmacore._plans.blocks_schedule import BlockSchedule
from rmacore._plans.exchange import plan_exchange
from rmacore._plans.ghosts import plan_ghosts
from rmacore._plans.halo import plan_halo
from rmacore._plans.reshard import plan_reshard
from rmacore._team.flags import Flag, wait_all, wait_any, wait_some
from rmacore._team.regions.region import Region, local
from rmacore._team.regions.typed import pack, typed, unpack
from rmacore._team.schedules import Schedule
from rmacore._team.streams import Stream
from rmacore._team.team import Team
from rmacore._team.windows import Window
from rmacore.api import Capabilities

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
    "Flag",
    "Layout",
    "MismatchError",
    "PeerError",
    "RaceError",
    "RankError",
    "Region",
    "RmaError",
    "Schedule",
    "Stream",
    "Team",
    "WaitTimeout",
    "Window",
    "api",
    "balanced_grid",
    "get_include",
    "init",
    "local",
    "pack",
    "plan_blocks",
    "plan_exchange",
    "plan_ghosts",
    "plan_halo",
    "plan_reshard",
    "run",
    "typed",
    "unpack",
    "wait_all",
    "wait_any",
    "wait_some",
]


def get_include() -> str:
    """The folder of ``rmacore.h``, by which C and CUDA kernels write and await a word."""
    return str(_pathlib.Path(__file__).with_name("include"))
