"""What a rank on the one-sided route does to its own memory, for itself and for its inbox."""

from __future__ import annotations

from collections import defaultdict

from rmacore.api import Local, Reduction, Segment
from rmacore.toolkit._memory import LINE, FetchOp, atomic, atomics, copy, load
from rmacore_mpi import _wire as wire
from rmacore_mpi._wire import (
    HEADER,
    NO_SLOT,
    Bytes,
    Message,
    MessageReader,
)

NETWORK_WORD = 56
"""Where in a counter's line a route that ``owns_words`` counts. The CPU counts at its start."""


class Owner:
    """Call every method with ``LOCK`` held."""

    owns_words = False
    """Whether the network updates words, so that no CPU may."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}
        self._readers: defaultdict[int, MessageReader] = defaultdict(MessageReader)
        self.counters: Segment

    def attach(self, segment: Segment) -> None:
        """Lets peers reach a segment, once they have heard that this rank has it."""
        self._segments[segment.key] = segment

    def detach(self, segment: Segment) -> None:
        self._segments.pop(segment.key)

    def _apply(self, sender: int, message: Message, buffer: Bytes, answer: Bytes) -> None:
        """Applies a transfer or a layout. A ``READ`` or a ``FETCH`` fills in ``answer``."""
        if message.kind in (wire.DEFINE, wire.FORGET):
            self._readers[sender].learn(message, buffer)
            return
        if message.nbytes:
            segment = self._segments[message.key]
            place, reduction = self._readers[sender].place(message, segment.address)
            if message.kind == wire.READ:
                copy(place, wire.adjacent(answer, HEADER.size, message.nbytes))
            elif message.kind == wire.FETCH:
                (op, width), end = wire.FETCHES[message.amount], HEADER.size + message.nbytes
                answer[HEADER.size : end] = buffer[HEADER.size : end]
                values = wire.adjacent(answer, HEADER.size, message.nbytes)
                expected = wire.adjacent(buffer, end, message.nbytes) if op == "cas" else None
                self.update_elements(place, segment, width, op, values, expected)
            else:
                payload = wire.adjacent(buffer, HEADER.size, message.nbytes)
                self.deliver(payload, place, segment, reduction)
        if message.slot != NO_SLOT:
            atomic(self.counters.address + LINE * message.slot, 8, "add", message.amount)

    def leaves_to_network(self, reduction: Reduction | None) -> bool:
        """Whether even a mapped rank must go by this route, for the reduction to be atomic."""
        return False

    def read_own(self, segment: Segment, offset: int) -> int:
        """A 64-bit word of this rank."""
        return load(segment.address + offset)

    def count(self, slot: int) -> int:
        """A counter of this rank."""
        return load(self.counters.address + LINE * slot)

    def deliver(
        self, source: Local, target: Local, segment: Segment, reduction: Reduction | None
    ) -> None:
        """Copies or reduces into this rank's part of a segment."""
        copy(source, target, reduction)

    def update_elements(
        self,
        target: Local,
        segment: Segment,
        width: int,
        op: FetchOp,
        values: Local,
        expected: Local | None,
    ) -> None:
        """Does ``atomics`` on this rank's part of a segment."""
        atomics(target, width, op, values, expected)
