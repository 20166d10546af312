"""The messages in the one-sided route's inboxes: their format, and both ends of the layout cache.

A message is a header and a payload. Messages to one rank must be applied in the order written.
"""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from rmacore.api import Form, Local, Reduction, Remote
from rmacore.toolkit._cluster.messenger import NO_SLOT as NO_SLOT
from rmacore.toolkit._cluster.messenger import form_digest
from rmacore.toolkit._memory import FetchOp, copy, local_bytes, view

Bytes: TypeAlias = NDArray[np.uint8]

# The fields of ``Message``. At 64 bytes it leaves the payload aligned for any element.
HEADER = struct.Struct("=7qQ")
WRITE, READ, DEFINE, FORGET, FETCH = range(5)
FETCHES: list[tuple[FetchOp, int]] = [(op, width) for op in get_args(FetchOp) for width in (4, 8)]

# What one rank may have another remember. A single larger layout is kept alone.
_CACHED_LAYOUTS = 256
_CACHED_BYTES = 16 << 20


class Message(NamedTuple):
    """``nbytes`` from ``start`` of a layout at ``offset`` in segment ``key``; then a signal.

    Layout 0 is adjacent bytes, overwritten. ``DEFINE`` carries bytes from ``start`` of a pickled
    layout that is ``offset`` long. ``FETCH`` carries an operand for each element, and then
    any expected values; ``FETCHES[amount]`` is its op and its elements' width.
    """

    kind: int
    key: int = 0
    layout: int = 0
    offset: int = 0
    start: int = 0
    nbytes: int = 0
    slot: int = NO_SLOT
    amount: int = 1


Question: TypeAlias = tuple[Message, Local | None, Local | None]
"""A message, its payload, and the place for its answer if it gets one."""


def adjacent(buffer: Bytes, offset: int, nbytes: int) -> Local:
    """Part of a buffer, as a place to copy to or from."""
    return local_bytes(buffer[offset : offset + nbytes])


def memory_of(place: Local) -> memoryview | None:
    """The bytes as a buffer, if they are adjacent."""
    form = place.form
    if form.is_run:
        return view(place.address + form.offset + place.start, place.nbytes)
    return None


def encode(message: Message, payload: Local | None) -> Bytes:
    """The message in a buffer of its own."""
    buffer = np.empty(HEADER.size + (payload.nbytes if payload else 0), np.uint8)
    HEADER.pack_into(buffer.data, 0, *message)
    if payload:
        copy(payload, adjacent(buffer, HEADER.size, payload.nbytes))
    return buffer


class MessageWriter:
    """Cuts transfers to one rank into messages, and knows which layouts that rank holds."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._known: OrderedDict[Any, tuple[int, int]] = OrderedDict()
        self._known_bytes = 0
        self._spare_numbers = list(range(_CACHED_LAYOUTS, 0, -1))

    def messages(
        self, kind: int, here: Local, there: Remote, reduction: Reduction | None, slot: int
    ) -> Iterator[tuple[Message, Local | None]]:
        """Each message, with the bytes that it carries or, for ``READ``, those that it asks for."""
        if not there.nbytes:
            yield Message(WRITE, slot=slot), None
            return
        form = there.form
        layout = 0
        if reduction or not form.is_run:
            identity = (None if form.is_run else form_digest(form), reduction)
            if identity not in self._known:
                yield from self._define(identity, None if form.is_run else form, reduction)
            self._known.move_to_end(identity)
            layout = self._known[identity][0]
        for start in range(0, there.nbytes, self._room):
            nbytes = min(self._room, there.nbytes - start)
            signal = slot if start + nbytes == there.nbytes else NO_SLOT
            place = (there.segment.key, layout, form.offset, there.start + start, nbytes)
            yield Message(kind, *place, signal), here.cut(start, nbytes)

    def reads(self, source: Remote, target: Local, slot: int) -> Iterator[Question]:
        """The messages of a get."""
        for message, data in self.messages(READ, target, source, None, slot):
            yield (message, None, data) if message.kind == READ else (message, data, None)

    def fetches(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> Iterator[Question]:
        """The messages of an atomic on many elements."""
        # In halves of a message, the other being for the expected values.
        most, amount = self._room // 16 * 8, FETCHES.index((op, width))
        for start in range(0, target.nbytes, most):
            nbytes = min(most, target.nbytes - start)
            here, there = values.cut(start, nbytes), target.cut(start, nbytes)
            *definitions, (message, _) = self.messages(FETCH, here, there, None, NO_SLOT)
            yield from ((*definition, None) for definition in definitions)
            payload = here
            if expected:
                both = np.empty(2 * nbytes, np.uint8)
                copy(here, adjacent(both, 0, nbytes))
                copy(expected.cut(start, nbytes), adjacent(both, nbytes, nbytes))
                payload = local_bytes(both)
            yield message._replace(amount=amount), payload, here

    def _define(
        self, identity: Any, form: Form | None, reduction: Reduction | None
    ) -> Iterator[tuple[Message, Local | None]]:
        text = local_bytes(pickle.dumps((form, reduction), pickle.HIGHEST_PROTOCOL))
        while self._known and (
            not self._spare_numbers or self._known_bytes + text.nbytes > _CACHED_BYTES
        ):
            _, (number, nbytes) = self._known.popitem(last=False)
            self._spare_numbers.append(number)
            self._known_bytes -= nbytes
            yield Message(FORGET, layout=number), None
        number = self._spare_numbers.pop()
        self._known[identity] = number, text.nbytes
        self._known_bytes += text.nbytes
        for start in range(0, text.nbytes, self._room):
            nbytes = min(self._room, text.nbytes - start)
            yield Message(DEFINE, 0, number, text.nbytes, start, nbytes), text.cut(start, nbytes)


class MessageReader:
    """The layouts that one rank has defined here."""

    def __init__(self) -> None:
        self._layouts: dict[int, tuple[Form | None, Reduction | None]] = {0: (None, None)}
        self._text = bytearray()

    def learn(self, message: Message, buffer: Bytes) -> None:
        """Applies a ``DEFINE`` or a ``FORGET``."""
        if message.kind == FORGET:
            del self._layouts[message.layout]
            return
        self._text += buffer.data[HEADER.size : HEADER.size + message.nbytes]
        if len(self._text) == message.offset:
            self._layouts[message.layout] = pickle.loads(self._text)
            self._text = bytearray()

    def place(self, message: Message, address: int) -> tuple[Local, Reduction | None]:
        """The bytes that a message names in the segment at ``address``, and how they combine."""
        form, reduction = self._layouts[message.layout]
        address += message.offset
        if form is None:
            return Local(Form.run(message.nbytes), address + message.start, None), reduction
        address -= form.offset
        return Local(form, address, None, start=message.start, nbytes=message.nbytes), reduction
