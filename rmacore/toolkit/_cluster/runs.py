"""Schedules of a team that spans nodes. No step blocks, so ``start`` never waits for a peer."""

from __future__ import annotations

from collections.abc import Sequence

from rmacore import api
from rmacore.toolkit._cluster.node import Node
from rmacore.toolkit._cluster.progress import Progress
from rmacore.toolkit._node.program import NativeRun
from rmacore.toolkit._schedule.executor import ServedRun
from rmacore.toolkit._tasks import Ready


class RouteIssuer:
    """Starts an executor's steps on the route."""

    def __init__(self, progress: Progress, node: Node) -> None:
        self._progress, self._near = progress, node.index

    def is_far(self, rank: int) -> bool:
        return rank not in self._near

    def start_puts(self, puts: Sequence[api.Put]) -> Ready:
        work = self._progress.route.put_many(puts)
        return self._progress.submit(puts[0].target.rank, work).is_done

    def start_signal(self, counter: api.Counter) -> Ready:
        return self._progress.submit(counter.rank, self._progress.route.signal(counter, 1)).is_done


class ClusterRun(ServedRun):
    """The native run ``near`` of the legs within this node, beside the run ``far`` of the rest.

    Reductions come in a fixed order: this node's contributions first.
    """

    def __init__(
        self, transport: api.Transport, name: str, node: Node, near: NativeRun, far: ServedRun
    ) -> None:
        super().__init__(transport, name)
        self._node, self._near, self._far = node, near, far
        self._near_has_started = False
        self.scratch_bytes = near.scratch_bytes + far.scratch_bytes
        far._may_reduce = lambda: self._near_has_started and near._is_over()

    def start(self) -> None:
        self._near_has_started = False
        # The network first: it can work while this rank copies.
        self._far.start()
        self._near.start()
        self._near_has_started = True

    def advance(self) -> bool:
        near_is_over = self._near._is_over() or self._near.advance()
        return self._far.advance() and near_is_over

    def finish(self, timeout: float) -> None:
        super().finish(timeout)
        self._far.finish(0)

    def moved(self) -> int:
        return self._near.moved() + self._far.moved()

    def route(self, peer: int) -> str:
        index = self._node.index.get(peer)
        return self._far.route(peer) if index is None else self._near.route(index)

    def close(self, abandoned: bool) -> None:
        self._far.close(abandoned)
        self._near.close(abandoned)

    def _awaited_ranks(self) -> list[int]:
        members = self._node.members
        return [
            *self._far._awaited_ranks(),
            *(members[index] for index in self._near._awaited_ranks()),
        ]

    def _is_over(self) -> bool:
        return self._near._is_over() and self._far._is_over()

    def _drop_arrays(self) -> None:
        self._near._drop_arrays()
        self._far._drop_arrays()
