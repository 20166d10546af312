"""Memory for large results.

The allocator gives a large array back to the system when it is dropped, and touching a new one
can cost more than filling it. So a router that makes such results call after call uses their memory
again, once nothing refers to it.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._native import core
from rmacore.api import Segment
from rmacore.toolkit._memory import LINE, host_array, round_up

_LEAST_BYTES, _MOST_BYTES_KEPT = 128 << 10, 32 << 20
# Nothing is kept until this many calls have had large results, or for longer than so many calls.
_LEAST_STREAK, _IDLE_CALLS = 3, 4
# Counts vary from call to call, so a buffer has this share to spare.
_HEADROOM = 1 / 8


@dataclass(eq=False)
class _Buffer:
    memory: NDArray[np.uint8]
    last_call: int = 0
    loan: weakref.ref[Any] | None = None
    """Alive as long as any array over the memory is."""

    def suits(self, nbytes: int) -> bool:
        return nbytes <= self.memory.size - LINE < 2 * nbytes and not (
            self.loan and self.loan() is not None
        )


class ResultPool:
    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self._last_call = self._streak = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], call: int) -> NDArray[Any]:
        """A new array for the router's call of that number."""
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self._find(nbytes, call) if nbytes >= _LEAST_BYTES else None
        if buffer is None:
            return np.empty(shape, dtype)
        loan = buffer.memory.view()
        buffer.loan, buffer.last_call = weakref.ref(loan), call
        memory = Segment(0, round_up(core.address_of(loan)), nbytes, loan)
        result: NDArray[Any] = host_array(memory, shape, dtype, "C")
        return result

    def forget_idle(self, call: int) -> None:
        self.buffers = [each for each in self.buffers if call - each.last_call <= _IDLE_CALLS]

    def _find(self, nbytes: int, call: int) -> _Buffer | None:
        if call != self._last_call:
            self._streak = self._streak + 1 if call - self._last_call <= _IDLE_CALLS else 1
            self._last_call = call
        for buffer in self.buffers:
            if buffer.suits(nbytes):
                return buffer
        size = nbytes + int(_HEADROOM * nbytes) + LINE
        kept = sum(each.memory.size for each in self.buffers)
        if self._streak < _LEAST_STREAK or kept + size > _MOST_BYTES_KEPT:
            return None
        self.buffers.append(_Buffer(np.empty(size, np.uint8)))
        return self.buffers[-1]
