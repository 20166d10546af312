"""The device backend beside a device-to-device copy, and beside CuPy's slice assignments.

Run it as ``rmacore run --backend device -n RANKS benchmarks/gpu.py``, with a GPU for each rank.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver

import rmacore as rma


class Method(NamedTuple):
    queue: Callable[[], object]
    """Does the work once, or queues it."""
    finish: Callable[[], object]
    is_right: Callable[[], bool]


class Contest(NamedTuple):
    title: str
    peer_name: str
    goal: float
    """For the peer's time divided by rmacore's."""
    rmacore: Method
    peer: Method


def shared_arrays(team: rma.Team, stack: ExitStack, shape: tuple[int, ...]) -> list[Any]:
    """Every rank's zeroed array, shared by CUDA IPC as a user of CuPy alone would do it."""
    nbytes, runtime = 8 * math.prod(shape), cupy.cuda.runtime
    own = cupy.cuda.Memory(nbytes)
    stack.callback(team.barrier)
    arrays = []
    for rank, handle in enumerate(team.allgather(runtime.ipcGetMemHandle(own.ptr))):
        address = own.ptr if rank == team.rank else runtime.ipcOpenMemHandle(handle)
        if rank != team.rank:
            stack.callback(runtime.ipcCloseMemHandle, address)
        # It is said to be on this GPU, so that CuPy launches its kernels here.
        memory = cupy.cuda.UnownedMemory(address, nbytes, own, cupy.cuda.Device().id)
        arrays.append(cupy.ndarray(shape, "f8", cupy.cuda.MemoryPointer(memory, 0)))
    arrays[team.rank].fill(0)
    team.barrier()
    return arrays


def contiguous_put(team: rma.Team, stack: ExitStack, side: int) -> Contest:
    count, left, right = side**3, (team.rank - 1) % team.size, (team.rank + 1) % team.size
    source = cupy.full(count, team.rank + 1.0)
    window, stream = (
        stack.enter_context(team.window(count, "f8")),
        stack.enter_context(team.stream()),
    )
    target = window.at(right)
    theirs, copier = shared_arrays(team, stack, (count,)), cupy.cuda.Stream(non_blocking=True)
    return Contest(
        f"contiguous put, {source.nbytes / 2**20:.3g} MiB",
        "device-to-device copy",
        0.9,
        Method(
            lambda: target.put(source, stream=stream),
            stream.synchronize,
            lambda: bool((window.local == left + 1).all()),
        ),
        Method(
            lambda: theirs[right].data.copy_from_device_async(source.data, source.nbytes, copier),
            copier.synchronize,
            lambda: bool((theirs[team.rank] == left + 1).all()),
        ),
    )


def slab_reshard(team: rma.Team, stack: ExitStack, side: int) -> Contest:
    size, thickness = team.size, side // team.size
    shape = (thickness * size, thickness * size, side)
    before, after = rma.Block(shape, (size, 1, 1)), rma.Block(shape, (1, size, 1))
    source = cupy.full(before.local_shape(team.rank), team.rank + 1.0)
    window = stack.enter_context(team.window(after.local_shape(team.rank), "f8"))
    plan = stack.enter_context(rma.plan_reshard(team, source, before, window, after))
    stream = stack.enter_context(team.stream())
    # The peer moves as many bytes to each rank, but adjacent ones, and tells nobody.
    theirs = shared_arrays(team, stack, (size, source.size // size))
    shares, copier = source.reshape(size, -1), cupy.cuda.Stream(non_blocking=True)
    copies = [(theirs[rank][team.rank].data, shares[rank].data) for rank in range(size)]
    senders = cupy.arange(1.0, size + 1).reshape(size, 1)

    def copy() -> None:
        for target, share in copies:
            target.copy_from_device_async(share, source.nbytes // size, copier)

    return Contest(
        f"slab reshard, {source.nbytes / 2**20:.3g} MiB a rank",
        "device-to-device copy",
        0.9,
        Method(
            lambda: plan.run(stream=stream),
            stream.synchronize,
            lambda: bool((window.local.reshape(size, -1) == senders).all()),
        ),
        Method(copy, copier.synchronize, lambda: bool((theirs[team.rank] == senders).all())),
    )


def halo(team: rma.Team, stack: ExitStack, side: int) -> Contest:
    side, size, rank = side // 4, team.size, team.rank
    layout = rma.Block((side * size, side, side), (size, 1, 1))
    window = stack.enter_context(team.window(layout.local_shape(rank, halo=1), "f8"))
    plan = stack.enter_context(rma.plan_halo(team, window, layout, periodic=True))
    stream = stack.enter_context(team.stream())
    theirs = shared_arrays(team, stack, window.local.shape)
    whole = np.arange(float(size * side**3)).reshape(-1, side, side)
    expected = cupy.asarray(np.pad(whole, 1, "wrap")[rank * side : (rank + 1) * side + 2])
    for array in window.local, theirs[rank]:
        array[1:-1, 1:-1, 1:-1] = expected[1:-1, 1:-1, 1:-1]
    edge = {-1: slice(1, 2), 0: slice(1, -1), 1: slice(-2, -1)}
    ghost = {-1: slice(-1, None), 0: slice(1, -1), 1: slice(0, 1)}
    pairs = [
        (
            theirs[(rank + way[0]) % size][tuple(ghost[step] for step in way)],
            theirs[rank][tuple(edge[step] for step in way)],
        )
        for way in itertools.product((-1, 0, 1), repeat=3)
        if any(way)
    ]
    assigner, done = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(disable_timing=True)

    def assign() -> None:
        with assigner:
            for target, source in pairs:
                target[...] = source
            done.record()
        # Alone, a rank needs stream order only. Others must hear that its event has passed.
        if size > 1:
            done.synchronize()
            team.barrier()

    return Contest(
        f"26-neighbour halo, {side}^3 a rank",
        "CuPy slices and an event",
        3,
        Method(
            lambda: plan.run(stream=stream),
            stream.synchronize,
            lambda: bool((window.local == expected).all()),
        ),
        Method(assign, done.synchronize, lambda: bool((theirs[rank] == expected).all())),
    )


def seconds(team: rma.Team, method: Method, runs: int) -> float:
    """The time of one run, on the slowest rank."""
    team.barrier()
    began = time.perf_counter()
    for _ in range(runs):
        method.queue()
    method.finish()
    return float(team.allreduce(time.perf_counter() - began, "max")) / runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny data, to try the program")
    side, runs, samples = (32, 2, 1) if parser.parse_args().quick else (384, 100, 9)
    with rma.init("device") as team:
        gpu = driver.cuDeviceGetName(256, cupy.cuda.Device().id)[1].split(b"\0")[0].decode()
        lines = [
            f"{team.size} rank(s), on: {gpu}. Medians of {samples} samples of {runs} runs.\n",
            "| Work | rmacore (µs) | Peer | Peer (µs) | Peer / rmacore | Goal |",
            "|---|---|---|---|---|---|",
        ]
        for prepare in contiguous_put, slab_reshard, halo:
            with ExitStack() as stack:
                contest = prepare(team, stack, side)
                methods = contest.rmacore, contest.peer
                for method in methods:
                    seconds(team, method, 1)
                    if not all(team.allgather(method.is_right())):
                        raise SystemExit(f"{contest.title}: a result is wrong")
                times = [
                    [seconds(team, method, runs) for method in methods] for _ in range(samples)
                ]
            ours, peers = map(statistics.median, zip(*times, strict=True))
            verdict = "met" if peers / ours >= contest.goal else "missed"
            lines.append(
                f"| {contest.title} | {ours * 1e6:.1f} | {contest.peer_name} | {peers * 1e6:.1f} "
                f"| {peers / ours:.2f} | {contest.goal:g}: {verdict} |"
            )
        if team.rank == 0:
            print("\n".join(lines))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
