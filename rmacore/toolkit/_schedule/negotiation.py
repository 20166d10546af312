"""What the two ranks of some transfers tell each other while they plan: an offer, and an answer.

Each offers its ends of the transfers, which makes the legs of an exchange. Each then answers, as a
receiver, how it will take every leg, and where its counters and its staging are.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rmacore._memory.arrays import Array
from rmacore._native import core
from rmacore.api import Form, Leg, Local, MismatchError, Reduction, Remote, Segment
from rmacore.toolkit._memory import Converted

# Below these, the system call and the pinning of pages cost more than a second copy.
_LEAST_READ_BYTES = 128 << 10
_LEAST_READ_RUN = 8 << 10
# Reading it back shows that a process id means the peer, and not a stranger in another container.
_TOKEN = np.frombuffer(os.urandom(8), np.uint64)


class Readable(NamedTuple):
    """A source that its receiver may copy straight out of the sender's process."""

    process: int
    source: Local
    token_address: int
    token: int

    def can_be_read(self) -> bool:
        """The system may forbid it (Yama, seccomp), as it does for memory that a device maps."""
        start = self.source.address + self.source.form.low
        is_sender = core.read_word_of(self.process, self.token_address) == self.token
        return is_sender and core.read_word_of(self.process, start) is not None


@dataclass(slots=True)
class ReadingTarget(Local):
    """The target of a leg whose sender has offered its source to be read."""

    readable: Readable = field(kw_only=True)


class Offer(NamedTuple):
    """One end of a transfer, as its peer is told of it."""

    nbytes: int
    key: int | None
    """That of the window's segment, if it lies in one; and then its ``form`` there."""
    form: Form | None
    reduction: Reduction | None
    readable: Readable | None


@dataclass
class Answer:
    """How a rank takes a peer's legs, and what it has set aside for that peer."""

    ways: list[str] = field(default_factory=list)
    slots: dict[str, int] = field(default_factory=dict)
    """Of its counters, by role."""
    staging: int = 0
    """The offset of two chunks of ``chunk`` bytes, for the staged legs."""
    chunk: int = 0
    room: int = 0
    """The offset of the scratch of any other way."""
    arrays: list[tuple[int, Form, int]] = field(default_factory=list)
    """For each leg that goes straight to a target outside windows: its key, form and start."""


def offer(leg: Leg, place: Remote | None, is_offered: bool) -> Offer:
    """``place`` is where this rank's end lies in a window, if it does."""
    if place:
        return Offer(leg.here.nbytes, place.segment.key, place.form, leg.reduction, None)
    readable = None
    if is_offered and _is_worth_reading(leg.here):
        source = replace(leg.here, owner=None)
        readable = Readable(os.getpid(), source, core.address_of(_TOKEN), int(_TOKEN[0]))
    return Offer(leg.here.nbytes, None, None, leg.reduction, readable)


def matched(leg: Leg, theirs: Offer | None, rank: int, segment: Callable[[int], Segment]) -> Leg:
    """The leg with its peer's end."""
    if theirs is None or theirs.nbytes != leg.here.nbytes:
        raise MismatchError(
            f"rank {rank} plans a transfer of {leg.here.nbytes} bytes with rank {leg.peer}, "
            f"which plans {theirs.nbytes if theirs else 'none'}"
        )
    here, there = leg.here, None
    if theirs.key is not None and theirs.form is not None:
        there = Remote(theirs.form, segment(theirs.key), leg.peer)
    if theirs.readable and not leg.exposed and _is_worth_reading(here):
        span = {"start": here.start, "nbytes": here.nbytes}
        here = ReadingTarget(
            here.form, here.address, here.owner, here.on_device, readable=theirs.readable, **span
        )
    return Leg(leg.peer, here, there, leg.exposed, leg.reduction or theirs.reduction)


def may_be_read(array: Array) -> bool:
    """Whether it can stand in for a source that a peer reads. Memory of a device cannot."""
    if type(array.owner) is np.ndarray and array.owner.base is None:
        return True
    is_short = math.prod(array.shape) * array.dtype.itemsize < _LEAST_READ_BYTES
    return is_short or core.read_word_of(os.getpid(), array.address) is not None


def _is_worth_reading(side: Local) -> bool:
    least = max(_LEAST_READ_BYTES, _LEAST_READ_RUN * side.form.run_count)
    return side.nbytes >= least and not (side.on_device or isinstance(side, Converted))
