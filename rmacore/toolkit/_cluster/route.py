"""How data reaches another node: by the link's messages, or by a way of the network's own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from rmacore.api import Counter, Local, Put, Reduction, Remote, Segment, Word
from rmacore.toolkit._cluster import wire
from rmacore.toolkit._cluster.wire import (
    HEADER,
    NO_SLOT,
    Bytes,
    Message,
    MessageReader,
    MessageWriter,
)
from rmacore.toolkit._memory import LINE, FetchOp, atomic, atomics, copy, load
from rmacore.toolkit._tasks import Task, Work

AtomicOp: TypeAlias = Literal["add", "swap", "cas", "read"]

NETWORK_WORD = 56
"""Where in a counter's line a route that ``owns_words`` counts. The CPU counts at its start."""


class Route(ABC):
    """Moves data to ranks that are not mapped. Call every method with ``LOCK`` held.

    An operation is work for ``submit``. When it ends, its local buffers are free and its signal
    needs nothing more from this rank, which may then stay out of rmacore for as long as it likes.
    """

    description: str
    owns_words: bool
    """Whether the network updates words, so that no CPU may."""

    def __init__(self, rank: int, room: int) -> None:
        self._rank = rank
        self._segments: dict[int, Segment] = {}
        self._queues: dict[int, deque[Task]] = {}
        self._writers: defaultdict[int, MessageWriter] = defaultdict(lambda: MessageWriter(room))
        self._readers: defaultdict[int, MessageReader] = defaultdict(MessageReader)
        self.counters: Segment
        self.awake_until = 0.0
        """Until this moment of ``time.monotonic``, a wait must poll and not sleep."""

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

    def attach(self, segment: Segment) -> None:
        """Lets peers reach a segment, once they have heard that this rank has it."""
        self._segments[segment.key] = segment

    def expose(self, segment: Segment) -> None:  # noqa: B027
        """Collective, and every rank must be ready for it. Any part of that which must block."""

    def detach(self, segment: Segment) -> None:
        """The reverse of both, and collective if the segment was exposed."""
        self._segments.pop(segment.key)

    def _apply(self, sender: int, message: Message, buffer: Bytes, answer: Bytes) -> None:
        """Applies a transfer or a layout. A ``READ`` or a ``FETCH`` fills in ``answer``."""
        if message.kind in (wire.DEFINE, wire.FORGET):
            self._readers[sender].learn(message, buffer)
            return
        if message.nbytes:
            segment = self._segments[message.key]
            place, reduction = self._readers[sender].place(message, segment.address)
            if message.kind == wire.READ:
                copy(place, wire.adjacent(answer, HEADER.size, message.nbytes))
            elif message.kind == wire.FETCH:
                (op, width), end = wire.FETCHES[message.amount], HEADER.size + message.nbytes
                answer[HEADER.size : end] = buffer[HEADER.size : end]
                values = wire.adjacent(answer, HEADER.size, message.nbytes)
                expected = wire.adjacent(buffer, end, message.nbytes) if op == "cas" else None
                self.update_elements(place, segment, width, op, values, expected)
            else:
                payload = wire.adjacent(buffer, HEADER.size, message.nbytes)
                self.deliver(payload, place, segment, reduction)
        if message.slot != NO_SLOT:
            atomic(self.counters.address + LINE * message.slot, 8, "add", message.amount)

    def leaves_to_network(self, reduction: Reduction | None) -> bool:
        """Whether even a mapped rank must go by this route, for the reduction to be atomic."""
        return False

    def read_own(self, segment: Segment, offset: int) -> int:
        """A 64-bit word of this rank."""
        return load(segment.address + offset)

    def count(self, slot: int) -> int:
        """A counter of this rank."""
        return load(self.counters.address + LINE * slot)

    def deliver(
        self, source: Local, target: Local, segment: Segment, reduction: Reduction | None
    ) -> None:
        """Copies or reduces into this rank's part of a segment."""
        copy(source, target, reduction)

    def update_elements(
        self,
        target: Local,
        segment: Segment,
        width: int,
        op: FetchOp,
        values: Local,
        expected: Local | None,
    ) -> None:
        """Does ``atomics`` on this rank's part of a segment."""
        atomics(target, width, op, values, expected)

    @abstractmethod
    def poll(self) -> bool:
        """Serves peers and advances submitted work. True if data was seen to move."""

    @abstractmethod
    def put(
        self, source: Local, target: Remote, reduction: Reduction | None, slot: int
    ) -> Work[None]:
        """Copies or reduces, then raises the target's counter ``slot``, unless ``NO_SLOT``."""

    def put_many(self, puts: Sequence[Put]) -> Work[None]:
        """Consecutive steps of a schedule, all for one rank."""
        for source, target, signal, _ in puts:
            yield from self.put(source, target, None, signal.slot if signal else NO_SLOT)

    @abstractmethod
    def get(self, source: Remote, target: Local, slot: int) -> Work[None]:
        """Copies, then raises the owner's counter ``slot``, unless ``NO_SLOT``."""

    @abstractmethod
    def signal(self, counter: Counter, amount: int) -> Work[None]:
        """Adds to a counter, after all that was sent to its rank."""

    @abstractmethod
    def atomic(
        self, word: Word, width: int, op: AtomicOp, operand: int, expected: int
    ) -> Work[int]:
        """Updates a word, after all that was sent to its rank, and gives its old value."""

    def fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> Work[None]:
        """Has another rank do ``update_elements``, after all that was sent to it."""
        writer = self._writers[target.rank]
        return self._ask(target.rank, writer.fetches(target, width, op, values, expected))

    @abstractmethod
    def _ask(self, rank: int, questions: Iterable[wire.Question]) -> Work[None]:
        """Sends messages, and ends when their answers are in place."""

    @abstractmethod
    def complete(self, rank: int) -> Work[None]:
        """Ends once all that was sent to ``rank`` is in its memory."""

    @abstractmethod
    def incomplete(self) -> Iterable[int]:
        """The ranks for which ``complete`` has something to wait for."""

    @abstractmethod
    def close(self) -> Work[None]:
        """Collective, once every rank is known to have nothing incomplete."""

    @abstractmethod
    def abandon(self) -> None:
        """Stops, without waiting for anybody."""
