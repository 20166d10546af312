"""The arrays of a collective call, whatever their kind, as buffers that steps can name."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore._memory import overlap
from rmacore._memory.arrays import refuse_masks
from rmacore._memory.forms import Form, Int64s
from rmacore._native import core
from rmacore._team.group import Group
from rmacore._team.regions import operands
from rmacore._team.regions.selection import Selection
from rmacore._team.regions.view import View
from rmacore.api import Local


class OtherArray(NamedTuple):
    """An array that is not NumPy's, or whose elements are not adjacent."""

    address: int
    code: Int64s
    form: Form
    owner: Any
    on_device: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None
    """If they say where its elements lie. ``address`` is then that of the first."""

    @property
    def nbytes(self) -> int:
        return self.form.nbytes

    def local(self) -> Local:
        return Local(self.form, self.address, self.owner, self.on_device)

    def rows(self, start: int, stop: int) -> OtherArray:
        assert self.strides
        shape = stop - start, *self.shape[1:]
        form = Selection(shape, self.strides, 0, self.dtype).form
        address = self.address + start * self.strides[0]
        return self._replace(address=address, code=form.code, form=form, shape=shape)


Elements: TypeAlias = NDArray[Any] | OtherArray
"""A NumPy array stands for itself if it is contiguous and has no fields, which may leave gaps."""
Buffer: TypeAlias = Elements | tuple[int, Int64s, Form, Any, bool] | None
"""The tuple is the start of an ``OtherArray``. Steps that name None are left out."""


def is_plain(obj: Any) -> bool:
    return type(obj) is np.ndarray and obj.dtype.kind in "fiucb" and obj.flags.c_contiguous


def readable(group: Group, obj: Any, what: str, wanted: str = "an array") -> Elements:
    """Whatever a put takes as its source, but for a single number."""
    if is_plain(obj):
        return obj  # type: ignore[no-any-return]
    side = operands.local_side(obj, what)
    if side is None and (isinstance(obj, list | tuple) or hasattr(obj, "__array__")):
        refuse_masks(obj)
        side = operands.local_side(np.asanyarray(obj), what)
    if side is None:
        raise TypeError(f"{what} must be {wanted}, not {type(obj).__name__}")
    return _located(group, side)


def writable(group: Group, obj: Any, what: str = "out") -> Elements:
    if is_plain(obj) and obj.flags.writeable:
        return obj  # type: ignore[no-any-return]
    return in_place(group, obj, what, written=True)


def in_place(group: Group, obj: Any, what: str, *, written: bool) -> OtherArray:
    """An array's own memory, never a copy."""
    side = operands.local_side(obj, what)
    if side is None:
        raise TypeError(f"{what} must be a window or an array, not {type(obj).__name__}")
    if written:
        side._check_writable(what)
    return _located(group, side)


def _located(group: Group, side: View) -> OtherArray:
    selection = side._resolved()
    place = side._storage.local(selection.form)
    operands.check_reachable(group, place)
    strides, offset = None, 0
    if isinstance(selection, Selection) and not selection.tables:
        strides, offset = selection.strides, selection.offset
    form = place.form.shifted(-offset)
    where = place.address + offset, form.code, form, place.owner, place.on_device
    return OtherArray(*where, selection.shape, selection.dtype, strides)


def check_out(out: Elements, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has {shape}")


def on_device(array: Elements) -> bool:
    return isinstance(array, OtherArray) and array.on_device


def as_local(buffer: Buffer) -> Local | None:
    if isinstance(buffer, np.ndarray):
        return Local(Form.run(buffer.nbytes), core.address_of(buffer), buffer)
    return buffer and Local(buffer[2], buffer[0], buffer[3], buffer[4])


def new_array(
    group: Group, shape: tuple[int, ...], dtype: np.dtype[Any], *, on_host: bool = False
) -> tuple[Any, Elements]:
    """A ``team.xp`` array, or a NumPy one, and its elements."""
    array = np.empty(shape, dtype) if on_host else group.transport.empty(shape, dtype)
    return array, writable(group, array)


def copy(group: Group, source: Buffer, target: Buffer) -> None:
    out_of, into = as_local(source), as_local(target)
    assert out_of and into
    if out_of.nbytes:
        group.transport.copy(out_of, into)


def packed(group: Group, array: Elements) -> Elements:
    """A row-major copy, in the same kind of memory."""
    _, target = new_array(group, array.shape, array.dtype, on_host=not on_device(array))
    copy(group, array, target)
    return target


def strided(group: Group, array: Elements) -> Elements:
    """The array if strides describe it, and else a copy."""
    return packed(group, array) if array.strides is None else array


def on_host(group: Group, array: Elements) -> NDArray[Any]:
    """The elements as a contiguous NumPy array, which is a copy unless they are one."""
    if isinstance(array, np.ndarray):
        return array
    result, target = new_array(group, array.shape, array.dtype, on_host=True)
    copy(group, array, target)
    return result  # type: ignore[no-any-return]


def safe_source(group: Group, source: Elements, target: Elements) -> Elements:
    """``target`` if that is the same elements, a copy if it overlaps, and else ``source``."""
    if source is target:
        return target
    if isinstance(source, np.ndarray) and isinstance(target, np.ndarray):
        distance = abs(core.address_of(source) - core.address_of(target))
        return source if distance >= source.nbytes else source.copy() if distance else target
    out_of, into = as_local(source), as_local(target)
    assert out_of and into
    if is_same(out_of, into):
        return target
    return packed(group, source) if overlap.clash([out_of], [into]) else source


def is_same(one: Local, other: Local) -> bool:
    """Whether both are the same bytes in the same order."""
    starts = one.address + one.form.offset, other.address + other.form.offset
    return starts[0] == starts[1] and one.form.differs_only_by_offset(other.form)


def fill(group: Group, target: Elements, element: NDArray[Any]) -> None:
    into = as_local(target)
    assert into
    if into.nbytes:
        group.transport.copy(repeated(element, into.nbytes), into)


def repeated(element: NDArray[Any], nbytes: int) -> Local:
    """``nbytes`` of one element, over and over."""
    form = Form.run(element.nbytes).repeated(nbytes // element.nbytes, 0)
    return Local(form, core.address_of(element), element)


@functools.lru_cache(maxsize=64)
def described(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    return f"an array of shape {shape} and dtype {dtype}"
