"""``plan_allreduce``: a reduction over the team, planned once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from rmacore._memory import overlap
from rmacore._planners.collectives.reductions import RUN, add_allreduce, add_mapped_allreduce
from rmacore._planners.collectives.steps import CollectivePlan, Move, Position
from rmacore._plans.binding import Argument, Parts, bindable
from rmacore._plans.collective import collective_schedule
from rmacore._plans.parts import HeldPart, named
from rmacore._team.collectives import elements, ops
from rmacore._team.collectives.elements import OtherArray, as_local
from rmacore._team.collectives.runner import nodes_of
from rmacore._team.collectives.wiring import mapped
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective
from rmacore.api import Form, Local, Reduction, Remote

_CALL = "plan_allreduce"


class _Array(NamedTuple):
    source: OtherArray
    target: OtherArray
    twin: OtherArray | None
    """For a byte-swapped array, one in this machine's byte order, which is reduced in its place."""


@collective
def plan_allreduce(
    team: Team, array: Any, op: ops.OpOrMean = "sum", *, out: Any = None
) -> Schedule:
    """Plans ``team.allreduce`` of arrays that stay where they are. Collective; moves nothing.

    A run gives the same bits as ``allreduce``. Booleans keep their dtype, so their sum is "or".

    Args:
        array: a window, a view of one or the application's own array; or a list of them. It is
            held by reference, and without ``out`` a run overwrites it with the result.
        op: as in ``allreduce``.
        out: for each array, one of the same shape and dtype.

    Raises:
        TypeError: on every rank, if on any an argument has the wrong type or dtype.
        ValueError: on every rank, if on any a shape is wrong, or a target shares memory with
            another array.
        MismatchError: the ranks disagree on ``op``, a shape or a dtype.
    """
    group, is_in_place = team._group, out is None
    read_array = partial(_parts, team, "array", written=is_in_place)
    read_out = partial(_parts, team, "out", written=True)

    def checked() -> list[Argument]:
        ops.op_or_mean(op)
        sources, targets = read_array(array), [] if is_in_place else read_out(out)
        _check(team, op, sources, targets)
        return [
            Argument("array", array, sources, is_in_place, read_array),
            Argument("out", out, targets, True, None if is_in_place else read_out),
        ]

    def facts(arguments: Sequence[Argument]) -> dict[str, object]:
        sources = [source for source, _ in _pairs(arguments[0].parts, [])]
        kinds = (elements.described(source.shape, source.dtype) for source in sources)
        each = {f"array {number}": kind for number, kind in enumerate(kinds)}
        return {"op": op, "the number of arrays": len(sources), **each}

    arguments = group.together(_CALL, checked, facts)
    return bindable(team, arguments, partial(_schedule, team, op), partial(_check, team, op))


def _schedule(team: Team, op: ops.OpOrMean, sources: Parts, targets: Parts) -> Schedule:
    """Collective."""
    group = team._group
    # An empty array lies in no window, and must not keep the others from the mapped way.
    checked = [
        _Array(source, target, _native_twin(team, source))
        for source, target in _pairs(sources, targets)
        if source.nbytes
    ]
    pairs = [(twin or source, twin or target) for source, target, twin in checked]
    sides = [side.local() for pair in pairs for side in pair]
    places = _places_on_every_rank(team, sides)
    # Where all ranks can reach each other's arrays, each of those is a buffer.
    reached: list[Sequence[Local | None]]
    reached = [[mapped(team._transport, each) for each in side] for side in places] or [
        [s] for s in sides
    ]

    buffers: list[Local | None] = []
    reductions: list[Reduction] = []
    foldings = []
    for number, (source, _) in enumerate(pairs):
        own = ops.reductions_of(op, source.dtype)
        divisors = as_local(ops.divisors(group, own, source.nbytes))
        firsts = []
        for more in [*reached[2 * number : 2 * number + 2], [divisors]]:
            firsts.append(len(buffers))
            buffers += more
        foldings.append(ops.folding(source.nbytes, op, firsts, len(reductions)))
        reductions += own

    plan, swaps_back = CollectivePlan(), []
    for source, target, twin in checked:
        if twin:
            out_of, swapped, into = (Position(len(buffers) + step, 0) for step in range(3))
            buffers += source.local(), _with_bytes_reversed(twin), target.local()
            plan.steps.append(Move(out_of, swapped, twin.nbytes))
            swaps_back.append(Move(swapped, into, twin.nbytes))
    if places:
        add_mapped_allreduce(plan, team.rank, team.size, foldings)
    else:
        for folding, (source, _) in zip(foldings, pairs, strict=True):
            add_allreduce(
                plan,
                team.rank,
                nodes_of(group),
                folding,
                ops.is_exact(source.dtype),
                team._runner.is_mapped(),
            )
    plan.steps += swaps_back

    arrays: list[Local | Remote] = [side.local() for each in checked for side in each[:2]]
    arrays += (place for side in places for place in side)
    twins = sum(each.twin.nbytes for each in checked if each.twin)
    return collective_schedule(team, "allreduce", plan, buffers, reductions, arrays, twins)


def _parts(team: Team, what: str, given: Any, *, written: bool) -> Parts:
    """Their arrays are ``OtherArray``s, since any region of this rank may be reduced."""
    return [
        HeldPart(name, cast(Any, elements.in_place(team._group, each, name, written=written)), None)
        for name, each in named(given, what)
    ]


def _pairs(sources: Any, targets: Any) -> list[tuple[OtherArray, OtherArray]]:
    """Each source, with its target."""
    both = zip(sources, targets or sources, strict=True)
    return [(source.array, target.array) for source, target in both]


def _check(team: Team, op: ops.OpOrMean, sources: Parts, targets: Parts) -> None:
    if targets and len(sources) != len(targets):
        raise ValueError(f"out must have one array for each of {len(sources)}, not {len(targets)}")
    read, written = [], []
    for source, target in _pairs(sources, targets):
        ops.check_plannable(team._group, op, ops.native(source.dtype))
        elements.check_out(target, source.shape, source.dtype)
        written.append(target.local())
        if not elements.is_same(source.local(), written[-1]):
            read.append(source.local())
    if overlap.clash(read, written):
        raise ValueError(
            "arrays of this allreduce overlap in memory, but a target must share none with another "
            "array, unless it is its own source"
        )


def _native_twin(team: Team, array: OtherArray) -> OtherArray | None:
    if array.dtype.isnative:
        return None
    on_host = not array.on_device
    twin, _ = elements.new_array(team._group, array.shape, ops.native(array.dtype), on_host=on_host)
    return elements.in_place(team._group, twin, "", written=True)


def _with_bytes_reversed(twin: OtherArray) -> Local:
    """Each number from its last byte to its first, so that a copy changes the byte order."""
    size = twin.dtype.itemsize // (2 if twin.dtype.kind == "c" else 1)
    form = Form.strided((twin.nbytes // size, size), (size, -1), 1, offset=size - 1)
    return Local(form, twin.address, twin.owner, twin.on_device)


def _places_on_every_rank(team: Team, sides: Sequence[Any]) -> list[list[Remote]]:
    """Collective. Where each rank has each side, if all lie in windows and all are mapped."""
    if team.size > RUN or not team._runner.is_mapped():
        return []
    located = [team._locate(side) for side in sides]
    own = [(place.segment.key, place.form) for place in located if place]
    everyone = team._group.gather(own)
    if any(len(theirs) < len(sides) for theirs in everyone):
        return []
    # A rank may have left a window by an exception.
    segments = team._segments
    if not all(team._group.gather(all(key in segments for each in everyone for key, _ in each))):
        return []
    return [
        [Remote(form, segments[key], rank) for rank, (key, form) in enumerate(side)]
        for side in zip(*everyone, strict=True)
    ]
