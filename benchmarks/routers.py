"""Rows whose destinations change at every call: particles, and the tokens of a mixture of experts.

Both are for two ranks. What arrives is read, and is what the next step sends.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import shared_memory
from benchmarks.case import Case, Method, NumPyArray, Work, looped, one_copy
from benchmarks.peers import freed, shared_window

ROW_BYTES = 4096
LEAVING = 0.01

# Particles. Rank r owns those whose first coordinate is from r to r + 1, and 2 wraps round to 0.


@functools.cache
def kernels() -> SimpleNamespace:
    """Numba's loops. A packed particle is its position and its velocity."""
    from numba import njit

    @njit(inline="always")
    def move(x: Any, v: Any, i: int) -> int:
        first = x[i, 0] + v[i, 0]
        if first < 0 or first >= 2:
            first %= 2
        x[i, 0] = first
        x[i, 1] += v[i, 1]
        x[i, 2] += v[i, 2]
        return int(first)

    @njit(inline="always")
    def take_out(x: Any, v: Any, i: int, last: int, out: Any, place: int) -> None:
        for axis in range(3):
            out[place, axis], out[place, 3 + axis] = x[i, axis], v[i, axis]
            x[i, axis], v[i, axis] = x[last, axis], v[last, axis]

    @njit
    def push(x: Any, v: Any, count: int, owners: Any) -> None:
        for i in range(count):
            owners[i] = move(x, v, i)

    @njit
    def pack(x: Any, v: Any, count: int, owners: Any, rank: int, out: Any) -> int:
        left = 0
        for i in range(count - 1, -1, -1):
            if owners[i] != rank:
                take_out(x, v, i, count - 1 - left, out, left)
                left += 1
        return left

    @njit
    def push_and_pack(x: Any, v: Any, count: int, rank: int, out: Any) -> int:
        left = 0
        for i in range(count - 1, -1, -1):
            if move(x, v, i) != rank:
                take_out(x, v, i, count - 1 - left, out, left)
                left += 1
        return left

    @njit
    def append(x: Any, v: Any, count: int, packed: Any, arrivals: int) -> int:
        for i in range(arrivals):
            for axis in range(3):
                x[count + i, axis], v[count + i, axis] = packed[i, axis], packed[i, 3 + axis]
        return count + arrivals

    return SimpleNamespace(push=push, pack=pack, push_and_pack=push_and_pack, append=append)


class Particles:
    """One rank's particles, with room for those of both."""

    def __init__(self, rank: int, each: int) -> None:
        rng = np.random.default_rng(0)
        self._all_x = rng.random((2 * each, 3)) + np.repeat([[0, 0, 0], [1, 0, 0]], each, axis=0)
        self._all_v = rng.uniform(-2 * LEAVING, 2 * LEAVING, (2 * each, 3))
        self.rank, self.count, self._each = rank, each, each
        self.x, self.v = np.zeros((2 * each, 3)), np.zeros((2 * each, 3))
        self.owners = np.zeros(2 * each, np.int32)

    def method(self, step: Work) -> Method:
        def reset() -> None:
            self.count, mine = self._each, self._all_x[:, 0].astype(int) == self.rank
            self.x[: self.count], self.v[: self.count] = self._all_x[mine], self._all_v[mine]

        def check() -> bool:
            moved = self._all_x + self._all_v
            moved[:, 0] %= 2
            wanted = np.c_[moved, self._all_v][moved[:, 0].astype(int) == self.rank]
            held = np.c_[self.x, self.v][: self.count]
            return sorted(held.tolist()) == sorted(wanted.tolist())

        reset()
        return Method(looped(step), reset, check)


def particles_by_router(each: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    own, push = Particles(team.rank, each), kernels().push
    migrate = stack.enter_context(team.router([1 - team.rank])).migrate
    x, v, owners = own.x, own.v, own.owners

    def step() -> None:
        push(x, v, own.count, owners)
        _, own.count = migrate([x, v], owners[: own.count])

    return {"push, migrate": own.method(step)}


def particles_by_mpi(each: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    own, loops, rank, peer = Particles(comm.rank, each), kernels(), comm.rank, 1 - comm.rank
    x, v, owners, append = own.x, own.v, own.owners, loops.append
    outgoing, incoming = np.zeros((2, 2 * each, 6))
    status, double = MPI.Status(), MPI.DOUBLE

    def in_two_passes(out: NumPyArray) -> int:
        loops.push(x, v, own.count, owners)
        return loops.pack(x, v, own.count, owners, rank, out)

    def in_one_pass(out: NumPyArray) -> int:
        return loops.push_and_pack(x, v, own.count, rank, out)

    def by_sendrecv(pack: Callable[[NumPyArray], int]) -> None:
        left = pack(outgoing)
        comm.Sendrecv([outgoing, 6 * left, double], peer, 0, [incoming, double], peer, 0, status)
        own.count = append(x, v, own.count - left, incoming, status.count // 48)

    def by_window(pack: Callable[[NumPyArray], int]) -> None:
        theirs, mine = next(turns)
        theirs[-1, 0] = left = pack(theirs)
        window.Sync()
        comm.Barrier()
        window.Sync()
        own.count = append(x, v, own.count - left, mine, int(mine[-1, 0]))

    packings = {"push, pack": in_two_passes, "push and pack in one loop": in_one_pass}
    ways = {"Sendrecv": by_sendrecv}
    if shared_memory.is_possible(comm):
        window, parts = shared_window(stack, comm, (2, 2 * each + 1, 6), "f8")
        # Two buffers in turn, so that one barrier a step is enough. A last row holds the count.
        turns = itertools.cycle(list(zip(parts[peer], parts[rank], strict=True)))
        ways["shared window"] = by_window
    return {
        f"{packing}, {way}": own.method(partial(step, pack))
        for packing, pack in packings.items()
        for way, step in ways.items()
    }


# Tokens. Each goes to a rank at random, whose expert negates it in place and sends it back.


class Tokens:
    """One rank's tokens. Each step's answers are the next one's tokens, and go elsewhere."""

    def __init__(self, rank: int, count: int) -> None:
        rng = np.random.default_rng(rank)
        self._first = rng.random((count, ROW_BYTES // 4), np.float32)
        self.rows = self._first.copy()
        self.destinations = itertools.cycle(list(rng.integers(2, size=(16, count))))

    def method(self, step: Work) -> Method:
        def reset() -> None:
            self.rows[:] = self._first

        return Method(looped(step), reset, lambda: np.array_equal(self.rows, -self._first))


def tokens_by_router(count: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    tokens, router = Tokens(team.rank, count), stack.enter_context(team.router())

    def step() -> None:
        delivery = router.send(tokens.rows, next(tokens.destinations))
        del tokens.rows  # As in the peers, the answers may take the tokens' memory.
        tokens.rows = delivery.reply(np.negative(delivery.arrays, delivery.arrays))

    return {"send, reply": tokens.method(step)}


def tokens_by_mpi(count: int, comm: Any, stack: ExitStack) -> dict[str, Method]:
    from mpi4py import MPI

    tokens, rank = Tokens(comm.rank, count), comm.rank
    rows, row = tokens.rows, freed(stack, MPI.BYTE.Create_contiguous(ROW_BYTES).Commit())
    ordered, inbox = np.zeros_like(rows), np.zeros((2 * count, rows.shape[1]), rows.dtype)
    received, places, numbers = np.zeros(2, np.int64), np.zeros(count, np.int64), np.arange(count)

    # Any mode of ``take`` but "raise" spares a hidden copy.
    def by_alltoallv() -> None:
        ranks = next(tokens.destinations)
        order, sent = ranks.argsort(kind="stable"), np.bincount(ranks, minlength=2)
        comm.Alltoall(sent, received)
        sent_list, received_list = sent.tolist(), received.tolist()
        rows.take(order, 0, ordered, "clip")
        comm.Alltoallv([ordered, sent_list, row], [inbox, received_list, row])
        arrived = inbox[: sum(received_list)]
        np.negative(arrived, arrived)
        comm.Alltoallv([inbox, received_list, row], [ordered, sent_list, row])
        places[order] = numbers
        ordered.take(places, 0, rows, "clip")

    # Each rank's part has room for the worst case: all the rows of each sender.
    window, _ = shared_window(stack, comm, (2, *rows.shape), rows.dtype)
    memory = window.Shared_query(0)[0]
    whole = MPI.buffer.fromaddress(memory.address, 2 * len(memory))
    shared = np.frombuffer(whole, rows.dtype).reshape(2, 2, *rows.shape)
    all_rows, firsts = shared.reshape(4 * count, -1), [(2 * to + rank) * count for to in range(2)]

    def by_window() -> None:
        ranks = next(tokens.destinations)
        order, sent = ranks.argsort(kind="stable"), np.bincount(ranks, minlength=2)
        split = sent.item(0)
        for first, chosen in zip(firsts, (order[:split], order[split:]), strict=True):
            rows.take(chosen, 0, all_rows[first : first + len(chosen)], "clip")
            places[chosen] = numbers[: len(chosen)] + first
        window.Sync()
        comm.Alltoall(sent, received)
        window.Sync()
        for sender, length in enumerate(received.tolist()):
            arrived = shared[rank, sender, :length]
            np.negative(arrived, arrived)
        window.Sync()
        comm.Barrier()
        window.Sync()
        all_rows.take(places, 0, rows, "clip")

    return {
        "sort, Alltoallv": tokens.method(by_alltoallv),
        "sort, shared window": tokens.method(by_window),
    }


def cases(quick: bool) -> list[Case]:
    each = 1000 if quick else 10_000
    particles = Case(
        name="router/particles",
        title=f"A step of {each:,} particles a rank, {LEAVING:.0%} leaving",
        rmacore=partial(particles_by_router, each),
        mpi4py=partial(particles_by_mpi, each),
        must=1,
        goal=1.5,
        must_on_fast_link=1,
        must_on_two_hosts=1,
    )
    tokens = [
        Case(
            name=f"router/tokens-{count}",
            title=f"send and reply of {count:,} rows of 4 KiB a rank, negated on arrival",
            rmacore=partial(tokens_by_router, count),
            mpi4py=partial(tokens_by_mpi, count),
            limit=one_copy(2 * count * ROW_BYTES),
            must=1.5,
            goal=3,
        )
        for count in ((32,) if quick else (32, 1024))
    ]
    return [particles, *tokens]
