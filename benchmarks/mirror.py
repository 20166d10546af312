"""A link on which one real rank plays in a team of any size, with every other rank its own node.

Each peer answers at once with what it would send if it did the same as this rank. So the times are
this rank's own work, and a lower bound: there is no network, and nobody is ever late.
"""

from __future__ import annotations

import functools
import os
import struct
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

import rmacore as rma
from rmacore import api, toolkit
from rmacore._native import core
from rmacore.toolkit._cluster.topology import Topology
from rmacore.toolkit._cluster.transport import ClusterTransport

_RECORD = struct.Struct("=QQiiii")
_ENTRY = struct.Struct("=qq")
# As in rmacore/_native/engine/cluster/peer.h.
_HEADER = struct.Struct("=iIB?hiiiiiqq")
_READ, _CONTROL, _REPLY, _REPORT, _CLOSED = 1, 3, 5, 6, 7
_ROUND = 0


class _Fields(NamedTuple):
    """Those of a header, after the sender and its count of applied messages."""

    kind: int
    is_apart: bool = False
    layout: int = 0
    detail: int = 0
    key: int = 0
    slot: int = 0
    nbytes: int = 0
    words: int = 0
    offset: int = 0
    start: int = 0


class MirroredLink(toolkit.Link):
    """This rank is the last, which both sends and receives at every step of a collective."""

    description = "a mirror"
    max_message_bytes = 1 << 28

    def __init__(self, size: int) -> None:
        self.rank, self.size = size - 1, size
        self.nbytes = 0
        """Sent and received so far."""
        self._inbox: deque[memoryview] = deque()
        self._applied: Counter[int] = Counter()
        self._pairs = size - (1 << size.bit_length() - 1)

    def send(self, rank: int, message: memoryview) -> Callable[[], bool]:
        fields = _Fields(*_HEADER.unpack_from(message)[2:])
        payload = bytes(message[_HEADER.size :])
        self._applied[rank] += fields.kind < _REPLY
        self.nbytes += len(message)
        if fields.kind == _READ:
            self._answer(rank, _Fields(_REPLY), b"")
        elif fields.kind == _CLOSED:
            self._answer(rank, fields, b"")
        elif fields.kind == _CONTROL and fields.detail == _ROUND:
            payload = self._of_partner(rank, payload)
            self._answer(rank, fields._replace(offset=len(payload), nbytes=len(payload)), payload)
        elif fields.kind != _REPORT:
            # What goes some places to the right comes from as many to the left.
            self._answer((2 * self.rank - rank) % self.size, fields, payload)
        return lambda: True

    def receive(self) -> memoryview | None:
        return self._inbox[0] if self._inbox else None

    def release(self) -> None:
        self._inbox.popleft()

    def close(self, abandoned: bool) -> None:
        self._inbox.clear()

    def _answer(self, sender: int, fields: _Fields, payload: bytes) -> None:
        message = _HEADER.pack(sender, self._applied[sender], *fields) + payload
        self.nbytes += len(message)
        self._inbox.append(memoryview(message))

    def _of_partner(self, partner: int, own: bytes) -> bytes:
        """What a partner in recursive doubling has combined, when this rank has ``own``."""
        pairs = self._pairs
        place = partner // 2 if partner < 2 * pairs else partner - pairs
        width = place ^ self.rank - pairs
        first, end = (
            j + min(j, pairs) for j in (place // width * width, (place // width + 1) * width)
        )
        if _ENTRY.unpack_from(own)[0] == self.rank:
            length = _ENTRY.unpack_from(own)[1]
            entry = own[_ENTRY.size : _ENTRY.size + length]
            return b"".join(_ENTRY.pack(rank, length) + entry for rank in range(first, end))
        call, label, _, reduction, nbytes, spans = _RECORD.unpack_from(own)
        if not spans:
            return own
        if width == 1:
            self._value = own[-nbytes:]
        return _record(call, label, reduction, self._value, range(first, end), self.size)


@functools.cache
def _record(call: int, label: int, reduction: int, value: bytes, ranks: range, size: int) -> bytes:
    records = [core.make_record(call, label, 0, reduction, rank, value) for rank in ranks]
    return core.merge_records(records, size)


def mirrored_team(size: int) -> tuple[rma.Team, MirroredLink]:
    link = MirroredLink(size)
    topology = Topology(os.urandom(12).hex(), range(size), crowded=False)
    transport = ClusterTransport(link, topology, api.Capabilities(), timeout=20)
    return rma.Team(transport, None, "mirror", api.Request()), link
