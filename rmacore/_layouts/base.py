"""What every layout can do."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from rmacore._errors.pickles import public
from rmacore._layouts.arguments import (
    Integers,
    Widths,
    integer_array,
    integers,
    rank_number,
    widths_per_axis,
)
from rmacore._layouts.axes import Span
from rmacore._layouts.pictures import layout_svg
from rmacore._memory.forms import Int64s

Spans: TypeAlias = tuple[Span, ...]
"""What a rank owns: the product of one span per axis."""


@public
class Layout(ABC):
    """Which rank owns which elements of a global array. It is immutable, and needs no team."""

    def __init__(self, shape: Integers) -> None:
        self._shape = integers(shape, "shape", 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the global array."""
        return self._shape

    def indices(self, rank: SupportsIndex) -> tuple[Int64s, ...]:
        """The global indices of a rank, per axis: its part is ``whole[np.ix_(*indices)]``."""
        return tuple(span.indices() for span in self._spans(rank))

    def local_shape(self, rank: SupportsIndex, halo: Widths = 0) -> tuple[int, ...]:
        """The shape of a rank's part, plus ``halo`` at both ends of each axis, empty or not.

        ``halo`` is one width, or has an entry per axis: a width, or a pair, low and high.
        """
        widths = widths_per_axis(halo, "halo", len(self._shape))
        spans = self._spans(rank)
        return tuple(span.size + sum(pair) for span, pair in zip(spans, widths, strict=True))

    @overload
    def owner(self, *indices: int) -> int: ...
    @overload
    def owner(self, *indices: ArrayLike) -> Int64s: ...
    def owner(self, *indices: ArrayLike) -> int | Int64s:
        """The rank that owns each element, given one index, or array of them, per axis.

        The indices are broadcast together, and negative ones count from the end. Where boxes
        overlap the result is the lowest rank, and where there is no box it is -1.

        Raises:
            IndexError: an index is out of bounds, or there is not one per axis.
            TypeError: an index is not an integer.
        """
        if len(indices) != len(self._shape):
            raise IndexError(
                f"owner() takes one index per axis, {len(self._shape)} in all, not {len(indices)}"
            )
        checked = [self._checked_index(index, axis) for axis, index in enumerate(indices)]
        owners = self._owners(np.broadcast_arrays(*checked))
        return owners if np.ndim(owners) else int(owners)

    def svg(self) -> str:
        """A picture of who owns what, as the text of an SVG file."""
        cuts = [self._cuts(axis) for axis in range(len(self._shape))]
        return layout_svg(repr(self), self._shape, cuts, self._holders)

    def _repr_svg_(self) -> str:
        return self.svg()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # An application's subclass may take other arguments, so it is pickled by its attributes.
        if "_arguments" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        positional, named = self._arguments()
        named = {name: value for name, value in named.items() if value is not None}
        added = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return partial(type(self), **named) if named else type(self), positional, added or None

    @cached_property
    def _fingerprint(self) -> str:
        """A short text that only equal layouts share, for ranks to compare."""
        text = repr(self)
        if "..." not in text:
            return text
        return f"{text} #{hashlib.blake2b(repr(self._key()).encode(), digest_size=8).hexdigest()}"

    def _spans(self, rank: SupportsIndex) -> Spans:
        return self._part(rank_number(rank)) or (Span(0, 0),) * len(self._shape)

    def _check_fits(self, size: int, what: str) -> None:
        if (needed := self._ranks_needed()) > size:
            raise ValueError(f"{what} needs {needed} ranks, but the team has {size}: {self}")

    def _owned(self, rank: int) -> Spans | None:
        """A rank's part, if it has any element."""
        part = self._part(rank)
        return part if part is not None and all(span.size for span in part) else None

    def _checked_index(self, index: ArrayLike, axis: int) -> Int64s:
        array, length = integer_array(index, "indices"), self._shape[axis]
        outside = (array < -length) | (array >= length)
        if outside.any():
            raise IndexError(
                f"index {array[outside][0]} is out of bounds for axis {axis} with size {length}"
            )
        return np.where(array < 0, array + length, array)

    @abstractmethod
    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments that construct an equal layout."""

    @abstractmethod
    def _key(self) -> tuple[Any, ...]:
        """The value of the layout, in plain tuples."""

    @abstractmethod
    def _ranks_needed(self) -> int:
        """The size of the smallest team that has all of its ranks."""

    @abstractmethod
    def _part(self, rank: int) -> Spans | None:
        """A rank's part, which may be empty, or None if the layout gives it no place."""

    @abstractmethod
    def _owners(self, indices: Sequence[Int64s]) -> Int64s:
        """``owner``, for indices of one shape that are in bounds and not negative."""

    @abstractmethod
    def _holders(self, index: Sequence[int]) -> Sequence[int]:
        """Every rank that has one element."""

    @abstractmethod
    def _cuts(self, axis: int) -> Iterable[int]:
        """The ends, in order, of the stretches of an axis within which no owner changes."""
