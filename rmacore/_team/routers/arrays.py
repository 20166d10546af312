"""The arrays of a router's call: what their rows are, and how the engine gets to see them.

It takes *plain* arrays as they are: NumPy's, with the bytes of each row adjacent. The rows of any
other are copied by the transport, to or from a plain array or a contiguous one on the GPU.
"""

from __future__ import annotations

import functools
import hashlib
from typing import Any, TypeAlias

import numpy as np

from rmacore._memory import overlap
from rmacore._memory.forms import Form, Int64s
from rmacore._native import core
from rmacore._team.group import Group
from rmacore._team.regions import operands
from rmacore._team.regions.selection import Selection
from rmacore._team.regions.view import View
from rmacore._team.windows import Window, WindowIndex
from rmacore.api import Local, Segment
from rmacore.toolkit._memory import host_array

Arrays: TypeAlias = tuple[Any, ...]
_RowKind: TypeAlias = tuple[np.dtype[Any], tuple[int, ...]]

# As in ``RowLabel`` of _native/engine/router.h.
_HASH_BYTES, _TEXT_BYTES = 8, 88
# Larger copies have this share of rows to spare, so that growing is rare.
_HEADROOM = 1 / 4
_SEVERAL = (list, tuple)
_ONE_BYTE = Form.run(1)


class RowCopier:
    """Checks a call's arrays, and copies the rows of those that are not plain."""

    def __init__(self, group: Group, windows: WindowIndex, sees_windows: bool) -> None:
        """Unless ``sees_windows``, only the transport reads a window, as ``sim`` needs."""
        self._group, self._transport, self._windows = group, group.transport, windows
        self._on_gpu = not group.transport.capabilities.host_memory
        self.sees_windows = sees_windows

    def sources(
        self, given: Arrays, count: int, exact: bool, order: Int64s | None
    ) -> tuple[bytes, Arrays, Int64s | None]:
        """The rows' label, arrays for the engine, and the order in which it must take their rows.

        Each array has ``count`` rows or, unless ``exact``, more.
        """
        sides = [self._side(each, _name(given, n), count, exact) for n, each in enumerate(given)]
        label = _label(tuple((each.dtype, each.shape[1:]) for _, each in sides))
        views = tuple(self._as_plain(*side) for side in sides)
        if all(view is not None for view in views):
            return label, views, order
        rows = slice(count) if order is None else order
        return label, tuple(self._gather(*side, rows) for side in sides), None

    def as_array(self, obj: Any, what: str) -> Any:
        """A copy of an array that a put takes and NumPy does not. Anything else, as it is."""
        numpy_takes_it = hasattr(obj, "__array__") and not isinstance(obj, View | Window)
        side = None if numpy_takes_it else operands.local_side(obj, what)
        if side is None or not side._selection().shape:
            return obj
        return self._gather(*self._side(side, what, 0, False), slice(None))

    def check_in_place(self, given: Arrays) -> None:
        """Raises unless rows can migrate in these arrays."""
        for number, each in enumerate(given):
            if not isinstance(each, np.ndarray | self._transport.xp.ndarray):
                raise TypeError(
                    f"migrate takes NumPy or team.xp arrays, which it may have to enlarge, but "
                    f"{_name(given, number)} is a {type(each).__name__}"
                )
        places = []
        for number, each in enumerate(given):
            side, what = _whole(each), _name(given, number)
            side._check_writable(what)
            places.append(side._storage.local(side._selection().form))
            if self._windows.locate(places[-1], self._group.rank):
                raise ValueError(f"{what} lies in a window, which cannot grow: migrate a copy")
        if overlap.clash([], places):
            raise ValueError("the arrays overlap in memory, so their rows cannot move together")

    def has_part_of_window(self, arrays: Any) -> bool:
        """Whether one of the NumPy arrays among these lies in a window."""
        return any(map(self._is_in_window, as_arrays(arrays)))

    def copy(self, target: Any, rows: Int64s | slice, source: Any, source_rows: Any = ...) -> None:
        """``target[rows] = source[source_rows]``, whatever the dtype and wherever each lies."""
        place = _bytes_of(target, rows)
        if place.nbytes:
            self._transport.copy(_bytes_of(source, source_rows), place)

    def clear(self, array: Any, rows: Int64s | slice) -> None:
        zero = np.zeros((), array.dtype)
        if isinstance(array, np.ndarray):
            array[rows] = zero
        else:
            self.copy(array, rows, np.broadcast_to(zero, _select(array, rows).shape))

    def with_room(self, array: Any, count: int, needed: int) -> Any:
        """The array if it has ``needed`` rows, and else a larger one with its first ``count``."""
        if len(array) >= needed:
            return array
        shape = (needed + int(_HEADROOM * needed), *array.shape[1:])
        if isinstance(array, np.ndarray):
            larger = np.zeros_like(array, order="C", shape=shape)
            larger[:count] = array[:count]
            return larger
        larger = self._transport.empty(shape, array.dtype)
        self.copy(larger, slice(count), array, slice(count))
        self.clear(larger, slice(count, None))
        return larger

    def _is_in_window(self, array: Any) -> bool:
        owner = array.base if type(array) is np.ndarray else None
        if owner is None or (type(owner) is np.ndarray and owner.base is None):
            return False
        first_byte = Local(_ONE_BYTE, core.address_of(array), array)
        return bool(array.size) and self._windows.locate(first_byte, self._group.rank) is not None

    def _side(self, obj: Any, what: str, count: int, exact: bool) -> tuple[View, Selection]:
        side = operands.local_side(obj, what)
        if side is None and hasattr(obj, "__array__"):
            side = operands.local_side(np.asanyarray(obj), what)
        if side is None:
            raise TypeError(
                f"{what} must be an array, not {type(obj).__name__}; a list stands for several "
                "arrays whose rows travel together"
            )
        selection = side._resolved()
        if not isinstance(selection, Selection):
            raise TypeError(f"{what} is a typed region, which has no rows")
        if not selection.shape:
            raise ValueError(f"{what} has no axis: its first one must count the rows")
        operands.check_reachable(self._group, side._storage.local(selection.form))
        if exact and selection.shape[0] != count:
            raise ValueError(
                f"{what} has {selection.shape[0]} rows, but a reply needs one for each of the "
                f"{count} received"
            )
        if selection.shape[0] < count:
            raise ValueError(
                f"{what} has {selection.shape[0]} rows, but dest_ranks has {count} entries"
            )
        return side, selection

    def _as_plain(self, side: View, selection: Selection) -> Any:
        """A NumPy view of contiguous host memory, such as a tensor's, or None."""
        form, dtype = selection.form, selection.dtype
        place = side._storage.local(form)
        if self._on_gpu or not _is_contiguous(selection):
            return None
        if not self.sees_windows and self._windows.locate(place, self._group.rank):
            return None
        memory = Segment(0, place.address + form.offset, form.nbytes, place.owner)
        return host_array(memory, selection.shape, dtype, "C") if form.nbytes else None

    def _gather(self, side: View, selection: Selection, rows: Int64s | slice) -> Any:
        chosen = selection.indexed(rows)
        gathered = self._transport.empty(chosen.shape, chosen.dtype)
        if chosen.form.nbytes:
            self._transport.copy(side._storage.local(chosen.form), _bytes_of(gathered, ...))
        return gathered


def as_arrays(given: Any) -> Arrays:
    return tuple(given) if isinstance(given, _SEVERAL) else (given,)


def as_given(results: Arrays, given: Any) -> Any:
    """The results as one array, a list, a tuple or a named tuple, as the arrays were given."""
    if not isinstance(given, _SEVERAL):
        return results[0]
    return list(results) if isinstance(given, list) else getattr(given, "_make", tuple)(results)


def label_if_plain(arrays: Arrays) -> bytes | None:
    """The label of NumPy arrays, if they are plain."""
    for each in arrays:
        if each.dtype.hasobject:
            return None
        # NumPy gives an array with no rows strides of 0.
        axes = slice(1 if len(each) else each.ndim, None)
        row = Selection(each.shape[axes], each.strides[axes], 0, each.dtype)
        if not _is_contiguous(row):
            return None
    return _label(tuple((each.dtype, each.shape[1:]) for each in arrays))


def text_of(label: bytes) -> str:
    return label[_HASH_BYTES:].rstrip(b"\0").decode(errors="replace")


def _name(given: Arrays, number: int) -> str:
    return f"arrays[{number}]" if len(given) > 1 else "the array"


def _is_contiguous(selection: Selection) -> bool:
    form = selection.form
    return form.is_run and form.nbytes == selection.size * selection.dtype.itemsize


def _whole(array: Any) -> View:
    side = operands.local_side(array, "an array")
    assert side is not None
    return side


def _select(array: Any, rows: Any) -> Selection:
    selection = _whole(array)._selection()
    assert isinstance(selection, Selection)
    return selection.indexed(rows)


def _bytes_of(array: Any, rows: Any) -> Local:
    return _whole(array)._storage.local(_select(array, rows).form)


@functools.lru_cache(maxsize=256)
def _label(kinds: tuple[_RowKind, ...]) -> bytes:
    """A hash that is equal for equal rows, and the start of a text that describes them."""
    if not kinds:
        raise ValueError("the list of arrays is empty: for no rows, give an array of length 0")
    if any(dtype.kind in "SU" and not dtype.itemsize for dtype, _ in kinds):
        raise TypeError("strings of length 0 cannot travel: NumPy makes no new array of them")
    text = ", ".join(f"{_spelling(dtype)}{list(shape) or ''}" for dtype, shape in kinds).encode()
    shown = text if len(text) <= _TEXT_BYTES else text[: _TEXT_BYTES - 3] + b"..."
    return hashlib.blake2b(text, digest_size=_HASH_BYTES).digest() + shown.ljust(_TEXT_BYTES, b"\0")


def _spelling(dtype: np.dtype[Any]) -> str:
    """Unlike ``str``, it is the same for equal dtypes, however each was made."""
    if dtype.subdtype:
        return f"{_spelling(dtype.base)}{list(dtype.shape)}"
    if dtype.fields is None:
        return str(dtype)
    fields = (
        f"{name}: {_spelling(dtype[name])} at {dtype.fields[name][1]}" for name in dtype.names or ()
    )
    return f"{{{', '.join(fields)}; {dtype.itemsize} bytes}}"
