"""Turns operations into effects that land later, and records what they touch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from rmacore import toolkit
from rmacore.api import Counter, Form, Local, Reduction, Remote, Word
from rmacore.toolkit._memory import FetchOp, element_offsets, stored
from rmacore_sim._actors import Actor
from rmacore_sim._clocks import Stamp, Strand
from rmacore_sim._footprints import Transferred
from rmacore_sim._history import READ, WRITE, Access, Operation
from rmacore_sim._memory import Memory, changed_bytes, packed
from rmacore_sim._network import Cell, Flight, SimChannel
from rmacore_sim._sites import Site
from rmacore_sim._teams import SharedTeam

_FETCHES = {"add": "a fetch_add", "swap": "a swap", "cas": "a compare_swap"}


class SimIssuer:
    """The operations of one strand, from one line, in one team. None gives up the turn.

    To each rank a sender has two channels. Signals order the one for puts. The other is for what
    only a local flag or a flush completes: the reading of a source, and a get.
    """

    def __init__(
        self, team: SharedTeam, rank: int, strand: Strand, site: Site, sender: Hashable = None
    ) -> None:
        self._team, self._rank, self._strand, self._site = team, rank, strand, site
        self._sender = sender or strand
        self._member = team.members[rank]
        self._process = self._member.process
        self._network = self._process.scheduler.network

    def put(
        self,
        source: Local,
        target: Remote,
        signal: Counter | None,
        done: Counter | None,
        reduction: Reduction | None = None,
    ) -> None:
        """A put or, with ``reduction``, an accumulate."""
        name = f"an accumulate({reduction.op!r})" if reduction else "a put"
        memory, channel = self._team.memory(target), self._channel(target.rank)
        data, reading, time = packed(source), None, self._strand.step()
        if done is None:
            self._touch_now(source, READ, f"the reading of the source of {name}")
        else:
            local = self._channel(target.rank, local=True)
            components = local.component, channel.component
            self._touch(source, READ, f"the reading of the source of {name}", components, time)
            read_late = partial(self._read_late, source, data, name)
            reading = self._complete_locally(local, read_late, done, time)

        def land() -> None:
            place = memory.local(target)
            toolkit.copy(toolkit.local_bytes(data), place, reduction)
            memory.accept(place)
            memory.overwritten = True
            self._team.members[target.rank].process.wake()

        if data:
            kind = self._kind_of(reduction)
            components = channel.component, channel.component
            self._record(memory, Transferred(target), kind, name, components, time)
        may_land_early = memory.overwritten and not (channel.flights or reading)
        effect = land if data else _nothing
        flight = self._network.send(Flight(channel, effect, after=reading, nbytes=len(data)))
        if signal is not None:
            flight = self._send_signal(signal, 1)
        self._maybe_land_early(flight, may_land_early)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        memory = self._team.memory(source)
        fetch = partial(self._copy, memory.local(source), target, None)
        local = None if done is None else self._channel(source.rank, local=True)
        component = local.component if local else self._strand.component
        time = self._strand.step()
        if source.nbytes:
            self._record(memory, Transferred(source), READ, "a get", (component, component), time)
            self._touch(target, WRITE, "the filling of a get's out", (component, component), time)
        fetching = None
        if local and done is not None:
            if self._process.options.watches(target.nbytes) and not self._process.locate(target):
                fetch = partial(self._fill_late, memory.local(source), target, packed(target))
            fetching = self._complete_locally(local, fetch, done, time)
        else:
            fetch()
        if signal is not None:
            self._send_signal(signal, 1, fetching)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        self._touch_now(stored(source), READ, "the reading of the source of a copy")
        kind = self._kind_of(reduction)
        name = f"a reduction({reduction.op!r})" if reduction else "a copy"
        self._touch_now(stored(target), kind, name)
        self._copy(source, target, reduction)

    def signal(self, counter: Counter, amount: int) -> None:
        may_land_early = not self._channel(counter.rank).flights
        self._maybe_land_early(self._send_signal(counter, amount), may_land_early)

    def write_value(self, word: Word, value: int) -> None:
        memory, cell = self._team.memory(word), self._team.cell(word)
        channel = self._channel(word.rank)
        stamp = self._strand.stamp((channel.component,), self._process.clocks.tick())
        tests = self._process.word_tests if word.rank == self._rank else []

        def land() -> None:
            for test in tests:
                test()
            toolkit.atomic(memory.segment.address + word.offset, 8, "swap", value, 0)
            memory.accept(memory.local(_bytes_of(word, 8)))
            cell.arrive(value, channel, stamp)
            for test in tests:
                test()
            self._team.members[word.rank].process.wake()

        may_land_early = not channel.flights
        flight = self._network.send(Flight(channel, land, cell, is_signal=True))
        if word.rank == self._rank:
            self._network.land(flight)
        else:
            self._maybe_land_early(flight, may_land_early)

    def fetch(self, word: Word, width: int, op: FetchOp, operand: int, expected: int) -> int:
        return self.fetch_elements(_bytes_of(word, width), width, op, [operand], [expected])[0]

    def fetch_elements(
        self, target: Remote, width: int, op: FetchOp, operands: list[int], expected: list[int]
    ) -> list[int]:
        memory, own = self._team.memory(target), self._strand.component
        kind = self._kind("sum" if op == "add" else "swap", np.dtype(f"i{width}"))
        self._record(
            memory, Transferred(target), kind, _FETCHES[op], (own, own), self._strand.step()
        )
        words, address = words_of(target, width), memory.segment.address
        old = [
            toolkit.atomic(address + word.offset, width, op, operand, wanted)
            for word, operand, wanted in zip(words, operands, expected, strict=True)
        ]
        memory.accept(memory.local(target))
        # Order each atomic after the one before, since locks and tickets are built from them.
        cells = {self._team.cell(word): word for word in words}
        for cell in cells:
            cell.acquire(self._strand)
        stamp = self._strand.stamp()
        for cell, word in cells.items():
            cell.arrive(self.peek(word, width), None, stamp)
        return old

    def peek(self, place: Counter | Word, width: int = 8) -> int:
        """Reads the value without synchronising."""
        if isinstance(place, Counter):
            return self._team.cell(place).value
        address = self._team.memory(place).segment.address + place.offset
        return toolkit.atomic(address, width, "add", 0, 0)

    def read(self, place: Counter | Word, reader: Actor | None, count: int | None = None) -> int:
        cell, value = self._team.cell(place), self.peek(place)
        if value != cell.value:
            # Any kernel of the owner may have stored it through its address.
            for actor in self._team.members[place.rank].process.actors:
                cell.arrive(value, actor.strand, actor.strand.stamp())
        cell.acquire(self._strand, count)
        if reader:
            reader.interest[cell] = None
        return value

    def flush(self, rank: int | None) -> None:
        channels = {
            key: channel for key, channel in self._member.channels.items() if rank in (None, key[1])
        }
        self._network.drain(list(channels.values()))
        for key, channel in channels.items():
            sender, issued = key[0], self._process.clocks.now
            if isinstance(sender, Strand) and not sender.retired:
                # Cover only what the stream is known to have issued: the rest could come later.
                issued = self._strand.clock[sender.component]
            elif isinstance(sender, Strand) and self._strand is self._process.strand:
                self._process.clocks.give_back(self._member.channels.pop(key).component)
            self._strand.advance(channel.component, issued)

    def complete_here(self) -> None:
        """Completes what this strand has sent to its own rank."""
        channel = self._channel(self._rank)
        self._network.drain([channel])
        self._strand.advance(channel.component, self._process.clocks.now)

    def _channel(self, rank: int, local: bool = False) -> SimChannel:
        return self._member.channel((self._sender, rank, local))

    def _send_signal(self, counter: Counter, amount: int, after: Flight | None = None) -> Flight:
        cell, channel = self._team.cell(counter), self._channel(counter.rank)
        components = (channel.component, *([after.channel.component] if after else []))
        stamp = self._strand.stamp(components, self._process.clocks.tick())
        sender = self._strand, self._rank, bool(after)
        land = partial(self._raise, cell, counter.rank, amount, sender, stamp)
        return self._network.send(Flight(channel, land, cell, after, is_signal=True))

    def _complete_locally(
        self, channel: SimChannel, effect: Callable[[], None], done: Counter, time: int
    ) -> Flight:
        cell, stamp = self._team.cell(done), self._strand.stamp((channel.component,), time)

        def land() -> None:
            effect()
            self._raise(cell, self._rank, 1, channel, stamp)

        return self._network.send(Flight(channel, land, cell, is_signal=True))

    def _raise(self, cell: Cell, rank: int, amount: int, sender: object, stamp: Stamp) -> None:
        cell.arrive((cell.value + amount) % 2**64, sender, stamp)
        self._team.members[rank].process.wake()

    def _maybe_land_early(self, flight: Flight, allowed: bool) -> None:
        scheduler = self._process.scheduler
        if allowed and scheduler.eager and scheduler.random.random() < 0.5:
            self._network.land(flight)
            scheduler.landed_early = True

    def _read_late(self, source: Local, data: bytearray, name: str) -> None:
        if changed := changed_bytes(source, data):
            data[:] = packed(source)
            self._process.report_store_during(
                f"{changed} of a source that was changed before its local flag",
                Operation(name, self._strand.name, self._site),
            )

    def _fill_late(self, source: Local, target: Local, before: bytearray) -> None:
        changed = changed_bytes(target, before)
        # An earlier get of the same data into the same array is no store.
        if changed and packed(target) != packed(source):
            self._process.report_store_during(
                f"{changed} of a get's out that was changed before its local flag",
                Operation("a get", self._strand.name, self._site),
            )
        self._copy(source, target, None)

    def _copy(self, source: Local, target: Local, reduction: Reduction | None) -> None:
        if source.nbytes:
            toolkit.copy(source, target, reduction)
            self._process.accept(stored(target))

    def _kind_of(self, reduction: Reduction | None) -> Hashable:
        if reduction is None:
            return WRITE
        return self._kind(reduction.op, reduction.dtype, reduction._is_atomic)

    def _kind(self, op: str, dtype: np.dtype[Any], atomic: bool = True) -> Hashable:
        """Equal for updates that are atomic with each other. The rest must be from one sender."""
        family = "i" if dtype.kind == "u" and op not in ("min", "max") else dtype.kind
        atomic = atomic and dtype.itemsize >= 4 and not (op == "prod" and dtype.itemsize > 8)
        return op, family, dtype.itemsize, None if atomic else self._strand

    def _touch_now(self, side: Local, kind: Hashable, name: str) -> None:
        own = self._strand.component
        self._touch(side, kind, name, (own, own), self._strand.step())

    def _touch(
        self, side: Local, kind: Hashable, name: str, components: tuple[int, int], time: int
    ) -> None:
        """Records an access to this rank's memory, if that lies in a window."""
        if side.nbytes and (memory := self._process.locate(side)):
            footprint = Transferred(side, side.address - memory.segment.address)
            self._record(memory, footprint, kind, name, components, time)

    def _record(
        self,
        memory: Memory,
        footprint: Transferred,
        kind: Hashable,
        name: str,
        components: tuple[int, int],
        time: int,
    ) -> None:
        operation = Operation(name, self._strand.name, self._site)
        access = Access(operation, footprint, kind, components, time)
        self._process.record(memory, access, self._strand)


def words_of(place: Remote, width: int) -> list[Word]:
    """Each element, in order."""
    offsets = [place.form.low] if place.form.nbytes == width else element_offsets(place, width)
    return [Word(place.segment, place.rank, int(offset)) for offset in offsets]


MakeIssuer = Callable[[Strand, Site, Hashable], SimIssuer]
"""Gives the issuer of a strand at a line. A sender other than None shares its channels."""


def _bytes_of(word: Word, width: int) -> Remote:
    return Remote(Form.run(width, word.offset), word.segment, word.rank)


def _nothing() -> None:
    pass
