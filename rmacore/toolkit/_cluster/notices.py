"""The notices of a team that spans nodes, which go over its link."""

from __future__ import annotations

from collections.abc import Mapping

from rmacore.toolkit._cluster.progress import Progress
from rmacore.toolkit._cluster.wire import NOTICE
from rmacore.toolkit._reference.notices import Notices
from rmacore.toolkit._tasks import LOCK, Task


class LinkNotices(Notices):
    def __init__(self, progress: Progress, rank: int) -> None:
        super().__init__(progress.loop)
        self._progress, self._rank = progress, rank
        self._inbox = progress.messages.control[NOTICE, 0]
        self._leaving: dict[int, Task] = {}

    def send(self, rank: int, notice: bytes) -> bool:
        messages = self._progress.messages
        with LOCK:
            self._progress.raise_if_closed_or_broken()
            if rank == self._rank:
                self._inbox[rank] = notice
            elif rank in self._leaving and not self._leaving[rank].done:
                return False
            else:
                work = messages.send_control(rank, NOTICE, 0, notice)
                self._leaving[rank] = messages.submit(rank, work)
        return True

    def received(self) -> Mapping[int, bytes]:
        with LOCK:
            return dict(self._inbox)

    def settle(self, rank: int | None) -> bool:
        progress = self._progress
        with LOCK:
            progress.raise_if_closed_or_broken()
            moving = [run.is_in_flight() for run in progress.started if rank is None]
            settled = [way.settle(rank) for way in progress.routes]
        return all(settled) and not any(moving)
