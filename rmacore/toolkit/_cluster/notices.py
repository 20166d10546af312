"""The notices of a team that spans nodes, which go over its link."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rmacore.toolkit._cluster.messenger import ANY_RANK, NOTICE, SENT, Messenger
from rmacore.toolkit._reference.notices import Notices


class LinkNotices(Notices):
    def __init__(self, messenger: Messenger, rank: int) -> None:
        super().__init__(messenger.loop)
        self._messenger, self._rank = messenger, rank
        self._tickets: dict[int, int] = {}
        self.also_settle: Callable[[int | None], bool] = lambda rank: True
        """``settle``, for a way of the backend's own."""

    def send(self, rank: int, notice: bytes) -> bool:
        messenger = self._messenger
        messenger.raise_if_closed_or_broken()
        if rank == self._rank:
            messenger.received(NOTICE, 0)[rank] = notice
        elif messenger.has_reached(rank, self._tickets.get(rank, 0), SENT):
            self._tickets[rank] = messenger.send_control(rank, NOTICE, 0, notice)
        else:
            return False
        return True

    def received(self) -> Mapping[int, bytes]:
        return self._messenger.received(NOTICE, 0).copy()

    def settle(self, rank: int | None) -> bool:
        self._messenger.raise_if_closed_or_broken()
        return self.also_settle(rank) & self._messenger.settle(ANY_RANK if rank is None else rank)
