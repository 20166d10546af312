"""The ways that only mapped ranks have: either end of a leg can do its copy.

Between two windows the copy is cut into pieces that both ranks claim, so the work balances and
a rank that has started and gone computing holds nobody up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rmacore.api import (
    Await,
    Copy,
    Counter,
    Exchange,
    Form,
    Leg,
    Local,
    Remote,
    Scratch,
    Signal,
    Transport,
)
from rmacore.toolkit._memory import round_up
from rmacore.toolkit._node import packing
from rmacore.toolkit._node.segments import reach
from rmacore.toolkit._schedule.lowering import DIRECT, STAGED, Lowering, fused
from rmacore.toolkit._schedule.negotiation import Readable, ReadingTarget

_SHARED, _PULLED, PACKED = "copied by either rank", "read by the receiver", "packed"
# Pieces are few enough that claiming them costs nothing, and small enough to even out the work.
_PIECES = 8
_LEAST_PIECE, _LARGEST_PIECE = 64 << 10, 2 << 20


class Share(NamedTuple):
    """Copies pieces until none is left to claim. ``counter`` counts those done."""

    copies: Sequence[tuple[Local, Local]]
    counter: Counter
    peer: int
    piece_bytes: int
    pieces: int
    only_if_idle: bool
    lane: int


class Read(NamedTuple):
    """Copies a leg out of its sender's process."""

    readable: Readable
    leg: Leg
    lane: int


class MappedLowering(Lowering):
    sender_roles = (*Lowering.sender_roles, "read", "emptied")

    def __init__(self, transport: Transport, exchange: Exchange, budget: int, reads: bool) -> None:
        self._reads_processes = reads
        self._packing_room = packing.MOST_BYTES
        super().__init__(transport, exchange, budget)

    def readers(self) -> list[Counter]:
        """The ready counters of the peers that read this process's own memory."""
        return [
            self.theirs[peer]["ready"]
            for peer, ways in self.sends.items()
            if any(not leg.exposed for leg in ways.get(_PULLED, ()))
        ]

    def way(self, received: Leg) -> str:
        """Packing is for what is short, would be staged, or has short runs for a peer to touch."""
        here, there = received.here, received.there
        if received.exposed:
            way, gains = _SHARED if there else DIRECT, packing.is_sparse(here.form)
        elif there:
            way, gains = _PULLED, packing.is_sparse(there.form)
        elif (
            self._reads_processes
            and isinstance(here, ReadingTarget)
            and here.readable.can_be_read()
        ):
            way, gains = _PULLED, False
        else:
            way, gains = STAGED, True
        gains |= here.nbytes <= packing.SHORT_LEG_BYTES
        return PACKED if gains and self.take_packing_room(here) else way

    def take_packing_room(self, target: Local) -> bool:
        if round_up(target.nbytes) > self._packing_room:
            return False
        self._packing_room -= round_up(target.nbytes)
        return True

    def awaits_ready(self, peer: int) -> bool:
        sends, receives = self.sends[peer], self.receives[peer]
        return bool({_SHARED, _PULLED} & sends.keys() or {_SHARED, DIRECT} & receives.keys())

    def counter_roles(self, peer: int) -> Iterator[str]:
        roles = {*super().counter_roles(peer)}
        sends, receives = self.sends[peer], self.receives[peer]
        if _SHARED in sends or _SHARED in receives or _PULLED in receives:
            roles.add("ready")
        if _SHARED in receives:
            roles.add("pieces")
        if _PULLED in sends:
            roles.add("read")
        if PACKED in sends:
            roles.add("emptied")
        if PACKED in receives:
            roles.add("packed")
        return iter(sorted(roles))

    def room_for(self, peer: int) -> int:
        return 2 * packing.buffer_bytes(self.receives[peer].get(PACKED, ()))

    def direct_steps(self, peer: int, scratch: Scratch) -> tuple[list[Any], list[Any]]:
        work, waits = super().direct_steps(peer, scratch)
        work = self.packed_steps(peer, scratch, True) + work
        waits += self.packed_steps(peer, scratch, False)
        own, theirs, lane = self.own[peer], self.theirs[peer], next(self.lanes)
        steps: list[Any] = []
        if legs := self.receives[peer].get(_PULLED):
            steps += [Copy(*ends, None, lane) for ends in self._ends(legs, False)]
            reads = [
                Read(leg.here.readable, leg, lane)
                for leg in legs
                if isinstance(leg.here, ReadingTarget)
            ]
            if reads:
                # A sender that gives up takes its "ready" back, before it lets go of its arrays.
                steps += [*reads, Await(own["ready"], 1, 1, peer, lane)]
            steps.append(Signal(theirs["read"], lane))
        shares = []
        if legs := self.sends[peer].get(_SHARED):
            shares.append(self._share(legs, True, theirs["pieces"], lane))
        if legs := self.receives[peer].get(_SHARED):
            shares.append(self._share(legs, False, own["pieces"], lane))
        if steps or shares:
            work += [Await(own["ready"], 1, 1, peer, lane), *steps, *shares]
        waits += [Await(share.counter, share.pieces, share.pieces, peer, lane) for share in shares]
        if "read" in own:
            waits.append(Await(own["read"], 1, 1, peer, lane))
        return work, waits

    def packed_steps(self, peer: int, scratch: Scratch, sending: bool) -> list[Any]:
        legs = (self.sends if sending else self.receives)[peer].get(PACKED)
        if not legs:
            return []
        own, theirs, lane = self.own[peer], self.theirs[peer], next(self.lanes)
        receiver = peer if sending else self.transport.rank
        answer = (self.their_answers if sending else self.answers)[peer]
        form = Form.run(2 * packing.buffer_bytes(legs), answer.room)
        buffers = reach(Remote(form, scratch.segment, receiver))
        if sending:
            steps = packing.packing_steps(legs, buffers, own["emptied"], theirs["packed"], lane)
        else:
            steps = packing.unpacking_steps(legs, buffers, own["packed"], theirs["emptied"], lane)
        return steps[:-1] if self.is_held_back(peer) else steps

    def is_held_back(self, peer: int) -> bool:
        """Whether both ranks' runs need the other's data.

        Neither can then get two runs ahead, so neither need be told that a buffer is empty.
        """
        return all(
            any(leg.here.nbytes for legs in side[peer].values() for leg in legs)
            for side in (self.sends, self.receives)
        )

    def _share(self, legs: Sequence[Leg], sending: bool, counter: Counter, lane: int) -> Share:
        nbytes = sum(leg.here.nbytes for leg in legs)
        size = round_up(min(max(nbytes // _PIECES, _LEAST_PIECE), _LARGEST_PIECE), 4096)
        copies = self._ends(legs, sending)
        return Share(copies, counter, legs[0].peer, size, -(-nbytes // size), not sending, lane)

    def _ends(self, legs: Sequence[Leg], sending: bool) -> list[tuple[Local, Local]]:
        """Sources and targets. Both ranks merge copies in the same way, so their pieces agree."""
        ends = [(leg.here, reach(leg.there)) for leg in legs if leg.there]
        return fused(ends if sending else [(there, here) for here, there in ends])
