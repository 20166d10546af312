"""The sockets by which a node's ranks pass descriptors.

They form a tree, so that no rank holds more than a few for each team.
"""

from __future__ import annotations

import os
import socket
import struct
from typing import Self

from rmacore.toolkit._node.sockets import Deadline, connect, departure_of

_CHILDREN = 4


class SocketTree:
    """This rank's sockets to its parent and its children. Making it is collective."""

    def __init__(self, name: str, rank: int, size: int, timeout: float) -> None:
        self._rank, self._size = rank, size
        self._parent = (rank - 1) // _CHILDREN
        self._children = self._children_of(rank)
        self._sockets = connect(name, rank, size, timeout)
        try:
            self._hand_over() if rank == 0 else self._take_over(Deadline(timeout, rank))
        except BaseException:
            self.__exit__()
            raise

    def broadcast(self, descriptor: int | None, timeout: float) -> int | None:
        """Collective. Rank 0's descriptor, now the caller's to close; None if it did not arrive."""
        try:
            if self._rank:
                received = self._receive(self._parent, Deadline(timeout, self._rank))
                descriptor = received[0] if received else None
            for child in self._children:
                self._send(child, descriptor)
        except BaseException:
            if descriptor is not None:
                os.close(descriptor)
            raise
        return descriptor

    def barrier(self, timeout: float) -> None:
        deadline = Deadline(timeout, self._rank)
        for child in self._children:
            self._receive(child, deadline)
        if self._rank:
            self._send(self._parent, None)
        self.broadcast(None, timeout)

    def _children_of(self, rank: int) -> range:
        return range(_CHILDREN * rank + 1, min(_CHILDREN * (rank + 1) + 1, self._size))

    def _hand_over(self) -> None:
        """Rank 0 has a socket to every rank, and gives each to that rank's parent."""
        for parent in reversed(range(1, self._size)):
            for child in self._children_of(parent):
                with self._sockets.pop(child) as connection:
                    self._send(parent, connection.fileno())

    def _take_over(self, deadline: Deadline) -> None:
        self._sockets = {self._parent: self._sockets[0]}
        for child in self._children:
            received = self._receive(self._parent, deadline)
            if not received:
                raise MemoryError("this process has too many open files to join a team")
            self._sockets[child] = socket.socket(fileno=received[0])

    def _send(self, peer: int, descriptor: int | None) -> None:
        rights = [] if descriptor is None else [struct.pack("i", descriptor)]
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each) for each in rights]
        with departure_of(peer):
            self._sockets[peer].sendmsg([b"."], extras, socket.MSG_NOSIGNAL)

    def _receive(self, peer: int, deadline: Deadline) -> list[int]:
        return deadline.receive(self._sockets[peer], peer, 1)[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for connection in self._sockets.values():
            connection.close()
