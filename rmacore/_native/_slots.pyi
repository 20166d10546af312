"""slots/slots.h says what each does. Arrays are contiguous, and callers answer for their sizes."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Slots: TypeAlias = NDArray[np.int32]
_Int64s: TypeAlias = NDArray[np.int64]

def count(ranks: _Int64s, counts: _Int64s, /) -> int | None: ...
def group(
    ranks: _Int64s, indices: _Int64s, starts: _Int64s, slots: _Slots, finals: _Slots, /
) -> None: ...
def claim(origin: _Slots, finals: _Slots, sources: _Slots, /) -> int | None: ...
def land(
    origin: _Slots,
    live: _Slots,
    leaving: _Slots,
    finals: _Slots,
    rounds: _Int64s,
    leave_first: bool,
    landing: _Slots,
    /,
) -> None: ...
def in_order(origin: _Slots, sources: _Slots, targets: _Slots, /) -> int | None: ...
def chain(origin: _Slots, chain: _Slots, ends: _Slots, /) -> tuple[int, int]: ...
