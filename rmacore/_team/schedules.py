"""Schedules: transfers that are planned once and run many times."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

from rmacore import api
from rmacore._errors import (
    ClosedError,
    DeadlockError,
    FailedRead,
    MismatchError,
    PeerError,
    RmaError,
    WaitTimeout,
    checks,
)
from rmacore._layouts.pictures import traffic_svg
from rmacore._memory.arrays import Held
from rmacore._memory.watch import MemoryWatch
from rmacore._native import core
from rmacore._team.group import Member
from rmacore._team.streams import Stream, check_in_turn, operations
from rmacore._team.team import Team
from rmacore.toolkit._common import Refusal
from rmacore.toolkit._node.program import NativeRun
from rmacore.toolkit._waiting import LongWait

# As in _native/binding/schedule.c. An unfinished run() has expired, and may be called again. An
# interrupted wait was ended by a foreign exception, and only wait() resumes it.
_IDLE, _STARTED, _BUSY, _UNFINISHED, _INTERRUPTED = range(5)
_STATES = ("idle", "started", "in a call", "unfinished", "interrupted")


class Binder(Protocol):
    """What knows a schedule's arrays as its planning call took them: see ``_plans/binding.py``."""

    def bind(
        self, schedule: Schedule, args: Sequence[Any], named: Mapping[str, Any], /
    ) -> None: ...


class Schedule(core.ScheduleBase, Member):
    """A plan, good for any number of runs. Every rank runs it equally often.

    A fast rank never overwrites what a slow one has not released, so runs need no barrier.
    One that is dropped lets go of its arrays, and the rest goes once every rank has dropped it.
    """

    _is_freed_when_dropped = True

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
        self._serial = serial = team._group.serial()
        if set_serial := getattr(run, "_set_serial", None):
            set_serial(serial)
        self._name, self._backend = name, team.backend
        self._run: api.Run = run
        self._sent, self._received, self._notes = dict(sent), dict(received), tuple(notes)
        self._cleanup = cleanup
        self._state = _IDLE
        self._streamed = self._stopped = False
        self._broken_by: RmaError | None = None
        self._runs_in_one_call = type(run).run is not api.Run.run
        self._routes = {peer: run.route(peer) for peer in sorted({*sent, *received})}
        self._arrays = arrays
        places = (team._locate(side) if isinstance(side, api.Local) else side for side in arrays)
        self._windows = {team._windows.windows[place.segment.key] for place in places if place}
        self._is_let_go = False
        self._binding: Binder | None = None
        self._watches = _watches_of(arrays)
        """The tensors whose memory may move, by the names that errors give them."""
        self._pins: Sequence[object] = ()
        self._default_timeout, self._runs = team._group.timeout, 0
        """Those started since it was planned."""
        self._has_ended = False
        """Whether ``test`` has seen the end of the started run."""
        self._polled: LongWait | None = None
        self._queued_on: dict[Stream, int] = {}
        """For each stream, how many of its calls there are up to this schedule's last."""
        self._enrol(team._group, f"schedule {serial} ({name})")

    def _run_once(self, *, timeout: float | None = None, stream: Any = None) -> None:
        """``run``, where the native one does not apply. So are the next two for theirs."""
        limit = self._group.timeout if timeout is None else checks.timeout(timeout, 0)
        direct = stream is None and not (self._streamed or self._closed_because)
        if self._state == _IDLE and direct and self._runs_in_one_call:
            if self._watches:
                self._pins = self._pinned()
            self._state = _BUSY
            try:
                self._runs += 1
                self._run.run(limit)
                self._allow_native_calls()
            except Refusal:
                self._state, self._runs = _IDLE, self._runs - 1
                raise
            except FailedRead as error:
                self._break(error)
                raise
            except (WaitTimeout, PeerError, ClosedError, MismatchError):
                self._state = _UNFINISHED
                raise
            except BaseException as error:
                self._recover(error)
                raise
            self._state, self._pins = _IDLE, ()
            return
        if self._state != _UNFINISHED:
            self._start(stream=stream)
        self._finish(limit, stream, _UNFINISHED)

    def _start(self, *, stream: Any = None) -> None:
        self._check_usable()
        if self._state != _IDLE:
            how = "was interrupted" if self._state == _INTERRUPTED else "is already started"
            raise RmaError(f"{self._label} {how}: wait() for it first")
        if self._watches:
            self._pins = self._pinned()
            if stream is not None:
                check_in_turn(self._group, stream, self._pinned)
        ops = self._operations(stream)
        self._state = _BUSY
        try:
            self._runs += 1
            if self._streamed:
                ops.start(self._run)
            else:
                self._run.start()
        except Refusal:
            self._state, self._runs = _IDLE, self._runs - 1
            raise
        except BaseException as error:
            if self._streamed and isinstance(error, RmaError):
                self._state = _IDLE  # The backend refused it, and did nothing.
            else:
                self._break(error)
            raise
        self._state = _STARTED

    def _wait(self, *, timeout: float | None = None, stream: Any = None) -> None:
        self._finish(checks.timeout(timeout, self._group.timeout), stream, _STARTED)

    def test(self) -> bool:
        """Serves the started run. True means that ``wait``, still to be called, will not block.

        It raises what ``wait`` would, but for ``WaitTimeout``.
        """
        self._check_usable()
        if not self._has_ended:
            self._program = None  # The wait that follows must clear what is noted here.
            state, polled = _STARTED if self._state == _IDLE else self._state, self._polled
            try:
                self._finish(0, None, state)
            except WaitTimeout as error:
                if isinstance(error, PeerError | DeadlockError):
                    raise
            else:
                self._program = None
                self._state, self._has_ended = state, True
                return True
            self._polled = self._group.monitor.poll(getattr(self._run, "_inner", self._run), polled)
        return self._has_ended

    async def wait_async(self, timeout: float | None = None) -> None:
        """``wait``, for asyncio. Any number may be pending. Cancelling one is like its expiry."""
        # asyncio is slow to import, and most programs have no use for it.
        from rmacore._team.event_loops import run_ends

        limit, number = checks.timeout(timeout, self._group.timeout), (self._serial, self._runs)

        def was_awaited() -> bool:
            return self._state == _IDLE or number != (self._serial, self._runs)

        self.test()  # It raises unless a run is started.
        await run_ends(
            self._group, self._label, lambda: was_awaited() or self.test(), self._run.moved, limit
        )
        if not was_awaited():
            try:
                self.wait(timeout=0)
            except WaitTimeout as error:
                error.args = (restated(error, limit),)
                raise

    def bind(self, *arrays: Any, **named: Any) -> Self:
        """Points the plan at other arrays of the same shapes and dtypes. Collective, between runs.

        They are given as they were to the planning call: ``halo.bind(u)``, or
        ``reshard.bind(source, target)``. An omitted argument keeps its arrays, and follows a
        tensor whose memory has moved. A wrong argument on one rank raises on all, and changes
        nothing. It returns the schedule, which must not come from ``plan_exchange``.
        """
        self._check_open()
        if not self._binding:
            raise TypeError(f"{self._label} has no arrays to bind: plan it again")
        self._program = None
        self._group.in_step(self._binding.bind, self, arrays, named)
        return self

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

    def _finish(self, limit: float, stream: Any, if_expired: int) -> None:
        self._check_usable()
        if self._state == _BUSY:
            raise RmaError(f"another thread is in a call of {self._label}, or one was interrupted")
        # Only the backend knows whether a queued wait has failed, and so may be tried again.
        if self._state == _IDLE and not self._streamed:
            raise RmaError(f"{self._label} is not started: call start() first, or run()")
        if self._has_ended:
            operations(self._group, stream)
            self._state, self._has_ended = _IDLE, False
            return
        if self._watches and self._state != _IDLE:
            self._check_run_kept_its_memory()
        ops = self._operations(stream)
        state, self._state, self._polled = self._state, _BUSY, None
        try:
            if self._streamed:
                ops.finish(self._run, limit)
            else:
                self._run.finish(limit)
                self._allow_native_calls()
        except Refusal:
            self._state = state if state == _IDLE else if_expired
            raise
        except FailedRead as error:
            self._break(error)
            raise
        except RmaError as error:
            not_started = self._streamed and type(error) is RmaError
            self._state = _IDLE if not_started else if_expired
            raise
        except BaseException as error:
            if stream is None:
                self._state = _INTERRUPTED
            else:
                self._break(error)
            raise
        self._state = _IDLE
        if stream is None:
            self._pins = ()

    def _allow_native_calls(self) -> None:
        """Until ``_program`` is cleared, which whatever makes a check necessary does."""
        if not (self._streamed or self._watches or self._closed_because or self._stopped):
            self._program = self._run._plain_program() if isinstance(self._run, NativeRun) else None

    def _operations(self, stream: Any) -> api.Operations:
        ops = operations(self._group, stream)
        if stream is not None:
            self._streamed, self._program = True, None
        if isinstance(stream, Stream):
            if stream not in self._queued_on:
                self._queued_on = {
                    s: n for s, n in self._queued_on.items() if not s._closed_because
                }
            self._queued_on[stream] = stream._queued
        return ops

    # Memory that moves

    def _pinned(self) -> list[object]:
        """What keeps the tensors' memory during a run. Raises if any has moved."""
        pins = [watch.pin() for _, watch in self._watches]
        for (name, _), pin in zip(self._watches, pins, strict=True):
            if pin is None:
                remedy = (
                    "call bind on every rank" if self._binding else "plan again, as it has no bind"
                )
                raise RmaError(
                    f"the memory of {name} has moved or been freed since {self._label} was given "
                    f"it on rank {self._group.rank}: {remedy}"
                )
        return pins

    def _check_run_kept_its_memory(self) -> None:
        try:
            self._pinned()
        except RmaError as error:
            self._break(error)
            raise

    # Failing and ending

    def _recover(self, error: BaseException) -> None:
        """Finds out whether ``wait`` can resume a run in one call that ``error`` cut short.

        A run that is not under way may have ended or never begun, and the two look alike.
        """
        try:
            self._run.finish(0)
        except WaitTimeout:
            self._state = _INTERRUPTED
            return
        except RmaError:
            pass
        self._break(error)

    def _break(self, error: BaseException) -> None:
        """Refuses every later call, since this rank may be a run ahead of its peers, or behind."""
        self._broken_by = (
            copy.copy(error)
            if isinstance(error, RmaError)
            else RmaError(
                f"{self._label} was broken off by {type(error).__name__}: close it and plan again"
            )
        )
        self._stop()

    def _check_usable(self) -> None:
        self._check_open()
        if self._broken_by:
            raise copy.copy(self._broken_by)

    def _is_running(self) -> bool:
        return self._state != _IDLE and not (self._stopped or self._has_ended)

    def _has_met_bind(self) -> bool:
        return hasattr(self._run, "_has_met_bind") and not getattr(self._run, "_is_over", bool)()

    def _is_queued(self) -> bool:
        return any(
            stream._drained < count and stream._is_under_way() and not stream._closed_because
            for stream, count in self._queued_on.items()
        )

    def _is_under_way(self) -> bool:
        # A finished rank has closed its own streams, but the application's CUDA streams go on.
        is_on_gpu = self._streamed and not self._group.transport.capabilities.host_memory
        may_run = self._is_running() or (is_on_gpu and not self._stopped)
        return may_run and not getattr(self._run, "_is_over", bool)()

    def _rejoin(self) -> None:
        super()._rejoin()
        for window in self._windows:
            window._users[self] = None

    def __del__(self) -> None:
        # Peers may still write its counters and staging, so the team keeps those for now.
        if self._is_member and not self._group.closed_because:
            self._group.dropped.append(self)
            self._let_go()

    def _let_go(self) -> bool:
        if not (self._is_let_go or self._stopped):
            # A released plugin's run can neither say that it is over nor let go before it closes.
            is_over = getattr(self._run, "_is_over", None)
            is_queued = self._streamed and (
                self._group.has_queued_work() or (is_over and not is_over())
            )
            if self._is_running() or is_queued:
                return False
            self._program = None
            getattr(self._run, "_drop_arrays", tuple)()
        self._is_let_go = True
        self._binding, self._watches, self._pins = None, [], ()
        if self._stopped or hasattr(self._run, "_drop_arrays"):
            self._arrays = ()
        return True

    def _has_let_go(self) -> bool:
        return self._is_let_go

    def _was_cut_short(self) -> bool:
        return self._stopped

    def _shut(self, because: str) -> None:
        self._program = None
        super()._shut(because)

    def _stop(self) -> None:
        if not self._stopped:
            self._stopped, self._program = True, None
            self._run.close(abandoned=True)

    def _free(self) -> None:
        if not self._stopped:
            self._stopped, self._program = True, None
            self._run.close(abandoned=False)
        if self._cleanup:
            self._cleanup()
        for window in self._windows:
            window._users.pop(self, None)
        self._arrays, self._cleanup, self._windows = (), None, set()
        self._binding, self._watches, self._pins = None, [], ()

    def _release(self) -> None:
        self._free()

    def __repr__(self) -> str:
        state = "broken" if self._broken_by else _STATES[self._state]
        state = "closed" if self._closed_because else state
        return (
            f"<rmacore.Schedule: {self._name} on rank {self._group.rank}, "
            f"{sum(self._sent.values())} bytes out, {sum(self._received.values())} in, {state}>"
        )


# Python's own complaints about arguments should name the method that was called.
for _method, _name in (
    (Schedule._run_once, "run"),
    (Schedule._start, "start"),
    (Schedule._wait, "wait"),
):
    _method.__qualname__ = f"Schedule.{_name}"


def restated(expiry: object, limit: float) -> str:
    """The text of the last of several short waits, as that of one of ``limit`` seconds."""
    return re.sub(r"waited \S+ s", f"waited {limit:g} s", str(expiry))


def _watches_of(arrays: Sequence[api.Local | api.Remote]) -> list[tuple[str, MemoryWatch]]:
    owners = (side.owner for side in arrays if isinstance(side, api.Local))
    held = {each.watch: each.source for each in owners if type(each) is Held and each.watch}
    return [(f"a tensor of shape {tuple(source.shape)}", watch) for watch, source in held.items()]
