"""A complete rmacore backend: the required methods alone, over local sockets.

No rank maps another's memory. Each operation is a message, which its target carries out the next
time that it makes progress. A socket keeps its messages in order, so a reply proves that all before
the request are done.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from rmacore import api, toolkit

CAPABILITIES = api.Capabilities(detects_peer_failure=True)
LENGTH = struct.Struct("Q")


@dataclass(eq=False)
class Peer:
    """The link to one rank. This rank's link to itself has no socket."""

    rank: int
    link: socket.socket | None
    inbox: bytearray = field(default_factory=bytearray)
    outbox: bytearray = field(default_factory=bytearray)
    gathered: deque[bytes] = field(default_factory=deque)
    puts_sent: int = 0
    puts_confirmed: int = 0


class SocketTransport(toolkit.BaseTransport):
    def __init__(self, request: api.Request) -> None:
        assert request.name is not None and request.rank is not None and request.size is not None
        super().__init__(request.rank, request.size, CAPABILITIES, request.timeout)
        links = toolkit.connect(request.name, self.rank, self.size, self.timeout, mesh=True)
        for link in links.values():
            link.setblocking(False)
        self._peers = [Peer(rank, links.get(rank)) for rank in range(self.size)]
        self._memory: dict[int, api.Segment] = {}
        self._replies: dict[int, Any] = {}
        self._keys, self._tickets = itertools.count(), itertools.count()
        self._lost: int | None = None
        # Any thread may call any method. None holds this while it sleeps.
        self._mutex = threading.RLock()

    def allgather(self, data: bytes) -> list[bytes]:
        for peer in self._peers:
            self._send(peer, "gather", data)
        self._until(lambda: all(peer.gathered for peer in self._peers), "the other ranks")
        return [peer.gathered.popleft() for peer in self._peers]

    def allocate(self, nbytes: int) -> api.Segment:
        key = next(self._keys)
        try:
            self._memory[key] = toolkit.host_segment(key, nbytes)
        finally:
            # No put may arrive before its target exists.
            self.allgather(b"")
        return self._memory[key]

    def free(self, segment: api.Segment) -> None:
        del self._memory[segment.key]

    def put_bytes(self, segment: api.Segment, rank: int, offset: int, data: memoryview) -> None:
        self._send(self._peers[rank], "put", segment.key, offset, bytes(data))
        with self._mutex:
            self._peers[rank].puts_sent += 1

    def get_bytes(self, segment: api.Segment, rank: int, offset: int, out: memoryview) -> None:
        out[:] = self._ask(self._peers[rank], "get", segment.key, offset, len(out))

    def atomic(
        self, word: api.Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        peer, key = self._peers[word.rank], word.segment.key
        return int(self._ask(peer, "atomic", key, word.offset, op, operand, expected))

    def flush(self, rank: int | None = None) -> None:
        for peer in self._peers if rank is None else [self._peers[rank]]:
            if (sent := peer.puts_sent) > peer.puts_confirmed:
                self._ask(peer, "flush")
                peer.puts_confirmed = sent

    def progress(self, pause: float) -> None:
        poller = select.poll()
        with self._mutex:
            for peer in self._peers:
                if peer.link:
                    poller.register(peer.link, select.POLLIN | select.POLLOUT * bool(peer.outbox))
        if self._lost is None and poller.poll(1000 * pause):
            with self._mutex:
                for peer in self._peers:
                    self._read(peer)
                    self._write(peer)
        if self._lost is not None:
            raise api.PeerError(f"rank {self._lost} died or abandoned the team", self._lost)

    def close(self, abandoned: bool) -> None:
        # A rank that leaves because of another's failure passes that rank's number on.
        culprit = self.rank if abandoned and self._lost is None else self._lost
        with self._mutex:
            for peer in self._peers:
                if link := peer.link:
                    self._post(peer, "leave", culprit)
                    link.close()
                    peer.link = None
            self._memory.clear()

    def _handle(self, peer: Peer, message: tuple[Any, ...]) -> None:
        """Does what a peer asks. It never waits, so two ranks cannot block each other."""
        match message:
            case "put", key, offset, data:
                toolkit.view(self._memory[key].address + offset, len(data))[:] = data
            case "get", ticket, key, offset, nbytes:
                data = bytes(toolkit.view(self._memory[key].address + offset, nbytes))
                self._post(peer, "reply", ticket, data)
            case "atomic", ticket, key, offset, op, operand, expected:
                old = toolkit.atomic(self._memory[key].address + offset, 8, op, operand, expected)
                self._post(peer, "reply", ticket, old)
            case "flush", ticket:
                self._post(peer, "reply", ticket, None)
            case "reply", ticket, answer:
                self._replies[ticket] = answer
            case "gather", data:
                peer.gathered.append(data)
            case "leave", culprit if peer.link:
                peer.link.close()
                peer.link = None
                self._lost = culprit if self._lost is None else self._lost

    def _ask(self, peer: Peer, kind: str, *details: object) -> Any:
        ticket = next(self._tickets)
        self._send(peer, kind, ticket, *details)
        self._until(lambda: ticket in self._replies, f"rank {peer.rank} to answer")
        return self._replies.pop(ticket)

    def _send(self, peer: Peer, *message: object) -> None:
        """Waits until the socket has taken the message, which also bounds the outbox."""
        with self._mutex:
            self._post(peer, *message)
        self._until(lambda: not peer.outbox, f"rank {peer.rank} to take a message")

    def _until(self, ready: Callable[[], bool], what: str) -> None:
        # `block` calls `progress` on every team, since the peer may be waiting on another.
        if not ready() and not self.block(ready, self.timeout, what):
            raise api.WaitTimeout(f"rank {self.rank} waited {self.timeout:g} s for {what}")

    def _post(self, peer: Peer, *message: object) -> None:
        if peer.rank == self.rank:
            self._handle(peer, message)
        else:
            data = pickle.dumps(message)
            peer.outbox += LENGTH.pack(len(data)) + data
            self._write(peer)

    def _write(self, peer: Peer) -> None:
        # If the peer has gone, `_read` will find out why.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while peer.link and peer.outbox:
                del peer.outbox[: peer.link.send(peer.outbox)]

    def _read(self, peer: Peer) -> None:
        if not peer.link:
            return
        try:
            received = peer.link.recv(1 << 16)
        except BlockingIOError:
            return
        except ConnectionError:
            received = b""
        if not received:
            self._handle(peer, ("leave", peer.rank))
        peer.inbox += received
        while len(peer.inbox) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(peer.inbox)[0]
            if len(peer.inbox) < end:
                break
            message = pickle.loads(peer.inbox[LENGTH.size : end])
            del peer.inbox[:end]
            self._handle(peer, message)


class SocketBackend(api.Backend):
    api_version = 1

    def probe(self, variant: str | None) -> api.Capabilities:
        return CAPABILITIES

    def join(self, request: api.Request) -> api.Transport:
        return SocketTransport(request)


@api.hookimpl
def rmacore_backend() -> api.Backend:
    return SocketBackend()
