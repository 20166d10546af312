"""``plan_reshard``: from any layout to any other."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from rmacore._datatypes.elements import element_form
from rmacore._errors import checks
from rmacore._layouts import Boxes, Layout
from rmacore._memory.arrays import Array
from rmacore._memory.forms import Form
from rmacore._planners.collectives.copies import Parcel, add_pairwise
from rmacore._planners.collectives.steps import CollectivePlan
from rmacore._planners.picks import Transfer, forms_by_peer
from rmacore._planners.reshard import reshard_traffic
from rmacore._plans.binding import Argument, Parts, bindable
from rmacore._plans.collective import collective_schedule
from rmacore._plans.parts import (
    Flow,
    HeldPart,
    check_ranks,
    element_facts,
    flow_schedule,
    held_part,
    named,
    refuse_overlap,
)
from rmacore._team.collectives import ops
from rmacore._team.regions.operands import reduction_into
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective
from rmacore.api import Local, Reduction


@collective
def plan_reshard(
    team: Team,
    source: Any,
    source_layout: Layout | Sequence[Layout],
    target: Any,
    target_layout: Layout | Sequence[Layout],
    *,
    op: checks.Op | None = None,
) -> Schedule:
    """Plans the copying of a global array from one layout to another. Collective; moves nothing.

    An element that several ranks hold is taken from one of them: the receiver itself if it can.

    Args:
        source, target: this rank's parts. Each is a window, a view of one or the application's
            own array, of shape ``layout.local_shape(team.rank)`` with any further axes after
            those; or a list of such arrays. Any strides will do, so a transpose is a reshard.
            They are held by reference, and may be None where the part is empty.
        source_layout, target_layout: layouts of one shape. With lists of arrays, each may be a
            list too.
        op: overwrites the target with the reduction of all the ranks that hold an element, as in
            a reduce or a reduce-scatter. Every run gives the same bits.

    Raises:
        TypeError: on every rank, if on any a source and its target differ in dtype, or an
            argument has the wrong type.
        ValueError: on every rank, if on any a shape is wrong, a target shares memory with
            another array, or no source holds an element of a target.
        MismatchError: the ranks disagree on a dtype or a layout.
    """

    def checked_layouts() -> tuple[list[Layout], list[Layout]]:
        if op is not None:
            checks.op(op)
        return (
            _layouts(team, source_layout, "source_layout"),
            _layouts(team, target_layout, "target_layout"),
        )

    def layout_facts(layouts: tuple[list[Layout], list[Layout]]) -> dict[str, object]:
        return {
            "source_layout": _fingerprint(layouts[0]),
            "target_layout": _fingerprint(layouts[1]),
            "op": op,
        }

    # Layouts first: where ranks disagree on one, a wrong shape is only the symptom.
    old, new = team._together("plan_reshard", checked_layouts, layout_facts)

    others: list[Flow] = []

    def checked_flows() -> list[Flow]:
        count = _array_count(source, source_layout, target, target_layout)
        sources, targets = named(source, "source", count), named(target, "target", count)
        traffic = cache(reshard_traffic)
        flows = []
        for number in range(count):
            before, after = old[number % len(old)], new[number % len(new)]
            if before.shape != after.shape:
                raise ValueError(
                    f"the layouts of {sources[number][0]} and {targets[number][0]} must have "
                    f"one shape, but have {before.shape} and {after.shape}"
                )
            giving = _part(team, *sources[number], before, writable=False)
            taking = _part(team, *targets[number], after, writable=True)
            if giving and taking:
                _check_alike(giving, taking)
            flows.append(Flow(giving, taking, traffic(before, after, team.rank)))
            if op:
                _check_reducible(team, giving, taking, op)
                others.append(Flow(giving, taking, traffic(before, after, team.rank, True)))
        refuse_overlap(targets=(f.target for f in flows), sources=(f.source for f in flows))
        return [] if source is None and target is None else flows

    flows = team._together("plan_reshard", checked_flows, _flow_facts)
    traffics, other_traffics = ([flow.traffic for flow in each] for each in (flows, others))

    def plan(sources: Parts, targets: Parts) -> Schedule:
        firsts = list(map(Flow, sources, targets, traffics))
        if op and any(isinstance(layout, Boxes) for layout in old):
            rest = list(map(Flow, sources, targets, other_traffics))
            return _reducing_schedule(team, firsts, rest, op)
        return flow_schedule(team, "reshard", firsts)

    def check(sources: Parts, targets: Parts) -> None:
        if op:
            for pair in zip(sources, targets, strict=True):
                _check_reducible(team, *pair, op)
        refuse_overlap(targets=targets, sources=sources)

    arguments = [
        Argument("source", source, [flow.source for flow in flows], written=False),
        Argument("target", target, [flow.target for flow in flows], written=True),
    ]
    return bindable(team, arguments, plan, check)


def _check_reducible(
    team: Team, source: HeldPart | None, target: HeldPart | None, op: checks.Op
) -> None:
    for part in filter(None, (source, target)):
        ops.check_plannable(team._group, op, part.array.dtype)
    if target:
        form = Transfer(0, ()).form(element_form(target.array.dtype), *target.array[1:3])
        reduction_into(_over(target.array, form), target.array.dtype, op)


def _reducing_schedule(
    team: Team, firsts: Sequence[Flow], others: Sequence[Flow], op: checks.Op
) -> Schedule:
    """Copies each element from one rank that holds it, and then reduces the others' into that."""
    buffers: list[Local] = []
    reductions: list[Reduction] = []

    def parcels(part: HeldPart | None, transfers: Sequence[Transfer], fold: bool) -> list[Parcel]:
        if part is None or not transfers:
            return []
        array, listed = part.array, []
        if fold:
            reductions.extend(ops.reductions_of(op, array.dtype))
        forms = forms_by_peer(transfers, element_form(array.dtype), array.shape, array.strides)
        for peer, form in forms.items():
            listed.append(
                Parcel(peer, len(buffers), form.nbytes, len(reductions) - 1 if fold else None)
            )
            buffers.append(_over(array, form))
        return listed

    plan = CollectivePlan()
    for flows, fold in (firsts, False), (others, True):
        sends = [each for flow in flows for each in parcels(flow.source, flow.traffic.sends, False)]
        receives = [
            each for flow in flows for each in parcels(flow.target, flow.traffic.receives, fold)
        ]
        add_pairwise(plan, team.rank, team.size, sends, receives)
    return collective_schedule(team, "reshard", plan, buffers, reductions, buffers)


def _over(array: Array, form: Form) -> Local:
    return Local(form, array.address, array.owner, array.on_device)


def _layouts(team: Team, given: Any, what: str) -> list[Layout]:
    layouts = list(given) if isinstance(given, list | tuple) else [given]
    if not layouts:
        raise ValueError(f"{what} is an empty list, but at least one layout is needed")
    for layout in layouts:
        if not isinstance(layout, Layout):
            raise TypeError(
                f"{what} must be a Block, a BlockCyclic, a Boxes or a list of them, "
                f"not {type(layout).__name__}"
            )
        check_ranks(team, layout, what)
    return layouts


def _fingerprint(layouts: Sequence[Layout]) -> str:
    prints = [layout._fingerprint for layout in layouts]
    if len(set(prints)) == 1:
        return prints[0]
    digest = hashlib.blake2b(repr(prints).encode(), digest_size=8).hexdigest()
    return f"a list of {len(prints)} layouts #{digest}"


def _array_count(source: Any, source_layout: Any, target: Any, target_layout: Any) -> int:
    """How many arrays travel. A single layout, and None, stand for any number."""
    counts = {
        what: len(named(given, what))
        for what, given in (("source", source), ("target", target))
        if given is not None
    }
    for what, given in ("source_layout", source_layout), ("target_layout", target_layout):
        if isinstance(given, list | tuple):
            counts[what] = len(given)
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{what} has {count}" for what, count in counts.items())
        raise ValueError(f"the lists of a reshard must have one length, but {found}")
    return max(counts.values(), default=1)


def _part(team: Team, name: str, given: Any, layout: Layout, *, writable: bool) -> HeldPart | None:
    shape, empty = layout.local_shape(team.rank), layout._owned(team.rank) is None
    return held_part(team, name, given, shape, empty=empty, writable=writable)


def _check_alike(source: HeldPart, target: HeldPart) -> None:
    if source.array.dtype != target.array.dtype:
        raise TypeError(
            f"{source.name} has dtype {source.array.dtype} and {target.name} has "
            f"{target.array.dtype}, but a reshard converts nothing"
        )
    if None not in (source.trailing, target.trailing) and source.trailing != target.trailing:
        raise ValueError(
            f"{source.name} and {target.name} must have the same axes after the layout's, "
            f"but have {source.trailing} and {target.trailing}"
        )


def _flow_facts(flows: Sequence[Flow]) -> dict[str, object]:
    sources, targets = [flow.source for flow in flows], [flow.target for flow in flows]
    return element_facts(sources) | element_facts(targets)
