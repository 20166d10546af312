"""Finds the legs that a receiver can read straight out of the sender's process.

That takes one copy where staging takes two, and needs nothing more of the sender once it has
started. The system may forbid it (Yama, seccomp), so each pair of ranks tries it first.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rmacore._native import core
from rmacore.api import Exchange, Leg, Local, Transport
from rmacore.toolkit._schedule.lowering import by_peer

# Below these, the system call and the pinning of pages cost more than a second copy.
_LEAST_BYTES = 128 << 10
_LEAST_RUN = 8 << 10

# Reading it back shows that a process id means the peer, and not a stranger in another container.
_TOKEN = np.frombuffer(os.urandom(8), np.uint64)


class Readable(NamedTuple):
    """A source that lies in another process."""

    process: int
    source: Local


class ReadableLegs(NamedTuple):
    """By ``id`` of the leg."""

    sends: set[int]
    receives: dict[int, Readable]


def find_readable(transport: Transport, exchange: Exchange, allowed: bool) -> ReadableLegs:
    """Collective. Senders offer their legs, and receivers say which they will read."""
    sends, receives = (
        by_peer(legs, transport.rank) for legs in (exchange.sends, exchange.receives)
    )
    proof = os.getpid(), core.address_of(_TOKEN), int(_TOKEN[0])
    offers = {
        peer: {index: replace(leg.here, owner=None) for index, leg in _suitable(legs)}
        for peer, legs in sends.items()
    }
    messages = {peer: pickle.dumps((proof, o)) for peer, o in offers.items() if o and allowed}

    found, answers = ReadableLegs(set(), {}), {}
    for peer, message in transport.exchange(messages).items():
        (process, address, token), sources = pickle.loads(message)
        # Memory that a device has mapped, for one, cannot be read even where the process can.
        starts = [source.address + source.form.low for source in sources.values()]
        words = [core.read_word_of(process, place) for place in (address, *starts) if allowed]
        if words and words[0] == token and None not in words:
            taken = [(index, leg) for index, leg in _suitable(receives[peer]) if index in sources]
            found.receives.update({id(leg): Readable(process, sources[i]) for i, leg in taken})
            answers[peer] = pickle.dumps([index for index, _ in taken])
    for peer, answer in transport.exchange(answers).items():
        found.sends.update(id(sends[peer][index]) for index in pickle.loads(answer))
    return found


def _suitable(legs: Sequence[Leg]) -> Iterator[tuple[int, Leg]]:
    for index, leg in enumerate(legs):
        private = not (leg.exposed or leg.there or leg.reduction)
        if private and leg.here.nbytes >= max(_LEAST_BYTES, _LEAST_RUN * leg.here.form.run_count):
            yield index, leg
