"""From each rank's sends and receives to a schedule. Every plan but the in-place one ends here."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from rmacore import api
from rmacore._errors import MismatchError, checks
from rmacore._memory import overlap
from rmacore._memory.arrays import Array, describe
from rmacore._team.collectives.wiring import run_on_host
from rmacore._team.regions import operands
from rmacore._team.regions.reductions import accepted
from rmacore._team.regions.selection import Selection
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore.api import Exchange, Leg, Local, Reduction
from rmacore.toolkit._agreement import Round, agreed
from rmacore.toolkit._memory import Converted
from rmacore.toolkit._schedule.casting import with_local_casts
from rmacore.toolkit._schedule.lowering import lower_exchange
from rmacore.toolkit._schedule.negotiation import Offer, matched, offer
from rmacore.toolkit._shortcuts import is_extended

Sides = Sequence[tuple[int, Local]]
"""This rank's ends of some transfers, each with its peer."""
Orders = Mapping[int, Sequence[int]]
"""For each target array that is not row-major, the order in which transfers walk its axes."""


def plan_array(team: Team, obj: Any, what: str, *, writable: bool) -> Array:
    """A window, a view of one, a sliced region of this rank or an own array, as an ``Array``."""
    if (array := _contiguous_ndarray(obj)) and (array.writable or not writable):
        return array
    side = operands.local_side(obj, what)
    if side is None:
        raise TypeError(f"{what} must be a window or an array, not {type(obj).__name__}")
    selection = side._resolved()
    if not isinstance(selection, Selection) or selection.tables:
        raise TypeError(f"{what} must be strided, not a typed region or one with index arrays")
    if writable:
        side._check_writable(what)
    place = side._storage.local(selection.form)
    operands.check_reachable(team._group, place)
    return Array(
        place.address + selection.offset,
        selection.shape,
        selection.strides,
        selection.dtype,
        side._storage.writable,
        place.on_device,
        place.owner,
    )


def _contiguous_ndarray(obj: Any) -> Array | None:
    """A contiguous NumPy array needs no further checks, which would be most of a ``bind``."""
    return describe(obj) if type(obj) is np.ndarray and obj.flags.forc else None


def exchange_schedule(
    team: Team,
    name: str,
    sends: Sides | Callable[[Mapping[int, Orders]], Sides],
    receives: Sides,
    *,
    op: str | None = None,
    dtypes: Sequence[np.dtype[Any] | None] = (),
    check_overlap: bool = True,
    orders: Orders | None = None,
) -> Schedule:
    """Collective. The n-th send to a peer is that peer's n-th receive from this rank.

    With ``op``, ``dtypes`` has the dtype of each receive. With this rank's ``orders``, ``sends`` is
    a function of the peers', which are taken to be the same until they are known.
    """
    offers: dict[int, tuple[list[Offer], list[Offer]]] = {}
    legs: tuple[list[Leg], list[Leg]] = [], []
    known: dict[int, Orders] = defaultdict(lambda: orders or {})

    def make_offers(own: Round) -> dict[int, object]:
        own.hints["the orders"], own.hints["the windows"] = orders, hash(tuple(team._segments))
        outgoing = sends(known) if callable(sends) else sends
        if check_overlap:
            _refuse_overlap(team, name, outgoing, receives, op is not None)
        reductions = _reductions(receives, op, dtypes)
        # A released plugin knows no casts, and no reductions of timedeltas.
        casts = any(isinstance(side, Converted) for _, side in (*outgoing, *receives))
        own.marks["new"] = casts or not all(accepted(team._transport, r) for r in reductions if r)
        offers.clear()
        legs[0][:] = _offered(team, outgoing, [None] * len(outgoing), offers, 0)
        legs[1][:] = _offered(team, receives, reductions, offers, 1)
        return {peer: (orders, both) for peer, both in offers.items() if peer != team.rank}

    theirs, everyone = team._group.swap(name, make_offers)
    if "the orders" in everyone.differing:
        known.update({peer: order for peer, (order, _) in theirs.items()})
        theirs, everyone = team._group.swap(name, make_offers)
    told = {peer: both for peer, (_, both) in theirs.items()}
    told[team.rank] = offers.get(team.rank, ([], []))

    def match() -> Exchange:
        sent = _matched(team, legs[0], {peer: both[1] for peer, both in told.items()})
        received = _matched(team, legs[1], {peer: both[0] for peer, both in told.items()})
        return Exchange(name, sent, received)

    # Offers can be wrong only in naming a window that some rank has left by an exception.
    exchange = team._together(name, match) if "the windows" in everyone.differing else match()
    run = team._group.communicate(_planned, team._transport, exchange, everyone.marks["new"])
    legs_used = [*exchange.sends, *exchange.receives]
    return Schedule(
        team,
        name,
        run,
        arrays=[side for leg in legs_used for side in (leg.here, leg.there) if side],
        sent=_bytes_by_peer(exchange.sends),
        received=_bytes_by_peer(exchange.receives),
    )


def _planned(transport: api.Transport, exchange: Exchange, is_new: int) -> api.Run:
    if is_new and not is_extended(transport):
        lowered = lower_exchange(transport, exchange, compact=True)
        steps = with_local_casts(lowered.steps, lambda segment, rank: None)
        return run_on_host(transport, exchange.name, steps, lowered)
    try:
        return transport.plan_exchange(exchange)
    except (TypeError, ValueError, NotImplementedError) as error:
        # A plugin that refuses an exchange does so on every rank, but cannot mark its error so.
        if not is_extended(transport):
            agreed(error)
        raise


def _reductions(
    receives: Sides, op: str | None, dtypes: Sequence[np.dtype[Any] | None]
) -> list[Reduction | None]:
    if op is None:
        return [None] * len(receives)
    return [
        operands.reduction_into(side, dtype, checks.op(op))
        for (_, side), dtype in zip(receives, dtypes, strict=True)
    ]


def _offered(
    team: Team,
    sides: Sides,
    reductions: Sequence[Reduction | None],
    offers: dict[int, tuple[list[Offer], list[Offer]]],
    direction: int,
) -> Iterator[Leg]:
    """The legs of the sends (0) or the receives (1). It adds their offers, by peer."""
    may_be_read = not direction and getattr(team._transport, "reads_processes", False)
    for (peer, side), reduction in zip(sides, reductions, strict=True):
        if side.nbytes:
            # A peer cannot write or read elements that are cast at this end.
            place = None if isinstance(side, Converted) else team._locate(side)
            leg = Leg(peer, side, None, place is not None, reduction)
            ends = offers.setdefault(peer, ([], []))[direction]
            ends.append(offer(leg, place, may_be_read and peer != team.rank))
            yield leg


def _matched(team: Team, legs: Sequence[Leg], theirs: Mapping[int, list[Offer]]) -> list[Leg]:
    queues = {peer: iter(ends) for peer, ends in theirs.items()}
    segment = partial(window_segment, team)
    return [
        matched(leg, next(queues.get(leg.peer, iter(())), None), team.rank, segment) for leg in legs
    ]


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
