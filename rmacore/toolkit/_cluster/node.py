"""This rank's node: the ranks of a larger team whose memory it maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rmacore import api
from rmacore.toolkit._node.board import Board
from rmacore.toolkit._node.segments import SharedSegment, share_memory


@dataclass(eq=False)
class ClusterSegment(SharedSegment):
    addresses: dict[int, int]  # type: ignore[assignment]
    """By the ranks of the team."""


class Node:
    """Making one is collective among its ``members``."""

    def __init__(self, name: str, members: Sequence[int], rank: int, timeout: float) -> None:
        self.members, self.size = members, len(members)
        self.index = {member: index for index, member in enumerate(members)}
        self.rank = self.index[rank]
        """This rank's number within the node."""
        self.board = Board(name, self.rank, self.size, timeout)
        self._timeout = timeout

    def doorbell(self, rank: int) -> int:
        return self.board.doorbell(self.index[rank])

    def share(
        self, key: int, sizes: Sequence[int], populate: bool, check: Callable[[], object]
    ) -> ClusterSegment:
        """Collective, but for failing together, which the team sees to. ``check`` serves that."""
        try:
            shared = share_memory(self.board, key, self.rank, sizes, populate, self._timeout)
        except api.PeerError as error:
            check()  # A neighbour may have left only on hearing that a distant rank did.
            rank = self.members[error.rank]
            raise api.PeerError(f"rank {rank} died or abandoned the team", rank) from None
        except api.WaitTimeout:
            raise api.WaitTimeout(
                f"rank {self.members[self.rank]} waited {self._timeout:g} s for the other ranks "
                "of its node in a collective call"
            ) from None
        addresses = dict(zip(self.members, shared.addresses, strict=True))
        return ClusterSegment(key, shared.address, shared.nbytes, shared.owner, addresses)
