"""One axis of a layout: the indices that a part owns, and the ways to divide an axis."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rmacore._memory.forms import Int64s


class Span(NamedTuple):
    """Indices from ``start`` and below ``stop``: ``block`` adjacent ones in every ``period``."""

    start: int
    stop: int
    block: int = 1
    period: int = 1

    @property
    def is_interval(self) -> bool:
        return self.block == self.period

    @property
    def size(self) -> int:
        return self.position(self.stop)

    def position(self, index: int) -> int:
        """How many of these indices lie below ``index``: its place in the owner's array."""
        periods, rest = divmod(index - self.start, self.period)
        return periods * self.block + min(rest, self.block)

    def indices(self) -> Int64s:
        return self.indices_at(np.arange(self.size, dtype=np.int64))

    def indices_at(self, positions: Int64s) -> Int64s:
        return self.start + positions // self.block * self.period + positions % self.block

    def positions_of(self, indices: Int64s) -> Int64s:
        """The reverse, for indices that it has."""
        offsets = indices - self.start
        return offsets // self.period * self.block + offsets % self.period


class CutAxis:
    """An axis cut into one interval per part: of the sizes in ``counts``, or else evenly."""

    def __init__(self, length: int, parts: int, counts: Sequence[int] | None = None) -> None:
        self.length = length
        self.parts = parts
        self._small, self._larger_parts = divmod(length, parts)
        is_even = counts is None or all(
            count == self._small + (part < self._larger_parts) for part, count in enumerate(counts)
        )
        self.counts = None if counts is None or is_even else tuple(counts)
        self._bounds = None if self.counts is None else [0, *accumulate(self.counts)]

    def span(self, part: int) -> Span:
        return Span(self._bound(part), self._bound(part + 1))

    def parts_at(self, indices: Int64s) -> Int64s:
        """The part that owns each index."""
        if self._bounds is not None:
            return np.searchsorted(self._bounds, indices, side="right").astype(np.int64) - 1
        among_small = (indices - self._larger_parts) // max(self._small, 1)
        among_larger = indices // (self._small + 1)
        return np.where(among_larger < self._larger_parts, among_larger, among_small)

    def parts_between(self, start: int, stop: int) -> Iterable[int]:
        """The parts that own an index from ``start`` and below ``stop``."""
        while start < stop:
            part = self._part_at(start)
            yield part
            start = self._bound(part + 1)

    def parts_touching(self, start: int, stop: int) -> Iterable[int]:
        """The parts, empty ones too, that begin by ``stop`` and do not end before ``start``."""
        first = bisect_left(range(1, self.parts + 1), start, key=self._bound)
        return range(first, bisect_right(range(self.parts), stop, key=self._bound))

    def cuts(self) -> Iterable[int]:
        """Where each stretch of one owner ends, in order."""
        return (self._bound(part + 1) for part in self.parts_between(0, self.length))

    def _bound(self, part: int) -> int:
        if self._bounds is not None:
            return self._bounds[part]
        return part * self._small + min(part, self._larger_parts)

    def _part_at(self, index: int) -> int:
        if self._bounds is not None:
            return bisect_right(self._bounds, index) - 1
        part = index // (self._small + 1)
        return part if part < self._larger_parts else (index - self._larger_parts) // self._small


class DealtAxis:
    """An axis dealt out to the parts in turn, ``block`` indices at a time."""

    def __init__(self, length: int, parts: int, block: int) -> None:
        self.length = length
        self.parts = parts
        # Give a single part the whole axis in one piece, whatever the block.
        self._block = block if parts > 1 else max(length, 1)

    def span(self, part: int) -> Span:
        start, period = min(part * self._block, self.length), self.parts * self._block
        if start + period >= self.length:
            return Span(start, min(start + self._block, self.length))
        return Span(start, self.length, self._block, period)

    def parts_at(self, indices: Int64s) -> Int64s:
        """The part that owns each index."""
        return indices // self._block % self.parts

    def parts_between(self, start: int, stop: int) -> Iterable[int]:
        """The parts that own an index from ``start`` and below ``stop``, which is greater."""
        blocks = range(start // self._block, (stop - 1) // self._block + 1)
        return (block % self.parts for block in blocks[: self.parts])

    def cuts(self) -> Iterable[int]:
        """Where each stretch of one owner ends, in order."""
        starts = range(0, self.length, self._block)
        return (min(start + self._block, self.length) for start in starts)
