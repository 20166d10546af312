"""8 bytes and a flag, one way: half of a round trip between two ranks."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.case import Case, Method, NumPyArray


def cases(quick: bool) -> list[Case]:
    return [
        Case(
            name="latency/8B",
            title="8 bytes and a flag, one way",
            rmacore=partial(_rmacore, False),
            mpi4py=partial(_mpi4py, False),
            limit=partial(_in_c, False),
            must=3,
            goal=6,
            must_on_two_hosts=1 / 1.6,
        ),
        # A target that nobody reads can stay in the sender's cache. Here it cannot.
        Case(
            name="latency/echo",
            title="The same, each rank sending back what it got",
            rmacore=partial(_rmacore, True),
            mpi4py=partial(_mpi4py, True),
            limit=partial(_in_c, True),
        ),
    ]


def _source(echo: bool, inbox: NumPyArray) -> NumPyArray:
    return inbox if echo else np.empty(1)


def _method(run: Callable[[int], None], rank: int, source: NumPyArray, inbox: NumPyArray) -> Method:
    def reset() -> None:
        inbox[0] = -1
        source[0] = 10 + rank

    expected = 10 if source is inbox else 11 - rank
    return Method(run, reset, lambda: inbox[0] == expected, divisor=2)


def _rmacore(echo: bool, team: Any, stack: ExitStack) -> dict[str, Method]:
    window, arrived = stack.enter_context(team.window(1, "f8")), stack.enter_context(team.flag())
    region, inbox = window.at(1 - team.rank), window.local
    source = _source(echo, inbox)
    trips = 0

    def run(times: int) -> None:
        nonlocal trips
        counts, trips = range(trips + 1, trips + times + 1), trips + times
        if team.rank == 0:
            for count in counts:
                region.put(source, flag=arrived)
                arrived.wait(count)
        else:
            for count in counts:
                arrived.wait(count)
                region.put(source, flag=arrived)

    return {"put and wait": _method(run, team.rank, source, inbox)}


def _mpi4py(echo: bool, comm: Any, stack: ExitStack) -> dict[str, Method]:
    rank, peer = comm.rank, 1 - comm.rank
    inbox = np.empty(1)
    source = _source(echo, inbox)
    send = peers.freed(stack, comm.Send_init(source, peer))
    receive = peers.freed(stack, comm.Recv_init(inbox, peer))

    def persistent(times: int) -> None:
        first, second = (send, receive) if rank == 0 else (receive, send)
        for _ in range(times):
            first.Start()
            first.Wait()
            second.Start()
            second.Wait()

    def blocking(times: int) -> None:
        calls = [(comm.Send, source), (comm.Recv, inbox)]
        (first, one), (second, other) = calls[:: 1 if rank == 0 else -1]
        for _ in range(times):
            first(one, peer)
            second(other, peer)

    return {
        "persistent send": _method(persistent, rank, source, inbox),
        "Send and Recv": _method(blocking, rank, source, inbox),
        "Put and Fence": _fenced(echo, comm, stack),
        "Put, Flush and Accumulate": _passive(echo, comm, stack),
    }


def _fenced(echo: bool, comm: Any, stack: ExitStack) -> Method:
    window, inbox = peers.window(stack, comm, (1,), "f8")
    source, rank = _source(echo, inbox), comm.rank
    window.Fence()

    def run(times: int) -> None:
        for sender in [0, 1] * times:
            if sender == rank:
                window.Put(source, 1 - rank)
            window.Fence()

    return _method(run, rank, source, inbox)


def _passive(echo: bool, comm: Any, stack: ExitStack) -> Method:
    from mpi4py import MPI

    window, words = peers.window(stack, comm, (2,), "f8")
    words[:] = 0
    inbox, rank, peer = words[:1], comm.rank, 1 - comm.rank
    source, one, seen = _source(echo, inbox), np.ones(1, "i8"), np.zeros(1, "i8")
    comm.Barrier()
    window.Lock_all()
    stack.callback(window.Unlock_all)

    def run(times: int) -> None:
        for sender in [0, 1] * times:
            if sender == rank:
                window.Put(source, peer)
                window.Flush(peer)
                window.Accumulate(one, peer, 8)
                window.Flush(peer)
                continue
            before = seen[0]
            while seen[0] == before:
                comm.Iprobe()
                window.Fetch_and_op(one, seen, rank, 8, MPI.NO_OP)
                window.Flush(rank)
            window.Sync()

    return _method(run, rank, source, inbox)


def _in_c(echo: bool, team: Any, stack: ExitStack) -> dict[str, Method]:
    if len(set().union(*team.allgather(os.sched_getaffinity(0)))) < 2:
        return {}  # On one core, each would spin away its whole time slice.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    compiler, code = os.environ.get("CC", "cc").split(), Path(__file__).with_name("pingpong.c")
    command = [*compiler, "-O2", "-shared", "-fPIC", str(code), "-o", f"{folder}/pingpong.so"]
    subprocess.run(command, check=True, timeout=60)
    ping_pong = ctypes.CDLL(str(folder / "pingpong.so")).ping_pong
    word, number = ctypes.c_uint64, ctypes.c_int
    ping_pong.argtypes, ping_pong.restype = (ctypes.c_void_p, number, word, word, number), word
    (folder / "boxes").write_bytes(bytes(4096))
    boxes = np.memmap(team.allgather(folder / "boxes")[0], "u1", "r+")
    trips = got = 0

    def run(times: int) -> None:
        nonlocal trips, got
        got = ping_pong(boxes.ctypes.data, team.rank, trips + 1, trips + times, echo)
        trips += times

    def check() -> bool:
        return bool(got == (2 * trips - team.rank if echo else trips))

    return {"C ping-pong": Method(run, lambda: None, check, divisor=2)}
