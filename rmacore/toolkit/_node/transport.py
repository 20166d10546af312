"""The transport of ranks that map each other's memory."""

import contextlib
import itertools
import os
import pickle
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rmacore import api
from rmacore._native import core
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit._capacity import require_memory
from rmacore.toolkit._memory import FetchOp, atomics, copy, round_up
from rmacore.toolkit._node.board import Board
from rmacore.toolkit._node.program import NativeRun
from rmacore.toolkit._node.sharing import MappedLowering
from rmacore.toolkit._node.sockets import Deadline
from rmacore.toolkit._reference.pools import together
from rmacore.toolkit._reference.transport import BaseTransport

_PAGE = os.sysconf("SC_PAGE_SIZE")
_HUGE_PAGE = 2 << 20
# Half of Linux's usual limit, at which Python itself could no longer allocate.
_MOST_MAPPINGS = 32768
# Populating stops this often, for Ctrl-C.
_POPULATE_BYTES = 256 << 20
# A wait for ranks that have all gone to close ends after this long, unless it will soon expire.
_PATIENCE_SECONDS, _SHORT_TIMEOUT = 1.0, 5.0
# A stream's wait starts natively, which leaves the GIL to the application while it spins.
_NATIVE_SECONDS = 2e-3
_SPAN = struct.Struct("qqq")  # rank, start, end


@dataclass(eq=False)
class _SharedSegment(Segment):
    addresses: list[int]


class MappedTransport(BaseTransport):
    """Ranks of one machine and one user, who join by ``request.name``.

    Each segment is one anonymous file in memory, which every rank maps whole. Its parts start on
    pages of their own.
    """

    capabilities = api.Capabilities(async_progress=True, detects_peer_failure=True)
    _longest_pause = 5e-3

    def __init__(self, request: api.Request) -> None:
        if request.name is None or request.rank is None or request.size is None:
            raise ValueError("ranks that share memory join by a name, a rank and a size")
        if not isinstance(request.options.get("read_peers", True), bool):
            raise TypeError(f"read_peers must be True or False: {request.options['read_peers']!r}")
        super().__init__(request.rank, request.size, self.capabilities, request.timeout)
        self._board = Board(request.name, self.rank, self.size, self.timeout)
        self._doorbell = self._board.doorbell(self.rank)
        self._mailboxes = self._board.mailboxes
        self._keys = itertools.count()
        self.reads_processes = request.options.get("read_peers", True)

    def open(self) -> None:
        super().open()
        cores = self.allgather(pickle.dumps(os.sched_getaffinity(0)))
        if self.size > len(set().union(*map(pickle.loads, cores))):
            core.set_crowded(True)
        self.memory_owner = (self._counters.owner, self._board.memory)

    def announce_close(self) -> None:
        self._board.announce_close()

    def close(self, abandoned: bool) -> None:
        self._board.close(abandoned)
        self._staging.clear()

    # Collectives

    def allgather(self, data: bytes) -> list[bytes]:
        self._mailboxes.post(data)
        return self._mailboxes.collect(self.timeout) or self._board.collect_slowly(data, self._meet)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        ends = [0, *itertools.accumulate(map(len, messages.values()))]
        index = b"".join(map(_SPAN.pack, messages, ends, ends[1:]))
        spans = [list(_SPAN.iter_unpack(index)) for index in self.allgather(index)]
        wanted = {
            sender: (start, end)
            for sender, sent in enumerate(spans)
            for rank, start, end in sent
            if rank == self.rank
        }
        longest = max(sent[-1][2] if sent else 0 for sent in spans)
        ranges = [wanted.get(sender, (0, 0)) for sender in range(self.size)]
        received = self._board.stream(b"".join(messages.values()), ranges, 0, longest, self._meet)
        return {sender: received[sender] for sender in wanted}

    def _meet(self) -> None:
        began = time.monotonic()
        if self._mailboxes.have_met(self.timeout):
            return
        what, left = "the other ranks in a collective call", began + self.timeout - time.monotonic()
        if not self.block(lambda: self._mailboxes.have_met(0), left, what):
            raise api.WaitTimeout(f"rank {self.rank} waited {self.timeout:g} s for {what}")

    # Memory

    def allocate(self, nbytes: int) -> Segment:
        return self._allocate(nbytes, populate=True)

    def _allocate_counters(self, nbytes: int) -> Segment:
        return self._allocate(nbytes, populate=False)

    def _allocate(self, nbytes: int, populate: bool) -> Segment:
        sizes = [round_up(int(size) or 1, _PAGE) for size in self.allgather(b"%d" % nbytes)]
        offsets, total = [], 0
        for size in sizes:
            offsets.append(round_up(total, _HUGE_PAGE if size >= _HUGE_PAGE else _PAGE))
            total = offsets[-1] + size
        with contextlib.ExitStack() as cleanup:
            descriptor = together(self, lambda: self._create(total, populate, cleanup))
            start, size = offsets[self.rank], sizes[self.rank] * populate
            memory = together(self, lambda: self._map(descriptor, total, start, size, cleanup))
        addresses = [memory.address + offset for offset in offsets]
        return _SharedSegment(next(self._keys), addresses[self.rank], nbytes, memory, addresses)

    def _create(self, total: int, populate: bool, cleanup: contextlib.ExitStack) -> int:
        """Every rank checks its own limits, and rank 0 makes the file."""
        require_memory(total * populate)
        if core.count_mappings() >= _MOST_MAPPINGS:
            raise MemoryError(
                f"this process has {_MOST_MAPPINGS:,} windows and other shared mappings, which is "
                "the limit: close some, and drop the arrays that refer to them"
            )
        if self.rank:
            return -1
        try:
            descriptor = core.create_memory(total)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot create {total:,} bytes of shared memory: {error}") from error
        cleanup.callback(os.close, descriptor)
        return descriptor

    def _map(
        self, descriptor: int, total: int, start: int, nbytes: int, cleanup: contextlib.ExitStack
    ) -> core.Mapping:
        try:
            memory = core.Mapping(self._pass_on(descriptor, cleanup), total)
        except api.RmaError:
            self._board.check(now=True)  # Rank 0 may have left only because of another.
            raise
        except OSError as error:
            raise MemoryError(f"cannot map {total:,} bytes of shared memory: {error}") from error
        # Each rank touches its own part, which places it near that rank's core.
        for offset in range(start, start + nbytes, _POPULATE_BYTES):
            if not memory.populate(offset, min(_POPULATE_BYTES, start + nbytes - offset)):
                raise MemoryError(f"the machine ran out of memory for {total:,} shared bytes")
        return memory

    def _pass_on(self, descriptor: int, cleanup: contextlib.ExitStack) -> int:
        if self.rank == 0:
            for peer in self._board.links:
                self._board.send(peer, descriptor)
            return descriptor
        _, received = Deadline(self.timeout, self.rank).receive(self._board.links[0], 0, 1)
        if not received:
            raise MemoryError("this process has too many open files to receive shared memory")
        cleanup.callback(os.close, received[0])
        return received[0]

    def free(self, segment: Segment) -> None:
        """Nothing to do: the mapping goes with the last reference to it."""

    def mapped(self, segment: Segment, rank: int) -> int:
        assert isinstance(segment, _SharedSegment)
        return segment.addresses[rank]

    def mapped_counter(self, counter: Counter) -> api.MappedCounter:
        address = self._address(self.counter_word(counter))
        return api.MappedCounter(address, self.doorbell(counter.rank), self.memory_owner)

    def doorbell(self, rank: int) -> int:
        """The address of the doorbell that a rank sleeps on."""
        return self._board.doorbell(rank)

    def reach(self, remote: Remote) -> Local:
        """A peer's bytes, as this process sees them."""
        address, owner = (
            MappedTransport.mapped(self, remote.segment, remote.rank),
            remote.segment.owner,
        )
        return Local(remote.form, address, owner, start=remote.start, nbytes=remote.nbytes)

    def route(self, rank: int) -> str:
        return "local copies" if rank == self.rank else "mapped memory"

    def _address(self, word: Word) -> int:
        return MappedTransport.mapped(self, word.segment, word.rank) + word.offset

    # Operations, all complete on return

    def put_bytes(self, segment: Segment, rank: int, offset: int, data: memoryview) -> None:
        core.view(self._address(Word(segment, rank, offset)), data.nbytes)[:] = data

    def get_bytes(self, segment: Segment, rank: int, offset: int, out: memoryview) -> None:
        out[:] = core.view(self._address(Word(segment, rank, offset)), out.nbytes)

    def atomic(
        self, word: Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self._update(word, 8, op, operand, expected)

    def fetch(
        self, word: Word, width: int, op: Literal["add", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self._update(word, width, op, operand, expected)

    def _fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> None:
        atomics(self.reach(target), width, op, values, expected)
        core.ring(self.doorbell(target.rank))

    def _doorbell_for_atomics(self, rank: int) -> int:
        return self.doorbell(rank)

    def _update(self, word: Word, width: int, op: str, operand: int, expected: int) -> int:
        old = core.atomic(self._address(word), width, op, operand, expected)
        core.ring(self.doorbell(word.rank))
        return old

    def read(self, place: Counter | Word) -> int:
        word = self.counter_word(place) if isinstance(place, Counter) else place
        return core.load(self._address(word))

    def flush(self, rank: int | None = None) -> None:
        """Nothing to do: stores are ordered by the signal or collective that follows them."""

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        copy(source, self.reach(target))
        self._complete(signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        copy(self.reach(source), target)
        self._complete(signal, done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        copy(source, self.reach(target), reduction)
        self._complete(signal, done)

    def plan_exchange(self, exchange: api.Exchange) -> NativeRun:
        lowering = MappedLowering(self, exchange)
        lowered = lowering.lower(compact=True)
        return NativeRun(self, exchange.name, lowered.steps, lowered, lowering.readers())

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> NativeRun:
        return NativeRun(self, name, steps)

    # Waiting

    def progress(self, pause: float) -> None:
        self._board.check()

    def wait(self, condition: Condition, timeout: float) -> None:
        if isinstance(condition.place, Counter) and timeout > 100 * _NATIVE_SECONDS:
            address = self._address(self.counter_word(condition.place))
            if core.wait_counter(address, condition.value, self._doorbell, _NATIVE_SECONDS):
                return
        super().wait(condition, timeout)

    def _idle(
        self, ready: Callable[[], bool], pause: float, what: object, waited: float, timeout: float
    ) -> bool:
        self.progress(0)
        if waited > _PATIENCE_SECONDS and timeout > _SHORT_TIMEOUT:
            self._refuse_hopeless(what)
        if pause:
            ticket = core.arm(self._doorbell)
            if ready():
                return True
            core.sleep_on(self._doorbell, ticket, pause)
        return False

    def _refuse_hopeless(self, what: object) -> None:
        """Raises if only ranks that have finished and gone to close could end the wait."""
        closing = self._board.is_closing
        peers = [peer for peer in range(self.size) if peer != self.rank]
        if isinstance(what, NativeRun) and any(map(closing, peers)):
            # In this order: what a closing rank has not sent by now, it never will.
            closed = [peer for peer in peers if closing(peer)]
            while core.serve():
                pass
            peers = [peer for peer in what.awaited_peers() if peer in closed]
        elif isinstance(what, str) or not (all(map(closing, peers)) and _is_only_thread()):
            return
        if peers:
            raise api.PeerError(
                f"rank {peers[0]} has finished and is closing the team, while rank {self.rank} "
                f"still waits for {what}",
                peers[0],
            )


def _is_only_thread() -> bool:
    """Whether no other thread of the application could signal. The launcher's do not."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return all(thread.name.startswith("rmacore") for thread in others)
