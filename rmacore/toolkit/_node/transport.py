"""The transport of ranks that map each other's memory."""

import itertools
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rmacore import api
from rmacore._native import core
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit._agreement import bare_record, take_together
from rmacore.toolkit._memory import FetchOp, atomics, copy
from rmacore.toolkit._node.board import Board
from rmacore.toolkit._node.meetings import Meetings
from rmacore.toolkit._node.program import NativeRun
from rmacore.toolkit._node.segments import SharedSegment, reach, share_memory
from rmacore.toolkit._node.sharing import MappedLowering
from rmacore.toolkit._reference.pools import LEAST_STAGING_SEGMENT, Sizes
from rmacore.toolkit._reference.transport import BaseTransport
from rmacore.toolkit._schedule.lowering import STAGING_BYTES
from rmacore.toolkit._shortcuts import instead_of
from rmacore.toolkit._waiting import MEETING

# A stream's wait starts natively, which leaves the GIL to the application while it spins.
_NATIVE_SECONDS = 2e-3


class MappedTransport(BaseTransport):
    """Ranks of one machine and one user, who join by ``request.name``."""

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
        self._meetings = Meetings(self._board.mailboxes, self.rank, self.size, self._await_meeting)
        self._keys = itertools.count()
        self.reads_processes = request.options.get("read_peers", True)

    def open(self) -> None:
        super().open()
        cores = self.allgather(pickle.dumps(os.sched_getaffinity(0)))
        if self.size > len(set().union(*map(pickle.loads, cores))):
            core.set_crowded(True)
        self.memory_owner = (self._counters.owner, self._board.memory)
        first = [MappedTransport.mapped_counter(self, Counter(r, 0)) for r in range(self.size)]
        self._first_counters = np.array([each[:2] for each in first], np.int64)

    def close(self, abandoned: bool) -> None:
        self._board.close(abandoned)
        self._staging.clear()

    # Collectives

    def allgather(self, data: bytes) -> list[bytes]:
        return self._meetings.allgather(data, self.timeout)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        return self._swap_messages(bare_record("exchange"), messages)[1]

    @instead_of("allgather")
    def _merge_records(self, record: bytes) -> bytes:
        return self._meetings.merge(record, self.timeout, self.size)

    @instead_of("allgather", "flush")
    def _own_mailboxes(self) -> tuple[core.Mailboxes, Callable[[], None]]:
        """The mailboxes, and what waits until all have posted."""
        return self._board.mailboxes, self._meetings.meet

    @instead_of("allgather", "exchange")
    def _swap_messages(
        self, record: bytes, messages: Mapping[int, bytes]
    ) -> tuple[bytes, dict[int, bytes]]:
        return self._meetings.swap(record, messages, self.timeout, self.size)

    def _await_meeting(self, ready: Callable[[], bool]) -> None:
        if not self.block(ready, self.timeout, MEETING):
            raise api.WaitTimeout(f"rank {self.rank} waited {self.timeout:g} s for {MEETING}")

    # Memory

    def allocate(self, nbytes: int) -> Segment:
        return self._allocate_sizes(nbytes, list(map(int, self.allgather(b"%d" % nbytes))))

    @instead_of("allocate")
    def _allocate_sizes(self, nbytes: int, sizes: Sizes, populate: bool = True) -> Segment:
        key, everyone = next(self._keys), sizes or [nbytes] * self.size
        share = partial(share_memory, self._board, key, self.rank, everyone, populate, self.timeout)
        return take_together(self, share)

    def _allocate_control(self, nbytes: int) -> Segment:
        segment = self._allocate_sizes(nbytes + LEAST_STAGING_SEGMENT, None, populate=False)
        self._staging.add(segment, nbytes, segment.nbytes)
        return segment

    def free(self, segment: Segment) -> None:
        """Nothing to do: the mapping goes with the last reference to it."""

    def mapped(self, segment: Segment, rank: int) -> int:
        assert isinstance(segment, SharedSegment)
        return segment.addresses[rank]

    def mapped_counter(self, counter: Counter) -> api.MappedCounter:
        address = self._address(self.counter_word(counter))
        return api.MappedCounter(address, self.doorbell(counter.rank), self.memory_owner)

    @instead_of("mapped_counter", "counter_word", "signal", "flush")
    def _counter_table(self) -> tuple[NDArray[np.int64], object]:
        """The address of each rank's slot 0 and of its doorbell, and what keeps them valid."""
        return self._first_counters, self.memory_owner

    @instead_of("mapped_counter", "counter_word", "signal", "doorbell")
    def _own_doorbell(self) -> tuple[int, object]:
        """The doorbell that is rung for all that this rank can await, and what keeps it valid."""
        return self._doorbell, self.memory_owner

    def doorbell(self, rank: int) -> int:
        """The address of the doorbell that a rank sleeps on."""
        return self._board.doorbell(rank)

    def reach(self, remote: Remote) -> Local:
        """A peer's bytes, as this process sees them."""
        return reach(remote)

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

    @instead_of("fetch")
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

    @instead_of("accumulate")
    def _accumulate_any(self, source: Local, target: Remote, reduction: Reduction) -> None:
        copy(source, self.reach(target), reduction)

    def plan_exchange(self, exchange: api.Exchange) -> NativeRun:
        return self._plan_exchange(exchange, STAGING_BYTES)

    def _plan_exchange(self, exchange: api.Exchange, budget: int) -> NativeRun:
        lowering = MappedLowering(self, exchange, budget, self.reads_processes)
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

    def _pass_time(self, ready: Callable[[], bool], pause: float) -> bool:
        self.progress(0)
        if pause:
            ticket = core.arm(self._doorbell)
            if ready():
                return True
            core.sleep_on(self._doorbell, ticket, pause)
        return False
