"""The operations of a team that spans nodes: each is done in mapped memory, or by the route."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from rmacore import api, toolkit
from rmacore.api import Condition, Counter, Form, Leg, Local, Reduction, Remote, Segment, Word
from rmacore_mpi import _pipes
from rmacore_mpi._letters import NO_SLOT
from rmacore_mpi._messages import Messages
from rmacore_mpi._route import COUNTER_BYTES, MPI_WORD, SPARE_WORD, AtomicOp
from rmacore_mpi._runs import MessageRun, StepsRun
from rmacore_mpi._spread import SpreadBase, SpreadSegment
from rmacore_mpi._tasks import LOCK

# The first trips set up connections; the fastest of all counts.
_PROBE_TRIPS = 6
_BURSTS = range(4)


class SpreadTransport(SpreadBase):
    """Every operation ends with its local buffers free, so ``done`` is raised at once."""

    _takes_extended_ops = True

    def open(self) -> None:
        super().open()
        self.switch_route(self.topology.options.route or self._faster_route())
        if self.topology.options.progress_thread:
            self.start_thread()

    def _faster_route(self) -> str:
        """Collective. Rank 0 times both routes to another node, and everyone takes its word."""
        seconds = {}
        for name in ("messages", "rma"):
            try:
                self.switch_route(name)
            except (MemoryError, api.BackendUnavailable):
                continue
            seconds[name] = self._time_round_trip()
        return self.allgather(min(seconds, key=seconds.__getitem__).encode())[0].decode()

    def _time_round_trip(self) -> float:
        nodes = self.topology.nodes
        pair = 0, next(rank for rank, node in enumerate(nodes) if node != nodes[0])
        own = self.new_counter("the probe")
        slots = [int(slot) for slot in self.allgather(b"%d" % own.slot)]
        fastest = float("inf")
        if self.rank in pair:
            peer = sum(pair) - self.rank
            theirs = Counter(peer, slots[peer])
            segment, _, line = self.counter_word(theirs)
            target = Remote(Form.run(8, line + SPARE_WORD), segment, peer)
            source = toolkit.local_bytes(bytes(8))
            for trip in range(1, _PROBE_TRIPS + 1):
                began = time.perf_counter()
                if self.rank == 0:
                    self.put(source, target, theirs, None)
                self.wait(Condition(own, "geq", trip, "the probe of routes"), self.timeout)
                if self.rank != 0:
                    self.put(source, target, theirs, None)
                fastest = min(fastest, time.perf_counter() - began)
        self.free_counter(own)
        return fastest

    # Transfers

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        self._write(source, target, None, signal, done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        self._write(source, target, reduction, signal, done)

    def _write(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction | None,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        rank, link = target.rank, self.link
        near = self._reach(target)
        if near is None:
            self.ask(rank, link.put(source, target, reduction, signal.slot if signal else NO_SLOT))
            self._complete(None, done)
            return
        if not link.leaves_to_mpi(reduction):
            toolkit.copy(source, near, reduction)
        elif rank == self.rank:
            with LOCK:
                self.require_sound()
                link.deliver(source, near, target.segment, reduction)
        else:
            self.ask(rank, link.put(source, target, reduction, NO_SLOT))
            # A later signal to a neighbour goes by mapped memory, and would overtake this.
            self.flush(rank)
        self._complete(signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        near = self._reach(source)
        if near is None:
            self.ask(source.rank, self.link.get(source, target, signal.slot if signal else NO_SLOT))
            self._complete(None, done)
        else:
            toolkit.copy(near, target)
            self._complete(signal, done)

    def sender(self, target: Remote, signal: Counter | None) -> Callable[[Any], None] | None:
        link, rank = self.link, target.rank
        if not isinstance(link, Messages) or rank in self.node.index:
            return None

        def put(array: Any) -> None:
            self.put(toolkit.local_bytes(array.tobytes()), target, signal, None)

        await_end = partial(self.await_end, what=f"rank {rank} to take part in a transfer")
        with LOCK:
            self.require_sound()
            return link.sender(target, signal.slot if signal else NO_SLOT, put, await_end)

    def put_bytes(self, segment: Segment, rank: int, offset: int, data: memoryview) -> None:
        target = Remote(Form.run(data.nbytes, offset), segment, rank)
        self.put(toolkit.local_bytes(data), target, None, None)

    def get_bytes(self, segment: Segment, rank: int, offset: int, out: memoryview) -> None:
        source = Remote(Form.run(out.nbytes, offset), segment, rank)
        self.get(source, toolkit.local_bytes(out), None, None)

    def _reach(self, place: Remote) -> Local | None:
        address = self.mapped(place.segment, place.rank)
        if address is None:
            return None
        owner = place.segment.owner
        return Local(place.form, address, owner, start=place.start, nbytes=place.nbytes)

    # Counters and words

    def signal(self, counter: Counter, amount: int) -> None:
        address = self.mapped(self.link.counters, counter.rank)
        if address is None:
            self.ask(counter.rank, self.link.signal(counter, amount))
        else:
            toolkit.atomic(address + COUNTER_BYTES * counter.slot, 8, "add", amount)

    def mapped_counter(self, counter: Counter) -> api.MappedCounter | None:
        index = self.node.index.get(counter.rank)
        # This rank's waits must poll MPI, so they cannot be the core's.
        if index is None or counter.rank == self.rank:
            return None
        segment, rank, offset = self.counter_word(counter)
        address = (self.mapped(segment, rank) or 0) + offset
        owner = segment.owner, self.node.memory_owner
        return api.MappedCounter(address, self.node.doorbell(index), owner)

    def free_counter(self, counter: Counter) -> None:
        if self.link.owns_words and self.link.count(counter.slot):
            word = self.counter_word(counter)
            self.atomic(word._replace(offset=word.offset + MPI_WORD), "swap", 0)
        super().free_counter(counter)

    def read(self, place: Counter | Word) -> int:
        if place.rank != self.rank:
            assert isinstance(place, Word)
            return self._update(place, 8, "read", 0, 0)
        with LOCK:
            self.require_sound()
            if isinstance(place, Counter):
                return self.link.count(place.slot)
            return self.link.read_own(place.segment, place.offset)

    def wait(self, condition: Condition, timeout: float) -> None:
        place, comparison, value, _ = condition
        link = self.link
        self.begin_wait()
        quick = comparison == "geq" and timeout and not self._crowded
        if quick and type(place) is Counter and type(link) is Messages:
            for _ in _BURSTS:
                with LOCK:
                    if self._failure:
                        break
                    if link.reaches(place.slot, value):
                        return
                    link.poll()
                os.sched_yield()
        super().wait(condition, timeout)

    def write_value(self, word: Word, value: int) -> None:
        # No flush: a route's atomics follow what it was given before.
        with self.overwriting(word):
            self.atomic(word, "swap", value)

    def atomic(
        self, word: Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self._update(word, 8, op, operand, expected)

    def fetch(
        self, word: Word, width: int, op: Literal["add", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self._update(word, width, op, operand, expected)

    def _update(self, word: Word, width: int, op: AtomicOp, operand: int, expected: int) -> int:
        address = self.mapped(word.segment, word.rank)
        if address is None or self.link.owns_words:
            return self.ask(word.rank, self.link.atomic(word, width, op, operand, expected))
        if op == "read":
            return toolkit.load(address + word.offset)
        return toolkit.atomic(address + word.offset, width, op, operand, expected)

    # Schedules

    def plan_exchange(self, exchange: api.Exchange) -> api.Run:
        name, sends, receives = exchange
        index = self.node.index
        inner = api.Exchange(name, self._on_node(sends), self._on_node(receives))
        outer = api.Exchange(
            name, *([leg for leg in legs if leg.peer not in index] for legs in (sends, receives))
        )

        def plan_inner() -> api.Run:
            with self.node.renumbering_errors():
                return self.node.plan_exchange(inner)

        near: api.Run | None = toolkit.together(self, plan_inner, lambda run: run.close(False))
        if near and not (inner.sends or inner.receives):
            near.close(False)
            near = None
        try:
            return self._plan_outer(outer, near)
        except MemoryError:
            if near:
                near.close(False)
            raise

    def _plan_outer(self, outer: api.Exchange, near: api.Run | None) -> api.Run:
        if not isinstance(self.link, Messages):
            lowered = toolkit.lower_exchange(self, outer, compact=True)
            return StepsRun(self, outer.name, lowered.steps, near, lowered)
        staging = self.topology.options.staging or _pipes.default_staging(self.size)

        def plan() -> api.Run:
            with LOCK:
                return MessageRun(self, outer, near, self.group.claim_tag(), staging)

        return toolkit.together(self, plan, lambda run: run.close(False))

    def _on_node(self, legs: Sequence[Leg]) -> list[Leg]:
        """The legs within this node, as the node's transport numbers ranks and segments."""
        inner = []
        for leg in legs:
            if (peer := self.node.index.get(leg.peer)) is None:
                continue
            if (there := leg.there) is not None:
                assert isinstance(there.segment, SpreadSegment)
                there = replace(there, segment=there.segment.shared, rank=peer)
            inner.append(leg._replace(peer=peer, there=there))
        return inner

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> api.Run:
        return StepsRun(self, name, steps)
