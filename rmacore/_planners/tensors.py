"""Which rank supplies each element of the parts of named tensors that a rank wants."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rmacore._layouts.axes import Span
from rmacore._layouts.base import Spans
from rmacore._planners.picks import Stretch
from rmacore._planners.replicas import without

# Replicas divide a piece only into shares of at least so many elements.
_LEAST_SHARE = 1 << 16
# So few boxes are searched one by one.
_FEW_BOXES = 8

Index = tuple[int, ...]


class Holder(NamedTuple):
    """The ``number``-th of all the parts that ``rank`` sends."""

    rank: int
    number: int


class Piece(NamedTuple):
    """Elements that go from a holder's part to a wanted one, as picks in each."""

    holder: Holder
    source: tuple[Stretch, ...]
    target: tuple[Stretch, ...]


def box_at(start: Index, shape: Index) -> Spans:
    return tuple(Span(low, low + length) for low, length in zip(start, shape, strict=True))


class Holdings:
    """The boxes of one tensor that ranks hold, none of them empty, as ``rank`` takes from them.

    Where boxes overlap, this rank's own come first, and then those listed first.
    """

    def __init__(self, held: Sequence[tuple[Holder, Spans]], rank: int) -> None:
        holders: dict[Spans, dict[int, Holder]] = {}
        for holder, box in sorted(held, key=lambda each: each[0].rank != rank):
            holders.setdefault(box, {}).setdefault(holder.rank, holder)
        self._boxes = list(holders)
        self._holders = [[by[rank]] if rank in by else [*by.values()] for by in holders.values()]
        self._remains: dict[int, list[Spans]] = {}
        self._order: Sequence[int] = range(len(holders))
        self._axis: int | None = None
        if len(holders) > _FEW_BOXES:
            self._sort()

    def cover(self, wanted: Spans) -> Iterator[tuple[Spans, Spans, list[Holder]]]:
        """Disjoint boxes within ``wanted``, each with the held box that has it and its holders."""
        for number in self._meeting(wanted):
            for remain in self._remains_of(number):
                if _meet(remain, wanted):
                    yield _common(remain, wanted), self._boxes[number], self._holders[number]

    def first_missing(self, wanted: Spans) -> Index:
        """The first element of ``wanted`` that is in no box. There must be one."""
        gaps = without(wanted, (self._boxes[number] for number in self._meeting(wanted)))
        return min(tuple(span.start for span in gap) for gap in gaps)

    def _sort(self) -> None:
        """Orders the boxes along the axis that tells most of them apart."""
        boxes = self._boxes
        axis = max(range(len(boxes[0])), key=lambda axis: len({box[axis].start for box in boxes}))
        self._axis, self._order = axis, sorted(self._order, key=lambda n: boxes[n][axis].start)
        self._starts = [boxes[n][axis].start for n in self._order]
        self._reaches = list(itertools.accumulate((boxes[n][axis].stop for n in self._order), max))

    def _meeting(self, box: Spans) -> list[int]:
        near = self._order
        if self._axis is not None:
            span = box[self._axis]
            first = bisect.bisect(self._reaches, span.start)
            near = near[first : bisect.bisect_left(self._starts, span.stop)]
        return [number for number in near if _meet(self._boxes[number], box)]

    def _remains_of(self, number: int) -> list[Spans]:
        """What no earlier box has of this one."""
        if number not in self._remains:
            box = self._boxes[number]
            earlier = (self._boxes[other] for other in self._meeting(box) if other < number)
            self._remains[number] = without(box, earlier)
        return self._remains[number]


class Chooser:
    """Spreads what one receiver wants over replicas. Receivers differ in ``turn``."""

    def __init__(self, turn: int) -> None:
        self._turn = turn
        self._loads: Counter[int] = Counter()

    def pieces(self, holdings: Holdings, wanted: Spans) -> list[Piece] | None:
        """None if nobody holds some element."""
        pieces, missing = [], _size(wanted)
        for box, held, holders in holdings.cover(wanted):
            missing -= _size(box)
            for holder, share in self._shares(box, holders):
                self._loads[holder.rank] += _size(share)
                pieces.append(Piece(holder, _picks(share, held), _picks(share, wanted)))
        return None if missing else pieces

    def _shares(self, box: Spans, holders: list[Holder]) -> Iterator[tuple[Holder, Spans]]:
        """Those that have been given least so far share it, cut along its outermost axis."""
        first = self._turn % len(holders)
        ranked = sorted(holders[first:] + holders[:first], key=lambda each: self._loads[each.rank])
        count = min(len(holders), _size(box) // _LEAST_SHARE)
        if count < 2:
            yield ranked[0], box
            return
        axis, span = next((axis, span) for axis, span in enumerate(box) if span.size > 1)
        count = min(count, span.size)
        cuts = [span.start + span.size * share // count for share in range(count + 1)]
        for holder, (start, stop) in zip(ranked, itertools.pairwise(cuts), strict=False):
            yield holder, (*box[:axis], Span(start, stop), *box[axis + 1 :])


def _meet(one: Spans, other: Spans) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True))


def _common(one: Spans, other: Spans) -> Spans:
    pairs = zip(one, other, strict=True)
    return tuple(Span(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _size(box: Spans) -> int:
    return math.prod(span.stop - span.start for span in box)


def _picks(box: Spans, within: Spans) -> tuple[Stretch, ...]:
    pairs = zip(box, within, strict=True)
    return tuple(Stretch(a.start - b.start, a.stop - a.start) for a, b in pairs)
