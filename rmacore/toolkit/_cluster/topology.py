"""Which ranks map each other's memory."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple


class Topology(NamedTuple):
    """What the ranks of a team have agreed on."""

    name: str
    """Shared by them alone."""
    nodes: Sequence[int]
    """Each rank's node, named by its lowest rank."""
    crowded: bool

    @classmethod
    def of(
        cls, name: str, places: Sequence[Location], rank: int, ranks_per_node: int | None
    ) -> Topology:
        return cls(name, _assign_nodes(places, ranks_per_node), _is_crowded(places, rank))

    def part(self, name: str, members: Sequence[int]) -> Topology:
        """That of the team of ``members``."""
        lowest: dict[int, int] = {}
        nodes = [lowest.setdefault(self.nodes[old], new) for new, old in enumerate(members)]
        return Topology(name, nodes, self.crowded)


class Location(NamedTuple):
    """Where a process runs."""

    machine: str
    """Shared by processes that compete for cores."""
    host: tuple[str, int, int]
    """Shared, on one machine, by processes that can pass each other memory over a socket."""
    cores: frozenset[int]

    @classmethod
    def here(cls) -> Location:
        """This process's place."""
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read()
        host = socket.gethostname(), os.stat("/proc/self/ns/net").st_ino, os.geteuid()
        return cls(boot, host, frozenset(os.sched_getaffinity(0)))


def _assign_nodes(places: Sequence[Location], ranks_per_node: int | None) -> list[int]:
    hosts: dict[object, list[int]] = {}
    nodes = []
    for rank, place in enumerate(places):
        ranks = hosts.setdefault((place.machine, place.host), [])
        if len(ranks) == ranks_per_node:
            ranks.clear()
        ranks.append(rank)
        nodes.append(ranks[0])
    return nodes


def _is_crowded(places: Sequence[Location], rank: int) -> bool:
    """Whether the ranks on this one's machine outnumber their cores."""
    neighbours = [place.cores for place in places if place.machine == places[rank].machine]
    return len(neighbours) > len(frozenset().union(*neighbours))
