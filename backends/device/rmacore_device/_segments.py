"""Segments of GPU memory that the ranks share by CUDA IPC.

An IPC handle stands for a whole allocation, whichever address in it was exported, so a part of a
slab travels as a handle and an offset. An owner may free its part only after every peer has closed
it; each segment has a counter by which they say so.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from rmacore import api
from rmacore_device._counters import Counters
from rmacore_device._driver import DriverError, call, cu
from rmacore_device._gpu import Gpu
from rmacore_device._heap import Piece
from rmacore_device._joining import unavailable

Together = Callable[[Callable[[], Any]], list[Any]]
"""Collective. Calls a function on each rank; gives all the results, or raises on all ranks."""


class Export(NamedTuple):
    """What a rank tells its peers of its part."""

    handle: bytes
    offset: int
    in_slab: bool
    released: api.Counter


class PeerAddresses:
    """Where each rank's part is in this process. Queued work holds it, which keeps them open."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses


class PeerPart(NamedTuple):
    """A peer's part that the application has a view of."""

    address: int
    nbytes: int
    parts: PeerAddresses


class Segments:
    """A team's segments."""

    def __init__(self, gpu: Gpu, counters: Counters, rank: int, size: int) -> None:
        self._gpu = gpu
        self._counters = counters
        self._rank = rank
        self._size = size
        self._keys = itertools.count(1)
        self._parts: dict[int, PeerAddresses] = {}
        self._exported: dict[api.Counter, Piece] = {}
        self._retiring: set[api.Counter] = set()
        self._slabs: dict[bytes, int] = {}
        self._opened: set[int] = set()
        self._has_lent = False
        self._lent: weakref.WeakSet[PeerAddresses] = weakref.WeakSet()

    def allocate(
        self, nbytes: int, clear: Callable[[Piece], None], together: Together
    ) -> api.Segment:
        """Collective. If it fails, it does so on every rank."""
        key = next(self._keys)
        pieces: list[Piece] = []
        released: list[api.Counter] = []

        def export() -> Export:
            self.tidy()
            pieces.append(self._gpu.memory.take(nbytes, lent=True))
            clear(pieces[0])
            released.append(self._counters.new())
            return _export(pieces[0], released[0])

        # Peers close what is theirs to close, so that each owner can then free before it takes.
        together(self.tidy)
        try:
            exports: list[Export] = together(export)
        except BaseException:
            for counter in released:
                self._counters.free(counter)
            pieces.clear()
            raise
        piece = self._exported[released[0]] = pieces[0]
        parts = PeerAddresses([piece.address] * self._size)
        allocations: list[int] = []
        counters = [export.released for export in exports]
        finaliser = weakref.finalize(
            parts, self._gpu.later, lambda: self._release(allocations, counters)
        )
        finaliser.atexit = False

        def open_all() -> None:
            for rank, export in enumerate(exports):
                if rank != self._rank:
                    parts.addresses[rank] = self._open(rank, export, allocations) + export.offset

        together(open_all)
        self._parts[key] = parts
        return api.Segment(key, piece.address, nbytes, piece)

    def _open(self, rank: int, export: Export, allocations: list[int]) -> int:
        if export.in_slab and export.handle in self._slabs:
            return self._slabs[export.handle]
        handle = cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), export.handle, len(export.handle))
        flags = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        with self._gpu.unblocked("open a peer's window"):
            try:
                address = int(call(cu.cuIpcOpenMemHandle, handle, flags))
            except DriverError as error:
                raise unavailable(
                    f"rank {self._rank} cannot open the GPU memory of rank {rank} ({error}); their "
                    "GPUs need peer access, and a job's device cgroup must admit them all"
                ) from None
        self._opened.add(address)
        if export.in_slab:
            self._slabs[export.handle] = address
        else:
            allocations.append(address)
        return address

    def _release(self, allocations: list[int], counters: list[api.Counter]) -> None:
        if self._has_lent:  # The application's kernels may still be using a view.
            self._gpu.synchronize()
        for address in self._opened.intersection(allocations):
            self._opened.remove(address)
            call(cu.cuIpcCloseMemHandle, address)
        for counter in counters:
            self._counters.add(counter, 1)
        self._retiring.add(counters[self._rank])

    def local(self, remote: api.Remote) -> api.Local:
        """The same bytes, at their address in this process."""
        parts = self._find(remote.segment)
        address = parts.addresses[remote.rank]
        return api.Local(
            remote.form, address, parts, True, start=remote.start, nbytes=remote.nbytes
        )

    def lend(self, segment: api.Segment, rank: int, nbytes: int) -> PeerPart:
        """A peer's part, which stays open while the result is referenced and the team is."""
        parts = self._find(segment)
        self._has_lent = True
        self._lent.add(parts)
        part = PeerPart(parts.addresses[rank], nbytes, parts)
        self._gpu.viewed.setdefault(parts, []).append(range(part.address, part.address + nbytes))
        return part

    def word(self, word: api.Word) -> tuple[int, PeerAddresses]:
        """A word's address in this process, and what keeps it valid."""
        parts = self._find(word.segment)
        return parts.addresses[word.rank] + word.offset, parts

    def _find(self, segment: api.Segment) -> PeerAddresses:
        try:
            return self._parts[segment.key]
        except KeyError:
            raise api.ClosedError("the window is closed") from None

    def free(self, segment: api.Segment) -> None:
        """Leaves the driver's part to the next ``allocate``: it could wait for any kernel."""
        self._parts.pop(segment.key, None)

    def tidy(self) -> None:
        """Closes what this rank is done with, and lets go of what every rank has closed."""
        with self._gpu.lock:
            self._gpu.tidy()
            done = [each for each in self._retiring if self._counters.read(each) == self._size]
            for counter in done:
                self._retiring.remove(counter)
                self._exported.pop(counter, None)
                self._counters.free(counter)
            if done:
                self._gpu.tidy()

    def close_imports(self) -> None:
        """No kernel may use the peers' parts any more, and no wait be pending."""
        self._parts.clear()
        for parts in self._lent:
            self._gpu.viewed.pop(parts, None)
        while self._opened:
            call(cu.cuIpcCloseMemHandle, self._opened.pop())

    def close_exports(self, *, unused: bool) -> None:
        """Lets go of this rank's parts; for good, unless every peer has closed them."""
        if not unused:
            self._gpu.abandoned += self._exported.values()
        self._exported.clear()


def _export(piece: Piece, released: api.Counter) -> Export:
    allocation = piece.allocation
    if not allocation.handle:
        handle = call(cu.cuIpcGetMemHandle, allocation.address)
        allocation.handle = ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)
    return Export(
        allocation.handle, piece.address - allocation.address, allocation.is_slab, released
    )
