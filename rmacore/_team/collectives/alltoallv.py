"""``team.alltoallv``: consecutive rows of one array to each rank."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import checks
from rmacore._planners.collectives.copies import Parcel, add_pairwise
from rmacore._planners.collectives.steps import CollectivePlan
from rmacore._team.calls import dumps
from rmacore._team.collectives import elements
from rmacore._team.collectives.elements import Elements
from rmacore._team.collectives.opening import LARGE_RESULT, Checked, Opening, allocate, begin
from rmacore._team.collectives.runner import Runner
from rmacore._team.group import Group
from rmacore.toolkit._agreement import bare_record

_CALL = "alltoallv()"
_BARE = bare_record(_CALL)
_OPENING = Opening(_CALL, ["the shape of a row", "the dtype"])
_OPENING_ON_LINK = Opening(_CALL, _OPENING.facts, lambda _, suit_router: all(suit_router))
# Up to this many ranks all talk to each other: by a plan for all pairs if they are mapped, and else
# by a router, whose messages carry the counts with the rows.
_FEW_RANKS = 64


def alltoallv(runner: Runner, array: Any, counts: Any) -> tuple[Any, NDArray[np.int64]]:
    if runner.mapped:
        result = runner.group.alltoallv_by_post(_BARE, array, counts)
        if isinstance(result, tuple):
            return result
        runner.group.agreement.check_call(_CALL, result)
    group, size = runner.group, runner.group.size
    if runner.on_link and size <= _FEW_RANKS:
        (source, sent), by_router = begin(runner, _OPENING_ON_LINK, _check_on_link, (array, counts))
        if by_router:
            return runner.router()._send_sorted(source, sent)  # type: ignore[no-any-return]
    else:
        (source, sent), _ = begin(runner, _OPENING, _check, (array, counts))
    row = source.shape[1:]
    if not runner.is_mapped() or size > _FEW_RANKS:
        told = group.deliver({rank: dumps(count) for rank, count in enumerate(sent) if count})
        received = [told.get(rank, 0) for rank in range(size)]
        shape = sum(received), *row
        rows, target = group.together(_CALL, lambda: elements.new_array(group, shape, source.dtype))
        sides = (enumerate(_split(*side)) for side in ((source, sent), (target, received)))
        runner.swap_once(_CALL, *sides)
        return rows, np.array(received, np.int64)

    listed = group.transport.allgather(struct.pack(f"{size}q", *sent))
    table = memoryview(b"".join(listed)).cast("q")
    received = table[group.rank :: size].tolist()
    longest = max(table) * math.prod(row) * source.dtype.itemsize
    made = allocate(group, _CALL, ((sum(received), *row), source.dtype), size * longest)
    assert made
    sends, receives = _split(source, sent), _split(made[1], received)
    if not runner.copy_directly(longest, enumerate(sends), enumerate(receives)):
        nbytes = runner.length_class(longest)
        plan = runner.find(key := (_CALL, nbytes)) or runner.keep(
            key, _CALL, lambda plan: _add_all_pairs(plan, group.rank, size, nbytes), 2 * size
        )
        plan.run([*sends, *receives])
    return made[0], np.array(received, np.int64)


def _check(group: Group, array: Any, counts: Any) -> Checked[tuple[Elements, list[int]]]:
    source, sent = elements.readable(group, array, "the array"), _counts(counts, group.size)
    if not source.shape:
        raise ValueError("the array of alltoallv needs an axis of rows, but has shape ()")
    if sum(sent) != source.shape[0]:
        raise ValueError(
            f"the counts add up to {sum(sent)}, but the array has {source.shape[0]} rows"
        )
    return (elements.strided(group, source), sent), (source.shape[1:], source.dtype), None


def _check_on_link(group: Group, array: Any, counts: Any) -> Checked[tuple[Elements, list[int]]]:
    """Also states whether this rank's array suits a router.

    A large one does not, since a router cannot tell all ranks that one has no room for its result.
    """
    (source, sent), facts, _ = _check(group, array, counts)
    suits_router = isinstance(source, np.ndarray) and group.size * source.nbytes < LARGE_RESULT
    return (source, sent), facts, suits_router


def _counts(given: Any, size: int) -> list[int]:
    counts = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(counts, list | tuple | range):
        raise TypeError(f"counts must be a sequence of integers, not {type(given).__name__}")
    if len(counts) != size:
        raise ValueError(f"counts must have one entry for each of {size} ranks, not {len(counts)}")
    return [n if type(n) is int and n >= 0 else checks.count(n, "a count") for n in counts]


def _split(array: Elements, counts: Sequence[int]) -> list[Elements]:
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    if isinstance(array, np.ndarray):
        return [array[start:stop] for start, stop in spans]
    return [array.rows(start, stop) for start, stop in spans]


def _add_all_pairs(plan: CollectivePlan, rank: int, size: int, nbytes: int) -> None:
    sends, receives = ([Parcel(r, first + r, nbytes) for r in range(size)] for first in (0, size))
    add_pairwise(plan, rank, size, sends, receives)
