"""The collectives of a team that spans nodes: first within each node, then among their leaders.

A node's leader is its lowest rank. The leaders combine what they have by recursive doubling, so
what passes between two nodes does not depend on how many ranks each has.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence

from rmacore.toolkit._cluster.messenger import ENDED, MAIL, Messenger
from rmacore.toolkit._cluster.node import Node
from rmacore.toolkit._node.meetings import Meetings
from rmacore.toolkit._waiting import MEETING

_ENTRY = struct.Struct("=qq")  # rank, length


def doubling_steps(index: int, count: int) -> Iterator[tuple[int, bool, bool]]:
    """For one of ``count`` leaders: each partner, and whether to send to it and to hear from it.

    Leaders beyond a power of two first hand their data to a neighbour, and get the result from it.
    What a leader has combined so far is always that of consecutive leaders.
    """
    width = 1 << count.bit_length() - 1
    pairs = count - width
    if index < 2 * pairs and index % 2:
        yield index - 1, True, False
        yield index - 1, False, True
        return
    if index < 2 * pairs:
        yield index + 1, False, True
    place = index // 2 if index < 2 * pairs else index - pairs
    for level in range(width.bit_length() - 1):
        other = place ^ 1 << level
        yield 2 * other if other < pairs else other + pairs, True, True
    if index < 2 * pairs:
        yield index + 1, True, False


def steps_of(rank: int, nodes: Sequence[int]) -> list[tuple[int, bool, bool]]:
    """``doubling_steps`` with ranks for partners. A rank that is no leader has none."""
    if nodes[rank] != rank:
        return []
    leaders = sorted(set(nodes))
    steps = doubling_steps(leaders.index(rank), len(leaders))
    return [(leaders[partner], sends, hears) for partner, sends, hears in steps]


class ClusterCollectives:
    def __init__(self, messenger: Messenger, node: Node, size: int, timeout: float) -> None:
        self._messenger, self._node, self._size, self._timeout = messenger, node, size, timeout
        self.meetings = Meetings(
            node.board.mailboxes,
            node.rank,
            node.size,
            lambda ready: messenger.await_end(ready, MEETING),
        )

    def merge(self, record: bytes) -> bytes:
        """``merged_across_nodes`` of _native/binding/rounds.c makes the same round."""
        self._messenger.begin_round()
        if self._node.size > 1:
            record = self.meetings.merge(record, self._timeout, self._size)
        return self._between_nodes(record, joins=False)

    def swap(self, record: bytes, messages: Mapping[int, bytes]) -> tuple[bytes, dict[int, bytes]]:
        """A rank enters the round once its messages have arrived, so by its end all have."""
        number, index, members = self._messenger.begin_round(), self._node.index, self._node.members
        self._deliver(number, {rank: data for rank, data in messages.items() if rank not in index})
        near = {index[rank]: data for rank, data in messages.items() if rank in index}
        if self._node.size > 1:
            record, near = self.meetings.swap(record, near, self._timeout, self._size)
        merged = self._between_nodes(record, joins=False)
        from_near = {members[sender]: data for sender, data in near.items()}
        return merged, self._messenger.take_mail(number) | from_near

    def allgather(self, data: bytes) -> list[bytes]:
        self._messenger.begin_round()
        posts = zip(self._node.members, self.meetings.allgather(data, self._timeout), strict=True)
        own = b"".join(_ENTRY.pack(rank, len(post)) + post for rank, post in posts)
        entries, start = self._between_nodes(own, joins=True), 0
        gathered = [b""] * self._size
        while start < len(entries):
            rank, length = _ENTRY.unpack_from(entries, start)
            start += _ENTRY.size + length
            gathered[rank] = entries[start - length : start]
        return gathered

    def _between_nodes(self, data: bytes, joins: bool) -> bytes:
        """Every node's ``data``, merged as records or else joined in some order."""
        data = b"" if self._node.rank else self._messenger.combine(data, joins)
        return self.meetings.allgather(data, self._timeout)[0] if self._node.size > 1 else data

    def _deliver(self, number: int, mail: Mapping[int, bytes]) -> None:
        messenger, late = self._messenger, []
        for rank, data in mail.items():
            messenger.send_control(rank, MAIL, number, data)
            late.append((rank, messenger.ask_for_report(rank), ENDED))

        def have_arrived() -> bool:
            while late and messenger.has_reached(*late[-1]):
                late.pop()
            return not late

        if late:
            messenger.await_end(have_arrived, MEETING)
