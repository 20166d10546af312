"""The executor of ``plan_blocks``: one rank's actions and local moves, written as steps."""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rmacore._memory.forms import Form, Int64s
from rmacore._planners.blocks.actions import Action
from rmacore._planners.blocks.landing import Landing
from rmacore._planners.blocks.routing import Slots
from rmacore._planners.blocks.shuffle import Rotation, Slide
from rmacore._plans.blocks_arguments import Column
from rmacore.api import Await, Copy, Counter, Local, Put, Remote, Repeat, Signal, Step

# A step, and what a repeat adds to its source and target (or to the count that it awaits).
_Advancing: TypeAlias = tuple[Await | Signal | Put | Copy, tuple[int, int]]

_SHORT_LIST = 16


class PairCounters(NamedTuple):
    """The counters of one sender and one receiver."""

    ready: Counter
    """On the sender: the rounds for which the receiver has had room."""
    arrived: Counter
    """On the receiver: the puts that are complete."""


class SendSetup(NamedTuple):
    """How this rank sends to another."""

    counters: PairCounters
    slots: Slots
    targets: Sequence[Remote]
    places: Sequence[tuple[int, int]]
    """As in ``Landing``: positions in ``targets``."""


def lay_out(columns: Sequence[Column], slots: Slots) -> list[Local]:
    """Each array's blocks at ``slots``. Arrays that are laid out alike share one form."""
    runs = _few_runs(slots)
    known: dict[tuple[int, bytes], Form] = {}
    places = []
    for column in columns:
        block, stride = column.block, column.array.strides[0]
        if (key := (stride, block.code.tobytes())) not in known:
            if runs and block.is_run and block.nbytes == stride:
                firsts, lengths = runs
                known[key] = Form.from_runs(
                    _offsets(firsts, stride) + block.offset, lengths * stride
                )
            else:
                known[key] = _placed(block, stride, slots)
        places.append(column.over(known[key]))
    return places


def _few_runs(slots: Slots) -> tuple[Slots, Int64s] | None:
    """The first slot and the length of each run of adjacent ones, if the runs are long."""
    breaks = slots[1:] - slots[:-1] != 1
    if 4 * (np.count_nonzero(breaks) + 1) > slots.size:
        return None
    bounds = np.concatenate([[0], np.flatnonzero(breaks) + 1, [slots.size]])
    return slots[bounds[:-1]], bounds[1:] - bounds[:-1]


def _placed(block: Form, stride: int, slots: Slots) -> Form:
    """``block.placed(slots * stride)``, which is slow to find that a long list has no pattern."""
    head = slots[:_SHORT_LIST]
    if slots.size < _SHORT_LIST or len(set(np.diff(head).tolist())) == 1:
        return block.placed(_offsets(slots, stride))
    ends = int(slots.min()) * stride, int(slots.max()) * stride
    loops = (_offsets(slots, stride), *block.loops)
    low, high = block.low + min(ends), block.high + max(ends)
    return Form(block.offset, loops, block.body, block.nbytes * slots.size, low, high)


def _offsets(slots: Slots, stride: int) -> Int64s:
    offsets: Int64s = np.multiply(slots, stride, dtype=np.int64)
    return offsets


class StepWriter:
    """Writes a rank's steps. Positions and counts are in blocks."""

    def __init__(self, columns: Sequence[Column], stage: Sequence[Local]) -> None:
        """``stage`` is each array's part of scratch."""
        self.steps: list[Step] = []
        self.copied_bytes = 0
        self._columns = columns
        self._stage = stage
        self._sizes = [column.block.nbytes for column in columns]
        self._forms: set[Form] = set()

    @property
    def index_bytes(self) -> int:
        """The size of the lists of slots that the steps refer to."""
        return sum(form.code.nbytes for form in self._forms)

    def exchange(
        self,
        actions: Sequence[Action],
        landing: Landing,
        outgoing: Mapping[int, SendSetup],
        incoming: Mapping[int, PairCounters],
    ) -> None:
        """Writes the rounds. Counters only grow, so runs need no barrier between them."""
        rounds_to, rounds_from = Tally[int](), Tally[int]()
        for times, sends, receives in actions:
            rounds_to.update(dict.fromkeys(sends, times))
            rounds_from.update(dict.fromkeys(receives, times))
        sources = {peer: lay_out(self._columns, setup.slots) for peer, setup in outgoing.items()}
        places = {peer: iter(setup.places) for peer, setup in outgoing.items()}
        homes = lay_out(self._columns, landing.drained)
        puts = len(self._columns)

        done_to, done_from, sent, drained = Tally[int](), Tally[int](), Tally[int](), 0
        for (times, sends, receives), (top, draining) in zip(actions, landing.drains, strict=True):
            body: list[_Advancing] = [(Signal(incoming[peer].ready), (0, 0)) for peer in receives]
            for peer, count in sends.items():
                counters, _, targets, _ = outgoing[peer]
                body.append(
                    (Await(counters.ready, done_to[peer] + 1, rounds_to[peer], peer), (1, 0))
                )
                source = _Walk(sources[peer], sent[peer], count)
                target = _Walk(targets, *next(places[peer]))
                body += self._transfers(source, target, count, counters.arrived)
                done_to[peer] += times
                sent[peer] += times * count
            for peer in receives:
                reach, period = puts * (done_from[peer] + 1), puts * rounds_from[peer]
                body.append((Await(incoming[peer].arrived, reach, period, peer), (puts, 0)))
                done_from[peer] += times
            stage, home = _Walk(self._stage, top), _Walk(homes, drained, draining)
            body += self._transfers(stage, home, draining)
            drained += times * draining
            self._repeat(times, body)

    def slide(self, slide: Slide, base: int, width: int) -> None:
        """Writes a slide, which uses ``width`` blocks of scratch, from ``base``."""
        sources, targets = (lay_out(self._columns, slots) for slots in slide)
        total = slide.sources.size
        if slide.sources[0] > slide.targets[-1] or slide.targets[0] > slide.sources[-1]:
            self._copy(_Walk(sources, 0), _Walk(targets, 0), total)
            return
        times, rest = divmod(total, width)
        if slide.sources[0] > slide.targets[0]:
            batches = (times, 0, width, width), (1, total - rest, 0, rest)
        else:
            batches = (times, total - width, -width, width), (1, 0, 0, rest)
        stage = _Walk(self._stage, base)
        for repeats, start, advance, count in batches:
            gather = self._transfers(_Walk(sources, start, advance), stage, count)
            scatter = self._transfers(stage, _Walk(targets, start, advance), count)
            self._repeat(repeats, [*gather, *scatter])

    def rotate(self, rotation: Rotation, base: int) -> None:
        """Writes a rotation, which uses ``rotation.width`` blocks of scratch, from ``base``."""
        slots, width, turn = rotation
        chain, stage, last = lay_out(self._columns, slots), self._stage, slots.size - width
        times, rest = divmod(last, width)
        self._copy(_Walk(chain, 0), _Walk(stage, base), width)
        ahead, behind = _Walk(chain, width, width), _Walk(chain, 0, width)
        self._repeat(times, list(self._transfers(ahead, behind, width)))
        self._copy(_Walk(chain, slots.size - rest), _Walk(chain, last - rest), rest)
        self._copy(_Walk(stage, base + turn), _Walk(chain, last), width - turn)
        self._copy(_Walk(stage, base), _Walk(chain, slots.size - turn), turn)

    def unload(self, slots: Slots) -> None:
        """Copies the blocks at the bottom of scratch to ``slots``."""
        self._copy(_Walk(self._stage, 0), _Walk(lay_out(self._columns, slots), 0), slots.size)

    def _copy(self, source: _Walk, target: _Walk, count: int) -> None:
        self._repeat(1, list(self._transfers(source, target, count)))

    def _transfers(
        self, source: _Walk, target: _Walk, count: int, signal: Counter | None = None
    ) -> Iterator[_Advancing]:
        """One step for each array: a put if there is a ``signal``, else a copy."""
        if not count:
            return
        for size, out_of, into in zip(self._sizes, source.places, target.places, strict=True):
            self._forms.update((out_of.form, into.form))
            out_of = out_of.cut(source.start * size, count * size)
            into = into.cut(target.start * size, count * size)
            step = Put(out_of, into, signal) if isinstance(into, Remote) else Copy(out_of, into)
            yield step, (source.advance * size, target.advance * size)

    def _repeat(self, times: int, body: Sequence[_Advancing]) -> None:
        if not times or not body:
            return
        steps, advances = zip(*body, strict=True)
        transfers = (step for step in steps if isinstance(step, Put | Copy))
        self.copied_bytes += times * sum(step.source.nbytes for step in transfers)
        self.steps += steps if times == 1 else [Repeat(times, steps, advances)]


class _Walk(NamedTuple):
    """A position in the same list of blocks of every array, and what a repeat adds to it."""

    places: Sequence[Any]
    """Each a ``Local`` or, as the target of a put, a ``Remote``."""
    start: int
    advance: int = 0
