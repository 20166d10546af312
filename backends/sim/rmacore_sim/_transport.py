"""One rank's end of a simulated team."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from rmacore import api, toolkit
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit._common import BytesByTransfer
from rmacore.toolkit._memory import FetchOp
from rmacore.toolkit._shortcuts import instead_of
from rmacore_sim import _waiting
from rmacore_sim._actors import Actor, Wait
from rmacore_sim._clocks import Strand
from rmacore_sim._issuer import SimIssuer, words_of
from rmacore_sim._memory import Memory, packed
from rmacore_sim._process import Process
from rmacore_sim._queue import SimQueue
from rmacore_sim._runs import SimRun
from rmacore_sim._sites import Site
from rmacore_sim._world import World

CAPABILITIES = api.Capabilities(detects_peer_failure=True, processes=False)

# The gets or atomics after a rank's loss that raise PeerError: a loop is waiting for that rank.
_POLLS_AFTER_A_LOSS = 32


class SimTransport(BytesByTransfer, toolkit.BaseTransport):
    _takes_extended_ops = True

    def __init__(
        self, world: World, processes: Sequence[Process], rank: int, name: str, timeout: float
    ) -> None:
        self.world, self.processes, self.process = world, processes, processes[rank]
        super().__init__(rank, len(processes), CAPABILITIES, timeout, engine=self.process.engine)
        self._name = name
        self._polls_after_loss = 0
        with self.process.call(quiet=True):
            self._team = world.team(name, processes)
            self._member = self._team.members[rank]
            self._member.joined = True

    def __repr__(self) -> str:
        seed = self.process.scheduler.seed
        return f"<sim transport: rank {self.rank} of {self.size}, seed {seed}>"

    def issuer(self, strand: Strand, site: Site, sender: Hashable = None) -> SimIssuer:
        return SimIssuer(self._team, self.rank, strand, site, sender)

    def _issuer(self, actor: Actor) -> SimIssuer:
        return self.issuer(actor.strand, actor.site)

    # Joining and leaving

    def open(self) -> None:
        """Counters are not memory here, so there is nothing to set up."""

    def close(self, abandoned: bool) -> None:
        with self.process.call(quiet=True):
            self._member.closed = True
            if abandoned:
                self._team.lose(self.rank, "abandoned the team")
            # Peers keep their access until they have closed too, as they would a mapping.
            for memory in self._member.memories.values():
                self.process.remove_memory(memory)
            self.process.wake()
            self.world.leave(self._name)
        self.world.end_if_unused()

    # Collectives

    def allgather(self, data: bytes) -> list[bytes]:
        return self._meet(data)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        sent = self._meet(dict(messages))
        return {rank: mail[self.rank] for rank, mail in enumerate(sent) if self.rank in mail}

    def _meet(self, entry: Any) -> list[Any]:
        with self.process.call(steady=True) as actor:
            rendezvous = self._team.attend(self.rank, entry, actor.strand.stamp())
            if self._member.binding:
                self._team.wake()

            def describe() -> str:
                ranks = (
                    p.rank for r, p in enumerate(self.processes) if r not in rendezvous.entries
                )
                call = f"{actor.site.call}()" if actor.site.call else "a collective call"
                return f"rank(s) {', '.join(map(str, ranks))} to join in {call}"

            wait = self._new_wait(describe, self.timeout)
            wait.collective = True
            try:
                if not self._block(actor, lambda: rendezvous.outcome is not None, wait):
                    raise api.WaitTimeout(
                        f"rank {self.rank} waited {self.timeout:g} s for {describe()}"
                    )
            finally:
                if rendezvous.outcome is None:
                    del rendezvous.entries[self.rank]
            assert rendezvous.outcome is not None
            actor.strand.join(rendezvous.outcome)
            return [rendezvous.entries[rank] for rank in range(self.size)]

    # Waiting

    def _new_wait(self, describe: Callable[[], str], timeout: float) -> Wait:
        return _waiting.new_wait(self.process, self, describe, timeout)

    def progress(self, pause: float) -> None:
        self._team.check_peers()

    def serve(self) -> None:
        with self.process.call(steady=True) as actor:
            _waiting.poll(self.process, actor)
            self._team.check_peers()

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        with self.process.call() as actor:
            if isinstance(what, SimRun):
                ready = partial(self._is_over_unless_dropped, what, ready)
                is_alone = bool(timeout) and not (actor.is_stream or actor.is_guest)
                ready = partial(self._is_over_unless_in_bind, what, ready, is_alone)
            return self._block(actor, ready, self._new_wait(what.__str__, timeout))

    def note_dropped(self, serial: int) -> None:
        self._member.dropped.add(serial)
        self._team.wake()

    @instead_of()
    def _note_binding(self, binding: object) -> None:
        self._member.binding = binding

    def _is_over_unless_in_bind(
        self, run: SimRun, ready: Callable[[], bool], is_alone: bool
    ) -> bool:
        """Unless ``is_alone``, this rank may yet join the ``bind`` of another schedule."""
        members, stuck = self._team.members, set()
        for rank in () if self._member.binding else self._team.ranks_in_bind():
            serial, _, is_between_runs = members[rank].binding
            if (is_alone or serial == run._serial) and is_between_runs(run._serial):
                members[rank].drain()
                stuck.add(rank)
        if ready():
            return True
        if stuck and (needed := stuck.intersection(run._awaited_ranks())):
            raise members[min(needed)].binding.refuse(run, self.rank, min(needed))
        return False

    def _is_over_unless_dropped(self, run: SimRun, ready: Callable[[], bool]) -> bool:
        members = self._team.members
        gone = {rank for rank, each in enumerate(members) if run._serial in each.dropped}
        for rank in gone - {self.rank}:
            members[rank].drain()
        if ready():
            return True
        if gone and (needed := gone.intersection(run._awaited_ranks()) - {self.rank}):
            self._team.check_peers()
            raise api.PeerError(f"rank {min(needed)} has dropped {run}", min(needed))
        return False

    def wait(
        self, condition: Condition, timeout: float, watch: _waiting.WordWatch | None = None
    ) -> None:
        with self.process.call() as actor:
            issuer, place = self._issuer(actor), condition.place
            cell, watch = self._team.cell(place), watch or _waiting.watch_for(condition)
            test = watch.test if watch else lambda: condition.holds(cell.value)

            def ready() -> bool:
                actor.interest[cell] = None
                return test()

            wait = self._new_wait(lambda: f"{condition} (it is {issuer.peek(place)})", timeout)
            if watch:
                wait.probe = test
            self.process.word_tests.append(test)
            try:
                if not self._block(actor, ready, wait):
                    raise condition.expired(issuer.peek(place), timeout)
            finally:
                self.process.word_tests.remove(test)
            issuer.read(place, None, None if watch else condition.value)

    def _block(self, actor: Actor, ready: Callable[[], bool], wait: Wait) -> bool:
        def check() -> None:
            if self._member.closed:
                raise api.ClosedError(f"the team was closed during the wait for {wait.describe()}")
            self._team.check_peers()

        return _waiting.block(self.process, actor, ready, wait, check)

    def _revoke(self, is_closed: Callable[[object], bool], error: Exception) -> None:
        """Wakes the threads that wait on a flag or window which has been closed."""
        with self.process.call(quiet=True):
            self.process.wake()

    def _look(self, actor: Actor, at: Hashable) -> None:
        """Yields as a poll does, since a loop may be waiting by reading from a peer."""
        _waiting.poll(self.process, actor, idle=at in actor.looks)
        actor.looks.append(at)
        self._count_poll()

    def _count_poll(self) -> None:
        self._polls_after_loss += self._team.is_broken
        if self._polls_after_loss > _POLLS_AFTER_A_LOSS:
            self._team.check_peers()

    # Memory

    def allocate(self, nbytes: int) -> Segment:
        with self.process.call(steady=True):
            segment = toolkit.host_segment(next(self._member.keys), nbytes)
            memory = Memory(segment, self.process.rank, self.process.clocks)
            self._member.memories[segment.key] = memory
            self.process.add_memory(memory)
            return segment

    def free(self, segment: Segment) -> None:
        with self.process.call(quiet=True):
            self.process.remove_memory(self._member.memories.pop(segment.key))

    def array(
        self, segment: Segment, shape: tuple[int, ...], dtype: np.dtype[Any], order: str
    ) -> Any:
        with self.process.call(steady=True) as actor:
            memory = self._member.memories[segment.key]
            memory.become_window(actor.site, shape, dtype, order)
            self.process.watch(memory)
            # Let the peers get this far before any uses the window, so a report can describe it.
            self.process.scheduler.go_last(actor)
        return super().array(segment, shape, dtype, order)

    def route(self, rank: int) -> str:
        return "local copies" if rank == self.rank else "simulated puts"

    # Counters and words

    def new_counter(self, name: str) -> Counter:
        with self.process.call(quiet=True):
            return Counter(self.rank, self._member.new_counter())

    def free_counter(self, counter: Counter) -> None:
        with self.process.call(quiet=True):
            self._member.free_counter(counter.slot)

    def generation(self, counter: Counter) -> int:
        generations = self._team.members[counter.rank].generations
        return generations[counter.slot] if counter.slot < len(generations) else -1

    def read(self, place: Counter | Word) -> int:
        with self.process.call(quiet=True) as actor:
            if isinstance(place, Word):
                self._count_poll()
            return self._issuer(actor).read(place, actor)

    def signal(self, counter: Counter, amount: int) -> None:
        with self.process.call() as actor:
            self._issuer(actor).signal(counter, amount)

    def write_value(self, word: Word, value: int) -> None:
        with self.process.call() as actor:
            self._issuer(actor).write_value(word, value)

    def fetch(
        self,
        word: Word,
        width: int,
        op: Literal["add", "swap", "cas"],
        operand: int,
        expected: int = 0,
    ) -> int:
        with self.process.call(steady=True) as actor:
            issuer = self._issuer(actor)
            self._look(actor, (word, issuer.peek(word, width)))
            old = issuer.fetch(word, width, op, operand, expected)
            actor.interest[self._team.cell(word)] = None
            return old

    @instead_of("fetch")
    def _fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> None:
        operands, wanted = (
            np.frombuffer(packed(side), f"u{width}").tolist()
            for side in (values, expected or values)
        )
        with self.process.call(steady=True) as actor:
            issuer, seen = self._issuer(actor), packed(self._team.memory(target).local(target))
            self._look(actor, (target.segment, target.rank, target.form.low, hash(bytes(seen))))
            old = issuer.fetch_elements(target, width, op, operands, wanted)
            actor.interest.update(dict.fromkeys(map(self._team.cell, words_of(target, width))))
        toolkit.copy(toolkit.local_bytes(np.array(old, f"u{width}")), values)

    def atomic(
        self, word: Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self.fetch(word, 8, op, operand, expected)

    # Transfers

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        with self.process.call() as actor:
            self._issuer(actor).put(source, target, signal, done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        with self.process.call() as actor:
            self._issuer(actor).put(source, target, signal, done, reduction)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        with self.process.call() as actor:
            if done is None:
                self._look(actor, (source.segment, source.rank, source.form.low))
            self._issuer(actor).get(source, target, signal, done)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        with self.process.call() as actor:
            self._issuer(actor).copy(source, target, reduction)

    def flush(self, rank: int | None = None) -> None:
        with self.process.call() as actor:
            if any(channel.flights for channel in self._member.channels.values()):
                self.process.scheduler.go_last(actor)
            self._issuer(actor).flush(rank)

    # Schedules and streams

    def plan_exchange(self, exchange: api.Exchange) -> api.Run:
        with self.process.call(steady=True):
            lowered = toolkit.lower_exchange(self, exchange, compact=True)
            sources = [leg.here for leg in exchange.sends]
            return SimRun(
                self, self.process, self.issuer, exchange.name, lowered.steps, lowered, sources
            )

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> api.Run:
        with self.process.call(steady=True):
            return SimRun(self, self.process, self.issuer, name, steps)

    def start(self, run: api.Run) -> None:
        with self.process.call():
            super().start(run)

    def finish(self, run: api.Run, timeout: float) -> None:
        with self.process.call():
            super().finish(run, timeout)

    def stream(self, foreign: object = None) -> api.Queue:
        if foreign is not None:
            return super().stream(foreign)
        with self.process.call(steady=True):
            return SimQueue(self, self.process, self.issuer, self.wait)
