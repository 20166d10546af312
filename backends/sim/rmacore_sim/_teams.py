"""What the ranks of one team share."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rmacore import api
from rmacore.api import Counter, Remote, Word
from rmacore_sim._clocks import Stamp, merged
from rmacore_sim._memory import Memory
from rmacore_sim._network import Cell, SimChannel
from rmacore_sim._process import Process

_MOST_COUNTERS = 1 << 16


@dataclass(eq=False)
class Rendezvous:
    """One collective call."""

    entries: dict[int, Any] = field(default_factory=dict)
    stamps: dict[int, Stamp] = field(default_factory=dict)
    outcome: Stamp | None = None
    """The join of the stamps, once every rank has arrived."""


class TeamMember:
    """One rank's place in a team."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.memories: dict[int, Memory] = {}
        self.keys = itertools.count()
        self.counters: list[Cell] = []
        self.generations: list[int] = []
        self.channels: dict[tuple[Hashable, int, bool], SimChannel] = {}
        self.dropped: set[int] = set()
        """The serials of the schedules that it will not run again."""
        self.binding: Any = None
        """Set while it is in the first round of a ``bind``."""
        self.joined = self.closed = False
        self._freed: deque[int] = deque()

    def new_counter(self) -> int:
        if self._freed:
            return self._freed.popleft()
        if len(self.counters) == _MOST_COUNTERS:
            raise MemoryError(
                f"all {_MOST_COUNTERS:,} counters of this rank are in use: close some flags or "
                "schedules"
            )
        self.counters.append(Cell())
        self.generations.append(0)
        return len(self.counters) - 1

    def free_counter(self, slot: int) -> None:
        self.counters[slot] = Cell()
        self.generations[slot] += 1
        self._freed.append(slot)

    def channel(self, key: tuple[Hashable, int, bool]) -> SimChannel:
        if key not in self.channels:
            self.channels[key] = SimChannel(self.process.clocks.take())
        return self.channels[key]

    def drain(self) -> None:
        """Lands all that this rank has issued."""
        self.process.scheduler.network.drain(list(self.channels.values()))


class SharedTeam:
    def __init__(self, processes: Sequence[Process]) -> None:
        self.members = [TeamMember(process) for process in processes]
        self._rendezvous = Rendezvous()
        self._loss: tuple[int, str] | None = None

    @property
    def is_broken(self) -> bool:
        return self._loss is not None

    def memory(self, place: Remote | Word) -> Memory:
        try:
            return self.members[place.rank].memories[place.segment.key]
        except KeyError:
            self.check_peers()
            raise api.ClosedError(f"rank {place.rank} has closed this window") from None

    def cell(self, place: Counter | Word) -> Cell:
        if isinstance(place, Counter):
            return self.members[place.rank].counters[place.slot]
        words = self.memory(place).words
        return words.get(place.offset) or words.setdefault(place.offset, Cell())

    def attend(self, rank: int, entry: Any, stamp: Stamp) -> Rendezvous:
        rendezvous = self._rendezvous
        rendezvous.entries[rank], rendezvous.stamps[rank] = entry, stamp
        if len(rendezvous.entries) == len(self.members):
            rendezvous.outcome = merged(list(rendezvous.stamps.values()))
            self._rendezvous = Rendezvous()
            self.wake()
        return rendezvous

    def ranks_in_bind(self) -> set[int]:
        """Those that wait there for the others."""
        return {rank for rank in self._rendezvous.entries if self.members[rank].binding}

    def lose(self, rank: int, how: str) -> None:
        """Records that a rank is gone, after delivering all that was sent."""
        if not self._loss:
            self._loss = rank, how
            for member in self.members:
                member.drain()
            self.wake()

    def check_peers(self) -> None:
        if self._loss:
            rank, how = self._loss
            raise api.PeerError(f"rank {rank} {how}", rank)

    def wake(self) -> None:
        for member in self.members:
            member.process.wake()
