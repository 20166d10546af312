"""Checks of the arguments that layouts and plans share."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import checks
from rmacore._memory.arrays import on_host
from rmacore._memory.forms import Int64s

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | NDArray[np.integer[Any]]
Widths: TypeAlias = Integers | Sequence[Integers]
"""Of a halo: one for all axes, or an entry for each, which may be a pair: low and high."""

_LARGEST = 2**63 - 1


def integer(value: Any, what: str, least: int = -_LARGEST) -> int:
    """``value`` as a 64-bit integer of at least ``least``."""
    number = checks.integer(value, what)
    if number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    if number > _LARGEST:
        raise ValueError(f"{what} must fit in 64 bits, and {number} does not")
    return number


def rank_number(rank: Any) -> int:
    """A rank, which need not be one of the layout's."""
    number = integer(rank, "rank")
    if number < 0:
        raise IndexError(f"rank must not be negative, but is {number}")
    return number


def is_sequence(value: object) -> bool:
    """Whether ``value`` has entries in an order, rather than being a single one."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Set | Mapping)


def integers(values: Any, what: str, least: int = -_LARGEST) -> tuple[int, ...]:
    """A sequence of integers as a tuple. A single integer is a sequence of one, as in a shape."""
    if not is_sequence(values):
        return (integer(values, what, least),)
    return tuple(integer(value, f"each entry of {what}", least) for value in values)


def one_per_axis(values: Any, what: str, ndim: int) -> tuple[Any, ...]:
    """``values`` as a tuple with an entry for each axis."""
    if not is_sequence(values):
        raise TypeError(f"{what} must have one entry per axis, not be {reprlib.repr(values)}")
    entries = tuple(values)
    if len(entries) != ndim:
        raise ValueError(
            f"{what} must have one entry per axis, {ndim} in all, "
            f"but {reprlib.repr(entries)} has {len(entries)}"
        )
    return entries


def integer_per_axis(values: Any, what: str, ndim: int, least: int) -> tuple[int, ...]:
    """One integer for all axes, or one for each, as a tuple with one for each."""
    if not is_sequence(values):
        return (integer(values, what, least),) * ndim
    return integers(one_per_axis(values, what, ndim), what, least)


def widths_per_axis(values: Any, what: str, ndim: int) -> tuple[tuple[int, int], ...]:
    """``Widths`` as a pair for each axis."""
    if not is_sequence(values):
        width = integer(values, what, 0)
        return ((width, width),) * ndim
    pairs = []
    for entry in one_per_axis(values, what, ndim):
        sides = integers(entry if is_sequence(entry) else (entry, entry), what, 0)
        if len(sides) != 2:
            raise ValueError(
                f"each entry of {what} must be a width or a pair, low and high, "
                f"not {reprlib.repr(sides)}"
            )
        pairs.append((sides[0], sides[1]))
    return tuple(pairs)


def truth(value: object, what: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def truth_per_axis(values: Any, what: str, ndim: int) -> tuple[bool, ...]:
    """One truth for all axes, or one for each, as a tuple with one for each."""
    entries = one_per_axis(values, what, ndim) if is_sequence(values) else (values,) * ndim
    return tuple(truth(entry, what) for entry in entries)


def integer_array(values: Any, what: str) -> Int64s:
    """``values`` as an ``int64`` array in host memory, with no rounding or wrapping."""
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{what} must not be a masked array")
    array = np.asarray(on_host(values))
    # Accept any dtype for an empty array: NumPy makes an empty list float.
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be 64-bit or smaller integers, not {array.dtype}")
    if array.size and array.dtype.kind == "u" and int(array.max()) > _LARGEST:
        raise ValueError(f"{what} must fit in int64, and {array.max()} does not")
    return array.astype(np.int64, copy=False) if array.size else np.empty(array.shape, np.int64)


def abridged(entries: Sequence[object]) -> str:
    """A list as it is written, without its middle if it is long."""
    shown = entries if len(entries) <= 16 else [*entries[:4], "...", *entries[-2:]]
    return f"[{', '.join(map(str, shown))}]"
