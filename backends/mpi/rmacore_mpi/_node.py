"""Ranks that map each other's memory, as a whole team or as one node of a team."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mpi4py import MPI

from rmacore import api, toolkit
from rmacore_mpi._tasks import LOCK

_RARE_TAG = 32767


class Place(NamedTuple):
    """Where a process runs."""

    machine: str
    """Shared by processes that compete for cores."""
    host: tuple[str, int, int]
    """Shared, on one machine, by processes that can pass each other memory over a socket."""
    cores: frozenset[int]

    @classmethod
    def here(cls) -> Place:
        """This process's place."""
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        host = socket.gethostname(), os.stat("/proc/self/ns/net").st_ino, os.geteuid()
        return cls(boot, host, frozenset(os.sched_getaffinity(0)))


def assign_nodes(places: Sequence[Place], ranks_per_node: int | None) -> list[int]:
    """Each rank's node, named by its lowest rank."""
    hosts: dict[object, list[int]] = {}
    nodes = []
    for rank, place in enumerate(places):
        ranks = hosts.setdefault((place.machine, place.host), [])
        if len(ranks) == ranks_per_node:
            ranks.clear()
        ranks.append(rank)
        nodes.append(ranks[0])
    return nodes


def is_crowded(places: Sequence[Place], rank: int) -> bool:
    """Whether the ranks on this one's machine outnumber their cores."""
    neighbours = [place.cores for place in places if place.machine == places[rank].machine]
    return len(neighbours) > len(frozenset().union(*neighbours))


class OneNode(toolkit.MappedTransport):
    """A team on one node. It holds nothing of MPI's, and is as fast as ``shm``."""

    # The launcher ends the job when a rank dies, perhaps before a survivor has noticed.
    capabilities = replace(toolkit.MappedTransport.capabilities, detects_peer_failure=False)
    _takes_extended_ops = True

    def progress(self, pause: float) -> None:
        super().progress(pause)
        # A peer may be held up by one of the application's own sends, which MPI must push along.
        with LOCK:
            if not MPI.Is_finalized() and (
                MPI.Query_thread() == MPI.THREAD_MULTIPLE or MPI.Is_thread_main()
            ):
                # From this rank, because a probe that finds a message makes no progress.
                MPI.COMM_WORLD.Iprobe(MPI.COMM_WORLD.Get_rank(), _RARE_TAG)

    def __repr__(self) -> str:
        return f"<mpi transport: rank {self.rank} of {self.size} on one node>"


class Node(toolkit.MappedTransport):
    """This rank's node in a larger team. ``members`` are its ranks, as that team numbers them."""

    def __init__(
        self,
        name: str,
        members: Sequence[int],
        rank: int,
        timeout: float,
        check: Callable[[], None],
    ) -> None:
        self.index = {member: index for index, member in enumerate(members)}
        self._members = members
        self._check = check
        request = api.Request(name=name, rank=self.index[rank], size=len(members), timeout=timeout)
        super().__init__(request)

    def progress(self, pause: float) -> None:
        # First, because a neighbour may have left only on hearing that a distant rank did.
        self._check()
        super().progress(pause)

    @contextlib.contextmanager
    def renumbering_errors(self) -> Iterator[None]:
        """Makes the errors of a collective call on the node name the team's ranks."""
        try:
            yield
        except api.PeerError as error:
            self._check()
            rank = self._members[error.rank]
            raise api.PeerError(f"rank {rank} died or abandoned the team", rank) from None
        except api.WaitTimeout:
            raise api.WaitTimeout(
                f"rank {self._members[self.rank]} waited {self.timeout:g} s for the other ranks "
                "of its node in a collective call"
            ) from None
