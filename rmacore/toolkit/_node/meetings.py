"""The collectives of a node's ranks, through their mailboxes."""

import itertools
import struct
from collections.abc import Callable, Mapping, Sequence

from rmacore._native import core
from rmacore.toolkit._agreement import is_clean
from rmacore.toolkit._node.board import MAILBOX_ROOM

_ENDS = struct.Struct("qq")


class Meetings:
    """``await_all(ready)`` goes on with a wait that one native slice did not end."""

    def __init__(
        self,
        mailboxes: core.Mailboxes,
        rank: int,
        size: int,
        await_all: Callable[[Callable[[], bool]], None],
    ) -> None:
        self._mailboxes = mailboxes
        self._rank, self._size = rank, size
        self._await_all = await_all

    def allgather(self, data: bytes, timeout: float) -> list[bytes]:
        self._mailboxes.post(data)
        if posts := self._mailboxes.collect(timeout):
            return posts
        self.meet()
        return self._read([(0, self._length(rank)) for rank in range(self._size)], data)

    def merge(self, record: bytes, timeout: float, team_size: int) -> bytes:
        """The merging of the records with which the ranks' posts begin."""
        self._mailboxes.post(record)
        while (merged := self._mailboxes.merge(timeout, team_size)) is None:
            self.meet()
        return merged

    def swap(
        self, record: bytes, messages: Mapping[int, bytes], timeout: float, team_size: int
    ) -> tuple[bytes, dict[int, bytes]]:
        """``merge``, with messages behind the record. They are delivered if it comes out clean."""
        # Each begins with a byte, to tell an empty message from none.
        bodies = [b"." + messages[rank] if rank in messages else b"" for rank in range(self._size)]
        first = len(record) + 8 * (self._size + 1)
        ends = itertools.accumulate(map(len, bodies), initial=first)
        post = b"".join([record, struct.pack(f"{self._size + 1}q", *ends), *bodies])
        merged = self.merge(post, timeout, team_size)
        if not is_clean(merged):
            return merged, {}
        entry = len(record) + 8 * self._rank
        wanted = [
            _ENDS.unpack(self._mailboxes.read(sender, entry, entry + _ENDS.size)[0])
            for sender in range(self._size)
        ]
        received = enumerate(self._read(wanted, post))
        return merged, {sender: body[1:] for sender, body in received if body}

    def meet(self) -> None:
        self._await_all(lambda: self._mailboxes.have_met(0))

    def _length(self, rank: int) -> int:
        return self._mailboxes.read(rank, 0, 0)[1]

    def _read(self, wanted: Sequence[tuple[int, ...]], own: bytes) -> list[bytes]:
        """A range of each rank's post. What did not fit a mailbox follows in further meetings."""
        kept: list[list[bytes]] = [[] for _ in wanted]
        for begin in range(0, max(map(self._length, range(self._size))), MAILBOX_ROOM):
            if begin:
                self._mailboxes.post(memoryview(own)[begin : begin + MAILBOX_ROOM])
                self.meet()
            for rank, (low, high) in enumerate(wanted):
                if max(low, begin) < min(high, begin + MAILBOX_ROOM):
                    piece, _ = self._mailboxes.read(rank, max(low - begin, 0), high - begin)
                    kept[rank].append(piece)
        return [b"".join(pieces) for pieces in kept]
