"""The transfers between the ghost rows of an unstructured mesh and their owners' rows."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from rmacore._layouts.arguments import integer_array
from rmacore._memory.forms import Int64s
from rmacore._planners.picks import Listed, Transfer


class MeshRows:
    """The rows of one rank's array: those of ``owned_ids``, then those of ``ghost_ids``.

    Attributes:
        count: the number of rows.
        requests: for each owner, the ids that this rank has ghosts of.
        ghosts: for each owner, the rows of those ghosts, in the same order.
    """

    def __init__(
        self, rank: int, size: int, owned_ids: ArrayLike, ghost_ids: ArrayLike, owners: ArrayLike
    ) -> None:
        owned = _list_of(owned_ids, "owned_ids")
        ghosts = _list_of(ghost_ids, "ghost_ids")
        ranks = _list_of(owners, "owners")
        if ranks.size != ghosts.size:
            raise ValueError(
                f"owners must have one rank for each of the {ghosts.size} ghost_ids, "
                f"but has {ranks.size}"
            )
        if (outside := np.flatnonzero((ranks < 0) | (ranks >= size))).size:
            raise IndexError(
                f"owners[{outside[0]}], for ghost id {ghosts[outside[0]]}, is {ranks[outside[0]]}, "
                f"but the team's ranks are 0 to {size - 1}"
            )
        self._rank = rank
        self._rows_by_id = np.argsort(owned, kind="stable")
        self._sorted_ids = owned[self._rows_by_id]
        if (twice := self._sorted_ids[1:][self._sorted_ids[1:] == self._sorted_ids[:-1]]).size:
            raise ValueError(f"owned_ids has id {twice[0]} more than once")

        by_owner = np.argsort(ranks, kind="stable")
        peers, firsts = np.unique(ranks[by_owner], return_index=True)
        bounds = pairwise([*firsts.tolist(), ranks.size])
        groups = [by_owner[start:stop] for start, stop in bounds]
        places: dict[int, Int64s] = dict(zip(peers.tolist(), groups, strict=True))
        self.count = owned.size + ghosts.size
        self.requests = {peer: ghosts[at] for peer, at in places.items()}
        self.ghosts = [Transfer(peer, (Listed(owned.size + at),)) for peer, at in places.items()]

    def originals(self, requests: Mapping[int, Int64s]) -> list[Transfer]:
        """The owned rows that each peer asks for. ``ValueError`` names an id that is not here."""
        return [
            Transfer(peer, (Listed(self._rows_of(requests[peer], peer)),))
            for peer in sorted(requests)
        ]

    def _rows_of(self, ids: Int64s, asker: int) -> Int64s:
        places = np.searchsorted(self._sorted_ids, ids)
        found = places < self._sorted_ids.size
        found[found] = self._sorted_ids[places[found]] == ids[found]
        if (missing := ids[~found]).size:
            others = f", nor {missing.size - 1} more of its ghosts" if missing.size > 1 else ""
            raise ValueError(
                f"rank {asker} names rank {self._rank} as the owner of ghost id {missing[0]}, "
                f"but the owned_ids of rank {self._rank} do not have that id{others}"
            )
        return self._rows_by_id[places].astype(np.int64, copy=False)


def _list_of(values: ArrayLike, what: str) -> Int64s:
    array = integer_array(values, what)
    if array.ndim != 1:
        raise ValueError(f"{what} must have one axis, but has shape {array.shape}")
    return array
