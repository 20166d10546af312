"""What the two ways of reaching another node have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from rmacore import toolkit
from rmacore.api import Counter, Local, Put, Reduction, Remote, Segment, Word
from rmacore_mpi import _letters
from rmacore_mpi._group import Group
from rmacore_mpi._letters import HEADER, NO_SLOT, Bytes, Letter, Reader, Writer
from rmacore_mpi._tasks import Task, Work

AtomicOp: TypeAlias = Literal["add", "swap", "cas", "read"]

COUNTER_BYTES = 64
# Places in a counter's line that the toolkit leaves to backends.
SPARE_WORD, MPI_WORD = 48, 56


class Route(ABC):
    """Moves data to ranks that are not mapped. Call every method with ``LOCK`` held.

    An operation is work for ``submit``. When it ends, its local buffers are free and its signal
    needs nothing more from this rank, which may then stay out of MPI for as long as it likes.
    """

    name: str
    description: str
    owns_words: bool
    """Whether MPI updates words, so that no CPU may."""

    def __init__(self, group: Group, room: int) -> None:
        self._group = group
        self._rank = group.rank
        self._segments: dict[int, Segment] = {}
        self._queues: dict[int, deque[Task]] = {}
        self._writers: defaultdict[int, Writer] = defaultdict(lambda: Writer(room))
        self._readers: defaultdict[int, Reader] = defaultdict(Reader)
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

    def _pump(self) -> None:
        for rank, queue in list(self._queues.items()):
            while queue and queue[0].advance():
                queue.popleft()
            if not queue:
                del self._queues[rank]

    def attach(self, segment: Segment) -> None:
        """Collective, and every rank must be ready for it. Lets peers reach a segment."""
        self._segments[segment.key] = segment

    def detach(self, segment: Segment) -> None:
        """Collective. The reverse of ``attach``."""
        self._segments.pop(segment.key)

    def _apply(self, sender: int, letter: Letter, buffer: Bytes) -> Local | None:
        """Applies a letter. The answer to a ``READ`` replaces its payload, and is returned."""
        reader = self._readers[sender]
        if letter.kind in (_letters.DEFINE, _letters.FORGET):
            reader.learn(letter, buffer)
            return None
        payload = None
        if letter.nbytes:
            segment = self._segments[letter.key]
            place, reduction = reader.place(letter, segment.address)
            payload = _letters.adjacent(buffer, HEADER.size, letter.nbytes)
            if letter.kind == _letters.READ:
                toolkit.copy(place, payload)
            else:
                self.deliver(payload, place, segment, reduction)
        if letter.slot != NO_SLOT:
            address = self.counters.address + COUNTER_BYTES * letter.slot
            toolkit.atomic(address, 8, "add", letter.amount)
        return payload

    def leaves_to_mpi(self, reduction: Reduction | None) -> bool:
        """Whether even a mapped rank must go by this route, for the reduction to be atomic."""
        return False

    def read_own(self, segment: Segment, offset: int) -> int:
        """A 64-bit word of this rank."""
        return toolkit.load(segment.address + offset)

    def count(self, slot: int) -> int:
        """A counter of this rank."""
        return toolkit.load(self.counters.address + COUNTER_BYTES * slot)

    def deliver(
        self, source: Local, target: Local, segment: Segment, reduction: Reduction | None
    ) -> None:
        """Copies or reduces into this rank's part of a segment."""
        toolkit.copy(source, target, reduction)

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

    @abstractmethod
    def complete(self, rank: int) -> Work[None]:
        """Ends once all that was sent to ``rank`` is in its memory."""

    @abstractmethod
    def incomplete(self) -> Iterable[int]:
        """The ranks for which ``complete`` has something to wait for."""

    @abstractmethod
    def close(self) -> Work[None]:
        """Collective, once nothing is incomplete on any rank."""

    @abstractmethod
    def abandon(self) -> None:
        """Stops, without waiting for anybody."""
