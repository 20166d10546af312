"""The collectives of a team that spans nodes: first within each node, then among their leaders.

A node's leader is its lowest rank. The leaders combine what they have by recursive doubling, so
what passes between two nodes does not depend on how many ranks each has.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

from rmacore._native import core
from rmacore.toolkit._cluster.node import Node
from rmacore.toolkit._cluster.progress import Progress
from rmacore.toolkit._cluster.wire import MAIL, ROUND
from rmacore.toolkit._tasks import ACTIVITY, Ready, Work
from rmacore.toolkit._waiting import MEETING

_ENTRY = struct.Struct("=qq")  # rank, length

Combine = Callable[[bytes, bytes], bytes]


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


class ClusterCollectives:
    def __init__(self, progress: Progress, node: Node, nodes: Sequence[int]) -> None:
        self._progress, self._messages = progress, progress.messages
        self._node, self._size = node, len(nodes)
        self._meetings = node.meetings(lambda ready: progress.await_end(ready, MEETING))
        self._rounds = 0
        leaders = sorted(set(nodes))
        steps = doubling_steps(leaders.index(node.members[0]), len(leaders))
        self._steps = [(leaders[partner], sends, hears) for partner, sends, hears in steps]
        self._hands_over = bool(self._steps) and not self._steps[0][2]

    def merge(self, record: bytes) -> bytes:
        self._rounds += 1
        if self._node.size > 1:
            record = self._meetings.merge(record, 0, self._size)
        merged = self._between_nodes(record, self._merge_two)
        self._messages.control.pop((MAIL, self._rounds), None)  # Of a rank in another call.
        return merged

    def swap(self, record: bytes, messages: Mapping[int, bytes]) -> tuple[bytes, dict[int, bytes]]:
        """A rank enters the round once its messages have arrived, so by its end all have."""
        self._rounds += 1
        index, members = self._node.index, self._node.members
        far = {rank: data for rank, data in messages.items() if rank not in index}
        if far:
            self._progress.drive(self._deliver(far), MEETING)
        near = {index[rank]: data for rank, data in messages.items() if rank in index}
        record, from_near = self._meetings.swap(record, near, 0, self._size)
        merged = self._between_nodes(record, self._merge_two)
        received = self._messages.control.pop((MAIL, self._rounds), {})
        return merged, received | {members[sender]: data for sender, data in from_near.items()}

    def allgather(self, data: bytes) -> list[bytes]:
        self._rounds += 1
        posts = zip(self._node.members, self._meetings.allgather(data, 0), strict=True)
        own = b"".join(_ENTRY.pack(rank, len(post)) + post for rank, post in posts)
        entries, start = self._between_nodes(own, bytes.__add__), 0
        gathered = [b""] * self._size
        while start < len(entries):
            rank, length = _ENTRY.unpack_from(entries, start)
            start += _ENTRY.size + length
            gathered[rank] = entries[start - length : start]
        return gathered

    def _merge_two(self, one: bytes, other: bytes) -> bytes:
        return core.merge_records([one, other], self._size)

    def _between_nodes(self, data: bytes, combine: Combine) -> bytes:
        """Every node's ``data``, combined in some order."""
        if not self._steps:
            return data
        if self._node.rank == 0:
            data = self._progress.drive(self._double(data, combine), MEETING)
        if self._node.size > 1:
            data = self._meetings.allgather(b"" if self._node.rank else data, 0)[0]
        return data

    def _double(self, data: bytes, combine: Combine) -> Work[bytes]:
        messages, number = self._messages, self._rounds
        inbox = messages.control[ROUND, number]
        sends: list[Ready] = []
        for partner, sending, hearing in self._steps:
            ACTIVITY.work += 1
            if sending:
                task = messages.submit(partner, messages.send_control(partner, ROUND, number, data))
                sends.append(task.is_done)
            if hearing:
                yield lambda: partner in inbox  # noqa: B023
                data = inbox[partner] if self._hands_over else combine(data, inbox[partner])
        yield from sends
        del messages.control[ROUND, number]
        return data

    def _deliver(self, mail: Mapping[int, bytes]) -> Work[None]:
        messages = self._messages

        def deliver(rank: int) -> Work[None]:
            yield from messages.send_control(rank, MAIL, self._rounds, mail[rank])
            yield from messages.complete(rank)

        yield from [messages.submit(rank, deliver(rank)).is_done for rank in mail]
