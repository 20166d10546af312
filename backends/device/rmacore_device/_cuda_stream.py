"""A CUDA stream with a status word, by which its waits can be released and its work skipped."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rmacore_device._backlog import MOST, Backlog, Patience
from rmacore_device._driver import call, cu, finished
from rmacore_device._gpu import Gpu, Launch

# These follow _words.cuh. The comparisons have the driver's codes too.
COMPARISONS = {"geq": 0, "eq": 1, "and": 2, "nor": 3}
CHANGES = {"load": 0, "store": 1, "add": 2, "swap": 3, "cas": 4}
_MOST_SIGNALS, _MOST_CONDITIONS = 16, 8
ABORTED = 1
FLUSH = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_FLUSH)

# The words of a stream's pinned memory. The first two are the kernels' Status.
FAILURE, SEEN, RESULT, REACHED, GATE, PASSED = range(6)

# The value written to release a wait. It satisfies any cyclic "geq", which all ones would not.
_RELEASED = 2**62
_FOREVER = 2**63 - 1
_MOST_MEMOPS = 255
_SETTLING = 1.0
_HELD_PER_EVENT = 64


class WordTest(NamedTuple):
    """The kernels' Condition: the sum of ``terms`` words, ``step`` apart, against ``value``."""

    address: int
    terms: int
    step: int
    comparison: int
    value: int


class PinnedWord(NamedTuple):
    """A word of pinned memory, by the GPU's address and the CPU's."""

    address: int
    host: int


class CudaStream:
    """Submits kernels, signals and waits to one CUDA stream. Its owner does the locking."""

    def __init__(self, gpu: Gpu, handle: int, patience: Patience) -> None:
        self.gpu = gpu
        self.handle = handle
        self.backlog = Backlog(gpu, patience)
        self._pinned = gpu.pinned.take(64)
        self.status = self._pinned.address
        self.words = (ctypes.c_uint64 * 8).from_address(self._pinned.host)
        self.words[:] = [0] * 8
        self.guarded = False
        """Whether something queued may fail, so that kernels must look at the status first."""
        self.held: list[object] = []
        """What the queued work uses, kept until it is done."""
        self.tail = gpu.take_event()
        self._older: deque[tuple[Any, list[object]]] = deque()
        self._parked_on: set[int] = set()
        # Keeps a late release from opening the words of a stream that has been reset.
        self._releasing = threading.Lock()

    def word(self, index: int) -> PinnedWord:
        return PinnedWord(self.status + 8 * index, self._pinned.host + 8 * index)

    @property
    def failed(self) -> bool:
        return bool(self.words[FAILURE])

    def launch(self, *launches: Launch) -> None:
        status = self.status if self.guarded else 0
        for launch in launches:
            if self.backlog.pending >= MOST:
                self.make_room()
            launch.submit(self.gpu, self.handle, status)
            self.backlog.add(self.handle, 1)

    def count(self, entries: int) -> None:
        """Notes that so many entries have gone into the stream's launch queue."""
        self.backlog.add(self.handle, entries)

    def make_room(self) -> None:
        """Waits for room in the middle of a call. If that fails, what is queued is skipped."""
        try:
            self.backlog.await_room()
        except BaseException:
            self.abort()
            raise

    def signal(self, addresses: Sequence[int], amount: int = 1, upstream: int = 0) -> None:
        """Adds to words. If the status at ``upstream`` has failed, this stream fails instead."""
        self.guarded |= bool(upstream)
        self.launch(*signal_launches(addresses, amount, upstream))

    def update(
        self, address: int, width: int, change: str, operand: int = 0, expected: int = 0
    ) -> None:
        """Changes a word atomically. Unless it is a store, the old value goes to ``RESULT``."""
        operands = [_signed(operand), _signed(expected), self.word(RESULT).address]
        self.launch(Launch("update", [address, width, CHANGES[change], *operands]))

    def write(self, address: int, value: int) -> None:
        """Stores a word, after everything before it is visible."""
        if self.guarded or not self.gpu.has_memops:
            # Use a kernel: a memory operation cannot be skipped after a failure.
            self.update(address, 8, "store", value)
        else:
            call(cu.cuStreamWriteValue64, self.handle, address, value, 0)
            self.count(1)

    def note(self, index: int, value: int) -> None:
        """Stores one of the stream's own words. After a failure it may or may not."""
        if self.gpu.has_memops:
            call(cu.cuStreamWriteValue64, self.handle, self.word(index).address, value, 0)
            self.count(1)
        else:
            self.update(self.word(index).address, 8, "store", value)

    def wait(self, tests: Sequence[WordTest], timeout: float = math.inf, ticket: int = 0) -> None:
        """Waits in a kernel. At the deadline, the status becomes ``ticket``."""
        nanoseconds = _FOREVER if timeout * 1e9 >= _FOREVER else int(timeout * 1e9)

        def submit() -> None:
            for first in range(0, len(tests), _MOST_CONDITIONS):
                some = tests[first : first + _MOST_CONDITIONS]
                words = [_signed(word) for test in some for word in test]
                launch = Launch("wait", [ticket, nanoseconds, len(some), *words])
                launch.submit(self.gpu, self.handle, self.status)

        self.block_by(submit, -(-len(tests) // _MOST_CONDITIONS))

    def park(self, counts: Sequence[tuple[PinnedWord, int]], flush: bool = False) -> None:
        """Waits for words to reach counts, with no kernel. ``release`` overwrites the words."""
        flags = FLUSH * flush
        self._parked_on.update(word.host for word, _ in counts)

        def submit() -> None:
            for first in range(0, len(counts), _MOST_MEMOPS):
                some = counts[first : first + _MOST_MEMOPS]
                if len(some) == 1:
                    call(cu.cuStreamWaitValue64, self.handle, some[0][0].address, some[0][1], flags)
                else:
                    batch = [_wait_entry(word.address, count, flags) for word, count in some]
                    call(cu.cuStreamBatchMemOp, self.handle, len(batch), batch, 0)

        self.block_by(submit, len(counts))

    def block_by(self, submit: Callable[[], object], entries: int = 1) -> None:
        """Submits something that may block the stream, and keeps allocations from behind it."""
        self.make_room()
        with self.gpu.lock:
            self.guarded = True
            self.gpu.waiting.add(self)
            try:
                submit()
            finally:
                call(cu.cuEventRecord, self.tail, self.handle)
                self.count(entries + 1)

    def abort(self) -> None:
        """Skips what is queued, and ends the waits. It makes no driver call."""
        if not self.failed:
            self.words[FAILURE] = ABORTED
        self.release()

    def release(self) -> None:
        """Ends the parked waits of a failed stream. Repeat it, as a peer's signal can undo it."""
        with self._releasing:
            for host in tuple(self._parked_on) if self.failed else ():
                ctypes.c_uint64.from_address(host).value = _RELEASED

    def mark(self) -> None:
        """Notes the end of what has been submitted, and lets go of what older work used."""
        call(cu.cuEventRecord, self.tail, self.handle)
        self.count(1)
        if len(self.held) >= _HELD_PER_EVENT:
            event = self.gpu.take_event()
            call(cu.cuEventRecord, event, self.handle)
            self.count(1)
            self._older.append((event, self.held))
            self.held = []
            # Keep everything after a failure: the record of the expired wait is among it.
            while self._older and finished(cu.cuEventQuery, self._older[0][0]) and not self.failed:
                self.gpu.return_event(self._older.popleft()[0])

    def idle(self) -> bool:
        """Whether all up to the latest mark is done. It never touches the stream's handle."""
        return finished(cu.cuEventQuery, self.tail)

    def settle(self, release: Callable[[], object]) -> None:
        """Waits briefly for an aborted stream to drain. A shared queue or a kernel may delay it."""
        deadline = time.monotonic() + _SETTLING
        while not self.idle() and time.monotonic() < deadline:
            release()
            time.sleep(0.0002)

    def reset(self) -> None:
        """Forgets what an idle stream has done, and its failure."""
        self._forget()
        self.words[:] = [0] * 8
        self.guarded = False

    def _forget(self) -> None:
        with self._releasing:
            self._parked_on.clear()
        self.held = []
        self.backlog.clear()
        while self._older:
            self.gpu.return_event(self._older.popleft()[0])

    def retire(self, *, owned: bool) -> None:
        """Frees its resources once it is idle, and the handle too if that is ``owned``."""

        def give_back() -> None:
            with self.gpu.lock:
                self.gpu.waiting.discard(self)
            # Leave the status as it is: another stream may have yet to read it.
            self._forget()
            self.gpu.return_event(self.tail)
            if owned:
                self.gpu.return_stream(self.handle)

        def drained() -> bool:
            self.release()
            return self.idle()

        if drained():
            give_back()
        else:
            self.gpu.retire_when(drained, give_back)


def signal_launches(addresses: Sequence[int], amount: int = 1, upstream: int = 0) -> list[Launch]:
    """The launches that add to these words."""
    groups = [addresses[at : at + _MOST_SIGNALS] for at in range(0, len(addresses), _MOST_SIGNALS)]
    return [
        Launch("signal", [upstream, _signed(amount), len(group), *group])
        for group in (groups or [[]] * bool(upstream))
    ]


def _wait_entry(address: int, value: int, flags: int) -> Any:
    entry = cu.CUstreamBatchMemOpParams()
    entry.operation = cu.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WAIT_VALUE_64
    wait = entry.waitValue
    wait.address, wait.value64, wait.flags = address, value, flags
    return entry


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word
