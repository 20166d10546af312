"""The route over a link: every operation is a message that its target's CPU applies."""

from __future__ import annotations

import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rmacore.api import Counter, Local, PeerError, Reduction, Remote, Segment, Word
from rmacore.toolkit._cluster import wire
from rmacore.toolkit._cluster.link import Link
from rmacore.toolkit._cluster.route import AtomicOp, Route
from rmacore.toolkit._cluster.wire import HEADER, NO_SLOT, READ, WRITE, Message
from rmacore.toolkit._memory import LINE, atomic, copy, load, local_bytes, view
from rmacore.toolkit._tasks import LOCK, Ready, Work, interrupted

# Messages that a rank may not have applied yet. About 64 unreceived messages stop all of MPICH's
# traffic on a connection, the application's too.
_CREDIT = 24
_REPORT = _CREDIT // 2
# The pieces of one large transfer that are under way at a time.
_DEPTH = 3
# Up to this size, Python's own copy beats a call of the copy engine.
_SMALL = 4096
# Buffers kept for small puts: one for each rank and size.
_SEND_BUFFERS = 1024
_CACHED_HEADERS = 1024

_ATOMIC_OPS: tuple[AtomicOp, ...] = ("add", "swap", "cas", "read")
_ATOMIC = struct.Struct("=iiQQ")
_WORD = struct.Struct("=Q")
_BODY = HEADER.size
# A header up to the fields that change from one put to the next, and up to its kind.
_PREFIX, _OPENING = struct.Struct(HEADER.format[:3]), struct.Struct(HEADER.format[:4])
_FIXED = slice(_PREFIX.size, _BODY)


class MessageRoute(Route):
    """Each message says how many of the receiver's its sender has applied.

    That is both the credit for flow control and the proof of completion, so two-way traffic needs
    no acknowledgements. A team's collectives and notices go this way whatever its route for data.
    """

    owns_words = False

    def __init__(self, link: Link) -> None:
        self._room = (link.max_message_bytes - _BODY) // LINE * LINE
        super().__init__(link.rank, self._room)
        self.description = link.description
        self.lost: PeerError | None = None
        """Set once a peer has died or abandoned the team."""
        self.control: defaultdict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
        """What has come by ``send_control``: for each topic and number, by sender."""
        self._link, self._receive = link, link.receive
        self._memory: dict[int, memoryview] = {}
        # By peer, and of those that need credit.
        self._sent, self._confirmed = [0] * link.size, [0] * link.size
        self._applied, self._reported = [0] * link.size, [0] * link.size
        self._incomplete: set[int] = set()
        self._asked: dict[int, int] = {}
        self._pieces: defaultdict[int, list[bytes]] = defaultdict(list)
        self._replies: defaultdict[int, deque[Local | bytearray]] = defaultdict(deque)
        self._closed_peers: set[int] = set()
        self._closing = False
        self._send_buffers: dict[tuple[int, int], tuple[bytearray, Callable[[], None], Ready]] = {}
        # Whatever is in here keeps the senders from using a send buffer.
        self._held: list[object] = []
        # The small puts seen so far, by header: their target, payload and counter.
        self._header_cache: dict[bytes, tuple[memoryview, slice, int]] = {}
        self._unreleased: memoryview | None = None
        self._applying = False

    def attach(self, segment: Segment) -> None:
        super().attach(segment)
        self._memory[segment.key] = view(segment.address, segment.nbytes)

    def detach(self, segment: Segment) -> None:
        super().detach(segment)
        del self._memory[segment.key]
        self._header_cache.clear()

    # Receiving

    def poll(self) -> bool:
        if self._applying:
            raise interrupted()
        if self._unreleased:
            self._release()
        try:
            data = self._receive()
        except PeerError as error:
            self.lost, data = self.lost or error, None
        if data:
            self._take(data)
        elif self._queues:
            self._pump()
        return bool(data)

    def count_after(self, polls: range, address: int, value: int) -> int:
        """Polls for the counter at ``address`` to reach ``value``. An arrival costs little."""
        receive = self._receive
        while not self._applying:
            if self._unreleased:
                self._release()
            if (seen := load(address)) >= value or self.lost:
                return seen
            try:
                for _ in polls:
                    if data := receive():
                        break
                else:
                    return seen
            except PeerError as error:
                self.lost = error
                return seen
            cached = self._header_cache.get(data[_FIXED].tobytes())
            if cached is None:
                self._take(data)
                continue
            target, payload, counter = cached
            self._applying, self._unreleased = True, data
            target[:] = data[payload]
            seen = atomic(counter, 8, "add", 1) + 1
            self._applying = False
            if seen >= value and counter == address:
                return seen
        raise interrupted()

    def _take(self, data: memoryview) -> None:
        self._applying, self._unreleased = True, data
        sender, _, kind, key, layout, offset, start, nbytes, slot, amount = HEADER.unpack_from(data)
        payload = slice(_BODY, _BODY + nbytes)
        if kind == wire.CONTROL:
            whole = data[payload].tobytes()
            if nbytes < offset:
                self._pieces[sender].append(whole)
                whole = b"".join(self._pieces.pop(sender)) if start + nbytes == offset else b""
            if len(whole) == offset:
                self.control[key, amount][sender] = whole
        elif kind == WRITE and not layout and 0 < nbytes <= _SMALL:
            target = self._memory[key][offset + start : offset + start + nbytes]
            target[:] = data[payload]
            if slot != NO_SLOT:
                counter = self.counters.address + LINE * slot
                atomic(counter, 8, "add", amount)
                if len(self._header_cache) == _CACHED_HEADERS:
                    self._header_cache.clear()
                self._header_cache[data[_FIXED].tobytes()] = target, payload, counter
        elif kind == wire.ATOMIC:
            old = _update(self._segments[key].address + offset, *_ATOMIC.unpack_from(data, _BODY))
            reply = self._header(sender, Message(wire.REPLY, nbytes=_WORD.size)) + _WORD.pack(old)
            self._link.send(sender, memoryview(reply))
        elif kind == wire.REPLY:
            if isinstance(place := self._replies[sender].popleft(), bytearray):
                place[:] = data[payload]
            else:
                copy(local_bytes(data[payload]), place)
        elif kind == wire.CLOSED:
            self._closed_peers.add(sender)
        elif kind == wire.ABANDONED:
            self.lost = self.lost or PeerError(f"rank {sender} abandoned the team", sender)
        elif kind not in (wire.ACK, wire.FLUSH):
            buffer = np.frombuffer(data, np.uint8)
            asks = kind in (READ, wire.FETCH)
            answer = np.empty(_BODY + nbytes, np.uint8) if asks else buffer
            message = Message(kind, key, layout, offset, start, nbytes, slot, amount)
            self._apply(sender, message, buffer, answer)
            if asks:
                answer.data[:_BODY] = self._header(sender, Message(wire.REPLY, nbytes=nbytes))
                self._link.send(sender, answer.data)
        self._release()

    def _release(self) -> None:
        """Counts the message last applied, and gives its buffer back. An answer may leave first."""
        self._applying = True
        assert self._unreleased
        sender, self._confirmed[sender], kind = _OPENING.unpack_from(self._unreleased)
        if kind < wire.REPLY:
            self._applied[sender] += 1
            is_due = kind == wire.FLUSH or self._applied[sender] - self._reported[sender] >= _REPORT
            if is_due and not self._closing:
                self._send_bare(sender, wire.ACK)
        self._link.release()
        self._unreleased, self._applying = None, False
        if self._queues:
            self._pump()

    # Sending

    def _header(self, rank: int, message: tuple[int, ...]) -> bytes:
        self._reported[rank] = applied = self._applied[rank]
        return HEADER.pack(self._rank, applied, *message)

    def _send_bare(self, rank: int, kind: int) -> Ready:
        return self._link.send(rank, memoryview(self._header(rank, Message(kind))))

    def _take_credit(self, rank: int) -> Work[None]:
        if self._sent[rank] - self._confirmed[rank] >= _CREDIT:
            yield lambda: self._sent[rank] - self._confirmed[rank] < _CREDIT
        self._sent[rank] += 1

    def _send(self, rank: int, message: Message, payload: Local | None = None) -> Work[Ready]:
        yield from self._take_credit(rank)
        self._incomplete.add(rank)
        self._reported[rank] = applied = self._applied[rank]
        return self._link.send(rank, wire.encode(self._rank, applied, message, payload).data)

    def send_control(self, rank: int, topic: int, number: int, data: bytes) -> Work[None]:
        """Ends once the data needs nothing more of this rank. No flush waits for it."""
        sends: deque[Ready] = deque()
        for start in range(0, len(data) or 1, self._room):
            if len(sends) == _DEPTH:
                yield sends.popleft()
            yield from self._take_credit(rank)
            piece = data[start : start + self._room]
            fields = wire.CONTROL, topic, 0, len(data), start, len(piece), NO_SLOT, number
            sends.append(self._link.send(rank, memoryview(self._header(rank, fields) + piece)))
        yield from sends

    def sender(
        self,
        target: Remote,
        slot: int,
        instead: Callable[[Any], None],
        await_end: Callable[[Ready], None],
    ) -> Callable[[Any], None] | None:
        """A whole ``put`` from an array, with no task, if the target is a few adjacent bytes.

        It takes the lock by itself, and calls ``instead`` whenever the message cannot go at once.
        """
        rank, nbytes = target.rank, target.nbytes
        if not target.form.is_run or nbytes > _SMALL:
            return None
        if (rank, nbytes) not in self._send_buffers:
            if len(self._send_buffers) == _SEND_BUFFERS:
                return None
            buffer = bytearray(_BODY + nbytes)
            self._send_buffers[rank, nbytes] = buffer, *self._link.sender(rank, memoryview(buffer))
        buffer, start, is_sent = self._send_buffers[rank, nbytes]
        message = Message(
            WRITE, target.segment.key, 0, target.form.offset, target.start, nbytes, slot
        )
        fixed = HEADER.pack(self._rank, 0, *message)[_FIXED]
        fill = struct.Struct(f"{_PREFIX.format}{len(fixed)}s{nbytes}s").pack_into
        own, held, queues = self._rank, self._held, self._queues
        sent, confirmed, applied = self._sent, self._confirmed, self._applied

        # Each bytecode before ``start`` adds to the latency of a put.
        def send(array: Any) -> None:
            with LOCK:
                if free := not (held or queues or sent[rank] - confirmed[rank] >= _CREDIT):
                    fill(buffer, 0, own, applied[rank], fixed, array.tobytes())
                    # With no call before ``start``, no signal handler can come between the two.
                    held[:] = (buffer,)
                    sent[rank] += 1
                    try:
                        start()
                    finally:
                        self._incomplete.add(rank)
                    self._reported[rank] = applied[rank]
                    if is_sent():
                        held.clear()
                        return
            if free:
                await_end(is_sent)
                held.remove(buffer)
            else:
                instead(array)

        return send

    def put(
        self, source: Local, target: Remote, reduction: Reduction | None, slot: int
    ) -> Work[None]:
        rank = target.rank
        sends: deque[Ready] = deque()
        for message, payload in self._writers[rank].messages(
            WRITE, source, target, reduction, slot
        ):
            if len(sends) == _DEPTH:
                yield sends.popleft()
            sends.append((yield from self._send(rank, message, payload)))
        yield from sends

    def get(self, source: Remote, target: Local, slot: int) -> Work[None]:
        return self._ask(source.rank, self._writers[source.rank].reads(source, target, slot))

    def _ask(self, rank: int, questions: Iterable[wire.Question]) -> Work[None]:
        replies = self._replies[rank]
        for message, payload, place in questions:
            if place is None:
                yield (yield from self._send(rank, message, payload))
                continue
            yield lambda: len(replies) < _DEPTH
            replies.append(place)
            yield from self._send(rank, message, payload)
        yield lambda: not replies

    def signal(self, counter: Counter, amount: int) -> Work[None]:
        message = Message(WRITE, slot=counter.slot, amount=amount)
        yield (yield from self._send(counter.rank, message))

    def atomic(
        self, word: Word, width: int, op: AtomicOp, operand: int, expected: int
    ) -> Work[int]:
        order = _ATOMIC.pack(_ATOMIC_OPS.index(op), width, operand % 2**64, expected % 2**64)
        answer, replies = bytearray(_WORD.size), self._replies[word.rank]
        replies.append(answer)
        message = Message(wire.ATOMIC, word.segment.key, offset=word.offset)
        yield from self._send(word.rank, message, local_bytes(order))
        yield lambda: not replies
        return int(_WORD.unpack(answer)[0])

    def complete(self, rank: int) -> Work[None]:
        sent = self._sent[rank]
        if self._confirmed[rank] < sent:
            yield from self._ask_for_report(rank)
            yield lambda: self._confirmed[rank] >= sent
        self._incomplete.discard(rank)

    def _ask_for_report(self, rank: int) -> Work[None]:
        yield from self._take_credit(rank)
        self._send_bare(rank, wire.FLUSH)
        self._asked[rank] = self._sent[rank]

    def incomplete(self) -> Iterable[int]:
        return self._incomplete

    def settle(self, rank: int | None) -> bool:
        """Control data counts too. No later work is held up, as the rank may go computing."""
        peers = range(self._link.size) if rank is None else [rank]
        late = [peer for peer in peers if self._confirmed[peer] < self._sent[peer]]
        for peer in late:
            if peer not in self._queues and self._asked.get(peer) != self._sent[peer]:
                self.submit(peer, self._ask_for_report(peer))
        return not late and not any(rank in (None, peer) for peer in self._queues)

    # Ending

    def close(self) -> Work[None]:
        """Ranks that have exchanged messages end with one more, so that none is left unreceived."""
        yield lambda: not self._queues
        self._closing = True
        peers = {
            rank
            for rank, counts in enumerate(zip(self._sent, self._applied, strict=True))
            if any(counts)
        }
        yield from [self._send_bare(rank, wire.CLOSED) for rank in peers]
        yield lambda: peers <= self._closed_peers
        self._stop(abandoned=False)

    def abandon(self) -> None:
        if not self.lost:  # Otherwise the rank that left first has told them all.
            for rank in range(self._link.size):
                if rank != self._rank:
                    self._send_bare(rank, wire.ABANDONED)
        self._stop(abandoned=True)

    def _stop(self, abandoned: bool) -> None:
        self._receive, self._unreleased = lambda: None, None
        self._held.append(self)
        for memories in self._segments, self._memory, self._header_cache:
            memories.clear()
        self._link.close(abandoned)


def _update(address: int, op: int, width: int, operand: int, expected: int) -> int:
    name = _ATOMIC_OPS[op]
    if name == "read":
        return load(address)
    return atomic(address, width, name, operand, expected)
