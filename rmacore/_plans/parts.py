"""From a planner's transfers and the arrays that hold a rank's parts to a schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._layouts import Layout
from rmacore._memory.arrays import Array
from rmacore._planners.picks import Traffic, Transfer
from rmacore._plans.aliases import sharing_pair
from rmacore._plans.casts import received_from, sent_as
from rmacore._plans.legs import Orders, exchange_schedule, plan_array
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore.api import Local


class HeldPart(NamedTuple):
    """An array that has been checked against a part, under the name that errors give it."""

    name: str
    array: Array
    trailing: tuple[int, ...] | None
    """The lengths of its axes beyond the layout's, unless it is an empty stand-in."""


class Flow(NamedTuple):
    """The transfers of one array. Either end is None on a rank that has no part of it."""

    source: HeldPart | None
    target: HeldPart | None
    traffic: Traffic
    source_dtype: np.dtype[Any] | None = None
    """That of the peers' sources, if the target's may differ."""
    target_dtypes: Mapping[int, np.dtype[Any]] = {}
    """Those of the peers' targets that may differ from the source's."""


def check_ranks(team: Team, layout: Layout, what: str) -> None:
    layout._check_fits(team.size, what)


def named(given: Any, what: str, count: int = 1) -> list[tuple[str, Any]]:
    """The arrays of an argument that is one, a list, or None in place of ``count`` of them."""
    if given is None:
        return [(what, None)] * count
    if not isinstance(given, list | tuple):
        return [(what, given)]
    if not given:
        raise ValueError(f"{what} is an empty list, but at least one array is needed")
    return [(f"{what}[{number}]", entry) for number, entry in enumerate(given)]


def held_part(
    team: Team, name: str, given: Any, shape: tuple[int, ...], *, empty: bool, writable: bool
) -> HeldPart | None:
    """Checks that ``given`` begins with the axes ``shape``. An ``empty`` part needs no array."""
    if given is None:
        if empty:
            return None
        raise ValueError(f"{name} is None, but rank {team.rank} has a part of shape {shape}")
    array = plan_array(team, given, name, writable=writable)
    if empty and 0 in array.shape:
        return HeldPart(name, array, None)
    if array.shape[: len(shape)] == shape:
        return HeldPart(name, array, array.shape[len(shape) :])
    raise ValueError(
        f"{name} has shape {array.shape}, but the part of rank {team.rank} needs shape {shape}, "
        "with any further axes after these"
    )


def updated_parts(
    team: Team, given: Any, shape: tuple[int, ...], *, empty: bool
) -> list[HeldPart | None]:
    """The checked arrays of an argument that is both read and written."""
    arrays = [] if given is None and empty else named(given, "array")
    parts = [held_part(team, *entry, shape, empty=empty, writable=True) for entry in arrays]
    refuse_overlap(targets=parts)
    return parts


def element_facts(parts: Sequence[HeldPart | None]) -> dict[str, object]:
    """What ranks must agree on about their arrays, as far as this rank has any."""
    facts: dict[str, object] = {"the number of arrays": len(parts)} if parts else {}
    for number, part in enumerate(parts):
        which = f" of array {number}" if len(parts) > 1 else ""
        if part is not None:
            facts[f"the dtype{which}"] = part.array.dtype
            if part.trailing is not None:
                facts[f"the trailing axes{which}"] = part.trailing
    return facts


def refuse_overlap(
    *, targets: Iterable[HeldPart | None], sources: Iterable[HeldPart | None] = ()
) -> None:
    """Raises ``ValueError`` if a target shares memory with a source or another target."""
    written = [part for part in targets if part]
    parts = written + [part for part in sources if part]
    if pair := sharing_pair([part.array for part in parts], len(written)):
        raise ValueError(
            f"{parts[pair[0]].name} and {parts[pair[1]].name} overlap in memory, but an array "
            "that a schedule writes must share none with its other arrays"
        )


def flow_schedule(team: Team, name: str, flows: Sequence[Flow], op: str | None = None) -> Schedule:
    """Collective. The schedule of these flows, whose arrays the ranks have agreed on."""
    # Both ends walk a transfer in the target's memory order, so that two column-major arrays
    # exchange whole columns.
    own_orders = {
        number: order
        for number, flow in enumerate(flows)
        if flow.target and (order := memory_order(flow.target.array))
    }
    receives: list[tuple[int, Local]] = []
    dtypes: list[np.dtype[Any]] = []
    for number, flow in enumerate(flows):
        if flow.target:
            array, transfers = flow.target.array, flow.traffic.receives
            order, theirs = own_orders.get(number), flow.source_dtype
            receives += (_leg(array, each, order, theirs, received_from) for each in transfers)
            dtypes += [array.dtype] * len(transfers)

    def sends(orders: Mapping[int, Orders]) -> list[tuple[int, Local]]:
        return [
            _leg(source.array, t, orders[t.peer].get(number), theirs.get(t.peer), sent_as)
            for number, (source, _, traffic, _, theirs) in enumerate(flows)
            if source
            for t in traffic.sends
        ]

    return exchange_schedule(
        team, name, sends, receives, op=op, dtypes=dtypes, check_overlap=False, orders=own_orders
    )


def _leg(
    array: Array,
    transfer: Transfer,
    order: Sequence[int] | None,
    theirs: np.dtype[Any] | None,
    cast: Callable[..., Local],
) -> tuple[int, Local]:
    """``theirs`` is the dtype at the other end, if that may differ."""
    form = transfer.form(element_form(array.dtype), array.shape, array.strides, order)
    side = Local(form, array.address, array.owner, array.on_device)
    return transfer.peer, side if theirs is None else cast(side, array.dtype, theirs)


def memory_order(array: Array) -> Sequence[int] | None:
    """The axes from the longest stride to the shortest, or None if that is row-major order."""
    order = sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))
    walked = [axis for axis in order if array.shape[axis] > 1]
    return None if walked == sorted(walked) else order
