"""The sockets over which ranks report to their keeper, and keepers to the supervisor.

A message is a small JSON object, and is never split, so a keeper's ranks all share one socket.
Anything large travels beside it as a file in memory. Each end checks that the other is of the same
user before it reads anything. The sockets have no file, so none can be left behind.
"""

import contextlib
import json
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LONGEST_MESSAGE = 4096
_MOST_DESCRIPTORS = 2
_CREDENTIALS = struct.Struct("iII")


class JobSocket:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        _, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            connection.close()
            raise PermissionError(f"the other end of the job's socket belongs to user {user}")

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: object) -> None:
        """Does nothing if the other end has gone, which ``receive`` shows."""
        data = json.dumps({"kind": kind, **fields}).encode()
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self.socket, [data], descriptors)

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """The next message and its descriptors. Raises ``EOFError`` after the last."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(
                self.socket, _LONGEST_MESSAGE, _MOST_DESCRIPTORS
            )
        except ConnectionResetError:
            # The other end left messages unread. What it sent before it went is still there.
            return self.receive()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to hear from the ranks; raise `ulimit -n`")
        if not data:
            raise EOFError
        return json.loads(data), descriptors


def listen(name: str, backlog: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(_address(name))
    listener.listen(backlog)
    listener.setblocking(False)
    return listener


def connect(name: str) -> JobSocket | None:
    """None if the supervisor is gone, or is on another host."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.connect(_address(name))
        return JobSocket(connection)
    except OSError:
        connection.close()
        return None


def pair() -> tuple[JobSocket, JobSocket]:
    one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return JobSocket(one), JobSocket(other)


def mapped(descriptor: int) -> mmap.mmap:
    """A file to read, by a position of its own: the descriptor's is shared with other processes."""
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def unpickle(descriptor: int) -> Any:
    with mapped(descriptor) as contents:
        return pickle.load(contents)


def _address(name: str) -> str:
    return f"\0rmacore-job-{name}"
