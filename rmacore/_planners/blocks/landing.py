"""How arriving blocks get into a rank's array, and into which slots."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rmacore._native import _slots
from rmacore._planners.blocks.actions import Action, Counts, Load
from rmacore._planners.blocks.routing import AWAITED, NO_SLOTS, Arrivals, Departures, Slots


class ReceiveMode(enum.Enum):
    """How a rank receives. The values are for ``explain()``."""

    DIRECT = "written straight into dead slots"
    HELD = "held in scratch until their final slots are free"
    STAGED = "through scratch, into the slots that each round frees"


class Landing(NamedTuple):
    """Where the blocks of a rank's actions go."""

    places: dict[int, list[tuple[int, int]]]
    """For each sender and each of its actions here: the first block's position, and how far that
    moves on in a repeat. A position is one in ``direct[sender]``, or else in scratch."""
    direct: dict[int, Slots]
    drains: list[tuple[int, int]]
    """For each action: the position and the number of the blocks that leave scratch in a round."""
    drained: Slots
    """The slots that those go to, in the order of time."""
    held: Slots
    """The final slots of the blocks that are still in scratch after the last round."""
    scratch: int
    """The most blocks that scratch holds at once."""


def choose_mode(
    rank: int, departures: Departures, arrivals: Arrivals, scratch: int, exposed: bool
) -> tuple[ReceiveMode, Load]:
    """How a rank with ``scratch`` blocks of room receives. ``exposed``: peers can write it."""
    incoming = sum(finals.size for finals in arrivals.finals.values())
    outgoing = [slots.size for to, slots in departures.slots.items() if to != rank]
    spare = arrivals.origin.size - departures.live.size
    always_spare = min(spare, spare + sum(outgoing) - incoming)
    fits = exposed and incoming <= spare
    if fits and not (incoming and (arrivals.origin[departures.live] == AWAITED).any()):
        mode = ReceiveMode.DIRECT
    elif 2 * incoming <= scratch:
        # Hold all arrivals in half of the scratch, and leave the rest for the local moves.
        mode = ReceiveMode.HELD
    elif fits or (exposed and always_spare > scratch):
        mode = ReceiveMode.DIRECT
    else:
        mode = ReceiveMode.STAGED
    if mode is ReceiveMode.DIRECT:
        return mode, Load(len(outgoing), incoming, spare, incoming if fits else always_spare, 0)
    return mode, Load(len(outgoing), incoming, spare, scratch, scratch)


def land(
    mode: ReceiveMode, actions: Sequence[Action], departures: Departures, arrivals: Arrivals
) -> Landing:
    """Dry-runs the actions, and enters in ``arrivals.origin`` where they leave each block."""
    receives = [(action.times, action.receives) for action in actions]
    finals = _in_time(arrivals.finals, receives)
    if mode is ReceiveMode.DIRECT:
        counts = [sum(action.receives.values()) for action in actions]
        slots = _choose_slots(actions, counts, finals, departures, arrivals, leave_first=False)
        direct = _by_sender(slots, receives)
        return Landing(
            _direct_places(actions), direct, [(0, 0)] * len(actions), NO_SLOTS, NO_SLOTS, 0
        )

    # Scratch is a stack: blocks for which there is no slot yet stay at its bottom.
    places: dict[int, list[tuple[int, int]]] = {sender: [] for sender in arrivals.finals}
    drains: list[tuple[int, int]] = []
    stack: list[Slots] = []
    drained = [NO_SLOTS]
    free = arrivals.origin.size - departures.live.size
    height = highest = arrived = 0
    for times, sends, senders in actions:
        count, freed = sum(senders.values()), sum(sends.values())
        draining = 0 if mode is ReceiveMode.HELD else min(height + count, free + freed)
        position = height
        for sender, each in senders.items():
            places[sender].append((position, count - draining))
            position += each
        drains.append((position - draining, draining))
        stack.append(finals[arrived : arrived + times * count])
        drained += _pop(stack, times * draining)
        arrived += times * count
        free += times * (freed - draining)
        height += times * (count - draining)
        highest = max(highest, position, height)
    if mode is ReceiveMode.HELD:
        return Landing(places, {}, drains, NO_SLOTS, finals, highest)
    counts = [count for _, count in drains]
    finals = np.concatenate(drained)
    slots = _choose_slots(actions, counts, finals, departures, arrivals, leave_first=True)
    return Landing(places, {}, drains, slots, NO_SLOTS, highest)


def _pop(stack: list[Slots], count: int) -> list[Slots]:
    popped = []
    while count:
        top = stack.pop()
        if top.size > count:
            stack.append(top[:-count])
        popped.append(top[-count:])
        count -= popped[-1].size
    return popped[::-1]


def _choose_slots(
    actions: Sequence[Action],
    counts: Sequence[int],
    finals: Slots,
    departures: Departures,
    arrivals: Arrivals,
    *,
    leave_first: bool,
) -> Slots:
    slots = np.empty_like(finals)
    if finals.size:
        leaving = _in_time(departures.slots, [(action.times, action.sends) for action in actions])
        rounds = [
            (action.times, sum(action.sends.values()), count)
            for action, count in zip(actions, counts, strict=True)
        ]
        table = np.array(rounds, np.int64)
        _slots.land(arrivals.origin, departures.live, leaving, finals, table, leave_first, slots)
    return slots


def _direct_places(actions: Sequence[Action]) -> dict[int, list[tuple[int, int]]]:
    places: dict[int, list[tuple[int, int]]] = {}
    written: dict[int, int] = {}
    for times, _, senders in actions:
        for sender, count in senders.items():
            position = written.get(sender, 0)
            places.setdefault(sender, []).append((position, count))
            written[sender] = position + times * count
    return places


def _in_time(by_peer: Mapping[int, Slots], rounds: Iterable[tuple[int, Counts]]) -> Slots:
    """The peers' lists, merged in the order in which the rounds use them."""
    left = dict(by_peer)
    pieces = [NO_SLOTS]
    for times, counts in rounds:
        columns = []
        for peer, count in counts.items():
            columns.append(left[peer][: times * count].reshape(times, count))
            left[peer] = left[peer][times * count :]
        if columns:
            pieces.append((np.hstack(columns) if len(columns) > 1 else columns[0]).ravel())
    return np.concatenate(pieces)


def _by_sender(merged: Slots, rounds: Iterable[tuple[int, Counts]]) -> dict[int, Slots]:
    """The inverse of ``_in_time``."""
    pieces: dict[int, list[Slots]] = {}
    for times, counts in rounds:
        width = sum(counts.values())
        table, merged = merged[: times * width].reshape(times, width), merged[times * width :]
        for peer, count in counts.items():
            pieces.setdefault(peer, []).append(table[:, :count].ravel())
            table = table[:, count:]
    return {peer: np.concatenate(parts) for peer, parts in pieces.items()}
