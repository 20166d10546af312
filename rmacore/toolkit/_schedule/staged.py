"""The steps that pass one rank's legs to another through two staging slots."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from rmacore.api import (
    Await,
    Copy,
    Counter,
    Form,
    Leg,
    Local,
    Put,
    Remote,
    Repeat,
    Segment,
    Signal,
    Step,
)
from rmacore.toolkit._memory import LINE, round_up
from rmacore.toolkit._schedule.negotiation import Answer

# Each leg starts on a multiple of the widest element, so that no chunk splits one in a reduction.
_ALIGNMENT = 32

_Plain = Await | Signal | Put | Copy


def stream_bytes(legs: Sequence[Leg]) -> int:
    """The length of the legs laid end to end."""
    return sum(round_up(leg.here.nbytes, _ALIGNMENT) for leg in legs)


def whole_rows(chunk: int, legs: Sequence[Leg]) -> int:
    """``chunk`` or a little less, since part of a row is slow to pack from a transposed source."""
    form = legs[0].here.form
    if len(legs) > 1 or form.nbytes <= chunk or not (form.is_regular and form.loops):
        return chunk
    rows = math.lcm(8 * form.nbytes // int(form.loops[0][0]), LINE)
    return chunk - chunk % rows if rows <= chunk else chunk


class StagedLegs:
    """One end of the staged traffic from one rank to another.

    Chunk ``k`` goes to slot ``k % 2`` of the receiver's staging. The receiver's counter counts the
    chunks that arrived and the sender's those that were unpacked, so the sender runs at most two
    chunks, and never a whole run, ahead.
    """

    def __init__(
        self,
        legs: Sequence[Leg],
        sending: bool,
        segment: Segment,
        answer: Answer,
        counters: tuple[Counter, Counter],
        lane: int,
        on_device: bool,
    ) -> None:
        self._legs = legs
        self._sending = sending
        self._segment = segment
        self._offset, self._chunk = answer.staging, answer.chunk
        self._own, self._peers = counters
        self._lane = lane
        self._on_device = on_device
        self._starts = [0, *itertools.accumulate(stream_bytes([leg]) for leg in legs)]
        self.chunks = -(-self._starts.pop() // answer.chunk)

    def steps(self, k: int) -> list[_Plain]:
        """The steps of chunk ``k``."""
        peer, lane = self._peers.rank, self._lane
        if self._sending:
            *puts, last = [
                Put(here, Remote(form, self._segment, peer), None, lane)
                for _, here, form in self._parts(k)
            ]
            credit = Await(self._own, max(k - 1, 0), self.chunks, peer, lane)
            return [credit, *puts, last._replace(signal=self._peers)]
        address, owner = self._segment.address, self._segment.owner
        copies = [
            Copy(Local(form, address, owner, self._on_device), here, leg.reduction, lane)
            for leg, here, form in self._parts(k)
        ]
        return [
            Await(self._own, k + 1, self.chunks, peer, lane),
            *copies,
            Signal(self._peers, lane),
        ]

    def compact_steps(self) -> Iterator[Step]:
        """The steps of every chunk, with those inside one long leg as a ``Repeat`` of pairs."""
        chunk, k = self._chunk, 0
        along = (2 * chunk, 0) if self._sending else (0, 2 * chunk)
        while k < self.chunks:
            i = bisect.bisect(self._starts, k * chunk) - 1
            pairs = (self._starts[i] + self._legs[i].here.nbytes - k * chunk) // (2 * chunk)
            if k and pairs > 1:
                steps = self.steps(k) + self.steps(k + 1)
                advances = [(2, 0) if isinstance(step, Await) else along for step in steps]
                yield Repeat(pairs, steps, advances, self._lane)
                k += 2 * pairs
            else:
                yield from self.steps(k)
                k += 1

    def _parts(self, k: int) -> Iterator[tuple[Leg, Local, Form]]:
        """Each leg's share of chunk ``k``, and its place in the slot."""
        offset, chunk = self._offset, self._chunk
        begin, end = k * chunk, (k + 1) * chunk
        for i in range(
            bisect.bisect(self._starts, begin) - 1, bisect.bisect(self._starts, end - 1)
        ):
            leg, start = self._legs[i], self._starts[i]
            low, high = max(begin, start), min(end, start + leg.here.nbytes)
            place = Form.run(high - low, offset + k % 2 * chunk + low - begin)
            yield leg, leg.here.cut(low - start, high - low), place
