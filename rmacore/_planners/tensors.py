"""Which rank supplies each element of the parts of named tensors that a rank wants.

A model has thousands of pieces, so all that is made for each is plain tuples.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import add, lt, sub

from rmacore._layouts.axes import Span
from rmacore._planners.replicas import without

# Replicas divide a piece only into shares of at least so many elements.
_LEAST_SHARE = 1 << 16
# So few boxes are searched one by one.
_FEW_BOXES = 8

Index = tuple[int, ...]
Box = tuple[Index, Index]
"""Its first element, and one past its last along every axis."""
Holder = tuple[int, int]
"""A rank, and the number of a part among all that it sends."""
Piece = tuple[Holder, Index, Index, Index]
"""Where some elements start in the holder's part and in the wanted one, and their shape."""


def box_at(start: Index, shape: Index) -> Box:
    return start, tuple(map(add, start, shape))


class Holdings:
    """The boxes of one tensor that ranks hold, none of them empty, as ``rank`` takes from them.

    Where boxes overlap, this rank's own come first, and then those listed first.
    """

    def __init__(self, held: Sequence[tuple[Holder, Box]], rank: int) -> None:
        holders: dict[Box, dict[int, Holder]] = {}
        for holder, box in sorted(held, key=lambda each: each[0][0] != rank):
            holders.setdefault(box, {}).setdefault(holder[0], holder)
        self._boxes = list(holders)
        self._holders = [[by[rank]] if rank in by else [*by.values()] for by in holders.values()]
        self._remains: dict[int, list[Box]] = {}
        self._order: Sequence[int] = range(len(holders))
        self._axis: int | None = None
        if len(holders) > _FEW_BOXES:
            self._sort()

    def cover(self, wanted: Box) -> Iterator[tuple[Box, Box, list[Holder]]]:
        """Disjoint boxes within ``wanted``, each with the held box that has it and its holders."""
        for number in self._meeting(wanted, len(self._boxes)):
            for low, high in self._remains_of(number):
                start, stop = tuple(map(max, low, wanted[0])), tuple(map(min, high, wanted[1]))
                if all(map(lt, start, stop)):
                    yield (start, stop), self._boxes[number], self._holders[number]

    def first_missing(self, wanted: Box) -> Index:
        """The first element of ``wanted`` that is in no box. There must be one."""
        return min(self._without(wanted, self._meeting(wanted, len(self._boxes))))[0]

    def _sort(self) -> None:
        """Orders the boxes along the axis that tells most of them apart."""
        starts, stops = zip(*self._boxes, strict=True)
        axis = max(range(len(starts[0])), key=lambda axis: len({each[axis] for each in starts}))
        self._axis, self._order = axis, sorted(self._order, key=lambda n: starts[n][axis])
        self._starts = [starts[n][axis] for n in self._order]
        self._reaches = list(itertools.accumulate((stops[n][axis] for n in self._order), max))

    def _meeting(self, box: Box, below: int) -> list[int]:
        """The numbers, under ``below``, of the boxes that share an element with this one."""
        (start, stop), boxes, near = box, self._boxes, self._order
        if self._axis is not None:
            first = bisect.bisect(self._reaches, start[self._axis])
            near = near[first : bisect.bisect_left(self._starts, stop[self._axis])]
        return [
            n
            for n in near
            if n < below and all(map(lt, start, boxes[n][1])) and all(map(lt, boxes[n][0], stop))
        ]

    def _remains_of(self, number: int) -> list[Box]:
        """What no earlier box has of this one."""
        if number not in self._remains:
            box = self._boxes[number]
            earlier = self._meeting(box, number)
            self._remains[number] = self._without(box, earlier) if earlier else [box]
        return self._remains[number]

    def _without(self, box: Box, numbers: Iterable[int]) -> list[Box]:
        holes = (tuple(map(Span, *self._boxes[number])) for number in numbers)
        return [
            (tuple(span.start for span in rest), tuple(span.stop for span in rest))
            for rest in without(tuple(map(Span, *box)), holes)
        ]


class Chooser:
    """Spreads what one receiver wants over replicas. Receivers differ in ``turn``."""

    def __init__(self, turn: int) -> None:
        self._turn = turn
        self._loads: dict[int, int] = defaultdict(int)

    def pieces(self, holdings: Holdings, wanted: Box) -> list[Piece] | None:
        """None if nobody holds some element."""
        pieces, missing = [], _size(wanted)
        for box, held, holders in holdings.cover(wanted):
            shares = self._shares(box, holders) if holders[1:] else [(holders[0], box)]
            for holder, (start, stop) in shares:
                shape = tuple(map(sub, stop, start))
                self._loads[holder[0]] += math.prod(shape)
                missing -= math.prod(shape)
                there, here = tuple(map(sub, start, held[0])), tuple(map(sub, start, wanted[0]))
                pieces.append((holder, there, here, shape))
        return None if missing else pieces

    def _shares(self, box: Box, holders: list[Holder]) -> Iterator[tuple[Holder, Box]]:
        """Those that have been given least so far share it, cut along its outermost axis."""
        first, (start, stop) = self._turn % len(holders), box
        ranked = sorted(holders[first:] + holders[:first], key=lambda each: self._loads[each[0]])
        count = min(len(holders), _size(box) // _LEAST_SHARE)
        if count < 2:
            yield ranked[0], box
            return
        axis, length = next((axis, n) for axis, n in enumerate(map(sub, stop, start)) if n > 1)
        count = min(count, length)
        cuts = [start[axis] + length * share // count for share in range(count + 1)]
        for holder, (low, high) in zip(ranked, itertools.pairwise(cuts), strict=False):
            yield holder, (_with(start, axis, low), _with(stop, axis, high))


def _with(index: Index, axis: int, value: int) -> Index:
    return *index[:axis], value, *index[axis + 1 :]


def _size(box: Box) -> int:
    return math.prod(map(sub, box[1], box[0]))
