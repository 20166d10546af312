"""The accesses to one rank's part of a segment that something may still race with."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rmacore_sim._clocks import Clock, Clocks
from rmacore_sim._footprints import Footprint, Offsets, first_overlap
from rmacore_sim._sites import Site

READ, WRITE, STORE = "read", "write", "store"

_FIELDS, _LEAST_ROWS = 8, 32
# The masks of old local stores are forgotten beyond this many bytes.
_MOST_WEIGHT = 32 << 20


class Operation(NamedTuple):
    """An operation as a report names it."""

    what: str
    who: str
    site: Site
    since: Site | None = None
    """Of a local store, which is only known to lie between two calls."""

    def __str__(self) -> str:
        where = f"between {self.since} and {self.site}" if self.since else f"at {self.site}"
        return f"{self.what} by {self.who} {where}"


class Access(NamedTuple):
    operation: Operation
    footprint: Footprint
    kind: Hashable
    """Accesses of the same kind do not conflict, unless that is ``WRITE``."""
    components: tuple[int, int]
    """It happens before any clock in which either component has reached ``time``."""
    time: int


class History:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._accesses: list[Access] = []
        self._rows: dict[Hashable, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._weight = 0
        # The accesses' ranges and times as columns, to rule most of them out in one pass.
        self._table = np.empty((_FIELDS, _LEAST_ROWS), np.int64)

    def conflict(self, new: Access, known: Clock) -> tuple[Access, Offsets] | None:
        """An earlier access that races with ``new``, and the bytes that they share."""
        if not self._accesses:
            return None
        ours = new.footprint
        low, high, period, width, kind, time, first, second = self._table[:, : len(self._accesses)]
        rows = ((low < ours.high) & (high > ours.low)).nonzero()[0]
        if rows.size:
            rows = rows[np.maximum(known[first[rows]], known[second[rows]]) < time[rows]]
        if rows.size and new.kind != WRITE:
            rows = rows[kind[rows] != self._kinds.get(new.kind, -1)]
        if rows.size > 1:
            # Columns of one array span the same range, but differ in their phase.
            cycle = np.maximum(np.gcd(period[rows], ours.period), 1)
            phase = (low[rows] - ours.low) % cycle
            rows = rows[(phase < ours.width) | (cycle - phase < width[rows])]
        suspects = [self._accesses[row] for row in rows]
        found = suspects and first_overlap(ours, [each.footprint for each in suspects])
        return (suspects[found[0]], found[1]) if found else None

    def add(self, access: Access) -> None:
        if len(self._accesses) == self._table.shape[1] or self._weight > 2 * _MOST_WEIGHT:
            self._compact()
        self._insert(access)

    def _insert(self, access: Access) -> None:
        footprint = access.footprint
        # A repeat replaces the earlier access: whatever races with that races with this too.
        key = footprint.key, access.kind, access.components
        row = self._rows.setdefault(key, len(self._accesses))
        self._accesses[row : row + 1] = [access]
        self._weight += footprint.weight
        kind = self._kinds.setdefault(access.kind, len(self._kinds))
        extent = footprint.low, footprint.high, footprint.period, footprint.width
        self._table[:, row] = *extent, kind, access.time, *access.components

    def _compact(self) -> None:
        floor = self._clocks.lower_bound()
        kept, weight = [], 0
        for access in reversed(self._accesses):
            if all(floor[component] < access.time for component in access.components):
                weight += access.footprint.weight
                if weight <= _MOST_WEIGHT or not access.footprint.weight:
                    kept.append(access)
        self._accesses, self._rows, self._weight = [], {}, 0
        self._table = np.empty((_FIELDS, max(_LEAST_ROWS, 2 * len(kept))), np.int64)
        for access in reversed(kept):
            self._insert(access)
