"""How ranks meet, for a backend that joins addresses: each has a socket to rank 0.

Over TCP, rank 0 sends a challenge, and a rank answers with a header of fixed size that proves the
secret and challenges rank 0 in turn. Nothing else is read until both have proved it.
"""

from __future__ import annotations

import contextlib
import errno
import hmac
import ipaddress
import math
import os
import pickle
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import rmacore
from rmacore import api
from rmacore._team.blocked import stall_seconds
from rmacore.toolkit._node.sockets import Deadline, connect

_MAGIC = b"rmacore\n"
_BYTES = 32  # of a challenge, and of a proof
_HELLO = struct.Struct("!32sqq32s")  # a challenge, the rank, the size and rmacore's version
_LENGTH = struct.Struct("!Q")
# Beyond so many connections that have proved nothing, the oldest is dropped. A rank dials again.
_MOST_STRANGERS = 128
_GREETING_SECONDS = 30
# A link that is cut while ranks wait for a late one ends their wait.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 2, socket.TCP_USER_TIMEOUT: 10_000}


@dataclass(frozen=True, kw_only=True)
class AddressRequest(api.Request):
    """Of ranks that may be on any hosts. Rank 0 listens at ``host`` and ``port``.

    With a launcher's ``store``, which gathers bytes, rank 0 chooses where, and ``host`` is only one
    that all of them reach.
    """

    host: str
    port: int = 0
    store: Callable[[bytes], Sequence[bytes]] | None = None


class Meeting:
    """``ip`` is this rank's own end, and ``sockets`` go to those who have proved themselves."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.ip = rank, size, "127.0.0.1"
        self.sockets: dict[int, socket.socket] = {}
        self._deadline = Deadline(timeout, rank)
        self._stalls_at = time.monotonic() + stall_seconds()

    def allgather(self, data: bytes) -> list[bytes]:
        if self.rank:
            self._send(0, data)
            return list(self._receive(0))
        gathered = [data, *map(self._receive, range(1, self.size))]
        self.tell(gathered)
        return gathered

    def tell(self, value: object) -> None:
        """An error is raised by whoever receives it."""
        for peer in self.sockets:
            self._send(peer, value)

    def close(self) -> None:
        _close_all(self.sockets.values())

    def _left(self, awaited: str) -> float:
        if time.monotonic() > self._stalls_at:
            self._stalls_at = math.inf
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(f"rmacore: rank {self.rank} is still waiting for {awaited}\n")
        return self._deadline.left(awaited) or 1e6

    def _send(self, peer: int, value: object) -> None:
        """A failure shows at the next receive, after anything that the peer said about it."""
        data = pickle.dumps(value)
        self.sockets[peer].settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError):
            self.sockets[peer].sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def _receive(self, peer: int) -> Any:
        link, awaited = self.sockets[peer], f"rank {peer} and the others to join"
        try:
            (length,) = _LENGTH.unpack(self._read(link, _LENGTH.size, awaited))
            value = pickle.loads(self._read(link, length, awaited))
        except ConnectionError:
            raise _departure(peer) from None
        if isinstance(value, api.RmaError):
            raise value
        return value

    def _read(self, link: socket.socket, nbytes: int, awaited: str, patience: float = 1e6) -> bytes:
        data = bytearray()
        while len(data) < nbytes:
            link.settimeout(min(self._left(awaited), patience))
            try:
                part = link.recv(nbytes - len(data))
            except OSError:
                self._left(awaited)
                part = b""
            if not part:
                raise ConnectionResetError
            data += part
        return bytes(data)

    # Rank 0

    def admit(self, listener: socket.socket, secret: bytes) -> None:
        """Takes in the other ranks. It never waits for any one connection."""
        strangers: dict[socket.socket, tuple[bytes, bytearray]] = {}
        refusal = ""
        listener.setblocking(False)

        def forget(link: socket.socket) -> socket.socket:
            del strangers[link]
            selector.unregister(link)
            return link

        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
            stack.callback(_close_all, strangers)
            selector.register(listener, selectors.EVENT_READ)
            while len(self.sockets) < self.size - 1:
                missing = [peer for peer in range(1, self.size) if peer not in self.sockets]
                left = self._left(f"rank(s) {missing[:16]} to join{refusal}")
                for key, _ in selector.select(min(left, 1)):  # To report a stall in time.
                    link: Any = key.fileobj
                    if key.data:  # One that has joined sends nothing until it is welcomed.
                        raise _departure(key.data)
                    if link is listener:
                        is_full = len(strangers) >= _MOST_STRANGERS
                        try:
                            link, challenge = listener.accept()[0], os.urandom(_BYTES)
                            strangers[link] = challenge, bytearray()
                            link.setblocking(False)
                            selector.register(link, selectors.EVENT_READ)
                            link.send(_MAGIC + challenge, socket.MSG_NOSIGNAL)
                        except OSError as error:
                            is_full |= error.errno in (errno.EMFILE, errno.ENFILE)
                        if is_full and not strangers:
                            raise api.BackendUnavailable(
                                f"rank 0 has too many open files to take in {self.size} ranks: "
                                "raise `ulimit -n`"
                            )
                        if is_full:
                            forget(next(iter(strangers))).close()
                    elif link in strangers:
                        challenge, answer = strangers[link]
                        part = b""
                        with contextlib.suppress(OSError):
                            answer += (part := link.recv(_HELLO.size + _BYTES - len(answer)))
                        if not part:
                            forget(link).close()
                        elif len(answer) == _HELLO.size + _BYTES:
                            if peer := self._judge(forget(link), secret, challenge, bytes(answer)):
                                selector.register(link, selectors.EVENT_READ, peer)
                            else:
                                refusal = ", and refused a connection that had a wrong secret"
        listener.close()  # First, so that the address can be used again at once.
        self.tell(None)

    def _judge(self, link: socket.socket, secret: bytes, challenge: bytes, answer: bytes) -> int:
        """The rank that has joined, or 0 for a stranger."""
        hello, proof = answer[:-_BYTES], answer[-_BYTES:]
        is_proved = hmac.compare_digest(proof, _prove(secret, b"rank", challenge, hello))
        reply = _prove(secret, b"root", challenge, hello) if is_proved else bytes(_BYTES)
        with contextlib.suppress(OSError):
            link.send(reply, socket.MSG_NOSIGNAL)
        if not is_proved:
            link.close()
            return 0
        _, rank, size, version = _HELLO.unpack(hello)
        if (version := version.rstrip(b"\0").decode()) != _get_version():
            problem = f"rank {rank} has rmacore {version}, and rank 0 has {_get_version()}"
        elif size != self.size:
            problem = f"rank {rank} joins a team of {size}, and rank 0 a team of {self.size}"
        elif rank in self.sockets:
            problem = f"two processes join as rank {rank}"
        else:
            self.sockets[rank] = _kept_alive(link)
            return int(rank)
        self.sockets[-1] = link  # So that it is told why, and closed.
        raise api.MismatchError(problem)

    # The other ranks

    def dial(self, host: str, port: int, secret: bytes) -> None:
        """Tries until rank 0 is there, and waits until all have joined."""
        pause, cause = 0.005, ""
        while True:
            awaited = (
                f"rank 0 to listen at {host}:{port}{cause}. Either it has not started, or its "
                f"team has formed already, with another process as rank {self.rank}"
            )
            left = min(self._left(awaited), _GREETING_SECONDS)
            try:
                with socket.create_connection((host, port), left) as link:
                    self._answer(_kept_alive(link), secret, f"{host}:{port}")
                    self.sockets[0] = link.dup()
                break
            except socket.gaierror as error:
                raise _unknown_host(host, error) from None
            except api.RmaError:
                raise
            except OSError as error:
                cause = f" ({error.strerror or 'no answer'})"
            time.sleep(pause)
            pause = min(2 * pause, 0.2)
        self.ip = self.sockets[0].getsockname()[0]
        self._receive(0)

    def _answer(self, link: socket.socket, secret: bytes, address: str) -> None:
        if link.getsockname() == link.getpeername():  # TCP lets a socket dial itself.
            raise ConnectionResetError
        awaited, began = f"rank 0 to answer at {address}", time.monotonic()
        try:
            magic = self._read(link, len(_MAGIC), awaited, _GREETING_SECONDS)
        except ConnectionError:
            if time.monotonic() - began < _GREETING_SECONDS:
                raise
            magic = b""
        if magic != _MAGIC:
            raise api.BackendUnavailable(f"what listens at {address} is not rmacore's rank 0")
        challenge = self._read(link, _BYTES, awaited)
        hello = _HELLO.pack(os.urandom(_BYTES), self.rank, self.size, _get_version().encode())
        link.sendall(hello + _prove(secret, b"rank", challenge, hello), socket.MSG_NOSIGNAL)
        proof = self._read(link, _BYTES, awaited)
        if not hmac.compare_digest(proof, _prove(secret, b"root", challenge, hello)):
            raise api.MismatchError(
                f"rank {self.rank} and the rank 0 at {address} do not have the same RMACORE_SECRET"
            )


@contextlib.contextmanager
def meet(request: api.Request) -> Iterator[api.Request]:
    """Collective. Gives the request its ``allgather`` and ``ip``, for as long as the ranks join.

    An ``RmaError`` on one rank meanwhile is raised on those who wait for it here.
    """
    assert request.name and request.rank is not None and request.size is not None
    with contextlib.closing(Meeting(request.rank, request.size, request.timeout)) as meeting:
        try:
            if isinstance(request, AddressRequest):
                _meet_over_tcp(meeting, request)
            else:
                name = f"{request.name}/meeting"
                meeting.sockets = connect(name, request.rank, request.size, request.timeout)
            ips = [ip.decode() for ip in meeting.allgather(meeting.ip.encode())]
            yield replace(request, allgather=meeting.allgather, ip=_choose_ip(ips, request.rank))
        except api.RmaError as error:
            meeting.tell(error)
            raise


def _choose_ip(ips: Sequence[str], rank: int) -> str:
    """That by which ``rank`` met the others. Loopback will do only if all have used it."""
    parsed = {ip: ipaddress.ip_address(ip) for ip in ips}
    outward = [ip for ip, it in parsed.items() if not (it.is_loopback or it.is_unspecified)]
    if ips[rank] in outward:
        return ips[rank]
    return _find_own_ip(outward[0]) if outward else "127.0.0.1"


def _meet_over_tcp(meeting: Meeting, request: AddressRequest) -> None:
    host, port = request.host, request.port
    secret = os.fsencode(os.environ.get("RMACORE_SECRET", ""))
    if not (secret or request.store):
        raise ValueError(
            "joining by address needs RMACORE_SECRET: give every rank the same long random text, "
            "such as that of `python -c 'import secrets; print(secrets.token_hex())'`"
        )
    if request.store:
        # A host's own name is often a loopback address to itself.
        host = _choose_ip([ip.decode() for ip in request.store(_find_own_ip(host).encode())], 0)
    with contextlib.ExitStack() as stack:
        made = ""
        if meeting.rank == 0:
            listener = stack.enter_context(_listen(host, port))
            meeting.ip, port = listener.getsockname()[:2]
            made = "" if secret else os.urandom(_BYTES).hex()
        if request.store:
            host, number, made = (
                request.store(f"{host} {port} {made}".encode())[0].decode().split(" ")
            )
            port, secret = int(number), secret or made.encode()
        if meeting.rank == 0:
            meeting.admit(listener, secret)
        else:
            meeting.dial(host, port, secret)


def _find_own_ip(host: str) -> str:
    """The address from which this machine reaches ``host``. Nothing is sent."""
    family, address = _resolve(host, 1)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(address)
        except OSError as error:
            raise api.BackendUnavailable(f"there is no route to {host}: {error.strerror}") from None
        return str(probe.getsockname()[0])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise _unknown_host(host, error) from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def _listen(host: str, port: int) -> socket.socket:
    family, address = _resolve(host, port)
    try:
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise api.BackendUnavailable(
            f"rank 0 cannot listen at {host}:{port} ({os.strerror(error.errno or 0)}): "
            "it needs a free port on its own host, and only one process may be rank 0"
        ) from None


def _close_all(sockets: Iterable[socket.socket]) -> None:
    for each in sockets:
        each.close()


def _kept_alive(link: socket.socket) -> socket.socket:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    return link


def _prove(secret: bytes, role: bytes, challenge: bytes, hello: bytes) -> bytes:
    return hmac.digest(secret, _MAGIC + role + challenge + hello, "sha256")


def _get_version() -> str:
    return rmacore.__version__[:32]


def _departure(peer: int) -> api.PeerError:
    return api.PeerError(f"rank {peer} died or left while the team was forming", peer)


def _unknown_host(host: str, error: OSError) -> api.BackendUnavailable:
    return api.BackendUnavailable(f"the host {host!r} is not known here: {error.strerror}")
