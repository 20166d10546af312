"""The exact bytes of a segment that an access touches."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore import toolkit
from rmacore.api import Form, Local, Remote, Stride

Offsets: TypeAlias = NDArray[np.intp]

_ONE = toolkit.local_bytes(b"\1")
_RUNS_SHOWN = 4


class Marks:
    """A mark for each byte from ``low`` to ``high``. Pages with none cost nothing."""

    def __init__(self, low: int, high: int) -> None:
        self.low = low
        self.marks = np.zeros(high - low, np.bool_)
        self.origin = toolkit.local_bytes(self.marks).address - low

    def under(self, footprint: Footprint) -> NDArray[np.bool_]:
        return self.marks[footprint.low - self.low : footprint.high - self.low]


class Transferred:
    """One side of a transfer, whose form starts ``origin`` bytes into the segment.

    Its bytes lie within ``width`` after ``low`` plus some multiple of ``period``.
    """

    weight = 0

    def __init__(self, side: Local | Remote, origin: int = 0) -> None:
        form = side.form
        self._form, self._start, self._nbytes, self._origin = form, side.start, side.nbytes, origin
        self.low, self.high = origin + form.low, origin + form.high
        self.period = self.width = 1
        self.key: Hashable = form, origin, side.start, side.nbytes
        if form.is_run:
            self.low += side.start
            self.high = self.low + side.nbytes
            self.period, self.width, self.key = 0, side.nbytes, (self.low, self.high)
        elif isinstance(form.body, int):
            steps = [loop.step if isinstance(loop, Stride) else 1 for loop in form.loops]
            self.period, self.width = math.gcd(*steps), form.body

    def mark(self, marks: Marks) -> None:
        ones = Local(Form.run(1).repeated(self._nbytes, 0), _ONE.address, _ONE.owner)
        toolkit.copy(ones, self._over(marks))

    def meets(self, marks: Marks) -> bool:
        found = bytearray(self._nbytes)
        toolkit.copy(self._over(marks), toolkit.local_bytes(found))
        return 1 in found

    def _over(self, marks: Marks) -> Local:
        address = marks.origin + self._origin
        return Local(self._form, address, marks, start=self._start, nbytes=self._nbytes)


class Stored:
    """The bytes that local stores changed, given as a mask of the whole segment."""

    period = width = 1

    def __init__(self, changed: NDArray[np.bool_]) -> None:
        flat = changed.tobytes()
        self.low, self.high = max(flat.find(1), 0), flat.rfind(1) + 1
        self._bits = np.packbits(changed[self.low : self.high])
        self.weight = self._bits.nbytes
        self.key: Hashable = object()

    def mark(self, marks: Marks) -> None:
        marks.under(self)[:] = self._mask()

    def meets(self, marks: Marks) -> bool:
        return bool((marks.under(self) & self._mask()).any())

    def _mask(self) -> NDArray[np.bool_]:
        return np.unpackbits(self._bits, count=self.high - self.low).view(np.bool_)


Footprint: TypeAlias = Transferred | Stored


def first_overlap(new: Footprint, others: list[Footprint]) -> tuple[int, Offsets] | None:
    """The index of the first of ``others`` to share bytes with ``new``, and their offsets."""
    low, high = min(f.low for f in [new, *others]), max(f.high for f in [new, *others])
    ours = Marks(low, high)
    new.mark(ours)
    for index, other in enumerate(others):
        if other.meets(ours):
            theirs = Marks(low, high)
            other.mark(theirs)
            return index, np.flatnonzero(ours.under(other) & theirs.under(other)) + other.low
    return None


def describe(offsets: Offsets) -> str:
    """Ascending offsets in words, as half-open ranges."""
    breaks = np.flatnonzero(np.diff(offsets) != 1) + 1
    starts, ends = offsets[np.r_[0, breaks]], offsets[np.r_[breaks - 1, -1]] + 1
    shown = [f"{a}:{b}" for a, b in zip(starts[:_RUNS_SHOWN], ends[:_RUNS_SHOWN], strict=True)]
    if len(starts) > _RUNS_SHOWN:
        shown.append(f"... ({len(offsets)} bytes in all)")
    return f"bytes {', '.join(shown)}"
