"""The ways that only mapped ranks have: either end of a leg can do its copy.

Between two windows the copy is cut into pieces that both ranks claim, so the work balances and
a rank that has started and gone computing holds nobody up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rmacore.api import Await, Copy, Counter, Exchange, Form, Leg, Local, Remote, Scratch, Signal
from rmacore.toolkit._memory import round_up
from rmacore.toolkit._node import packing
from rmacore.toolkit._node.reading import Readable, find_readable
from rmacore.toolkit._schedule.lowering import DIRECT, STAGED, Lowering, ends_in_windows, fused

if TYPE_CHECKING:
    from rmacore.toolkit._node.transport import MappedTransport

_SHARED, _PULLED, _PACKED = "copied by either rank", "read by the receiver", "packed"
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
    transport: MappedTransport

    def __init__(self, transport: MappedTransport, exchange: Exchange) -> None:
        self._readable = find_readable(transport, exchange, transport.reads_processes)
        self._packed = packing.choose_packed(transport, exchange, self._gains_by_packing)
        super().__init__(transport, exchange)

    def readers(self) -> list[Counter]:
        """The ready counters of the peers that read this process's own memory."""
        return [
            self.theirs[peer]["ready"]
            for peer, ways in self.sends.items()
            if any(id(leg) in self._readable.sends for leg in ways.get(_PULLED, ()))
        ]

    def way(self, leg: Leg, sending: bool) -> str:
        if id(leg) in self._packed:
            return _PACKED
        source, target = ends_in_windows(leg, sending)
        if target is None:
            readable = id(leg) in (self._readable.sends if sending else self._readable.receives)
            return _PULLED if source or readable else STAGED
        return DIRECT if source is None else _SHARED

    def counter_roles(self, peer: int) -> Iterator[str]:
        roles = {*super().counter_roles(peer)}
        sends, receives = self.sends[peer], self.receives[peer]
        if _SHARED in sends or _SHARED in receives or _PULLED in receives:
            roles.add("ready")
        if _SHARED in receives:
            roles.add("pieces")
        if _PULLED in sends:
            roles.add("read")
        if _PACKED in sends:
            roles.add("emptied")
        if _PACKED in receives:
            roles.add("packed")
        return iter(sorted(roles))

    def room_for(self, peer: int) -> int:
        return 2 * packing.buffer_bytes(self.receives[peer].get(_PACKED, ()))

    def direct_steps(self, peer: int, scratch: Scratch) -> tuple[list[Any], list[Any]]:
        work, waits = super().direct_steps(peer, scratch)
        work = self._packed_steps(peer, scratch, True) + work
        waits += self._packed_steps(peer, scratch, False)
        own, theirs, lane = self.own[peer], self.theirs[peer], next(self.lanes)
        steps: list[Any] = []
        if legs := self.receives[peer].get(_PULLED):
            steps += [Copy(*ends, None, lane) for ends in self._ends(legs, False)]
            reads = [
                Read(self._readable.receives[id(leg)], leg, lane) for leg in legs if not leg.there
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

    def _gains_by_packing(self, received: Leg) -> bool:
        """Whether it would be staged, or one rank would touch short runs of the other's."""
        if received.exposed:
            return packing.is_sparse(received.here.form)
        if received.there:
            return packing.is_sparse(received.there.form)
        return id(received) not in self._readable.receives

    def _packed_steps(self, peer: int, scratch: Scratch, sending: bool) -> list[Any]:
        legs = (self.sends if sending else self.receives)[peer].get(_PACKED)
        if not legs:
            return []
        own, theirs, lane = self.own[peer], self.theirs[peer], next(self.lanes)
        receiver, room = (peer, theirs["room"]) if sending else (self.transport.rank, own["room"])
        form = Form.run(2 * packing.buffer_bytes(legs), room)
        buffers = self.transport.reach(Remote(form, scratch.segment, receiver))
        if sending:
            return packing.packing_steps(legs, buffers, own["emptied"], theirs["packed"], lane)
        return packing.unpacking_steps(legs, buffers, own["packed"], theirs["emptied"], lane)

    def _share(self, legs: Sequence[Leg], sending: bool, counter: Counter, lane: int) -> Share:
        nbytes = sum(leg.here.nbytes for leg in legs)
        size = round_up(min(max(nbytes // _PIECES, _LEAST_PIECE), _LARGEST_PIECE), 4096)
        copies = self._ends(legs, sending)
        return Share(copies, counter, legs[0].peer, size, -(-nbytes // size), not sending, lane)

    def _ends(self, legs: Sequence[Leg], sending: bool) -> list[tuple[Local, Local]]:
        """Sources and targets. Both ranks fuse alike, so a piece is the same bytes to each."""
        ends = [(leg.here, self.transport.reach(leg.there)) for leg in legs if leg.there]
        return fused(ends if sending else [(there, here) for here, there in ends])
