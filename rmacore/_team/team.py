"""The team: the ranks that communicate, and the maker of windows, flags and streams."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from rmacore import api
from rmacore._errors import checks
from rmacore._native import core
from rmacore._team import optional
from rmacore._team.flags import Flag, make_flag, make_private_flag
from rmacore._team.group import Closable, Group
from rmacore._team.streams import Stream, close_streams, warn_of_skipped_work
from rmacore._team.windows import Window, WindowIndex

if TYPE_CHECKING:
    from rmacore._team.collectives.ops import OpOrMean
    from rmacore._team.routers.router import Router

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Team(core.TeamBase, Closable):
    """The ranks of a job, as one of them sees it. It comes from ``run``, ``init`` or ``split``.

    Every rank makes the collective calls in the same order, one thread at a time. A wrong
    argument on one rank raises on all, and the team stays usable. A collective that times out or
    is interrupted breaks the team.
    """

    def __init__(
        self, transport: api.Transport, backend: api.Backend, name: str, request: api.Request
    ) -> None:
        self._transport = transport
        self._backend, self._backend_name, self._request = backend, name, request
        self._group = Group(transport)
        self._windows = WindowIndex()
        self._segments = self._windows.segments
        self._together = self._group.together
        self._group_address = id(self._group)
        self._has_finished = self._has_lost_work = False
        self._children: list[Team] = []

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._group.size

    @property
    def backend(self) -> str:
        """The backend's name, with its variant."""
        return self._backend_name

    @property
    def xp(self) -> ModuleType:
        """The array library of windows, ``numpy`` or ``cupy``."""
        return self._transport.xp

    @property
    def capabilities(self) -> api.Capabilities:
        """How the backend behaves."""
        return self._transport.capabilities

    def window(self, shape: Any, dtype: Any, order: Literal["C", "F"] = "C") -> Window:
        """Collective. A zero-filled array on each rank, whose shape may differ and be empty.

        ``dtype`` may be PyTorch's. Raises ``MismatchError`` if the dtypes differ, and
        ``MemoryError`` on every rank if there is no room.
        """
        return self._group.in_step(Window, self._group, self._windows, shape, dtype, order)

    def flag(self, name: str | None = None) -> Flag:
        """Collective. A counter on each rank, at 0. Error messages use its name."""
        return self._group.in_step(make_flag, self._group, name)

    def private_flag(self) -> Flag:
        """Not collective. A counter on this rank alone, which peers name by its ``id``."""
        return make_private_flag(self._group)

    def router(self, neighbors: Iterable[int | None] | None = None) -> Router:
        """Collective. A router, for rows whose destinations change at every call.

        ``neighbors`` lists the ranks that this one may send to besides itself, and need not be
        symmetric; None is all. An entry that is None, as at a grid's edge, is skipped.
        """
        return self._group.in_step(optional.Router, self._group, self._windows, neighbors)

    def stream(self) -> Stream:
        """Not collective. A new in-order queue."""
        self._group.check_open()
        return Stream(self._group)

    def flush(self) -> None:
        """Completes at their targets the operations that this rank has issued, streams aside."""
        self._group.check_open()
        self._transport.flush()

    def progress(self) -> None:
        """Serves every team and started schedule of this process once. May raise ``PeerError``."""
        self._group.check_open()
        self._transport.serve()

    def allgather(self, obj: T) -> list[T]:
        """Collective. Every rank's object, in rank order. All but its large arrays is pickled."""
        return self._group.communicate(optional.allgather, self._runner, obj)

    def exchange(self, messages: Mapping[int, T]) -> dict[int, T]:
        """Collective. Sends ``{rank: obj}``, and returns ``{sender: obj}`` in rank order."""
        return self._group.communicate(optional.exchange, self._runner, messages)

    def _allreduce_by_position(self, value: Any, op: OpOrMean = "sum", *, out: Any = None) -> Any:
        """``allreduce``, with arguments that the native one cannot match to their names."""
        return core.TeamBase.allreduce(self, value, op, out=out)

    _allreduce_by_position.__qualname__ = "Team.allreduce"

    def broadcast(self, value: Any, root: int = 0, *, out: Any = None) -> Any:
        """Collective. The root's array or object. The other ranks' ``value`` is ignored.

        An array comes back as a new ``team.xp`` array, or in ``out`` on a rank that gives one.
        """
        return self._group.communicate(optional.broadcast, self._runner, value, root, out)

    def scan(self, value: Any, op: checks.Op = "sum", *, exclusive: bool = False) -> Any:
        """Collective. The reduction over ranks 0 to this one, of numbers or of arrays.

        ``exclusive`` leaves this rank out. It takes "sum" or "prod": rank 0 gets zeros or ones.
        """
        return self._group.communicate(optional.scan, self._runner, value, op, exclusive)

    def alltoallv(self, array: Any, counts: Any) -> tuple[Any, NDArray[np.int64]]:
        """Collective. Sends the first ``counts[0]`` rows to rank 0, the next to rank 1, and so on.

        Returns the rows received, by sender, as a new ``team.xp`` array, and how many each sent.
        The counts must add up to the rows, whose shape and dtype the ranks must agree on.
        """
        return self._group.communicate(optional.alltoallv, self._runner, array, counts)

    @overload
    def split(self, color: None, key: int = 0) -> None: ...
    @overload
    def split(self, color: int | str | tuple[Hashable, ...], key: int = 0) -> Team: ...
    def split(self, color: Any, key: int = 0) -> Team | None:
        """Collective. The team of the ranks with an equal ``color``, ordered by ``key`` and rank.

        A rank whose color is None joins none, and gets None.
        """
        return self._group.in_step(self._split, color, key)

    def _split(self, color: Any, key: int) -> Team | None:
        def check() -> tuple[None, object]:
            if not isinstance(color, Hashable) or color != color:
                raise TypeError(f"color must be an integer, a string, a tuple or None: {color!r}")
            return None, (color, checks.integer(key, "key"), os.urandom(12).hex())

        _, entries = self._group.share("split()", check)
        own = entries[self.rank][0]
        members = [
            rank for rank, entry in enumerate(entries) if own is not None and entry[0] == own
        ]
        members.sort(key=lambda rank: entries[rank][1])
        request = dataclasses.replace(
            self._request,
            name=entries[members[0]][2] if members else None,
            rank=members.index(self.rank) if members else None,
            size=len(members),
            comm=None,
        )
        transport = self._group.communicate(self._backend.split, self._transport, members, request)
        if transport is None:
            return None
        child = Team(transport, self._backend, self._backend_name, request)
        self._children = [*(team for team in self._children if not team._closed), child]
        return child

    def close(self) -> None:
        """Collective, and idempotent. Closes the team and all that it made.

        Streams finish first. Nothing is raised for a peer that has failed.
        """
        self._close(outlasting=False)

    def _close_at_end(self) -> None:
        self._close(outlasting=True)

    def _close(self, outlasting: bool) -> None:
        teams = list(self._family())
        try:
            self._finish()
            for team in teams:
                if not team._closed:
                    team._group.close(outlasting)
        except BaseException:
            self._abandon()
            raise
        for team in teams:
            if team._has_lost_work:
                warn_of_skipped_work(team._group, stacklevel=4)

    def _finish(self) -> None:
        """Says that this rank has finished, on all these teams, before it waits to close any."""
        teams = [team for team in self._family() if not team._has_finished]
        for team in teams:
            team._has_lost_work = close_streams(team._group)
        for team in teams:
            team._has_finished = True
            team._group.announce_close()

    @functools.cached_property
    def _runner(self) -> optional.Runner:
        group, windows = self._group, self._windows
        return optional.Runner(group, lambda: optional.Router(group, windows, None))

    @functools.cached_property
    def _allreduce(self) -> Callable[..., Any]:
        return functools.partial(self._group.communicate, optional.allreduce, self._runner)

    @property
    def _closed(self) -> bool:
        return self._group.closed_because is not None

    def _abandon(self) -> None:
        """Closes with no communication. Peers get ``PeerError``."""
        for team in self._family():
            team._group.abandon("was abandoned after an error")

    def _family(self) -> Iterator[Team]:
        """The open teams split from this one, and then itself: one order for every rank."""
        for child in self._children:
            yield from child._family()
        if not self._closed:
            yield self

    def _locate(self, side: api.Local) -> api.Remote | None:
        return self._windows.locate(side, self.rank)

    def __reduce__(self) -> Any:
        raise TypeError("a team belongs to its process, and cannot be pickled")

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<rmacore.Team: rank {self.rank} of {self.size} on {self.backend}{state}>"


def require_team(team: object, call: str) -> None:
    if not isinstance(team, Team):
        raise TypeError(f"the first argument of {call} is the team, not {type(team).__name__}")


def collective(call: F) -> F:
    """For a public collective call that takes the team first: see ``CollectiveCalls.in_step``."""

    @functools.wraps(call)
    def in_step(team: Team, *args: Any, **named: Any) -> Any:
        require_team(team, call.__name__)
        return team._group.in_step(call, team, *args, **named)

    return cast(F, in_step)
