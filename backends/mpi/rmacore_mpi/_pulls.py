"""A small exchange on the one-sided route: senders pack, and receivers get.

A put must be flushed before its flag may follow, which makes several round trips. A get that has
ended needs no flush. So the sender packs into its own staging and puts one byte, the number of the
run; the receiver gets the data, and puts the number back to say that the staging is free.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from functools import partial

from rmacore import api, toolkit
from rmacore.api import Form, Leg, Local, Scratch
from rmacore.toolkit._agreement import Agreement, Round
from rmacore.toolkit._cluster.transport import ClusterTransport
from rmacore.toolkit._common import by_peer
from rmacore.toolkit._memory import LINE, round_up
from rmacore.toolkit._schedule.executor import ServedRun
from rmacore.toolkit._schedule.lowering import Lowered
from rmacore.toolkit._schedule.staged import stream_bytes
from rmacore.toolkit._tasks import ACTIVITY, LOCK, Task, Work, keep_for_ever
from rmacore_mpi._onesided import EVERY_BYTE, OneSided

# For one peer, each way. With more, it pays to put long runs in place and to pipeline the rest.
_MOST_BYTES = 64 << 10
# A run has three hops, each of which waits for a poll. So a wait begins with some that do no more.
_QUICK_POLLS = 24


def plan_pulls(
    transport: ClusterTransport,
    route: OneSided,
    exchange: api.Exchange,
    budget: int,
) -> PullRun | None:
    """Collective. None if any rank's share is too large."""
    sends, receives = by_peer(exchange.sends), by_peer(exchange.receives)
    ways = [*sends.values(), *(legs for _, legs in sorted(receives.items()))]
    # A line for the byte that the peer writes, and then the data.
    sizes = [LINE + round_up(stream_bytes(legs)) for legs in ways]
    agreement = Agreement(transport)

    def measure(own: Round) -> None:
        own.marks["large"] = sum(sizes) > budget or max(sizes, default=0) > LINE + _MOST_BYTES

    if agreement.agree("sizing gets", measure)[1].marks["large"]:
        return None
    scratch = transport.reserve(sum(sizes))
    offsets = itertools.accumulate(sizes, initial=scratch.offset)
    outgoing = {peer: _End(legs, scratch, next(offsets), True) for peer, legs in sends.items()}
    incoming = {p: _End(receives[p], scratch, next(offsets), False) for p in sorted(receives)}

    def tell(own: Round) -> None:
        own.messages = {
            peer: pickle.dumps([peer in way and way[peer].offset for way in (incoming, outgoing)])
            for peer in outgoing.keys() | incoming
        }

    for peer, text in agreement.agree("placing gets", tell, exchanging=True)[1].messages.items():
        for ends, offset in zip((outgoing, incoming), pickle.loads(text), strict=True):
            if peer in ends:
                ends[peer].peers_offset = offset
    lowered = Lowered((), (), scratch, dict.fromkeys([*outgoing, *incoming], "packed and got"))
    return PullRun(
        transport, exchange.name, lowered, route, [*outgoing.values()], [*incoming.values()]
    )


class _End:
    """This rank's end of the legs to or from one peer, and their place in its staging."""

    def __init__(self, legs: Sequence[Leg], scratch: Scratch, offset: int, sends: bool) -> None:
        self.peer, self.offset, self.peers_offset = legs[0].peer, offset, 0
        self.nbytes = sum(leg.here.nbytes for leg in legs)
        self.reduces = any(leg.reduction for leg in legs)
        self.is_awaited = False
        address, owner = scratch.segment.address + offset, scratch.segment.owner
        self.heard = toolkit.view(address, 1)
        self.heard[0] = 0
        self.data = toolkit.view(address + LINE, stream_bytes(legs))
        starts = itertools.accumulate((stream_bytes([leg]) for leg in legs), initial=LINE)
        pairs = [
            (leg.here, Local(Form.run(leg.here.nbytes, start), address, owner))
            for leg, start in zip(legs, starts, strict=False)
        ]
        if sends:
            self.copies = [toolkit.copier(*pair) for pair in toolkit.fused(pairs)]
        elif self.reduces:
            reduced = zip(pairs, legs, strict=True)
            self.copies = [toolkit.copier(*pair[::-1], leg.reduction) for pair, leg in reduced]
        else:
            self.copies = [toolkit.copier(*pair[::-1]) for pair in toolkit.fused(pairs)]

    def has_heard(self, turn: int) -> bool:
        return self.heard[0] == turn


class PullRun(ServedRun):
    def __init__(
        self,
        transport: ClusterTransport,
        name: str,
        lowered: Lowered,
        route: OneSided,
        outgoing: list[_End],
        incoming: list[_End],
    ) -> None:
        super().__init__(transport, name, lowered)
        self._engine, self._route, self._messenger = transport.engine, route, transport._messenger
        self._window = route.get_window(lowered.scratch.segment)
        self._quick_polls = range(0 if transport.topology.crowded else _QUICK_POLLS)
        self._outgoing, self._incoming = outgoing, incoming
        self._tasks: list[Task] = []
        self._turn = 0
        self._error: Exception | None = None

    def start(self) -> None:
        self._turn = turn = (self._turn + 1) % 256
        with LOCK:
            # The end of its lane orders each reduction: this node's first, then by rank.
            before, tasks = self._may_reduce, [Task(self._send(turn))]
            for end in self._incoming:
                tasks.append(Task(self._receive(end, turn, before)))
                before = tasks[-1].is_done if end.reduces else before
            self._tasks = tasks
            self._engine.add(self._take_turn)
            self.advance()

    def advance(self) -> bool:
        self._take_turn()
        if self._error:
            raise self._error
        return not self._tasks

    def finish(self, timeout: float) -> None:
        for _ in self._quick_polls if timeout else ():
            with LOCK:
                if self.advance():
                    break
                self._route.drive_library()
        else:
            super().finish(timeout)
        self._engine.remove(self._take_turn)

    def moved(self) -> int:
        return sum(end.nbytes for end in self._outgoing if not end.is_awaited)

    def close(self, abandoned: bool) -> None:
        with LOCK:
            self._engine.remove(self._take_turn)
            self._error = api.ClosedError(f"{self} is closed")
            if self._tasks:
                keep_for_ever(self._tasks)
            self._drop_arrays()
        super().close(abandoned)

    def _awaited_ranks(self) -> list[int]:
        ends = self._outgoing + self._incoming
        return [end.peer for end in ends if end.is_awaited and not end.has_heard(self._turn)]

    def _is_over(self) -> bool:
        return not self._tasks

    def _drop_arrays(self) -> None:
        for end in self._outgoing + self._incoming:
            end.copies = []

    def _take_turn(self) -> bool:
        with LOCK:
            if self._error:
                return False
            before = ACTIVITY.steps
            try:
                self._messenger.raise_if_closed_or_broken()
                self._tasks = [task for task in self._tasks if not task.advance()]
            except Exception as error:
                self._error = error
            ACTIVITY.work += ACTIVITY.steps - before
            return ACTIVITY.steps != before

    def _send(self, turn: int) -> Work[None]:
        window, number, requests = self._window, EVERY_BYTE[turn : turn + 1], []
        for end in self._outgoing:
            for copy in end.copies:
                copy()
            window.Sync()
            requests.append(window.Rput(number, end.peer, end.peers_offset))
            end.is_awaited = True
        for end, request in zip(self._outgoing, requests, strict=True):
            yield request.Test
            yield partial(end.has_heard, turn)
            end.is_awaited = False

    def _receive(self, end: _End, turn: int, may_reduce: Callable[[], bool]) -> Work[None]:
        window = self._window
        end.is_awaited = True
        yield partial(end.has_heard, turn)
        yield window.Rget(end.data, end.peer, end.peers_offset + LINE).Test
        end.is_awaited = False
        request = window.Rput(EVERY_BYTE[turn : turn + 1], end.peer, end.peers_offset)
        if end.reduces:
            yield may_reduce
        for copy in end.copies:
            copy()
        yield request.Test
