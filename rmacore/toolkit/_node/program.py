"""Steps on mapped memory, compiled to a table that the native engine runs in one call."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np

from rmacore import api
from rmacore._errors import FailedRead
from rmacore._native import core
from rmacore.api import Await, ClosedError, Copy, Counter, Local, Reduction, Repeat, Signal, Step
from rmacore.toolkit._memory import transfer_arguments
from rmacore.toolkit._node.packing import Alternate
from rmacore.toolkit._node.segments import reach
from rmacore.toolkit._node.sharing import Read, Share
from rmacore.toolkit._schedule.executor import ServedRun
from rmacore.toolkit._schedule.lowering import Lowered

# A row is a Step of _native/engine/program.h.
_AWAIT, _COPY, _SHARE, _STEAL, _READ, _REPEAT, _ALTERNATE = range(7)
_ROW_WORDS, _TARGET_WORD, _SOURCE_WORD, _REDUCTION_WORD = 16, 6, 9, 13
_CACHED_COPY, _STREAMED_COPY = -1, -2
_NO_TRANSFER = (0,) * 8
# Added to a counter, it leaves it below every count, since counters are compared cyclically.
_WITHDRAWN = -(2**62) % 2**64

_MappedStep = Step | Share | Read | Alternate


class MappedMemory(Protocol):
    """What a program needs of a transport, beyond the API."""

    memory_owner: Any

    def mapped(self, segment: api.Segment, rank: int) -> int | None: ...
    def counter_word(self, counter: Counter) -> api.Word: ...
    def doorbell(self, rank: int) -> int: ...


class StepTable:
    """The rows of a program, lane after lane."""

    def __init__(self, transport: MappedMemory, steps: Iterable[_MappedStep]) -> None:
        self._transport = transport
        self.rows: list[tuple[int, ...]] = []
        self.lane_ends: list[int] = []
        self.awaited: dict[int, int] = {}
        """The rank that a row waits for, or reads from."""
        self.referenced: dict[int, Any] = {id(transport.memory_owner): transport.memory_owner}
        self.owners: dict[int, Any] = defaultdict(dict)
        """What keeps the memory at each base address of this process valid."""
        lanes = defaultdict(list)
        for step in steps:
            if not isinstance(step, Repeat) or (step.times and step.steps):
                lanes[step.lane].append(step)
        for lane in lanes.values():
            for step in lane:
                self.add(step)
            self.end_lane()

    def end_lane(self) -> None:
        self.lane_ends.append(len(self.rows))

    def add(self, step: _MappedStep, advances: tuple[int, int] = (0, 0)) -> None:
        if isinstance(step, Await):
            self.awaited[len(self.rows)] = step.peer
            self._row(_AWAIT, step.counter, step.reach, step.period, advances=advances)
        elif isinstance(step, Signal):
            self._row(_COPY, step.counter)
        elif isinstance(step, Repeat):
            for repeated in zip(step.steps, step.advances, strict=True):
                self.add(*repeated)
            self._row(_REPEAT, None, step.times, len(step.steps))
        elif isinstance(step, Share):
            kind, rows = _STEAL if step.only_if_idle else _SHARE, len(step.copies)
            self._row(kind, step.counter, step.piece_bytes, step.pieces, rows, ring=step.peer)
            for source, target in step.copies:
                self._row(_COPY, None, transfer=self.transfer(source, target))
        elif isinstance(step, Read):
            process, source = step.readable.process, step.readable.source
            self.awaited[len(self.rows)] = step.leg.peer
            self._row(_READ, None, process, transfer=self.transfer(source, step.leg.here))
        elif isinstance(step, Alternate):
            transfer = self.transfer(step.source, step.target)
            self._row(_ALTERNATE, step.signal, transfer=transfer, advances=step.shifts)
        elif isinstance(step, Copy):
            transfer = self.transfer(step.source, step.target, step.reduction)
            self._row(_COPY, None, transfer=transfer, advances=advances)
        elif isinstance(step, api.Put):
            transfer = self.transfer(step.source, reach(step.target))
            self._row(_COPY, step.signal, transfer=transfer, advances=advances)
        else:
            raise TypeError(f"{step!r} is no step of a schedule")

    def _row(
        self,
        kind: int,
        counter: Counter | None,
        reach: int = 0,
        period: int = 0,
        rows: int = 0,
        *,
        ring: int | None = None,
        transfer: tuple[int, ...] = _NO_TRANSFER,
        advances: tuple[int, int] = (0, 0),
    ) -> None:
        address = doorbell = 0
        if counter is not None:
            segment, rank, offset = self._transport.counter_word(counter)
            address = (self._transport.mapped(segment, rank) or 0) + offset
            doorbell = self._transport.doorbell(counter.rank if ring is None else ring)
        self.rows.append((kind, address, doorbell, reach, period, rows, *transfer, *advances))

    def transfer(
        self, source: Local, target: Local, reduction: Reduction | None = None
    ) -> tuple[int, ...]:
        for side in source, target:
            self.referenced[id(side.form.code)] = side.form.code
            self.owners[side.address][id(side.owner)] = side.owner
        words = transfer_arguments(source, target, reduction)
        return tuple(core.address_of(w) if isinstance(w, np.ndarray) else w for w in words)


class NativeRun(ServedRun):
    _table_type = StepTable

    def __init__(
        self,
        transport: api.Transport,
        name: str,
        steps: Iterable[_MappedStep],
        lowered: Lowered | None = None,
        readers: Sequence[Counter] = (),
    ) -> None:
        super().__init__(transport, name, lowered)
        self._readers = readers
        memory = cast(MappedMemory, transport)
        table = self._table_type(memory, steps)
        self._peers = table.awaited
        self._doorbell = memory.doorbell(transport.rank)
        self._rows = np.array(table.rows, np.int64)
        self._owners = table.owners
        self._base_words: dict[int | None, list[tuple[int, int]]] | None = None
        referenced = list(table.referenced.values()), self._owners
        self._program = self._compile(table, referenced)
        self._closed = False

    def _compile(self, table: StepTable, referenced: object) -> core.Program:
        return core.Program(self._rows, table.lane_ends, self._doorbell, referenced)

    def _plain_program(self) -> core.Program | None:
        """The program, if starting and waiting for it is all that a run takes."""
        return self._program

    def numbered_buffers(self, count: int) -> core.Buffers:
        """What points the steps at other memory, if they name buffer ``n`` by address ``n + 1``."""
        return core.Buffers(self._rows, count)

    def refer_to(self, owner: object) -> None:
        """Keeps ``owner`` with the program, which unfinished sends keep once the run is closed."""
        self._owners[0] = owner

    def keep_targets_cached(self) -> None:
        """Makes copies leave their targets in the cache, however large those are."""
        reductions = self._rows.reshape(-1, _ROW_WORDS)[:, _REDUCTION_WORD]
        reductions[reductions == 0] = _CACHED_COPY

    def stream_into(self, bases: Sequence[int]) -> None:
        """Makes copies to the arrays at these addresses bypass the cache, however small each is."""
        rows = self._rows.reshape(-1, _ROW_WORDS)
        copies = (rows[:, 0] == _COPY) & (rows[:, _REDUCTION_WORD] == 0)
        rows[copies & np.isin(rows[:, _TARGET_WORD], bases), _REDUCTION_WORD] = _STREAMED_COPY

    def _reached_ranks(self) -> set[int]:
        """The peers whose arrays its steps may touch, or whose steps may touch this rank's."""
        return {*self._peers.values()} - {self._transport.rank}

    def _is_read_by_peers(self) -> bool:
        return bool(self._readers)

    def _move_bases(
        self, bases: Mapping[int | None, Mapping[int, int]], owners: Mapping[int, object]
    ) -> None:
        """Replaces base addresses between runs, and their owners, by the addresses planned.

        ``bases`` has those of this process under None, and those that are read under their rank.
        """
        words = self._rows.reshape(-1).data
        if self._base_words is None:
            self._base_words = defaultdict(list)
            for row, first in enumerate(range(0, len(words), _ROW_WORDS)):
                process = self._peers[row] if words[first] == _READ else None
                for whose, word in (None, first + _TARGET_WORD), (process, first + _SOURCE_WORD):
                    if words[word]:
                        self._base_words[whose].append((word, words[word]))
        for whose, uses in self._base_words.items():
            moved = bases[whose]
            for word, planned in uses:
                words[word] = moved.get(planned, planned)
        self._owners.update(owners)

    def start(self) -> None:
        self._program.start()

    def advance(self) -> bool:
        return self._wait(0)

    def run(self, timeout: float) -> None:
        began = time.monotonic()
        if not self._program.run(timeout):
            self._finish_slowly(timeout, began)

    def finish(self, timeout: float) -> None:
        began = time.monotonic()
        if not self._program.wait(timeout):
            self._finish_slowly(timeout, began)

    def moved(self) -> int:
        return self._program.moved()

    def _awaited_ranks(self) -> list[int]:
        return [self._peers[row] for row in self._program.blocked()]

    def _is_over(self) -> bool:
        return self._program.is_done()

    def _drop_arrays(self) -> None:
        self._program = core.Program(np.empty(0, np.int64), [], self._doorbell, None)
        self._owners = {}

    def close(self, abandoned: bool) -> None:
        self._closed = True
        self._program.stop()
        if abandoned and not self._is_over():
            for ready in self._readers:
                self._transport.signal(ready, _WITHDRAWN)
        self._drop_arrays()
        super().close(abandoned)

    def _wait(self, seconds: float) -> bool:
        if self._program.wait(seconds):
            return True
        if (row := self._program.failed_row()) is not None:
            self._transport.progress(0)  # It says so if the peer has died.
            peer = self._peers[row]
            raise FailedRead(
                f"rank {self._transport.rank} cannot read the source of rank {peer} in {self}: "
                "that rank has ended, or freed the array's memory during the run",
                peer,
            )
        return False

    def _finish_slowly(self, timeout: float, began: float) -> None:
        def left() -> float:
            return max(began + timeout - time.monotonic(), 0)

        if not self._transport.block(lambda: self._wait(left()), left(), self):
            raise self._expired(timeout)
        if self._closed:
            raise ClosedError(f"{self} was closed during the wait for it")
