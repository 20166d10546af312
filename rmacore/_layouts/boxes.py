"""The layout that lists each rank's box."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from rmacore._errors.pickles import public
from rmacore._layouts.arguments import Integers, abridged, is_sequence, one_per_axis
from rmacore._layouts.axes import Span
from rmacore._layouts.base import Layout, Spans
from rmacore._memory.forms import Int64s


@public
class Boxes(Layout):
    """Any box for each rank. Boxes may overlap, which is replication, and may leave gaps.

    Args:
        shape: of the global array.
        boxes: for each rank, a tuple with one slice per axis, or None. Slices mean what they do
            in NumPy, and have no step. Ranks beyond the list own nothing.

    Raises:
        TypeError: a box is not made of slices of integers.
        ValueError: a box does not have one slice per axis, or a slice has a step.
    """

    def __init__(self, shape: Integers, boxes: Iterable[Sequence[slice] | slice | None]) -> None:
        super().__init__(shape)
        if not is_sequence(boxes):
            raise TypeError(f"boxes must have one entry per rank, not be {reprlib.repr(boxes)}")
        self._parts = tuple(
            None if box is None else _checked_box(box, f"boxes[{rank}]", self._shape)
            for rank, box in enumerate(boxes)
        )
        # The boxes that have elements, as arrays to search.
        filled = {r: part for r in range(len(self._parts)) if (part := self._owned(r)) is not None}
        spans = np.array(list(filled.values()), np.int64).reshape(len(filled), len(self._shape), 4)
        self._filled_ranks = np.array(list(filled), np.int64)
        self._starts, self._stops = spans[..., 0].copy(), spans[..., 1].copy()

    @property
    def boxes(self) -> tuple[tuple[slice, ...] | None, ...]:
        """Each rank's box, with its bounds written out, or None."""
        return tuple(
            None if part is None else self.slices(rank) for rank, part in enumerate(self._parts)
        )

    def slices(self, rank: SupportsIndex) -> tuple[slice, ...]:
        """A rank's part as an index: it is ``whole[layout.slices(rank)]``."""
        return tuple(slice(span.start, span.stop) for span in self._spans(rank))

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self._shape, self.boxes), {}

    def _key(self) -> tuple[Any, ...]:
        return "Boxes", self._shape, self._parts

    def _ranks_needed(self) -> int:
        return len(self._parts)

    def _part(self, rank: int) -> Spans | None:
        return self._parts[rank] if rank < len(self._parts) else None

    def _ranks_near(self, part: Spans) -> list[int]:
        """The ranks with an element within the bounds of ``part``."""
        starts, stops = [span.start for span in part], [span.stop for span in part]
        meets = ((self._starts < stops) & (self._stops > starts)).all(axis=1)
        ranks: list[int] = self._filled_ranks[meets].tolist()
        return ranks

    def _owners(self, indices: Sequence[Int64s]) -> Int64s:
        owners = np.full(indices[0].shape if indices else (), -1, np.int64)
        for row in reversed(range(self._filled_ranks.size)):
            inside = np.ones(owners.shape, bool)
            for index, start, stop in zip(
                indices, self._starts[row], self._stops[row], strict=True
            ):
                inside &= (start <= index) & (index < stop)
            owners[inside] = self._filled_ranks[row]
        return owners

    def _holders(self, index: Sequence[int]) -> Sequence[int]:
        return self._ranks_near(tuple(Span(at, at + 1) for at in index))

    def _cuts(self, axis: int) -> Iterable[int]:
        bounds = {*self._starts[:, axis].tolist(), *self._stops[:, axis].tolist()}
        return sorted((bounds | {self._shape[axis]}) - {0})

    def __repr__(self) -> str:
        return f"Boxes({self._shape}, {abridged([_as_written(part) for part in self._parts])})"


def _checked_box(box: Any, what: str, shape: tuple[int, ...]) -> Spans:
    slices = one_per_axis((box,) if isinstance(box, slice) else box, what, len(shape))
    spans = []
    for entry, length in zip(slices, shape, strict=True):
        if not isinstance(entry, slice):
            raise TypeError(f"{what} must be made of slices, but has {reprlib.repr(entry)}")
        try:
            start, stop, step = entry.indices(length)
        except TypeError:
            raise TypeError(f"{what} must have integer bounds, but has {entry}") from None
        if step != 1:
            raise ValueError(f"{what} must have no step, but has {entry}; see BlockCyclic")
        spans.append(Span(start, max(start, stop)))
    return tuple(spans)


def _as_written(part: Spans | None) -> str:
    if part is None:
        return "None"
    slices = ", ".join(f"slice({span.start}, {span.stop})" for span in part)
    return f"({slices},)" if len(part) == 1 else f"({slices})"
