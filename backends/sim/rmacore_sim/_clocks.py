"""Vector clocks, which track the happens-before order of events.

Every event takes its time from one counter, and belongs to a component: a strand, or a channel
whose transfers complete later. It happens before whatever has a clock whose entry for that
component has reached its time. Time never repeats, so a component is reused without a reset.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Clock: TypeAlias = NDArray[np.int32]

_GROWTH = 64


class Stamp(NamedTuple):
    """The clock that a signal carries, with ``components`` advanced to ``time``."""

    clock: Clock
    components: tuple[int, ...] = ()
    time: int = 0


class Clocks:
    """The time, the components and the strands of one job."""

    def __init__(self) -> None:
        self.now = 0
        self.width = 0
        self.busy: set[Strand] = set()
        """The strands that may act without first synchronising with another."""
        self._unused: list[int] = []

    def tick(self) -> int:
        self.now += 1
        return self.now

    def take(self) -> int:
        if not self._unused:
            self._unused += reversed(range(self.width, self.width + _GROWTH))
            self.width += _GROWTH
        return self._unused.pop()

    def give_back(self, component: int) -> None:
        self._unused.append(component)

    def lower_bound(self) -> Clock:
        """The clock of what happens before every event that is still to come."""
        floor = np.full(self.width, self.now, np.int32)
        for strand in self.busy:
            np.minimum(floor, strand.clock, out=floor)
        return floor


class Strand:
    """Events in program order: those of a rank's own code, of a stream, or of a schedule."""

    def __init__(self, clocks: Clocks, name: str) -> None:
        self.name = name
        self.component = clocks.take()
        self.retired = False
        self._clocks = clocks
        self._clock: Clock = np.zeros(0, np.int32)
        self._shared = False

    @property
    def clock(self) -> Clock:
        if len(self._clock) < self._clocks.width:
            self._own_copy()
        return self._clock

    def step(self) -> int:
        """Makes an event that completes at once, and returns its time."""
        time = self._clocks.tick()
        self._writable()[self.component] = time
        return time

    def stamp(self, components: tuple[int, ...] = (), time: int = 0) -> Stamp:
        self._shared = True
        return Stamp(self._clock, components, time)

    def join(self, stamp: Stamp) -> None:
        """Orders this strand's later events after the stamp."""
        known = self._writable()[: len(stamp.clock)]
        np.maximum(known, stamp.clock, out=known)
        for component in stamp.components:
            self.advance(component, stamp.time)

    def advance(self, component: int, time: int) -> None:
        if self.clock[component] < time:
            self._writable()[component] = time

    def retire(self) -> None:
        self.retired = True
        self._clocks.busy.discard(self)
        self._clocks.give_back(self.component)

    def _writable(self) -> Clock:
        if self._shared:
            self._own_copy()
        return self.clock

    def _own_copy(self) -> None:
        clock = np.zeros(self._clocks.width, np.int32)
        clock[: len(self._clock)] = self._clock
        self._clock, self._shared = clock, False


def merged(stamps: list[Stamp]) -> Stamp:
    """The join of these strands' stamps."""
    clock = np.zeros(max(len(stamp.clock) for stamp in stamps), np.int32)
    for stamp in stamps:
        known = clock[: len(stamp.clock)]
        np.maximum(known, stamp.clock, out=known)
    return Stamp(clock)
