"""``plan_halo``: ghost cells around the parts of a ``Block`` layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rmacore._layouts import Block
from rmacore._layouts.arguments import Widths, truth, truth_per_axis, widths_per_axis
from rmacore._planners.halo import halo_traffic, has_ghosts
from rmacore._plans.binding import Argument, Parts, bindable
from rmacore._plans.ghosts import check_reverse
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
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective
from rmacore.toolkit._agreement import Round


class _Halo(NamedTuple):
    """The checked options for one layout."""

    layout: Block
    widths: tuple[tuple[int, int], ...]
    periodic: tuple[bool, ...]
    corners: bool
    fill_empty: bool


@collective
def plan_halo(
    team: Team,
    array: Any,
    layout: Block | Sequence[Block],
    width: Widths = 1,
    *,
    periodic: bool | Sequence[bool] = False,
    corners: bool = True,
    reverse: Literal["sum", "min", "max"] | None = None,
    fill_empty: bool = False,
) -> Schedule:
    """Plans the filling of the ghost cells around each rank's part. Collective; moves nothing.

    Ghosts beyond an edge that is not periodic are left alone.
    A halo may be wider than the neighbouring part, or than a whole periodic axis.

    Args:
        array: a window, a view of one or the application's own array, of shape
            ``layout.local_shape(team.rank, halo=width)`` with any further axes after those; or a
            list of such arrays. It is held by reference, and may be None if it has nothing to fill.
        layout: of all the arrays, or a list with one for each.
        width: of the halo, on all axes or on each. An axis's entry may be a pair, low and high.
        periodic: whether the array wraps around, on all axes or on each.
        corners: whether to fill the ghosts that lie outside the part on several axes at once.
        reverse: combine each ghost that would be filled into the cell that it mirrors, in the same
            order on every run, and leave the ghosts as they are.
        fill_empty: whether an empty part's ghosts are filled too, from its place in the grid.

    Raises:
        TypeError, ValueError: on every rank, for a wrong argument on any.
        MismatchError: the ranks disagree on a dtype, the layout or one of the options.
    """

    def checked_halo(name: str, layout: object) -> _Halo:
        if not isinstance(layout, Block):
            raise TypeError(f"{name} of a halo must be a Block, not {type(layout).__name__}")
        check_ranks(team, layout, name)
        ndim = len(layout.shape)
        return _Halo(
            layout,
            widths_per_axis(width, "width", ndim),
            truth_per_axis(periodic, "periodic", ndim),
            truth(corners, "corners"),
            truth(fill_empty, "fill_empty"),
        )

    def check(own: Round) -> tuple[list[_Halo], Parts]:
        check_reverse(reverse)
        is_listed = isinstance(layout, list | tuple)
        halos = [checked_halo(*entry) for entry in named(layout, "the layout")]
        # Options first: where ranks disagree on one, a wrong shape is only the symptom.
        own.facts.append({**_option_facts(halos), "reverse": reverse})
        arrays = named(array, "array", len(halos))
        if not is_listed:
            halos *= len(arrays)
        elif len(arrays) != len(halos):
            raise ValueError(f"there are {len(halos)} layout(s) for {len(arrays)} array(s)")
        parts = [_held(team, *entry, halo) for entry, halo in zip(arrays, halos, strict=True)]
        refuse_overlap(targets=parts)
        if array is None:  # It stands for as many as the others have.
            halos, parts = [], []
        own.facts.append(element_facts(parts))
        return halos, parts

    (halos, parts), _ = team._group.agree("plan_halo", check)
    traffics = {halo: halo_traffic(halo.layout, team.rank, *halo[1:]) for halo in set(halos)}
    each = [traffics[halo].reversed() if reverse else traffics[halo] for halo in halos]
    name = f"halo ({reverse} into owners)" if reverse else "halo"

    def plan(parts: Parts) -> Schedule:
        return flow_schedule(team, name, list(map(Flow, parts, parts, each)), reverse)

    return bindable(team, [Argument("array", array, parts, written=True)], plan)


def _option_facts(halos: Sequence[_Halo]) -> dict[str, object]:
    names = "the layout", "the width", "periodic", "corners", "fill_empty"
    rows = [(halo.layout._fingerprint, *halo[1:]) for halo in halos]
    # A list of equal values is stated as one, which is what it means.
    return {
        name: values[0] if len(set(values)) == 1 else values
        for name, values in zip(names, zip(*rows, strict=True), strict=True)
    }


def _held(team: Team, name: str, given: Any, halo: _Halo) -> HeldPart | None:
    shape = halo.layout.local_shape(team.rank, halo.widths)
    is_idle = 0 in shape or not has_ghosts(halo.layout, team.rank, halo.fill_empty)
    return held_part(team, name, given, shape, empty=is_idle, writable=True)
