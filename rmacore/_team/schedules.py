"""Schedules: transfers that are planned once and run many times."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rmacore import api
from rmacore._errors import RmaError, checks
from rmacore._layouts.pictures import traffic_svg
from rmacore._team.group import Member
from rmacore._team.streams import operations
from rmacore._team.team import Team


class _State(enum.Enum):
    IDLE = "idle"
    STARTED = "started"
    WAITING = "being waited for"
    UNFINISHED = "unfinished"  # A run() expired, and may be called again.


_IDLE, _STARTED, _WAITING, _UNFINISHED = _State


class Schedule(Member):
    """A plan, good for any number of runs. Every rank runs it equally often.

    A fast rank never overwrites what a slow one has not released, so runs need no barrier.
    """

    def __init__(
        self,
        team: Team,
        name: str,
        run: api.Run,
        *,
        arrays: Sequence[api.Local | api.Remote],
        sent: Mapping[int, int],
        received: Mapping[int, int],
        notes: Sequence[str] = (),
        cleanup: Callable[[], None] | None = None,
    ) -> None:
        self._enrol(team._group, f"schedule {team._group.serial()} ({name})")
        self._name, self._backend = name, team.backend
        self._run: api.Run = run
        self._sent, self._received, self._notes = dict(sent), dict(received), tuple(notes)
        self._cleanup = cleanup
        self._state = _IDLE
        self._streamed = self._stopped = False
        self._routes = {peer: run.route(peer) for peer in sorted({*sent, *received})}
        self._arrays = arrays
        places = (team._locate(side) if isinstance(side, api.Local) else side for side in arrays)
        self._windows = {team._windows.windows[place.segment.key] for place in places if place}
        for window in self._windows:
            window._users[self] = None

    def run(self, *, timeout: float | None = None, stream: Any = None) -> None:
        """``start`` and ``wait`` in one call. After a ``WaitTimeout``, either resumes the run."""
        limit = self._group.timeout if timeout is None else checks.timeout(timeout, 0)
        if self._state is _IDLE and stream is None and not (self._streamed or self._closed_because):
            self._state = _WAITING
            try:
                self._run.run(limit)
            except BaseException:
                self._state = _UNFINISHED
                raise
            self._state = _IDLE
            return
        if self._state is not _UNFINISHED:
            self.start(stream=stream)
        self._finish(limit, stream, _UNFINISHED)

    def start(self, *, stream: Any = None) -> None:
        """Says that this rank's sources are ready and its targets may be overwritten.

        It does not wait for a peer. Leave both alone until ``wait`` returns.
        """
        self._check_open()
        if self._state is not _IDLE:
            raise RmaError(f"{self._label} is already started: wait() for it first")
        if stream is None and not self._streamed:
            self._state = _STARTED
            self._run.start()
        else:
            operations(self._group, stream).start(self._run)
            self._state, self._streamed = _STARTED, True

    def wait(self, *, timeout: float | None = None, stream: Any = None) -> None:
        """Returns when this rank's targets are filled and its sources may be reused.

        Raises ``WaitTimeout``, after which it may be tried again, or ``PeerError``.
        """
        self._finish(checks.timeout(timeout, self._group.timeout), stream, _STARTED)

    def explain(self) -> str:
        """A text for people: this rank's peers, bytes, routes and scratch."""
        group = self._group
        lines = [
            f"{self._name} on rank {group.rank} of {group.size}, backend {self._backend}",
            f"  sends {sum(self._sent.values())} bytes and receives {sum(self._received.values())} "
            f"bytes in a run, with {len(self._routes.keys() - {group.rank})} peer(s)",
        ]
        for peer, route in self._routes.items():
            lines.append(
                f"  rank {peer}: sends {self._sent.get(peer, 0)} bytes, receives "
                f"{self._received.get(peer, 0)} bytes; route: {route}"
            )
        if not any("scratch" in note for note in self._notes):
            lines.append(f"  scratch: {self._run.scratch_bytes} bytes")
        return "\n".join([*lines, *(f"  {note}" for note in self._notes)])

    def svg(self) -> str:
        """A picture of this rank's traffic, as SVG. Not collective."""
        return traffic_svg(
            self._name, self._group.rank, self._group.size, self._sent, self._received
        )

    _repr_svg_ = svg

    def _finish(self, limit: float, stream: Any, if_cut_short: _State) -> None:
        self._check_open()
        if self._state is _WAITING:
            raise RmaError(f"another thread is waiting for {self._label}")
        # A wait that was queued may have expired there, and can be tried again.
        if self._state is _IDLE and not self._streamed:
            raise RmaError(f"{self._label} is not started: call start() first, or run()")
        ops = operations(self._group, stream)
        self._streamed = self._streamed or stream is not None
        self._state = _WAITING
        try:
            if self._streamed:
                ops.finish(self._run, limit)
            else:
                self._run.finish(limit)
        except BaseException:
            self._state = if_cut_short
            raise
        self._state = _IDLE

    def _is_running(self) -> bool:
        return self._state is not _IDLE and not self._stopped

    def _stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._run.close(abandoned=True)

    def _free(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._run.close(abandoned=False)
        if self._cleanup:
            self._cleanup()
        for window in self._windows:
            del window._users[self]
        self._arrays, self._cleanup, self._windows = (), None, set()

    def _release(self) -> None:
        self._free()

    def __repr__(self) -> str:
        state = "closed" if self._closed_because else self._state.value
        return (
            f"<rmacore.Schedule: {self._name} on rank {self._group.rank}, "
            f"{sum(self._sent.values())} bytes out, {sum(self._received.values())} in, {state}>"
        )
