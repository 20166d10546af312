"""Converts scalars and lists to a dtype, within their kind or upward, and never with a loss."""

import contextlib
import datetime
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import OutOfRange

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
    if dtype.names is not None and not (isinstance(value, np.void) and value.dtype == dtype):
        return _records(value, dtype)
    given, kind = np.array(value), _kind(dtype)
    if given.dtype == dtype:
        return given
    if given.dtype.kind == "O" or (given.dtype.kind == "f" and kind == "i"):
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
    if kind == "i" and given.size:
        _check_range(given, dtype)
    with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
        result = given.astype(dtype)
        if not given.size or not _lost(given, result, kind):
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
    if dtype.kind not in "iu":
        return
    limits = np.iinfo(dtype)
    for number in (int(given.min()), int(given.max())) if given.ndim else (int(given.item()),):
        if not limits.min <= number <= limits.max:
            raise OutOfRange(f"{number} does not fit {dtype}: {limits.min} to {limits.max}")


def _lost(given: NDArray[Any], result: NDArray[Any], kind: str) -> bool:
    """Rounding is no loss; overflowing to infinity, or a cut string or time, is."""
    if kind in "fc":
        infinite = ~np.isfinite(result)
        return bool(infinite.any() and np.isfinite(given[infinite].astype(np.clongdouble)).any())
    if kind in "SUV":
        return given.dtype.itemsize // _width(given) > result.dtype.itemsize // _width(result)
    if kind in "mM" and _kind(given.dtype) != "i":
        exact = given.astype(kind + "8") if given.dtype.kind == "O" else given
        return not np.array_equal(result.astype(exact.dtype), exact, equal_nan=True)
    return result.dtype.kind not in "biumM" and not np.array_equal(result.astype(int), given)


def _width(strings: NDArray[Any]) -> int:
    return 4 if strings.dtype.kind == "U" else 1


def _records(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Field by field, since NumPy would cut 1.5 down to fit an integer field."""
    names = dtype.names or ()
    loose = np.array(value, [(name, object) for name in names])
    result = np.zeros(loose.shape, dtype)
    for name in names:
        column = converted(loose[name].tolist(), dtype[name].base)
        missing = loose.ndim + dtype[name].ndim - column.ndim
        result[name] = np.expand_dims(column, tuple(range(loose.ndim, loose.ndim + missing)))
    return result


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"this {type(value).__name__}, {text[:57]}..."
