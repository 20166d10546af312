"""A broadcast, and messages between any pairs of ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rmacore._planners.collectives.steps import CollectivePlan, Operand, Pipeline, strip

_DEPTH = 4
# A rank receives from so many others at a time, which leaves each of them slots of a useful size.
_SENDERS_AT_ONCE = 32


class Parcel(NamedTuple):
    """A whole buffer that goes to ``peer``, or comes from it."""

    peer: int
    buffer: int
    nbytes: int
    reduction: int | None = None
    """How a receiver combines it with what the buffer holds."""


def add_broadcast(
    plan: CollectivePlan, rank: int, nodes: Sequence[int], root: int, nbytes: int, buffers: range
) -> None:
    """Adds a pipeline from the root's source to every target, which are the two ``buffers``.

    It runs down a tree of one rank from each node, and then down a tree within each node.
    """
    if not nbytes:
        return
    part, (source, target) = strip(nbytes, _DEPTH), buffers
    leaders = {nodes[root]: root}
    for each, node in enumerate(nodes):
        leaders.setdefault(node, each)
    leader = leaders[nodes[rank]]
    near = [each for each, node in enumerate(nodes) if node == nodes[rank] and each != leader]
    parent, children = _relatives([leader, *near], rank, part.rounds)
    if rank == leader:
        parent, far = _relatives(list(leaders.values()), rank, part.rounds)
        children = [*far, *children]
    pipeline = Pipeline(plan, _DEPTH)
    chunk: Operand = source if parent is None else pipeline.receive(part, parent)
    for child in children:
        pipeline.send(part, chunk, child)
    pipeline.move(part, chunk, target)
    pipeline.end()


def _relatives(ranks: Sequence[int], rank: int, rounds: int) -> tuple[int | None, Sequence[int]]:
    """A rank's parent and children: in a chain if the rounds fill it, else in a binary tree."""
    fan, at = 1 if len(ranks) <= rounds else 2, ranks.index(rank)
    return ranks[(at - 1) // fan] if at else None, ranks[fan * at + 1 : fan * at + fan + 1]


def add_pairwise(
    plan: CollectivePlan, rank: int, size: int, sends: Iterable[Parcel], receives: Iterable[Parcel]
) -> None:
    """Adds messages between ranks, in time that grows with their number and not with the team.

    The n-th send to a peer, which may be this rank, is that peer's n-th receive from this rank.
    """
    # Both ends put a message in the same batch, and all ranks take the batches in one order.
    batches: dict[tuple[int, int], tuple[list[Parcel], list[Parcel]]]
    batches = defaultdict(lambda: ([], []))
    for side, (parcels, sign) in enumerate([(sends, 1), (receives, -1)]):
        seen: Counter[int] = Counter()
        # Starting after this rank spreads the load over the receivers.
        for parcel in sorted(parcels, key=lambda parcel: sign * (parcel.peer - rank) % size):
            if parcel.nbytes:
                distance = sign * (parcel.peer - rank) % size
                batches[distance // _SENDERS_AT_ONCE, seen[parcel.peer]][side].append(parcel)
                seen[parcel.peer] += 1
    slots = _DEPTH * min(size, _SENDERS_AT_ONCE)
    for _, (outgoing, incoming) in sorted(batches.items()):
        pipeline = Pipeline(plan, _DEPTH)
        for peer, buffer, nbytes, _ in outgoing:
            if peer != rank:
                pipeline.send(strip(nbytes, slots), buffer, peer)
        for peer, buffer, nbytes, reduction in incoming:
            part = strip(nbytes, slots)
            chunk = outgoing[0].buffer if peer == rank else pipeline.receive(part, peer)
            pipeline.move(part, chunk, buffer, reduction)
        pipeline.end()
