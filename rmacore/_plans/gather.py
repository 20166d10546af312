"""``scatter`` and ``gather``: between a whole array on one rank and the parts of a layout."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._errors import checks
from rmacore._layouts import Block, Boxes, Layout
from rmacore._memory.forms import Form, Int64s
from rmacore._native import core
from rmacore._planners.collectives.copies import Parcel, add_pairwise
from rmacore._planners.collectives.steps import CollectivePlan
from rmacore._planners.picks import Transfer, forms_by_peer
from rmacore._planners.reshard import reshard_traffic
from rmacore._team.collectives import elements
from rmacore._team.collectives.elements import Buffer, Elements
from rmacore._team.collectives.opening import Checked, Kind, Opening, allocate, begin
from rmacore._team.collectives.runner import Runner
from rmacore._team.group import Group
from rmacore._team.team import Team, require_team
from rmacore.toolkit._agreement import agreed, bare_record, require_agreement

_MOST_LAYOUTS = 16
_BARE_GATHER = bare_record("gather()")
_stackings: dict[Hashable, tuple[int, tuple[int, ...]] | None] = {}


def scatter(team: Team, whole: Any, layout: Layout, root: int = 0) -> Any:
    """Collective. This rank's part of the root's array, as a new ``team.xp`` array.

    ``whole`` has the shape ``layout.shape``, with any further axes after those. The other ranks'
    is ignored. If the layout has no axes, a rank that owns nothing gets None. A wrong argument on
    one rank raises on all.
    """
    require_team(team, "scatter")
    return team._group.communicate(_move, team._runner, _SCATTER, _check_whole, whole, layout, root)


def gather(team: Team, part: Any, layout: Layout, root: int | None = 0) -> Any:
    """Collective. The whole array on the root, as a new ``team.xp`` array, and None elsewhere.

    With ``root=None`` every rank gets it. ``part`` has the shape ``layout.local_shape(team.rank)``,
    with any further axes after those, and may be None where it is empty. An element that several
    ranks hold is taken from one of them, and one that no rank holds is a ``ValueError``. A wrong
    argument on one rank raises on all.
    """
    require_team(team, "gather")
    return team._group.communicate(_gather, team._runner, part, layout, root)


def _gather(runner: Runner, part: Any, layout: Any, root: Any) -> Any:
    if runner.mapped:
        group = runner.group
        stacking = None
        if type(layout) is Block:
            # By its fingerprint, since hashing a layout takes as long as the whole call.
            if (key := (layout._fingerprint, group.rank, group.size)) not in _stackings:
                if len(_stackings) >= _MOST_LAYOUTS:
                    _stackings.clear()
                _stackings[key] = _stacking(layout, group.rank, group.size)
            stacking = _stackings.get(key)
        result = group.gather_by_post(_BARE_GATHER, part, stacking, root)
        if type(result) is not bytes:
            return result
        group.agreement.check_call(_GATHER.call, result)
    return _move(runner, _GATHER, _check_part, part, layout, root)


def _stacking(layout: Block, rank: int, size: int) -> tuple[int, tuple[int, ...]] | None:
    """A number for the layout and this rank's shape, if the parts are rows in rank order."""
    if layout._ranks_needed() > size or not layout.shape:
        return None
    rows = [layout._spans(each)[0] for each in range(size)]
    whole_rows = all(layout.local_shape(each)[1:] == layout.shape[1:] for each in range(size))
    ends = [0, *(span.stop for span in rows)]
    if not whole_rows or [*(span.start for span in rows), layout.shape[0]] != ends:
        return None
    digest = hashlib.blake2b(layout._fingerprint.encode(), digest_size=7).digest()
    return int.from_bytes(digest) + 1, layout.local_shape(rank)


class _Side:
    """What a rank sends or receives, by peer, with the forms of that in the latest array."""

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self._transfers = transfers
        self.peers = list(dict.fromkeys(transfer.peer for transfer in transfers))
        self._latest: tuple[object, list[tuple[Int64s, Form]]] = None, []

    def buffers(self, array: Elements | None) -> list[Buffer]:
        if array is None:
            return []
        shape, strides, dtype = key = array.shape, array.strides, array.dtype
        known, forms = self._latest
        if known != key:
            assert strides is not None
            joined = forms_by_peer(self._transfers, element_form(dtype), shape, strides).values()
            _, forms = self._latest = key, [(form.code, form) for form in joined]
        if isinstance(array, np.ndarray):
            address = core.address_of(array)
            return [(address, code, form, array, False) for code, form in forms]
        return [(array.address, *each, array.owner, array.on_device) for each in forms]


class _Pattern:
    """One rank's share of a scatter or a gather."""

    def __init__(
        self, layout: Layout, root: int | None, rank: int, size: int, gathers: bool
    ) -> None:
        if (needed := layout._ranks_needed()) > size:
            raise ValueError(f"the layout needs {needed} ranks, but the team has {size}: {layout}")
        everything = (slice(None),) * len(layout.shape)
        boxes = [everything] * size if root is None else [*[None] * root, everything]
        whole = Boxes(layout.shape, boxes)
        source, target = (layout, whole) if gathers else (whole, layout)
        sends, receives = reshard_traffic(source, target, rank)
        self.sends, self.receives = _Side(sends), _Side(receives)
        self.root = root
        self.facts = layout._fingerprint, root
        self.elements = math.prod(layout.shape)
        self.part_shape = layout.local_shape(rank)
        self.is_empty = layout._owned(rank) is None
        # Where a layout has no axes, no shape is that of an empty part.
        self.result_shape = None if self.is_empty and not layout.shape else self.part_shape
        if gathers:
            self.result_shape = layout.shape if root in (None, rank) else None


_pattern = functools.lru_cache(maxsize=_MOST_LAYOUTS)(_Pattern)

_Checked = Checked[tuple[_Pattern, Elements | None]]
"""The statement is the shape of the further axes, and the dtype."""


def _checked_pattern(group: Group, layout: Any, root: Any, gathers: bool) -> _Pattern:
    if not isinstance(layout, Layout):
        raise TypeError(
            f"layout must be a Block, a BlockCyclic or a Boxes, not {type(layout).__name__}"
        )
    if not (type(root) is int and 0 <= root < group.size) and not (root is None and gathers):
        root = checks.rank(root, group.size)
    return _pattern(layout, root, group.rank, group.size, gathers)


def _check_whole(group: Group, whole: Any, layout: Any, root: Any) -> _Checked:
    pattern = _checked_pattern(group, layout, root, False)
    if group.rank != root:
        return (pattern, None), pattern.facts, None
    source = elements.readable(group, whole, "whole")
    return _stated(group, pattern, source, "whole", layout.shape)


def _check_part(group: Group, part: Any, layout: Any, root: Any) -> _Checked:
    pattern = _checked_pattern(group, layout, root, True)
    shape = pattern.part_shape
    if part is None and not pattern.is_empty:
        raise ValueError(f"part is None, but rank {group.rank} has a part of shape {shape}")
    source = None if part is None else elements.readable(group, part, "part")
    # Any empty array stands for an empty part, unless nothing else can give the dtype.
    if source is None or (0 in shape and 0 in source.shape and pattern.elements):
        return (pattern, None), pattern.facts, None
    return _stated(group, pattern, source, "part", shape)


def _stated(
    group: Group, pattern: _Pattern, source: Elements, what: str, shape: tuple[int, ...]
) -> _Checked:
    if source.shape[: len(shape)] != shape:
        raise ValueError(
            f"{what} has shape {source.shape}, but on rank {group.rank} the layout needs shape "
            f"{shape}, with any further axes after these"
        )
    kind = source.shape[len(shape) :], source.dtype
    return (pattern, elements.strided(group, source)), pattern.facts, kind


def _settle(facts: object, kinds: Sequence[Kind | None]) -> Kind:
    names = "the trailing axes", "the dtype"
    require_agreement("gather()", [dict(zip(names, kind or (), strict=False)) for kind in kinds])
    kind = next(filter(None, kinds), None)
    if kind is None:
        raise agreed(ValueError("part is None on every rank, so the result has no dtype"))
    return kind


_SCATTER, _GATHER = (
    Opening(call, ["the layout", "the root"], _settle) for call in ("scatter()", "gather()")
)


def _move(runner: Runner, opening: Opening, check: Callable[..., _Checked], *arguments: Any) -> Any:
    (pattern, source), kind = begin(runner, opening, check, arguments)
    group, (trailing, dtype), call = runner.group, kind, opening.call
    shape, most = pattern.result_shape, pattern.elements * math.prod(trailing) * dtype.itemsize
    made = allocate(group, call, None if shape is None else (shape + trailing, dtype), most)
    result, target = made or (None, None)
    outgoing, incoming = pattern.sends.buffers(source), pattern.receives.buffers(target)
    sends = zip(pattern.sends.peers, outgoing, strict=True)
    receives = zip(pattern.receives.peers, incoming, strict=True)
    # A single root has its own part to copy, so the others write theirs.
    pushed = opening is _GATHER and pattern.root is not None
    if runner.copy_directly(most // group.size, sends, receives, pushed):
        return result
    buffers: list[Any] = outgoing + incoming

    def write(plan: CollectivePlan) -> None:
        peers, sent = pattern.sends.peers + pattern.receives.peers, len(pattern.sends.peers)
        parcels = [Parcel(peer, at, buffers[at][2].nbytes) for at, peer in enumerate(peers)]
        add_pairwise(plan, group.rank, group.size, parcels[:sent], parcels[sent:])

    key = call, pattern.facts, kind
    (runner.find(key) or runner.keep(key, call, write, len(buffers))).run(buffers)
    return result
