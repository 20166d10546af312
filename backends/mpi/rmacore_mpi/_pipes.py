"""An exchange over the ``messages`` route: persistent sends and receives, with no handshake.

A receive is posted when its rank starts the run, and that is all the "ready" there is. Both ends
cut their legs into the same messages, from the legs' lengths alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from rmacore import toolkit
from rmacore.api import Exchange, Form, Leg, Local, Reduction
from rmacore.toolkit._cluster.wire import Bytes
from rmacore.toolkit._common import by_peer
from rmacore.toolkit._tasks import Ready, Work, keep_for_ever

# A message should stay in cache between packing and sending, and be worth its cost in Python.
LARGEST_MESSAGE, LEAST_MESSAGE = 512 << 10, 4 << 10
# The messages of one pipe that are under way at a time: each with a buffer, or all in place.
_DEPTH, _DEPTH_IN_PLACE = 2, 12
# A sender that nothing else holds back makes every so many sends synchronous, so that the
# receiver's queue of unexpected messages stays short.
_UNANSWERED = 16
# No element is wider, so a cut at a multiple of it never splits one.
_WIDEST = 32


def halvings(exchange: Exchange, budget: int) -> int:
    """How often the largest message must be halved, for this rank's buffers to fit the budget."""
    pipes = [legs for way in (exchange.sends, exchange.receives) for legs in by_peer(way).values()]
    # A lone leg of adjacent bytes is sent from where it lies, and needs no buffer.
    packed = [
        legs for legs in pipes if legs[1:] or legs[0].reduction or not legs[0].here.form.is_run
    ]
    lengths = [sum(leg.here.nbytes + _WIDEST for leg in legs) for legs in packed]
    count = 0
    while (size := LARGEST_MESSAGE >> count) >= LEAST_MESSAGE:
        if sum(min(length, _DEPTH * size) for length in lengths) <= budget:
            break
        count += 1
    return count


class _LegPiece(NamedTuple):
    """Bytes of one leg, and where they lie in their message."""

    here: Local
    reduction: Reduction | None
    offset: int


class _PersistentMessage(NamedTuple):
    request: MPI.Prequest
    data: memoryview
    copies: list[Callable[[], None]]


def _cut(legs: Sequence[Leg], staging: int) -> Iterator[list[_LegPiece]]:
    """The parts of each message. Only a leg that is larger than a message is split."""
    staging -= staging % _WIDEST
    parts: list[_LegPiece] = []
    end = 0
    for leg in legs:
        nbytes = leg.here.nbytes
        # Whatever the element is, its size divides the leg's.
        offset = end + -end % min(nbytes & -nbytes, _WIDEST // 2)
        if parts and offset + nbytes > staging:
            yield parts
            parts, offset = [], 0
        if nbytes <= staging:
            parts.append(_LegPiece(leg.here, leg.reduction, offset))
            end = offset + nbytes
            continue
        end = 0
        for start in range(0, nbytes, staging):
            yield [_LegPiece(leg.here.cut(start, min(staging, nbytes - start)), leg.reduction, 0)]
    if parts:
        yield parts


def _in_place(parts: list[_LegPiece]) -> memoryview | None:
    """The application's own bytes, if MPI can move them as they lie."""
    here, reduction, _ = parts[0]
    if len(parts) > 1 or reduction or here.form.run_count * here.nbytes > 2 * here.form.nbytes:
        return None
    offsets, lengths = next(toolkit.runs(here))
    if lengths[0] < here.nbytes:
        return None
    return toolkit.view(here.address + int(offsets[0]), here.nbytes)


def _copies(parts: list[_LegPiece], buffer: Local, packing: bool) -> list[Callable[[], None]]:
    """What packs a message into ``buffer``, or unpacks it."""
    ends = [
        (here, Local(Form.run(here.nbytes, offset), buffer.address, buffer.owner))
        for here, _, offset in parts
    ]
    if packing:
        return [toolkit.copier(here, staged) for here, staged in toolkit.fused(ends)]
    if not any(part.reduction for part in parts):
        return [toolkit.copier(staged, here) for here, staged in toolkit.fused(ends)]
    return [
        toolkit.copier(staged, here, part.reduction)
        for (here, staged), part in zip(ends, parts, strict=True)
    ]


class Pipe:
    """One direction between this rank and a peer. Call every method with ``LOCK`` held."""

    def __init__(
        self, comm: MPI.Intracomm, tag: int, legs: Sequence[Leg], staging: int, *, sends: bool
    ) -> None:
        self._comm, self._tag, self._sends = comm, tag, sends
        self._owners = [leg.here.owner for leg in legs]
        self.peer = legs[0].peer
        self.nbytes = sum(leg.here.nbytes for leg in legs)
        self.reduces = any(leg.reduction for leg in legs)
        self.under_way = False
        self._sent = 0
        self._awaited: MPI.Request | None = None
        cuts = list(_cut(legs, staging))
        lengths = [parts[-1].offset + parts[-1].here.nbytes for parts in cuts]
        self._buffers: dict[int, Bytes] = {}
        self._messages: list[_PersistentMessage] = []
        for index, (parts, nbytes) in enumerate(zip(cuts, lengths, strict=True)):
            copies: list[Callable[[], None]] = []
            if (data := _in_place(parts)) is None:
                turn = index % _DEPTH
                if turn not in self._buffers:
                    self._buffers[turn] = np.zeros(max(lengths[turn::_DEPTH]), np.uint8)
                data = self._buffers[turn].data[:nbytes]
                copies = _copies(parts, toolkit.local_bytes(data), sends)
            request = (comm.Send_init if sends else comm.Recv_init)(data, self.peer, tag)
            self._messages.append(_PersistentMessage(request, data, copies))
        self._depth = _DEPTH if self._buffers else _DEPTH_IN_PLACE

    @property
    def scratch_bytes(self) -> int:
        """The size of its buffers."""
        return sum(buffer.nbytes for buffer in self._buffers.values())

    @property
    def is_brief(self) -> bool:
        """Whether it is one message, and a plain copy."""
        return len(self._messages) == 1 and not self.reduces

    @property
    def message(self) -> _PersistentMessage:
        """The one message of a brief pipe."""
        return self._messages[0]

    def send(self, answered: bool) -> Work[None]:
        """One run. ``answered`` says that the run cannot end before the peer has begun it."""
        self.under_way = True
        held_back = answered and len(self._messages) < _UNANSWERED
        sends: list[MPI.Request] = []
        for request, data, copies in self._messages:
            if len(sends) == self._depth:
                yield self._await(sends.pop(0))
            for copy in copies:
                copy()
            self._sent += 1
            if held_back or self._sent % _UNANSWERED:
                request.Start()
                sends.append(request)
            else:
                sends.append(self._comm.Issend(data, self.peer, self._tag))
        yield from map(self._await, sends)
        self.under_way = False

    def post(self) -> None:
        """Begins a run of ``receive``."""
        self.under_way, self._awaited = True, None
        for message in self._messages[: self._depth]:
            message.request.Start()

    def receive(self) -> Work[None]:
        """The rest of a run, after ``post``."""
        messages = self._messages
        for later, (request, _, copies) in enumerate(messages, self._depth):
            yield self._await(request)
            for copy in copies:
                copy()
            if later < len(messages):
                messages[later].request.Start()
        self.under_way = False

    def awaits_peer(self) -> bool:
        """Whether it is held up by a message that has yet to leave or arrive."""
        request = self._messages[0].request if self._awaited is None else self._awaited
        return self.under_way and not request.Get_status()

    def drop_arrays(self) -> None:
        """After this it can only be closed."""
        self._owners.clear()
        for message in self._messages:
            message.copies.clear()

    def _await(self, request: MPI.Request) -> Ready:
        self._awaited = request
        return request.Test

    def close(self) -> None:
        """Frees the requests. A receive that is under way is cancelled if it still can be."""
        for request, _, _ in self._messages:
            if self.under_way and not self._sends and not request.Get_status():
                request.Cancel()
            if request.Test():
                request.Free()
        if self.under_way:
            keep_for_ever(self)


class Swap:
    """Brief pipes, run as one with the least Python. Each receiver must also be a sender."""

    def __init__(self, outgoing: Sequence[Pipe], incoming: Sequence[Pipe]) -> None:
        self._pipes = [*incoming, *outgoing]
        receives, sends = ([pipe.message for pipe in pipes] for pipes in (incoming, outgoing))
        self._starts = [message.request.Start for message in receives]
        self._starts += [step for send in sends for step in (*send.copies, send.request.Start)]
        self._have_ended = partial(MPI.Request.Testall, [each.request for each in receives + sends])
        self._unpacks = [copy for message in receives for copy in message.copies]

    def run(self) -> Work[None]:
        """One run."""
        for pipe in self._pipes:
            pipe.under_way = True
        for step in self._starts:
            step()
        yield self._have_ended
        for step in self._unpacks:
            step()
        for pipe in self._pipes:
            pipe.under_way = False
