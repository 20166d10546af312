"""A schedule on the one-sided route that has legs both within a node and between nodes."""

from __future__ import annotations

from collections.abc import Callable

from rmacore import api
from rmacore.toolkit._node.program import NativeRun
from rmacore.toolkit._schedule.executor import ServedRun


class TwoRuns(ServedRun):
    """The native run ``near`` of the legs within this node, beside the run ``far`` of the rest.

    Reductions come in a fixed order: this node's contributions first.
    """

    def __init__(
        self,
        transport: api.Transport,
        name: str,
        near: NativeRun,
        far: ServedRun,
        is_far: Callable[[int], bool],
    ) -> None:
        super().__init__(transport, name)
        self._near, self._far, self._is_far = near, far, is_far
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
        return (self._far if self._is_far(peer) else self._near).route(peer)

    def close(self, abandoned: bool) -> None:
        self._far.close(abandoned)
        self._near.close(abandoned)

    def _awaited_ranks(self) -> list[int]:
        return [*self._far._awaited_ranks(), *self._near._awaited_ranks()]

    def _is_over(self) -> bool:
        return self._near._is_over() and self._far._is_over()

    def _drop_arrays(self) -> None:
        self._near._drop_arrays()
        self._far._drop_arrays()
