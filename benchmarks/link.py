"""Cases that are only about the link between nodes. Some of the other modules' run on it too."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks import latency, peers
from benchmarks.case import Case, Method, NumPyArray, Work, in_turn, looped
from benchmarks.touching import reading, rewriting

_COLUMN = 1024


def cases(quick: bool) -> list[Case]:
    def sized(name: str, nbytes: int, on_fast_link: float) -> Case:
        return Case(
            name=f"latency/{name}",
            title=f"{name[:-3]} {name[-3:]} and a flag, one way",
            rmacore=partial(_put, nbytes // 8),
            mpi4py=partial(_mpi4py_send, nbytes // 8),
            mapped=False,
            must_on_fast_link=on_fast_link,
            must_on_two_hosts=0.9,
            must_on_ucx=1,
        )

    return [
        sized("64KiB", 64 << 10, 0.8),
        sized("8MiB", 256 << 10 if quick else 8 << 20, 0.9),
        Case(
            name="latency/idle-link",
            title="8 bytes and a flag in a node, with an idle link open, against none open",
            rmacore=_beside_idle_link,
            baseline=latency.put_and_wait,
            must=1 / 2,
        ),
        Case(
            name="halo/columns-rma",
            title=f"Two columns of {_COLUMN:,} float64 as a halo, on a team of `mpi:rma`",
            rmacore=_columns,
            mpi4py=_mpi4py_columns,
            mapped=False,
            must_on_fast_link=1 / 3,
        ),
    ]


def _beside_idle_link(team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    if team.backend != "mpi":
        return {}
    stack.enter_context(rma.init("mpi:messages"))
    return latency.put_and_wait(team, stack)


# An array there and back. The sender writes it, and the receiver reads it.


def _round_trip(
    rank: int, source: NumPyArray, inbox: NumPyArray, send: list[Work], receive: list[Work]
) -> Method:
    def reset() -> None:
        source[:], inbox[:] = np.arange(source.size) + rank, -1

    def check() -> bool:
        return np.array_equal(inbox, np.arange(inbox.size) + 1 - rank)

    out, back = [rewriting(source), *send], [*receive, reading(inbox)]
    return Method(looped(*(back + out if rank else out + back)), reset, check, divisor=2)


def _put(length: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    window = stack.enter_context(team.window(length, "f8"))
    arrived, source, counts = stack.enter_context(team.flag()), np.zeros(length), itertools.count(1)
    send = partial(window.at(1 - team.rank).put, source, flag=arrived)

    def receive() -> None:
        arrived.wait(next(counts))

    return {"put and wait": _round_trip(team.rank, source, window.local, [send], [receive])}


def _mpi4py_send(length: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    peer, source, inbox = 1 - comm.rank, np.zeros(length), np.zeros(length)
    send = peers.freed(stack, comm.Send_init(source, peer))
    receive = peers.freed(stack, comm.Recv_init(inbox, peer))
    window, exposed = peers.window(stack, comm, (length,), "f8")
    window.Fence()
    trip = partial(_round_trip, comm.rank, source)
    return {
        "persistent send": trip(inbox, [send.Start, send.Wait], [receive.Start, receive.Wait]),
        "Send and Recv": trip(
            inbox, [partial(comm.Send, source, peer)], [partial(comm.Recv, inbox, peer)]
        ),
        "Put and Fence": trip(
            exposed, [partial(window.Put, source, peer), window.Fence], [window.Fence]
        ),
    }


# The two edge columns of a square, around a ring.


def _swapping_columns(rank: int, u: NumPyArray, work: Work) -> Method:
    def values(owner: int) -> NumPyArray:
        return np.arange(2.0 * _COLUMN).reshape(-1, 2) + owner / 2

    def reset() -> None:
        u.fill(-1)
        u[:, [1, -2]] = values(rank)

    write, read = rewriting(u, [np.s_[:, [1, -2]]]), reading(u, [np.s_[:, [0, -1]]])
    return Method(
        looped(write, work, read), reset, lambda: np.array_equal(u[:, [-1, 0]], values(1 - rank))
    )


def _columns(team: Any, stack: ExitStack) -> dict[str, Method]:
    import rmacore as rma

    team = stack.enter_context(rma.init("mpi:rma"))
    u = team.window((_COLUMN, _COLUMN + 2), "f8").local
    halo = rma.plan_halo(team, u, rma.Block((_COLUMN, 2 * _COLUMN), (1, 2)), (0, 1), periodic=True)
    return {"plan_halo": _swapping_columns(team.rank, u, halo.run)}


def _mpi4py_columns(comm: Any, stack: ExitStack) -> dict[str, Method]:
    peer, u = 1 - comm.rank, np.zeros((_COLUMN, _COLUMN + 2))
    out, back = np.zeros((2, 2, _COLUMN))
    steps = [
        peers.copier(out[0], u[:, 1]),
        peers.copier(out[1], u[:, -2]),
        partial(comm.Sendrecv, out, peer, 0, back, peer, 0),
        peers.copier(u[:, -1], back[0]),
        peers.copier(u[:, 0], back[1]),
    ]
    return {"NumPy packing, Sendrecv": _swapping_columns(comm.rank, u, in_turn(steps))}
