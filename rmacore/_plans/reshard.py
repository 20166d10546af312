"""``plan_reshard``: from any layout to any other."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import starmap
from typing import Any

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._errors import checks
from rmacore._layouts import Boxes, Layout
from rmacore._memory.arrays import Array
from rmacore._memory.casts import check_receivable
from rmacore._memory.forms import Form
from rmacore._planners.collectives.copies import Parcel, add_pairwise
from rmacore._planners.collectives.steps import CollectivePlan
from rmacore._planners.picks import Transfer, forms_by_peer
from rmacore._planners.reshard import reshard_traffic
from rmacore._plans.binding import Argument, Parts, bindable
from rmacore._plans.casts import checked_cast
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
from rmacore.toolkit._agreement import Round

_Dtypes = dict[int, np.dtype[Any]]
"""By the number of the array."""


@collective
def plan_reshard(
    team: Team,
    source: Any,
    source_layout: Layout | Sequence[Layout],
    target: Any,
    target_layout: Layout | Sequence[Layout],
    *,
    op: checks.Op | None = None,
    cast: bool = False,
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
        cast: lets this rank's targets have another real floating type than the sources. The bits
            are those of ``astype``, and the narrower type travels. It does not go with ``op``.

    Raises:
        TypeError: on every rank, if on any a source and its target differ in dtype without
            ``cast``, or an argument has the wrong type.
        ValueError: on every rank, if on any a shape is wrong, a target shares memory with
            another array, or no source holds an element of a target.
        MismatchError: the ranks disagree on a dtype or a layout.
    """

    def checked_layouts() -> tuple[list[Layout], list[Layout]]:
        if op is not None:
            checks.op(op)
        if checked_cast(cast) and op is not None:
            raise ValueError("op= does not go with cast=True: reduce first, and cast the result")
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
                _check_alike(giving, taking, cast)
            flows.append(Flow(giving, taking, traffic(before, after, team.rank)))
            if op:
                _check_reducible(team, giving, taking, op)
                others.append(Flow(giving, taking, traffic(before, after, team.rank, True)))
        refuse_overlap(targets=(f.target for f in flows), sources=(f.source for f in flows))
        return [] if source is None and target is None else flows

    def stated_flows(own: Round) -> list[Flow]:
        own.marks["cast"] = bool(cast)
        flows = checked_flows()
        own.facts.append(_flow_facts(flows, cast))
        return flows

    flows, everyone = team._group.agree("plan_reshard", stated_flows)
    if everyone.marks["cast"]:
        flows = _with_peers_dtypes(team, flows)
    # What `plan` keeps must hold no array.
    bare = [flow._replace(source=None, target=None) for flow in flows]
    other_traffics = [flow.traffic for flow in others]

    def plan(sources: Parts, targets: Parts) -> Schedule:
        firsts = [
            flow._replace(source=s, target=t)
            for flow, s, t in zip(bare, sources, targets, strict=True)
        ]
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


def _with_peers_dtypes(team: Team, flows: Sequence[Flow]) -> list[Flow]:
    """Collective. Each end of a transfer learns the other's dtype."""

    messages: dict[int, tuple[_Dtypes, _Dtypes]] = defaultdict(lambda: ({}, {}))
    for number, flow in enumerate(flows):
        for end, (part, transfers) in enumerate(zip(flow[:2], flow.traffic, strict=True)):
            if part:
                for transfer in transfers:
                    messages[transfer.peer][end][number] = part.array.dtype
    own = {team.rank: messages.pop(team.rank, ({}, {}))}
    told = team._group.swap("plan_reshard", lambda _: messages)[0] | own

    def completed(number: int, flow: Flow) -> Flow:
        sources, targets = flow.traffic.receives, flow.traffic.sends
        source_dtype = told[sources[0].peer][0][number] if sources else None
        if flow.target and source_dtype is not None:
            where = f"{flow.target.name} of rank {team.rank}"
            check_receivable(source_dtype, flow.target.array.dtype, True, "the source", where)
        target_dtypes = {each.peer: told[each.peer][1][number] for each in targets}
        return flow._replace(source_dtype=source_dtype, target_dtypes=target_dtypes)

    return team._together("plan_reshard", lambda: list(starmap(completed, enumerate(flows))))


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


def _check_alike(source: HeldPart, target: HeldPart, cast: bool) -> None:
    check_receivable(source.array.dtype, target.array.dtype, cast, source.name, target.name)
    if None not in (source.trailing, target.trailing) and source.trailing != target.trailing:
        raise ValueError(
            f"{source.name} and {target.name} must have the same axes after the layout's, "
            f"but have {source.trailing} and {target.trailing}"
        )


def _flow_facts(flows: Sequence[Flow], cast: bool) -> dict[str, object]:
    sources, targets = [flow.source for flow in flows], [flow.target for flow in flows]
    of_targets = element_facts(targets).items()
    return element_facts(sources) | {
        key: fact for key, fact in of_targets if not (cast and isinstance(fact, np.dtype))
    }
