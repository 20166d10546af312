"""From a planner's transfers and the arrays that hold a rank's parts to a schedule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._layouts import Layout
from rmacore._memory import overlap
from rmacore._memory.arrays import Array
from rmacore._planners.picks import Traffic, Transfer
from rmacore._plans.legs import Orders, exchange_schedule, plan_array
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore.api import Local

# Telling whether strided arrays overlap is NP-complete; views made by indexing need far less.
_MOST_OVERLAP_WORK: Any = 1_000_000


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


def check_ranks(team: Team, layout: Layout, what: str) -> None:
    if layout._ranks_needed() > team.size:
        raise ValueError(
            f"{what} needs {layout._ranks_needed()} ranks, but the team has {team.size}: {layout}"
        )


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
    marked = [(part, True) for part in targets] + [(part, False) for part in sources]
    spread = [(_bounds(part.array), part, is_target) for part, is_target in marked if part]
    reaching: list[tuple[int, HeldPart, bool]] = []
    for (low, high), part, is_target in sorted(spread, key=lambda entry: entry[0]):
        reaching = [entry for entry in reaching if entry[0] > low]
        for _, other, other_is_target in reaching:
            if (is_target or other_is_target) and _share_memory(other.array, part.array):
                raise ValueError(
                    f"{other.name} and {part.name} overlap in memory, but an array that a "
                    "schedule writes must share none with its other arrays"
                )
        reaching.append((high, part, is_target))


def flow_schedule(team: Team, name: str, flows: Sequence[Flow], op: str | None = None) -> Schedule:
    """Collective. The schedule of these flows, whose arrays the ranks have agreed on."""
    # Both ends walk a transfer in the target's memory order, so that two column-major arrays
    # exchange whole columns.
    own_orders = {
        number: order
        for number, flow in enumerate(flows)
        if flow.target and (order := _memory_order(flow.target.array))
    }
    receives: list[tuple[int, Local]] = []
    dtypes: list[np.dtype[Any]] = []
    for number, (_, target, traffic) in enumerate(flows):
        if target:
            receives += (_leg(target.array, t, own_orders.get(number)) for t in traffic.receives)
            dtypes += [target.array.dtype] * len(traffic.receives)

    def sends(orders: Mapping[int, Orders]) -> list[tuple[int, Local]]:
        return [
            _leg(source.array, transfer, orders[transfer.peer].get(number))
            for number, (source, _, traffic) in enumerate(flows)
            if source
            for transfer in traffic.sends
        ]

    return exchange_schedule(
        team, name, sends, receives, op=op, dtypes=dtypes, check_overlap=False, orders=own_orders
    )


def _leg(array: Array, transfer: Transfer, order: Sequence[int] | None) -> tuple[int, Local]:
    form = transfer.form(element_form(array.dtype), array.shape, array.strides, order)
    return transfer.peer, Local(form, array.address, array.owner, array.on_device)


def _memory_order(array: Array) -> Sequence[int] | None:
    """The axes from the longest stride to the shortest, or None if that is row-major order."""
    order = sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))
    walked = [axis for axis in order if array.shape[axis] > 1]
    return None if walked == sorted(walked) else order


def _bounds(array: Array) -> tuple[int, int]:
    low, high = array.address, array.address + array.dtype.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return (array.address, array.address) if 0 in array.shape else (low, high)


def _share_memory(one: Array, other: Array) -> bool:
    if one.on_device != other.on_device or 0 in one.shape or 0 in other.shape:
        return False
    # NumPy clears interleaved views by their strides; only what it cannot goes byte by byte.
    if not np.may_share_memory(_outline(one), _outline(other), max_work=_MOST_OVERLAP_WORK):
        return False
    (_, first), (_, second) = (_leg(array, Transfer(0, ()), None) for array in (one, other))
    return overlap.clash([first], [second]) is not None


def _outline(array: Array) -> Any:
    """A NumPy array at the same addresses. It must not be read, since they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (array.address, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
