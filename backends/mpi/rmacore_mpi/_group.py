"""A team's own communicator: collectives that never block, and notice of a rank that has left."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.api import PeerError, WaitTimeout
from rmacore_mpi import _exit
from rmacore_mpi._tasks import LOCK, Task, Work

T = TypeVar("T")

LETTER_TAG, REPLY_TAG, _NOTICE_TAG, _EXCHANGE_TAG, _FIRST_PLAN_TAG = range(5)

# Most collectives carry this little, and take one round.
_SHORT = struct.Struct("=q248s")
# Counts and displacements are 32-bit in MPI before version 4.
_PIECE = 1 << 30


class Group:
    """Owns ``comm``. Call every method with ``LOCK`` held."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.comm = comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._leaver = np.full(1, -1, np.int64)
        self._notice = comm.Irecv(self._leaver, MPI.ANY_SOURCE, _NOTICE_TAG)
        self._pending: list[MPI.Request] = []
        self._tag_count = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) + 1 - _FIRST_PLAN_TAG
        self._next_tag = 0
        self._tags_in_use: set[int] = set()

    def poke(self) -> None:
        """Lets the library make progress. Raises ``PeerError`` once a rank has left."""
        if self._notice.Test():
            rank = int(self._leaver[0])
            raise PeerError(f"rank {rank} abandoned the team", rank)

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

    def barrier(self) -> Work[None]:
        """Ends once every rank has begun it."""
        yield self.comm.Ibarrier().Test

    def exchange(self, messages: Mapping[int, bytes]) -> Work[dict[int, bytes]]:
        """Delivers each message, and gives those received, by sender."""
        lengths = np.full((2, self.size), -1, np.int64)
        lengths[0, list(messages)] = [len(message) for message in messages.values()]
        yield self.comm.Ialltoall(lengths[0], lengths[1]).Test
        senders = np.flatnonzero(lengths[1] >= 0).tolist()
        received = {rank: bytearray(int(lengths[1, rank])) for rank in senders}
        requests = [
            post(memoryview(data)[start : start + _PIECE], rank, _EXCHANGE_TAG)
            for post, buffers in ((self.comm.Irecv, received), (self.comm.Isend, messages))
            for rank, data in buffers.items()
            for start in range(0, len(data), _PIECE)
        ]
        for request in requests:
            yield request.Test
        return {rank: bytes(data) for rank, data in received.items()}

    def close(self) -> None:
        """Frees the communicator, once every rank is known to be closing."""
        self._notice.Cancel()
        self._notice.Wait()
        self.comm.Free()

    def abandon(self) -> None:
        """Tells every peer, and waits for none. The communicator stays, for late messages."""
        if not self._notice.Test():  # Otherwise the rank that left first has told them all.
            own = np.full(1, self.rank, np.int64)
            peers = [rank for rank in range(self.size) if rank != self.rank]
            self._pending = [self.comm.Isend(own, rank, _NOTICE_TAG) for rank in peers]
        _exit.keep_for_ever(self)
        _abandoned.append(self)
        self._discard()

    def _discard(self) -> None:
        status = MPI.Status()
        while message := self.comm.Improbe(status=status):
            self._pending.append(message.Irecv(bytearray(status.Get_count())))
        self._pending = [request for request in self._pending if not request.Test()]


_abandoned: list[Group] = []


def discard_late_messages() -> None:
    """Receives what was sent to abandoned teams, which could clog a connection for all."""
    for group in _abandoned:
        group._discard()


def allgather(comm: MPI.Intracomm, data: bytes) -> Work[list[bytes]]:
    """Every rank's ``data``, of any length."""
    size, rank = comm.Get_size(), comm.Get_rank()
    own, heads = _SHORT.pack(len(data), data), bytearray(size * _SHORT.size)
    yield comm.Iallgather(own, heads).Test
    lengths, starts = zip(*_SHORT.iter_unpack(heads), strict=True)
    parts = [[start[:length]] for length, start in zip(lengths, starts, strict=True)]
    step = _PIECE // size
    for done in range(len(starts[0]), max(lengths), step):
        counts = [min(max(length - done, 0), step) for length in lengths]
        own, gathered = data[done : done + counts[rank]], np.empty(sum(counts), np.uint8)
        yield comm.Iallgatherv([own, MPI.BYTE], [gathered, counts, MPI.BYTE]).Test
        for part, piece in zip(parts, np.split(gathered, np.cumsum(counts)[:-1]), strict=True):
            part.append(piece.data)
    return [b"".join(part) for part in parts]


def run(
    work: Work[T], timeout: float, rank: int, what: str, poll: Callable[[], None] = lambda: None
) -> T:
    """Does work for a team that is not yet, or no longer, open, and serves the other teams."""
    task = Task(work)
    began = time.monotonic()
    try:
        while True:
            with LOCK:
                if task.advance():
                    result: T = task.result
                    return result
            poll()
            toolkit.PROCESS.serve()
            waited = time.monotonic() - began
            if waited > timeout:
                raise WaitTimeout(f"rank {rank} waited {timeout:g} s for {what}")
            if waited < 2e-3:
                os.sched_yield()
            else:
                time.sleep(min(waited / 16, 1e-3))
    except BaseException:
        _exit.keep_for_ever(task)
        raise
