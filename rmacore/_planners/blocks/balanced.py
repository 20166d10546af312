"""The balanced planner: every rank is busy in every round, and there is no root.

Padded with dummy transfers, the matrix of counts has equal row and column sums M, so it is a sum
of M permutations. After any number of those, a rank is no fuller than at the start or at the end.
So that timeline can be cut into rounds anywhere, and is cut where some rank's intake is used up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from rmacore._memory.forms import Int64s
from rmacore._planners.blocks.actions import Action, Allgather, Conversation, Counts, Load
from rmacore._planners.blocks.credits import plan_by_credits

# The largest problem to solve by matching, which every rank repeats at about 30 µs an edge.
MATRIX_RANKS = 256
MATRIX_EDGES = 4096


def plan_balanced(
    rank: int, loads: Sequence[Load], sends: Counts, receives: Counts
) -> Conversation[list[Action]]:
    """This rank's actions, by whichever method suits the number of ranks."""
    if all(load.incoming <= load.intake for load in loads):
        return [Action(1, sends, receives)] if sends or receives else []
    if len(loads) > MATRIX_RANKS or sum(load.edges for load in loads) > MATRIX_EDGES:
        return (yield from plan_by_credits(rank, loads[rank], receives))
    rows = yield Allgather(sends)
    return _cut(_timeline(rows), np.array([load.intake for load in loads]), rank)


def _cut(timeline: Iterator[tuple[int, Int64s]], intakes: Int64s, rank: int) -> list[Action]:
    actions: list[Action] = []
    sends: Counter[int] = Counter()
    receives: Counter[int] = Counter()
    room = intakes.copy()

    def extend(length: int, senders: Int64s) -> None:
        room[senders >= 0] -= length
        for receiver in np.flatnonzero(senders == rank).tolist():
            sends[receiver] += length
        if senders[rank] >= 0:
            receives[int(senders[rank])] += length

    def close(times: int) -> None:
        if sends or receives:
            actions.append(Action(times, dict(sends), dict(receives)))
        sends.clear()
        receives.clear()
        room[:] = intakes

    for length, senders in timeline:
        receiving = senders >= 0
        fits = int(room.min(where=receiving, initial=length))
        if fits:
            extend(fits, senders)
        if length := length - fits:
            close(1)
            piece = int(intakes.min(where=receiving, initial=length))
            if times := (length - 1) // piece:
                extend(piece, senders)
                close(times)
            extend(length - times * piece, senders)
    close(1)
    return actions


def _timeline(rows: Sequence[Counts]) -> Iterator[tuple[int, Int64s]]:
    """Permutations, each as its number of repeats and every rank's real sender (or -1)."""
    matching = _Matching(rows, _dummies(rows))
    while matching.repair():
        length = int(matching.left.min())
        yield length, matching.real_senders
        matching.advance(length)


def _dummies(rows: Sequence[Counts]) -> list[dict[int, int]]:
    """Transfers from net receivers to net senders, and idle ones, that make all sums equal."""
    sent = [sum(row.values()) for row in rows]
    received = [0] * len(rows)
    for row in rows:
        for receiver, count in row.items():
            received[receiver] += count
    busiest = max(*sent, *received)
    gains = [got - gave for got, gave in zip(received, sent, strict=True)]
    losers = [rank for rank, gain in enumerate(gains) if gain < 0]
    dummies: list[dict[int, int]] = []
    for rank in range(len(rows)):
        idle = busiest - max(sent[rank], received[rank])
        dummies.append({rank: idle} if idle else {})
        while gains[rank] > 0:
            loser = losers[-1]
            dummies[rank][loser] = count = min(gains[rank], -gains[loser])
            gains[rank] -= count
            gains[loser] += count
            if not gains[loser]:
                losers.pop()
    return dummies


class _Matching:
    """A perfect matching of senders and receivers, over edges whose weights run down to zero.

    An edge is ``(receiver, is_real)`` in its sender's table. The weights of matched edges are kept
    in ``left``, by receiver, so that time passes for all of them in one operation.
    """

    def __init__(self, real: Sequence[Counts], dummy: Sequence[Counts]) -> None:
        size = len(real)
        self.left = np.zeros(size, np.int64)
        self.real_senders = np.full(size, -1, np.int64)
        self._weights = [
            {(to, True): n for to, n in real[rank].items()}
            | {(to, False): n for to, n in dummy[rank].items()}
            for rank in range(size)
        ]
        self._senders: dict[int, int] = {}
        self._edges: dict[int, tuple[int, bool]] = {}
        self._unmatched = list(range(size))

    def advance(self, length: int) -> None:
        self.left -= length
        for receiver in np.flatnonzero(self.left == 0).tolist():
            sender = self._senders.pop(receiver)
            del self._weights[sender][self._edges.pop(sender)]
            self._unmatched.append(sender)

    def repair(self) -> bool:
        """Makes the matching perfect again. False once the edges, which end together, are gone."""
        if not self._weights[0]:
            return False
        while self._unmatched:
            self._augment(self._unmatched.pop())
        return True

    def _augment(self, start: int) -> None:
        """Finds the shortest augmenting path: each rank on it has a transfer split in two."""
        reached_by: dict[int, tuple[int, tuple[int, bool]]] = {}
        frontier = [start]
        for sender in frontier:
            for edge in self._weights[sender]:
                rival = self._senders.get(edge[0])
                if rival is None:
                    self._rematch(sender, edge, reached_by)
                    return
                if rival not in reached_by:
                    reached_by[rival] = sender, edge
                    frontier.append(rival)
        raise AssertionError("a regular bipartite graph has a perfect matching")

    def _rematch(
        self,
        sender: int,
        edge: tuple[int, bool],
        reached_by: dict[int, tuple[int, tuple[int, bool]]],
    ) -> None:
        while True:
            receiver, is_real = edge
            old = self._edges.get(sender)
            if old is not None:
                self._weights[sender][old] = int(self.left[old[0]])
            self._edges[sender], self._senders[receiver] = edge, sender
            self.left[receiver] = self._weights[sender][edge]
            self.real_senders[receiver] = sender if is_real else -1
            if old is None:
                return
            sender, edge = reached_by[sender]
