"""The transport of a team that spans nodes: each operation is in mapped memory, or by the route."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rmacore import api
from rmacore.api import Condition, Counter, Leg, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit._agreement import LEAVING, Agreement, agreed, bare_record, take_together
from rmacore.toolkit._cluster.collectives import ClusterCollectives
from rmacore.toolkit._cluster.link import Link
from rmacore.toolkit._cluster.messages import MessageRoute
from rmacore.toolkit._cluster.node import Node
from rmacore.toolkit._cluster.notices import LinkNotices
from rmacore.toolkit._cluster.progress import Progress
from rmacore.toolkit._cluster.route import NETWORK_WORD, AtomicOp
from rmacore.toolkit._cluster.runs import ClusterRun, RouteIssuer
from rmacore.toolkit._cluster.topology import Location, Topology
from rmacore.toolkit._cluster.wire import NO_SLOT
from rmacore.toolkit._common import BytesByTransfer, swap_by_comparing
from rmacore.toolkit._memory import LINE, FetchOp, atomic, atomics, copy, load, local_bytes
from rmacore.toolkit._node.segments import SharedSegment
from rmacore.toolkit._reference.pools import LEAST_STAGING_SEGMENT, Sizes
from rmacore.toolkit._reference.transport import BaseTransport
from rmacore.toolkit._schedule.executor import ServedRun, StepRun
from rmacore.toolkit._schedule.lowering import STAGING_BYTES, Lowering
from rmacore.toolkit._shortcuts import instead_of
from rmacore.toolkit._tasks import LOCK

# A wait for a counter polls the link so many times in a row.
_POLLS = range(16)


def join_cluster(
    link: Link,
    request: api.Request,
    capabilities: api.Capabilities,
    allgather: Callable[[bytes], Sequence[bytes]],
    *,
    ranks_per_node: int | None = None,
) -> api.Transport:
    """Collective. A transport that maps the ranks of each node, and reaches the rest by ``link``.

    ``allgather`` is whatever the backend connected its link by; it is called once. With
    ``capabilities.async_progress``, a thread serves peers.
    """
    gathered = allgather(pickle.dumps((os.urandom(12).hex(), Location.here())))
    names, places = zip(*map(pickle.loads, gathered), strict=True)
    topology = Topology.of(names[0], places, link.rank, ranks_per_node)
    return ClusterTransport(link, topology, capabilities, request.timeout)


@dataclass(eq=False)
class ClusterSegment(Segment):
    shared: SharedSegment
    """The same memory, with the ranks numbered as the node does."""


class ClusterTransport(BytesByTransfer, BaseTransport):
    """Every operation ends with its local buffers free, so ``done`` is raised at once."""

    _takes_extended_ops = True
    reads_processes = True

    def __init__(
        self, link: Link, topology: Topology, capabilities: api.Capabilities, timeout: float
    ) -> None:
        super().__init__(link.rank, link.size, capabilities, timeout)
        self.topology, self.nodes = topology, topology.nodes
        self._progress = Progress(self, link, self.engine, topology.crowded)
        self._team_notices = self._notices = LinkNotices(self._progress, self.rank)
        self._polls = range(1) if topology.crowded else _POLLS
        self._keys = itertools.count()
        self._ended = False
        own = self.nodes[self.rank]
        members = [rank for rank, node in enumerate(self.nodes) if node == own]
        self._node = Node(
            f"{topology.name}.{own}", members, self.rank, timeout, self._progress.poll
        )
        self._collectives = ClusterCollectives(self._progress, self._node, self.nodes)

    def open(self) -> None:
        with self._node.renumbering_errors():
            self._node.open()
        super().open()
        self._progress.route.counters = self._counters
        self._first_counters = np.zeros((self.size, 2), np.int64)
        for rank in self._node.members:
            if mapped := self.mapped_counter(Counter(rank, 0)):
                self._first_counters[rank] = mapped.address, mapped.doorbell
        # With the thread too, which cannot run while another holds the GIL, and answers later.
        self.engine.remove(self._serve_peers)
        self.engine.add(self._progress.serve)
        if self.capabilities.async_progress:
            self._progress.start_thread()

    # Ending

    def retire(self) -> None:
        self._progress.stop_thread()
        self.engine.remove(self._progress.serve)
        self._node.retire()

    def close(self, abandoned: bool) -> None:
        if self._ended:
            return
        progress = self._progress
        try:
            if not abandoned:
                self._finish_together()
        finally:
            with LOCK:
                clean, self._ended = self._ended, True
                progress.failure = progress.failure or api.ClosedError("the team is closed")
                progress.started.clear()
                if not clean:
                    self._abandon_link()
            self._node.close(not clean)
            self._staging.clear()

    def _finish_together(self) -> None:
        progress, what = self._progress, "the other ranks to close"
        self.flush()
        while True:
            with contextlib.suppress(api.MismatchError):  # They get PeerError, and come later.
                Agreement(self).agree(LEAVING, lambda own: None)
                break
        self._notices.is_closed = True
        progress.await_end(lambda: self._notices.settle(None), what)
        self._merge_records(bare_record(LEAVING))
        for way in progress.routes:
            progress.drive(way.close(), what)
        self._ended = True

    def _abandon_link(self) -> None:
        for way in self._progress.routes:
            way.abandon()

    # Waiting

    def progress(self, pause: float) -> None:
        self._progress.pass_time(pause)

    def serve(self) -> None:
        self.engine.serve(self._progress.serve)
        self._progress.poll()

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        return self._progress.loop.until(ready, timeout, what)

    def flush(self, rank: int | None = None) -> None:
        progress, route = self._progress, self._progress.route
        with LOCK:
            progress.raise_if_closed_or_broken()
            ranks = [peer for peer in route.incomplete() if rank in (None, peer)]
            tasks = [route.submit(peer, route.complete(peer)) for peer in ranks]
        for peer, task in zip(ranks, tasks, strict=True):
            if not task.done:
                progress.await_end(task.is_done, f"rank {peer} to complete what was sent to it")

    # Collectives

    def allgather(self, data: bytes) -> list[bytes]:
        return self._collectives.allgather(data)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        return self._collectives.swap(bare_record("exchange"), messages)[1]

    @instead_of("allgather")
    def _merge_records(self, record: bytes) -> bytes:
        return self._collectives.merge(record)

    @instead_of("allgather", "exchange")
    def _swap_messages(
        self, record: bytes, messages: Mapping[int, bytes]
    ) -> tuple[bytes, dict[int, bytes]]:
        return self._collectives.swap(record, messages)

    # Memory

    def allocate(self, nbytes: int) -> Segment:
        with self._node.renumbering_errors():
            sizes = list(map(int, self._node.allgather(b"%d" % nbytes)))
        return self._allocate(sizes, populate=True)

    @instead_of("allocate")
    def _allocate_sizes(self, nbytes: int, sizes: Sizes) -> Segment:
        members = self._node.members
        return self._allocate([sizes[rank] if sizes else nbytes for rank in members], populate=True)

    def _allocate_control(self, nbytes: int) -> Segment:
        segment = self._allocate([nbytes + LEAST_STAGING_SEGMENT] * self._node.size, populate=False)
        self._staging.add(segment, nbytes, segment.nbytes)
        return segment

    def _allocate(self, sizes: Sequence[int], populate: bool) -> Segment:
        """``sizes`` are those of this node's ranks."""
        key, route = next(self._keys), self._progress.route

        def share() -> Segment:
            shared = self._node.share(key, sizes, populate)
            segment = ClusterSegment(key, shared.address, shared.nbytes, shared.owner, shared)
            with LOCK:
                route.attach(segment)
            return segment

        segment = take_together(self, share, self.free)
        try:
            with LOCK:
                route.expose(segment)
        except (MemoryError, api.BackendUnavailable) as error:
            self.free(segment)
            raise agreed(error) from error.__cause__
        return segment

    def free(self, segment: Segment) -> None:
        with LOCK:
            self._progress.raise_if_closed_or_broken()
            self._progress.route.detach(segment)

    def mapped(self, segment: Segment, rank: int) -> int | None:
        assert isinstance(segment, ClusterSegment)
        index = self._node.index.get(rank)
        return None if index is None else segment.shared.addresses[index]

    def route(self, rank: int) -> str:
        index = self._node.index.get(rank)
        return self._progress.route.description if index is None else self._node.route(index)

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
        rank, route = target.rank, self._progress.route
        near = self._reach(target)
        if near is None:
            self._progress.ask(
                rank, route.put(source, target, reduction, signal.slot if signal else NO_SLOT)
            )
            self._complete(None, done)
            return
        if not route.leaves_to_network(reduction):
            copy(source, near, reduction)
        elif rank == self.rank:
            with LOCK:
                self._progress.raise_if_closed_or_broken()
                route.deliver(source, near, target.segment, reduction)
        else:
            self._progress.ask(rank, route.put(source, target, reduction, NO_SLOT))
            # A later signal to a neighbour goes by mapped memory, and would overtake this.
            self.flush(rank)
        self._complete(signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        near = self._reach(source)
        if near is None:
            self._progress.ask(
                source.rank,
                self._progress.route.get(source, target, signal.slot if signal else NO_SLOT),
            )
            self._complete(None, done)
        else:
            copy(near, target)
            self._complete(signal, done)

    def sender(self, target: Remote, signal: Counter | None) -> Callable[[Any], None] | None:
        route, rank = self._progress.route, target.rank
        if not isinstance(route, MessageRoute) or rank in self._node.index:
            return None

        def put(array: Any) -> None:
            self.put(local_bytes(array.tobytes()), target, signal, None)

        await_end = partial(
            self._progress.await_end, what=f"rank {rank} to take part in a transfer"
        )
        with LOCK:
            self._progress.raise_if_closed_or_broken()
            return route.sender(target, signal.slot if signal else NO_SLOT, put, await_end)

    def _reach(self, place: Remote) -> Local | None:
        address = self.mapped(place.segment, place.rank)
        if address is None:
            return None
        owner = place.segment.owner
        return Local(place.form, address, owner, start=place.start, nbytes=place.nbytes)

    # Counters and words

    def signal(self, counter: Counter, amount: int) -> None:
        address = self.mapped(self._progress.route.counters, counter.rank)
        if address is None:
            self._progress.ask(counter.rank, self._progress.route.signal(counter, amount))
        else:
            atomic(address + LINE * counter.slot, 8, "add", amount)

    def mapped_counter(self, counter: Counter) -> api.MappedCounter | None:
        index = self._node.index.get(counter.rank)
        # This rank's waits must poll the link, so they cannot be the core's.
        if index is None or counter.rank == self.rank:
            return None
        segment, rank, offset = self.counter_word(counter)
        address = (self.mapped(segment, rank) or 0) + offset
        owner = segment.owner, self._node.memory_owner
        return api.MappedCounter(address, self._node.doorbell(index), owner)

    @instead_of("mapped_counter", "counter_word", "signal", "flush")
    def _counter_table(self) -> tuple[NDArray[np.int64], object]:
        return self._first_counters, (self._counters.owner, self._node.memory_owner)

    def free_counter(self, counter: Counter) -> None:
        route = self._progress.route
        if route.owns_words and self.read(counter):
            word = self.counter_word(counter)
            self.atomic(word._replace(offset=word.offset + NETWORK_WORD), "swap", 0)
        super().free_counter(counter)

    def read(self, place: Counter | Word) -> int:
        if place.rank != self.rank:
            assert isinstance(place, Word)
            return self._update(place, 8, "read", 0, 0)
        with LOCK:
            self._progress.raise_if_closed_or_broken()
            if isinstance(place, Counter):
                return self._progress.route.count(place.slot)
            return self._progress.route.read_own(place.segment, place.offset)

    def wait(self, condition: Condition, timeout: float) -> None:
        place, comparison, value, _ = condition
        progress, polls = self._progress, self._polls
        if (
            type(place) is not Counter
            or comparison != "geq"
            or progress.route is not progress.messages
        ):
            return super().wait(condition, timeout)
        address, count_after = (
            self._counters.address + LINE * place.slot,
            progress.messages.count_after,
        )

        def ready() -> bool:
            with LOCK:
                if progress.failure:
                    progress.raise_if_closed_or_broken()
                seen = count_after(polls, address, value)
            return seen >= value or condition.holds(seen)

        if not progress.loop.until(ready, timeout, condition):
            raise condition.expired(self.read(place), timeout)
        return None

    def write_value(self, word: Word, value: int) -> None:
        # No flush: a route's atomics follow what it was given before.
        with self.overwriting(word):
            self.atomic(word, "swap", value)

    def atomic(
        self, word: Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self._update(word, 8, op, operand, expected)

    def fetch(self, word: Word, width: int, op: FetchOp, operand: int, expected: int = 0) -> int:
        if op == "swap" and self._progress.route.owns_words:
            # MPI, for one, does not promise that different operations are atomic with each other.
            return swap_by_comparing(partial(self._update, word, width, "cas", operand))
        return self._update(word, width, op, operand, expected)

    @instead_of("fetch")
    def _fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> None:
        progress, near = self._progress, self._reach(target)
        route, operation = progress.route, (width, op, values, expected)
        if near and not route.owns_words:
            atomics(near, *operation)
        elif near and target.rank == self.rank:
            with LOCK:
                progress.raise_if_closed_or_broken()
                route.update_elements(near, target.segment, *operation)
        else:
            progress.ask(target.rank, route.fetch_elements(target, *operation))

    def _doorbell_for_atomics(self, rank: int) -> int:
        return 0 if self._progress.route.owns_words else self._node.doorbell(self._node.index[rank])

    def _update(self, word: Word, width: int, op: AtomicOp, operand: int, expected: int) -> int:
        address = self.mapped(word.segment, word.rank)
        if address is None or self._progress.route.owns_words:
            return self._progress.ask(
                word.rank, self._progress.route.atomic(word, width, op, operand, expected)
            )
        if op == "read":
            return load(address + word.offset)
        return atomic(address + word.offset, width, op, operand, expected)

    # Schedules

    @instead_of("put", "signal")
    def _get_issuer(self) -> RouteIssuer:
        return RouteIssuer(self._progress, self._node)

    def plan_exchange(self, exchange: api.Exchange) -> api.Run:
        name, sends, receives = exchange
        node = self._node
        inner = api.Exchange(name, self._on_node(sends), self._on_node(receives))
        outer = api.Exchange(
            name,
            *([leg for leg in legs if leg.peer not in node.index] for legs in (sends, receives)),
        )
        near = problem = None
        try:
            with node.renumbering_errors():
                near = node._plan_exchange(inner, STAGING_BYTES // (2 if any(outer[1:]) else 1))
        except MemoryError as error:
            problem = error

        def report() -> None:
            if problem:
                raise problem

        budget = max(STAGING_BYTES - (near.scratch_bytes if near else 0), 0)
        try:
            far = self._plan_between_nodes(outer, budget, report)
        except MemoryError:
            if near:
                near.close(False)
            raise
        assert near
        if any(inner[1:]):
            return ClusterRun(self, name, node, near, far)
        near.close(False)
        return far

    def _plan_between_nodes(
        self, exchange: api.Exchange, budget: int, report: Callable[[], None]
    ) -> ServedRun:
        """Collective. If ``report()`` raises ``MemoryError`` on any rank, it does so on all."""
        lowered = Lowering(self, exchange, budget).lower(compact=True, also=report)
        return StepRun(self, exchange.name, lowered.steps, lowered)

    def _on_node(self, legs: Sequence[Leg]) -> list[Leg]:
        """The legs within this node, as the node's transport numbers ranks and segments."""
        inner = []
        for leg in legs:
            if (peer := self._node.index.get(leg.peer)) is None:
                continue
            if (there := leg.there) is not None:
                assert isinstance(there.segment, ClusterSegment)
                there = replace(there, segment=there.segment.shared, rank=peer)
            inner.append(leg._replace(peer=peer, there=there))
        return inner

    def __repr__(self) -> str:
        way = self._progress.route.description
        return f"<cluster transport: rank {self.rank} of {self.size}, by {way}>"
