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
from rmacore.toolkit._agreement import Agreement, Round, is_agreed, naming_rank
from rmacore.toolkit._common import by_peer
from rmacore.toolkit._memory import LINE, Converted, round_up
from rmacore.toolkit._schedule.casting import with_local_casts
from rmacore.toolkit._schedule.negotiation import Answer
from rmacore.toolkit._schedule.staged import StagedLegs, stream_bytes, whole_rows

# A schedule's staging on one rank is shared out among its senders, within these sizes of a chunk.
# Chunks grow with the message, since a transposed one needs many rows in each, but a message has
# several, so that packing and unpacking overlap.
STAGING_BYTES = 2 << 20
LEAST_CHUNK, _USUAL_CHUNK, _CHUNKS = 4 << 10, 256 << 10, 16
# Where each run of the target costs a put, shorter ones are cheaper to pack.
_SHORTEST_PUT = 1024

DIRECT, STAGED = "direct", "staged"
# Ready signals go first, in a lane of their own. All reductions share one, which fixes their order.
_READY_LANE, _REDUCTION_LANE = 0, 1

_Side = TypeVar("_Side", Local, Remote)
LegsByWay = dict[str, list[Leg]]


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
    """The state of one ``lower_exchange``. The mapped route adds ways of its own.

    ``own`` and ``theirs`` have, for each peer, this rank's counters and that peer's, by role.
    """

    sender_roles: Sequence[str] = ("ready", "unpacked")
    """The counters that a sender may need, whichever ways its receiver chooses."""

    def __init__(
        self, transport: Transport, exchange: Exchange, budget: int = STAGING_BYTES
    ) -> None:
        self.transport = transport
        self._name, self._budget = exchange.name, budget
        rank, size = transport.rank, transport.size
        self._outgoing, incoming = by_peer(exchange.sends), by_peer(exchange.receives)
        self._local = list(zip(self._outgoing.pop(rank, ()), incoming.pop(rank, ()), strict=True))
        # Starting after this rank spreads the load over the targets.
        self._peers = sorted({*self._outgoing, *incoming}, key=lambda p: (p - rank) % size)
        self.answers = {peer: Answer() for peer in self._peers}
        self.their_answers: dict[int, Answer] = {}
        self.sends: dict[int, LegsByWay] = {peer: {} for peer in self._peers}
        self.receives: dict[int, LegsByWay] = {peer: {} for peer in self._peers}
        for peer, legs in incoming.items():
            self.answers[peer].ways = [STAGED if leg.reduction else self.way(leg) for leg in legs]
            self.receives[peer] = _by_way(legs, self.answers[peer].ways)
        self.own: dict[int, dict[str, Counter]] = {peer: {} for peer in self._peers}
        self.theirs: dict[int, dict[str, Counter]] = {}
        self.lanes = itertools.count(_REDUCTION_LANE + 1)

    def way(self, received: Leg) -> str:
        """How a leg travels. Its receiver chooses."""
        if not received.exposed:
            return STAGED
        runs = received.here.form.run_count
        scattered = runs > 1 and received.here.nbytes < runs * _SHORTEST_PUT
        return STAGED if scattered and self.transport.capabilities.host_memory else DIRECT

    def counter_roles(self, peer: int) -> Iterator[str]:
        """The counters that this rank needs for a peer, by the ways that are known so far."""
        if DIRECT in self.sends[peer]:
            yield "ready"
        if DIRECT in self.receives[peer]:
            yield "arrived"
        if STAGED in self.sends[peer]:
            yield "unpacked"
        if STAGED in self.receives[peer]:
            yield "filled"

    def awaits_ready(self, peer: int) -> bool:
        """Whether the peer must hear that this rank has started."""
        return DIRECT in self.receives[peer]

    def room_for(self, peer: int) -> int:
        """The scratch that a way other than staging needs for a peer."""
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
        """Collective. If any rank runs out of counters, all fail."""
        scratch = self._set_staging_aside()
        try:
            self._swap_answers()
        except MemoryError as error:
            if is_agreed(error):
                Lowered((), self._counters(), scratch, {}).release(self.transport)
            raise
        steps: list[Step] = [
            Signal(self.theirs[peer]["ready"], _READY_LANE)
            for peer in self._peers
            if self.awaits_ready(peer)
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
        steps = with_local_casts(steps, self.transport.mapped)
        return Lowered(steps, self._counters(), scratch, ways)

    def _set_staging_aside(self) -> Scratch:
        staged = {peer: ways[STAGED] for peer, ways in self.receives.items() if STAGED in ways}
        lengths = list(map(stream_bytes, staged.values()))
        rooms = {peer: nbytes for peer in self._peers if (nbytes := self.room_for(peer))}
        share = (self._budget - sum(rooms.values())) // (2 * len(staged) or 1) // LINE * LINE
        wanted = max(round_up(max(lengths, default=0) // _CHUNKS), _USUAL_CHUNK)
        chunk = min(max(share, LEAST_CHUNK), wanted)
        sizes = [*(round_up(min(nbytes, 2 * chunk)) for nbytes in lengths), *rooms.values()]
        scratch = self.transport.reserve(sum(sizes))
        offsets = itertools.accumulate(sizes, initial=scratch.offset)
        for peer, legs in staged.items():
            answer = self.answers[peer]
            answer.staging, answer.chunk = next(offsets), whole_rows(chunk, legs)
        for peer in rooms:
            self.answers[peer].room = next(offsets)
        return scratch

    def _swap_answers(self) -> None:
        transport = self.transport

        def answer(own: Round) -> None:
            with naming_rank(transport.rank):
                for peer in self._peers:
                    self._take_counters(peer)
            own.messages = {peer: pickle.dumps(each) for peer, each in self.answers.items()}

        agreement = Agreement(transport)
        _, team = agreement.agree("answering", answer, exchanging=True, shared=MemoryError)
        for peer in self._peers:
            theirs = self.their_answers[peer] = pickle.loads(team.messages[peer])
            self.theirs[peer] = {role: Counter(peer, slot) for role, slot in theirs.slots.items()}
            self.sends[peer] = _by_way(self._outgoing.get(peer, ()), theirs.ways)
            for role in sorted(self.own[peer].keys() - self.counter_roles(peer)):
                transport.free_counter(self.own[peer].pop(role))

    def _take_counters(self, peer: int) -> None:
        roles = {*self.counter_roles(peer), *(self.sender_roles if peer in self._outgoing else ())}
        for role in sorted(roles):
            counter = self.transport.new_counter(f"{role!r} of {self._name} with rank {peer}")
            self.own[peer][role], self.answers[peer].slots[role] = counter, counter.slot

    def _counters(self) -> list[Counter]:
        return [counter for counters in self.own.values() for counter in counters.values()]

    def _pipes(self, scratch: Scratch, sending: bool) -> list[tuple[StagedLegs, bool]]:
        """Each with whether it has a lane to itself."""
        pipes = []
        on_device = not self.transport.capabilities.host_memory
        for peer in self._peers if sending else sorted(self._peers):
            legs = (self.sends if sending else self.receives)[peer].get(STAGED)
            if not legs:
                continue
            own, theirs = self.own[peer], self.theirs[peer]
            if sending:
                answer, counters = self.their_answers[peer], (own["unpacked"], theirs["filled"])
            else:
                answer, counters = self.answers[peer], (own["filled"], theirs["unpacked"])
            alone = sending or not any(leg.reduction for leg in legs)
            lane = next(self.lanes) if alone else _REDUCTION_LANE
            pipe = StagedLegs(legs, sending, scratch.segment, answer, counters, lane, on_device)
            pipes.append((pipe, alone))
        return pipes

    def _own_steps(self, reducing: bool) -> list[Step]:
        if reducing:
            reduced = [(a.here, b.here, b.reduction) for a, b in self._local if b.reduction]
            return [Copy(*each, _REDUCTION_LANE) for each in reduced]
        lane = next(self.lanes)
        pairs = fused([(a.here, b.here) for a, b in self._local if not b.reduction])
        return [Copy(source, target, None, lane) for source, target in pairs]


def _by_way(legs: Sequence[Leg], ways: Sequence[str]) -> LegsByWay:
    grouped = defaultdict(list)
    for leg, way in zip(legs, ways, strict=True):
        grouped[way].append(leg)
    return dict(grouped)


def fused(pairs: Sequence[tuple[Local, _Side]]) -> list[tuple[Local, _Side]]:
    """Joins consecutive copies of one shape, so that both ends of a row take a single pass."""
    joined: list[tuple[Local, _Side]] = []
    for source, target in pairs:
        if joined and _is_twin(joined[-1][0], source) and _is_twin(joined[-1][1], target):
            joined[-1] = _both(joined[-1][0], source), _both(joined[-1][1], target)
        else:
            joined.append((source, target))
    return joined


def _is_twin(one: _Side, other: _Side) -> bool:
    same_base = (
        one.address == other.address if isinstance(one, Local) else one.segment is other.segment
    )
    return (
        same_base
        and not (isinstance(one, Converted) or isinstance(other, Converted))
        and one.form.is_regular
        and one.nbytes == one.form.nbytes == other.nbytes
        and one.form.differs_only_by_offset(other.form)
    )


def _both(one: _Side, other: _Side) -> _Side:
    form = one.form.repeated(2, other.form.offset - one.form.offset)
    return replace(one, form=form, nbytes=form.nbytes)
