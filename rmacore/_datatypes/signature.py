"""The sequence of basic types in a transfer, which its two sides must agree on."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from rmacore._datatypes.elements import DType, fields, is_union
from rmacore._datatypes.fingerprint import PRIME, power, series

_RUNS_SHOWN = 6


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """A sequence of basic types, in constant space however long it is.

    Structured and subarray dtypes count as their fields. Byte order tells types apart.
    ``Signature()`` is the empty sequence.
    """

    count: int = 0
    """The number of basic values."""
    head: tuple[tuple[DType, int], ...] = ()
    """The first runs of values of one type, as (dtype, how many)."""
    _mixed: int = 0
    """The fingerprint, if there is more than one type."""

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(dtype: DType) -> Signature:
        """The signature of one element."""
        if dtype.subdtype:
            return Signature.of(dtype.subdtype[0]).repeated(math.prod(dtype.subdtype[1]))
        if fields(dtype) and not is_union(dtype):
            return sum((Signature.of(field) for field, _ in fields(dtype)), Signature())
        return Signature(1, ((dtype, 1),)) if dtype.itemsize else Signature()

    @property
    def only(self) -> DType | None:
        """The dtype of every value; ``None`` if they differ or there is none."""
        return self.head[0][0] if len(self.head) == 1 else None

    def repeated(self, times: int) -> Signature:
        """This sequence ``times`` times, in logarithmic time."""
        if times == 1:
            return self
        count = self.count * times
        if not count:
            return Signature()
        if self.only is not None:
            return Signature(count, ((self.only, count),))
        head = self.head
        if self._is_all_shown():
            head = functools.reduce(_joined, [head] * min(times, _RUNS_SHOWN))[:_RUNS_SHOWN]
        return Signature(count, head, self._mixed * series(self.count, times)[0] % PRIME)

    def __add__(self, other: Signature) -> Signature:
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        head = _joined(self.head, other.head)[:_RUNS_SHOWN] if self._is_all_shown() else self.head
        if len(head) == 1:
            return Signature(count, head)
        later = power(self.count) * other._fingerprint()
        return Signature(count, head, (self._fingerprint() + later) % PRIME)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Signature):
            return NotImplemented
        return (self.count, self._mixed, self.head) == (other.count, other._mixed, other.head)

    def __hash__(self) -> int:
        return hash((self.count, self._mixed))

    def __str__(self) -> str:
        runs = ", ".join(f"{times} x {dtype}" for dtype, times in self.head) or "nothing"
        return runs if self._is_all_shown() else f"{runs}, ... ({self.count} values)"

    def _is_all_shown(self) -> bool:
        return sum(times for _, times in self.head) == self.count

    def _fingerprint(self) -> int:
        if self.only is None:
            return self._mixed
        # The name tells bfloat16 from two raw bytes, and the fields one union from another.
        text = f"{self.only.str} {self.only.name} {fields(self.only)}"
        return int.from_bytes(text.encode()) * series(1, self.count)[0] % PRIME


def _joined(
    first: tuple[tuple[DType, int], ...], second: tuple[tuple[DType, int], ...]
) -> tuple[tuple[DType, int], ...]:
    (last, before), (following, after) = first[-1], second[0]
    if last == following:
        return (*first[:-1], (last, before + after), *second[1:])
    return (*first, *second)
