"""The layouts that divide each axis by itself, and give each place of the grid to a rank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from rmacore._errors.pickles import public
from rmacore._layouts.arguments import (
    Integers,
    Widths,
    abridged,
    integer_array,
    integer_per_axis,
    integers,
    is_sequence,
    one_per_axis,
    rank_number,
    truth_per_axis,
    widths_per_axis,
)
from rmacore._layouts.axes import CutAxis, DealtAxis
from rmacore._layouts.base import Layout, Spans
from rmacore._memory.forms import Int64s


class GridLayout(Layout):
    """A grid of places, each of which has one part of every axis."""

    _axes: Sequence[CutAxis | DealtAxis]

    def __init__(self, shape: Integers, grid: Integers, ranks: ArrayLike | None) -> None:
        super().__init__(shape)
        self._grid = one_per_axis(integers(grid, "grid", 1), "grid", len(self._shape))
        self._place_count = math.prod(self._grid)
        self._ranks = None if ranks is None else _checked_ranks(ranks, self._grid)
        self._places = {rank: place for place, rank in enumerate(self._ranks or ())}

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of parts on each axis."""
        return self._grid

    @property
    def ranks(self) -> tuple[int, ...]:
        """The rank at each place of the grid, in row-major order."""
        return self._ranks or tuple(range(self._place_count))

    def _coordinates(self, rank: int) -> tuple[int, ...] | None:
        place = rank if self._ranks is None else self._places.get(rank)
        if place is None or place >= self._place_count:
            return None
        backwards = []
        for parts in reversed(self._grid):
            place, coordinate = divmod(place, parts)
            backwards.append(coordinate)
        return tuple(reversed(backwards))

    def _rank_at(self, coordinates: Iterable[int]) -> int:
        place = 0
        for coordinate, parts in zip(coordinates, self._grid, strict=True):
            place = place * parts + coordinate
        return place if self._ranks is None else self._ranks[place]

    def _ranks_needed(self) -> int:
        return self._place_count if self._ranks is None else max(self._ranks) + 1

    def _part(self, rank: int) -> Spans | None:
        coordinates = self._coordinates(rank)
        if coordinates is None:
            return None
        return tuple(axis.span(part) for axis, part in zip(self._axes, coordinates, strict=True))

    def _owners(self, indices: Sequence[Int64s]) -> Int64s:
        places = np.zeros((), np.int64)
        for axis, index in zip(self._axes, indices, strict=True):
            places = places * axis.parts + axis.parts_at(index)
        return places if self._ranks is None else np.array(self._ranks, np.int64)[places]

    def _holders(self, index: Sequence[int]) -> Sequence[int]:
        pairs = zip(self._axes, index, strict=True)
        return [self._rank_at(min(axis.parts_between(at, at + 1)) for axis, at in pairs)]

    def _cuts(self, axis: int) -> Iterable[int]:
        return self._axes[axis].cuts()

    def _ranks_as_argument(self) -> str:
        return "" if self._ranks is None else f", ranks={abridged(self._ranks)}"


@public
class Block(GridLayout):
    """Slabs and pencils: each rank has one interval of every axis.

    Args:
        shape: of the global array.
        grid: the number of parts on each axis, which is split as ``numpy.array_split`` does.
        counts: for each axis, the sizes of its parts outright, or None.
        ranks: the rank at each place of the grid, in row-major order; by default 0, 1, 2...
            Other ranks own nothing.

    Raises:
        TypeError: a size or a rank is not an integer.
        ValueError: the arguments do not fit each other, or a rank is named twice.
    """

    _axes: Sequence[CutAxis]

    def __init__(
        self,
        shape: Integers,
        grid: Integers,
        *,
        counts: Sequence[Integers | None] | None = None,
        ranks: ArrayLike | None = None,
    ) -> None:
        super().__init__(shape, grid, ranks)
        ndim = len(self._shape)
        given = (None,) * ndim if counts is None else one_per_axis(counts, "counts", ndim)
        self._axes = [
            CutAxis(length, parts, _checked_counts(given[axis], axis, length, parts))
            for axis, (length, parts) in enumerate(zip(self._shape, self._grid, strict=True))
        ]

    @property
    def counts(self) -> tuple[tuple[int, ...], ...]:
        """The sizes of the parts of each axis."""
        return tuple(
            tuple(axis.span(part).size for part in range(axis.parts)) for axis in self._axes
        )

    def slices(self, rank: SupportsIndex) -> tuple[slice, ...]:
        """A rank's part as an index: it is ``whole[layout.slices(rank)]``."""
        return tuple(slice(span.start, span.stop) for span in self._spans(rank))

    def interior(self, rank: SupportsIndex, halo: Widths) -> tuple[slice, ...]:
        """The cells that a rank owns, as an index of its array of ``local_shape(rank, halo)``."""
        padded = zip(
            widths_per_axis(halo, "halo", len(self._shape)), self._spans(rank), strict=True
        )
        return tuple(slice(low, low + span.size) for (low, _), span in padded)

    def coords(self, rank: SupportsIndex) -> tuple[int, ...] | None:
        """A rank's place in the grid, or None if it has none."""
        return self._coordinates(rank_number(rank))

    def neighbor(
        self, rank: SupportsIndex, offset: Integers, periodic: bool | Sequence[bool] = False
    ) -> int | None:
        """The rank that is ``offset`` places away on each axis, whether or not its part is empty.

        It is None beyond an edge that is not ``periodic``, and for a rank that has no place.
        """
        ndim, own = len(self._grid), self.coords(rank)
        steps = one_per_axis(integers(offset, "offset"), "offset", ndim)
        wraps = truth_per_axis(periodic, "periodic", ndim)
        if own is None:
            return None
        place = []
        for at, step, parts, wrap in zip(own, steps, self._grid, wraps, strict=True):
            if not wrap and not 0 <= at + step < parts:
                return None
            place.append((at + step) % parts)
        return self._rank_at(place)

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        counts = [axis.counts for axis in self._axes]
        named = {"counts": counts if any(counts) else None, "ranks": self._ranks}
        return (self._shape, self._grid), named

    def _key(self) -> tuple[Any, ...]:
        counts = tuple(axis.counts for axis in self._axes)
        return "Block", self._shape, self._grid, counts, self._ranks

    def __repr__(self) -> str:
        counts = ""
        if any(axis.counts for axis in self._axes):
            lists = (abridged(axis.counts) if axis.counts else "None" for axis in self._axes)
            counts = f", counts=[{', '.join(lists)}]"
        return f"Block({self._shape}, {self._grid}{counts}{self._ranks_as_argument()})"


@public
class BlockCyclic(GridLayout):
    """ScaLAPACK's distribution, in any number of dimensions: blocks are dealt out in turn.

    Args:
        shape: of the global array.
        grid: the number of parts on each axis.
        block: the length of a block, on all axes or on each.
        ranks: the rank at each place of the grid, in row-major order; by default 0, 1, 2...
            Other ranks own nothing.

    Raises:
        TypeError: a size or a rank is not an integer.
        ValueError: the arguments do not fit each other, or a rank is named twice.
    """

    def __init__(
        self, shape: Integers, grid: Integers, block: Integers, *, ranks: ArrayLike | None = None
    ) -> None:
        super().__init__(shape, grid, ranks)
        self._block = integer_per_axis(block, "block", len(self._shape), 1)
        self._axes = list(map(DealtAxis, self._shape, self._grid, self._block))

    @property
    def block(self) -> tuple[int, ...]:
        """The length of a block on each axis."""
        return self._block

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self._shape, self._grid, self._block), {"ranks": self._ranks}

    def _key(self) -> tuple[Any, ...]:
        return "BlockCyclic", self._shape, self._grid, self._block, self._ranks

    def __repr__(self) -> str:
        return f"BlockCyclic({self._shape}, {self._grid}, {self._block}{self._ranks_as_argument()})"


def _checked_counts(counts: Any, axis: int, length: int, parts: int) -> tuple[int, ...] | None:
    if counts is None:
        return None
    if not is_sequence(counts):
        raise TypeError(f"counts[{axis}] must be a sequence of sizes or None, not {counts!r}")
    sizes = integers(counts, f"counts[{axis}]", 0)
    if len(sizes) != parts:
        raise ValueError(f"counts[{axis}] has {len(sizes)} sizes, but grid[{axis}] is {parts}")
    if sum(sizes) != length:
        raise ValueError(f"counts[{axis}] adds up to {sum(sizes)}, but shape[{axis}] is {length}")
    return sizes


def _checked_ranks(ranks: ArrayLike, grid: tuple[int, ...]) -> tuple[int, ...] | None:
    """``ranks`` as a flat tuple, or None if they are the default."""
    array, places = integer_array(ranks, "ranks"), math.prod(grid)
    if array.shape not in ((places,), grid):
        raise ValueError(
            f"ranks must name one rank for each of the {places} places of the grid {grid}, "
            f"but has shape {array.shape}"
        )
    if array.min() < 0:
        raise ValueError(f"ranks must not be negative, but has {array.min()}")
    distinct, times = np.unique(array, return_counts=True)
    if distinct.size < places:
        raise ValueError(f"ranks names rank {distinct[times > 1][0]} more than once")
    flat = tuple(array.reshape(-1).tolist())
    return None if flat == tuple(range(places)) else flat
