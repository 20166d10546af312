"""Counters and staging memory, carved from a few segments so that plans and flags cost none."""

import bisect
import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rmacore.api import Scratch, Segment, Transport
from rmacore.toolkit._memory import round_up

T = TypeVar("T")

COUNTERS = 1 << 16
_LEAST_STAGING_SEGMENT = 2 << 20


def together(
    transport: Transport, take: Callable[[], T], give_back: Callable[[T], None] | None = None
) -> T:
    """Collective. ``take()``; if any rank runs out of memory, all give back and raise."""
    try:
        taken, problem = [take()], b""
    except MemoryError as error:
        taken, problem = [], str(error).encode() or b"out of memory"
    for rank, reported in enumerate(transport.allgather(problem)):
        if reported:
            if taken and give_back:
                give_back(taken[0])
            text = reported.decode()
            raise MemoryError(text if " (on rank " in text else f"{text} (on rank {rank})")
    return taken[0]


def allocate_together(transport: Transport, nbytes: int) -> Segment:
    """Collective. On return every rank has its part; otherwise every rank raises."""
    return together(transport, lambda: transport.allocate(nbytes), transport.free)


class Slots:
    """Hands out the numbers below ``COUNTERS``, keeping to the low ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._freed: deque[int] = deque()
        self._fresh = 0

    def take(self) -> int:
        with self._lock:
            if self._freed:
                return self._freed.popleft()
            if self._fresh == COUNTERS:
                raise MemoryError(
                    f"all {COUNTERS:,} counters of this rank are in use: close some flags or "
                    "schedules"
                )
            self._fresh += 1
            return self._fresh - 1

    def give_back(self, slot: int) -> None:
        self._freed.append(slot)


class Staging:
    """First-fit pieces of segments that the whole team allocates when one rank needs room."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._gaps: dict[Segment, list[tuple[int, int]]] = {}

    def reserve(self, nbytes: int) -> Scratch:
        size = round_up(nbytes)
        states = {
            segment.key: (self._find(segment, size) is not None, self._is_unused(segment))
            for segment in self._gaps
        }
        everyone = [pickle.loads(data) for data in self._transport.allgather(pickle.dumps(states))]
        chosen = next((s for s in self._gaps if all(rank[s.key][0] for rank in everyone)), None)
        if chosen is None:
            # What is too small and idle everywhere would otherwise be kept for ever.
            for segment in [s for s in self._gaps if all(rank[s.key][1] for rank in everyone)]:
                del self._gaps[segment]
                self._transport.free(segment)
            chosen = allocate_together(self._transport, max(size, _LEAST_STAGING_SEGMENT))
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

    def _is_unused(self, segment: Segment) -> bool:
        return self._gaps[segment] == [(0, segment.nbytes)]
