"""The schedules of a team that spans nodes: one native program, for mapped peers and the rest."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rmacore import api
from rmacore._native import core
from rmacore.api import Copy, Counter, Form, Leg, Local, Put, Remote, Scratch, Segment, Signal
from rmacore.toolkit._cluster.messenger import NO_SLOT, Messenger
from rmacore.toolkit._memory import LINE, Converted, local_bytes
from rmacore.toolkit._node import packing
from rmacore.toolkit._node.program import MappedMemory, NativeRun, StepTable
from rmacore.toolkit._node.sharing import PACKED, MappedLowering
from rmacore.toolkit._schedule.lowering import (
    DIRECT,
    STAGED,
    STAGING_BYTES,
    Lowered,
    Lowering,
    fused,
)

# As in _native/engine/program.h.
_SEND, _SEND_ALTERNATE, _DRAIN = range(7, 10)
# From here on, a copy out of staging costs more than the receiver's word that it has started.
_LEAST_DIRECT_BYTES = 128 << 10
_LEAST_OUTBOX = 4 << 10
# As in _native/engine/cluster/origin.c.
_PIECES_A_PEER = 2

_array_keys = itertools.count()


class SendAlternately(NamedTuple):
    """A put whose target lies ``shift`` bytes further on in every second run."""

    source: Local
    target: Remote
    shift: int
    signal: Counter | None
    lane: int


class ClusterLowering(MappedLowering):
    """A large leg from a distant rank goes straight to its place, in a window or not. Small ones
    are packed into one message, with no handshake."""

    def __init__(
        self, transport: api.Transport, exchange: api.Exchange, budget: int, most_words: int
    ) -> None:
        self._most_words = most_words
        self.arrays: dict[int, Local] = {}
        """The targets outside windows that peers write, by key."""
        super().__init__(transport, exchange, budget, reads=True)
        keys: dict[int, int] = defaultdict(lambda: -1 - next(_array_keys) % 2**31)
        for peer, ways in self.receives.items():
            for leg in ways.get(DIRECT, ()):
                if not leg.exposed:
                    self.arrays[key := keys[leg.here.address]] = leg.here
                    self.answers[peer].arrays.append((key, leg.here.form, leg.here.start))

    def _is_far(self, rank: int) -> bool:
        return self.transport.mapped_counter(Counter(rank, 0)) is None

    def way(self, received: Leg) -> str:
        if not self._is_far(received.peer):
            return super().way(received)
        here = received.here
        may_be_direct = (
            not isinstance(here, Converted)
            and Lowering.way(self, received._replace(exposed=True)) == DIRECT
            and here.form.code.size <= self._most_words
        )
        if may_be_direct and here.nbytes >= _LEAST_DIRECT_BYTES:
            return DIRECT
        return PACKED if self.take_packing_room(here) else DIRECT if may_be_direct else STAGED

    def direct_steps(self, peer: int, scratch: Scratch) -> tuple[list[Any], list[Any]]:
        arrays, legs = iter(self.their_answers[peer].arrays), self.sends[peer].get(DIRECT, [])
        # One for each key, so that legs into the same array can be fused.
        segments = {key: Segment(key, 0, 0, None) for key, _, _ in self.their_answers[peer].arrays}
        for number, leg in enumerate(legs):
            if leg.there is None:
                key, form, start = next(arrays)
                there = Remote(form, segments[key], peer, start=start, nbytes=leg.here.nbytes)
                legs[number] = leg._replace(there=there)
        return super().direct_steps(peer, scratch)

    def packed_steps(self, peer: int, scratch: Scratch, sending: bool) -> list[Any]:
        legs = (self.sends if sending else self.receives)[peer].get(PACKED)
        if not (legs and sending and self._is_far(peer)):
            return super().packed_steps(peer, scratch, sending)
        lane, shift = next(self.lanes), packing.buffer_bytes(legs)
        buffer = Remote(Form.run(shift, self.their_answers[peer].room), scratch.segment, peer)
        most = max(packing.MOST_BYTES // len(self.sends) // LINE * LINE, _LEAST_OUTBOX)
        *steps, last = _packed_messages(legs, buffer, most, lane)
        steps.append(last._replace(signal=self.theirs[peer]["packed"]))
        emptied = api.Await(self.own[peer]["emptied"], 0, 1, peer, lane)
        return steps if self.is_held_back(peer) else [*steps, emptied]


def _packed_messages(legs: Sequence[Leg], buffer: Remote, most: int, lane: int) -> Iterator[Any]:
    """Fills a peer's buffer. Several legs go together, through an outbox of ``most`` bytes."""
    total = sum(leg.here.nbytes for leg in legs)
    sources = [
        source for source, _ in fused(list(packing.with_places(legs, Local(buffer.form, 0, None))))
    ]
    if len(sources) == 1 and not isinstance(sources[0], Converted):
        yield SendAlternately(sources[0], buffer.cut(0, total), buffer.nbytes, None, lane)
        return
    outbox, sent, filled = local_bytes(np.empty(min(total, most), np.uint8)), 0, 0

    def send() -> SendAlternately:
        return SendAlternately(
            outbox.cut(0, filled), buffer.cut(sent, filled), buffer.nbytes, None, lane
        )

    for source in sources:
        for start in range(0, source.nbytes, most):
            nbytes = min(most, source.nbytes - start)
            if filled + nbytes > most:
                yield send()
                sent, filled = sent + filled, 0
            yield Copy(source.cut(start, nbytes), outbox.cut(filled, nbytes), None, lane)
            filled += nbytes
    yield send()


class _ClusterTable(StepTable):
    def __init__(self, transport: MappedMemory, steps: Iterable[Any]) -> None:
        self.receivers: set[int] = set()
        """The distant ranks that get data."""
        self.sends_on_request = self._has_awaited = False
        self._to_drain: dict[int, None] = {}
        super().__init__(transport, steps)

    def add(self, step: Any, advances: tuple[int, int] = (0, 0)) -> None:
        if isinstance(step, SendAlternately):
            self._send(_SEND_ALTERNATE, step, (0, step.shift))
        elif isinstance(step, Put) and self._is_far(step.target.rank):
            self._send(_SEND, step, advances)
        elif isinstance(step, Signal) and self._is_far(rank := step.counter.rank):
            self._to_drain[rank] = None
            self.rows.append((_SEND, step.counter.slot, 0, rank, *(0,) * 12))
        else:
            self._has_awaited |= isinstance(step, api.Await)
            super().add(step, advances)

    def end_lane(self) -> None:
        self.rows += [(_DRAIN, 0, 0, rank, *(0,) * 12) for rank in self._to_drain]
        self._to_drain, self._has_awaited = {}, False
        super().end_lane()

    def _is_far(self, rank: int) -> bool:
        return self._transport.mapped(*self._transport.counter_word(Counter(rank, 0))[:2]) is None

    def _send(self, kind: int, put: Put | SendAlternately, advances: tuple[int, int]) -> None:
        there, slot = put.target, put.signal.slot if put.signal else NO_SLOT
        target = Local(there.form, 0, None, start=there.start, nbytes=there.nbytes)
        self._to_drain[there.rank] = None
        self.receivers.add(there.rank)
        self.sends_on_request |= self._has_awaited
        head = kind, slot, there.form.code.size, there.rank, there.segment.key, 0
        self.rows.append((*head, *self.transfer(put.source, target), *advances))


class ClusterRun(NativeRun):
    """``arrays`` are the targets outside windows that peers write, by key."""

    _table_type = _ClusterTable

    def __init__(
        self,
        transport: api.Transport,
        messenger: Messenger,
        name: str,
        steps: Iterable[Any],
        lowered: Lowered | None = None,
        readers: Sequence[Counter] = (),
        arrays: Mapping[int, Local] | None = None,
    ) -> None:
        self._messenger = messenger
        super().__init__(transport, name, steps, lowered, readers)
        self._arrays = {key: side.address for key, side in (arrays or {}).items()}
        for key, side in (arrays or {}).items():
            self._owners[side.address][id(side.owner)] = side.owner
            messenger.attach(key, side.address, None)

    def _compile(self, table: StepTable, referenced: object) -> core.Program:
        assert isinstance(table, _ClusterTable)
        share = STAGING_BYTES // (_PIECES_A_PEER * len(table.receivers) or 1)
        return core.Program(
            *(self._rows, table.lane_ends, self._doorbell, (referenced, self._messenger)),
            self._messenger.address,
            max(share - share % _LEAST_OUTBOX, _LEAST_OUTBOX),
            table.sends_on_request,
        )

    def _move_bases(
        self, bases: Mapping[int | None, Mapping[int, int]], owners: Mapping[int, object]
    ) -> None:
        super()._move_bases(bases, owners)
        for key, planned in self._arrays.items():
            self._messenger.attach(key, bases[None][planned], None)

    def _plain_program(self) -> core.Program | None:
        return None if self._messenger.is_in_python else self._program

    def start(self) -> None:
        super().start()
        self._messenger.send_queued()

    def _drop_arrays(self) -> None:
        if not self._is_over():
            self._messenger.hold(self._program)
        while self._arrays:
            self._messenger.detach(self._arrays.popitem()[0])
        super()._drop_arrays()
