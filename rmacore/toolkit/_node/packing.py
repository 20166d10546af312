"""Small legs that a mapped sender packs whole as it starts, for the receiver to unpack.

Copying short runs straight to a peer moves a cache line between the cores for each of them, and
packing moves only the bytes. Two buffers serve in turn, so a sender never waits before it packs.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rmacore.api import Await, Counter, Form, Leg, Local, Signal
from rmacore.toolkit._memory import LINE, round_up
from rmacore.toolkit._schedule.lowering import fused

# What a rank receives so in one run. Larger legs gain little, since they leave the cache anyway.
MOST_BYTES = 512 << 10
# Up to this size, a second copy takes less time than asking whether the receiver is ready.
SHORT_LEG_BYTES = 4 << 10


class Alternate(NamedTuple):
    """A copy whose source and target lie ``shifts`` bytes further on in every second run."""

    source: Local
    target: Local
    shifts: tuple[int, int]
    lane: int
    signal: Counter | None = None


def is_sparse(form: Form) -> bool:
    """Whether its bytes fill few of the cache lines that they touch, in whichever order."""
    length = form.nbytes // form.run_count
    if form.is_regular:
        for step, times in sorted((abs(step), times) for times, step in form.loops):
            length *= times if step == length else 1
    return length < min(LINE, form.nbytes)


def buffer_bytes(legs: Sequence[Leg]) -> int:
    """The size of each of the two buffers."""
    return round_up(sum(leg.here.nbytes for leg in legs))


def packing_steps(
    legs: Sequence[Leg], buffers: Local, unpacked: Counter, packed: Counter, lane: int
) -> list[Alternate | Signal | Await]:
    """The sender's. The last waits until the other buffer is empty, and ready for the next run."""
    shifts = 0, buffer_bytes(legs)
    *copies, last = (
        Alternate(*ends, shifts, lane) for ends in fused([*with_places(legs, buffers)])
    )
    return [*copies, last._replace(signal=packed), Await(unpacked, 0, 1, packed.rank, lane)]


def unpacking_steps(
    legs: Sequence[Leg], buffers: Local, packed: Counter, unpacked: Counter, lane: int
) -> list[Alternate | Signal | Await]:
    """The receiver's. The last says that the buffer is empty."""
    shifts, pairs = (buffer_bytes(legs), 0), [ends[::-1] for ends in with_places(legs, buffers)]
    copies = [Alternate(*ends, shifts, lane) for ends in fused(pairs)]
    return [Await(packed, 1, 1, unpacked.rank, lane), *copies, Signal(unpacked, lane)]


def with_places(legs: Sequence[Leg], buffers: Local) -> Iterator[tuple[Local, Local]]:
    offsets = itertools.accumulate((leg.here.nbytes for leg in legs), initial=buffers.form.offset)
    for leg, offset in zip(legs, offsets, strict=False):
        yield leg.here, Local(Form.run(leg.here.nbytes, offset), buffers.address, buffers.owner)
