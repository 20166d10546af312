"""The balanced planner for many ranks: each knows only its own row and column of the counts.

Round by round, each receiver shares its room among its senders, in proportion to what they still
owe it. Some rank always has room: if all that are owed blocks were full, each would have more to
send than to receive, and those blocks would have nowhere to go.
"""

from __future__ import annotations

import sys

from rmacore._planners.blocks.actions import (
    Action,
    Allgather,
    Conversation,
    Counts,
    Load,
    SendMessages,
)

_ENDLESS = sys.maxsize


def plan_by_credits(rank: int, load: Load, receives: Counts) -> Conversation[list[Action]]:
    """This rank's actions. A sender does what its receivers ask."""
    actions: list[Action] = []
    owed = dict(sorted(receives.items(), key=lambda item: (item[0] < rank, item[0])))
    spare = load.spare
    while True:
        offers = _shares(owed, min(load.intake, spare + load.overflow))
        asked: Counts = yield SendMessages(offers)
        gain = sum(offers.values()) - sum(asked.values())
        times = min((yield Allgather(_repeats(offers, owed, spare, gain))))
        if times == _ENDLESS:
            return actions
        if offers or asked:
            actions.append(Action(times, asked, offers))
        spare -= times * gain
        for sender, count in offers.items():
            # Put back at the end, so that the rounding favours others next time.
            if left := owed.pop(sender) - times * count:
                owed[sender] = left


def _shares(owed: Counts, room: int) -> dict[int, int]:
    total = sum(owed.values())
    room = min(room, total)
    shares: dict[int, int] = {}
    seen = given = 0
    for sender, count in owed.items():
        if given == room:
            break
        seen += count
        if share := -(-seen * room // total) - given:
            shares[sender] = share
            given += share
    return shares


def _repeats(offers: Counts, owed: Counts, spare: int, gain: int) -> int:
    """How often this rank can do the same round, with as many blocks left in scratch each time."""
    times = min((owed[sender] // count for sender, count in offers.items()), default=_ENDLESS)
    if gain > 0:
        return min(times, max(spare - sum(offers.values()), 0) // gain + 1)
    return 1 if gain < 0 and spare < 0 else times
