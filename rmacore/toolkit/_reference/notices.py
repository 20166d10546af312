"""Notices: a few bytes that a rank in a long wait leaves for another, outside any call.

Only the latest from each rank is kept. ``_team/finishing.py`` says what they mean.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from rmacore.api import Segment, Transport
from rmacore.toolkit._memory import view
from rmacore.toolkit._waiting import WaitLoop

NOTICE_BYTES = 128


class Notices(ABC):
    """Those of one team, whose waits are in ``loop``."""

    def __init__(self, loop: WaitLoop) -> None:
        self.loop = loop
        self.is_leaving = False
        """Whether the transport is closing by itself, so that this rank has finished."""
        self.backend_activity: Callable[[], int | None] = int
        """A count of the backend's own work, as on a GPU, or None while that may signal."""
        self.is_closed = False
        """Whether every rank is closing, so that no more may be sent."""

    @abstractmethod
    def send(self, rank: int, notice: bytes) -> bool:
        """False if it cannot go yet. A reader may see it half written."""

    @abstractmethod
    def received(self) -> Mapping[int, bytes]:
        """By sender."""

    @abstractmethod
    def settle(self, rank: int | None) -> bool:
        """Whether all that this rank has sent, to ``rank`` or to any, has taken effect there.

        If not, it sees to that. The ranks in question are known to be in a wait.
        """


class NoticesInMemory(Notices):
    """Each rank has a place for every other's, from ``offset`` in a segment."""

    def __init__(self, transport: Transport, loop: WaitLoop, segment: Segment, offset: int) -> None:
        super().__init__(loop)
        self._transport, self._segment, self._offset = transport, segment, offset

    def send(self, rank: int, notice: bytes) -> bool:
        place = self._offset + self._transport.rank * NOTICE_BYTES
        self._transport.put_bytes(self._segment, rank, place, memoryview(bytearray(notice)))
        # Otherwise a flush could wait for a rank that computes, and progress must deliver it.
        if self._transport.capabilities.async_progress:
            self._transport.flush(rank)
        return True

    def received(self) -> dict[int, bytes]:
        memory = view(self._segment.address + self._offset, self._transport.size * NOTICE_BYTES)
        rows = np.frombuffer(memory, np.uint64).reshape(self._transport.size, -1)
        return {rank: rows[rank].tobytes() for rank in np.flatnonzero(rows[:, 0]).tolist()}

    def settle(self, rank: int | None) -> bool:
        self._transport.flush(rank)
        return True
