"""``plan_tensors``: named tensors, from the ranks that hold them to the ranks that want them.

Every rank hears what all hold. Each receiver then chooses its suppliers, and asks them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._memory.casts import check_receivable
from rmacore._planners.tensors import Chooser, Holder, Holdings, Index, box_at
from rmacore._plans.binding import Argument, Parts, bindable
from rmacore._plans.casts import checked_cast, received_from, sent_as
from rmacore._plans.legs import exchange_schedule
from rmacore._plans.parts import HeldPart, memory_order, refuse_overlap
from rmacore._plans.tensors_arguments import (
    Inventory,
    Place,
    read_again,
    read_plain,
    read_tensors,
    ties,
)
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team, collective
from rmacore.api import Local
from rmacore.toolkit._agreement import Round
from rmacore.toolkit._node.program import NativeRun

_CALL = "plan_tensors"
# Targets of this size in all would have left the cache before they are read.
_UNCACHED_BYTES = 32 << 20


_End = tuple[int, int, Index, Index, Sequence[int] | None, np.dtype[Any]]
"""One end of a transfer: the peer; the number of this rank's part, and the start and the shape in
it; the order in which both ends walk the axes; and the peer's dtype. It is quick to pickle."""


class _Statement(NamedTuple):
    """What a rank tells all the others."""

    held: Inventory
    wanted_shapes: dict[str, Index | None]


@collective
def plan_tensors(
    team: Team,
    *,
    send: Mapping[str, Any] | None = None,
    receive: Mapping[str, Any] | None = None,
    cast: bool = False,
) -> Schedule:
    """Plans the copying of named tensors, however each side has cut them. Collective.

    Every wanted element is sent once, straight from a rank that holds it: the receiver itself if
    it can, and otherwise replicas share the work. A name that nobody wants is not sent.

    Args:
        send, receive: what this rank holds, and what it wants. Each name has an array, which is
            the whole tensor; a ``Part`` or a list of them; or a PyTorch ``DTensor`` or
            ``Parameter``. ``send`` also takes sharded JAX arrays. All are held by reference. Tied
            targets, the same memory under two names, are filled from the first.
        cast: lets this rank receive one real floating type as another. The bits are those of
            ``astype``, and the narrower type travels.

    Raises:
        TypeError: on every rank, if on any the dtypes differ without ``cast``, or an argument has
            the wrong type.
        ValueError: on every rank, if nobody holds a wanted element, two shapes of one tensor
            differ, a ``DTensor`` is ``Partial``, or a target overlaps another array in part.
    """
    group = team._group

    def read() -> tuple[tuple[Any, ...], _Statement]:
        checked_cast(cast)
        held, sources = read_tensors(team, send, "send", writable=False)
        wanted, targets = read_tensors(team, receive, "receive", writable=True)
        tied = ties(wanted.places, targets)
        _refuse_overlap(sources, targets, tied)
        return (held, sources, wanted, targets, tied), _Statement(held, wanted.shapes)

    (held, sources, wanted, targets, tied), statements = group.share(_CALL, read)
    receives: list[_End] = []
    requests: dict[int, list[_End]] = defaultdict(list)

    def choose(_: Round) -> Mapping[int, object]:
        receivers = sum(bool(each.wanted_shapes) for each in statements[: team.rank])
        suppliers = _Suppliers(statements, team.rank, receivers, cast)
        for number, (place, target) in enumerate(zip(wanted.places, targets, strict=True)):
            if number not in tied:
                for request, end in suppliers.ends(number, place, target):
                    requests[end[0]].append(request)
                    receives.append(end)
        return {peer: ends for peer, ends in requests.items() if peer != team.rank}

    asked = group.swap(_CALL, choose)[0] | {team.rank: requests[team.rank]}
    sends = [end for ends in asked.values() for end in ends]
    arguments = [
        Argument(
            what,
            given,
            parts,
            written,
            partial(read_again, team, inventory, what, writable=written),
            partial(read_plain, inventory, what),
        )
        for what, given, inventory, parts, written in [
            ("send", send, held, sources, False),
            ("receive", receive, wanted, targets, True),
        ]
    ]
    plan, check = partial(_schedule, team, sends, receives), partial(_check_bound, wanted, tied)
    return bindable(team, arguments, plan, check)


class _Suppliers:
    """All that the ranks hold, as one receiver sees it. It is the ``turn``-th of the receivers."""

    def __init__(self, statements: Sequence[_Statement], rank: int, turn: int, cast: bool) -> None:
        self._rank, self._cast, self._chooser = rank, cast, Chooser(turn)
        self._shapes = _stated_shapes(statements)
        self._held: dict[str, list[tuple[Holder, Place]]] = defaultdict(list)
        self._holdings: dict[str, Holdings] = {}
        for sender, statement in enumerate(statements):
            for number, place in enumerate(statement.held.places):
                if 0 not in place.shape:
                    self._held[place.name].append(((sender, number), place))

    def ends(self, number: int, place: Place, target: HeldPart) -> list[tuple[_End, _End]]:
        """For each transfer into a target: the sender's end and this rank's."""
        if 0 in place.shape:
            return []
        name, rank, wanted = place.name, self._rank, box_at(place.start, place.shape)
        holdings, what = self._holdings_of(name), f"{target.name} on rank {rank}"
        (first_rank, _), first = self._held[name][0]
        if len(first.shape) != len(place.shape):
            raise ValueError(
                f"{name!r} has {len(first.shape)} axes on rank {first_rank}, "
                f"but {what} has {len(place.shape)}"
            )
        if first.dtype != place.dtype:
            source = f"send[{name!r}] on rank {first_rank}"
            check_receivable(first.dtype, place.dtype, self._cast, source, what)
        if (pieces := self._chooser.pieces(holdings, wanted)) is None:
            raise ValueError(
                f"{what} wants element {holdings.first_missing(wanted)} of {name!r}, "
                "but no rank holds it"
            )
        order = memory_order(target.array)
        return [
            (
                (rank, their_number, there, shape, order, place.dtype),
                (sender, number, here, shape, order, first.dtype),
            )
            for (sender, their_number), there, here, shape in pieces
        ]

    def _holdings_of(self, name: str) -> Holdings:
        if name not in self._holdings:
            if not (held := self._held[name]):
                raise ValueError(f"rank {self._rank} wants {name!r}, but no rank holds any of it")
            for holder, place in held:
                self._check_fits(holder[0], place, held[0][0][0], held[0][1])
            boxes = [(holder, box_at(place.start, place.shape)) for holder, place in held]
            self._holdings[name] = Holdings(boxes, self._rank)
        return self._holdings[name]

    def _check_fits(self, rank: int, place: Place, first_rank: int, first: Place) -> None:
        name, start, shape, dtype = place
        if dtype != first.dtype:
            raise TypeError(
                f"{name!r} is sent as {first.dtype} by rank {first_rank}, "
                f"but as {dtype} by rank {rank}"
            )
        if len(shape) != len(first.shape):
            raise ValueError(
                f"{name!r} has {len(first.shape)} axes on rank {first_rank}, "
                f"but {len(shape)} on rank {rank}"
            )
        if name in self._shapes:
            whole, stater = self._shapes[name]
            stop = tuple(map(int.__add__, start, shape))
            if len(whole) != len(stop) or any(map(int.__gt__, stop, whole)):
                raise ValueError(
                    f"{name!r} has shape {whole} on rank {stater}, but rank {rank} holds a part "
                    f"of it from {start} to {stop}"
                )


def _stated_shapes(statements: Sequence[_Statement]) -> dict[str, tuple[Index, int]]:
    """The shape of each tensor that has one stated, and the first rank that states it."""
    shapes: dict[str, tuple[Index, int]] = {}
    for rank, statement in enumerate(statements):
        for name, shape in (*statement.held.shapes.items(), *statement.wanted_shapes.items()):
            if shape is not None and shapes.setdefault(name, (shape, rank))[0] != shape:
                raise ValueError(
                    f"{name!r} has shape {shapes[name][0]} on rank {shapes[name][1]}, but {shape} "
                    f"on rank {rank}: an array that is less than the whole tensor needs a Part"
                )
    return shapes


def _schedule(
    team: Team, sends: Sequence[_End], receives: Sequence[_End], sources: Parts, targets: Parts
) -> Schedule:
    outgoing, incoming = _legs(sends, sources, sent_as), _legs(receives, targets, received_from)
    schedule = exchange_schedule(team, "tensors", outgoing, incoming, check_overlap=False)
    is_large = sum(side.nbytes for _, side in incoming) >= _UNCACHED_BYTES
    if is_large and isinstance(schedule._run, NativeRun):
        schedule._run.stream_into([side.address for _, side in incoming])
    return schedule


def _legs(
    ends: Sequence[_End], parts: Parts, cast: Callable[..., Local]
) -> list[tuple[int, Local]]:
    legs = []
    for peer, number, start, shape, order, their_dtype in ends:
        part = parts[number]
        assert part
        address, _, strides, dtype, _, on_device, owner = part.array
        form = element_form(dtype).shifted(sum(map(mul, start, strides)))
        for axis in reversed(order or range(len(shape))):
            form = form.repeated(shape[axis], strides[axis])
        legs.append((peer, cast(Local(form, address, owner, on_device), dtype, their_dtype)))
    return legs


def _refuse_overlap(sources: Parts, targets: Parts, tied: Container[int]) -> None:
    refuse_overlap(targets=(t for n, t in enumerate(targets) if n not in tied), sources=sources)


def _check_bound(
    wanted: Inventory, tied: Mapping[int, int], sources: Parts, targets: Parts
) -> None:
    """A target that is no longer tied would never be filled."""
    for number, _ in (tied.items() - ties(wanted.places, targets).items()) if tied else ():
        raise ValueError(
            f"{wanted.places[number].name!r} was planned as tied to "
            f"{wanted.places[tied[number]].name!r}, so bind needs the same memory for both"
        )
    _refuse_overlap(sources, targets, tied)
