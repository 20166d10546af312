"""Converts scalars and lists to a dtype, within their kind or upward, and never with a loss."""

import contextlib
import datetime
import functools
import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import OutOfRange
from rmacore._memory.arrays import is_sequence, refuse_masks

# The kinds of value that each kind of dtype takes.
_TAKES = {
    "b": "b",
    "i": "bi",
    "f": "bif",
    "c": "bifc",
    "m": "im",
    "M": "M",
    "S": "SU",
    "U": "U",
    "V": "SV",
}
_UNIFORM = {int}, {str}, {bytes}
_PYTHON_KINDS = (
    (bool, "b"),
    (numbers.Integral, "i"),
    (float, "f"),
    (complex, "c"),
    (datetime.timedelta, "m"),
    (datetime.date, "M"),
)


def converted(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """``value`` as a new array. ``TypeError`` for a wrong kind, ``ValueError`` for a loss."""
    refuse_masks(value)
    return _converted(value, dtype)


def _converted(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.names is not None and not (isinstance(value, np.void) and value.dtype == dtype):
        return _records(value, dtype)
    kind = _kind(dtype)
    if kind in "mMSUV" and is_sequence(value) and set(map(type, value)) not in _UNIFORM:
        # One by one: together, NumPy would turn numbers into text, and give times one unit.
        return np.array([_converted(item, dtype) for item in value], dtype)
    given = np.array(value)
    if given.dtype == dtype:
        return given
    if given.dtype.kind == "O" or (given.dtype.kind == "f" and kind in "im"):
        # Integers too large for one type come out as objects or floats.
        given = np.asarray(value, object)
        kinds = {_kind_of_object(element) for element in given.flat}
    else:
        kinds = {_kind(given.dtype)} if given.size else set()
    if not kinds <= set(_TAKES.get(kind, "")):
        raise TypeError(
            f"cannot convert {_shown(value)} to dtype {dtype}: values are converted only within "
            "their kind or upward"
        )
    if kind in "im" and kinds and "m" not in kinds:
        _check_range(given, dtype)
    with np.errstate(over="ignore", invalid="ignore"), contextlib.suppress(OverflowError):
        if given.dtype.kind == "O" and kind in "fc" and dtype.kind not in "fc":
            given = given.astype(float if kind == "f" else complex)  # All that ml_dtypes reads.
        result = given.astype(dtype)
        if not given.size or not _is_lost(given, result, kinds):
            return result
    raise OutOfRange(f"{_shown(value)} does not fit dtype {dtype}")


def _kind(dtype: np.dtype[Any]) -> str:
    if dtype.type.__module__.startswith("ml_dtypes"):
        return next(kind for kind in ("complex", "float", "int") if kind in dtype.name)[0]
    return "i" if dtype.kind == "u" else dtype.kind


def _kind_of_object(element: object) -> str:
    if isinstance(element, np.generic):
        return _kind(element.dtype)
    return next((kind for python, kind in _PYTHON_KINDS if isinstance(element, python)), "O")


def _check_range(given: NDArray[Any], dtype: np.dtype[Any]) -> None:
    if dtype.kind == "m":
        least, greatest = -(2**63) + 1, 2**63 - 1  # The one below means "not a time".
    else:
        limits = np.iinfo(dtype) if dtype.kind in "iu" else _ml_dtypes().iinfo(dtype)
        least, greatest = limits.min, limits.max
    for number in (int(given.min()), int(given.max())) if given.ndim else (int(given.item()),):
        if not least <= number <= greatest:
            raise OutOfRange(f"{number} does not fit {dtype}: {least} to {greatest}")


def _is_lost(given: NDArray[Any], result: NDArray[Any], kinds: set[str]) -> bool:
    """Rounding is no loss; overflow is, and so is a string or a time that is cut."""
    kind = _kind(result.dtype)
    if kind in "fc":
        return _overflows(given, result)
    if kind in "SUV":
        return given.dtype.itemsize // _width(given) > result.dtype.itemsize // _width(result)
    if not kinds & {"m", "M"}:
        return False
    if given.dtype.kind == "O":
        exact = given.astype(kind + "8")
        # NumPy counts a ``datetime.timedelta`` in microseconds, which may wrap.
        if kind == "m" and exact.tolist() != given.tolist():
            return True
        given = exact
    return not np.array_equal(result.astype(given.dtype), given, equal_nan=True)


def _overflows(given: NDArray[Any], result: NDArray[Any]) -> bool:
    """Whether a number is too great for the type, or is an infinity or a NaN that it lacks."""
    limit = _limit(result.dtype)
    if limit is None and np.isfinite(result).all():
        return False
    wanted, stored = (
        (array if array.dtype.kind != "V" else array.astype(complex)).astype(np.clongdouble)
        for array in (given, result)
    )
    for before, after in (wanted.real, stored.real), (wanted.imag, stored.imag):
        special = ~(np.isfinite(before) & np.isfinite(after))
        if not np.array_equal(before[special], after[special], equal_nan=True):
            return True
    return limit is not None and bool((abs(wanted.real) >= limit).any())


@functools.cache
def _limit(dtype: np.dtype[Any]) -> float | None:
    """Of a type with no infinity and no NaN: the least number that rounds past its greatest."""
    if dtype.kind in "fc" or not np.isfinite(np.array(np.inf).astype(dtype)):
        return None
    limits = _ml_dtypes().finfo(dtype)
    return float(limits.max) + float(limits.eps) * 2.0 ** (int(limits.maxexp) - 2)


def _ml_dtypes() -> Any:
    """Whoever holds one of its dtypes has imported it."""
    return sys.modules["ml_dtypes"]


def _width(strings: NDArray[Any]) -> int:
    return 4 if strings.dtype.kind == "U" else 1


def _records(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Field by field, since NumPy would cut 1.5 down to fit an integer field."""
    names = dtype.names or ()
    loose = np.array(value, [(name, object) for name in names])
    result = np.zeros(loose.shape, dtype)
    for name in names:
        column = _converted(loose[name].tolist(), dtype[name].base)
        missing = loose.ndim + dtype[name].ndim - column.ndim
        result[name] = np.expand_dims(column, tuple(range(loose.ndim, loose.ndim + missing)))
    return result


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"this {type(value).__name__}, {text[:57]}..."
