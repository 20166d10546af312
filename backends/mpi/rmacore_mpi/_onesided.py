"""The route of ``mpi:rma``: data moves by passive-target one-sided calls alone.

Long runs are put and got in place. Short ones are packed into a message, which is put into the
target's inbox for it to apply. So are flags, reductions and atomics, unless ``_atomics.py``
leaves them to MPI.
"""

from __future__ import annotations

import mmap
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.api import Counter, Form, Local, Put, Reduction, Remote, Segment, Word
from rmacore.toolkit._memory import FetchOp, round_up
from rmacore.toolkit._tasks import Task, Work, interrupted, keep_for_ever
from rmacore_mpi import _exit, _windows
from rmacore_mpi import _wire as wire
from rmacore_mpi._owner import Owner
from rmacore_mpi._wire import HEADER, NO_SLOT, WRITE, Message, MessageWriter

# One call for each run costs less than a message if the runs are this long, or this few.
_LONG_RUN = 8 << 10
_FEW_RUNS = 4
# The most that one call moves.
_PIECE = 1 << 20
# Without RDMA, a transfer moves a fragment for each poll of its target, who sees none of it and
# would sleep. So the origin nudges it after this many bytes, which keeps both awake this long.
_NUDGE_BYTES = 64 << 10
_AWAKE_SECONDS = 0.1
# Even a short operation has several hops, and an idle target would nap before each. So after a
# quiet spell the origin wakes it, for this long.
_QUIET_SECONDS, _WOKEN_SECONDS = 5e-3, 2e-3
# A put this small is copied, so that its caller need not wait for the target.
_SMALL = 4096
# The calls to one rank that may be under way, and the packing buffers that they may hold.
_OUTSTANDING = 16
_PACKED_PIECES = 4

AtomicOp: TypeAlias = Literal["add", "swap", "cas", "read"]

UNSIGNED = {4: MPI.UINT32_T, 8: MPI.UINT64_T}
EVERY_BYTE = memoryview(bytes(range(256)))
_INBOX = -1


def _has_long_runs(place: Remote) -> bool:
    """Whether it is best reached by one call for each run."""
    runs = place.form.run_count
    return runs <= _FEW_RUNS or place.form.nbytes >= runs * _LONG_RUN


class OneSided(Owner):
    """Making and closing it are collective and blocking.

    An operation is work for ``submit``. When it ends, its local buffers are free and its signal
    needs nothing more from this rank, which may then stay out of rmacore for as long as it likes.

    The inbox has five parts, each with a place for every peer: a byte that the peer advances
    after putting a message, one for applying a message of ours, one for a nudge, one for waking
    this rank, and the message. Single bytes, because the standard lets a plain load watch for a
    change and no more. The byte before the messages is never written, but is knocked on.
    """

    description = "MPI one-sided calls"

    def __init__(self, comm: MPI.Intracomm, stay_awake: Callable[[float], None]) -> None:
        self._comm, self._stay_awake = comm, stay_awake
        self._size = size = comm.Get_size()
        room = min(max((4 << 20) // size // 64 * 64, 4 << 10), 512 << 10)
        super().__init__()
        self._rank = comm.Get_rank()
        self._queues: dict[int, deque[Task]] = {}
        self._writers: defaultdict[int, MessageWriter] = defaultdict(lambda: MessageWriter(room))
        self._first_message = round_up(4 * size + 1)
        self._message_bytes = HEADER.size + room
        memory = mmap.mmap(-1, self._first_message + size * self._message_bytes, mmap.MAP_PRIVATE)
        self._inbox = np.frombuffer(memory, np.uint8)
        self._posted, self._answered = self._inbox.data[:size], self._inbox.data[size : 2 * size]
        self._alarms, self._alarms_seen = self._inbox.data[2 * size : 4 * size], bytes(2 * size)
        """The nudges, and then the wakings."""
        self._alarms_sent = bytearray(2 * size)
        self._used_at = [0.0] * size
        self._bytes_moved = [0] * size
        self._applied = bytearray(size)
        self._sent = bytearray(size)
        self._applying = False
        self._windows = {_INBOX: _windows.expose(comm, self._inbox.data)}
        # For each rank, the last byte written in each window since its last completion.
        self._written: dict[int, dict[int, int]] = {}
        self._requests: defaultdict[int, deque[MPI.Request]] = defaultdict(deque)
        self._answers: deque[MPI.Request] = deque()

    def expose(self, segment: Segment) -> None:
        # Libraries have mishandled empty windows. Every segment has a line behind it.
        memory = toolkit.view(segment.address, max(segment.nbytes, 8))
        self._windows[segment.key] = _windows.expose(self._comm, memory)

    def get_window(self, segment: Segment) -> MPI.Win:
        return self._windows[segment.key]

    def detach(self, segment: Segment) -> None:
        for written in self._written.values():
            written.pop(segment.key, None)
        if segment.key in self._windows:
            _windows.withdraw(self._windows.pop(segment.key))
        super().detach(segment)

    # As a target

    def poll(self) -> bool:
        if self._applying:
            raise interrupted()
        while self._answers and self._answers[0].Test():
            self._answers.popleft()
        if (alarms := self._alarms.tobytes()) != self._alarms_seen:
            is_nudged = alarms[: self._size] != self._alarms_seen[: self._size]
            self._alarms_seen = alarms
            self._stay_awake(_AWAKE_SECONDS if is_nudged else _WOKEN_SECONDS)
        busy = self._posted.tobytes() != self._applied
        if busy:
            self._applying = True
            for sender in np.flatnonzero(np.not_equal(self._posted, self._applied)).tolist():
                self._receive(sender)
            self._applying = False
        if self._queues:
            self._pump()
        return busy

    def drive_library(self) -> None:
        """Enters MPI, which without RDMA is when other ranks' puts and gets take effect."""
        self._comm.Iprobe()

    def _receive(self, sender: int) -> None:
        inbox = self._windows[_INBOX]
        inbox.Sync()
        buffer = self._inbox[self._first_message + sender * self._message_bytes :]
        self._apply(sender, Message(*HEADER.unpack_from(buffer.data)), buffer, buffer)
        inbox.Sync()
        self._applied[sender] = turn = (self._applied[sender] + 1) % 256
        answer = EVERY_BYTE[turn : turn + 1]
        self._answers.append(inbox.Rput(answer, sender, self._size + self._rank))

    # As an origin

    def submit(self, rank: int, work: Work[Any]) -> Task:
        """Runs work for ``rank`` after what was submitted for it before."""
        task = Task(work)
        if queue := self._queues.get(rank):
            queue.append(task)
        else:
            self._queues[rank] = deque([task])
            if task.advance():
                del self._queues[rank]
        return task

    def settle(self, rank: int | None) -> bool:
        """Whether all that was submitted, for ``rank`` or any, is complete. If not, it soon is."""
        late = {peer for peer in (*self.incomplete(), *self._queues) if rank in (None, peer)}
        for peer in late - self._queues.keys():
            self.submit(peer, self.complete(peer))
        return not late

    def _pump(self) -> None:
        for rank, queue in list(self._queues.items()):
            while queue and queue[0].advance():
                queue.popleft()
            if not queue:
                del self._queues[rank]

    def put(
        self, source: Local, target: Remote, reduction: Reduction | None, slot: int
    ) -> Work[None]:
        rank = target.rank
        if self._needs_messages(target, reduction):
            yield from self._put_messages(source, target, reduction, slot)
            return
        yield from self._issue(source, target, reduction)
        if slot != NO_SLOT:
            yield from self.signal(Counter(rank, slot), 1)
        elif source.nbytes > _SMALL:
            yield from self._make_room(rank, 0)

    def put_many(self, puts: Sequence[Put]) -> Work[None]:
        rank = puts[0].target.rank
        signals = [put.signal for put in puts if put.signal]
        for source, target, _, _ in puts:
            if self._needs_messages(target, None):
                yield from self._put_messages(source, target, None, NO_SLOT)
            else:
                yield from self._issue(source, target, None)
        # The first signal completes all the puts together.
        for signal in signals:
            yield from self.signal(signal, 1)
        yield from self._make_room(rank, 0)

    def _needs_messages(self, target: Remote, reduction: Reduction | None) -> bool:
        return not _has_long_runs(target) or bool(
            reduction and not self.leaves_to_network(reduction)
        )

    def _put_messages(
        self, source: Local, target: Remote, reduction: Reduction | None, slot: int
    ) -> Work[None]:
        for message in self._writers[target.rank].messages(WRITE, source, target, reduction, slot):
            yield from self._send(target.rank, *message)

    def _issue(self, source: Local, target: Remote, reduction: Reduction | None) -> Work[None]:
        """Starts the calls of a transfer. MPI may go on reading a source that is not small."""
        rank = target.rank
        for here, there in _pieces(source, target):
            data = wire.memory_of(here)
            if data is None or source.nbytes <= _SMALL:
                if here.nbytes > _SMALL:
                    yield from self._make_room(rank, _PACKED_PIECES - 1)
                data = np.empty(here.nbytes, np.uint8).data
                toolkit.copy(here, toolkit.local_bytes(data))
            for run, offset in _runs(data, there):
                yield from self._make_room(rank, _OUTSTANDING - 1)
                self._write(run, rank, target.segment.key, offset, reduction)

    def get(self, source: Remote, target: Local, slot: int) -> Work[None]:
        rank = source.rank
        if not _has_long_runs(source):
            yield from self._ask(rank, self._writers[rank].reads(source, target, slot))
            return
        window = self._windows[source.segment.key]
        for here, there in _pieces(target, source):
            in_place = wire.memory_of(here)
            data = np.empty(here.nbytes, np.uint8).data if in_place is None else in_place
            for run, offset in _runs(data, there):
                yield from self._make_room(rank, _OUTSTANDING - 1)
                self._nudge(rank, len(run))
                self._requests[rank].append(window.Rget(run, rank, offset))
            yield from self._make_room(rank, 0)
            if in_place is None:
                toolkit.copy(toolkit.local_bytes(data), here)
        if slot != NO_SLOT:
            yield from self.signal(Counter(rank, slot), 1)

    def _ask(self, rank: int, questions: Iterable[wire.Question]) -> Work[None]:
        for message, payload, place in questions:
            yield from self._send(rank, message, payload)
            if place is not None:
                answer = np.empty(place.nbytes, np.uint8)
                self._nudge(rank, place.nbytes)
                yield self._windows[_INBOX].Rget(answer, rank, self._own_message + HEADER.size).Test
                yield from self._make_room(rank, 0)
                toolkit.copy(toolkit.local_bytes(answer), place)

    def signal(self, counter: Counter, amount: int) -> Work[None]:
        return self._send(counter.rank, Message(WRITE, slot=counter.slot, amount=amount), None)

    def atomic(
        self, word: Word, width: int, op: AtomicOp, operand: int, expected: int
    ) -> Work[int]:
        numbers = np.array([[n % 256**width] for n in (operand, expected)], f"u{width}")
        value, wanted = map(toolkit.local_bytes, numbers)
        place = Remote(Form.run(width, word.offset), word.segment, word.rank)
        # A read has the operand 0.
        yield from self.fetch_elements(
            place, width, "add" if op == "read" else op, value, wanted if op == "cas" else None
        )
        return int(numbers[0, 0])

    def fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> Work[None]:
        """Has another rank do ``update_elements``, after all that was sent to it."""
        writer = self._writers[target.rank]
        return self._ask(target.rank, writer.fetches(target, width, op, values, expected))

    def complete(self, rank: int) -> Work[None]:
        written, requests = self._written.get(rank, {}), self._requests[rank]
        if written:
            requests.append(self._knock(rank))
        yield from self._make_room(rank, 0)
        for key in written:
            self._windows[key].Flush(rank)
        # MPICH's flush can return before a small put has landed. A get behind it cannot, and by
        # the standard the put is over, so the two do not conflict.
        for key, offset in written.items():
            requests.append(self._windows[key].Rget(bytearray(1), rank, offset))
        yield from self._make_room(rank, 0)
        self._written.pop(rank, None)

    def incomplete(self) -> Iterable[int]:
        return self._written

    @property
    def _own_message(self) -> int:
        return self._first_message + self._rank * self._message_bytes

    def _send(self, rank: int, message: Message, payload: Local | None) -> Work[None]:
        """Ends when ``rank`` has applied the message, after all that was put there before."""
        encoded = wire.encode(message, payload)
        self._write(encoded.data, rank, _INBOX, self._own_message, None)
        yield from self.complete(rank)
        self._sent[rank] = turn = (self._sent[rank] + 1) % 256
        yield self._windows[_INBOX].Rput(EVERY_BYTE[turn : turn + 1], rank, self._rank).Test
        yield lambda: self._answered[rank] == turn

    def _write(
        self, data: memoryview, rank: int, key: int, offset: int, reduction: Reduction | None
    ) -> None:
        window = self._windows[key]
        self._nudge(rank, len(data))
        if reduction is None:
            request = window.Rput(data, rank, offset)
        else:
            integers = [data, UNSIGNED[reduction.dtype.itemsize]]
            request = window.Raccumulate(integers, rank, offset, MPI.SUM)
        # mpi4py's request keeps ``data`` alive.
        self._requests[rank].append(request)
        self._written.setdefault(rank, {})[key] = offset + len(data) - 1

    def _nudge(self, rank: int, nbytes: int) -> None:
        before, self._used_at[rank] = self._used_at[rank], time.monotonic()
        self._bytes_moved[rank] += nbytes
        if self._bytes_moved[rank] >= _NUDGE_BYTES:
            self._bytes_moved[rank] = 0
            self._alarm(rank, 0)
            self._stay_awake(_AWAKE_SECONDS)
        elif self._used_at[rank] - before > _QUIET_SECONDS:
            self._alarm(rank, self._size)

    def _alarm(self, rank: int, first: int) -> None:
        """Advances this rank's byte among those of the peer's alarms that begin at ``first``."""
        self._alarms_sent[first + rank] = turn = (self._alarms_sent[first + rank] + 1) % 256
        byte, place = EVERY_BYTE[turn : turn + 1], 2 * self._size + first + self._rank
        self._requests[rank].append(self._windows[_INBOX].Rput(byte, rank, place))

    def _knock(self, rank: int) -> MPI.Request:
        """Gets a byte. Flushes and Open MPI's atomics block until their target enters MPI, so
        they follow a knock, which can time out and lets this rank serve others meanwhile."""
        return self._windows[_INBOX].Rget(bytearray(1), rank, self._first_message - 1)

    def _make_room(self, rank: int, most: int) -> Work[None]:
        requests = self._requests[rank]
        while len(requests) > most:
            yield requests[0].Test
            requests.popleft()

    # Ending

    def close(self) -> Work[None]:
        yield lambda: not self._answers
        yield self._comm.Ibarrier().Test
        self._withdraw_all()
        self._segments.clear()

    def abandon(self) -> None:
        # The windows stay open, so that no peer's call is left hanging.
        keep_for_ever(self)
        _exit.free_before_finalize(self._withdraw_all)

    def _withdraw_all(self) -> None:
        while self._windows:
            _windows.withdraw(self._windows.popitem()[1])


def _pieces(here: Local, there: Remote) -> Iterator[tuple[Local, Remote]]:
    for start in range(0, here.nbytes, _PIECE):
        nbytes = min(_PIECE, here.nbytes - start)
        yield here.cut(start, nbytes), there.cut(start, nbytes)


def _runs(data: memoryview, there: Remote) -> Iterator[tuple[memoryview, int]]:
    """Each run's share of ``data``, and its offset in the window."""
    if there.form.is_run:
        yield data, there.form.offset + there.start
        return
    done = 0
    for offsets, lengths in toolkit.runs(there):
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            yield data[done : done + length], offset
            done += length
