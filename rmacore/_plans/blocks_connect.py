"""Gives the ranks of a block plan each other's counters, and senders the places to write."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from rmacore._memory.forms import Form
from rmacore._planners.blocks.landing import Landing
from rmacore._plans.blocks_arguments import Arguments
from rmacore._plans.blocks_steps import PairCounters, SendSetup, lay_out
from rmacore._team.team import Team
from rmacore.api import Counter, Remote


class _ReceiveSetup(NamedTuple):
    """What a receiver tells a sender."""

    arrived: Counter
    targets: list[tuple[int, Form]]
    """For each array, a segment's key and the bytes in it."""
    places: list[tuple[int, int]]


def connect(
    team: Team,
    arguments: Arguments,
    landing: Landing,
    stage: Sequence[Remote],
    resources: ExitStack,
) -> tuple[dict[int, SendSetup], dict[int, PairCounters]]:
    """Collective. Sets up each receiver and sender. ``resources`` frees their counters."""
    leaving = arguments.departures.slots

    def new_counter(name: str) -> Counter:
        counter = team._transport.new_counter(f"plan_blocks: {name}")
        resources.callback(team._transport.free_counter, counter)
        return counter

    def setup_for(sender: int) -> _ReceiveSetup:
        places = stage
        if sender in landing.direct:
            slots = lay_out(arguments.columns, landing.direct[sender])
            places = [place for place in map(team._locate, slots) if place]
        targets = [(place.segment.key, place.form) for place in places]
        return _ReceiveSetup(
            new_counter(f"blocks from rank {sender}"), targets, landing.places[sender]
        )

    def prepare() -> tuple[dict[int, Counter], dict[int, _ReceiveSetup]]:
        ready = {to: new_counter(f"room on rank {to}") for to in leaving if to != team.rank}
        return ready, {sender: setup_for(sender) for sender in landing.places}

    def remote(rank: int, key: int, form: Form) -> Remote:
        scratch = stage[0].segment
        return Remote(form, scratch if key == scratch.key else team._segments[key], rank)

    ready, setups = team._together("plan_blocks", prepare)
    told: dict[int, Any] = team.exchange(
        {peer: (ready.get(peer), setups.get(peer)) for peer in ready | setups}
    )
    outgoing = {}
    for to, counter in ready.items():
        arrived, targets, places = told[to][1]
        there = [remote(to, *target) for target in targets]
        outgoing[to] = SendSetup(PairCounters(counter, arrived), leaving[to], there, places)
    return outgoing, {of: PairCounters(told[of][0], mine.arrived) for of, mine in setups.items()}
