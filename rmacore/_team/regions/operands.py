"""Matches the application's side of a transfer to a region, or says why it does not fit."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore._datatypes import Datatype
from rmacore._datatypes.elements import element_form
from rmacore._datatypes.signature import Signature
from rmacore._memory import overlap
from rmacore._memory.arrays import Array, describe
from rmacore._memory.forms import Form
from rmacore._native import core
from rmacore._team.group import Group
from rmacore._team.regions.ports import ArrayPort, Port
from rmacore._team.regions.scalars import converted
from rmacore._team.regions.selection import Selection
from rmacore.api import Local, Reduction
from rmacore.toolkit._memory import reduction_code


@dataclass(eq=False)
class TypedSelection:
    """What ``typed`` selects: values in sequence, with no shape to agree on."""

    form: Form
    signature: Signature
    datatype: Datatype
    senders: dict[Any, Any] = field(default_factory=dict)
    checked: dict[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Mixed values are read as packed bytes."""
        return np.dtype(np.uint8) if self.signature.only is None else self.signature.only

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.form.nbytes // self.dtype.itemsize,)


AnySelection: TypeAlias = Selection | TypedSelection


class Located(core.RegionBase):
    """A selection in a port. Its base has all that the native put and index need."""

    __slots__ = ()
    _port: Port

    @classmethod
    def _make(cls, port: Port, selection: AnySelection, distinct: bool = False) -> Any:
        element: Any = selection.dtype
        if isinstance(selection, TypedSelection) and selection.signature.only is None:
            element = selection.signature
        form = element_form(selection.dtype)
        region = cls(
            port, element, selection, form.is_run and form.nbytes == selection.dtype.itemsize
        )
        region._distinct = distinct
        if isinstance(selection, Selection) and not selection.tables:
            region._set_strides(selection.shape, selection.strides, selection.offset)
        return region

    def _selection(self) -> AnySelection:
        if self._known_selection is None:
            self._known_selection = Selection(*self._get_strides(), self._element)
        return self._known_selection  # type: ignore[no-any-return]

    def _resolved(self) -> AnySelection:
        """The selection, with its form handed to the native put for next time."""
        self._port.check_open()
        selection = self._selection()
        if self._port.mapped_address and not self._is_native:
            form = selection.form
            shape = selection.shape if isinstance(selection, Selection) else None
            self._set_code(shape, form.code, form.low, form.high)
        return selection

    def _check_writable(self, what: str, repeats_allowed: bool = False) -> None:
        if not self._port.writable:
            raise ValueError(f"{what} is read-only")
        if not self._distinct and not repeats_allowed:
            if overlap.repeats(self._selection().form):
                raise ValueError(
                    f"{what} names an element twice, by a repeated index or overlapping entries, "
                    "so the result would be undefined; accumulate() counts each"
                )
            self._distinct = True


def whole(array: Array) -> Selection:
    return Selection(array.shape, array.strides, 0, array.dtype)


def array_bytes(array: NDArray[Any]) -> Local:
    """The elements of a NumPy array, in row-major order."""
    return Local(
        _array_form(array.shape, array.strides, array.dtype), core.address_of(array), array
    )


@functools.lru_cache(maxsize=256)
def _array_form(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Form:
    return Selection(shape, strides, 0, dtype).form


def source_bytes(source: Any, target: AnySelection) -> Local:
    """The bytes that go to ``target``, one for one."""
    plain = type(source) is np.ndarray and isinstance(target, Selection)
    if plain and source.dtype is target.dtype and source.shape == target.shape:
        return array_bytes(source)
    if _is_wrapped_array(source):
        source = np.asarray(source)
    as_scalar = isinstance(source, bytes) and target.dtype.kind in "SV"
    side = None if as_scalar else local_side(source, "a source")
    if side is None:
        if isinstance(target, TypedSelection) and target.signature.only is None:
            raise TypeError(f"a target of {target.signature} takes an array or typed source only")
        values = converted(source, target.dtype)
        if values.shape == target.shape:
            return array_bytes(values)
        side = local_side(values, "a source")
        assert side is not None
        if not side._selection().shape:
            side = side._make(side._port, _filling(side._selection(), target))
    return matched_source(side, target)


def matched_source(side: Located, target: AnySelection) -> Local:
    selection = side._resolved()
    if isinstance(selection, TypedSelection) or isinstance(target, TypedSelection):
        _check_signatures(selection, target, "source")
        return side._port.local(selection.form)
    _check_dtypes(selection.dtype, target.dtype, "source")
    fitted = selection.broadcast(target.shape)
    if fitted is None:
        raise ValueError(
            f"cannot broadcast a source of shape {selection.shape} into shape {target.shape}"
        )
    return side._port.local(fitted.form)


def out_bytes(out: Any, source: AnySelection) -> Local:
    """The bytes that ``source`` fills, one for one."""
    plain = type(out) is np.ndarray and isinstance(source, Selection)
    if plain and out.dtype is source.dtype and out.shape == source.shape and out.flags.carray:
        return array_bytes(out)
    side = local_side(out, "out")
    if side is None:
        raise TypeError(f"out must be an array or a region of this rank, not {type(out).__name__}")
    selection = side._resolved()
    if isinstance(selection, TypedSelection) or isinstance(source, TypedSelection):
        _check_signatures(selection, source, "out")
    else:
        _check_dtypes(selection.dtype, source.dtype, "out")
        if selection.shape != source.shape:
            raise ValueError(f"out has shape {selection.shape}, and the region {source.shape}")
    side._check_writable("out")
    return side._port.local(selection.form)


def local_side(obj: Any, what: str) -> Located | None:
    """An array, a window or a region of this rank, as a region. None for anything else."""
    if hasattr(obj, "_own_region"):
        obj = obj._own_region()
    if isinstance(obj, Located):
        if not obj._port.here:
            raise TypeError(f"{what} must be on this rank, not in {obj._port.name}: get() it first")
        return obj
    array = describe(obj)
    return None if array is None else Located._make(ArrayPort(array), whole(array))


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


def _is_wrapped_array(source: Any) -> bool:
    """Whether it has a dtype to respect, but gives its elements only through NumPy."""
    if isinstance(source, np.generic | np.ndarray | Located) or hasattr(source, "_own_region"):
        return False
    return (hasattr(source, "__array__") or hasattr(source, "__array_struct__")) and not describe(
        source
    )


def _filling(scalar: AnySelection, target: AnySelection) -> Selection:
    return Selection(target.shape, (0,) * len(target.shape), 0, scalar.dtype)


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


def _check_signatures(given: AnySelection, wanted: AnySelection, what: str) -> None:
    ours, theirs = given.signature, wanted.signature
    if ours == theirs:
        return
    message = f"the {what} has {ours}, and the region {theirs}"
    if ours.repeated(theirs.count) == theirs.repeated(ours.count):
        raise ValueError(f"{message}: their sizes must be equal")
    raise TypeError(f"{message}: their sequences of basic types must be the same")
