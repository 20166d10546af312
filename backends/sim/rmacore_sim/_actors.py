"""The threads that take turns, and what one that cannot go on is waiting for."""

from __future__ import annotations

import enum
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from rmacore import api
from rmacore_sim._clocks import Strand
from rmacore_sim._network import Cell
from rmacore_sim._sites import PROGRAM_END, PROGRAM_START, Site


class ActorState(enum.Enum):
    READY = enum.auto()
    POLLING = enum.auto()
    BLOCKED = enum.auto()
    AWAY = enum.auto()
    """It lost its turn while blocked outside rmacore, and runs freely until its next call."""
    ENDED = enum.auto()


class Cancelled(BaseException):
    """Unwinds a stream that is closed or a job that is over. No ``except Exception`` stops it."""


class SimulatedThread(threading.Thread):
    """A thread that the simulation made, unlike those of the application."""


@dataclass(eq=False)
class Wait:
    describe: Callable[[], str]
    deadline: float
    """In simulated time."""
    timeout: float = math.inf
    inherited: bool = False
    """Whether the limit is the team's default, which guards against hangs and expects none."""
    collective: bool = False
    probe: Callable[[], bool] | None = None
    """Polls the condition, since a kernel's direct store to a word wakes nobody."""
    expired: bool = False
    deadlock: str | None = None
    error: Exception | None = None
    """Set to end the wait with it."""


class Actor:
    """A rank's own thread, a stream's, or one of the application's for the length of a call."""

    def __init__(self, strand: Strand, *, is_stream: bool = False, is_guest: bool = False) -> None:
        self.strand, self.is_stream, self.is_guest = strand, is_stream, is_guest
        self.thread = threading.current_thread()
        self.state = ActorState.READY
        self.gate = threading.Lock()
        self.gate.acquire()
        self.depth = 0
        """How deep it is in calls of the simulation. At 0 it runs the application's code."""
        self.calls = 0
        self.site = PROGRAM_START
        self.fallback_site = PROGRAM_END
        """For a call that no line of the application makes."""
        self.wait: Wait | None = None
        self.interest: dict[Cell, None] = {}
        """The cells that it last looked at."""
        self.idle = False
        """Whether its latest poll was one with nothing else to do."""
        self.looks: deque[Hashable] = deque(maxlen=4)
        """Its latest reads from peers. A repeated one marks a polling loop."""
        self.patience = 1.0
        """The seconds that it may sleep outside rmacore before it loses the turn."""
        self.standstill: str | None = None
        """Who waited for what when its wait expired, to go with the ``WaitTimeout``."""
        self.cancelled = False

    def wake(self) -> None:
        if self.state is ActorState.BLOCKED:
            self.state = ActorState.READY

    def begin_at(self, site: Site) -> None:
        self.site = self.fallback_site = site


class TimedDeadlockError(api.DeadlockError, api.WaitTimeout):
    """A deadlock that the team's default timeout would end on another backend, so it is both."""


# Messages show it by its public name, and pickles of version 0.1 look for it under that.
TimedDeadlockError.__name__ = "DeadlockError"
DeadlockError = TimedDeadlockError


def report_waits(actors: Sequence[Actor]) -> str:
    """A line for each wait, with ranks that wait for the same thing at one place together."""
    waiting: dict[tuple[str, Site], list[str]] = {}
    for actor in actors:
        if actor.wait:
            waiting.setdefault((actor.wait.describe(), actor.site), []).append(actor.strand.name)
    return "\n".join(
        f"  {', '.join(names)} {'waits' if len(names) == 1 else 'wait'} at {site} for {what}"
        for (what, site), names in waiting.items()
    )
