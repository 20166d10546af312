"""The cyclic planner: a root walks the graph of transfers, and takes out cycles and shifts.

In a cycle, each rank replaces what it sends, so none gets fuller. A shift ends at a rank with
nothing left to send, which has a slot for all that it is owed. All ranks follow the root's order,
so the earliest unfinished move can always go on.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from rmacore._planners.blocks.actions import Action, Conversation, Counts, Load, SendMessages

_ROOT = 0


class _Move(NamedTuple):
    """One rank's part in a cycle or a shift, whose blocks go ``piece`` at a time."""

    receiver: int | None
    sender: int | None
    quantity: int
    piece: int

    def actions(self) -> Iterator[Action]:
        times, rest = divmod(self.quantity, self.piece)
        for repeats, count in (times, self.piece), (1, rest):
            if repeats and count:
                sends = {} if self.receiver is None else {self.receiver: count}
                yield Action(repeats, sends, {} if self.sender is None else {self.sender: count})


class _Order(NamedTuple):
    """What the root tells a rank."""

    moves: Sequence[_Move] = ()
    edges_wanted: int = 0
    is_last: bool = False


def plan_cyclic(
    rank: int, loads: Sequence[Load], sends: Counts, edge_chunk: int
) -> Conversation[list[Action]]:
    """This rank's actions. The root holds ``edge_chunk`` edges and moves a rank, or fewer."""
    root = _Root(loads, edge_chunk) if rank == _ROOT else None
    edges = iter(sorted(sends.items(), key=lambda edge: (edge[0] < rank, edge[0])))
    actions: list[Action] = []
    while True:
        orders = yield SendMessages(root.walk() if root else {})
        moves, edges_wanted, is_last = orders.get(_ROOT, _Order())
        actions += (action for move in moves for action in move.actions())
        if is_last:
            return actions
        chunks = yield SendMessages(
            {_ROOT: list(islice(edges, edges_wanted))} if edges_wanted else {}
        )
        if root:
            root.take(chunks)


@dataclass(slots=True)
class _Edge:
    receiver: int
    weight: int


class _Root:
    """A depth-first walk along each rank's first edge, which pauses to talk to the ranks."""

    def __init__(self, loads: Sequence[Load], edge_chunk: int) -> None:
        self._chunk = edge_chunk
        self._intakes = [load.intake for load in loads]
        self._unseen = [load.edges for load in loads]
        self._edges: list[deque[_Edge]] = [deque() for _ in loads]
        self._starts = list(reversed(range(len(loads))))
        self._stack: list[int] = []
        self._depths: dict[int, int] = {}
        self._moves: defaultdict[int, list[_Move]] = defaultdict(list)
        self._must_talk = False

    def take(self, chunks: dict[int, list[tuple[int, int]]]) -> None:
        for rank, chunk in chunks.items():
            self._edges[rank].extend(_Edge(*edge) for edge in chunk)
            self._unseen[rank] -= len(chunk)

    def walk(self) -> dict[int, _Order]:
        """Goes on until it needs edges, has a chunk of moves for some rank, or is done."""
        self._must_talk = False
        while self._starts and not self._must_talk:
            self._step()
        is_last = not self._starts
        orders = {}
        for rank, edges in enumerate(self._edges):
            # Everyone is topped up, since a turn costs all ranks the same whoever speaks.
            wanted = min(self._chunk - len(edges), self._unseen[rank])
            moves = self._moves.pop(rank, [])
            if moves or wanted or is_last:
                orders[rank] = _Order(moves, wanted, is_last)
        return orders

    def _step(self) -> None:
        if not self._stack:
            self._push(self._starts[-1])
        top = self._stack[-1]
        if self._edges[top]:
            receiver = self._edges[top][0].receiver
            if receiver in self._depths:
                self._take_out(self._stack[self._depths[receiver] :], is_cycle=True)
            else:
                self._push(receiver)
        elif self._unseen[top]:
            self._must_talk = True
        elif len(self._stack) > 1:
            self._take_out(self._stack[:], is_cycle=False)
        else:
            self._pop_to(0)
            self._starts.pop()

    def _take_out(self, members: list[int], *, is_cycle: bool) -> None:
        senders = members if is_cycle else members[:-1]
        edges = [self._edges[sender][0] for sender in senders]
        quantity = min(edge.weight for edge in edges)
        piece = min(self._intakes[edge.receiver] for edge in edges)
        receiver_of = {sender: edge.receiver for sender, edge in zip(senders, edges, strict=True)}
        sender_of = {receiver: sender for sender, receiver in receiver_of.items()}
        for rank in members:
            moves = self._moves[rank]
            moves.append(_Move(receiver_of.get(rank), sender_of.get(rank), quantity, piece))
            self._must_talk |= len(moves) >= self._chunk
        exhausted = []
        for sender, edge in zip(senders, edges, strict=True):
            edge.weight -= quantity
            if not edge.weight:
                self._edges[sender].popleft()
                exhausted.append(sender)
        self._pop_to(self._depths[exhausted[0]] + 1)

    def _push(self, rank: int) -> None:
        self._depths[rank] = len(self._stack)
        self._stack.append(rank)

    def _pop_to(self, depth: int) -> None:
        while len(self._stack) > depth:
            del self._depths[self._stack.pop()]
