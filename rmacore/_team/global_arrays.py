"""A window seen as one global array. Each access is split into regions of the owners' parts."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from rmacore._errors import checks
from rmacore._layouts import Boxes, Layout
from rmacore._layouts.arguments import Widths, integer_array, widths_per_axis
from rmacore._memory import overlap
from rmacore._planners.patches import PatchPiece, listed_pieces, sliced_pieces
from rmacore._team.regions import operands
from rmacore._team.regions.region import Region
from rmacore._team.regions.selection import Selection, index_item
from rmacore._team.regions.view import View
from rmacore._team.windows import Window
from rmacore.api import Local, Reduction
from rmacore.toolkit._memory import reduction_code


def global_array(window: Window, layout: Layout, halo: Widths = 0) -> GlobalArray:
    """The window as one array, of which each rank's part is its share of ``layout``.

    It is not collective, and moves nothing.

    Args:
        window: of shape ``layout.local_shape(rank, halo)`` on each rank that owns anything, with
            the same further axes after those.
        halo: the ghost cells around each part, which the global array leaves out.

    Raises:
        ValueError: the window does not fit the layout on some rank.
    """
    return GlobalArray(window, layout, halo)


class GlobalArray:
    """From :func:`global_array`. Index it, and ``get``, ``put`` or ``accumulate`` as on a region.

    An index is made of integers, slices and ``...``, or begins with an integer array for each axis
    of the layout. Owners take no part, and writes complete at ``flush()`` or ``barrier()``. Where
    the layout replicates, a put reaches every copy, a get reads ``layout.owner``, and
    ``accumulate`` is a ``ValueError``. So is an element that no rank holds.
    """

    def __init__(self, window: Window, layout: Layout, halo: Widths) -> None:
        if not isinstance(window, Window):
            raise TypeError(f"a global array needs a Window, not {type(window).__name__}")
        if not isinstance(layout, Layout):
            raise TypeError(f"the layout must be a Layout, not {type(layout).__name__}")
        window._check_open()
        layout._check_fits(window._group.size, "the layout")
        widths = widths_per_axis(halo, "halo", len(layout.shape))
        self._window, self._layout = window, layout
        self._past_ghosts = (*(slice(low, None) for low, _ in widths), ...)
        shape = layout.shape + _trailing_axes(window, layout, widths)
        # It has no memory, and serves to index and to check operands exactly as a region does.
        self._outline = Selection(shape, (0,) * len(shape), 0, window.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The layout's shape, and then any further axes of the window."""
        return self._outline.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The window's dtype."""
        return self._outline.dtype

    def __getitem__(self, index: Any) -> Patch:
        self._window._check_open()
        items = list(map(_checked_item, index if isinstance(index, tuple) else (index,)))
        shape = self._outline.indexed(tuple(items)).shape
        ndim, layout = len(self._layout.shape), self._layout
        at = next((at for at, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = [slice(None)] * (len(self.shape) - len(items) + (at < len(items)))
        leading, trailing = items[:ndim], tuple(items[ndim:])
        arrays = [isinstance(item, np.ndarray) for item in items]
        if any(arrays[ndim:]) or (any(arrays) and any(isinstance(i, slice) for i in leading)):
            raise IndexError(
                f"a global array takes an integer array for each of its layout's {ndim} axes, or "
                "for none, and only integers and slices after them; numpy.ix_ makes such arrays"
            )
        if any(arrays):
            block = np.broadcast_arrays(*leading)
            count = block[0].size
            indices = [each % n for each, n in zip(block, layout.shape, strict=True)]
            return Patch(self, shape, count, (), trailing, partial(listed_pieces, layout, indices))
        wanted: list[range] = []
        arranging: list[slice | None] = []
        for item, length in zip(leading, layout.shape, strict=True):
            if isinstance(item, int):
                wanted.append(range(item % length, item % length + 1))
                arranging.append(None)
            else:
                direction = np.s_[::-1] if item.indices(length)[2] < 0 else np.s_[:]
                wanted.append(range(length)[item][direction])
                arranging.append(direction)
        count, split = math.prod(map(len, wanted)), partial(sliced_pieces, layout, wanted)
        return Patch(self, shape, count, tuple(arranging), trailing, split)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a global array is not assigned to: write array[index].put(source)")

    def __iter__(self) -> NoReturn:
        raise TypeError("a global array cannot be iterated: array[...].get() reads it")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a global array is in many places: array[...].get() reads it")

    def __repr__(self) -> str:
        return f"<rmacore.GlobalArray {self.shape} of {self.dtype}, as {self._layout}>"


class Patch:
    """Elements of a global array. They are found once, so keep one that is used often."""

    def __init__(
        self,
        array: GlobalArray,
        shape: tuple[int, ...],
        count: int,
        arranging: tuple[slice | None, ...],
        trailing: tuple[int | slice, ...],
        split: Callable[[bool], Iterator[PatchPiece]],
    ) -> None:
        """``count`` is of the layout's elements. ``split(copies)`` gives their pieces, in terms of
        an operand that has been indexed by ``arranging``."""
        self._window, self._arranging = array._window, (*arranging, ...)
        self._outline = Selection(shape, (0,) * len(shape), 0, array.dtype)
        interior = (*array._past_ghosts, *trailing)

        def placed(pieces: Sequence[PatchPiece]) -> list[tuple[Region, Any]]:
            at = self._window.at
            return [(at(p.rank)[interior][*p.in_part, ...], (*p.in_patch, ...)) for p in pieces]

        # A slice of the further axes may leave nothing, wherever the rest points.
        owned = list(split(False)) if all(shape) else []
        if all(shape) and (missing := count - sum(piece.size for piece in owned)):
            raise ValueError(f"no rank holds {missing} of these elements in {array._layout}")
        self._is_sliced = all(type(each) is slice for piece in owned for each in piece.in_patch)
        self._owned = self._copies = placed(owned)
        if owned and isinstance(array._layout, Boxes):
            copies = list(split(True))
            if sum(piece.size for piece in copies) > count:
                self._copies = placed(copies)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that ``get()`` gives."""
        return self._outline.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that ``get()`` gives."""
        return self._outline.dtype

    def get(self, out: Any = None) -> Any:
        """Reads the elements into ``out``, or into a new ``team.xp`` array, and returns that."""
        self._window._check_open()
        result = self._empty() if out is None else out
        target = operands.out_bytes(result, self._outline)
        side = operands.local_side(result, "out")
        assert side is not None
        is_direct = self._is_direct(side, target)
        if not is_direct:
            side = self._aside()
        # NumPy's views take the native way, but its index arrays would make copies.
        has_views = is_direct and self._is_sliced and type(result) is np.ndarray
        arranged = result[self._arranging] if has_views else self._arranged(side)
        for region, place in self._owned:
            region.get(arranged[place])
        if not is_direct:
            self._window._group.transport.copy(operands.out_bytes(side, self._outline), target)
        is_scalar = out is None and isinstance(result, np.ndarray) and not result.ndim
        return result[()] if is_scalar else result

    def put(self, source: Any) -> None:
        """Overwrites the elements, and every copy of them. ``source`` broadcasts."""
        arranged = self._source(source)
        for region, _ in self._copies:
            region._check_writable("the target")
        for region, place in self._copies:
            region.put(arranged[place])

    def accumulate(self, source: Any, op: checks.Op = "sum") -> None:
        """Combines ``source`` into each element atomically, as often as the index names it."""
        reduction_code(Reduction(checks.op(op), self.dtype))
        if self._copies is not self._owned:
            raise ValueError(
                "cannot accumulate where the layout replicates, since the copies could come to "
                "differ: put the result, or reduce with plan_reshard(op=...)"
            )
        arranged = self._source(source)
        for region, place in self._owned:
            region.accumulate(arranged[place], op)

    def _source(self, source: Any) -> Region:
        self._window._check_open()
        side, data = operands.source_side(source, self._outline)
        if not self._is_direct(side, data):
            side = self._aside()
            self._window._group.transport.copy(data, operands.out_bytes(side, self._outline))
        return self._arranged(side)

    def _is_direct(self, side: View, data: Local) -> bool:
        """Whether it can go piece by piece: it has a shape, and no piece can overwrite it."""
        operands.check_reachable(self._window._group, data)
        own = self._window._own_region()
        return isinstance(side._selection(), Selection) and not overlap.may_overlap(
            data, own._storage.local(own._selection().form)
        )

    def _arranged(self, side: View) -> Region:
        selection = side._selection()
        assert isinstance(selection, Selection)
        fitted = selection.broadcast(self.shape)
        assert fitted is not None
        region: Region = Region._make(side._storage, fitted, side._distinct and fitted is selection)
        return region[self._arranging]

    def _empty(self) -> Any:
        return self._window._group.transport.empty(self.shape, self.dtype)

    def _aside(self) -> View:
        side = operands.local_side(self._empty(), "a copy")
        assert side is not None
        return side

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("elements of a global array are places, not an array: get() reads them")

    def __bool__(self) -> NoReturn:
        raise TypeError("elements of a global array have no truth value: get() reads them")

    def __repr__(self) -> str:
        return f"<{self.shape} of {self.dtype} in a rmacore.GlobalArray>"


def _trailing_axes(window: Window, layout: Layout, widths: Widths) -> tuple[int, ...]:
    """The window's axes beyond the layout's. It checks the part of every rank."""
    ndim, first = len(layout.shape), None
    for rank in range(layout._ranks_needed()):
        if layout._owned(rank) is not None:
            shape, wanted = window._get_part(rank)[0], layout.local_shape(rank, widths)
            first = shape[ndim:] if first is None else first
            if shape != wanted + first:
                raise ValueError(
                    f"the window has shape {shape} on rank {rank}, but that rank's part of "
                    f"{layout} needs {wanted + first}, with its halo"
                )
    return window.shape[ndim:] if first is None else first


def _checked_item(item: Any) -> Any:
    """An integer, a slice, an ellipsis, or an array of integers in host memory."""
    if hasattr(item, "__cuda_array_interface__") and hasattr(item, "get"):
        item = item.get()
    checked = index_item(item)
    if checked is None or (isinstance(checked, np.ndarray) and checked.dtype.kind == "b"):
        raise IndexError(
            "a global array takes integers, slices, '...' and integer arrays, "
            f"not {reprlib.repr(item)}"
        )
    return integer_array(item, "an index") if isinstance(checked, np.ndarray) else checked
