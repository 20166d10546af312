"""How the engine casts one floating type to another, with the bits that ``astype`` gives.

Types of 32 and 64 bits are rounded by formula. The rest go by a table that ``astype`` itself fills,
since each small type has its own rules for overflow, zero and NaN.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._native import core

# In the order of _native/engine/cast.h. Method 0 looks up.
_FORMULAS = {
    ("float32", "bfloat16"): 1,
    ("float32", "float16"): 2,
    ("float32", "float64"): 3,
    ("bfloat16", "float32"): 4,
    ("float64", "float32"): 5,
}
_NOTHING, _TO_NEAREST, _TO_ODD = range(3)
_CASTING = 1 << 62
# By the source's size. A wide one's are its sign, its exponent, the fraction of any float8 and two
# bits to round by.
_INDEX_BITS = {1: 8, 2: 16, 4: 16, 8: 18}

_SINGLE = np.dtype(np.float32)
_WIDER_TYPES = ("float64", "float32", "float16", "bfloat16")


class Cast:
    """From ``source`` to ``target``. Get one from ``cast_between``, which keeps it for good."""

    def __init__(self, source: np.dtype[Any], target: np.dtype[Any]) -> None:
        self.source, self.target = source, target
        self.unit = min(source.itemsize, target.itemsize)
        """The size of the narrower type, which is the one that travels."""
        self.scale = max(source.itemsize, target.itemsize) // self.unit
        """The wider type's bytes for each one that travels."""
        self.first = _first_rounding(source, target)
        given = _SINGLE if self.first else source
        self.method = _FORMULAS.get((given.name, target.name), 0)
        self.table = np.empty(0, target) if self.method else _table(given, target)
        words = self.method, self.first, source.itemsize, target.itemsize
        self._words = np.array([*words, core.address_of(self.table)], np.int64)
        self.code = _CASTING + core.address_of(self._words)
        """What stands for it in place of the engine's number for a reduction."""


_casts: dict[tuple[np.dtype[Any], np.dtype[Any]], Cast] = {}


def cast_between(source: np.dtype[Any], target: np.dtype[Any]) -> Cast:
    """Both types must be castable. If two threads make the same cast, both get the first."""
    pair = source, target
    return _casts.get(pair) or _casts.setdefault(pair, Cast(*pair))


@functools.lru_cache(maxsize=128)
def is_castable(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.name in _WIDER_TYPES or dtype.name.startswith("float8_"))


def check_receivable(
    source: np.dtype[Any], target: np.dtype[Any], cast: bool, source_name: str, target_name: str
) -> None:
    """Raises ``TypeError`` unless the dtypes are equal, or ``cast`` can bridge them."""
    if source == target:
        return
    if not (is_castable(source) and is_castable(target)):
        reason = "only real floating types of up to 64 bits, in native byte order, can be cast"
    elif not cast:
        reason = "nothing is converted unless the receiving rank gives cast=True"
    else:
        return
    raise TypeError(f"{source_name} has dtype {source} and {target_name} has {target}: {reason}")


def _first_rounding(source: np.dtype[Any], target: np.dtype[Any]) -> int:
    """Whether a double becomes a single first, as it does in older versions of ``ml_dtypes``."""
    if source.itemsize < 8 or target.itemsize >= 4:
        return _NOTHING
    # Just either side of the ties of each narrow type, by less than a single can hold.
    ties = 1 + 2.0 ** -np.arange(1, 12)
    near = np.r_[ties + 2.0**-40, ties - 2.0**-40]
    if near.astype(target).tobytes() == near.astype(_SINGLE).astype(target).tobytes():
        return _TO_NEAREST
    return _TO_ODD if target.itemsize == 2 else _NOTHING


def _table(source: np.dtype[Any], target: np.dtype[Any]) -> NDArray[Any]:
    bits = _INDEX_BITS[source.itemsize]
    indices = np.arange(1 << bits, dtype=f"u{source.itemsize}")
    values = (indices << 8 * source.itemsize - bits).view(source)
    with np.errstate(all="ignore"):
        # Some versions of ml_dtypes have no cast between two of their types. A single holds both.
        if not np.can_cast(source, target, "unsafe"):
            values = values.astype(_SINGLE)
        return values.astype(target)
