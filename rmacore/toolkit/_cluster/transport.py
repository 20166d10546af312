"""The transport of a team that spans nodes: each operation is in mapped memory, or a message."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rmacore import api
from rmacore._native import core
from rmacore.api import Condition, Counter, Form, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit._agreement import LEAVING, Agreement, bare_record, take_together
from rmacore.toolkit._cluster.collectives import ClusterCollectives, steps_of
from rmacore.toolkit._cluster.link import Link
from rmacore.toolkit._cluster.messenger import (
    ANY_RANK,
    FETCH,
    NO_SLOT,
    PIECE_BYTES,
    READ,
    WRITE,
    Messenger,
)
from rmacore.toolkit._cluster.node import ClusterSegment, Node
from rmacore.toolkit._cluster.notices import LinkNotices
from rmacore.toolkit._cluster.runs import ClusterLowering, ClusterRun
from rmacore.toolkit._cluster.topology import Location, Topology
from rmacore.toolkit._common import BytesByTransfer
from rmacore.toolkit._memory import (
    LINE,
    FetchOp,
    atomic,
    atomics,
    copy,
    load,
    local_bytes,
    reduction_code,
)
from rmacore.toolkit._node.segments import reach
from rmacore.toolkit._reference.pools import LEAST_STAGING_SEGMENT, Sizes
from rmacore.toolkit._reference.transport import BaseTransport
from rmacore.toolkit._schedule.executor import ServedRun
from rmacore.toolkit._schedule.lowering import STAGING_BYTES
from rmacore.toolkit._shortcuts import instead_of

# A stream's wait starts natively, which leaves the GIL to the application while it spins.
_NATIVE_SECONDS = 2e-3
_CLOSING = "the other ranks to close"


def join_cluster(
    link: Link,
    request: api.Request,
    capabilities: api.Capabilities,
    allgather: Callable[[bytes], Sequence[bytes]],
    *,
    ranks_per_node: int | None = None,
) -> api.Transport:
    """Collective. A transport that maps the ranks of each node, and reaches the rest by ``link``.

    ``allgather`` is whatever the backend connected its link by; it is called once, and nothing is
    sent until it has returned. With ``capabilities.async_progress``, a thread serves peers.
    """
    gathered = allgather(pickle.dumps((os.urandom(12).hex(), Location.here())))
    names, places = zip(*map(pickle.loads, gathered), strict=True)
    topology = Topology.of(names[0], places, link.rank, ranks_per_node)
    return ClusterTransport(link, topology, capabilities, request.timeout)


class ClusterTransport(BytesByTransfer, BaseTransport):
    _takes_extended_ops = True
    reads_processes = True

    def __init__(
        self,
        link: Link,
        topology: Topology,
        capabilities: api.Capabilities,
        timeout: float,
        piece_bytes: int = PIECE_BYTES,
    ) -> None:
        super().__init__(link.rank, link.size, capabilities, timeout)
        self.topology, self.nodes = topology, topology.nodes
        self.description = link.description
        self._keys = itertools.count()
        self._ended = False
        own = self.nodes[self.rank]
        members = [rank for rank, node in enumerate(self.nodes) if node == own]
        self._node = Node(f"{topology.name}.{own}", members, self.rank, timeout)
        self._messenger = Messenger(
            self,
            link,
            self.engine,
            self.doorbell(self.rank),
            steps_of(self.rank, self.nodes),
            crowded=topology.crowded,
            piece_bytes=piece_bytes,
        )
        self._team_notices = self._notices = LinkNotices(self._messenger, self.rank)
        self._collectives = ClusterCollectives(self._messenger, self._node, self.size, timeout)
        if topology.crowded:
            core.set_crowded(True)

    def open(self) -> None:
        self._messenger.start_serving(self.capabilities.async_progress)
        super().open()
        self.engine.remove(self._serve_peers)
        self._messenger.counters_address = self._counters.address
        self.memory_owner = self._counters.owner, self._node.board.memory
        self._first_counters = np.zeros((self.size, 2), np.int64)
        for rank in self._node.members:
            if mapped := self.mapped_counter(Counter(rank, 0)):
                self._first_counters[rank] = mapped.address, mapped.doorbell

    @instead_of(
        *("put", "get", "accumulate", "signal", "atomic", "fetch", "flush", "wait", "plan_steps")
    )
    def _get_messenger(self) -> Messenger:
        """By which the core may reach the ranks that are not mapped."""
        return self._messenger

    # Ending

    def retire(self) -> None:
        self._messenger.stop_serving()

    def close(self, abandoned: bool) -> None:
        if self._ended:
            return
        try:
            if not abandoned:
                self._finish_together()
        finally:
            clean, self._ended = self._ended, True
            if not clean:
                self._messenger.fail(api.ClosedError("the team is closed"))
                self._abandon_link()
            self._node.board.close(not clean)
            self._staging.clear()

    def _finish_together(self) -> None:
        self.flush()
        while True:
            with contextlib.suppress(api.MismatchError):  # They get PeerError, and come later.
                Agreement(self).agree(LEAVING, lambda own: None)
                break
        self._notices.is_closed = True
        self._messenger.await_end(lambda: self._notices.settle(None), _CLOSING)
        self._merge_records(bare_record(LEAVING))
        self._close_link(_CLOSING)
        self._ended = True

    def _close_link(self, what: str) -> None:
        self._messenger.close(what)

    def _abandon_link(self) -> None:
        self._messenger.abandon()

    # Waiting

    def progress(self, pause: float) -> None:
        self._messenger.pass_time(pause)

    def serve(self) -> None:
        self.engine.serve(self._messenger.serve)
        self._messenger.poll()

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        return self._messenger.loop.until(ready, timeout, what)

    def wait(self, condition: Condition, timeout: float) -> None:
        if isinstance(place := condition.place, Counter) and timeout > 100 * _NATIVE_SECONDS:
            own = self.mapped_counter(place)
            if own and core.wait_counter(
                own.address, condition.value, own.doorbell, _NATIVE_SECONDS
            ):
                return
        super().wait(condition, timeout)

    def flush(self, rank: int | None = None) -> None:
        self._messenger.flush(ANY_RANK if rank is None else rank)

    # Collectives

    def allgather(self, data: bytes) -> list[bytes]:
        return self._collectives.allgather(data)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        return self._collectives.swap(bare_record("exchange"), messages)[1]

    @instead_of("allgather")
    def _merge_records(self, record: bytes) -> bytes:
        return self._collectives.merge(record)

    @instead_of("allgather", "flush")
    def _node_mailboxes(self) -> tuple[core.Mailboxes, Callable[[], None], int]:
        """Those, what waits until the node has posted, and the messenger's address."""
        return self._node.board.mailboxes, self._collectives.meetings.meet, self._messenger.address

    @instead_of("allgather", "exchange")
    def _swap_messages(
        self, record: bytes, messages: Mapping[int, bytes]
    ) -> tuple[bytes, dict[int, bytes]]:
        return self._collectives.swap(record, messages)

    # Memory

    def allocate(self, nbytes: int) -> Segment:
        sizes = self._collectives.meetings.allgather(b"%d" % nbytes, self.timeout)
        return self._allocate(list(map(int, sizes)), populate=True)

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
        key = next(self._keys)

        def share() -> Segment:
            segment = self._node.share(key, sizes, populate, self._messenger.poll)
            self._attach(segment)
            return segment

        return take_together(self, share, self.free)

    def _attach(self, segment: Segment) -> None:
        self._messenger.attach(segment.key, segment.address, segment.owner)

    def free(self, segment: Segment) -> None:
        self._messenger.raise_if_closed_or_broken()
        self._messenger.detach(segment.key)

    def mapped(self, segment: Segment, rank: int) -> int | None:
        return segment.addresses.get(rank) if isinstance(segment, ClusterSegment) else None

    def doorbell(self, rank: int) -> int:
        """The address of the doorbell that a mapped rank sleeps on."""
        return self._node.doorbell(rank)

    def route(self, rank: int) -> str:
        if rank not in self._node.index:
            return self.description
        return "local copies" if rank == self.rank else "mapped memory"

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
        if target.rank in self._node.index:
            copy(source, reach(target), reduction)
            self._complete(signal, done)
        else:
            self._transfer_far(WRITE, source, target, reduction_code(reduction), signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        if source.rank in self._node.index:
            self._messenger.serve()
            copy(reach(source), target)
            self._complete(signal, done)
        else:
            self._transfer_far(READ, target, source, 0, signal, done)

    def _transfer_far(
        self,
        kind: int,
        here: Local,
        there: Remote,
        detail: int,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        slot, address = signal.slot if signal else NO_SLOT, self._address(done) if done else 0
        self._messenger.perform(kind, here, there, detail=detail, slot=slot, done=address)

    # Counters and words

    def _address(self, counter: Counter) -> int:
        """That of a counter of this node."""
        return (self.mapped(self._counters, counter.rank) or 0) + LINE * counter.slot

    def signal(self, counter: Counter, amount: int) -> None:
        if counter.rank in self._node.index:
            atomic(self._address(counter), 8, "add", amount)
            core.ring(self.doorbell(counter.rank))
        else:
            self._messenger.signal(counter, amount)

    def mapped_counter(self, counter: Counter) -> api.MappedCounter | None:
        if counter.rank not in self._node.index:
            return None
        return api.MappedCounter(
            self._address(counter), self.doorbell(counter.rank), self.memory_owner
        )

    @instead_of("mapped_counter", "counter_word", "signal", "flush")
    def _counter_table(self) -> tuple[NDArray[np.int64], object]:
        return self._first_counters, self.memory_owner

    def free_counter(self, counter: Counter) -> None:
        self._messenger.forget_counter(self._address(counter))
        super().free_counter(counter)

    def read(self, place: Counter | Word) -> int:
        self._messenger.raise_if_closed_or_broken()
        word = self.counter_word(place) if isinstance(place, Counter) else place
        if address := self.mapped(word.segment, word.rank):
            return load(address + word.offset)
        return self._update(word, 8, "add", 0, 0)

    def write_value(self, word: Word, value: int) -> None:
        # No flush: an atomic follows what was sent before it.
        with self.overwriting(word):
            self.atomic(word, "swap", value)

    def atomic(
        self, word: Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        return self._update(word, 8, op, operand, expected)

    def fetch(self, word: Word, width: int, op: FetchOp, operand: int, expected: int = 0) -> int:
        if word.rank in self._node.index:
            self._messenger.serve()  # The caller may be spinning on what a distant rank sends.
        return self._update(word, width, op, operand, expected)

    @instead_of("fetch")
    def _fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> None:
        if target.rank in self._node.index:
            self._messenger.serve()
            atomics(reach(target), width, op, values, expected)
            core.ring(self.doorbell(target.rank))
        else:
            detail = ord(op[0]) << 8 | width
            wanted = expected if op == "cas" else None
            self._messenger.perform(FETCH, values, target, detail=detail, expected=wanted)

    def _doorbell_for_atomics(self, rank: int) -> int:
        return self.doorbell(rank)

    def _update(self, word: Word, width: int, op: FetchOp, operand: int, expected: int) -> int:
        if address := self.mapped(word.segment, word.rank):
            old = atomic(address + word.offset, width, op, operand, expected)
            core.ring(self.doorbell(word.rank))
            return old
        value, wanted = np.array([[n % 256**width] for n in (operand, expected)], f"u{width}")
        target = Remote(Form.run(width, word.offset), word.segment, word.rank)
        ClusterTransport._fetch_elements(
            self, target, width, op, local_bytes(value), local_bytes(wanted)
        )
        return int(value[0])

    # Schedules

    def plan_exchange(self, exchange: api.Exchange) -> ServedRun:
        return self._plan_natively(exchange, STAGING_BYTES)

    def _plan_natively(self, exchange: api.Exchange, budget: int) -> ClusterRun:
        lowering = ClusterLowering(self, exchange, budget, self._messenger.inline_words)
        lowered = lowering.lower(compact=True)
        uses = lowered, lowering.readers(), lowering.arrays
        return ClusterRun(self, self._messenger, exchange.name, lowered.steps, *uses)

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> api.Run:
        return ClusterRun(self, self._messenger, name, steps)

    def __repr__(self) -> str:
        return f"<cluster transport: rank {self.rank} of {self.size}, by {self.description}>"
