"""Copies on the GPU of the host arrays in a schedule, filled at its start and read at its end."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace

from rmacore import api
from rmacore.toolkit._memory import stored
from rmacore_device._gpu import Gpu
from rmacore_device._tiling import WIDEST
from rmacore_device._transfers import GpuTransfer


class Mirrors:
    """A GPU copy of each range of host memory that the transfers touch."""

    def __init__(self, gpu: Gpu, transfers: Sequence[GpuTransfer]) -> None:
        read = [stored(each.source) for each in transfers]
        read += [each.target for each in transfers if each.reduction]
        read = [side for side in read if not side.on_device]
        written = [stored(each.target) for each in transfers if not each.target.on_device]
        spans: list[list[int]] = []
        for low, high in sorted(map(_span, read + written)):
            if spans and low < spans[-1][1]:
                spans[-1][1] = max(high, spans[-1][1])
            else:
                spans.append([low, high])
        self._lows = [low for low, _ in spans]
        self._pieces = [gpu.memory.take(high - low) for low, high in spans]
        self.nbytes = sum(piece.nbytes for piece in self._pieces)
        self.uploads = [(side, self.of(side)) for side in read]
        self.downloads = [(self.of(side), side) for side in written]

    def of(self, side: api.Local) -> api.Local:
        """Where kernels find these bytes."""
        if side.on_device:
            return side
        index = bisect.bisect(self._lows, _span(side)[0]) - 1
        piece = self._pieces[index]
        address = piece.address + side.address - self._lows[index]
        return replace(side, address=address, owner=piece, on_device=True)


def _span(side: api.Local) -> tuple[int, int]:
    """The range of addresses, widened so that a mirror is aligned as its original is."""
    return (side.address + side.form.low) // WIDEST * WIDEST, side.address + side.form.high
