"""The exact bytes of a segment that an access touches."""

from collections.abc import Hashable
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore import toolkit
from rmacore.api import Form, Local, Remote

Offsets: TypeAlias = NDArray[np.intp]

_ONE = toolkit.local_bytes(b"\1")
_RUNS_SHOWN = 4


class Transferred:
    """One side of a transfer, whose form starts ``origin`` bytes into the segment."""

    weight = 0

    def __init__(self, side: Local | Remote, origin: int = 0) -> None:
        form = side.form
        self._form, self._start, self._nbytes, self._origin = form, side.start, side.nbytes, origin
        self.low, self.high = origin + form.low, origin + form.high
        self.key: Hashable
        if form.is_run:
            self.low += side.start
            self.high = self.low + side.nbytes
            self.key = self.low, self.high
        else:
            self.key = form, origin, side.start, side.nbytes

    def mask(self, low: int, high: int) -> NDArray[np.bool_]:
        """Whether it touches each byte of a range within its own."""
        if self._form.is_run:
            return np.ones(high - low, np.bool_)
        mask = np.zeros(self.high - self.low, np.bool_)
        address = toolkit.local_bytes(mask).address + self._origin - self.low
        toolkit.copy(
            Local(Form.run(1).repeated(self._nbytes, 0), _ONE.address, _ONE.owner),
            Local(self._form, address, mask, start=self._start, nbytes=self._nbytes),
        )
        return mask[low - self.low : high - self.low]


class Stored:
    """The bytes that local stores changed, given as a mask that starts at ``origin``."""

    def __init__(self, changed: NDArray[np.bool_], origin: int) -> None:
        self.low, self.high = origin, origin + len(changed)
        self._bits = np.packbits(changed)
        self.weight = self._bits.nbytes
        self.key: Hashable = self

    @classmethod
    def of(cls, changed: NDArray[np.bool_]) -> Self:
        """From the mask of a whole segment."""
        marks = changed.tobytes()
        low = max(marks.find(1), 0)
        return cls(changed[low : marks.rfind(1) + 1], low)

    def mask(self, low: int, high: int) -> NDArray[np.bool_]:
        first, skipped = divmod(low - self.low, 8)
        return np.unpackbits(self._bits[first:], count=skipped + high - low)[skipped:].view(bool)


Footprint: TypeAlias = Transferred | Stored


def first_overlap(new: Footprint, others: list[Footprint]) -> tuple[int, Offsets] | None:
    """The index of the first of ``others`` to share bytes with ``new``, and their offsets."""
    low = max(new.low, min(other.low for other in others))
    touched = new.mask(low, min(new.high, max(other.high for other in others)))
    for index, other in enumerate(others):
        begin, end = max(new.low, other.low), min(new.high, other.high)
        shared = touched[begin - low : end - low] & other.mask(begin, end)
        if shared.any():
            return index, np.flatnonzero(shared) + begin
    return None


def describe(offsets: Offsets) -> str:
    """Ascending offsets in words, as half-open ranges."""
    breaks = np.flatnonzero(np.diff(offsets) != 1) + 1
    starts, ends = offsets[np.r_[0, breaks]], offsets[np.r_[breaks - 1, -1]] + 1
    shown = [f"{a}:{b}" for a, b in zip(starts[:_RUNS_SHOWN], ends[:_RUNS_SHOWN], strict=True)]
    if len(starts) > _RUNS_SHOWN:
        shown.append(f"... ({len(offsets)} bytes in all)")
    return f"bytes {', '.join(shown)}"
