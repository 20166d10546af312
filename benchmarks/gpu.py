"""The device backend beside a device-to-device copy, and beside CuPy's slice assignments.

Run it as ``rmacore run --backend device -n RANKS benchmarks/gpu.py``, with a GPU for each rank.
With ``--one-gpu``, two ranks share a GPU and time a signal between them.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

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
    goal: float | None
    """For the peer's time divided by rmacore's."""
    rmacore: Method
    peer: Method
    times_host: bool = False
    """Whether only the queueing is timed, and not the GPU's work."""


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


def checked(outcome: tuple[Any, ...]) -> None:
    if outcome[0]:
        raise SystemExit(f"the driver failed with {outcome[0].name}")


def queued_put(team: rma.Team, stack: ExitStack, side: int) -> Contest:
    right, source = (team.rank + 1) % team.size, cupy.full(8, 1.0)
    window, arrived, stream = map(
        stack.enter_context, (team.window(8, "f8"), team.flag(), team.stream())
    )
    target: Any = window.at(right)
    theirs, copier = shared_arrays(team, stack, (9,)), cupy.cuda.Stream(non_blocking=True)
    there, here = theirs[right].data.ptr, source.data.ptr

    def copy_and_write() -> None:
        checked(driver.cuMemcpyDtoDAsync(there, here, 64, copier.ptr))
        checked(driver.cuStreamWriteValue64(copier.ptr, there + 64, 1, 0))

    return Contest(
        "the host's time for a queued put with a flag",
        "two bare driver calls",
        None,
        Method(
            lambda: target.put(source, flag=arrived, stream=stream),
            stream.synchronize,
            lambda: bool((window.local == 1).all()),
        ),
        Method(copy_and_write, copier.synchronize, lambda: int(theirs[team.rank].sum()) == 8),
        times_host=True,
    )


def signal(team: rma.Team, stack: ExitStack, side: int) -> Contest:
    """Rank 0 signals, and each rank passes the signal on. Between two that is a round trip."""
    right, is_first = (team.rank + 1) % team.size, team.rank == 0
    flag, stream = stack.enter_context(team.flag()), stack.enter_context(team.stream())
    words, theirs = shared_arrays(team, stack, (1,)), cupy.cuda.Stream(non_blocking=True)
    ours_counted, theirs_counted = itertools.count(1), itertools.count(1)

    def by_flag() -> None:
        count = next(ours_counted)
        if is_first:
            flag.add(rank=right, stream=stream)
        flag.wait(count, stream=stream)
        if not is_first:
            flag.add(rank=right, stream=stream)

    def by_memory_operations() -> None:
        count = next(theirs_counted)
        calls = (driver.cuStreamWriteValue64, right), (driver.cuStreamWaitValue64, team.rank)
        for call, rank in calls[:: 1 if is_first else -1]:
            checked(call(theirs.ptr, words[rank].data.ptr, count, 0))

    return Contest(
        f"a signal round {team.size} ranks' streams",
        "stream memory operations",
        None,
        Method(by_flag, stream.synchronize, lambda: flag.value == 1),
        Method(
            by_memory_operations,
            theirs.synchronize,
            lambda: int(words[team.rank].view("u8")[0]) == 1,
        ),
    )


def seconds(team: rma.Team, method: Method, runs: int, times_host: bool = False) -> float:
    """The time of one run, on the slowest rank."""
    team.barrier()
    began = time.perf_counter()
    for _ in range(runs):
        method.queue()
    queued = time.perf_counter()
    method.finish()
    ended = queued if times_host else time.perf_counter()
    return float(team.allreduce(ended - began, "max")) / runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny data, to try the program")
    parser.add_argument(
        "--one-gpu", action="store_true", help="all ranks on GPU 0; the signal only"
    )
    parser.add_argument(
        "--idle-driver",
        action="store_true",
        help="on the stand-in, which then does nothing: the host's time only",
    )
    options = parser.parse_args()
    side, runs, samples = (32, 2, 1) if options.quick else (384, 100, 9)
    with rma.init("device", options={"gpu": 0} if options.one_gpu else {}) as team:
        contests = [contiguous_put, slab_reshard, halo, queued_put, *[signal] * (team.size > 1)]
        if options.one_gpu or options.idle_driver:
            contests = [signal if options.one_gpu else queued_put]
        gpu = driver.cuDeviceGetName(256, cupy.cuda.Device().id)[1].split(b"\0")[0].decode()

        def report(*lines: str) -> None:
            """At once, so that a run which is cut short keeps what it has measured."""
            if team.rank == 0:
                print(*lines, sep="\n", flush=True)

        report(
            f"{team.size} rank(s){' sharing a GPU' * options.one_gpu}, on: {gpu}. "
            f"Medians of {samples} samples of {runs} runs.\n",
            "| Work | rmacore (µs) | Peer | Peer (µs) | Peer / rmacore | Goal |",
            "|---|---|---|---|---|---|",
        )
        for prepare in contests:
            with ExitStack() as stack:
                contest = prepare(team, stack, side)
                methods = contest.rmacore, contest.peer
                for method in methods:
                    seconds(team, method, 1)
                    if not all(team.allgather(method.is_right())):
                        raise SystemExit(f"{contest.title}: a result is wrong")
                with mock.patch.dict(
                    os.environ, {"STANDIN_IDLE": "1"} if options.idle_driver else {}
                ):
                    times = [
                        [seconds(team, method, runs, contest.times_host) for method in methods]
                        for _ in range(samples)
                    ]
            ours, peers = map(statistics.median, zip(*times, strict=True))
            goal = contest.goal
            verdict = f"{goal:g}: {'met' if peers / ours >= goal else 'missed'}" if goal else ""
            report(
                f"| {contest.title} | {ours * 1e6:.1f} | {contest.peer_name} | {peers * 1e6:.1f} "
                f"| {peers / ours:.2f} | {verdict} |"
            )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
