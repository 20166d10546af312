"""What a network backend supplies."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable


class Link(ABC):
    """Carries messages between the ranks of one team. ``join_cluster`` makes a transport of it.

    Messages from one rank to another arrive once, whole and in order. No method may wait for a
    peer. They are called by one thread at a time, and never name this rank. The toolkit keeps
    fewer than 32 of a sender's messages unreceived at each rank, so a link needs no flow control.

    A link has either a ``table``, or ``send``, ``receive`` and ``release``.
    """

    rank: int
    size: int
    description: str
    """A few words for ``explain()``, such as "MPI messages"."""
    max_message_bytes: int = (256 << 10) + 64
    """No message is longer. It must be the same on every rank, and 4 KiB and 64 bytes at least."""
    table: int = 0
    """The address of an ``rmacore_link``, of ``rmacore_link.h``, which lasts until ``close``."""

    def send(self, rank: int, message: memoryview) -> Callable[[], bool]:
        """Begins to send, and keeps the message until it has left.

        The test that it returns is true from when the message needs nothing more of this rank.
        """
        raise NotImplementedError

    def receive(self) -> memoryview | None:
        """Makes progress, and gives the oldest message that has not been released, if any.

        It starts on a multiple of 16 bytes, and may have padding behind it. Raises ``PeerError``
        if a peer is known to have died, and then on every other rank too. A peer that has closed
        its end has not died.
        """
        raise NotImplementedError

    def release(self) -> None:
        """Discards the message that ``receive`` gave."""
        raise NotImplementedError

    @abstractmethod
    def close(self, abandoned: bool) -> None:
        """Frees the link. Unless ``abandoned``, no message is left to send or to receive.

        Otherwise, those that were sent should still arrive. Peers may close much earlier or later,
        and the process may end next, so this may wait a moment for what it has sent to leave.
        """

    def sleep(self, seconds: float) -> None:
        """Passes at most so long. It alone is called while another thread may be in any method."""
        time.sleep(seconds)
