"""Connects the processes of one user on one machine that know the same name.

The sockets are in the abstract namespace, so no file is left behind. Anyone can reach those, so
both ends check the other's user before they read a byte.
"""

import contextlib
import errno
import hashlib
import math
import os
import selectors
import socket
import struct
import time
from collections.abc import Iterator

from rmacore.api import BackendUnavailable, MismatchError, PeerError, WaitTimeout

_HELLO = struct.Struct("qq")  # rank, size
_VERDICT = struct.Struct("q200s")  # a rank that left or -1, a disagreement or nothing
_CREDENTIALS = struct.Struct("iII")  # process, user, group


class Deadline:
    """The time limit of joining a team."""

    def __init__(self, timeout: float, rank: int) -> None:
        self._timeout = timeout
        self._end = time.monotonic() + timeout
        self._rank = rank

    def left(self, awaited: str) -> float | None:
        """Seconds left, None for no limit, or ``WaitTimeout``."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise WaitTimeout(f"rank {self._rank} waited {self._timeout:g} s for {awaited}")
        return None if math.isinf(left) else min(left, 1e6)

    def receive(self, link: socket.socket, peer: int, nbytes: int) -> tuple[bytes, list[int]]:
        """One small message, with the descriptor that came with it if any."""
        while True:
            link.settimeout(self.left(f"rank {peer} and the others to join"))
            with contextlib.suppress(TimeoutError), departure_of(peer):
                data, descriptors, _, _ = socket.recv_fds(link, nbytes, 1)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                if len(data) < nbytes:
                    raise ConnectionResetError
                return data, descriptors


@contextlib.contextmanager
def departure_of(peer: int) -> Iterator[None]:
    """Reports a broken connection as the peer's leaving."""
    try:
        yield
    except ConnectionError:
        raise PeerError(f"rank {peer} died or left the team", peer) from None


def connect(
    name: str, rank: int, size: int, timeout: float, mesh: bool = False
) -> dict[int, socket.socket]:
    """Collective. Blocking stream sockets, by peer: rank 0 to all or, with ``mesh``, all to all.

    Raises ``MismatchError`` if ranks or sizes conflict, ``PeerError`` or ``WaitTimeout``.
    """
    deadline = Deadline(timeout, rank)
    links: dict[int, socket.socket] = {}
    try:
        if rank == 0 and size > 1:
            _host(name, size, deadline, links)
        elif rank:
            links[0] = _dial(name, 0, rank, size, deadline)
            departed, text = _VERDICT.unpack(deadline.receive(links[0], 0, _VERDICT.size)[0])
            if departed >= 0:
                raise PeerError(
                    f"rank {departed} died or left while the team was forming", departed
                )
            if text.strip(b"\0"):
                raise MismatchError(text.strip(b"\0").decode())
            if mesh:
                with _listen(name, rank, size) as listener:
                    for lower in range(1, rank):
                        links[lower] = _dial(name, lower, rank, size, deadline)
                    _accept(listener, range(rank + 1, size), size, deadline, links, watch=False)
    except BaseException:
        for link in links.values():
            link.close()
        raise
    for link in links.values():
        link.settimeout(None)
    return links


def _host(name: str, size: int, deadline: Deadline, links: dict[int, socket.socket]) -> None:
    try:
        # Closed before anyone is told, so that the name can be used again at once.
        with _listen(name, 0, size) as listener:
            _accept(listener, range(1, size), size, deadline, links, watch=True)
    except PeerError as error:
        _announce(links, error.rank, "")
        raise
    except MismatchError as error:
        _announce(links, -1, str(error))
        raise
    _announce(links, -1, "")


def _announce(links: dict[int, socket.socket], departed: int, text: str) -> None:
    for link in links.values():
        with contextlib.suppress(OSError):
            link.sendall(_VERDICT.pack(departed, text.encode()), socket.MSG_NOSIGNAL)


def _address(name: str, rank: int) -> str:
    return f"\0rmacore/{os.geteuid()}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}/{rank}"


def _is_this_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _listen(name: str, rank: int, size: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address(name, rank))
        listener.listen(size + 16)
    except OSError as error:
        listener.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise MismatchError(
            f"another process is already rank {rank} of a team named {name!r}: "
            "give each job a name of its own, and each process a rank of its own"
        ) from None
    return listener


def _dial(name: str, peer: int, rank: int, size: int, deadline: Deadline) -> socket.socket:
    pause = 1e-4
    while True:
        with contextlib.ExitStack() as cleanup:
            link = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            if link.connect_ex(_address(name, peer)) == 0:
                if not _is_this_user(link):
                    raise BackendUnavailable(
                        f"another user's process holds the name {name!r}: choose another name"
                    )
                with departure_of(peer):
                    link.sendall(_HELLO.pack(rank, size), socket.MSG_NOSIGNAL)
                cleanup.pop_all()
                return link
        deadline.left(f"rank {peer} to join {name!r}")
        time.sleep(pause)
        pause = min(2 * pause, 0.005)


def _accept(
    listener: socket.socket,
    expected: range,
    size: int,
    deadline: Deadline,
    links: dict[int, socket.socket],
    watch: bool,
) -> None:
    """With ``watch``, those who have joined send nothing yet, so a readable one has left."""
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as strangers:
        selector.register(listener, selectors.EVENT_READ)
        strangers.callback(_close_unnamed, selector, listener)
        while missing := [peer for peer in expected if peer not in links]:
            for key, _ in selector.select(deadline.left(f"rank(s) {missing[:16]} to join")):
                link = key.fileobj
                assert isinstance(link, socket.socket)
                if link is listener:
                    link = listener.accept()[0]
                    if _is_this_user(link):
                        selector.register(link, selectors.EVENT_READ)
                    else:
                        link.close()
                elif key.data is not None:
                    raise PeerError(f"rank {key.data} died or left before all had joined", key.data)
                else:
                    selector.unregister(link)
                    peer = _greet(link, expected, size, links)
                    if peer is not None and watch:
                        selector.register(link, selectors.EVENT_READ, peer)


def _close_unnamed(selector: selectors.BaseSelector, listener: socket.socket) -> None:
    for key in list(selector.get_map().values()):
        if key.data is None and key.fileobj is not listener:
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()


def _greet(
    link: socket.socket, expected: range, size: int, links: dict[int, socket.socket]
) -> int | None:
    hello = b""
    with contextlib.suppress(ConnectionError):
        hello = link.recv(_HELLO.size)
    if len(hello) < _HELLO.size:
        link.close()
        return None
    peer, its_size = _HELLO.unpack(hello)
    if its_size == size and peer in expected and peer not in links:
        links[peer] = link
        return int(peer)
    links[-1] = link  # So that it is told why, and closed.
    if its_size != size:
        raise MismatchError(f"rank {peer} joins a team of {its_size}, and rank 0 a team of {size}")
    raise MismatchError(f"two processes join as rank {peer}")
