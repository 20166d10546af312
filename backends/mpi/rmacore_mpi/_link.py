"""A team's link: two-sided messages on a communicator of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.toolkit._tasks import LOCK, keep_for_ever

_MESSAGE_TAG, _FIRST_PLAN_TAG = range(2)
# So many receives stand ready.
_RING = 8


class MpiLink(toolkit.Link):
    """Messages go to a ring of persistent receives, which keeps each sender's order."""

    description = "MPI messages"

    def __init__(self, comm: MPI.Intracomm) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.comm = comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._pending: deque[MPI.Request] = deque()
        self._persistent: list[MPI.Prequest] = []
        self._ring: deque[tuple[MPI.Prequest, memoryview]] = deque()
        for buffer in np.empty((_RING, self.max_message_bytes), np.uint8):
            request = comm.Recv_init(buffer, MPI.ANY_SOURCE, _MESSAGE_TAG)
            request.Start()
            self._ring.append((request, buffer.data))
        self._has_arrived, self._front = self._ring[0][0].Test, self._ring[0][1]
        self._tag_count = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) + 1 - _FIRST_PLAN_TAG
        self._next_tag = 0
        self._tags_in_use: set[int] = set()

    def send(self, rank: int, message: memoryview) -> Callable[[], bool]:
        pending = self._pending
        while pending and pending[0].Test():
            pending.popleft()
        request = self.comm.Isend(message, rank, _MESSAGE_TAG)
        if not request.Test():
            pending.append(request)  # It keeps the message alive.
        return request.Test

    def sender(
        self, rank: int, message: memoryview
    ) -> tuple[Callable[[], None], Callable[[], bool]]:
        request = self.comm.Send_init(message, rank, _MESSAGE_TAG)
        self._persistent.append(request)
        return request.Start, request.Test

    def receive(self) -> memoryview | None:
        # A persistent request that has ended tests true until it is started again.
        return self._front if self._has_arrived() else None

    def release(self) -> None:
        ring = self._ring
        ring[0][0].Start()
        ring.rotate(-1)
        self._has_arrived, self._front = ring[0][0].Test, ring[0][1]

    def sleep(self, seconds: float) -> None:
        with LOCK:
            for link in _abandoned:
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
        for each in [*(request for request, _ in self._ring), *self._persistent]:
            each.Wait()
            each.Free()
        MPI.Request.Waitall(list(self._pending))
        self.comm.Free()

    def claim_tag(self) -> int:
        """A tag for one schedule. Ranks that claim and release in one order get the same."""
        if len(self._tags_in_use) == self._tag_count:
            raise MemoryError(f"MPI has tags for {self._tag_count} open schedules: close some")
        while (tag := _FIRST_PLAN_TAG + self._next_tag % self._tag_count) in self._tags_in_use:
            self._next_tag += 1
        self._next_tag += 1
        self._tags_in_use.add(tag)
        return tag

    def release_tag(self, tag: int) -> None:
        """Lets a tag come round again."""
        self._tags_in_use.discard(tag)

    def _discard_late_messages(self) -> None:
        """Receives what was sent to an abandoned team, which could clog a connection for all."""
        status = MPI.Status()
        while message := self.comm.Improbe(status=status):
            self._pending.append(message.Irecv(bytearray(status.Get_count())))
        self._pending = deque(request for request in self._pending if not request.Test())


_abandoned: list[MpiLink] = []
