"""Datatypes laid over memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._datatypes import Datatype
from rmacore._errors import OutsideBuffer, checks
from rmacore._memory.forms import Form
from rmacore._team.regions import operands
from rmacore._team.regions.region import Region, copy_here
from rmacore._team.regions.selection import AnySelection, Selection, TypedSelection
from rmacore.api import Local
from rmacore.toolkit import local_bytes


def typed(where: Any, datatype: Any, count: int = 1, offset: int = 0) -> Region:
    """``count`` of ``datatype`` over a contiguous buffer or a ``window.at(rank)``.

    They start ``offset`` bytes in, and must lie inside it (``ValueError``). The result is a
    source, an ``out`` or a region, and matches any other with the same sequence of basic types.
    """
    if not isinstance(datatype, Datatype):
        datatype = Datatype.contiguous(1, datatype)
    count, offset = checks.count(count, "count"), checks.integer(offset, "offset")
    base = where if isinstance(where, Region) else operands.local_side(where, "the buffer")
    if base is None:
        raise TypeError(f"typed() needs a buffer or a window.at(rank), not {type(where).__name__}")
    base._storage.check_open()
    memory = _memory_of(base._selection())
    form = datatype._form.repeated(count, datatype.extent).shifted(offset)
    if form.nbytes and (form.low < 0 or form.high > memory.nbytes):
        raise OutsideBuffer(
            f"{count} of {datatype} at offset {offset} cover bytes {form.low} to {form.high}, "
            f"which is outside the {memory.nbytes} bytes of {base._storage.name}"
        )
    signature = datatype._signature.repeated(count)
    selection = TypedSelection(form.shifted(memory.offset), signature, datatype)
    region: Region = Region._make(base._storage, selection)
    return region


def pack(typed: Any) -> NDArray[np.uint8]:
    """The bytes of a typed buffer, array or region of this rank, in sequence and without gaps."""
    source = _bytes_of(typed, "pack")
    packed = np.empty(source.nbytes, np.uint8)
    copy_here(source, local_bytes(packed))
    return packed


def unpack(data: Any, typed: Any) -> None:
    """Puts the bytes that ``pack`` gave back in place. Gaps are left as they are."""
    source, target = _bytes_of(data, "unpack"), _bytes_of(typed, "unpack", written=True)
    if source.nbytes != target.nbytes:
        raise ValueError(f"cannot unpack {source.nbytes} bytes into a place for {target.nbytes}")
    copy_here(source, target)


def _bytes_of(obj: Any, call: str, written: bool = False) -> Local:
    side = operands.local_side(obj, f"what {call}() is given")
    if side is None:
        raise TypeError(f"{call}() needs a typed buffer or an array, not {type(obj).__name__}")
    form = side._resolved().form
    if written:
        side._check_writable(f"the target of {call}()")
    return side._storage.local(form)


def _memory_of(selection: AnySelection) -> Form:
    """The one run of bytes that a contiguous selection covers, in either order."""
    if isinstance(selection, Selection) and not selection.tables:
        for order in (slice(None), slice(None, None, -1)):
            shape, strides = selection.shape[order], selection.strides[order]
            form = Form.strided(shape, strides, selection.dtype.itemsize, selection.offset)
            if form.is_run:
                return form
    raise ValueError(
        "typed() needs a contiguous buffer or a whole window.at(rank), and this has gaps: "
        "Datatype.from_array(view) describes a view within its base"
    )
