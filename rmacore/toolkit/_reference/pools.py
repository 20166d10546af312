"""Counters and staging memory, carved from a few segments so that plans and flags cost none."""

import bisect
import heapq
import threading
from collections import deque
from collections.abc import Sequence

from rmacore.api import Scratch, Segment, Transport
from rmacore.toolkit._agreement import Agreement, Round, take_together
from rmacore.toolkit._memory import round_up
from rmacore.toolkit._shortcuts import shortcut

COUNTERS = 1 << 16
LEAST_STAGING_SEGMENT = 2 << 20

Sizes = Sequence[int] | None
"""The bytes that each rank allocates, or None if all allocate as many as this one."""


def allocate_together(transport: Transport, nbytes: int) -> Segment:
    """Collective. On return every rank has its part; otherwise every rank raises."""
    if shortcut(transport, "_allocate_sizes"):
        return transport.allocate(nbytes)
    return take_together(transport, lambda: transport.allocate(nbytes), transport.free)


def allocate_sizes(transport: Transport, nbytes: int, sizes: Sizes) -> Segment:
    """The same, just after a round that has told the sizes. It takes one more."""
    allocate = shortcut(transport, "_allocate_sizes")
    return allocate(nbytes, sizes) if allocate else allocate_together(transport, nbytes)


class SlotPool:
    """Hands out the slots of counters: a rank's own from the bottom, shared ones from the top."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._freed: deque[int] = deque()
        self._freed_shared: list[int] = []
        self._fresh = range(COUNTERS)

    def take(self) -> int:
        with self._lock:
            if self._freed:
                return self._freed.popleft()
            if not self._fresh:
                return self._take_last(self._freed_shared)
            slot, self._fresh = self._fresh[0], self._fresh[1:]
            return slot

    def take_shared(self) -> int:
        """Ranks that hold the same shared slots get the same one, unless they are running out."""
        with self._lock:
            if self._freed_shared:
                return -heapq.heappop(self._freed_shared)
            if not self._fresh:
                return self._take_last(self._freed)
            slot, self._fresh = self._fresh[-1], self._fresh[:-1]
            return slot

    def give_back(self, slot: int) -> None:
        with self._lock:
            if slot < self._fresh.start:
                self._freed.append(slot)
            else:
                heapq.heappush(self._freed_shared, -slot)

    @staticmethod
    def _take_last(others: list[int] | deque[int]) -> int:
        if not others:
            raise MemoryError(
                f"all {COUNTERS:,} counters of this rank are in use: close some flags or schedules"
            )
        return abs(others.pop())


class Staging:
    """First-fit pieces of segments that the whole team allocates when one rank needs room."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._gaps: dict[Segment, list[tuple[int, int]]] = {}

    def add(self, segment: Segment, start: int, end: int) -> None:
        """Lends it part of a segment for good, which spares the first plan an allocation."""
        self._gaps[segment] = [(start, end)]

    def reserve(self, nbytes: int) -> Scratch:
        size = round_up(nbytes)

        def offer(own: Round) -> None:
            own.hints["size"] = max(size, LEAST_STAGING_SEGMENT)
            for segment in self._gaps:
                own.marks[segment, "full"] = self._find(segment, size) is None
                own.marks[segment, "used"] = self._gaps[segment] != [(0, segment.nbytes)]

        _, team = Agreement(self._transport).agree("reserving staging", offer)
        chosen = next((each for each in self._gaps if not team.marks[each, "full"]), None)
        if chosen is None:
            # What is too small and idle everywhere would otherwise be kept for ever.
            for segment in [each for each in self._gaps if not team.marks[each, "used"]]:
                del self._gaps[segment]
                self._transport.free(segment)
            wanted = max(size, LEAST_STAGING_SEGMENT)
            if team.differing:
                chosen = allocate_together(self._transport, wanted)
            else:
                chosen = allocate_sizes(self._transport, wanted, None)
            self._gaps[chosen] = [(0, chosen.nbytes)]
        index = self._find(chosen, size)
        if not size or index is None:
            return Scratch(chosen, 0, 0)
        gaps = self._gaps[chosen]
        start, end = gaps[index]
        gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        return Scratch(chosen, start, nbytes)

    def release(self, scratch: Scratch) -> None:
        if not scratch.nbytes:
            return
        gaps = self._gaps[scratch.segment]
        start, end = scratch.offset, scratch.offset + round_up(scratch.nbytes)
        index = bisect.bisect(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, end))

    def clear(self) -> None:
        self._gaps.clear()

    def _find(self, segment: Segment, size: int) -> int | None:
        fits = (i for i, (start, end) in enumerate(self._gaps[segment]) if end - start >= size)
        return next(fits, None if size else 0)
