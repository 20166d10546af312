"""The accesses to one rank's part of a segment that something may still race with."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rmacore_sim._clocks import Clock, Clocks
from rmacore_sim._footprints import Footprint, Offsets, first_overlap
from rmacore_sim._sites import Site

READ, WRITE, STORE = "read", "write", "store"

_LEAST_ROWS = 32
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
    """Two accesses of one kind need no order, unless that is ``WRITE``."""
    witnesses: tuple[int, int]
    """It is over for whoever knows either of these components at ``time``."""
    time: int


class History:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._accesses: list[Access] = []
        self._rows: dict[Hashable, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._weight = 0
        # A column for each access, so that all but the few suspects are ruled out at once.
        self._table = np.empty((6, _LEAST_ROWS), np.int64)

    def conflict(self, new: Access, known: Clock) -> tuple[Access, Offsets] | None:
        """An earlier access that races with ``new``, and the bytes that they share."""
        if not self._accesses:
            return None
        low, high, kind, time, first, second = self._table[:, : len(self._accesses)]
        suspect = (low < new.footprint.high) & (high > new.footprint.low)
        suspect &= np.maximum(known[first], known[second]) < time
        if new.kind != WRITE:
            suspect &= kind != self._kinds.get(new.kind, -1)
        suspects = [self._accesses[row] for row in suspect.nonzero()[0]]
        found = suspects and first_overlap(new.footprint, [each.footprint for each in suspects])
        return (suspects[found[0]], found[1]) if found else None

    def add(self, access: Access) -> None:
        if len(self._accesses) == self._table.shape[1] or self._weight > 2 * _MOST_WEIGHT:
            self._compact()
        self._insert(access)

    def _insert(self, access: Access) -> None:
        footprint = access.footprint
        # Whatever races with an access also races with a later repeat, which takes its place.
        key = footprint.key, access.kind, access.witnesses
        row = self._rows.setdefault(key, len(self._accesses))
        self._accesses[row : row + 1] = [access]
        self._weight += footprint.weight
        kind = self._kinds.setdefault(access.kind, len(self._kinds))
        self._table[:, row] = footprint.low, footprint.high, kind, access.time, *access.witnesses

    def _compact(self) -> None:
        floor = self._clocks.common_knowledge()
        kept, weight = [], 0
        for access in reversed(self._accesses):
            if all(floor[witness] < access.time for witness in access.witnesses):
                weight += access.footprint.weight
                if weight <= _MOST_WEIGHT or not access.footprint.weight:
                    kept.append(access)
        self._accesses, self._rows, self._weight = [], {}, 0
        self._table = np.empty((6, max(_LEAST_ROWS, 2 * len(kept))), np.int64)
        for access in reversed(kept):
            self._insert(access)
