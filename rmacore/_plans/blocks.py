"""``plan_blocks``: the collective part of planning an in-place redistribution."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from rmacore._errors import PeerError
from rmacore._memory.forms import Form
from rmacore._planners.blocks.actions import Action, Allgather, Conversation, Load
from rmacore._planners.blocks.balanced import plan_balanced
from rmacore._planners.blocks.cyclic import plan_cyclic
from rmacore._planners.blocks.landing import Landing, ReceiveMode, choose_mode, land
from rmacore._planners.blocks.routing import (
    NO_SLOTS,
    Arrivals,
    BadFinal,
    Departures,
    arrive_at,
    arrive_packed,
    depart,
)
from rmacore._planners.blocks.shuffle import Rotation, Slide, plan_shuffle
from rmacore._plans.binding import Argument, Parts, bindable
from rmacore._plans.blocks_arguments import Arguments, Column, check_arguments, columns_of
from rmacore._plans.blocks_connect import connect
from rmacore._plans.blocks_faults import diagnose
from rmacore._plans.blocks_schedule import BlockSchedule
from rmacore._plans.blocks_steps import StepWriter
from rmacore._team.team import Team, collective
from rmacore.api import Local, Remote, Run, Scratch
from rmacore.toolkit._agreement import agreed

T = TypeVar("T")

_NAME = "plan_blocks"
# The size of a batch of local moves on a CPU: it is still cached when the next overwrites it.
_BATCH_BYTES = 128 << 10


@collective
def plan_blocks(
    team: Team,
    blocks: Any,
    dest_ranks: Any,
    dest_indices: Any = None,
    *,
    scratch: int | None = None,
    planner: Literal["balanced", "cyclic"] = "balanced",
    order: Literal["source", "any"] = "source",
    edge_chunk: int = 64,
) -> BlockSchedule:
    """Plans to move slot ``i`` of ``blocks`` to slot ``dest_indices[i]`` of rank ``dest_ranks[i]``.

    Collective, and moves nothing. A run works in place, even with no free slot. It leaves
    ``plan.count`` live blocks on this rank; slots that get no block end unspecified.

    Args:
        blocks: a window, a view of one or the application's own array, whose first axis counts
            the slots; a list of such arrays that travel together; or None on a rank with no slots.
            It is held by reference.
        dest_ranks: each slot's rank. A slot with -1, or past the end, is dead. It is copied.
        dest_indices: each slot's place on that rank. Without it, blocks end packed at the front.
        scratch: this rank's budget in bytes, at least one block; index arrays come on top.
            The default is 2 MiB, or 1/32 of the arrays if that is more.
        planner: ``"balanced"`` has no root and takes the fewest rounds. ``"cyclic"`` has rank 0
            find cycles and shifts. The result is the same.
        order: how blocks are packed. ``"source"`` sorts them by source rank and slot. ``"any"``
            moves as few as possible of those that stay.
        edge_chunk: how many of a rank's destinations the root of ``"cyclic"`` holds at a time.

    Every rank raises the same error, before a byte moves.

    Raises:
        IndexError: a rank or an index is out of range.
        CapacityError: a rank has fewer slots than it is to get blocks.
        ValueError: two blocks go to one slot, scratch is too small, or arrays overlap.
        TypeError: an argument is of the wrong kind.
        MismatchError: the ranks differ in block shape, dtype, planner or order.
    """
    arguments = team._together(
        _NAME,
        lambda: check_arguments(
            team, blocks, dest_ranks, dest_indices, scratch, planner, order, edge_chunk
        ),
        Arguments.shared,
    )
    # What `bind` needs to plan again, in the fewest bytes. Only a wrong map could overflow them.
    ranks = arguments.ranks.astype(np.min_scalar_type(-team.size))
    indices = None if arguments.indices is None else arguments.indices.astype(NO_SLOTS.dtype)
    map_bytes = ranks.nbytes + (0 if indices is None else indices.nbytes)
    bare = Departures(NO_SLOTS, {}, None)
    kept = arguments._replace(
        parts=[], columns=[], ranks=np.empty(0, np.int64), indices=None, departures=bare
    )
    first = [arguments]

    def plan(parts: Parts) -> BlockSchedule:
        if first:
            return _schedule(team, first.pop(), map_bytes)
        finals = None if indices is None else indices.astype(np.int64)
        departures = depart(team.rank, team.size, ranks.astype(np.int64), finals)
        again = kept._replace(columns=columns_of(parts), departures=departures)
        return _schedule(team, again, map_bytes)

    return bindable(team, [Argument("blocks", blocks, arguments.parts, written=True)], plan)


def _schedule(team: Team, arguments: Arguments, map_bytes: int) -> BlockSchedule:
    """Collective."""
    intake, loads = _announce(team, arguments)
    sends = {to: slots.size for to, slots in arguments.departures.slots.items() if to != team.rank}
    receives = {sender: finals.size for sender, finals in intake.arrivals.finals.items()}
    if arguments.planner == "cyclic":
        actions = _drive(team, plan_cyclic(team.rank, loads, sends, arguments.edge_chunk))
    else:
        actions = _drive(team, plan_balanced(team.rank, loads, sends, receives))
    moves = team._together(_NAME, lambda: _plan_moves(team, arguments, intake, actions))

    resources = ExitStack()
    try:
        run, writer = _build_run(team, arguments, moves, resources)
    except Exception as error:
        # Free the resources, since all ranks fail together. A lost team's may be gone already.
        if not team._closed and not isinstance(error, PeerError):
            resources.close()
        raise
    return BlockSchedule(
        team,
        _NAME,
        run,
        count=intake.total,
        copied_bytes=writer.copied_bytes,
        arrays=[column.whole for column in arguments.columns],
        sent={to: count * arguments.block_bytes for to, count in sends.items()},
        received={of: count * arguments.block_bytes for of, count in receives.items()},
        notes=_notes(arguments, intake, moves, writer, map_bytes),
        cleanup=resources.close,
    )


class _Intake(NamedTuple):
    """What this rank is to hold after a run, and how that gets here."""

    total: int
    arrivals: Arrivals
    mode: ReceiveMode


class _Moves(NamedTuple):
    """All that this rank does in a run. ``width`` and ``scratch`` count blocks of scratch."""

    actions: Sequence[Action]
    landing: Landing
    shuffle: Sequence[Slide | Rotation]
    width: int
    scratch: int


def _announce(team: Team, arguments: Arguments) -> tuple[_Intake, list[Load]]:
    """Collective. Tells each rank what it gets, and raises unless the map can be carried out."""
    rank, departures = team.rank, arguments.departures
    finals = departures.finals or {}
    messages = {to: (slots.size, finals.get(to)) for to, slots in departures.slots.items()}
    told = {rank: messages.pop(rank)} if rank in messages else {}
    told |= team.exchange(messages)
    total = sum(size for size, _ in told.values())

    def receive() -> tuple[_Intake | int | None, Load | None]:
        """This rank's intake and load; for a wrong map, no load, and the wrong slot if any."""
        staying = departures.slots.get(rank, NO_SLOTS)
        if indexed := {sender: each for sender, (_, each) in told.items() if each is not None}:
            try:
                arrivals = arrive_at(rank, arguments.capacity, staying, indexed)
            except BadFinal as error:
                return error.slot, None
        elif total <= arguments.capacity:
            counts = {sender: size for sender, (size, _) in told.items() if sender != rank}
            arrivals = arrive_packed(rank, arguments.capacity, staying, counts, arguments.order)
        else:
            return None, None
        exposed = all(team._locate(column.whole) for column in arguments.columns)
        mode, load = choose_mode(rank, departures, arrivals, arguments.scratch, exposed)
        return _Intake(total, arrivals, mode), load

    outcome, loads = team._group.share(_NAME, receive)
    if not isinstance(outcome, _Intake) or None in loads:
        raise agreed(
            diagnose(team, arguments, total, outcome if isinstance(outcome, int) else None)
        )
    return outcome, loads


def _drive(team: Team, conversation: Conversation[T]) -> T:
    answer: Any = None
    while True:
        try:
            request = conversation.send(answer)
        except StopIteration as end:
            result: T = end.value
            return result
        if isinstance(request, Allgather):
            answer = team.allgather(request.value)
        else:
            answer = team.exchange(request.messages)


def _plan_moves(
    team: Team, arguments: Arguments, intake: _Intake, actions: Sequence[Action]
) -> _Moves:
    landing = land(intake.mode, actions, arguments.departures, intake.arrivals)
    width = arguments.scratch - landing.held.size
    if team.capabilities.host_memory:
        width = min(width, max(_BATCH_BYTES // max(arguments.block_bytes, 1), 1))
    shuffle = plan_shuffle(intake.arrivals.origin, width)
    width = min(width, max((part[0].size for part in shuffle), default=0))
    return _Moves(actions, landing, shuffle, width, max(landing.scratch, landing.held.size + width))


def _build_run(
    team: Team, arguments: Arguments, moves: _Moves, resources: ExitStack
) -> tuple[Run, StepWriter]:
    """Collective. ``resources`` gives back the scratch and the counters that it takes."""
    transport, landing = team._transport, moves.landing
    reserved = team._group.communicate(transport.reserve, moves.scratch * arguments.block_bytes)
    resources.callback(transport.release, reserved)
    segment, areas = reserved.segment, _divide(reserved, arguments.columns, moves.scratch)
    exposed = [Remote(area, segment, team.rank) for area in areas]
    outgoing, incoming = connect(team, arguments, landing, exposed, resources)

    def build() -> tuple[Run, StepWriter]:
        on_device = not team.capabilities.host_memory
        stage = [Local(area, segment.address, segment.owner, on_device) for area in areas]
        writer = StepWriter(arguments.columns, stage)
        writer.exchange(moves.actions, landing, outgoing, incoming)
        for part in moves.shuffle:
            if isinstance(part, Slide):
                writer.slide(part, landing.held.size, moves.width)
            else:
                writer.rotate(part, landing.held.size)
        writer.unload(landing.held)
        run = transport.plan_steps(_NAME, writer.steps)
        undo.callback(run.close, abandoned=True)
        run.scratch_bytes = reserved.nbytes
        return run, writer

    with ExitStack() as undo:
        built = team._together(_NAME, build)
        undo.pop_all()
    return built


def _divide(scratch: Scratch, columns: Sequence[Column], blocks: int) -> list[Form]:
    """Each array's part of scratch. The most aligned come first, so that none needs padding."""
    sizes = [column.block.nbytes for column in columns]
    areas, offset = {}, scratch.offset
    for number in sorted(range(len(sizes)), key=lambda n: sizes[n] & -sizes[n], reverse=True):
        areas[number] = Form.run(blocks * sizes[number], offset)
        offset += blocks * sizes[number]
    return [areas[number] for number in range(len(sizes))]


def _notes(
    arguments: Arguments, intake: _Intake, moves: _Moves, writer: StepWriter, map_bytes: int
) -> list[str]:
    rounds = sum(action.times for action in moves.actions)
    notes = [
        f"planner: {arguments.planner}",
        f"rounds: {rounds}",
        f"blocks: {arguments.departures.live.size} before and {intake.total} after, "
        f"of {arguments.block_bytes} bytes each, in {arguments.capacity} slots",
        f"scratch: {moves.scratch * arguments.block_bytes} bytes",
        f"copied: {writer.copied_bytes} bytes, puts and local moves together",
        f"metadata: {writer.index_bytes + map_bytes} bytes of indices, "
        f"and {len(writer.steps)} steps",
    ]
    return [*notes, f"arrivals: {intake.mode.value}"] if intake.arrivals.finals else notes
