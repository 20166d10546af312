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
    layout: Block,
    rank: int,
    widths: Sequence[tuple[int, int]],
    periodic: Sequence[bool],
    corners: bool,
    fill_empty: bool = False,
) -> Traffic:
    """A rank's transfers, in time that grows with their number alone.

    Opposite faces that have the same peer follow each other, so that a backend can copy both
    ends of a row in one pass.
    """
    coordinates = layout._coordinates(rank)
    if coordinates is None or not has_ghosts(layout, rank, fill_empty):
        return Traffic([], [])
    sends: list[Transfer] = []
    receives: list[Transfer] = []
    contacts = [
        _contacts(*along, fill_empty)
        for along in zip(layout._axes, coordinates, widths, periodic, strict=True)
    ]
    for meeting in _meetings(contacts, corners):
        peer = layout._rank_at(contact.coordinate for contact in meeting)
        for box in _ghost_boxes([contact.outgoing for contact in meeting], corners):
            sends.append(Transfer(peer, tuple(layer.source for layer in box)))
        for box in _ghost_boxes([contact.incoming for contact in meeting], corners):
            receives.append(Transfer(peer, tuple(layer.target for layer in box)))
    return Traffic(sends, receives)


def has_ghosts(layout: Block, rank: int, fill_empty: bool) -> bool:
    """Whether a halo fills any ghosts that this rank's array has."""
    if fill_empty:
        return layout._coordinates(rank) is not None and 0 not in layout.shape
    return layout._owned(rank) is not None


def _contacts(
    axis: CutAxis, coordinate: int, width: tuple[int, int], periodic: bool, fill_empty: bool
) -> list[_Contact]:
    """The parts of an axis whose halo may reach this one, which comes first, or the reverse."""
    own, reach = axis.span(coordinate), max(width)
    near, parts = [coordinate], axis.parts_touching if fill_empty else axis.parts_between
    for shift in _shifts(own.start - reach, own.stop + reach, axis.length, periodic):
        start, stop = own.start - reach - shift, own.stop + reach - shift
        near += parts(max(start, 0), min(stop, axis.length))
    return [
        _Contact(
            other,
            outgoing=list(_layers(own, axis.span(other), width, axis.length, periodic)),
            incoming=list(_layers(axis.span(other), own, width, axis.length, periodic)),
        )
        for other in dict.fromkeys(near)
    ]


def _shifts(start: int, stop: int, length: int, periodic: bool) -> Sequence[int]:
    """Where those images of the axis begin that an interval reaches into."""
    return range(start // length * length, stop, length) if periodic else [0]


def _layers(
    giver: Span, taker: Span, width: tuple[int, int], length: int, periodic: bool
) -> Iterator[_Layer]:
    low, high = width
    for shift in _shifts(taker.start - low, taker.stop + high, length, periodic):
        start = max(giver.start + shift, taker.start - low)
        stop = min(giver.stop + shift, taker.stop + high)
        if start < stop:
            yield _Layer(
                is_ghost=shift != 0 or giver != taker,
                source=Stretch(start - shift - giver.start + low, stop - start),
                target=Stretch(start - taker.start + low, stop - start),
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
