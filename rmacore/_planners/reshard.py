"""The transfers that take an array from one layout to another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product

from rmacore._layouts import Boxes, Layout
from rmacore._layouts.axes import Span
from rmacore._layouts.base import Spans
from rmacore._layouts.grids import GridLayout
from rmacore._planners.overlap import shared, within
from rmacore._planners.picks import Pattern, Stretch, Traffic, Transfer
from rmacore._planners.replicas import Suppliers, without


def reshard_traffic(source: Layout, target: Layout, rank: int, others: bool = False) -> Traffic:
    """A rank's transfers between two layouts of one shape, in time that grows with its peers.

    They bring each element from one rank that holds it or, with ``others``, from all the rest.
    Raises ``ValueError`` if no rank of ``source`` has some element of its part of ``target``.
    """
    suppliers = Suppliers(source) if isinstance(source, Boxes) else None
    if others and not suppliers:
        return Traffic([], [])

    def pieces(sender: int, receiver: int) -> list[Spans]:
        taken = suppliers.pieces(sender, receiver) if suppliers else [source._spans(sender)]
        return without(source._spans(sender), taken) if others else taken

    # Peers in one row of a grid have the same overlap along the other axes.
    @cache
    def along_axis(given: Span, wanted: Span, own: Span) -> list[Stretch | Pattern]:
        return [within(own, pick) for pick in shared(given, wanted)]

    def transfers(sender: int, receiver: int, peer: int, own: Spans) -> Iterator[Transfer]:
        wanted = target._spans(receiver)
        for piece in pieces(sender, receiver):
            for picks in product(*map(along_axis, piece, wanted, own)):
                yield Transfer(peer, picks)

    sends: list[Transfer] = []
    receives: list[Transfer] = []
    if (held := source._owned(rank)) is not None:
        for peer in ranks_meeting(target, held):
            sends += transfers(rank, peer, peer, held)
    if (needed := target._owned(rank)) is not None:
        for peer in ranks_meeting(source, needed):
            receives += transfers(peer, rank, peer, needed)
        arriving = sum(math.prod(pick.size for pick in picks) for _, picks in receives)
        if not others and arriving < math.prod(span.size for span in needed):
            raise ValueError(
                f"rank {rank} needs element {_first_missing(source, needed)} of the target, "
                f"but no rank holds it in the source layout {source}"
            )
    return Traffic(sends, receives)


def ranks_meeting(layout: Layout, part: Spans) -> Iterable[int]:
    """The ranks that have an element of ``part``; for boxes, an element within its bounds."""
    if isinstance(layout, Boxes):
        return layout._ranks_near(part)
    assert isinstance(layout, GridLayout)
    coordinates = (
        [at for at in axis.parts_between(span.start, span.stop) if shared(axis.span(at), span)]
        for axis, span in zip(layout._axes, part, strict=True)
    )
    return map(layout._rank_at, product(*coordinates))


def _first_missing(source: Layout, part: Spans) -> tuple[int, ...]:
    bounds = tuple(Span(span.start, span.stop) for span in part)
    gaps = without(bounds, map(source._spans, ranks_meeting(source, part)))
    overlaps = (list(map(shared, gap, part)) for gap in gaps)
    return min(tuple(_first(picks[0]) for picks in axes) for axes in overlaps if all(axes))


def _first(pick: Stretch | Pattern) -> int:
    return pick.start if isinstance(pick, Stretch) else pick.stretches[0].start
