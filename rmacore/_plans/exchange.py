"""Any fixed set of puts or accumulates, as a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from rmacore._errors import checks
from rmacore._plans.legs import exchange_schedule, window_segment
from rmacore._team.calls import dumps
from rmacore._team.regions import operands
from rmacore._team.regions.region import Region
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective
from rmacore._team.windows import Window
from rmacore.api import Local

_NAME = "plan_exchange"


class _Transfer(NamedTuple):
    source: Local
    target: Region
    dtype: np.dtype[Any] | None


@collective
def plan_exchange(
    team: Team,
    transfers: Iterable[tuple[Any, Region]],
    *,
    op: Literal["sum", "min", "max"] | None = None,
) -> Schedule:
    """Collective. Plans ``region.put(source)`` for each ``(source, region)`` of every rank.

    With ``op`` they are accumulates, whose results are the same on every run. A source is a region
    of this rank, a typed buffer or a view of a window. Raises ``ValueError`` on every rank if a
    source overlaps a target or, without ``op``, two targets overlap.
    """

    def check() -> list[_Transfer]:
        if op is not None:
            checks.op(op, checks.BASIC_OPS)
        return [_checked(team, pair, op is not None) for pair in transfers]

    checked = team._together(_NAME, check, lambda _: {"op": op})
    sends, receives, dtypes = [], [], []
    announced = defaultdict(list)
    for source, target, dtype in checked:
        storage, form = target._storage, target._selection().form
        sends.append((team.rank if storage.here else storage.rank, source))
        if storage.here:
            receives.append((team.rank, storage.local(form)))
            dtypes.append(dtype)
        else:
            announced[storage.rank].append((storage.remote(form).segment.key, form, dtype))
    incoming = team._group.deliver({rank: dumps(entries) for rank, entries in announced.items()})

    def accept() -> None:
        for sender, entries in incoming.items():
            for key, form, dtype in entries:
                own = team._windows.windows[window_segment(team, key).key]._own_region()
                receives.append((sender, own._storage.local(form)))
                dtypes.append(dtype)

    team._together(_NAME, accept)
    return exchange_schedule(team, _NAME, sends, receives, op=op, dtypes=dtypes)


def _checked(team: Team, pair: Any, reducing: bool) -> _Transfer:
    if not isinstance(pair, Sequence) or len(pair) != 2 or not isinstance(pair[1], Region):
        raise TypeError(f"{_NAME} takes (source, region) pairs, not {pair!r}")
    source, target = pair
    if target._storage.group not in (None, team._group):
        raise ValueError(f"{target!r} belongs to another team")
    selection = target._resolved()
    target._check_writable("a target", repeats_allowed=reducing)
    side = operands.local_side(source, "a source")
    if side is not None and not isinstance(source, Region | Window):
        place = side._storage.local(side._selection().form)
        side = side if not place.nbytes or team._locate(place) else None
    if side is None:
        raise TypeError(
            f"a source of {_NAME} is a region of this rank, a typed buffer or a view of a window, "
            f"not this {type(source).__name__}, which may be a copy that would be sent stale for "
            "ever: write rma.local(array)[index]"
        )
    data = operands.matched_source(side, selection)
    operands.check_reachable(team._group, data)
    return _Transfer(data, target, operands.reduced_dtype(selection))
