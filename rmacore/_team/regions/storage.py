"""What a region lies in: one rank's part of a window, or an array of the application."""

from __future__ import annotations

from typing import Any

from rmacore._errors import ClosedError
from rmacore._memory.arrays import Array, Held, pinned
from rmacore._memory.forms import Form
from rmacore._native import core
from rmacore._team.group import Group
from rmacore._team.regions import extensions
from rmacore.api import Local, Remote, Segment
from rmacore.toolkit._shortcuts import messenger_address


class Storage(core.StorageBase):
    """The fields of its base are what the native put reads."""

    group: Group | None = None
    """None for the application's array."""
    name = "an array"
    is_addressable = True
    """Whether an array of the application may lie in it: it is here, or has been viewed."""

    def check_open(self) -> None:
        pass

    def local(self, form: Form) -> Local:
        """The bytes of a storage that ``is_addressable``."""
        raise NotImplementedError

    def remote(self, form: Form) -> Remote:
        raise NotImplementedError


class ArrayStorage(Storage):
    def __init__(self, array: Array) -> None:
        self._array = array
        self.here, self.writable = True, array.writable
        # The native operations would not notice that a tensor's memory has moved.
        self._may_move = type(array.owner) is Held and array.owner.watch is not None
        self.mapped_address = 0 if array.on_device or self._may_move else array.address

    def local(self, form: Form) -> Local:
        if self._may_move:
            pinned(self._array.owner)
        return Local(form, self._array.address, self._array.owner, self._array.on_device)


class WindowStorage(Storage):
    group: Group

    def __init__(self, group: Group, label: str, segment: Segment, rank: int, array: Any) -> None:
        self.group, self.name = group, f"{label} on rank {rank}"
        self._segment, self._address, self.array = segment, segment.address, array
        self._closed: str | None = None
        self.team_number, self.rank = group.number, rank
        self.here, self.writable = rank == group.rank, True
        self.is_addressable = self.here
        transport = group.transport
        self.mapped_address = transport.mapped(segment, rank) or 0
        if address := messenger_address(transport):
            self.messenger_address, self.key = address, segment.key
        if self.mapped_address:
            self.doorbell = extensions.doorbell_for_atomics(transport, rank)

    def note_view(self, address: int, array: Any) -> None:
        """The application has a peer's part, at that address of this process."""
        self._address, self.array, self.is_addressable = address, array, True

    def shut(self, message: str) -> None:
        # The memory stays referenced, since another thread may be copying.
        self.messenger_address = self.mapped_address = 0
        self.closed, self._closed = True, message

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError(self._closed)

    def local(self, form: Form) -> Local:
        on_device = not self.group.transport.capabilities.host_memory
        return Local(form, self._address, self.array, on_device)

    def remote(self, form: Form) -> Remote:
        return Remote(form, self._segment, self.rank)
