"""What one element of a NumPy dtype is made of."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

import numpy as np

from rmacore._memory.forms import Form

DType: TypeAlias = np.dtype[Any]


def plain_dtype(spec: Any) -> DType:
    """``np.dtype(spec)``, if its elements are plain bytes of a fixed size, or ``TypeError``."""
    if spec is None:
        raise TypeError("a dtype is needed, not None")
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    try:
        dtype: DType = np.dtype(spec)
    except TypeError:
        import ml_dtypes  # noqa: F401  (it gives NumPy names such as "bfloat16")

        dtype = np.dtype(spec)
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds references to objects, which mean nothing to another rank: "
            "a dtype of fixed size is needed"
        )
    if not dtype.itemsize:
        raise TypeError(f"dtype {dtype} has no size: a dtype of fixed size is needed, as in 'S8'")
    return dtype


def fields(dtype: DType) -> list[tuple[DType, int]]:
    """The dtype and offset of each field, in the order declared; none for a basic type."""
    if dtype.kind != "V" or dtype.names is None or dtype.fields is None:
        return []
    return [dtype.fields[name][:2] for name in dtype.names]


@functools.lru_cache(maxsize=256)
def element_form(dtype: DType) -> Form:
    """The bytes of one element that belong to fields, each once: its padding is left out."""
    if dtype.subdtype:
        base, shape = dtype.subdtype
        return element_form(base).repeated(math.prod(shape), base.itemsize)
    if not fields(dtype):
        return Form.run(dtype.itemsize)
    form = Form.joined(element_form(field).shifted(offset) for field, offset in fields(dtype))
    return _union(form) if is_union(dtype) else form


def alignment(dtype: DType) -> int:
    """The strictest of the fields', unless the element is packed too tightly to keep it.

    NumPy's own figure differs between dtypes that are equal, by how they were made.
    """
    if dtype.subdtype:
        return alignment(dtype.subdtype[0])
    strictest = max((alignment(field) for field, _ in fields(dtype)), default=dtype.alignment)
    return 1 if dtype.itemsize % strictest else strictest


def is_union(dtype: DType) -> bool:
    """Whether fields share bytes, so that an element is no sequence of its fields."""
    parts = [element_form(field).shifted(offset) for field, offset in fields(dtype)]
    parts = sorted((part for part in parts if part.nbytes), key=lambda part: part.low)
    if all(parts[i].high <= parts[i + 1].low for i in range(len(parts) - 1)):
        return False
    form = Form.joined(parts)
    return _union(form).nbytes < form.nbytes


def _union(form: Form) -> Form:
    offsets, lengths = form.runs()
    order = np.argsort(offsets)
    ends = np.maximum.accumulate((offsets + lengths)[order])
    starts = np.maximum(offsets[order], np.r_[0, ends[:-1]])
    return Form.from_runs(starts, ends - starts)
