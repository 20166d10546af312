"""``plan_ghosts``: ghost rows of an unstructured mesh."""

from __future__ import annotations

from typing import Any, Literal

from numpy.typing import ArrayLike

from rmacore._planners.ghosts import MeshRows
from rmacore._planners.picks import Traffic
from rmacore._plans.binding import Argument, bindable
from rmacore._plans.parts import (
    Flow,
    HeldPart,
    element_facts,
    flow_schedule,
    updated_parts,
)
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective


@collective
def plan_ghosts(
    team: Team,
    array: Any,
    owned_ids: ArrayLike,
    ghost_ids: ArrayLike,
    owners: ArrayLike,
    *,
    reverse: Literal["sum", "min", "max"] | None = None,
) -> Schedule:
    """Plans the copying of owners' rows to their ghosts, or back. Collective; moves nothing.

    Args:
        array: a window, a view of one or the application's own array, whose rows are those of
            ``owned_ids`` and then those of ``ghost_ids``; or a list of such arrays. It is held by
            reference, and may be None if it would have no rows.
        owned_ids: the global ids of this rank's own rows, in any order.
        ghost_ids: the global ids of its ghosts. They may repeat, and may be its own.
        owners: the rank that owns each ghost.
        reverse: combine every ghost into its owner's row, in the same order on every run,
            and leave the ghosts as they are.

    Raises:
        ValueError: on every rank, if on any an owned id repeats, a ghost's owner does not have
            its id, or a length is wrong.
        IndexError: on every rank, if on any an owner is no rank of the team.
        TypeError: on every rank, if on any the ids are not integers.
        MismatchError: the ranks disagree on a dtype or on ``reverse``.
    """

    def checked_arguments() -> tuple[MeshRows, list[HeldPart | None]]:
        check_reverse(reverse)
        rows = MeshRows(team.rank, team.size, owned_ids, ghost_ids, owners)
        return rows, updated_parts(team, array, (rows.count,), empty=not rows.count)

    rows, parts = team._together(
        "plan_ghosts",
        checked_arguments,
        lambda checked: {"reverse": reverse, **element_facts(checked[1])},
    )
    requests = team.exchange(rows.requests)
    originals = team._together("plan_ghosts", lambda: rows.originals(requests))
    traffic = Traffic(originals, rows.ghosts)
    if reverse:
        traffic = traffic.reversed()
    name = f"ghosts ({reverse} into owners)" if reverse else "ghosts"
    return bindable(
        team,
        [Argument("array", array, parts, written=True)],
        lambda parts: flow_schedule(team, name, [Flow(p, p, traffic) for p in parts], reverse),
    )


def check_reverse(reverse: object) -> None:
    if not isinstance(reverse, str | None) or reverse not in (None, "sum", "min", "max"):
        raise ValueError(f"reverse must be None, 'sum', 'min' or 'max', not {reverse!r}")
