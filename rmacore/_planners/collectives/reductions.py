"""Allreduce and scan.

An allreduce deals the array out to strips. Each strip is folded up a tree of its own and spread
back down it, and the trees put their work on different ranks. On one node that is a reduce-scatter
and then an allgather. Between nodes, only partial results and the result travel.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rmacore._planners.collectives.steps import (
    LARGEST_CHUNK,
    LARGEST_MESSAGE,
    CollectivePlan,
    Operand,
    Pipeline,
    Position,
    Strip,
    length,
    strip,
    strips,
)

RUN = 64
"""So many operands are folded left to right, and then those results in the same way."""
# A shorter strip costs more in signals than it gains by sharing the work.
_LEAST_STRIP = 4 << 10
# A partial result passes through so many ranks of a run: few, unless a pipeline hides the delay.
_FEW_HOPS, _BYTES_A_HOP = 8, 256 << 10
_DEPTH = 2


class Folding(NamedTuple):
    """An array to reduce, by the numbers of its buffers and reductions."""

    nbytes: int
    source: int
    target: int
    reduction: int
    commutes: bool
    """Whether two operands give the same bits in either order."""
    divide: tuple[int, int] | None = None
    """For a mean, the buffer of divisors and the reduction that divides."""


class _Role(NamedTuple):
    """This rank's part in one level of a strip's tree."""

    folder: int
    holders: Sequence[int]
    """The ranks whose operands the folder takes, in order, this one included."""
    before: int | None
    """The folder whose partial result comes first."""
    after: int | None
    """The folder that goes on from this one's."""


class _Trees:
    """The order of folding, as the ranks that fold each strip.

    Level 0 has an operand for each rank, and each further level one for each run of the level
    below. A run is cut into stretches, mostly by node, which are folded one after another.
    """

    def __init__(self, ranks: Sequence[int], nodes: Sequence[int], hops: int) -> None:
        self._ranks = ranks
        self.levels: list[list[list[range]]] = []
        places = [nodes[rank] for rank in ranks]
        while len(places) > 1:
            runs = [range(at, min(at + RUN, len(places))) for at in range(0, len(places), RUN)]
            self.levels.append([_stretches(run, places, hops) for run in runs])
            places = [places[run[-1]] for run in runs]
        self.longest = max(len(each) for runs in self.levels for run in runs for each in run)

    def roles(self, index: int, number: int) -> Iterator[_Role]:
        """Of the ``index``-th rank in a strip, from level 0 up, while it holds an operand."""
        for level, runs in enumerate(self.levels):
            run = runs[index // RUN]
            at = next(at for at, stretch in enumerate(run) if index in stretch)
            before = self._folder(level, run[at - 1], number) if at else None
            after = self._folder(level, run[at + 1], number) if at + 1 < len(run) else None
            folds = index == run[at][number % len(run[at])]
            holders = [self._holder(level, each, number) for each in run[at]] if folds else []
            yield _Role(self._folder(level, run[at], number), holders, before, after)
            if not folds or after is not None:
                return
            index //= RUN

    def _folder(self, level: int, stretch: range, number: int) -> int:
        return self._holder(level, stretch[number % len(stretch)], number)

    def _holder(self, level: int, index: int, number: int) -> int:
        if not level:
            return self._ranks[index]
        return self._folder(level - 1, self.levels[level - 1][index][-1], number)


def _stretches(run: range, nodes: Sequence[int], hops: int) -> list[range]:
    """Cuts a run where the node changes, into at most ``hops`` stretches."""
    starts = [at for at in run if at == run.start or nodes[at] != nodes[at - 1]]
    starts = starts[:: -(-len(starts) // hops)]
    return [range(*ends) for ends in itertools.pairwise([*starts, run.stop])]


def add_allreduce(
    plan: CollectivePlan,
    rank: int,
    nodes: Sequence[int],
    array: Folding,
    any_order: bool = False,
    mapped: bool = False,
) -> None:
    """Adds the steps of an allreduce. The target may be the source.

    ``nodes`` has each rank's node. With ``any_order``, for exact arithmetic, a node's ranks are
    folded together even where they are not consecutive. Ranks that are all ``mapped`` read each
    result where it was folded, which moves half as many cache lines between cores.
    """
    if len(nodes) == 1:
        _add_copy(plan, array)
        return
    ranks: Sequence[int] = range(len(nodes))
    largest = LARGEST_CHUNK
    if any_order:
        ranks = sorted(ranks, key=nodes.__getitem__)
    # Ranks that are nodes to themselves have no traffic to save, and all should work at once.
    if len(nodes) <= RUN and len(set(nodes)) == len(nodes):
        nodes, largest = [0] * len(nodes), LARGEST_MESSAGE
    trees = _Trees(ranks, nodes, max(array.nbytes // _BYTES_A_HOP, _FEW_HOPS))
    count = min(trees.longest, max(array.nbytes // _LEAST_STRIP, 1))
    # In a flat tree, each result is spread while it is still in the cache. In a deep one that
    # would leave a single chunk on its way, so all are folded first.
    if flat := trees.longest == len(nodes):
        up = down = Pipeline(plan, 1)
        # The others' operands of one strip, and the results of the rest; or all the results.
        slots = max(trees.longest - 1 + count - 1, count) + (not array.commutes)
        parts = strips(array.nbytes, count, slots, chunks=1, largest=largest)
    else:
        up, down = Pipeline(plan, _DEPTH), Pipeline(plan, _DEPTH)
        slots = _DEPTH * len(trees.levels) * (2 * count + trees.longest)
        parts = strips(array.nbytes, count, slots)
    index = ranks.index(rank)
    roles = [list(trees.roles(index, number)) for number in range(len(parts))]
    levels = [
        [(part, own[level]) for part, own in zip(parts, roles, strict=True) if level < len(own)]
        for level in range(len(trees.levels))
    ]
    totals = _fold_up(up, rank, levels, array)
    if flat and mapped:
        _lend_totals(up, rank, levels[0], totals, array.target)
    else:
        for part, total in totals.items():
            up.move(part, total, array.target)
        if not flat:
            up.end()
        _spread_down(down, rank, levels, array.target)
    down.end()


def _fold_up(
    pipeline: Pipeline, rank: int, levels: Sequence[Sequence[tuple[Strip, _Role]]], array: Folding
) -> dict[Strip, Operand]:
    """Returns the strips whose results end on this rank."""
    held: dict[Strip, Operand] = {part: array.source for part, _ in levels[0]}
    for level in levels:
        for part, role in level:
            if role.folder != rank:
                pipeline.send(part, held.pop(part), role.folder)
        for part, role in level:
            if role.folder == rank:
                ranks = [*([] if role.before is None else [role.before]), *role.holders]
                held[part] = _fold(pipeline, part, rank, ranks, held[part], array)
                if role.after is not None:
                    pipeline.send(part, held.pop(part), role.after)
    if array.divide:
        for part, total in held.items():
            pipeline.move(part, array.divide[0], total, array.divide[1])
    return held


def _lend_totals(
    pipeline: Pipeline,
    rank: int,
    roles: Sequence[tuple[Strip, _Role]],
    totals: dict[Strip, Operand],
    target: int,
) -> None:
    for part, role in roles:
        if role.folder == rank:
            total = totals[part]
            assert isinstance(total, Position)
            for peer in role.holders:
                if peer != rank:
                    pipeline.lend(part, total, peer)
            pipeline.move(part, total, target)
    for part, role in roles:
        if role.folder != rank:
            pipeline.copy_lent(part, role.folder, target)


def _fold(
    pipeline: Pipeline, part: Strip, rank: int, ranks: list[int], own: Operand, array: Folding
) -> Operand:
    """Folds the operands of ``ranks`` into the slot of the first."""
    if ranks == [rank]:
        return own
    if ranks[0] == rank and array.commutes:
        ranks[:2] = ranks[1], rank
    if ranks[0] != rank:
        total = pipeline.receive(part, ranks[0])
    elif isinstance(own, Position):
        total = own
    else:
        pipeline.move(part, own, total := pipeline.spare(part))
    for peer in ranks[1:]:
        operand = own if peer == rank else pipeline.receive(part, peer)
        pipeline.move(part, operand, total, array.reduction)
    return total


def _spread_down(
    pipeline: Pipeline, rank: int, levels: Sequence[Sequence[tuple[Strip, _Role]]], target: int
) -> None:
    for level in reversed(levels):
        for part, role in level:
            if role.folder == rank:
                if role.after is not None:
                    pipeline.move(part, pipeline.receive(part, role.after), target)
                for peer in role.before, *role.holders:
                    if peer is not None and peer != rank:
                        pipeline.send(part, target, peer)
        for part, role in level:
            if role.folder != rank:
                pipeline.move(part, pipeline.receive(part, role.folder), target)


def _add_copy(plan: CollectivePlan, array: Folding) -> None:
    if array.nbytes:
        pipeline = Pipeline(plan, 1)
        pipeline.move(strip(array.nbytes, 1), array.source, array.target)
        pipeline.end()


def add_mapped_allreduce(
    plan: CollectivePlan, rank: int, size: int, arrays: Sequence[Folding]
) -> None:
    """Adds an allreduce among at most ``RUN`` ranks that can all reach each other's arrays.

    Rank ``r``'s buffers have the numbers ``source + r`` and ``target + r``. Each rank folds one
    strip into rank 0's target, and copies it from there to the others.
    """
    peers = [(rank + distance) % size for distance in range(1, size)]
    plan.meet(peers)
    for turn, array in enumerate(arrays):
        # Short arrays have few strips, so the ranks take turns at the first.
        parts, number = strips(array.nbytes, size, 1, chunks=1), (rank + turn) % size
        for at, part in enumerate(parts):
            for peer in peers if at == number else [(at - turn) % size]:
                plan.sent[peer] += length(part)
                plan.received[peer] += length(part)
        if number >= len(parts):
            continue
        pipeline, part = Pipeline(plan, 1), parts[number]
        for peer in range(size):
            pipeline.move(
                part, array.source + peer, array.target, array.reduction if peer else None
            )
        if array.divide:
            pipeline.move(part, array.divide[0], array.target, array.divide[1])
        for peer in range(1, size):
            pipeline.move(part, array.target, array.target + peer)
        pipeline.end()
    plan.meet(peers)


def add_scan(plan: CollectivePlan, rank: int, size: int, array: Folding, exclusive: bool) -> None:
    """Adds the steps of a scan. If ``exclusive``, rank 0's target is left alone.

    It is a chain where that is short or a pipeline hides its length, else recursive doubling.
    """
    if not array.nbytes:
        return
    pipeline = Pipeline(plan, _DEPTH)
    part = strip(array.nbytes, _DEPTH * (size.bit_length() + 2))
    total: Operand = array.source
    if size <= max(part.rounds, _FEW_HOPS):
        if rank:
            total = pipeline.receive(part, rank - 1)
            if exclusive:
                pipeline.move(part, total, array.target)
            pipeline.move(part, array.source, total, array.reduction)
        if rank + 1 < size:
            pipeline.send(part, total, rank + 1)
    else:
        for distance in (1 << bit for bit in range((size - 1).bit_length())):
            if rank + distance < size:
                pipeline.send(part, total, rank + distance)
            if rank >= distance:
                own, total = total, pipeline.receive(part, rank - distance)
                pipeline.move(part, own, total, array.reduction)
        if exclusive and rank + 1 < size:
            pipeline.send(part, total, rank + 1)
        if exclusive and rank:
            pipeline.move(part, pipeline.receive(part, rank - 1), array.target)
    if not exclusive:
        pipeline.move(part, total, array.target)
    pipeline.end()
