"""A schedule as phases, each of them waits, then transfers, then signals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rmacore import api, toolkit
from rmacore.toolkit._common import unrolled
from rmacore_device import _counters, _transfers
from rmacore_device._cuda_stream import COMPARISONS, PinnedWord, WordTest
from rmacore_device._gpu import Launch
from rmacore_device._heap import Piece
from rmacore_device._mirrors import Mirrors
from rmacore_device._movers import Mover, on_gpu
from rmacore_device._rank import RankContext
from rmacore_device._transfers import GpuTransfer

# The largest group that steps are merged into. Each is checked against the whole group.
_MOST_CHECKED = 64


class Count(NamedTuple):
    """In run ``r``, the sum of ``terms`` words of a counter must reach ``reach + period * r``."""

    first: PinnedWord
    terms: int
    reach: int
    period: int
    peer: int

    def wanted(self, run: int) -> int:
        return self.reach + self.period * run

    def test(self, run: int) -> WordTest:
        geq = COMPARISONS["geq"]
        return WordTest(self.first.address, self.terms, _counters.STEP, geq, self.wanted(run))

    def seen(self) -> int:
        return _counters.total(self.first, self.terms)


@dataclass
class Phase:
    waits: list[Count] = field(default_factory=list)
    groups: list[list[GpuTransfer]] = field(default_factory=list)
    """Each is one launch: independent copies, or a single reduction or cast."""
    signals: list[int] = field(default_factory=list)

    def add(self, transfers: Sequence[GpuTransfer]) -> None:
        """Adds transfers of which no copy depends on another. Reductions keep their order."""
        if copies := [each for each in transfers if each.is_copy]:
            self.groups.append(copies)
        self.groups += [[each] for each in transfers if each.cast]
        for each in transfers:
            if each.reduction:
                self.groups += [[one_pass] for one_pass in _transfers.repeatable(each)]


def phases_of(rank: RankContext, steps: Sequence[api.Step]) -> list[Phase]:
    """The steps, in the order listed. A signal is put off until the next wait."""
    counters = rank.counters
    phases = [Phase()]
    for step in unrolled(steps):
        phase = phases[-1]
        if isinstance(step, api.Await):
            if phase.groups or phase.signals:
                phases.append(Phase())
            first = counters.word(step.counter)
            phases[-1].waits.append(
                Count(first, counters.terms, step.reach, step.period, step.peer)
            )
        elif isinstance(step, api.Signal):
            phase.signals.append(counters.signal_address(step.counter))
        elif isinstance(step, api.Put):
            _append(phase, GpuTransfer(step.source, rank.segments.local(step.target)))
            if step.signal:
                phase.signals.append(counters.signal_address(step.signal))
        else:
            _append(phase, GpuTransfer(step.source, step.target, step.reduction))
    return phases


def _append(phase: Phase, transfer: GpuTransfer) -> None:
    if not transfer.source.nbytes:
        return
    group = phase.groups[-1] if phase.groups else []
    if 0 < len(group) < _MOST_CHECKED and all(_independent(transfer, each) for each in group):
        group.append(transfer)
    else:
        phase.add([transfer])


def _independent(one: GpuTransfer, other: GpuTransfer) -> bool:
    if not (one.is_copy and other.is_copy):
        return False
    pairs = (one.target, other.target), (one.target, other.source), (one.source, other.target)
    return all(
        a.address + a.form.high <= b.address + b.form.low
        or b.address + b.form.high <= a.address + a.form.low
        for a, b in pairs
    )


def load(
    rank: RankContext, phases: Sequence[Phase], mirrors: Mirrors, mover: Mover
) -> tuple[list[list[Launch]], Piece]:
    """Each phase's launches, and the GPU memory in which their forms and tables now are."""

    def parts(each: GpuTransfer) -> list[GpuTransfer]:
        source, target = mirrors.of(each.source), mirrors.of(each.target)
        return _transfers.parts(each._replace(source=source, target=target))

    shaped = [
        [[part for each in group for part in parts(each)] for group in phase.groups]
        for phase in phases
    ]
    transfers = [each for groups in shaped for group in groups for each in group]
    forms = list(dict.fromkeys(side.form for each in transfers for side in each[:2]))
    casts = list(dict.fromkeys(each.cast for each in transfers if each.cast))
    constants = [*(form.code for form in forms), *(cast.table.view(np.int64) for cast in casts)]
    code_bytes = sum(words.nbytes for words in constants)
    piece = rank.gpu.memory.take(code_bytes + 8 * _transfers.TRANSFER_WORDS * len(transfers))
    *places, address = accumulate((words.nbytes for words in constants), initial=piece.address)
    codes = dict(zip(forms, places, strict=False))
    cast_tables = dict(zip(casts, places[len(forms) :], strict=True))
    tables: list[int] = []

    def launch(group: list[GpuTransfer]) -> Launch:
        if len(group) == 1:
            cast = group[0].cast
            return _transfers.single(group[0], codes.__getitem__, cast_tables[cast] if cast else 0)
        batch, table = _transfers.batch(group, codes, address + 8 * len(tables))
        tables.extend(table)
        return batch

    launches = [[launch(group) for group in groups] for groups in shaped]
    words = np.concatenate([*constants, np.array(tables, np.int64)])
    mover.move(toolkit.local_bytes(words), on_gpu(piece, words.nbytes))
    return launches, piece
