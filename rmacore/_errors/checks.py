"""Checks of the plain arguments that many calls take."""

import math
import numbers
import operator
from typing import Any, Literal, get_args

from rmacore._errors import OutOfRange

Op = Literal["sum", "min", "max", "prod", "and", "or", "xor"]
OPS: tuple[Op, ...] = get_args(Op)
BASIC_OPS = OPS[:3]
"""The ops that every backend knows."""


def integer(value: Any, what: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, not {value!r}")


def integer_within(value: Any, what: str, low: int, high: int) -> int:
    """An integer from ``low`` to ``high``, both included."""
    number = value if type(value) is int else integer(value, what)
    if not low <= number <= high:
        raise OutOfRange(f"{what} must be from {low} to {high}, not {number}")
    return number


def count(value: Any, what: str) -> int:
    return integer_within(value, what, 0, 2**63 - 1)


def rank(value: Any, size: int) -> int:
    number = integer(value, "a rank")
    if not 0 <= number < size:
        raise IndexError(f"rank {number} is outside a team of {size}: it must be 0 to {size - 1}")
    return number


def timeout(value: Any, default: float) -> float:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {value!r}")
    seconds = float(value)
    if seconds < 0 or math.isnan(seconds):
        raise ValueError(f"timeout must be 0 or more seconds, not {value!r}")
    return seconds


def op(value: Any, known: tuple[Op, ...] = OPS) -> Op:
    if isinstance(value, str) and value in known:
        return known[known.index(value)]
    raise ValueError(
        f"op must be {', '.join(map(repr, known[:-1]))} or {known[-1]!r}, not {value!r}"
    )
