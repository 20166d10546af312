"""8 bytes and a flag, one way: half of a round trip. Each rank sends back what it got, plus 1."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers, shared_memory
from benchmarks.case import Case, Method, NumPyArray, in_turn, looped


def cases(quick: bool) -> list[Case]:
    return [
        Case(
            name="latency/8B",
            title="8 bytes and a flag, one way",
            rmacore=put_and_wait,
            mpi4py=_mpi4py,
            limit=_in_c,
            must=3,
            goal=6,
            must_on_fast_link=1,
            must_on_two_hosts=1,
            must_on_ucx=1,
        )
    ]


def _method(run: Callable[[int], None], rank: int, inbox: NumPyArray) -> Method:
    return Method(run, lambda: inbox.fill(-1 if rank else 10), lambda: inbox[0] == 12 - rank, 2)


def put_and_wait(team: Any, stack: ExitStack) -> dict[str, Method]:
    window, arrived = stack.enter_context(team.window(1, "f8")), stack.enter_context(team.flag())
    region, inbox, source = window.at(1 - team.rank), window.local, np.zeros(1)
    # A memoryview is indexed in half of NumPy's time.
    got, sent, trips = inbox.data, source.data, 0

    def run(times: int) -> None:
        nonlocal trips
        counts, trips = range(trips + 1, trips + times + 1), trips + times
        if team.rank == 0:
            for count in counts:
                sent[0] = got[0] + 1
                region.put(source, flag=arrived)
                arrived.wait(count)
        else:
            for count in counts:
                arrived.wait(count)
                sent[0] = got[0] + 1
                region.put(source, flag=arrived)

    return {"put and wait": _method(run, team.rank, inbox)}


def _mpi4py(comm: Any, stack: ExitStack) -> dict[str, Method]:
    rank, peer = comm.rank, 1 - comm.rank
    inbox, source = np.zeros(1), np.zeros(1)
    got, sent = inbox.data, source.data
    send = peers.freed(stack, comm.Send_init(source, peer))
    receive = peers.freed(stack, comm.Recv_init(inbox, peer))

    def persistent(times: int) -> None:
        for _ in range(times):
            if rank:
                receive.Start()
                receive.Wait()
            sent[0] = got[0] + 1
            send.Start()
            send.Wait()
            if not rank:
                receive.Start()
                receive.Wait()

    def blocking(times: int) -> None:
        for _ in range(times):
            if rank:
                comm.Recv(inbox, peer)
            sent[0] = got[0] + 1
            comm.Send(source, peer)
            if not rank:
                comm.Recv(inbox, peer)

    methods = {
        "persistent send": _method(persistent, rank, inbox),
        "Send and Recv": _method(blocking, rank, inbox),
        "Put and Fence": _fenced(comm, stack),
        "Put, Flush and Accumulate": _passive(comm, stack),
    }
    if shared_memory.is_possible(comm):
        methods["shared window, store and spin"] = _shared(comm, stack)
    return methods


def _fenced(comm: Any, stack: ExitStack) -> Method:
    window, inbox = peers.window(stack, comm, (1,), "f8")
    source, rank = np.zeros(1), comm.rank
    got, sent = inbox.data, source.data
    window.Fence()

    def run(times: int) -> None:
        for sender in [0, 1] * times:
            if sender == rank:
                sent[0] = got[0] + 1
                window.Put(source, 1 - rank)
            window.Fence()

    return _method(run, rank, inbox)


def _shared(comm: Any, stack: ExitStack) -> Method:
    """The data and its count share a cache line, so that one transfer of a line brings both."""
    _, parts = peers.shared_window(stack, comm, (32,), "f8")
    rank, boxes = comm.rank, [part[-part.ctypes.data % 64 // 8 :] for part in parts]
    mine, theirs, sent = boxes[rank].data, boxes[1 - rank].data, np.zeros(1).data
    mine[1] = trips = 0
    crowded, ordered = shared_memory.is_crowded(comm), not shared_memory.needs_sync()

    def run(times: int) -> None:
        nonlocal trips
        for count in range(trips + 1, trips + times + 1):
            sent[0] = mine[0] + 1
            theirs[0] = sent[0]
            theirs[1] = count
            while mine[1] < count:
                pass
        trips += times

    def answer(times: int) -> None:
        nonlocal trips
        for count in range(trips + 1, trips + times + 1):
            while mine[1] < count:
                pass
            sent[0] = mine[0] + 1
            theirs[0] = sent[0]
            theirs[1] = count
        trips += times

    if ordered and not crowded:
        return _method(answer if rank else run, rank, boxes[rank][:1])
    post, wait, _ = shared_memory.counts(stack, comm, [1 - rank])

    def send() -> None:
        sent[0] = mine[0] + 1
        theirs[0] = sent[0]
        post()

    return _method(looped(in_turn([wait, send] if rank else [send, wait])), rank, boxes[rank][:1])


def _passive(comm: Any, stack: ExitStack) -> Method:
    from mpi4py import MPI

    window, words = peers.window(stack, comm, (2,), "f8")
    words[:] = 0
    inbox, rank, peer = words[:1], comm.rank, 1 - comm.rank
    source, one, seen = np.zeros(1), np.ones(1, "i8"), np.zeros(1, "i8")
    got, sent = inbox.data, source.data
    comm.Barrier()
    window.Lock_all()
    stack.callback(window.Unlock_all)

    def run(times: int) -> None:
        for sender in [0, 1] * times:
            if sender == rank:
                sent[0] = got[0] + 1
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

    return _method(run, rank, inbox)


def _in_c(team: Any, stack: ExitStack) -> dict[str, Method]:
    if len(set().union(*team.allgather(os.sched_getaffinity(0)))) < 2:
        return {}  # On one core, each would spin away its whole time slice.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    compiler, code = os.environ.get("CC", "cc").split(), Path(__file__).with_name("pingpong.c")
    command = [*compiler, "-O2", "-shared", "-fPIC", str(code), "-o", f"{folder}/pingpong.so"]
    subprocess.run(command, check=True, timeout=60)
    ping_pong = ctypes.CDLL(str(folder / "pingpong.so")).ping_pong
    word, number = ctypes.c_uint64, ctypes.c_int
    ping_pong.argtypes, ping_pong.restype = (ctypes.c_void_p, number, word, word), word
    (folder / "boxes").write_bytes(bytes(4096))
    boxes = np.memmap(team.allgather(folder / "boxes")[0], "u1", "r+")
    trips = got = 0

    def run(times: int) -> None:
        nonlocal trips, got
        got = ping_pong(boxes.ctypes.data, team.rank, trips + 1, trips + times)
        trips += times

    def check() -> bool:
        return bool(got == 2 * trips - team.rank)

    return {"C ping-pong": Method(run, lambda: None, check, divisor=2)}
