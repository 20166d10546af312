"""The transfers and signals in flight. Each is delivered only when something needs it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from weakref import WeakKeyDictionary

from rmacore_sim._clocks import Stamp, Strand

# The oldest transfers land anyway after this many calls, or when this many bytes are in flight.
_LONGEST_FLIGHT = 100_000
_MOST_BYTES = 256 << 20
_MOST_UNSEEN = 1024


class Cell:
    """A counter or a word: the updates in flight to it, and the clocks of those that arrived."""

    def __init__(self) -> None:
        self.value = 0
        self.inbound: dict[Flight, None] = {}
        self._unseen: deque[tuple[int, object, Stamp]] = deque()
        self._latest: dict[object, tuple[int, Stamp]] = {}
        self._arrivals = 0
        self._acquired: WeakKeyDictionary[Strand, int] = WeakKeyDictionary()

    def arrive(self, value: int, sender: object, stamp: Stamp) -> None:
        """A sender's later stamps must include its earlier ones."""
        self._unseen.append((self.value, sender, stamp))
        self.value = value
        if len(self._unseen) > _MOST_UNSEEN:
            self._see_oldest()

    def acquire(self, strand: Strand, count: int | None = None) -> None:
        """Orders the strand after the arrivals; with ``count``, only those needed to reach it."""
        while self._unseen and (count is None or self._unseen[0][0] < count):
            self._see_oldest()
        if self._arrivals and (acquired := self._acquired.get(strand, 0)) < self._arrivals:
            self._acquired[strand] = self._arrivals
            for number, stamp in self._latest.values():
                if number > acquired:
                    strand.join(stamp)

    def _see_oldest(self) -> None:
        _, sender, stamp = self._unseen.popleft()
        self._arrivals += 1
        self._latest[sender] = self._arrivals, stamp


class SimChannel:
    """Transfers from one strand to one rank, and the component of the clocks that tracks them."""

    def __init__(self, component: int) -> None:
        self.component = component
        self.flights: dict[Flight, None] = {}


@dataclass(eq=False, slots=True)
class Flight:
    """An effect that has yet to happen."""

    channel: SimChannel
    effect: Callable[[], None]
    cell: Cell | None = None
    after: Flight | None = None
    is_signal: bool = False
    """Whether all that is before it in its channel lands first."""
    nbytes: int = 0


class Network:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._sent_at: dict[Flight, int] = {}
        self._calls = 0
        self._nbytes = 0

    def send(self, flight: Flight) -> Flight:
        self._sent_at[flight] = self._calls
        self._nbytes += flight.nbytes
        flight.channel.flights[flight] = None
        if flight.cell:
            flight.cell.inbound[flight] = None
        return flight

    def land(self, flight: Flight) -> None:
        """Lands it, after what the rules put before it."""
        if flight.is_signal and flight in self._sent_at:
            earlier = itertools.takewhile(lambda other: other is not flight, flight.channel.flights)
            self._land_together(list(earlier))
        self._land_alone(flight)

    def drain(self, channels: list[SimChannel]) -> None:
        self._land_together([flight for channel in channels for flight in channel.flights])

    def deliver(self, cells: list[Cell]) -> None:
        """Lands one arrival each at some of these cells, which all expect one."""
        for cell in self._random.sample(cells, self._random.randint(1, len(cells))):
            firsts: dict[SimChannel, Flight] = {}
            for flight in itertools.islice(cell.inbound, 256):
                firsts.setdefault(flight.channel, flight)
            if firsts:
                self.land(self._random.choice(list(firsts.values())))

    def land_oldest(self) -> bool:
        """Returns whether anything was under way."""
        oldest = next(iter(self._sent_at), None)
        if oldest:
            self.land(oldest)
        return oldest is not None

    def age(self) -> None:
        """Counts a call, and lands what is overdue."""
        self._calls += 1
        while self._sent_at and (
            self._nbytes > _MOST_BYTES
            or self._calls - next(iter(self._sent_at.values())) > _LONGEST_FLIGHT
        ):
            self.land_oldest()

    def _land_together(self, flights: list[Flight]) -> None:
        """Lands the data in a random order, and then the signals in order."""
        data = [flight for flight in flights if not flight.is_signal]
        self._random.shuffle(data)
        for flight in [*data, *(flight for flight in flights if flight.is_signal)]:
            self._land_alone(flight)

    def _land_alone(self, flight: Flight) -> None:
        if self._sent_at.pop(flight, None) is None:
            return
        if flight.after:
            self.land(flight.after)
        self._nbytes -= flight.nbytes
        del flight.channel.flights[flight]
        if flight.cell:
            del flight.cell.inbound[flight]
        flight.effect()
