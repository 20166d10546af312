"""A team's counters, in host memory that every rank maps and pins.

There the CPU reads a flag, and releases a wait, however the GPU's queues are blocked. PCIe has no
atomic add between devices, so a counter is a column of words: one for each rank's GPU to add to,
and one for all the CPUs. Its value is their sum.
"""

from __future__ import annotations

import ctypes
from collections import deque

from rmacore import api, toolkit
from rmacore.toolkit._handles import RECORD_WORDS, handle_record
from rmacore_device._cuda_stream import PinnedWord
from rmacore_device._driver import call, cu
from rmacore_device._gpu import Gpu
from rmacore_device._heap import Piece

SLOTS = 16384
STEP = 8 * SLOTS
"""The distance between the words of one counter."""


class Counters:
    """Each rank's rows are those of the GPUs, that of the CPUs, and that of the generations.

    Slot 0 is no counter: its first word is a lock, and its generation says the rank is closing.
    """

    def __init__(self, host: api.Transport) -> None:
        """Collective over ``host``, whose ranks map each other's memory."""
        self._rank = host.rank
        self._size = host.size
        self.terms = host.size + 1
        """The words that add up to a counter."""
        self._segment = host.allocate((host.size + 2) * STEP)
        self._hosts = [host.mapped(self._segment, rank) or 0 for rank in range(host.size)]
        self._addresses: list[int] = []
        self._unused = deque(range(1, SLOTS))

    def pin(self, gpu: Gpu) -> None:
        """Lets the GPU reach every rank's counters."""
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        with gpu.unblocked("pin the counters of a team"):
            for host in self._hosts:
                call(cu.cuMemHostRegister, host, self._segment.nbytes, flags)
                self._addresses.append(int(call(cu.cuMemHostGetDevicePointer, host, 0)))

    def unpin(self) -> None:
        """No kernel may use the counters any more, and no wait be pending."""
        for host in self._hosts[: len(self._addresses)]:
            call(cu.cuMemHostUnregister, host)

    def word(self, counter: api.Counter, row: int = 0) -> PinnedWord:
        """The word of a counter that the GPU of rank ``row`` adds to."""
        offset = row * STEP + 8 * counter.slot
        return PinnedWord(
            self._addresses[counter.rank] + offset, self._hosts[counter.rank] + offset
        )

    def signal_address(self, counter: api.Counter) -> int:
        """Where this rank's GPU adds to a counter."""
        return self.word(counter, self._rank).address

    def new_handle(self, gpu: Gpu, counter: api.Counter) -> Piece:
        """The record by which the application's kernels add to a counter, and read it."""
        piece = gpu.pinned.take(8 * RECORD_WORDS, lent=True)
        added, first = self.signal_address(counter), self.word(counter).address
        record = handle_record(piece.address, added, first=first, terms=self.terms, step=STEP)
        (ctypes.c_int64 * RECORD_WORDS).from_address(piece.host)[:] = [*record]
        return piece

    def new(self) -> api.Counter:
        try:
            slot = self._unused.popleft()
        except IndexError:
            raise MemoryError(
                f"rank {self._rank} has no counter left of its {SLOTS - 1}: close flags, windows "
                "or plans"
            ) from None
        counter = api.Counter(self._rank, slot)
        for row in range(self.terms):
            ctypes.c_uint64.from_address(self.word(counter, row).host).value = 0
        return counter

    def free(self, counter: api.Counter) -> None:
        self._raise_generation(counter)
        self._unused.append(counter.slot)

    def generation(self, counter: api.Counter) -> int:
        return toolkit.load(self.generation_word(counter).host)

    def generation_word(self, counter: api.Counter) -> PinnedWord:
        return self.word(counter, self._size + 1)

    def _raise_generation(self, counter: api.Counter) -> None:
        toolkit.atomic(self.generation_word(counter).host, 8, "add", 1)

    def announce_close(self) -> None:
        self._raise_generation(api.Counter(self._rank, 0))

    def is_closing(self, rank: int) -> bool:
        """Whether a rank has sent all that it ever will."""
        return bool(self.generation(api.Counter(rank, 0)))

    def add(self, counter: api.Counter, amount: int) -> None:
        """Adds from the CPU."""
        toolkit.atomic(self.word(counter, self._size).host, 8, "add", amount)

    def read(self, counter: api.Counter) -> int:
        return total(self.word(counter), self.terms)

    def lock(self, rank: int, holder: int) -> bool:
        """Tries to take the lock on atomics at ``rank``, which GPUs that lack them need.

        It stays true once it has been, since a wait may ask again.
        """
        word = self.word(api.Counter(rank, 0))
        return toolkit.atomic(word.host, 8, "cas", holder, 0) in (0, holder)

    def unlock(self, rank: int, holder: int) -> None:
        """Frees that lock, if ``holder`` has it."""
        toolkit.atomic(self.word(api.Counter(rank, 0)).host, 8, "cas", 0, holder)


def total(first: PinnedWord, terms: int) -> int:
    """The sum of so many words of a counter."""
    return sum(map(toolkit.load, range(first.host, first.host + terms * STEP, STEP))) % 2**64
