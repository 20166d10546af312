"""The route of ``mpi:messages``: every operation is a letter that its target's CPU applies."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.api import Counter, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit import atomic, load
from rmacore_mpi import _exit, _letters
from rmacore_mpi._group import LETTER_TAG, REPLY_TAG, Group
from rmacore_mpi._letters import ACK, ATOMIC, FLUSH, HEADER, NO_SLOT, READ, WRITE, Bytes, Letter
from rmacore_mpi._route import COUNTER_BYTES, AtomicOp, Route
from rmacore_mpi._tasks import LOCK, Ready, Work, interrupted

# The payload of the largest letter, and how many receives stand ready for one.
_ROOM = 256 << 10
_RING = 8
# Letters that a rank may not have applied yet. About 64 unreceived messages stop all of MPICH's
# traffic on a connection, the application's too.
_CREDIT = 24
_REPORT = _CREDIT // 2
# The pieces of one large transfer that are under way at a time.
_DEPTH = 3
# Up to this size, Python's own copy beats a call of the copy engine.
_SMALL = 4096
# Persistent sends kept for small puts: one for each rank and size.
_ENVELOPES = 1024
_FAMILIAR = 1024
# The polls of one call of ``reaches``: longer than a round trip over TCP.
_BURST = range(64)

_ATOMIC_OPS: tuple[AtomicOp, ...] = ("add", "swap", "cas", "read")
_ATOMIC = struct.Struct("=iiQQ")
_WORD = struct.Struct("=Q")
_BODY = HEADER.size
# A header up to the fields that change from one put to the next, and up to its kind.
_PREFIX, _OPENING = struct.Struct(HEADER.format[:3]), struct.Struct(HEADER.format[:4])


class _Receive(NamedTuple):
    request: MPI.Prequest
    buffer: Bytes
    header: memoryview
    """The part after the prefix."""
    payload: memoryview


class Messages(Route):
    """Letters go to a ring of persistent receives, which keeps each sender's order.

    Each letter says how many of the receiver's its sender has applied. That is both the credit
    for flow control and the proof of completion, so two-way traffic needs no acknowledgements.
    """

    name = "messages"
    description = "MPI messages"
    owns_words = False

    def __init__(self, group: Group) -> None:
        super().__init__(group, _ROOM)
        self._comm = group.comm
        self._memory: dict[int, memoryview] = {}
        # By peer. ACK letters need no credit and are counted apart.
        self._sent = [0] * group.size
        self._confirmed = [0] * group.size
        self._applied = [0] * group.size
        self._reported = [0] * group.size
        self._acks_sent = [0] * group.size
        self._acks_received = 0
        self._closing = False
        self._envelopes: dict[tuple[int, int], tuple[MPI.Prequest, bytearray]] = {}
        # Whatever is in here keeps the senders from using an envelope.
        self._held: list[object] = []
        self._unconfirmed: set[int] = set()
        self._sending: deque[MPI.Request] = deque()
        self._ring: deque[_Receive] = deque()
        for buffer in np.empty((_RING, _BODY + _ROOM), np.uint8):
            request = self._comm.Recv_init(buffer, MPI.ANY_SOURCE, LETTER_TAG)
            request.Start()
            data = buffer.data
            self._ring.append(_Receive(request, buffer, data[_PREFIX.size : _BODY], data[_BODY:]))
        self._arrived: Ready = self._ring[0].request.Test
        # The small puts seen so far, by header: their target, length and counter.
        self._familiar: dict[bytes, tuple[memoryview, int, int]] = {}
        self._spent = False
        self._applying = False

    def attach(self, segment: Segment) -> None:
        super().attach(segment)
        self._memory[segment.key] = toolkit.view(segment.address, segment.nbytes)

    def detach(self, segment: Segment) -> None:
        super().detach(segment)
        del self._memory[segment.key]
        self._familiar.clear()

    # Receiving

    def poll(self) -> bool:
        if self._applying:
            raise interrupted()
        if self._spent:
            self._recycle()
        if self._arrived():
            self._receive()
            return True
        sending = self._sending
        while sending and sending[0].Test():
            sending.popleft()
        if self._queues:
            self._pump()
        return False

    def reaches(self, slot: int, value: int) -> bool:
        """Polls briefly for a counter of this rank, with as little as can be after an arrival."""
        address = self.counters.address + COUNTER_BYTES * slot
        while not self._applying:
            if self._spent:
                self._recycle()
            if load(address) >= value:
                return True
            arrived, (_, _, header, payload) = self._arrived, self._ring[0]
            for _ in _BURST:
                if arrived():
                    break
            else:
                return False
            familiar = self._familiar.get(header.tobytes())
            if familiar is None:
                self._receive()
                continue
            target, nbytes, counter = familiar
            target[:] = payload[:nbytes]
            self._spent = True
            if atomic(counter, 8, "add", 1) + 1 >= value and counter == address:
                return True
        return False

    def _receive(self) -> None:
        self._applying = self._spent = True
        _, buffer, header, payload = self._ring[0]
        sender, _, *fields = HEADER.unpack_from(buffer.data)
        letter = Letter(*fields)
        kind, key, layout, offset, start, nbytes, slot, amount = letter
        if kind == WRITE and not layout and 0 < nbytes <= _SMALL:
            target = self._memory[key][offset + start : offset + start + nbytes]
            target[:] = payload[:nbytes]
            if slot != NO_SLOT:
                counter = self.counters.address + COUNTER_BYTES * slot
                atomic(counter, 8, "add", amount)
                if len(self._familiar) == _FAMILIAR:
                    self._familiar.clear()
                self._familiar[header.tobytes()] = target, nbytes, counter
        elif kind == ATOMIC:
            old = _update(self._segments[key].address + offset, *_ATOMIC.unpack_from(payload))
            self._post(_WORD.pack(old), sender, REPLY_TAG)
        elif kind not in (ACK, FLUSH):
            self._apply(sender, letter, buffer)
            if kind == READ:
                self._post(payload[:nbytes].tobytes(), sender, REPLY_TAG)
        self._recycle()

    def _recycle(self) -> None:
        """Counts the letter last applied and reposts its receive. An answer may leave first."""
        self._applying = True
        ring = self._ring
        sender, self._confirmed[sender], kind = _OPENING.unpack_from(ring[0].buffer.data)
        if kind == ACK:
            self._acks_received += 1
        else:
            self._applied[sender] += 1
            if kind == FLUSH or self._applied[sender] - self._reported[sender] >= _REPORT:
                self._acknowledge(sender)
        ring[0].request.Start()
        ring.rotate(-1)
        self._arrived = ring[0].request.Test
        self._spent = self._applying = False
        if self._queues:
            self._pump()

    def _acknowledge(self, rank: int) -> None:
        if not self._closing:
            self._acks_sent[rank] += 1
            self._reported[rank] = applied = self._applied[rank]
            self._post(HEADER.pack(self._rank, applied, *Letter(ACK)), rank, LETTER_TAG)

    # Sending

    def _post(self, data: bytes | Bytes, rank: int, tag: int) -> MPI.Request:
        request = self._comm.Isend(data, rank, tag)
        if not request.Test():
            self._sending.append(request)  # It keeps ``data`` alive.
        return request

    def sender(
        self,
        target: Remote,
        slot: int,
        instead: Callable[[Any], None],
        await_end: Callable[[Ready], None],
    ) -> Callable[[Any], None] | None:
        """A whole ``put`` from an array, with no task, if the target is a few adjacent bytes.

        It takes the lock by itself, and calls ``instead`` whenever the letter cannot go at once.
        """
        rank, nbytes = target.rank, target.nbytes
        if not target.form.is_run or nbytes > _SMALL:
            return None
        if (rank, nbytes) not in self._envelopes:
            if len(self._envelopes) == _ENVELOPES:
                return None
            envelope = bytearray(_BODY + nbytes)
            self._envelopes[rank, nbytes] = (
                self._comm.Send_init(envelope, rank, LETTER_TAG),
                envelope,
            )
        request, envelope = self._envelopes[rank, nbytes]
        letter = Letter(
            WRITE, target.segment.key, 0, target.form.offset, target.start, nbytes, slot
        )
        fixed = HEADER.pack(self._rank, 0, *letter)[_PREFIX.size :]
        fill = struct.Struct(f"{_PREFIX.format}{len(fixed)}s{nbytes}s").pack_into
        own, start, is_sent, held = self._rank, request.Start, request.Test, self._held
        sent, confirmed, applied, queues = self._sent, self._confirmed, self._applied, self._queues

        # Each bytecode before ``start`` adds to the latency of a put.
        def send(array: Any) -> None:
            with LOCK:
                if free := not (held or queues or sent[rank] - confirmed[rank] >= _CREDIT):
                    fill(envelope, 0, own, applied[rank], fixed, array.tobytes())
                    held.append(request)
                    sent[rank] += 1
                    start()
                    self._reported[rank] = applied[rank]
                    self._unconfirmed.add(rank)
                    if is_sent():
                        held.clear()
                        return
            if free:
                await_end(is_sent)
                held.remove(request)
            else:
                instead(array)

        return send

    def _send(self, rank: int, letter: Letter, payload: Local | None = None) -> Work[MPI.Request]:
        yield lambda: self._sent[rank] - self._confirmed[rank] < _CREDIT
        self._sent[rank] += 1
        self._unconfirmed.add(rank)
        self._reported[rank] = applied = self._applied[rank]
        return self._post(_letters.seal(self._rank, applied, letter, payload), rank, LETTER_TAG)

    def put(
        self, source: Local, target: Remote, reduction: Reduction | None, slot: int
    ) -> Work[None]:
        rank = target.rank
        sends: deque[MPI.Request] = deque()
        for letter, payload in self._writers[rank].letters(WRITE, source, target, reduction, slot):
            if len(sends) == _DEPTH:
                yield sends.popleft().Test
            sends.append((yield from self._send(rank, letter, payload)))
        for request in sends:
            yield request.Test

    def get(self, source: Remote, target: Local, slot: int) -> Work[None]:
        rank = source.rank
        replies: deque[Work[None]] = deque()
        for letter, place in self._writers[rank].letters(READ, target, source, None, slot):
            if place is None or letter.kind != READ:
                yield (yield from self._send(rank, letter, place)).Test
                continue
            if len(replies) == _DEPTH:
                yield from replies.popleft()
            buffer = np.empty(place.nbytes, np.uint8)
            replies.append(_unpack(self._comm.Irecv(buffer, rank, REPLY_TAG), buffer, place))
            yield from self._send(rank, letter)
        for reply in replies:
            yield from reply

    def signal(self, counter: Counter, amount: int) -> Work[None]:
        letter = Letter(WRITE, slot=counter.slot, amount=amount)
        yield (yield from self._send(counter.rank, letter)).Test

    def atomic(
        self, word: Word, width: int, op: AtomicOp, operand: int, expected: int
    ) -> Work[int]:
        order = _ATOMIC.pack(_ATOMIC_OPS.index(op), width, operand % 2**64, expected % 2**64)
        answer = bytearray(_WORD.size)
        request = self._comm.Irecv(answer, word.rank, REPLY_TAG)
        letter = Letter(ATOMIC, word.segment.key, offset=word.offset)
        yield from self._send(word.rank, letter, toolkit.local_bytes(order))
        yield request.Test
        return int(_WORD.unpack(answer)[0])

    def complete(self, rank: int) -> Work[None]:
        sent = self._sent[rank]
        if self._confirmed[rank] < sent:
            yield from self._send(rank, Letter(FLUSH))
            yield lambda: self._confirmed[rank] >= sent
        self._unconfirmed.discard(rank)

    def incomplete(self) -> Iterable[int]:
        return self._unconfirmed

    # Ending

    def close(self) -> Work[None]:
        # A letter left unreceived could turn up on a later communicator.
        self._closing = True
        sent = np.add(self._sent, self._acks_sent, dtype=np.int64)
        due = np.empty(1, np.int64)
        yield self._comm.Ireduce_scatter_block(sent, due, MPI.SUM).Test
        yield lambda: sum(self._applied) + self._acks_received == due[0] and not self._sending
        self._stop()
        for request, *_ in self._ring:
            request.Wait()
            request.Free()
        for request, _ in self._envelopes.values():
            request.Free()

    def abandon(self) -> None:
        self._stop()
        _exit.keep_for_ever(self)

    def _stop(self) -> None:
        self._arrived = lambda: False
        self._held.append(self)
        for memories in self._segments, self._memory, self._familiar:
            memories.clear()
        if self._spent:
            self._ring.popleft()[0].Free()
            self._spent = False
        for request, *_ in self._ring:
            if not request.Get_status():
                request.Cancel()


def _update(address: int, op: int, width: int, operand: int, expected: int) -> int:
    name = _ATOMIC_OPS[op]
    if name == "read":
        return load(address)
    return atomic(address, width, name, operand, expected)


def _unpack(request: MPI.Request, buffer: Bytes, place: Local) -> Work[None]:
    yield request.Test
    toolkit.copy(toolkit.local_bytes(buffer), place)
