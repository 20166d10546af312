"""The one-sided route with MPI's own atomics, for which a target need not call rmacore.

One mechanism updates each word. MPI does sums of 32- and 64-bit integers, since those must be
atomic with ``fetch_add``. The owner's CPU does all other reductions, which MPI lacks or gives
another meaning (NaN in a minimum). A counter has one word for each mechanism.

The standard makes concurrent calls on a word atomic only if they have one op, or only read. So
every overwriting is a compare-and-swap, and every addition a sum. A program may use both on one
word, but not at once: rmacore does not promise that they are atomic with each other either.

An atomic on many elements is a message, which the owner applies by MPI's atomics on itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.api import Counter, Local, Reduction, Segment, Word
from rmacore.toolkit._common import swap_by_comparing
from rmacore.toolkit._memory import LINE, FetchOp, element_offsets
from rmacore.toolkit._reference.piecewise import elements
from rmacore.toolkit._tasks import Work
from rmacore_mpi import _windows
from rmacore_mpi import _wire as wire
from rmacore_mpi._onesided import UNSIGNED, AtomicOp, OneSided
from rmacore_mpi._owner import NETWORK_WORD

_OPS = {"add": MPI.SUM, "read": MPI.NO_OP}


def open_one_sided(comm: MPI.Intracomm, stay_awake: Callable[[float], None]) -> OneSided:
    """Collective and blocking. The route, with the library's atomics unless they are unsound."""
    return (WithAtomics if _has_sound_atomics(comm) else OneSided)(comm, stay_awake)


def _has_sound_atomics(comm: MPI.Intracomm) -> bool:
    """Before version 5, Open MPI crashes in a 64-bit compare-and-swap within a host. On UCX, its
    atomics deadlock when two ranks aim at each other. A window's name says who made it."""
    vendor, version = MPI.get_vendor()
    if vendor != "Open MPI":
        return True
    if version < (5,):
        return False
    window = _windows.expose(comm, memoryview(bytearray(LINE)))
    name = window.Get_name()
    _windows.withdraw(window)
    return not name.startswith("ucx")


class WithAtomics(OneSided):
    owns_words = True

    def __init__(self, comm: MPI.Intracomm, stay_awake: Callable[[float], None]) -> None:
        super().__init__(comm, stay_awake)
        self._confirmed: dict[tuple[int, int], int] = {}

    def detach(self, segment: Segment) -> None:
        self._confirmed.clear()
        super().detach(segment)

    # As a target

    def leaves_to_network(self, reduction: Reduction | None) -> bool:
        if reduction is None or reduction.op != "sum":
            return False
        return reduction.dtype.kind in "iu" and reduction.dtype.itemsize in UNSIGNED

    def deliver(
        self, source: Local, target: Local, segment: Segment, reduction: Reduction | None
    ) -> None:
        if reduction is None or not self.leaves_to_network(reduction):
            toolkit.copy(source, target, reduction)
            return
        width = reduction.dtype.itemsize
        window = self._windows[segment.key]
        for some, offsets in elements(source, target, width):
            values = np.empty(offsets.size, f"u{width}")
            toolkit.copy(some, toolkit.local_bytes(values))
            places = offsets + (target.address - segment.address)
            # MPI forbids a datatype that names an element twice.
            places, which = np.unique(places, return_inverse=True)
            sums = np.zeros(places.size, values.dtype)
            np.add.at(sums, which, values)
            scattered = UNSIGNED[width].Create_hindexed_block(1, places.tolist()).Commit()
            window.Accumulate([sums, UNSIGNED[width]], self._rank, (0, 1, scattered), MPI.SUM)
            window.Flush(self._rank)
            scattered.Free()

    def update_elements(
        self,
        target: Local,
        segment: Segment,
        width: int,
        op: FetchOp,
        values: Local,
        expected: Local | None,
    ) -> None:
        window, rank = self._windows[segment.key], self._rank
        given, wanted = (
            np.frombuffer(wire.memory_of(run) or b"", f"u{width}")
            for run in (values, expected or values)
        )
        numbers = np.zeros((3, 1), given.dtype)
        new, compared, old = ([number, UNSIGNED[width]] for number in numbers)

        def update(offset: int, operand: int, guess: int) -> int:
            numbers[0, 0], numbers[1, 0] = operand, guess
            if op == "add":
                window.Fetch_and_op(new, old, rank, offset, MPI.SUM)
            else:
                window.Compare_and_swap(new, compared, old, rank, offset)
            window.Flush(rank)
            return int(numbers[2, 0])

        window.Sync()
        offsets = element_offsets(target, width) + (target.address - segment.address)
        for index, offset in enumerate(offsets.tolist()):
            attempt = partial(update, offset, given[index])
            given[index] = swap_by_comparing(attempt) if op == "swap" else attempt(wanted[index])
        window.Sync()

    def read_own(self, segment: Segment, offset: int) -> int:
        # A plain load may not be compared with a bound, but it can tell that nothing changed.
        value = toolkit.load(segment.address + offset)
        if self._confirmed.get((segment.key, offset)) != value:
            window, result = self._windows[segment.key], np.zeros(1, np.uint64)
            window.Fetch_and_op(result.copy(), result, self._rank, offset, MPI.NO_OP)
            window.Flush(self._rank)
            window.Sync()
            if len(self._confirmed) > 4096:
                self._confirmed.clear()
            value = self._confirmed[segment.key, offset] = int(result[0])
        return value

    def count(self, slot: int) -> int:
        by_mpi = self.read_own(self.counters, LINE * slot + NETWORK_WORD)
        return (super().count(slot) + by_mpi) % 2**64

    # As an origin

    def signal(self, counter: Counter, amount: int) -> Work[None]:
        word = Word(self.counters, counter.rank, LINE * counter.slot + NETWORK_WORD)
        # Fetching, because the old value's return proves that the new one is in place.
        yield from self.atomic(word, 8, "add", amount, 0)

    def atomic(
        self, word: Word, width: int, op: AtomicOp, operand: int, expected: int
    ) -> Work[int]:
        if op == "swap":
            guess = 0
            while (seen := (yield from self.atomic(word, width, "cas", operand, guess))) != guess:
                guess = seen
            return seen
        rank, window = word.rank, self._windows[word.segment.key]
        if rank in self._written:
            yield from self.complete(rank)
        elif rank != self._rank:
            self._nudge(rank, 0)
            self._requests[rank].append(self._knock(rank))
            yield from self._make_room(rank, 0)
        window.Sync()
        numbers = np.array([[n % 256**width] for n in (operand, expected, 0)], f"u{width}")
        new, wanted, old = ([number, UNSIGNED[width]] for number in numbers)
        if op == "cas":
            window.Compare_and_swap(new, wanted, old, rank, word.offset)
            yield self._knock(rank).Test
            window.Flush(rank)
        else:
            yield window.Rget_accumulate(new, old, rank, word.offset, _OPS[op]).Test
        window.Sync()
        return int(numbers[2, 0])
