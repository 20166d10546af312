"""A rank of a contender. It sleeps on a socket between orders, so that others have the cores."""

from __future__ import annotations

import argparse
import gc
import os
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.case import Method, Setting
from benchmarks.catalogue import all_cases


class World(NamedTuple):
    """What a contender's set-up functions are given, and how its ranks meet and part."""

    handle: Any
    rank: int
    barrier: Callable[[], object]
    close: Callable[[], object]
    version: str


def _join(library: str, backend: str, folder: Path) -> World:
    if library == "rmacore":
        import rmacore as rma

        if "MASTER_ADDR" in os.environ and backend == "ucx":  # It then needs no PyTorch.
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            address = "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
            team = rma.init(backend, address=address, rank=rank, size=size)
        else:
            team = rma.init(backend)
        return World(team, team.rank, team.barrier, team.close, f"rmacore {rma.__version__}")
    if library == "mpi4py":
        import mpi4py

        # MPI takes no locks for a program that promises to use no threads.
        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        comm, (vendor, release) = MPI.COMM_WORLD, MPI.get_vendor()
        version = f"mpi4py {mpi4py.__version__}, {vendor} {'.'.join(map(str, release))}"
        return World(comm, comm.rank, comm.Barrier, MPI.Finalize, version)
    import torch
    from torch import distributed

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    close = distributed.destroy_process_group
    return World(distributed, rank, distributed.barrier, close, f"PyTorch {torch.__version__}")


def _move_to_own_core(rank: int) -> None:
    """Ranks woken by one controller tend to land on one core. This parts them, and binds none."""
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [allowed[rank % len(allowed)]])
    os.sched_setaffinity(0, allowed)


class Orders:
    """What the controller may ask of all ranks together."""

    def __init__(self, world: World, quick: bool) -> None:
        self.world = world
        self.cases = {case.name: case for case in all_cases(quick)}
        self.stack = ExitStack()
        self.methods: dict[str, Method] = {}

    def prepare(self, case: str, setup: str, setting: Setting) -> dict[str, dict[str, object]]:
        """Sets up a case's methods, and returns the notes of each."""
        peers.may_share_memory = setting != "fast link"
        made = getattr(self.cases[case], setup)(self.world.handle, self.stack)
        self.methods.update(made)
        # Between hosts, a rank that is still setting up may need this one to be inside MPI.
        self.world.barrier()
        return {name: dict(method.notes) for name, method in made.items()}

    def verify(self, name: str) -> bool:
        method = self.methods[name]
        method.reset()
        self.world.barrier()
        method.run(1)
        self.world.barrier()
        return bool(method.check())

    def time(self, name: str, times: int) -> tuple[float, int]:
        """The seconds that ``times`` runs took, and the units of work in them."""
        method = self.methods[name]
        _move_to_own_core(self.world.rank)
        # The first barrier wakes the ranks; the second lets them go together.
        self.world.barrier()
        self.world.barrier()
        start = time.perf_counter()
        method.run(times)
        seconds = time.perf_counter() - start
        self.world.barrier()
        return method.own_seconds() if method.own_seconds else seconds, times * method.divisor

    def release(self) -> None:
        self.methods.clear()
        self.stack.close()
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("library")
    parser.add_argument("backend")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    with Client(str(arguments.folder / "socket")) as controller:
        controller.send(os.getpid())
        try:
            world = _join(arguments.library, arguments.backend, arguments.folder)
            orders = Orders(world, arguments.quick)
            controller.send(("done", world.rank, world.version))
            while order := controller.recv():
                controller.send(("done", world.rank, getattr(orders, order[0])(*order[1:])))
        except Exception:
            controller.send(("failed", None, traceback.format_exc()))
            raise
    world.close()
