"""From a rank's map to who gets which blocks, and from what it is told to where blocks end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore._memory.forms import Int64s
from rmacore._native import _slots

Slots: TypeAlias = NDArray[np.int32]

MOST_SLOTS = 2**31 - 1
NO_SLOTS: Slots = np.empty(0, np.int32)
# What an origin table holds in place of a slot, as in _native/slots/slots.h.
UNWANTED, AWAITED = -1, -2


class Departures(NamedTuple):
    """A rank's live blocks, by the rank that they go to (itself included), in order of slot."""

    live: Slots
    """Every one of ``slots``."""
    slots: dict[int, Slots]
    finals: dict[int, Slots] | None
    """Their slots on that rank, if the map says. One that cannot exist is -1."""


class Arrivals(NamedTuple):
    """Where a rank's blocks end."""

    origin: Slots
    """For each slot, the one whose block must end in it, ``AWAITED`` or ``UNWANTED``."""
    finals: dict[int, Slots]
    """The final slots of the blocks from each other rank."""


class BadFinal(Exception):
    """A final slot is out of range, or named twice."""

    def __init__(self, slot: int) -> None:
        self.slot = slot


def depart(rank: int, size: int, ranks: Int64s, indices: Int64s | None) -> Departures:
    """Groups a map, given as contiguous arrays of one length. ``IndexError`` for a wrong rank."""
    counts = np.zeros(size, np.int64)
    if (slot := _slots.count(ranks, counts)) is not None:
        raise IndexError(
            f"slot {slot} of rank {rank} goes to rank {ranks[slot]}: the team has ranks 0 to "
            f"{size - 1}, and -1 marks a dead slot"
        )
    ends = np.cumsum(counts)
    live = np.empty(ends[-1], np.int32)
    finals = np.empty(0 if indices is None else live.size, np.int32)
    _slots.group(ranks, ranks[:0] if indices is None else indices, ends - counts, live, finals)
    parts = {to: slice(ends[to] - counts[to], ends[to]) for to in np.flatnonzero(counts).tolist()}
    return Departures(
        live,
        {to: live[part] for to, part in parts.items()},
        None if indices is None else {to: finals[part] for to, part in parts.items()},
    )


def arrive_at(rank: int, capacity: int, staying: Slots, finals: Mapping[int, Slots]) -> Arrivals:
    """Places blocks at the ``finals`` that each rank, this one included, has named."""
    origin = np.full(capacity, UNWANTED, np.int32)
    for sender in sorted(finals):
        wrong = _slots.claim(origin, finals[sender], staying if sender == rank else NO_SLOTS)
        if wrong is not None:
            raise BadFinal(int(finals[sender][wrong]))
    return Arrivals(origin, {sender: each for sender, each in finals.items() if sender != rank})


def arrive_packed(
    rank: int, capacity: int, staying: Slots, counts: Mapping[int, int], order: str
) -> Arrivals:
    """Places ``counts`` blocks from other ranks, and those that stay, at the front. All fit."""
    total = sum(counts.values()) + staying.size
    origin = np.full(capacity, UNWANTED, np.int32)
    if order == "source":
        before = sum(count for sender, count in counts.items() if sender < rank)
        after = before + staying.size
        origin[:total] = AWAITED
        origin[before:after] = staying
        holes = np.r_[np.arange(before, dtype=np.int32), np.arange(after, total, dtype=np.int32)]
    else:
        inside, outside = np.split(staying, [np.searchsorted(staying, np.int32(total))])
        _slots.claim(origin, inside, inside)
        holes = np.flatnonzero(origin[:total] == UNWANTED).astype(np.int32)
        origin[holes] = AWAITED
        origin[holes[holes.size - outside.size :]] = outside
    finals, start = {}, 0
    for sender in sorted(counts):
        finals[sender] = holes[start : start + counts[sender]]
        start += counts[sender]
    return Arrivals(origin, finals)
