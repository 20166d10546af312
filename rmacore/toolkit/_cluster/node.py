"""This rank's node, as a team of its own within a larger one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rmacore import api
from rmacore.toolkit._node.meetings import Meetings
from rmacore.toolkit._node.segments import SharedSegment, share_memory
from rmacore.toolkit._node.transport import MappedTransport


class Node(MappedTransport):
    """``members`` are its ranks as the larger team numbers them, and ``check`` serves that team."""

    def __init__(
        self,
        name: str,
        members: Sequence[int],
        rank: int,
        timeout: float,
        check: Callable[[], None],
    ) -> None:
        self.index = {member: index for index, member in enumerate(members)}
        self.members = members
        self._check = check
        request = api.Request(name=name, rank=self.index[rank], size=len(members), timeout=timeout)
        super().__init__(request)

    def progress(self, pause: float) -> None:
        # First, because a neighbour may have left only on hearing that a distant rank did.
        self._check()
        super().progress(pause)

    def meetings(self, await_all: Callable[[Callable[[], bool]], None]) -> Meetings:
        """The node's part in the larger team's collectives, with that team's way to wait."""
        return Meetings(self._board.mailboxes, self.rank, self.size, await_all)

    def share(self, key: int, sizes: Sequence[int], populate: bool) -> SharedSegment:
        """Collective. ``allocate``, but for failing together, which the larger team sees to."""
        with self.renumbering_errors():
            return share_memory(self._board, key, self.rank, sizes, populate, self.timeout)

    @contextlib.contextmanager
    def renumbering_errors(self) -> Iterator[None]:
        """Makes the errors of a collective call on the node name the team's ranks."""
        try:
            yield
        except api.PeerError as error:
            self._check()
            rank = self.members[error.rank]
            raise api.PeerError(f"rank {rank} died or abandoned the team", rank) from None
        except api.WaitTimeout:
            raise api.WaitTimeout(
                f"rank {self.members[self.rank]} waited {self.timeout:g} s for the other ranks "
                "of its node in a collective call"
            ) from None
