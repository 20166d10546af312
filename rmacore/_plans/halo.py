"""``plan_halo``: ghost cells around the parts of a ``Block`` layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rmacore._layouts import Block
from rmacore._layouts.arguments import Integers, integer_per_axis, is_sequence, one_per_axis
from rmacore._planners.halo import halo_traffic
from rmacore._plans.binding import Argument, bindable
from rmacore._plans.parts import (
    Flow,
    check_ranks,
    element_facts,
    flow_schedule,
    updated_parts,
)
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective
from rmacore.toolkit._agreement import Round


@collective
def plan_halo(
    team: Team,
    array: Any,
    layout: Block,
    width: Integers = 1,
    *,
    periodic: bool | Sequence[bool] = False,
    corners: bool = True,
) -> Schedule:
    """Plans the filling of the ghost cells around each rank's part. Collective; moves nothing.

    Ghosts beyond an edge that is not periodic, and those of an empty part, are left alone.
    A halo may be wider than the neighbouring part, or than a whole periodic axis.

    Args:
        array: a window, a view of one or the application's own array, of shape
            ``layout.local_shape(team.rank, halo=width)`` with any further axes after those; or a
            list of such arrays. It is held by reference, and may be None if the part is empty.
        width: of the halo, on all axes or on each.
        periodic: whether the array wraps around, on all axes or on each.
        corners: whether to fill the ghosts that lie outside the part on several axes at once.

    Raises:
        TypeError, ValueError: on every rank, for a wrong argument on any.
        MismatchError: the ranks disagree on a dtype, the layout or one of the options.
    """

    def checked_options() -> tuple[tuple[int, ...], tuple[bool, ...], bool]:
        if not isinstance(layout, Block):
            raise TypeError(f"the layout of a halo must be a Block, not {type(layout).__name__}")
        check_ranks(team, layout, "the layout")
        ndim = len(layout.shape)
        wraps = one_per_axis(periodic, "periodic", ndim) if is_sequence(periodic) else None
        return (
            integer_per_axis(width, "width", ndim, 0),
            tuple(_truth(wrap, "periodic") for wrap in wraps or [periodic] * ndim),
            _truth(corners, "corners"),
        )

    def check(own: Round) -> tuple[Any, ...]:
        options = checked_options()
        # Options first: where ranks disagree on one, a wrong shape is only the symptom.
        names = ("the layout", "the width", "periodic", "corners")
        own.facts.append(dict(zip(names, (layout._fingerprint, *options), strict=True)))
        shape, empty = layout.local_shape(team.rank, options[0]), layout._owned(team.rank) is None
        parts = updated_parts(team, array, shape, empty=empty)
        own.facts.append(element_facts(parts))
        return *options, parts

    (widths, wraps, with_corners, parts), _ = team._group.agree("plan_halo", check)
    traffic = halo_traffic(layout, team.rank, widths, wraps, with_corners)
    return bindable(
        team,
        [Argument("array", array, parts, written=True)],
        lambda parts: flow_schedule(team, "halo", [Flow(part, part, traffic) for part in parts]),
    )


def _truth(value: object, what: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)
