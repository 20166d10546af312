"""The transfers that fill the ghost cells of a ``Block`` layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from rmacore._layouts import Block
from rmacore._layouts.axes import CutAxis, Span
from rmacore._planners.picks import Stretch, Traffic, Transfer


class _Layer(NamedTuple):
    """Cells along one axis that a part wants of another, as places in their padded arrays."""

    is_ghost: bool
    source: Stretch
    target: Stretch


class _Contact(NamedTuple):
    """What passes, along one axis, between this rank and the part ``coordinate``."""

    coordinate: int
    outgoing: Sequence[_Layer]
    incoming: Sequence[_Layer]


def halo_traffic(
    layout: Block, rank: int, widths: Sequence[int], periodic: Sequence[bool], corners: bool
) -> Traffic:
    """A rank's transfers, in time that grows with their number alone.

    Opposite faces that have the same peer follow each other, so that a backend can copy both
    ends of a row in one pass.
    """
    coordinates = layout._coordinates(rank)
    if coordinates is None or layout._owned(rank) is None:
        return Traffic([], [])
    sends: list[Transfer] = []
    receives: list[Transfer] = []
    contacts = list(map(_contacts, layout._axes, coordinates, widths, periodic))
    for meeting in _meetings(contacts, corners):
        peer = layout._rank_at(contact.coordinate for contact in meeting)
        for box in _ghost_boxes([contact.outgoing for contact in meeting], corners):
            sends.append(Transfer(peer, tuple(layer.source for layer in box)))
        for box in _ghost_boxes([contact.incoming for contact in meeting], corners):
            receives.append(Transfer(peer, tuple(layer.target for layer in box)))
    return Traffic(sends, receives)


def _contacts(axis: CutAxis, coordinate: int, width: int, periodic: bool) -> list[_Contact]:
    """The parts of an axis that lie within ``width`` of this one, which comes first."""
    own = axis.span(coordinate)
    near = [coordinate]
    for shift in _shifts(own, width, axis.length, periodic):
        start, stop = own.start - width - shift, own.stop + width - shift
        near += axis.parts_between(max(start, 0), min(stop, axis.length))
    return [
        _Contact(
            other,
            outgoing=list(_layers(own, axis.span(other), width, axis.length, periodic)),
            incoming=list(_layers(axis.span(other), own, width, axis.length, periodic)),
        )
        for other in dict.fromkeys(near)
    ]


def _shifts(part: Span, width: int, length: int, periodic: bool) -> Sequence[int]:
    """Where those images of the axis begin that a part and its halo reach into."""
    if not periodic:
        return [0]
    return range((part.start - width) // length * length, part.stop + width, length)


def _layers(giver: Span, taker: Span, width: int, length: int, periodic: bool) -> Iterator[_Layer]:
    for shift in _shifts(taker, width, length, periodic):
        start = max(giver.start + shift, taker.start - width)
        stop = min(giver.stop + shift, taker.stop + width)
        if start < stop:
            yield _Layer(
                is_ghost=shift != 0 or giver != taker,
                source=Stretch(start - shift - giver.start + width, stop - start),
                target=Stretch(start - taker.start + width, stop - start),
            )


def _meetings(
    contacts: Sequence[Sequence[_Contact]], corners: bool
) -> Iterator[Sequence[_Contact]]:
    """For each peer, its contact on every axis."""
    if corners:
        yield from product(*contacts)
        return
    own = [along[0] for along in contacts]
    yield own
    for axis, along in enumerate(contacts):
        for contact in along[1:]:
            yield [*own[:axis], contact, *own[axis + 1 :]]


def _ghost_boxes(layers: Sequence[Sequence[_Layer]], corners: bool) -> list[tuple[_Layer, ...]]:
    """The products of layers that hold ghosts, grouped by the axes on which they do."""
    most = len(layers) if corners else 1
    boxes = [box for box in product(*layers) if 0 < sum(layer.is_ghost for layer in box) <= most]
    return sorted(boxes, key=lambda box: [layer.is_ghost for layer in box])
