"""The memory and counters through which a router's messages pass, and who its neighbours are.

_native/engine/router.h describes the messages. It reaches mapped neighbours and those on a link
by itself, and calls the methods here for what needs the transport.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rmacore._errors import RmaError, checks
from rmacore._memory.arrays import describe
from rmacore._native import core
from rmacore._team.group import Group
from rmacore.api import Counter, Form, Local, Remote
from rmacore.toolkit._memory import LINE, round_up
from rmacore.toolkit._shortcuts import messenger_address

_CALL = "router()"
# As in _native/engine/router.h.
_RING_SLOTS, _MOST_RINGS, _HEAD_BYTES, _GONE = 4, 4, 128, 1 << 62
_PAIR_WORDS = 24
# A ring of mapped chunks fits a core's cache. Through the transport, each chunk costs a call.
_MAPPED_CHUNK, _CHUNK, _GPU_CHUNK = 64 << 10, 256 << 10, 1 << 20
# The first bytes of all neighbours' messages share the room of so many chunks.
_FIRST_CHUNKS = 4
_LEAST_FIRST_BYTES = 2 * LINE
# In smaller slots, a large message would take too many round trips.
_LEAST_SWAPPED_BYTES = 8 << 10


class NoSuchRank(IndexError, ValueError):
    """A rank outside the team, which is a bad index and a bad value."""


class _Inbox(NamedTuple):
    """Where a rank receives from one neighbour: offsets in its staging, and slots of counters."""

    heads: int
    head_slot_bytes: int
    ring: int
    chunk_bytes: int
    arrivals: int
    credits: int
    events: int | None
    maps_sender: bool


class Inboxes:
    """Making them is collective. ``ranks`` lists this rank and its neighbours in either direction.

    A rank's place in that list is its *bin*.
    """

    def __init__(self, group: Group, neighbors: Iterable[int | None] | None) -> None:
        self._transport = transport = group.transport
        self.on_gpu = not transport.capabilities.host_memory
        self.targets = {group.rank}

        def greet(_: object) -> dict[int, None]:
            self.targets |= _checked(neighbors, group.size)
            return dict.fromkeys(self.targets)

        self._sources = set(group.swap(_CALL, greet)[0])
        self.ranks = sorted(self.targets | self._sources)
        self.own_bin = self.ranks.index(group.rank)
        self._peers = [rank for rank in self.ranks if rank != group.rank]
        self._counters: list[Counter] = []
        self._owners: dict[int, Any] = {}
        try:
            group.together(_CALL, self._take_counters)
            self._scratch = group.communicate(transport.reserve, self._lay_out())
        except Exception:
            if not group.closed_because:
                self._free_counters()
            raise
        self.is_mapped = transport.mapped(self._scratch.segment, group.rank) is not None
        self._own = self._own_inboxes()
        self._theirs: dict[int, _Inbox] = group.swap(_CALL, lambda _: self._own)[0]

    # Setting up

    def _take_counters(self) -> None:
        for _ in range(1 + 2 * len(self._peers)):
            self._counters.append(self._transport.new_counter("a router"))

    def _lay_out(self) -> int:
        """Chooses the sizes of the slots, and returns the bytes of staging that they take."""
        peers = self._peers
        self._all_mapped = all(map(self._maps_counters, self.ranks))
        self._chunk = _GPU_CHUNK if self.on_gpu else _MAPPED_CHUNK if self._all_mapped else _CHUNK
        first = round_up(min(self._chunk, _FIRST_CHUNKS * self._chunk // max(len(peers), 1)))
        self._head_slot = _HEAD_BYTES + max(first, _LEAST_FIRST_BYTES)
        rings = min(len(peers), _MOST_RINGS)
        return rings * _RING_SLOTS * self._chunk + 2 * len(peers) * self._head_slot

    def _own_inboxes(self) -> dict[int, _Inbox]:
        segment = self._scratch.segment
        events, *counters = (counter.slot for counter in self._counters)
        ring_bytes, start = _RING_SLOTS * self._chunk, self._scratch.offset
        heads = start + min(len(self._peers), _MOST_RINGS) * ring_bytes
        return {
            rank: _Inbox(
                heads + 2 * number * self._head_slot,
                self._head_slot,
                start + number % _MOST_RINGS * ring_bytes,
                self._chunk,
                counters[2 * number],
                counters[2 * number + 1],
                events if self._all_mapped else None,
                self._maps_counters(rank) and bool(self._transport.mapped(segment, rank)),
            )
            for number, rank in enumerate(self._peers)
        }

    def make_engine(self) -> core.RouterEngine:
        transport = self._transport
        events, bell = self._map(transport.rank, self._counters[0].slot)
        # Counters that the engine may not read are copied here for it, by ``poll``.
        self._copies = None if events else np.zeros((len(self.ranks), 2), np.uint64)
        pairs = np.zeros((len(self.ranks), _PAIR_WORDS), np.int64)
        bins = [number for number in range(len(self.ranks)) if number != self.own_bin]
        for number, bin_ in enumerate(bins):
            pairs[bin_] = self._pair(bin_, number % _MOST_RINGS)
        chunks = [self._theirs[r].chunk_bytes for r in self._peers if not self._own[r].maps_sender]
        outbox_bytes = _HEAD_BYTES + max(chunks, default=0)
        self._outbox, self._outbox_address = self._allocate(outbox_bytes)
        messenger = 0 if self._all_mapped else messenger_address(transport)
        return core.RouterEngine(
            self,
            np.array(self.ranks, np.int64),
            np.array([rank in self.targets for rank in self.ranks], np.int64),
            pairs,
            self.own_bin,
            self._outbox_address,
            events if self._all_mapped else 0,
            bell,
            *((messenger, self._scratch.segment.key) if messenger else (0, 0)),
            self.on_gpu,
            transport.timeout,
        )

    def _pair(self, bin_: int, ring_number: int) -> tuple[int, ...]:
        """The words of a ``Pair``."""
        transport, segment, rank = self._transport, self._scratch.segment, self.ranks[bin_]
        own, theirs = self._own[rank], self._theirs[rank]
        slot = 2 * min(own.head_slot_bytes, theirs.head_slot_bytes)
        swaps = own.maps_sender and theirs.maps_sender and slot >= _LEAST_SWAPPED_BYTES
        if swaps:
            own, theirs = (
                i._replace(head_slot_bytes=slot, chunk_bytes=slot) for i in (own, theirs)
            )
        if self._copies is None:
            own_counters = [self._map(transport.rank, n)[0] for n in (own.arrivals, own.credits)]
        else:
            own_counters = [core.address_of(self._copies[bin_, n:]) for n in range(2)]
        staging, their_counters = 0, [0, 0, 0, 0]
        if own.maps_sender:
            staging = transport.mapped(segment, rank) or 0
            arrivals, bell = self._map(rank, theirs.arrivals)
            events = 0 if theirs.events is None else self._map(rank, theirs.events)[0]
            their_counters = [arrivals, self._map(rank, theirs.credits)[0], events, bell]
        return (
            *(rank in self.targets, rank in self._sources, swaps, ring_number),
            *(theirs.arrivals, theirs.credits),
            *(segment.address, *own[:4], *own_counters, 0, 0),
            *(staging, *theirs[:4], *their_counters),
        )

    def _maps_counters(self, rank: int) -> bool:
        return bool(self._map(rank, self._counters[0].slot)[0])

    def _map(self, rank: int, slot: int) -> tuple[int, int]:
        """The addresses of a counter and of its rank's doorbell, or zeros."""
        mapped = None if self.on_gpu else self._transport.mapped_counter(Counter(rank, slot))
        if mapped is None:
            return 0, 0
        self._owners[id(mapped.owner)] = mapped.owner
        return mapped.address, mapped.doorbell

    def _allocate(self, nbytes: int) -> tuple[Any, int]:
        memory = self._transport.empty((nbytes,), np.dtype(np.uint8))
        described = describe(memory)
        assert described is not None
        return memory, described.address

    # What the engine asks for

    def put(self, bin_: int, offset: int, nbytes: int) -> None:
        rank = self.ranks[bin_]
        source = Local(Form.run(nbytes), self._outbox_address, self._outbox, self.on_gpu)
        target = Remote(Form.run(nbytes, offset), self._scratch.segment, rank)
        self._transport.put(source, target, Counter(rank, self._theirs[rank].arrivals), None)
        self._wake(rank)

    def grant(self, bin_: int, credits: int) -> None:
        rank = self.ranks[bin_]
        self._transport.signal(Counter(rank, self._theirs[rank].credits), credits)
        self._wake(rank)

    def spool(self, spools: list[Any], nbytes: int) -> int:
        memory, address = self._allocate(nbytes)
        spools.append(memory)
        return address

    def locate(self, arrays: Iterable[Any]) -> tuple[tuple[int, int], ...]:
        """The address and the bytes a row of each contiguous array."""
        described = filter(None, map(describe, arrays))
        return tuple((a.address, math.prod(a.shape[1:]) * a.dtype.itemsize) for a in described)

    def copy(self, target: int, source: int, nbytes: int, to_gpu: int, from_gpu: int) -> None:
        form = Form.run(nbytes)
        self._transport.copy(
            Local(form, source, self, bool(from_gpu)), Local(form, target, self, bool(to_gpu))
        )

    def _wake(self, rank: int) -> None:
        if (events := self._theirs[rank].events) is not None:
            self._transport.signal(Counter(rank, events), 1)

    # Waiting and ending

    def poll(self, engine: core.RouterEngine) -> None:
        """Brings the engine's view of the counters up to date."""
        if self._copies is not None:
            read, own = self._transport.read, self._transport.rank
            for bin_ in engine.awaited():
                inbox = self._own[self.ranks[bin_]]
                # In this order: a rank that is seen to have gone gave its last credit before.
                arrivals = read(Counter(own, inbox.arrivals))
                self._copies[bin_] = arrivals, read(Counter(own, inbox.credits))

    def say_gone(self) -> None:
        """Tells every neighbour that can still be told that this rank will send no more."""
        while self._peers:
            rank = self._peers.pop()
            with contextlib.suppress(RmaError):
                self._transport.signal(Counter(rank, self._theirs[rank].arrivals), _GONE)
                self._wake(rank)

    def free(self) -> None:
        self._free_counters()
        self._transport.release(self._scratch)

    def _free_counters(self) -> None:
        while self._counters:
            self._transport.free_counter(self._counters.pop())


def _checked(neighbors: Any, size: int) -> set[int]:
    if neighbors is None:
        return set(range(size))
    if not isinstance(neighbors, Iterable) or isinstance(neighbors, str):
        raise TypeError(f"neighbors must be a list of ranks, or None for all, not {neighbors!r}")
    ranks = {checks.integer(rank, "a neighbour") for rank in neighbors if rank is not None}
    for rank in ranks:
        if not 0 <= rank < size:
            raise NoSuchRank(
                f"neighbour {rank} is outside a team of {size}: ranks are 0 to {size - 1}"
            )
    return ranks
