"""Memory handed out from slabs, so that most requests never reach the driver.

The driver's allocations and frees may wait for every stream, and so for a wait that only this
thread could release.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections import deque
from typing import Protocol

from rmacore.toolkit._memory import round_up
from rmacore_device._driver import call, cu

ALIGNMENT = 256
# An IPC handle exposes whole pages of this size, so no allocation shares one.
_PAGE = 2 << 20


class WaitTracker(Protocol):
    """What a heap asks of its GPU: whether a wait is pending there."""

    lock: threading.RLock

    def blocked(self) -> bool: ...

    def unblocked(self, what: str) -> contextlib.AbstractContextManager[None]: ...


class Allocation:
    """One allocation of the driver's. ``host`` is the CPU's address of pinned memory, else 0."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        self.nbytes = round_up(nbytes, _PAGE)
        self.host = 0
        if pinned:
            flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            self.host = int(call(cu.cuMemHostAlloc, self.nbytes, flags))
            self.address = int(call(cu.cuMemHostGetDevicePointer, self.host, 0))
        else:
            self.address = int(call(cu.cuMemAlloc, self.nbytes))
        self.handle = b""
        """Its IPC handle, once it has been exported."""
        self.is_slab = False
        self.gaps = [(0, self.nbytes)]
        """The offsets and lengths of a slab that are free, in order."""

    def free(self) -> None:
        """Frees GPU memory. Pinned memory is all in slabs, which are never freed."""
        call(cu.cuCtxSynchronize)
        call(cu.cuMemFree, self.address)


Extent = tuple[Allocation, int, int]


class Piece:
    """Memory of an allocation. It goes back to its heap when nothing refers to it any more."""

    def __init__(
        self, allocation: Allocation, offset: int, nbytes: int, returns: deque[Extent]
    ) -> None:
        self.allocation = allocation
        self.address = allocation.address + offset
        self.host = allocation.host + offset
        self.nbytes = nbytes
        self._returns = returns
        self._offset = offset

    def __del__(self) -> None:
        # Take no lock and make no driver call: a finaliser may run anywhere.
        self._returns.append((self.allocation, self._offset, self.nbytes))


class Heap:
    """GPU or pinned memory, from slabs that are never freed. Large pieces are allocated alone."""

    def __init__(self, gpu: WaitTracker, slab_bytes: int, *, pinned: bool) -> None:
        self._gpu = gpu
        self._slab_bytes = slab_bytes
        self._pinned = pinned
        self._lock = threading.Lock()
        self._slabs: list[Allocation] = []
        self._returned: deque[Extent] = deque()
        self._quarantined: deque[Extent] = deque()
        self._unused_allocations: deque[Extent] = deque()
        self._add_slab()

    def take(self, nbytes: int, *, lent: bool = False) -> Piece:
        """At least ``nbytes``, not cleared.

        A piece that is ``lent`` to the application may still be in use by its kernels when it
        comes back, so it is reused only after the GPU has been idle.
        """
        nbytes = round_up(max(nbytes, 1), ALIGNMENT)
        what = f"allocate {nbytes} bytes"
        if nbytes > self._slab_bytes // 4:
            with self._gpu.unblocked(what):
                self.free_unused()
                return Piece(Allocation(nbytes, self._pinned), 0, nbytes, self._unused_allocations)
        while not (place := self._carve(nbytes)):
            with self._gpu.unblocked(what):
                self._make_room()
        piece = Piece(*place, nbytes, self._quarantined if lent else self._returned)
        self._keep_headroom()
        return piece

    def _keep_headroom(self) -> None:
        """Leaves half a slab free for what is taken behind a wait, when the heap cannot grow."""
        half = self._slab_bytes // 2
        if any(length >= half for slab in self._slabs for _, length in slab.gaps):
            return
        with self._gpu.lock, contextlib.suppress(MemoryError):
            if not self._gpu.blocked():
                self._make_room()
                self._take_back()
                self._keep_headroom()

    def free_unused(self) -> None:
        """Gives large pieces back to the driver. No wait may be pending."""
        while self._unused_allocations:
            self._unused_allocations.popleft()[0].free()

    def _make_room(self) -> None:
        count = len(self._quarantined)
        if not count:
            self._add_slab()
            return
        call(cu.cuCtxSynchronize)
        self._returned.extend([self._quarantined.popleft() for _ in range(count)])

    def _add_slab(self) -> None:
        slab = Allocation(self._slab_bytes, self._pinned)
        slab.is_slab = True
        self._slabs.append(slab)

    def _take_back(self) -> None:
        with self._lock:
            while self._returned:
                slab, offset, length = self._returned.popleft()
                _merge(slab.gaps, offset, length)

    def _carve(self, nbytes: int) -> tuple[Allocation, int] | None:
        self._take_back()
        with self._lock:
            for slab in self._slabs:
                for index, (offset, length) in enumerate(slab.gaps):
                    if length >= nbytes:
                        rest = [(offset + nbytes, length - nbytes)] if length > nbytes else []
                        slab.gaps[index : index + 1] = rest
                        return slab, offset
        return None


def _merge(gaps: list[tuple[int, int]], offset: int, length: int) -> None:
    index = bisect.bisect(gaps, (offset, 0))
    if index < len(gaps) and gaps[index][0] == offset + length:
        length += gaps.pop(index)[1]
    if index and sum(gaps[index - 1]) == offset:
        gaps[index - 1] = (gaps[index - 1][0], gaps[index - 1][1] + length)
    else:
        gaps.insert(index, (offset, length))
