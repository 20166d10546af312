"""Explains, in the same words on every rank, why a map of blocks cannot be carried out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rmacore._errors import CapacityError
from rmacore._plans.blocks_arguments import Arguments
from rmacore._team.team import Team

_MOST_NAMED = 4


class _Findings(NamedTuple):
    clashes: list[tuple[int, int, int]]
    """Some of one rank's blocks that share a destination: its rank, its index, and their slot."""
    strays: list[tuple[int, int, int]]
    """The same for some whose index is out of range."""
    reach: dict[int, int]
    """One more than the greatest index that it names on each rank."""


def diagnose(team: Team, arguments: Arguments, count: int, wrong_slot: int | None) -> Exception:
    """Collective. This rank is to get ``count`` blocks, and found fault with ``wrong_slot``."""
    states = team.allgather((arguments.capacity, count, wrong_slot))
    capacities, counts, wrong_slots = zip(*states, strict=True)
    findings: list[_Findings] = team.allgather(_search(arguments, capacities, wrong_slots))

    clashes = [(*clash, rank) for rank, found in enumerate(findings) for clash in found.clashes]
    if clashes:
        to, index, _, _ = min(clashes)
        names = (f"slot {c[2]} of rank {c[3]}" for c in clashes if c[:2] == (to, index))
        return ValueError(
            f"two blocks for one slot: slot {index} of rank {to} is the target of {_some(names)}"
        )
    strays = [(*stray, rank) for rank, found in enumerate(findings) for stray in found.strays]
    overfull = any(count > slots for count, slots in zip(counts, capacities, strict=True))
    if not overfull or any(index < 0 for _, index, _, _ in strays):
        names = (
            f"slot {slot} of rank {rank} goes to index {index} of rank {to} "
            f"({capacities[to]} slots)"
            for to, index, slot, rank in strays
        )
        return IndexError(f"dest_indices is out of range: {_some(names)}")
    needed = list(counts)
    for found in findings:
        for to, reach in found.reach.items():
            needed[to] = max(needed[to], reach)
    names = (
        f"rank {rank} has {has} and needs {needs}"
        for rank, (has, needs) in enumerate(zip(capacities, needed, strict=True))
        if needs > has
    )
    return CapacityError(f"too few slots: {_some(names)}", needed)


def _search(
    arguments: Arguments, capacities: Sequence[int], wrong_slots: Sequence[int | None]
) -> _Findings:
    found = _Findings([], [], {})
    if arguments.indices is None:
        return found
    for to, slots in arguments.departures.slots.items():
        indices = arguments.indices[slots]
        found.reach[to] = int(indices.max()) + 1
        outside = (indices < 0) | (indices >= capacities[to])
        clashing = ~outside & (indices == wrong_slots[to])
        for into, chosen in (found.clashes, clashing), (found.strays, outside):
            for place in np.flatnonzero(chosen)[: _MOST_NAMED + 1]:
                into.append((to, int(indices[place]), int(slots[place])))
    return found


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return " and ".join(listed[:_MOST_NAMED] + ["more"] * (len(listed) > _MOST_NAMED))
