"""A team's link: two-sided messages on a communicator of its own."""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.toolkit._tasks import LOCK, keep_for_ever
from rmacore_mpi import _native

# The first of the channels in rmacore/include/rmacore_link.h, which are tags.
_MESSAGE_TAG = 0
# So many receives stand ready.
_RING = 8
# In the order of _native.c, which knows how these libraries pass their handles.
_FUNCTIONS = ("Isend", "Irecv", "Test", "Start", "Cancel", "Request_free")
_KNOWN_LIBRARIES = ("MPICH", "Intel MPI", "MVAPICH", "MVAPICH2", "Open MPI")


def has_native_link() -> bool:
    return MPI.get_vendor()[0] in _KNOWN_LIBRARIES and bool(_function_addresses())


@functools.cache
def _function_addresses() -> list[int]:
    """Empty unless all are found. A profiling tool's own come first, as they do for mpi4py."""
    libraries = ctypes.CDLL(None), ctypes.CDLL(MPI.__file__)
    addresses = []
    for name in _FUNCTIONS:
        found = [getattr(each, f"MPI_{name}") for each in libraries if hasattr(each, f"MPI_{name}")]
        addresses.append(found and ctypes.cast(found[0], ctypes.c_void_p).value)
    return addresses if all(addresses) else []  # type: ignore[return-value]


class MpiLink(toolkit.Link):
    """Messages go to a ring of persistent receives, which keeps each sender's order."""

    description = "MPI messages, sent from Python since the native link does not know this library"

    def __init__(self, comm: MPI.Intracomm) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.comm = comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._pending: deque[MPI.Request] = deque()
        self._ring: deque[tuple[MPI.Prequest, memoryview]] = deque()
        for buffer in np.empty((_RING, self.max_message_bytes), np.uint8):
            request = comm.Recv_init(buffer, MPI.ANY_SOURCE, _MESSAGE_TAG)
            request.Start()
            self._ring.append((request, buffer.data))
        self._has_arrived, self._front = self._ring[0][0].Test, self._ring[0][1]

    def send(self, rank: int, message: memoryview) -> Callable[[], bool]:
        pending = self._pending
        while pending and pending[0].Test():
            pending.popleft()
        request = self.comm.Isend(message, rank, _MESSAGE_TAG)
        if not request.Test():
            pending.append(request)  # It keeps the message alive.
        return request.Test

    def receive(self) -> memoryview | None:
        # A persistent request that has ended tests true until it is started again.
        return self._front if self._has_arrived() else None

    def release(self) -> None:
        ring = self._ring
        ring[0][0].Start()
        ring.rotate(-1)
        self._has_arrived, self._front = ring[0][0].Test, ring[0][1]

    def sleep(self, seconds: float) -> None:
        for link in _abandoned:
            with LOCK:
                link._discard_late_messages()
        super().sleep(seconds)

    def close(self, abandoned: bool) -> None:
        for request, _ in self._ring:
            if not request.Get_status():
                request.Cancel()
        if abandoned:
            # The communicator stays, for late messages.
            keep_for_ever(self)
            _abandoned.append(self)
            self._discard_late_messages()
            return
        for request, _ in self._ring:
            request.Wait()
            request.Free()
        MPI.Request.Waitall(list(self._pending))
        self.comm.Free()

    def _discard_late_messages(self) -> None:
        """Receives what was sent to an abandoned team, which could clog a connection for all."""
        status = MPI.Status()
        while message := self.comm.Improbe(status=status):
            self._pending.append(message.Irecv(bytearray(status.Get_count())))
        self._pending = deque(request for request in self._pending if not request.Test())


class NativeMpiLink(MpiLink):
    """Longer data travels apart from its message, straight from its source to its place."""

    description = "MPI messages"
    max_message_bytes = (32 << 10) + 64

    def __init__(self, comm: MPI.Intracomm) -> None:
        super().__init__(comm)
        words = [*_function_addresses(), MPI._sizeof(MPI.Comm) == 8, comm.handle, MPI.BYTE.handle]
        words.append(len(self._ring))
        for request, buffer in self._ring:
            words += request.handle, MPI.buffer(buffer).address
        packed = np.array([word % 2**64 for word in words], np.uint64).tobytes()
        self._memory = _native.make_link(self.max_message_bytes, packed)
        self.table = MPI.buffer(self._memory).address


_abandoned: list[MpiLink] = []
