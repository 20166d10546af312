"""The quick way of ``bind``: new addresses in a native run's table, for arrays that lie alike.

The table names memory by base addresses. This rank's arrays have their own. A peer's array has the
base of that peer's part of its window or, outside windows, its address in that peer's process.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rmacore._memory.arrays import Array
from rmacore._team.team import Team
from rmacore._team.windows import Window
from rmacore.api import Counter
from rmacore.toolkit._agreement import Round
from rmacore.toolkit._schedule.negotiation import may_be_read

# No element needs more alignment than this.
_ALIGNMENT = 16


class _Planned(NamedTuple):
    """Where an array lay, and all else about it that the steps depend on."""

    address: int
    window: int | None
    """The key of its window's segment."""
    offset: int
    """In that window."""
    strides: tuple[int, ...]
    on_device: bool
    alignment: int
    low: int
    high: int
    """The bounds of its bytes, from its address."""
    is_written: bool


Moves = tuple[dict[int, int], dict[int, tuple[int, int]]]
"""A rank's arrays by their planned addresses: where each is now. And its planned windows by key:
the window that those arrays are in now, and how much further on."""


class Addresses:
    """Where a run's arrays were when it was planned. It holds none of them."""

    def __init__(
        self, team: Team, run: Any, arrays: Sequence[Array], written: Sequence[bool]
    ) -> None:
        self._team, self._run = team, run
        self._bases: dict[tuple[int, int], int] = {}
        """By rank and planned window, which may be closed by the time of a later ``bind``."""
        self._planned: list[_Planned] | None = None
        self._peers: Collection[int] = ()
        if hasattr(run, "_move_bases") and all(array.strides is not None for array in arrays):
            self._planned = list(map(self._described, arrays, written))
            self._peers = run._reached_ranks()

    @cached_property
    def _is_mapped(self) -> bool:
        counter_of = self._team._transport.mapped_counter
        return all(counter_of(Counter(rank, 0)) for rank in self._peers)

    def moves(self, arrays: Sequence[Array]) -> Moves | None:
        """None unless the planned steps would suit these arrays."""
        if self._planned is None:
            return None
        addresses: dict[int, int] = {}
        shifts: dict[int, tuple[int, int]] = {}
        containing, is_read = self._team._windows.containing, self._run._is_read_by_peers()
        for old, array in zip(self._planned, arrays, strict=True):
            planned, window, offset, strides, on_device, alignment, _, _, is_written = old
            segment = containing(address := array.address)
            if (
                (array.strides, array.on_device, not segment)
                != (strides, on_device, window is None)
                or (address - planned) % alignment
                or addresses.setdefault(planned, address) != address
            ):
                return None
            if segment and window is not None:
                shift = segment.key, address - segment.address - offset
                if shifts.setdefault(window, shift) != shift:
                    return None
            elif is_read and not is_written and not may_be_read(array):
                return None
        # Steps between two arrays are left out where those are the same one, and only there.
        return (addresses, shifts) if len({*addresses.values()}) == len(addresses) else None

    def are_apart(self, arrays: Sequence[Array]) -> bool:
        """Whether arrays that have ``moves`` are clear of each other, as those planned were."""
        return self._were_apart and self._are_apart_by_bounds(arrays)

    @cached_property
    def _were_apart(self) -> bool:
        return self._are_apart_by_bounds(self._planned or ())

    def _are_apart_by_bounds(self, arrays: Sequence[Array | _Planned]) -> bool:
        pairs = zip(self._planned or (), arrays, strict=True)
        end = 0
        for low, high in sorted([(a.address + old.low, a.address + old.high) for old, a in pairs]):
            if low < end:
                return False
            end = high
        return True

    def offer(self, moves: Moves | None, own: Round) -> None:
        """Fills in the round of ``bind``."""
        own.hints["the windows"] = hash(tuple(self._team._segments))
        own.marks["lie otherwise"], own.marks["unmapped"] = not moves, not self._is_mapped
        own.marks["in windows"] = bool(moves and moves[1])
        if moves:
            own.messages = dict.fromkeys(self._peers, pickle.dumps(moves))

    def may_move(self, everyone: Round) -> bool:
        marks = everyone.marks
        lacks_windows = marks["unmapped"] or "the windows" in everyone.differing
        return not (marks["lie otherwise"] or (marks["in windows"] and lacks_windows))

    def move(self, arrays: Sequence[Array], moves: Moves, everyone: Round) -> set[Window]:
        """Points the run at the arrays of the ranks' offers, and returns their windows."""
        team = self._team
        told = {rank: pickle.loads(data) for rank, data in everyone.messages.items()}
        bases: dict[int | None, dict[int, int]] = {rank: each[0] for rank, each in told.items()}
        here = bases[None] = moves[0]
        owners: dict[int, object] = {}
        windows = set()
        for rank, (_, shifts) in (*told.items(), (team.rank, moves)):
            for planned, (key, shift) in shifts.items():
                if (rank, planned) not in self._bases:
                    self._bases[rank, planned] = self._base_of(planned, rank)
                base = self._bases[rank, planned]
                here[base], owners[base] = (
                    self._base_of(key, rank) + shift,
                    team._segments[key].owner,
                )
                windows.add(team._windows.windows[key])
        for old, array in zip(self._planned or (), arrays, strict=True):
            owners[old.address] = array.owner, owners.get(old.address)
        self._run._move_bases(bases, owners)
        return windows

    def _base_of(self, key: int, rank: int) -> int:
        return self._team._transport.mapped(self._team._segments[key], rank) or 0

    def _described(self, array: Array, is_written: bool) -> _Planned:
        address, strides, itemsize = array.address, array.strides, array.dtype.itemsize
        segment = self._team._windows.containing(address)
        window, offset = (segment.key, address - segment.address) if segment else (None, 0)
        alignment = min(itemsize & -itemsize or 1, _ALIGNMENT)
        low, high = 0, itemsize
        for length, stride in zip(array.shape, strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return _Planned(
            address, window, offset, strides, array.on_device, alignment, low, high, is_written
        )
