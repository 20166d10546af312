"""The quick way of ``bind``: new addresses in a native run's table, for arrays that lie alike.

The table names memory by base addresses. This rank's arrays have their own. A peer's array has the
base of that peer's part of its window or, outside windows, its address in that peer's process.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from rmacore._memory.arrays import Array
from rmacore._team.team import Team
from rmacore._team.windows import Window
from rmacore.api import Counter
from rmacore.toolkit._agreement import Round
from rmacore.toolkit._schedule.negotiation import is_readable

# No element needs more alignment than this.
_ALIGNMENT = 16


class _Place(NamedTuple):
    """Where an array lies."""

    address: int
    window: int | None
    """The key of its window's segment."""
    offset: int
    """In that window."""
    layout: tuple[object, ...]
    """All else that the steps depend on."""


Moves = tuple[dict[int, int], dict[int, tuple[int, int]]]
"""A rank's arrays by their planned addresses: where each is now. And its planned windows by key:
the window that those arrays are in now, and how much further on."""


class Addresses:
    """Where a schedule's arrays were when its run was planned. It holds none of them."""

    def __init__(self, team: Team, arrays: Sequence[Array]) -> None:
        self._team = team
        self._planned = list(map(self._place_of, arrays))
        self._bases: dict[tuple[int, int], int] = {}
        """By rank and planned window, which may be closed by the time of a later ``bind``."""
        self._is_mapped: bool | None = None

    def offer(self, run: Any, arrays: Sequence[Array], own: Round) -> Moves | None:
        """Fills in the round of ``bind``. None if this rank has no quick way."""
        moves = self._moves(arrays) if hasattr(run, "_move_bases") else None
        peers = run._reached_ranks() if moves else ()
        if moves and self._is_mapped is None:
            counter_of = self._team._transport.mapped_counter
            self._is_mapped = all(counter_of(Counter(rank, 0)) for rank in peers)
        own.hints["the windows"] = tuple(self._team._segments)
        own.marks["lie otherwise"] = not moves
        own.marks["in windows"], own.marks["unmapped"] = (
            bool(moves and moves[1]),
            not self._is_mapped,
        )
        own.messages = dict.fromkeys(peers, pickle.dumps(moves))
        return moves

    def may_move(self, everyone: Round) -> bool:
        marks = everyone.marks
        lacks_windows = marks["unmapped"] or "the windows" in everyone.differing
        return not (marks["lie otherwise"] or (marks["in windows"] and lacks_windows))

    def move(self, run: Any, arrays: Sequence[Array], moves: Moves, everyone: Round) -> set[Window]:
        """Points the run at the arrays of the ranks' offers, and returns their windows."""
        team, mapped = self._team, self._team._transport.mapped
        bases: dict[tuple[int | None, int], int] = {}
        owners: dict[int, list[object]] = {}
        windows = set()
        told = {rank: pickle.loads(data) for rank, data in everyone.messages.items()}
        for rank, (addresses, shifts) in (*told.items(), (team.rank, moves)):
            process = None if rank == team.rank else rank
            for planned, address in addresses.items():
                bases[process, planned] = address
            for planned, (key, shift) in shifts.items():
                if (rank, planned) not in self._bases:
                    self._bases[rank, planned] = mapped(team._segments[planned], rank) or 0
                base, segment = self._bases[rank, planned], team._segments[key]
                bases[None, base] = (mapped(segment, rank) or 0) + shift
                owners[base] = [segment.owner]
                windows.add(team._windows.windows[key])
        for place, array in zip(self._planned, arrays, strict=True):
            owners.setdefault(place.address, []).append(array.owner)
        run._move_bases(bases, owners)
        return windows

    def _moves(self, arrays: Sequence[Array]) -> Moves | None:
        """None unless the planned steps would suit these arrays."""
        addresses: dict[int, int] = {}
        shifts: dict[int, tuple[int, int]] = {}
        for old, array in zip(self._planned, arrays, strict=True):
            new = self._place_of(array)
            if array.strides is None or new.layout != old.layout:
                return None
            if addresses.setdefault(old.address, new.address) != new.address:
                return None
            if old.window is not None and new.window is not None:
                shift = new.window, new.offset - old.offset
                if shifts.setdefault(old.window, shift) != shift:
                    return None
        # Steps between two arrays are left out where those are the same one, and only there.
        return (addresses, shifts) if len({*addresses.values()}) == len(addresses) else None

    def _place_of(self, array: Array) -> _Place:
        address, itemsize = array.address, array.dtype.itemsize
        segment = self._team._windows.containing(address)
        layout = array.strides, address % min(itemsize & -itemsize or 1, _ALIGNMENT)
        if segment:
            return _Place(address, segment.key, address - segment.address, layout)
        reads = getattr(self._team._transport, "reads_processes", False)
        return _Place(address, None, 0, (*layout, array.on_device, reads and is_readable(array)))
