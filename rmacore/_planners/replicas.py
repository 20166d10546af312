"""Which rank supplies each element of a ``Boxes`` layout, whose boxes may overlap or leave gaps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from rmacore._layouts import Boxes
from rmacore._layouts.axes import Span
from rmacore._layouts.base import Spans
from rmacore._memory.forms import Int64s


class Suppliers:
    """Divides the boxes so that a receiver gets each element once, from itself if it can.

    Ranks with equal boxes take turns by receiver. Where unequal ones overlap, the box of the
    lowest rank comes first.
    """

    def __init__(self, layout: Boxes) -> None:
        self._layout = layout
        self._holders: dict[Spans, list[int]] = {}
        for rank in layout._filled_ranks.tolist():
            self._holders.setdefault(layout._spans(rank), []).append(rank)
        boxes = list(self._holders)
        rows = np.searchsorted(layout._filled_ranks, [ranks[0] for ranks in self._holders.values()])
        self._earlier: dict[Spans, list[Spans]] = {}
        starts, stops = layout._starts[rows], layout._stops[rows]
        for group in _overlap_groups(starts, stops):
            lows, highs = starts[group], stops[group]
            for place, row in enumerate(group.tolist()):
                meets = ((lows[:place] < highs[place]) & (highs[:place] > lows[place])).all(axis=1)
                self._earlier[boxes[row]] = [boxes[other] for other in group[:place][meets]]

    def pieces(self, sender: int, receiver: int) -> list[Spans]:
        """The disjoint boxes from which ``receiver`` takes what it needs of ``sender``."""
        box = self._layout._spans(sender)
        if sender == receiver:
            return [box]
        holders, own = self._holders[box], self._layout._owned(receiver)
        if sender != holders[receiver % len(holders)]:
            return []
        return without(box, [*([] if own is None else [own]), *self._earlier.get(box, ())])


def without(box: Spans, holes: Iterable[Spans]) -> list[Spans]:
    """What is left of a box outside all the holes, as disjoint boxes."""
    pieces = [box]
    for hole in holes:
        pieces = [rest for piece in pieces for rest in _around(piece, hole)]
    return pieces


def _around(box: Spans, hole: Spans) -> Iterator[Spans]:
    pairs = list(zip(box, hole, strict=True))
    if any(span.stop <= gap.start or gap.stop <= span.start for span, gap in pairs):
        yield box
        return
    inside: Spans = ()
    for axis, (span, gap) in enumerate(pairs):
        if span.start < gap.start:
            yield (*inside, Span(span.start, gap.start), *box[axis + 1 :])
        if gap.stop < span.stop:
            yield (*inside, Span(gap.stop, span.stop), *box[axis + 1 :])
        inside += (Span(max(span.start, gap.start), min(span.stop, gap.stop)),)


def _overlap_groups(starts: Int64s, stops: Int64s) -> Iterator[Int64s]:
    """The groups of boxes that no plane separates, each in ascending order.

    Boxes can overlap only within a group, so a tiling needs no comparison of all pairs.
    """
    groups = [np.arange(len(starts))]
    while groups:
        group = groups.pop()
        if group.size < 2:
            continue
        for axis in range(starts.shape[1]):
            ordered = group[np.argsort(starts[group, axis])]
            reach = np.maximum.accumulate(stops[ordered, axis])
            planes = np.flatnonzero(reach[:-1] <= starts[ordered[1:], axis]) + 1
            if planes.size:
                groups += np.split(ordered, planes)
                break
        else:
            yield np.sort(group)
