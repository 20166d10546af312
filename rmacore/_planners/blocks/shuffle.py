"""The final positioning: one rank's permutation of its slots, as batches of independent copies."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rmacore._native import _slots
from rmacore._planners.blocks.routing import Slots


class Slide(NamedTuple):
    """Moves that keep the blocks' order, and all go one way. Both lists ascend.

    Like ``memmove``, it is safe batch by batch from the end that the blocks move towards.
    """

    sources: Slots
    targets: Slots


class Rotation(NamedTuple):
    """A cycle, cut into ``width`` pieces that advance side by side.

    The first ``width`` blocks of ``slots`` are put aside. Each other block moves ``width`` places
    towards the front of the list. Then those put aside fill its end, starting with number ``turn``.
    So a block is copied once, to a slot that was read just before and is still in the cache.
    """

    slots: Slots
    width: int
    turn: int


def plan_shuffle(origin: Slots, width: int) -> list[Slide | Rotation]:
    """Brings each block to the slot whose ``origin`` it is, with ``width`` blocks of scratch.

    ``origin`` is consumed. A slot with no origin may be overwritten.
    """
    first, second = np.empty_like(origin), np.empty_like(origin)
    if (count := _slots.in_order(origin, first, second)) is not None:
        return _slides(first[:count], second[:count])
    length, end_count = _slots.chain(origin, first, second)
    # Rotating all the chains as one leaves the first block of each at the end of the one before.
    # Rotating those ends backwards puts that right, so two lists do for any number of cycles.
    cycles = first[:length], second[:end_count][::-1]
    return [_rotation(cycle, width) for cycle in cycles if cycle.size > 1]


def _slides(sources: Slots, targets: Slots) -> list[Slide | Rotation]:
    down = sources > targets
    if down.all() or not down.any():
        return [Slide(sources, targets)] if sources.size else []
    return [Slide(sources[part], targets[part]) for part in (down, ~down)]


def _rotation(cycle: Slots, width: int) -> Rotation:
    # Use an odd width, so that the pieces of a regular cycle fall into different cache sets.
    width = min((width - 1) | 1, cycle.size)
    rows, longer = divmod(cycle.size, width)
    slots = np.empty(cycle.size, np.int32)
    table = slots[: rows * width].reshape(rows, width)
    long_pieces = cycle[: longer * (rows + 1)].reshape(longer, rows + 1)
    table[:, :longer] = long_pieces[:, :rows].T
    table[:, longer:] = cycle[long_pieces.size :].reshape(width - longer, rows).T
    slots[table.size :] = long_pieces[:, rows]
    return Rotation(slots, width, (longer + 1) % width)
