"""Turns an exchange into steps: puts straight into windows, and staging for the rest."""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from rmacore.api import (
    Await,
    Copy,
    Counter,
    Exchange,
    Leg,
    Local,
    Put,
    Remote,
    Scratch,
    Signal,
    Step,
    Transport,
)
from rmacore.toolkit._memory import LINE, round_up
from rmacore.toolkit._reference.pools import together
from rmacore.toolkit._schedule.staged import Pipe, Slots, stream_bytes, whole_rows

# A schedule's staging on one rank is shared out among its senders, within these sizes of a chunk.
# Chunks grow with the message, since a transposed one needs many rows in each, but a message has
# several, so that packing and unpacking overlap.
_STAGING_BYTES = 2 << 20
_LEAST_CHUNK, _USUAL_CHUNK, _CHUNKS = 4 << 10, 256 << 10, 16
# Where each run of the target costs a put, shorter ones are cheaper to pack.
_SHORTEST_PUT = 1024

DIRECT, STAGED = "direct", "staged"
# Ready signals go first, in a lane of their own. All reductions share one, which fixes their order.
_READY_LANE, _REDUCTION_LANE = 0, 1

_Bytes = TypeVar("_Bytes", Local, Remote)


class Lowered(NamedTuple):
    """An exchange as steps, with what they use."""

    steps: Sequence[Step]
    counters: Sequence[Counter]
    scratch: Scratch
    ways: Mapping[int, str]
    """For each peer, whether data goes directly or is staged."""

    def release(self, transport: Transport) -> None:
        """Gives the counters and the staging back, once no peer uses them."""
        for counter in self.counters:
            transport.free_counter(counter)
        transport.release(self.scratch)


def lower_exchange(transport: Transport, exchange: Exchange, *, compact: bool = False) -> Lowered:
    """Collective. The steps of an exchange, which cannot deadlock if taken in the order listed.

    With ``compact``, long stretches become ``Repeat`` steps, and lanes must run side by side.
    """
    return Lowering(transport, exchange).lower(compact)


class Lowering:
    """The state of one ``lower_exchange``. The mapped route adds ways of its own."""

    def __init__(self, transport: Transport, exchange: Exchange) -> None:
        self.transport = transport
        self._name = exchange.name
        self.sends = self._by_peer_and_way(exchange.sends, True)
        self.receives = self._by_peer_and_way(exchange.receives, False)
        rank, size = transport.rank, transport.size
        # Starting after this rank spreads the load over the targets.
        self._peers = sorted(
            {*self.sends, *self.receives} - {rank}, key=lambda p: (p - rank) % size
        )
        self.own: dict[int, dict[str, Any]] = {peer: {} for peer in self._peers}
        self.theirs: dict[int, dict[str, Any]] = {}
        self._counters: list[Counter] = []
        self.lanes = itertools.count(_REDUCTION_LANE + 1)

    def way(self, leg: Leg, sending: bool) -> str:
        """How a leg travels. Both of its ranks must say the same."""
        _, target = ends_in_windows(leg, sending)
        if target is None:
            return STAGED
        runs = target.form.run_count
        scattered = runs > 1 and target.nbytes < runs * _SHORTEST_PUT
        return STAGED if scattered and self.transport.capabilities.host_memory else DIRECT

    def counter_roles(self, peer: int) -> Iterator[str]:
        """The counters that this rank needs for a peer."""
        if DIRECT in self.sends[peer]:
            yield "ready"
        if DIRECT in self.receives[peer]:
            yield "arrived"
        if STAGED in self.sends[peer]:
            yield "unpacked"
        if STAGED in self.receives[peer]:
            yield "filled"

    def room_for(self, peer: int) -> int:
        """The scratch that a way other than staging needs for a peer. Its offset is ``"room"``."""
        return 0

    def direct_steps(self, peer: int, scratch: Scratch) -> tuple[list[Any], list[Any]]:
        """What is sent to a peer without staging, and the waits for what it sends so."""
        own, theirs, lane = self.own[peer], self.theirs[peer], next(self.lanes)
        work: list[Step] = []
        if legs := self.sends[peer].get(DIRECT):
            pairs = fused([(leg.here, leg.there) for leg in legs if leg.there])
            *puts, last = [Put(source, target, None, lane) for source, target in pairs]
            ready = Await(own["ready"], 1, 1, peer, lane)
            work = [ready, *puts, last._replace(signal=theirs["arrived"])]
        return work, [Await(own["arrived"], 1, 1, peer, lane)] if "arrived" in own else []

    def lower(self, compact: bool) -> Lowered:
        scratch = self._agree()
        steps: list[Step] = [
            Signal(self.theirs[peer]["ready"], _READY_LANE)
            for peer in self._peers
            if "ready" in self.theirs[peer]
        ]
        pipes = self._pipes(scratch, True) + self._pipes(scratch, False)
        direct = [self.direct_steps(peer, scratch) for peer in self._peers]
        steps += self._own_steps(reducing=True)
        steps += [step for work, _ in direct for step in work]
        if compact:
            steps += [step for pipe, alone in pipes if alone for step in pipe.compact_steps()]
            pipes = [(pipe, alone) for pipe, alone in pipes if not alone]
        for k in range(max((pipe.chunks for pipe, _ in pipes), default=0)):
            steps += [step for pipe, _ in pipes if k < pipe.chunks for step in pipe.steps(k)]
        steps += self._own_steps(reducing=False)
        steps += [step for _, waits in direct for step in waits]
        ways = {p: " and ".join(sorted({*self.sends[p], *self.receives[p]})) for p in self._peers}
        return Lowered(steps, self._counters, scratch, ways)

    def _by_peer_and_way(
        self, legs: Sequence[Leg], sending: bool
    ) -> dict[int, dict[str, list[Leg]]]:
        grouped: dict[int, dict[str, list[Leg]]] = defaultdict(dict)
        for leg in legs:
            if leg.peer == self.transport.rank:
                way = DIRECT
            elif leg.reduction:
                way = STAGED
            else:
                way = self.way(leg, sending)
            grouped[leg.peer].setdefault(way, []).append(leg)
        return grouped

    def _agree(self) -> Scratch:
        """Takes counters and staging, and swaps their places with the peers."""
        transport = self.transport
        staged = {
            peer: stream_bytes(self.receives[peer][STAGED])
            for peer in self._peers
            if STAGED in self.receives[peer]
        }
        rooms = {peer: nbytes for peer in self._peers if (nbytes := self.room_for(peer))}
        share = (_STAGING_BYTES - sum(rooms.values())) // (2 * len(staged) or 1) // LINE * LINE
        wanted = max(round_up(max(staged.values(), default=0) // _CHUNKS), _USUAL_CHUNK)
        chunk = min(max(share, _LEAST_CHUNK), wanted)
        sizes = [round_up(min(nbytes, 2 * chunk)) for nbytes in staged.values()]
        sizes += rooms.values()
        scratch = transport.reserve(sum(sizes))
        offsets = itertools.accumulate(sizes, initial=scratch.offset)
        for peer in staged:
            legs = self.receives[peer][STAGED]
            self.own[peer]["slots"] = Slots(next(offsets), whole_rows(chunk, legs))
        for peer in rooms:
            self.own[peer]["room"] = next(offsets)
        try:
            together(transport, self._take_counters)
        except MemoryError:
            Lowered((), self._counters, scratch, {}).release(transport)
            raise
        replies = transport.exchange({peer: pickle.dumps(own) for peer, own in self.own.items()})
        self.theirs = {peer: pickle.loads(reply) for peer, reply in replies.items()}
        return scratch

    def _take_counters(self) -> None:
        for peer in self._peers:
            for role in self.counter_roles(peer):
                counter = self.transport.new_counter(f"{role!r} of {self._name} with rank {peer}")
                self._counters.append(counter)
                self.own[peer][role] = counter

    def _pipes(self, scratch: Scratch, sending: bool) -> list[tuple[Pipe, bool]]:
        """Each with whether it has a lane to itself."""
        pipes = []
        on_device = not self.transport.capabilities.host_memory
        for peer in self._peers if sending else sorted(self._peers):
            legs = (self.sends if sending else self.receives)[peer].get(STAGED)
            if not legs:
                continue
            own, theirs = self.own[peer], self.theirs[peer]
            if sending:
                slots, counters = theirs["slots"], (own["unpacked"], theirs["filled"])
            else:
                slots, counters = own["slots"], (own["filled"], theirs["unpacked"])
            alone = sending or not any(leg.reduction for leg in legs)
            lane = next(self.lanes) if alone else _REDUCTION_LANE
            pipes.append(
                (Pipe(legs, sending, scratch.segment, slots, counters, lane, on_device), alone)
            )
        return pipes

    def _own_steps(self, reducing: bool) -> list[Step]:
        rank = self.transport.rank
        legs = zip(
            self.sends[rank].get(DIRECT, ()), self.receives[rank].get(DIRECT, ()), strict=True
        )
        if reducing:
            return [
                Copy(a.here, b.here, b.reduction, _REDUCTION_LANE) for a, b in legs if b.reduction
            ]
        lane = next(self.lanes)
        pairs = fused([(a.here, b.here) for a, b in legs if not b.reduction])
        return [Copy(source, target, None, lane) for source, target in pairs]


def by_peer(legs: Sequence[Leg], rank: int) -> dict[int, list[Leg]]:
    """The legs of ``rank`` with each other rank, in order."""
    grouped = defaultdict(list)
    for leg in legs:
        if leg.peer != rank:
            grouped[leg.peer].append(leg)
    return grouped


def ends_in_windows(leg: Leg, sending: bool) -> tuple[Local | Remote | None, ...]:
    """The source and the target, each None unless it lies in a window."""
    here = leg.here if leg.exposed else None
    return (here, leg.there) if sending else (leg.there, here)


def fused(pairs: Sequence[tuple[Local, _Bytes]]) -> list[tuple[Local, _Bytes]]:
    """Joins consecutive copies of one shape, so that both ends of a row take a single pass."""
    joined: list[tuple[Local, _Bytes]] = []
    for source, target in pairs:
        if joined and _is_twin(joined[-1][0], source) and _is_twin(joined[-1][1], target):
            joined[-1] = _both(joined[-1][0], source), _both(joined[-1][1], target)
        else:
            joined.append((source, target))
    return joined


def _is_twin(one: _Bytes, other: _Bytes) -> bool:
    same_base = (
        one.address == other.address if isinstance(one, Local) else one.segment is other.segment
    )
    return (
        same_base
        and one.form.is_regular
        and one.nbytes == one.form.nbytes == other.nbytes
        and one.form.differs_only_by_offset(other.form)
    )


def _both(one: _Bytes, other: _Bytes) -> _Bytes:
    form = one.form.repeated(2, other.form.offset - one.form.offset)
    return replace(one, form=form, nbytes=form.nbytes)
