"""Matches the application's side of a transfer to a region, or says why it does not fit."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rmacore._memory import overlap
from rmacore._memory.arrays import Array, describe
from rmacore._memory.forms import Form
from rmacore._team.group import Group
from rmacore._team.regions.scalars import converted
from rmacore._team.regions.selection import AnySelection, Selection, TypedSelection
from rmacore._team.regions.storage import ArrayStorage
from rmacore._team.regions.view import View
from rmacore.api import Local, Reduction
from rmacore.toolkit._memory import reduction_code

_Shape = tuple[int, ...]


def source_bytes(source: Any, target: AnySelection) -> Local:
    """The bytes that go to ``target``, one for one."""
    if (region := _own_region(source, "a source")) is not None:
        return matched_source(region, target)
    array, is_scalar = _source_array(source, target)
    if isinstance(target, TypedSelection) and not is_scalar:
        return _local(array, _in_sequence(whole(array), target, "source"))
    form = _array_form(array.shape, array.strides, array.dtype, target.shape, target.dtype)
    return _local(array, form)


def source_side(source: Any, target: Selection) -> tuple[View, Local]:
    """The source as a region, converted if need be, and its ``source_bytes``."""
    side = _own_region(source, "a source")
    if side is None:
        array, _ = _source_array(source, target)
        side = View._make(ArrayStorage(array), whole(array))
    return side, matched_source(side, target)


def matched_source(side: View, target: AnySelection) -> Local:
    """The same, for a source that is a region of this rank."""
    selection = side._resolved()
    if isinstance(selection, TypedSelection) or isinstance(target, TypedSelection):
        return side._storage.local(_in_sequence(selection, target, "source"))
    return side._storage.local(_broadcast(selection, target.shape, target.dtype))


def out_bytes(out: Any, source: AnySelection) -> Local:
    """The bytes that ``source`` fills, one for one."""
    plain = type(out) is np.ndarray and isinstance(source, Selection)
    if plain and out.dtype is source.dtype and out.shape == source.shape and out.flags.carray:
        return source_bytes(out, source)
    side = local_side(out, "out")
    if side is None:
        raise TypeError(f"out must be an array or a region of this rank, not {type(out).__name__}")
    selection = side._resolved()
    if isinstance(selection, TypedSelection) or isinstance(source, TypedSelection):
        _in_sequence(selection, source, "out")
    else:
        _check_dtypes(selection.dtype, source.dtype, "out")
        if selection.shape != source.shape:
            raise ValueError(f"out has shape {selection.shape}, and the region {source.shape}")
    side._check_writable("out")
    return side._storage.local(selection.form)


def packed_bytes(contiguous: Any) -> Local:
    """All the bytes of a contiguous array, in host or GPU memory."""
    array = describe(contiguous)
    assert array is not None
    return _local(array, Form.run(contiguous.size * array.dtype.itemsize))


def local_side(obj: Any, what: str) -> View | None:
    """An array, a window or a region of this rank, as a region. None for anything else."""
    if (region := _own_region(obj, what)) is not None:
        return region
    array = describe(obj)
    return None if array is None else View._make(ArrayStorage(array), whole(array))


def whole(array: Array) -> Selection:
    return Selection(array.shape, array.strides, 0, array.dtype)


def check_reachable(group: Group, side: Local) -> None:
    if side.on_device and group.transport.capabilities.host_memory:
        raise TypeError("this array is in GPU memory, which only the 'device' backend can reach")


def reduction_into(target: Local, dtype: np.dtype[Any] | None, op: Any) -> Reduction:
    """Checks that elements of ``dtype`` at ``target`` can be reduced atomically."""
    if dtype is None:
        raise TypeError(f"cannot take the {op} of mixed types: all must have one dtype")
    reduction = Reduction(op, dtype)
    reduction_code(reduction)
    # A complex number is updated a half at a time, but for a product that fits in one word.
    width = dtype.itemsize // (
        2 if dtype.kind == "c" and (op, dtype.itemsize) != ("prod", 8) else 1
    )
    grain = overlap.grain_of(target.form) | target.address + target.form.offset
    if target.nbytes and grain % width:
        raise ValueError(f"misaligned: {dtype} elements must lie on multiples of {width} bytes")
    return reduction


def reduced_dtype(selection: AnySelection) -> np.dtype[Any] | None:
    mixed = isinstance(selection, TypedSelection) and selection.signature.only is None
    return None if mixed and selection.form.nbytes else selection.dtype


def _own_region(obj: Any, what: str) -> View | None:
    """A window or a region, which must be on this rank, as a region. None for anything else."""
    if type(obj) is np.ndarray:
        return None
    if hasattr(obj, "_own_region"):
        obj = obj._own_region()
    if not isinstance(obj, View):
        return None
    if not obj._storage.here:
        raise TypeError(f"{what} must be on this rank, not in {obj._storage.name}: get() it first")
    return obj


def _source_array(source: Any, target: AnySelection) -> tuple[Array, bool]:
    """Where a source's elements are, once converted if need be; and whether it is a scalar."""
    is_string = isinstance(source, bytes) and target.dtype.kind in "SV"
    if not is_string and (array := describe(source)):
        return array, False
    # An object that gives its elements only through NumPy still has a dtype to respect.
    wraps = hasattr(source, "__array__") or hasattr(source, "__array_struct__")
    if wraps and not isinstance(source, np.generic):
        values, is_scalar = np.asanyarray(source), False
    elif isinstance(target, TypedSelection) and target.signature.only is None:
        raise TypeError(f"a target of {target.signature} takes an array or typed source only")
    else:
        values = converted(source, target.dtype)
        is_scalar = not values.ndim
    array = describe(values)
    assert array is not None
    return array, is_scalar


def _local(array: Array, form: Form) -> Local:
    return Local(form, array.address, array.owner, array.on_device)


@functools.lru_cache(maxsize=256)
def _array_form(
    shape: _Shape, strides: _Shape, dtype: np.dtype[Any], to_shape: _Shape, to_dtype: np.dtype[Any]
) -> Form:
    return _broadcast(Selection(shape, strides, 0, dtype), to_shape, to_dtype)


def _broadcast(source: Selection, shape: _Shape, dtype: np.dtype[Any]) -> Form:
    _check_dtypes(source.dtype, dtype, "source")
    fitted = source.broadcast(shape)
    if fitted is None:
        raise ValueError(f"cannot broadcast a source of shape {source.shape} into shape {shape}")
    return fitted.form


def _check_dtypes(given: np.dtype[Any], wanted: np.dtype[Any], what: str) -> None:
    # Fields picked from a wider dtype have other offsets, which is a layout and no conversion.
    same_fields = given.names and given.names == wanted.names
    if given != wanted and not (
        same_fields and all(given[n] == wanted[n] for n in given.names or ())
    ):
        raise TypeError(
            f"the {what} has dtype {given}, and the region {wanted}: an array is never converted, "
            "so use astype() if that is meant"
        )


def _in_sequence(given: AnySelection, wanted: AnySelection, what: str) -> Form:
    """The form of ``given``, which must have the same sequence of basic types as ``wanted``."""
    ours, theirs = given.signature, wanted.signature
    if ours == theirs:
        return given.form
    message = f"the {what} has {ours}, and the region {theirs}"
    if ours.repeated(theirs.count) == theirs.repeated(ours.count):
        raise ValueError(f"{message}: their sizes must be equal")
    raise TypeError(f"{message}: their sequences of basic types must be the same")
