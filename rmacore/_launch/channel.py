"""The socket over which keepers and ranks report to the supervisor.

A message is a small JSON object, and is never split, so a keeper's ranks all share its socket.
Anything large travels beside it as a file in memory. Each end checks that the other is of the same
user before it reads anything. The socket has no file, so none can be left behind.
"""

import json
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import IO, Any

_LONGEST_MESSAGE = 4096
_MOST_DESCRIPTORS = 2
_CREDENTIALS = struct.Struct("iII")


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        self.peer_pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            connection.close()
            raise PermissionError(f"the other end of the job's socket belongs to user {user}")

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: object) -> None:
        socket.send_fds(self.socket, [json.dumps({"kind": kind, **fields}).encode()], descriptors)

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """The next message and its descriptors. Raises ``EOFError`` after the last."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(
                self.socket, _LONGEST_MESSAGE, _MOST_DESCRIPTORS
            )
        except ConnectionResetError:
            raise EOFError from None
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


def connect(name: str) -> Channel | None:
    """None if the supervisor is gone, or is on another host."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.connect(_address(name))
        return Channel(connection)
    except OSError:
        connection.close()
        return None


def memory_file() -> IO[bytes]:
    return open(os.memfd_create("rmacore-job"), "w+b")


def unpickle(descriptor: int) -> Any:
    """Reads a file by mapping it, because its position is shared with other processes."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as contents:
        return pickle.load(contents)


def _address(name: str) -> str:
    return f"\0rmacore-job-{name}"
