"""One rank's part of a segment, and the copies of bytes by which changes are noticed."""

from dataclasses import replace
from typing import Any

import numpy as np

from rmacore import toolkit
from rmacore.api import Local, Remote, Segment
from rmacore_sim._clocks import Clocks
from rmacore_sim._footprints import Offsets, Stored, describe
from rmacore_sim._history import History
from rmacore_sim._network import Cell
from rmacore_sim._sites import Site


def packed(side: Local) -> bytearray:
    """The bytes as they are now, in their sequence."""
    data = bytearray(side.nbytes)
    if data:
        toolkit.copy(side, toolkit.local_bytes(data))
    return data


def changed_bytes(side: Local, before: bytearray) -> str | None:
    """Which bytes of a source, counted in the order sent, differ from ``before``."""
    now = packed(side)
    if now == before:
        return None
    return describe(np.flatnonzero(np.frombuffer(now, np.uint8) != np.frombuffer(before, np.uint8)))


class Memory:
    def __init__(self, segment: Segment, rank: int, clocks: Clocks) -> None:
        self.segment, self.rank = segment, rank
        self.history = History(clocks)
        self.words: dict[int, Cell] = {}
        """The integers that are used to synchronise, by offset."""
        self.overwritten = False
        """Whether a put has landed here before."""
        self._window: tuple[Site, tuple[int, ...], np.dtype[Any], Any] | None = None
        self._bytes = toolkit.view(segment.address, segment.nbytes)
        self._shadow: bytearray | None = None

    def become_window(
        self, site: Site, shape: tuple[int, ...], dtype: np.dtype[Any], order: str
    ) -> None:
        self._window = site, shape, dtype, order

    def watch(self) -> None:
        """Keeps a copy from now on, so that local stores show."""
        self._shadow = bytearray(self._bytes)
        self._shadow_address = toolkit.local_bytes(self._shadow).address

    def local(self, place: Remote) -> Local:
        segment = self.segment
        return Local(
            place.form, segment.address, segment.owner, start=place.start, nbytes=place.nbytes
        )

    def accept(self, written: Local) -> None:
        """Notes that the simulation wrote these bytes, so that they pass for no local store."""
        if self._shadow is not None and written.nbytes:
            address = self._shadow_address + written.address - self.segment.address
            toolkit.copy(written, replace(written, address=address))

    def stores(self) -> Stored | None:
        """What the application has changed since the last look."""
        if self._shadow is None or self._shadow == self._bytes:
            return None
        now, before = np.frombuffer(self._bytes, np.uint8), np.frombuffer(self._shadow, np.uint8)
        changed = now != before
        before[:] = now
        return Stored(changed)

    def describe(self, offsets: Offsets) -> str:
        if self._window is None:
            return f"{describe(offsets)} of rank {self.rank}'s staging memory"
        site, shape, dtype, order = self._window
        index = np.unravel_index(offsets[0] // dtype.itemsize, shape, order) if shape else ()
        return (
            f"{describe(offsets)} (from element {[int(i) for i in index]}) of rank {self.rank}'s "
            f"part of the {dtype} window made at {site}"
        )
