"""One rank of a job, in all of its teams: what is a process on other backends."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType

from rmacore import api, toolkit
from rmacore.api import Local
from rmacore_sim._actors import Actor, ActorState, Cancelled
from rmacore_sim._clocks import Clocks, Strand
from rmacore_sim._history import STORE, Access, Operation
from rmacore_sim._memory import Memory, changed_bytes, packed
from rmacore_sim._options import SimOptions
from rmacore_sim._scheduler import Scheduler
from rmacore_sim._sites import PROGRAM_END, Site, calling_site

# How many of the latest queued buffers are watched. Each costs a comparison in every call.
_MOST_QUEUED_BUFFERS = 8

_this_thread = threading.local()


def current_process() -> Process | None:
    """The rank that this thread belongs to."""
    process: Process | None = getattr(_this_thread, "process", None)
    return process if process and not process.ended else None


@dataclass(eq=False)
class QueuedBuffer:
    """The application's own array, which a stream has yet to send or fill."""

    side: Local
    content: bytearray
    change: tuple[Operation, str, int, int] | None = None
    """The latest local store to it: that, its bytes, its component and its time."""


class Process:
    def __init__(
        self, rank: int, scheduler: Scheduler, clocks: Clocks, options: SimOptions
    ) -> None:
        self.rank, self.scheduler, self.clocks, self.options = rank, scheduler, clocks, options
        self.engine = toolkit.Engine()
        self.strand = Strand(clocks, f"rank {rank}")
        clocks.busy.add(self.strand)
        self.actors: list[Actor] = []
        self.word_tests: list[Callable[[], object]] = []
        """Called around each write of this rank to its own words, so no wait misses a value."""
        self.streams_made = 0
        self.ended = False
        self._starts: list[int] = []
        self._memories: dict[int, Memory] = {}
        self._watched: dict[Memory, None] = {}
        self._queued: list[QueuedBuffer] = []
        self._race: api.RaceError | None = None

    # Threads

    def add_actor(self, actor: Actor) -> Actor:
        self.actors.append(actor)
        self.scheduler.actors.append(actor)
        return actor

    def adopt_thread(self, actor: Actor) -> None:
        _this_thread.process, _this_thread.actor = self, actor

    def end_actor(self, actor: Actor) -> None:
        self.actors.remove(actor)
        self.scheduler.end(actor)

    def wake(self) -> None:
        """Has every wait of this rank look again."""
        for actor in self.actors:
            if actor.wait:
                actor.wake()

    def call(self, *, quiet: bool = False, steady: bool = False) -> SimCall:
        """Encloses each call from the core, which may begin by giving way to another actor.

        A ``steady`` one does not, since no order would change by it. A ``quiet`` one does not
        either, nor does it look for stores or raise.
        """
        return SimCall(self, quiet, steady)

    def come_back(self, actor: Actor) -> None:
        """Gets the turn, if the actor has lost it."""
        if not self.scheduler.enter(actor):
            return
        if actor.is_guest:
            self.actors.append(actor)
        # Order it after this rank's other threads: it may have synchronised with them unseen.
        for other in self.actors:
            actor.strand.join(other.strand.stamp())

    # Memory

    def add_memory(self, memory: Memory) -> None:
        if memory.segment.nbytes:
            bisect.insort(self._starts, memory.segment.address)
            self._memories[memory.segment.address] = memory

    def remove_memory(self, memory: Memory) -> None:
        self._watched.pop(memory, None)
        if memory.segment.nbytes:
            self._starts.remove(memory.segment.address)
            del self._memories[memory.segment.address]

    def watch(self, memory: Memory) -> None:
        if self.options.watches(memory.segment.nbytes):
            memory.watch()
            self._watched[memory] = None

    def locate(self, side: Local) -> Memory | None:
        """The segment that these bytes lie in, unless they are the application's own."""
        if after := bisect.bisect(self._starts, side.address + side.form.low):
            memory = self._memories[self._starts[after - 1]]
            if side.address + side.form.high <= memory.segment.address + memory.segment.nbytes:
                return memory
        return None

    def watch_queued(self, side: Local) -> QueuedBuffer | None:
        if not self.options.watches(side.nbytes) or self.locate(side):
            return None
        self._queued = [*self._queued[1 - _MOST_QUEUED_BUFFERS :], QueuedBuffer(side, packed(side))]
        return self._queued[-1]

    def unwatch_queued(self, buffer: QueuedBuffer | None) -> None:
        self._queued = [other for other in self._queued if other is not buffer]

    def accept(self, written: Local) -> None:
        """Notes that the simulation wrote these bytes of this rank."""
        if memory := self.locate(written):
            memory.accept(written)
        else:
            for buffer in self._queued:
                buffer.content = packed(buffer.side)

    # Races

    def record(self, memory: Memory, access: Access, strand: Strand) -> None:
        """Checks an access by one of this rank's strands against the earlier ones."""
        if not self.options.races:
            return
        if found := memory.history.conflict(access, strand.clock):
            self.report(memory.describe(found[1]), found[0].operation, access.operation)
        memory.history.add(access)

    def report(self, where: str, first: Operation, second: Operation) -> None:
        """Has the rank's own thread raise the race, wherever that was found."""
        self._race = self._race or api.RaceError(
            f"nothing orders two accesses to {where} (seed {self.scheduler.seed}):\n"
            f"  {first}\n  {second}"
        )
        self.wake()

    def report_store_during(self, where: str, transfer: Operation) -> None:
        if self.options.races:
            # The stream or thread that issued it is somewhere past the store.
            actor = next((a for a in self.actors if a.strand.name == transfer.who), None)
            until = (actor or self.actors[0]).site if self.actors else PROGRAM_END
            store = Operation("a local store", self.strand.name, until, transfer.site)
            self.report(where, transfer, store)

    def raise_race(self, actor: Actor) -> None:
        if self._race and not actor.is_stream:
            race, self._race = self._race, None
            raise race

    def find_stores(self, actor: Actor, until: Site) -> None:
        """Records all that has changed since the actor's last call as its stores."""
        strand = actor.strand
        store = Operation("a local store", strand.name, until, actor.site)
        # Record nothing while another thread runs freely: the stores may be that one's.
        sure = not any(a.state is ActorState.AWAY and a.strand is not strand for a in self.actors)
        for memory in self._watched:
            if (stored := memory.stores()) and sure:
                own = strand.component
                self.record(memory, Access(store, stored, STORE, (own, own), strand.step()), strand)
        for buffer in self._queued:
            if changed := changed_bytes(buffer.side, buffer.content):
                buffer.content = packed(buffer.side)
                buffer.change = (store, changed, strand.component, strand.step()) if sure else None


class SimCall:
    """One call of a thread into the simulation, as a context manager."""

    __slots__ = ("_actor", "_process", "_quiet", "_steady")

    def __init__(self, process: Process, quiet: bool, steady: bool) -> None:
        self._process, self._quiet, self._steady = process, quiet, steady

    def __enter__(self) -> Actor:
        process = self._process
        actor = self._actor = self._find_actor()
        if actor.depth:
            actor.depth += 1
            return actor
        try:
            process.come_back(actor)
            if not self._quiet:
                site = calling_site(actor.fallback_site)
                process.find_stores(actor, site)
                actor.site = site
                if process.scheduler.stopping or actor.cancelled:
                    raise Cancelled
                process.raise_race(actor)
                process.scheduler.network.age()
                if not self._steady:
                    process.scheduler.maybe_yield(actor)
        except BaseException:
            self._leave()
            raise
        return actor

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._actor.standstill and isinstance(error, api.WaitTimeout):
                error.add_note(self._actor.standstill)
                self._actor.standstill = None
            if error is None and not self._quiet and self._actor.depth == 1:
                self._process.raise_race(self._actor)
                self._process.scheduler.yield_after_early_landing(self._actor)
        finally:
            self._leave()

    def _find_actor(self) -> Actor:
        process, own = self._process, current_process()
        if own is process:
            return _this_thread.actor  # type: ignore[no-any-return]
        if own and own.scheduler is process.scheduler:
            raise api.RmaError(
                f"rank {own.rank} used an object of rank {process.rank}: on sim the ranks share "
                "every module's globals, so keep teams, windows and flags out of those"
            )
        guests: dict[Process, Actor] = vars(_this_thread).setdefault("guests", {})
        if process not in guests:
            guests[process] = Actor(process.strand, is_guest=True)
        return guests[process]

    def _leave(self) -> None:
        actor = self._actor
        if actor.is_guest and actor.depth == 1:
            del _this_thread.guests[self._process]
            if self._process.scheduler.holder is actor:
                self._process.end_actor(actor)
        actor.depth -= 1
