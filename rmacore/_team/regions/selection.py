"""Which bytes a region names: NumPy's indexing, done on addresses instead of values."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from rmacore._datatypes import Datatype
from rmacore._datatypes.elements import element_form
from rmacore._datatypes.signature import Signature
from rmacore._memory.arrays import on_host
from rmacore._memory.forms import EMPTY, Form, Int64s

_MAX_AXES = 64


@dataclass(eq=False)
class Selection:
    """Element ``i`` lies at ``offset + dot(i, strides) + sum(table[i] for table in tables)``.

    A table has the selection's number of axes, with length 1 where it does not vary. So an axis
    that no integer array has touched stays a stride.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype[Any]
    tables: tuple[Int64s, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def signature(self) -> Signature:
        return Signature.of(self.dtype).repeated(self.size)

    @cached_property
    def form(self) -> Form:
        """The elements in row-major order, without the gaps between their fields."""
        if not self.size:
            return EMPTY
        spans = [(np.flatnonzero(np.array(table.shape) > 1), table) for table in self.tables]
        constant = sum(table.item() for axes, table in spans if not axes.size)
        spans = [(axes, table) for axes, table in spans if axes.size]
        form, end = element_form(self.dtype).shifted(self.offset + constant), len(self.shape)
        while end:
            # The fewest last axes that no table reaches out of.
            first = end - 1
            while outer := [axes[0] for axes, _ in spans if axes[0] < first <= axes[-1]]:
                first = min(outer)
            tables = [table for axes, table in spans if first <= axes[0] < end]
            if tables:
                form = form.placed(self._offsets(range(first, end), tables))
            else:
                form = form.repeated(self.shape[first], self.strides[first])
            end = first
        return form

    def _offsets(self, axes: range, tables: list[Int64s]) -> Int64s:
        total = np.zeros([n if axis in axes else 1 for axis, n in enumerate(self.shape)], np.int64)
        for table in tables:
            total += table
        for axis in axes:
            if self.strides[axis]:
                steps = np.arange(self.shape[axis]) * self.strides[axis]
                total += steps.reshape(-1, *[1] * (total.ndim - 1 - axis))
        return total

    def broadcast(self, shape: tuple[int, ...]) -> Selection | None:
        """As the right side of an assignment to that shape; None if it does not fit."""
        if self.shape == shape:
            return self
        extra = len(self.shape) - len(shape)
        if extra > 0 and math.prod(self.shape[:extra]) != 1:
            return None
        added, kept = (1,) * -extra, slice(max(extra, 0), None)
        lengths, steps = added + self.shape[kept], added + self.strides[kept]
        if any(have not in (1, want) for have, want in zip(lengths, shape, strict=True)):
            return None
        strides = tuple(0 if n == 1 else step for n, step in zip(lengths, steps, strict=True))
        tables = tuple(table.reshape(added + table.shape[kept]) for table in self.tables)
        return Selection(shape, strides, self.offset, self.dtype, tables)

    def indexed(self, index: Any) -> Selection:
        """What ``array[index]`` selects. Raises what NumPy would."""
        if _names_fields(index) and self.dtype.names is not None:
            return self._fields(index)
        items = [index_item(item) for item in (index if isinstance(index, tuple) else (index,))]
        named = sum(_axes_named(item) for item in items)
        ellipses = sum(item is ... for item in items)
        if ellipses > 1:
            raise IndexError("an index can have only one ellipsis ('...')")
        if named > len(self.shape):
            raise IndexError(f"too many indices: {named} for a region of shape {self.shape}")
        indexing = _Indexing(self)
        for item in items if ellipses else [*items, ...]:
            indexing.take(item, len(self.shape) - named)
        selection = indexing.result()
        if len(selection.shape) > _MAX_AXES:
            raise IndexError(f"a region has at most {_MAX_AXES} axes, not {len(selection.shape)}")
        return selection

    def _fields(self, index: Any) -> Selection:
        sample = np.empty(1, self.dtype)[index]
        assert self.dtype.fields is not None
        offset = self.dtype.fields[index][1] if isinstance(index, str) else 0
        shape, strides = self.shape + sample.shape[1:], self.strides + sample.strides[1:]
        tables = tuple(table[(..., *[None] * (sample.ndim - 1))] for table in self.tables)
        return Selection(shape, strides, self.offset + offset, sample.dtype, tables)


@dataclass(eq=False)
class TypedSelection:
    """What ``typed`` selects: values in sequence, with no shape to agree on."""

    form: Form
    signature: Signature
    datatype: Datatype

    @property
    def dtype(self) -> np.dtype[Any]:
        """Mixed values are read as packed bytes."""
        return np.dtype(np.uint8) if self.signature.only is None else self.signature.only

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.form.nbytes // self.dtype.itemsize,)


AnySelection: TypeAlias = Selection | TypedSelection


class _Indexing:
    """Takes an index's items from left to right. Arrays keep their axes until the end."""

    def __init__(self, selection: Selection) -> None:
        self._from = selection
        self._axis = 0
        self._offset = selection.offset
        self._shape: list[int] = []
        self._strides: list[int] = []
        self._basic: list[Any] = []
        self._arrays: dict[int, tuple[Any, int]] = {}  # by new axis, with the old one
        # For each unbroken group of arrays and integers, how many other axes come before it.
        self._groups: list[int] = []
        self._in_group = False

    def take(self, item: Any, ellipsis_axes: int) -> None:
        advanced = isinstance(item, int | np.ndarray)
        if advanced and not self._in_group:
            self._groups.append(len(self._shape) - len(self._arrays))
        self._in_group = advanced
        if item is None:
            self._add_axis(1, 0, None)
        elif item is ...:
            for _ in range(ellipsis_axes):
                self._slice(slice(None))
        elif isinstance(item, slice):
            self._slice(item)
        elif isinstance(item, int):
            self._integer(item)
        elif item.dtype.kind != "b":
            self._array(item)
        else:
            self._mask(item)

    def result(self) -> Selection:
        shape, strides = tuple(self._shape), tuple(self._strides)
        empty = 0 in self._from.shape or 0 in shape
        tables = () if empty else tuple(map(self._cut_table, self._from.tables))
        if not self._arrays:
            return Selection(shape, strides, self._offset, self._from.dtype, tables)

        block, arrays = self._checked_arrays()
        rest = [axis for axis in range(len(shape)) if axis not in arrays]
        at = self._groups[0] if len(self._groups) == 1 else 0
        made = [array[(..., *[None] * len(rest))] * strides[axis] for axis, array in arrays.items()]
        for table in tables if all(block) else ():
            corner = np.zeros([1] * len(block), np.intp)
            picks = [array if table.shape[axis] > 1 else corner for axis, array in arrays.items()]
            made.append(table.transpose(*arrays, *rest)[tuple(picks)])

        def placed(values: tuple[int, ...], inserted: tuple[int, ...]) -> tuple[int, ...]:
            kept = tuple(values[axis] for axis in rest)
            return kept[:at] + inserted + kept[at:]

        axes = range(len(block))
        tables = tuple(np.moveaxis(table, axes, [at + axis for axis in axes]) for table in made)
        shape, strides = placed(shape, block), placed(strides, (0,) * len(block))
        return Selection(shape, strides, self._offset, self._from.dtype, tables)

    def _add_axis(self, length: int, stride: int, item: slice | None) -> None:
        self._shape.append(length)
        self._strides.append(stride)
        self._basic.append(item)

    def _next_axis(self) -> tuple[int, int]:
        self._axis += 1
        return self._from.shape[self._axis - 1], self._from.strides[self._axis - 1]

    def _slice(self, item: slice) -> None:
        length, stride = self._next_axis()
        kept = range(length)[item]
        self._offset += kept.start * stride if kept else 0
        self._add_axis(len(kept), kept.step * stride if len(kept) > 1 else stride, item)

    def _integer(self, position: int) -> None:
        length, stride = self._next_axis()
        _check_bounds(position, position, self._axis - 1, length)
        self._offset += position % length * stride
        self._basic.append(position)

    def _array(self, positions: Any) -> None:
        self._arrays[len(self._shape)] = positions, self._axis
        self._slice(slice(None))

    def _mask(self, mask: Any) -> None:
        if not mask.ndim:
            self._arrays[len(self._shape)] = np.zeros(int(mask), np.intp), self._axis
            self._add_axis(1, 0, None)
            return
        covered = self._from.shape[self._axis : self._axis + mask.ndim]
        if any(have not in (0, want) for have, want in zip(mask.shape, covered, strict=True)):
            raise IndexError(f"a mask of shape {mask.shape} does not match axes of shape {covered}")
        for positions in mask.nonzero():
            self._array(positions)

    def _cut_table(self, table: Int64s) -> Int64s:
        lengths = iter(table.shape)
        items = [
            item if item is None or next(lengths) > 1 else 0 if isinstance(item, int) else slice(1)
            for item in self._basic
        ]
        return table[(*items, ...)]  # type: ignore[no-any-return,unused-ignore]

    def _checked_arrays(self) -> tuple[tuple[int, ...], dict[int, Any]]:
        """Their common shape, and each with that many axes and no negative position."""
        shapes = [positions.shape for positions, _ in self._arrays.values()]
        try:
            block = np.broadcast_shapes(*shapes)
        except ValueError:
            raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None
        arrays = {}
        for axis, (positions, old_axis) in self._arrays.items():
            length = self._shape[axis]
            if all(block):
                _check_bounds(int(positions.min()), int(positions.max()), old_axis, length)
            positions = positions.astype(np.int64)
            positions[positions < 0] += length
            arrays[axis] = positions[(None,) * (len(block) - positions.ndim)]
        return block, arrays


def _check_bounds(least: int, greatest: int, axis: int, length: int) -> None:
    if least < -length or greatest >= length:
        wrong = least if least < -length else greatest
        raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {length}")


def _names_fields(index: Any) -> bool:
    if isinstance(index, list):
        return bool(index) and all(isinstance(name, str) for name in index)
    return isinstance(index, str)


def index_item(item: Any) -> Any:
    """None, an ellipsis, a slice, an int, or an array of integers or booleans."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    item = on_host(item)
    if not isinstance(item, bool | np.bool_ | np.ndarray) and not getattr(item, "ndim", 0):
        try:
            return operator.index(item)
        except TypeError:
            pass
    array = np.asarray(item)
    if not array.size and not isinstance(item, np.ndarray) and array.dtype.kind == "f":
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        given = f"an array of {array.dtype}" if array.ndim else repr(item)
        raise IndexError(
            "an index is made of integers, slices, '...', None, and integer or boolean arrays, "
            f"or names fields of a structured dtype; not {given}"
        )
    return int(array) if not array.ndim and array.dtype.kind != "b" else array


def _axes_named(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype.kind == "b":
        return item.ndim
    return int(item is not None and item is not ...)
