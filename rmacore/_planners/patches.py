"""Which ranks hold the elements that an index of a global array names, and where."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rmacore._layouts import Boxes, Layout
from rmacore._layouts.axes import Span
from rmacore._layouts.base import Spans
from rmacore._memory.forms import Int64s
from rmacore._planners.replicas import without
from rmacore._planners.reshard import ranks_meeting

Index = tuple[slice | Int64s, ...]


class PatchPiece(NamedTuple):
    """Some of the elements: ``patch[in_patch]`` is ``part[in_part]``, in the part of ``rank``."""

    rank: int
    in_patch: Index
    in_part: Index
    size: int


def sliced_pieces(layout: Layout, wanted: Sequence[range], copies: bool) -> Iterator[PatchPiece]:
    """The pieces of an ascending range on each axis: with their owners, or all their ``copies``."""
    if not all(wanted):
        return
    bounds = tuple(Span(indices[0], indices[-1] + 1) for indices in wanted)
    earlier: dict[Spans, None] = {}
    for rank in ranks_meeting(layout, bounds):
        part = layout._spans(rank)
        boxes = [part]
        if isinstance(layout, Boxes) and not copies:
            boxes = [] if part in earlier else without(part, earlier)
            earlier[part] = None
        for box in boxes:
            shares = list(map(_share, wanted, box, part))
            if size := math.prod(len(places) for places, _ in shares):
                in_patch, in_part = (_crossed([share[end] for share in shares]) for end in (0, 1))
                yield PatchPiece(rank, in_patch, in_part, size)


def _share(wanted: range, span: Span, part: Span) -> tuple[range, range] | tuple[Int64s, Int64s]:
    """The places of the indices that ``span`` has: among those wanted, and in its ``part``."""
    if span.is_interval:
        places = range(bisect_left(wanted, span.start), bisect_left(wanted, span.stop))
        held = wanted[places.start : places.stop]
        return places, range(held.start - part.start, held.stop - part.start, held.step)
    start, stop = max(wanted[0], span.start), min(wanted[-1] + 1, span.stop)
    positions = np.arange(span.position(start), span.position(stop))
    places_listed, rests = np.divmod(span.indices_at(positions) - wanted.start, wanted.step)
    return places_listed[rests == 0], positions[rests == 0]


def _crossed(axes: Sequence[range | Int64s]) -> Index:
    """The index of a product. NumPy would pair up the arrays unless each has an axis of its own."""
    crossed = iter(np.ix_(*(each for each in axes if not isinstance(each, range))))
    return tuple(
        slice(each.start, each.stop, each.step) if isinstance(each, range) else next(crossed)
        for each in axes
    )


def listed_pieces(layout: Layout, indices: Sequence[Int64s], copies: bool) -> Iterator[PatchPiece]:
    """The same for an array of indices on each axis. They have one shape, and are in bounds."""
    shape, flat = indices[0].shape, [each.reshape(-1) for each in indices]
    if flat[0].size:
        grouped = _by_holder if copies and isinstance(layout, Boxes) else _by_owner
        for rank, rows in grouped(layout, flat):
            spans = zip(layout._spans(rank), flat, strict=True)
            in_part = tuple(span.positions_of(each[rows]) for span, each in spans)
            yield PatchPiece(rank, np.unravel_index(rows, shape), in_part, rows.size)


def _by_owner(layout: Layout, flat: Sequence[Int64s]) -> Iterator[tuple[int, Int64s]]:
    owners = layout._owners(flat)
    order = np.argsort(owners, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        if (rank := int(owners[rows[0]])) >= 0:
            yield rank, rows


def _by_holder(layout: Layout, flat: Sequence[Int64s]) -> Iterator[tuple[int, Int64s]]:
    bounds = tuple(Span(int(each.min()), int(each.max()) + 1) for each in flat)
    for rank in ranks_meeting(layout, bounds):
        spans = zip(layout._spans(rank), flat, strict=True)
        rows = np.flatnonzero(np.all([(s.start <= at) & (at < s.stop) for s, at in spans], axis=0))
        if rows.size:
            yield rank, rows
