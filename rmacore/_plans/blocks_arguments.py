"""The checks that one rank can make of the arguments of ``plan_blocks``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._errors import checks
from rmacore._memory import overlap
from rmacore._memory.arrays import Array, host_integers
from rmacore._memory.forms import Form, Int64s
from rmacore._planners.blocks.routing import MOST_SLOTS, Departures, depart
from rmacore._plans.legs import plan_array
from rmacore._plans.parts import HeldPart
from rmacore._team.team import Team
from rmacore.api import Local

_DEFAULT_SCRATCH = 2 << 20
_DEFAULT_SHARE = 32
"""Without a budget, scratch is this share of the arrays if that is more, to bound the rounds."""


class Column(NamedTuple):
    """One of the arrays that travel together."""

    array: Array
    block: Form
    """Its bytes in slot 0."""

    def over(self, form: Form) -> Local:
        return Local(form, self.array.address, self.array.owner, self.array.on_device)

    @property
    def whole(self) -> Local:
        return self.over(self.block.repeated(self.array.shape[0], self.array.strides[0]))


class Arguments(NamedTuple):
    kinds: list[tuple[tuple[int, ...], np.dtype[Any]]]
    """The block shape and the dtype of each array."""
    parts: list[HeldPart]
    columns: list[Column]
    """The arrays whose blocks are not empty."""
    capacity: int
    """This rank's slots."""
    ranks: Int64s
    indices: Int64s | None
    departures: Departures
    scratch: int
    """The budget, in blocks."""
    planner: str
    order: str
    edge_chunk: int

    @property
    def block_bytes(self) -> int:
        return sum(column.block.nbytes for column in self.columns)

    def shared(self) -> Mapping[str, object]:
        """What must be the same on all the ranks that have it."""
        shared: dict[str, object] = {"planner": self.planner, "order": self.order}
        if self.kinds:
            shared["the block shapes"], shared["the dtypes"] = map(
                list, zip(*self.kinds, strict=True)
            )
        if self.departures.live.size:
            shared["whether dest_indices is given"] = self.indices is not None
        return shared


def check_arguments(
    team: Team,
    blocks: Any,
    dest_ranks: Any,
    dest_indices: Any,
    scratch: int | None,
    planner: str,
    order: str,
    edge_chunk: int,
) -> Arguments:
    """Checks them locally. Each error names this rank, since all the others raise it too."""
    rank = team.rank
    if planner not in ("balanced", "cyclic"):
        raise ValueError(f"planner is {planner!r} on rank {rank}: use 'balanced' or 'cyclic'")
    if order not in ("source", "any"):
        raise ValueError(f"order is {order!r} on rank {rank}: use 'source' or 'any'")
    edge_chunk = checks.integer(edge_chunk, f"edge_chunk on rank {rank}")
    if edge_chunk < 1:
        raise ValueError(f"edge_chunk is {edge_chunk} on rank {rank}: it must be at least 1")

    parts = _parts(team, blocks)
    columns = columns_of(parts)
    capacity = parts[0].array.shape[0] if parts else 0
    if capacity > MOST_SLOTS:
        raise ValueError(
            f"rank {rank} has {capacity} slots, and {MOST_SLOTS} is the most: use larger blocks"
        )
    ranks = host_integers(
        () if dest_ranks is None else dest_ranks, f"dest_ranks on rank {rank}", "slot"
    )
    if ranks.size > capacity:
        raise ValueError(
            f"dest_ranks on rank {rank} has {ranks.size} entries, but there are {capacity} slots"
        )
    indices = None
    if dest_indices is not None:
        indices = host_integers(dest_indices, f"dest_indices on rank {rank}", "slot")
        if indices.size != ranks.size:
            raise ValueError(
                f"dest_indices on rank {rank} has {indices.size} entries, "
                f"but dest_ranks has {ranks.size}"
            )
    budget = _budget(scratch, sum(column.block.nbytes for column in columns), capacity, rank)
    departures = depart(rank, team.size, ranks, indices)
    kinds = [(part.array.shape[1:], part.array.dtype) for part in parts]
    return Arguments(
        kinds,
        parts,
        columns,
        capacity,
        ranks,
        indices,
        departures,
        budget,
        planner,
        order,
        edge_chunk,
    )


def columns_of(parts: Sequence[HeldPart | None]) -> list[Column]:
    """Of the arrays whose blocks are not empty."""
    columns = []
    for array in (part.array for part in parts if part):
        block = element_form(array.dtype)
        for times, step in zip(array.shape[:0:-1], array.strides[:0:-1], strict=True):
            block = block.repeated(times, step)
        columns.append(Column(array, block))
    return [column for column in columns if column.block.nbytes]


def _parts(team: Team, blocks: Any) -> list[HeldPart]:
    is_list = isinstance(blocks, list | tuple)
    given = blocks if is_list else [blocks]
    if all(each is None for each in given):
        return []
    parts = []
    for number, each in enumerate(given):
        what = f"blocks{f'[{number}]' if is_list else ''} on rank {team.rank}"
        array = plan_array(team, each, what, writable=True)
        if not array.shape:
            raise ValueError(f"{what} has no axis: its first one must count the slots")
        parts.append(HeldPart(what, array, None))
    lengths = [part.array.shape[0] for part in parts]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the arrays of rank {team.rank} travel together, so they need the same number of "
            f"slots, but they have {lengths}"
        )
    if overlap.clash([], [column.whole for column in columns_of(parts)]):
        raise ValueError(
            f"blocks overlap in memory on rank {team.rank}: no byte may be in two of the arrays, "
            "or twice in one"
        )
    return parts


def _budget(scratch: int | None, block_bytes: int, capacity: int, rank: int) -> int:
    if scratch is None:
        scratch = max(_DEFAULT_SCRATCH, block_bytes, capacity * block_bytes // _DEFAULT_SHARE)
    scratch = checks.integer(scratch, f"scratch on rank {rank}")
    if scratch < block_bytes:
        raise ValueError(
            f"scratch is {scratch} bytes on rank {rank}: it must hold at least one block, "
            f"which is {block_bytes} bytes"
        )
    return min(scratch // block_bytes, MOST_SLOTS) if block_bytes else MOST_SLOTS
