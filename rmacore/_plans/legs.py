"""From each rank's sends and receives to a schedule. Every plan but the in-place one ends here."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rmacore._errors import MismatchError, checks
from rmacore._memory import overlap
from rmacore._memory.arrays import Array
from rmacore._team.group import dumps
from rmacore._team.regions import operands
from rmacore._team.regions.selection import Selection
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore.api import Exchange, Form, Leg, Local, Reduction, Remote


class _End(NamedTuple):
    """What a peer is told of this rank's end of a transfer."""

    nbytes: int
    key: int | None
    form: Form | None
    reduction: Reduction | None


def plan_array(team: Team, obj: Any, what: str, *, writable: bool) -> Array:
    """A window, a view of one, a sliced region of this rank or an own array, as an ``Array``."""
    side = operands.local_side(obj, what)
    if side is None:
        raise TypeError(f"{what} must be a window or an array, not {type(obj).__name__}")
    selection = side._resolved()
    if not isinstance(selection, Selection) or selection.tables:
        raise TypeError(f"{what} must be strided, not a typed region or one with index arrays")
    if writable:
        side._check_writable(what)
    place = side._port.local(selection.form)
    operands.check_reachable(team._group, place)
    return Array(
        place.address + selection.offset,
        selection.shape,
        selection.strides,
        selection.dtype,
        side._port.writable,
        place.on_device,
        place.owner,
    )


def exchange_schedule(
    team: Team,
    name: str,
    sends: Sequence[tuple[int, Local]],
    receives: Sequence[tuple[int, Local]],
    *,
    op: str | None = None,
    dtypes: Sequence[np.dtype[Any] | None] = (),
    check_overlap: bool = True,
) -> Schedule:
    """Collective. The n-th send to a peer is that peer's n-th receive from this rank.

    With ``op``, ``dtypes`` has the dtype of each receive.
    """

    def check() -> list[Reduction | None]:
        if check_overlap:
            _refuse_overlap(team, name, sends, receives, op is not None)
        if op is None:
            return [None] * len(receives)
        return [
            operands.reduction_into(side, dtype, checks.op(op))
            for (_, side), dtype in zip(receives, dtypes, strict=True)
        ]

    reductions = team._together(name, check)
    outgoing = [_leg(team, peer, side, None) for peer, side in sends if side.nbytes]
    incoming = [
        _leg(team, peer, side, reduction)
        for (peer, side), reduction in zip(receives, reductions, strict=True)
        if side.nbytes
    ]
    ends: dict[int, tuple[list[_End], list[_End]]] = defaultdict(lambda: ([], []))
    for direction, legs in enumerate((outgoing, incoming)):
        for leg, end in legs:
            ends[leg.peer][direction].append(end)
    theirs = team._group.deliver({p: dumps(both) for p, both in ends.items() if p != team.rank})
    theirs[team.rank] = ends[team.rank]

    def match() -> Exchange:
        sent = _matched(team, outgoing, {peer: both[1] for peer, both in theirs.items()})
        received = _matched(team, incoming, {peer: both[0] for peer, both in theirs.items()})
        return Exchange(name, list(sent), list(received))

    exchange = team._together(name, match)
    run = team._group.communicate(team._transport.plan_exchange, exchange)
    legs_used = [*exchange.sends, *exchange.receives]
    return Schedule(
        team,
        name,
        run,
        arrays=[side for leg in legs_used for side in (leg.here, leg.there) if side],
        sent=_bytes_by_peer(exchange.sends),
        received=_bytes_by_peer(exchange.receives),
    )


def _leg(team: Team, peer: int, side: Local, reduction: Reduction | None) -> tuple[Leg, _End]:
    place = team._locate(side)
    key, form = (place.segment.key, place.form) if place else (None, None)
    return Leg(peer, side, None, place is not None, reduction), _End(
        side.nbytes, key, form, reduction
    )


def _matched(
    team: Team, legs: list[tuple[Leg, _End]], theirs: dict[int, list[_End]]
) -> Iterator[Leg]:
    queues = {peer: iter(ends) for peer, ends in theirs.items()}
    for leg, _ in legs:
        end = next(queues.get(leg.peer, iter(())), None)
        if end is None or end.nbytes != leg.here.nbytes:
            raise MismatchError(
                f"rank {team.rank} plans a transfer of {leg.here.nbytes} bytes with rank "
                f"{leg.peer}, which plans {end.nbytes if end else 'none'}"
            )
        there = None
        if end.key is not None and end.form is not None:
            there = Remote(end.form, window_segment(team, end.key), leg.peer)
        yield leg._replace(there=there, reduction=leg.reduction or end.reduction)


def window_segment(team: Team, key: int) -> Any:
    """The segment that a peer has named."""
    if key not in team._segments:
        raise MismatchError(f"a peer plans with a window that rank {team.rank} has closed")
    return team._segments[key]


def _bytes_by_peer(legs: Sequence[Leg]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for leg in legs:
        totals[leg.peer] += leg.here.nbytes
    return totals


def _refuse_overlap(
    team: Team,
    name: str,
    sends: Sequence[tuple[int, Local]],
    receives: Sequence[tuple[int, Local]],
    reducing: bool,
) -> None:
    clashing = overlap.clash([side for _, side in sends], [side for _, side in receives], reducing)
    for peer, side in receives:
        if side is clashing:
            raise ValueError(
                f"{name}: on rank {team.rank}, a target of rank {peer} overlaps another target, so "
                "the result would depend on timing; op= combines them"
            )
    if clashing:
        raise ValueError(
            f"{name}: on rank {team.rank}, a source overlaps a target, so it could be overwritten "
            "before it is read; send from another array"
        )
