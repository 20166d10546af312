"""Ends the waits that a finished rank leaves with no way to end, and reports those that stall.

Nothing here runs before a wait has lasted a fifth of a second. Ranks then swap notices:

- A rank that has finished, and has heard of no other, tells every rank and becomes the coordinator.
  That ends the collective calls which it did not make. Until one does, a rank that waits to close
  a team of some of these ranks coordinates.
- A wait for a known rank asks it, and is refused if that rank has finished or dropped the schedule,
  or is in a ``bind`` that it cannot leave before the wait ends.
- The coordinator probes every rank, again and again. A rank answers only while it is blocked, and
  from the second probe on only once all that it has sent has arrived. If two such probes find all
  ranks in the same waits with no work done between, then none can go on, and all are told so.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import struct
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from rmacore._errors import EarlyTimeout, MismatchError, PeerError, RmaError
from rmacore._team.blocked import (
    SHORT_TIMEOUT,
    activity,
    awaited_ranks,
    blocked_waits,
    stall_seconds,
)
from rmacore._team.calls import CollectiveCalls
from rmacore.toolkit._reference.notices import NOTICE_BYTES, Notices
from rmacore.toolkit._waiting import (
    DRAINING,
    LONG_SECONDS,
    REVIEW_SECONDS,
    LongWait,
    long_waits,
    reviewers,
    threads_that_may_signal,
)

# In a large team, higher ranks wait up to this much longer to coordinate, so that few try at once.
_STAGGER_SECONDS, _LARGE_TEAM = 0.4, 256
_FIRST_THOROUGH_PROBE = 2
_LISTED_RANKS = 7
_FINISHED = "has finished and is closing the team"
_FIELDS = struct.Struct("=11q7i4x")


class _State(enum.IntFlag):
    """What a rank answers to a probe. The higher bits are a hash of its activity."""

    FINISHED = 1
    MAY_SIGNAL = 2
    """It has finished this team, but some thread may yet signal on another."""
    ELSEWHERE = 4
    """It waits on another team of these ranks."""
    DEADLINE = 8
    ANY = 16


class _RankNotice(NamedTuple):
    """All that one rank has to say to another. Zero says nothing."""

    finished: int = 0
    """One more than the collective calls that it made."""
    asks: int = 0
    """One more than the serial of the schedule for which it waits, or 1 for any other wait."""
    refuses: int = 0
    cannot_serve: int = 0
    """The question that it cannot meet while it is in ``bind``."""
    binds: int = 0
    """One more than the serial of the schedule that it binds."""
    binding_call: int = 0
    """The number of that collective call."""
    probe: int = 0
    answers: int = 0
    state: int = 0
    verdict: int = 0
    """The state in which the receiver is stuck."""
    finished_count: int = 0
    finished_ranks: tuple[int, ...] = (0,) * _LISTED_RANKS
    """The lowest of them."""

    def encode(self) -> bytes:
        fields = _FIELDS.pack(*self[:-1], *self.finished_ranks)
        return _checksum(fields) + fields

    @classmethod
    def decode(cls, data: bytes) -> _RankNotice | None:
        """None if it was half written."""
        fields = data[NOTICE_BYTES - _FIELDS.size :]
        if data != _checksum(fields) + fields:
            return None
        numbers = _FIELDS.unpack(fields)
        return cls._make([*numbers[:-_LISTED_RANKS], numbers[-_LISTED_RANKS:]])


def _checksum(fields: bytes) -> bytes:
    """Never zero, which is no notice at all."""
    return struct.pack("=II", zlib.crc32(fields), 1)


class InBind(NamedTuple):
    """A rank's ``bind``, while it waits there for the others."""

    serial: int
    call: int
    is_between_runs: Callable[[int], bool]
    """Whether the rank has done all that it can, for now, of the schedule with that serial."""

    @staticmethod
    def refuse(run: Any, rank: int, peer: int) -> MismatchError:
        """The error of a run that needs a peer inside ``bind``. A ``bind`` may now give it up."""
        run._has_met_bind = True
        return MismatchError(
            f"rank {peer} is in bind, while rank {rank} waits for it in {run}: bind is "
            "collective, so every rank must call it before it runs"
        )


class Monitor:
    """One rank's part in that, for one team.

    ``processes`` names each rank's process. ``is_done_with(serial, finished)`` says whether this
    rank will never again do its part in that schedule.
    """

    def __init__(
        self,
        team: CollectiveCalls,
        notices: Notices | None,
        processes: Sequence[int],
        is_done_with: Callable[[int, bool], bool],
    ) -> None:
        self._team, self._notices, self._is_done_with = team, notices, is_done_with
        self._processes = np.array(processes)
        self.stall_seconds = stall_seconds()
        self.has_lent_addresses = False
        """Whether a kernel may have an address, a view or a handle, and so may yet end a wait."""
        self.binding: InBind | None = None
        self.polled: weakref.WeakSet[LongWait] = weakref.WeakSet()
        """The waits that block no thread, for runs that are tested again and again."""
        self._finished = 0
        self._finished_at = math.inf
        self._heard: dict[int, _RankNotice] = {}
        self._decoded: dict[int, bytes] = {}
        self._said: dict[int, _RankNotice] = {}
        self._unsent: set[int] = set()
        self._probed: dict[int, tuple[int, float]] = {}
        self._probe = 0
        self._is_coordinating = False
        self._last_states: list[int] = []
        _monitors[self] = None

    def finish(self) -> None:
        """This rank will start nothing more on the team."""
        if not self._finished:
            self._finished, self._finished_at = self._team.calls_begun + 1, monotonic()

    def stop(self) -> None:
        _monitors.pop(self, None)

    def review(self, waits: Sequence[LongWait]) -> None:
        """Reads the notices, acts on them, and sends its own."""
        notices = self._notices
        if not notices or notices.is_closed:
            return
        if notices.is_leaving:
            self.finish()
        self._read(notices.received())
        for wait in () if self._finished else waits:
            self._check_collective(wait)
        self._ask([wait for wait in waits if wait.loop is notices.loop], list(self.polled))
        for rank, notice in self._heard.items():
            self._refuse(notices, rank, notice.asks)
            self._tell_of_bind(notices, rank, notice.asks)
            self._answer(notices, rank, notice)
        self._coordinate()
        for rank in list(self._unsent):
            if notices.send(rank, self._said[rank].encode()):
                self._unsent.discard(rank)

    def poll(self, what: object, wait: LongWait | None) -> LongWait | None:
        """Reviews a wait that blocks no thread, for as long as the caller holds what is returned.

        It is called after each test that finds the wait unmet, and raises if it cannot end.
        """
        if not self._notices:
            return None
        if not wait:
            return LongWait(self._notices.loop, what, monotonic(), math.inf, -1, is_reported=True)
        now = monotonic()
        if now - wait.began > LONG_SECONDS and now - wait.reviewed > REVIEW_SECONDS:
            wait.reviewed = now
            self.polled.add(wait)
            _review(wait)
        if wait.error:
            raise wait.error
        return wait

    def review_loop(
        self, what: object, wait: LongWait | None, tested: float, is_blocked: bool
    ) -> LongWait | None:
        """Reviews an event loop's waits as one, which were all unmet after the time ``tested``.

        The caller holds what is returned for as long as it waits for the same. ``is_blocked`` says
        that the loop has nothing else to do, and only then can that get an ``error``.
        """
        if not self._notices:
            return None
        thread = threading.get_ident()
        wait = wait or LongWait(self._notices.loop, what, tested, math.inf, thread)
        wait.tested = tested
        try:
            if is_blocked:
                long_waits[thread] = wait
            _review(wait)
        finally:
            long_waits.pop(thread, None)
        return wait

    def _read(self, received: Mapping[int, bytes]) -> None:
        for rank, data in received.items():
            if data != self._decoded.get(rank) and (notice := _RankNotice.decode(data)):
                self._decoded[rank], self._heard[rank] = data, notice

    def _say(self, rank: int, **fields: int | tuple[int, ...]) -> None:
        old = self._said.get(rank, _RankNotice())
        new = old._replace(finished=self._finished, **fields)  # type: ignore[arg-type]
        if new != old:
            self._said[rank] = new
            self._unsent.add(rank)

    # Waits for a known rank

    def _check_collective(self, wait: LongWait) -> None:
        if wait.thread == self._team.caller:
            for rank, notice in sorted(self._heard.items()):
                if 0 < notice.finished <= self._team.calls_begun:
                    self._end(wait, rank, _FINISHED)
                    return

    def _ask(self, waits: Sequence[LongWait], polled: Sequence[LongWait]) -> None:
        asked = {self._team.rank}
        for wait in sorted([*waits, *polled], key=lambda wait: (wait in polled, wait.began)):
            question = 1 + getattr(wait.what, "_serial", 0)
            for rank in sorted(set(awaited_ranks(wait)) - asked):
                asked.add(rank)
                self._say(rank, asks=question)
                notice = self._heard.get(rank, _RankNotice())
                if notice.refuses == question:
                    self._end(
                        wait, rank, _FINISHED if notice.finished else "has dropped the schedule"
                    )
                elif (
                    notice.cannot_serve == question and notice.binding_call > self._team.calls_begun
                ):
                    # For another schedule's run, something else here may yet join that bind.
                    is_alone = wait not in polled and threads_that_may_signal() == {wait.thread}
                    if notice.binds == question or is_alone:
                        wait.error = wait.error or InBind.refuse(wait.what, self._team.rank, rank)

    def _refuse(self, notices: Notices, rank: int, question: int) -> None:
        is_new = question and question != self._said.get(rank, _RankNotice()).refuses
        if (
            is_new
            and self._is_done_with(question - 1, bool(self._finished))
            and notices.settle(rank)
        ):
            self._say(rank, refuses=question)

    def _tell_of_bind(self, notices: Notices, rank: int, question: int) -> None:
        binding, said = self.binding, self._said.get(rank, _RankNotice())
        if (
            not binding
            or question <= 1
            or (said.cannot_serve, said.binding_call) == (question, binding.call)
        ):
            return
        # Another thread may yet start another schedule.
        is_stuck = question == 1 + binding.serial or len(threads_that_may_signal()) == 1
        if is_stuck and binding.is_between_runs(question - 1) and notices.settle(rank):
            self._say(
                rank, cannot_serve=question, binds=1 + binding.serial, binding_call=binding.call
            )

    def _end(self, wait: LongWait, rank: int, why: str) -> None:
        text = f"rank {rank} {why}, while rank {self._team.rank} still waits for {wait.what}"
        kind = PeerError if wait.timeout > SHORT_TIMEOUT else EarlyTimeout
        wait.error = wait.error or kind(text, rank)

    # Waits that anyone could end

    def _answer(self, notices: Notices, coordinator: int, notice: _RankNotice) -> None:
        said = self._said.get(coordinator, _RankNotice())
        if not notice.probe:
            return
        if self._probed.get(coordinator, (0, 0))[0] != notice.probe:
            self._probed[coordinator] = notice.probe, monotonic()
            if notice.verdict and notice.verdict == self._state(0):
                why = "has finished, and every other rank has too or is blocked"
                closing = {each._team.caller for each in list(_monitors) if each._finished}
                for wait in list(long_waits.values()):
                    if wait.what is not DRAINING and wait.thread not in closing:
                        self._end(wait, coordinator, why)
        self._say(coordinator)
        if said.answers != notice.probe and (state := self._state(self._probed[coordinator][1])):
            teams = [each._notices for each in list(_monitors) if self._includes(each)]
            thorough = notice.probe >= _FIRST_THOROUGH_PROBE
            if not thorough or all([each.settle(None) for each in teams if each]):  # noqa: C419
                self._say(coordinator, answers=notice.probe, state=state)

    def _state(self, since: float) -> int:
        """Zero unless this rank has finished, or can do nothing until another of the team does."""
        monitors = list(_monitors)
        backends = [each._notices.backend_activity() for each in monitors if each._notices]
        hashed = hash((activity(), *backends)) % 2**56 * 2 * _State.ANY | _State.ANY
        waits = None if None in backends else blocked_waits(since)
        if waits and any(each.has_lent_addresses for each in monitors):
            waits = None
        teams = [_monitors_of(wait) for wait in waits or ()]
        if not all(found is not None and all(map(self._includes, found)) for found in teams):
            waits = None
        if self._finished:
            if not any(wait.tested > since for wait in list(long_waits.values())):
                return 0
            is_quiet = waits or all(each._finished for each in monitors)
            return int(hashed | _State.FINISHED | (0 if is_quiet else _State.MAY_SIGNAL))
        if not waits:
            return 0
        soonest = min(wait.timeout for wait in waits)
        # When one thread's wait expires, it may signal another's.
        if soonest <= SHORT_TIMEOUT or (soonest < math.inf and waits[1:]):
            return 0
        elsewhere = any(each is not self for found in teams for each in found or ())
        return int(hashed | _State.ELSEWHERE * elsewhere | _State.DEADLINE * (soonest < math.inf))

    def _includes(self, other: Monitor) -> bool:
        """Whether that team has no rank but this one's."""
        return other is self or bool(np.isin(other._processes, self._processes).all())

    def _should_coordinate(self) -> bool:
        me, size = self._team.rank, self._team.size
        closing = [each for each in list(_monitors) if each._finished and self._includes(each)]
        if not closing:
            return False
        # Finished ranks come first, since all must hear of one. A newcomer yields to any equal.
        own = (not self._finished, me if self._is_coordinating else size)
        rivals = [
            (not each.finished, rank)
            for rank, each in self._heard.items()
            if each.probe and rank != me
        ]
        since = min(each._finished_at for each in closing)
        is_due = monotonic() >= since + _STAGGER_SECONDS * me / max(size, _LARGE_TEAM)
        return is_due and all(own < rival for rival in rivals)

    def _coordinate(self) -> None:
        me, size = self._team.rank, self._team.size
        if not self._should_coordinate():
            if self._is_coordinating:
                self._is_coordinating, self._last_states = False, []
                for rank in range(size):
                    self._say(rank, probe=0, verdict=0)
            return
        answers = [self._heard.get(rank, _RankNotice()) for rank in range(size)]
        stuck: Iterable[int] = ()
        if not self._is_coordinating or all(each.answers == self._probe for each in answers):
            states = [each.state for each in answers]
            if self._probe > _FIRST_THOROUGH_PROBE and states == self._last_states:
                stuck = _stuck(states)
            self._last_states = states if self._is_coordinating else []
            self._probe, self._is_coordinating = self._probe + 1, True
            for rank in range(size):
                self._say(rank, probe=self._probe, verdict=0)
        for rank in stuck:
            self._say(rank, verdict=self._last_states[rank])
        finished = [rank for rank, each in enumerate(answers) if each.finished]
        if len(finished) != self._said[me].finished_count:
            lowest = (*finished, *_RankNotice().finished_ranks)[:_LISTED_RANKS]
            for rank in range(size):
                self._say(rank, finished_count=len(finished), finished_ranks=lowest)

    # Reporting

    def describe_finished(self) -> str:
        notice = max(
            self._heard.values(), key=lambda each: each.finished_count, default=_RankNotice()
        )
        count = notice.finished_count
        if not count:
            return "no rank is known to have finished"
        listed = ", ".join(map(str, notice.finished_ranks[:count]))
        more = f" and {count - _LISTED_RANKS} more" if count > _LISTED_RANKS else ""
        return (
            f"rank {listed} has finished" if count == 1 else f"ranks {listed}{more} have finished"
        )

    def report(self, wait: LongWait) -> None:
        """Of the ranks that only wait to close, one speaks for all."""
        if not (self._finished and self._notices and not self._is_coordinating):
            who = f"rmacore: rank {self._team.rank} of {self._team.size}"
            what = "the other ranks to close the team" if self._finished else wait.what
            waited = f"has waited {self.stall_seconds:g} s for {what}"
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(
                    f"{who} {waited}, and goes on waiting; {self.describe_finished()}\n"
                )
                sys.stderr.flush()


def _stuck(states: Sequence[int]) -> list[int]:
    """The ranks whose waits can never end, when nothing is moving."""
    if any(state & _State.MAY_SIGNAL for state in states) and any(
        state & _State.ELSEWHERE for state in states
    ):
        return []
    blocked = [rank for rank, state in enumerate(states) if not state & _State.FINISHED]
    # A rank whose wait expires may go on to signal the others.
    return (
        [] if blocked[1:] and any(states[rank] & _State.DEADLINE for rank in blocked) else blocked
    )


_monitors: weakref.WeakKeyDictionary[Monitor, None] = weakref.WeakKeyDictionary()
_is_reviewing = False


def _monitors_of(wait: LongWait) -> list[Monitor] | None:
    """Those of the teams on which it waits, if they are known."""
    if wait.what is DRAINING:
        return []
    if teams := getattr(wait.what, "_groups", None):
        return [team.monitor for team in teams]
    return [
        each for each in list(_monitors) if each._notices and each._notices.loop is wait.loop
    ] or None


def _review(wait: LongWait) -> None:
    global _is_reviewing
    if _is_reviewing:
        return
    try:
        _is_reviewing = True
        monitors, waits = list(_monitors), list(long_waits.values())
        for monitor in monitors:
            # That team's own calls will report its loss.
            with contextlib.suppress(RmaError):
                monitor.review(waits)
        callers = [each for each in monitors if each._team.caller == wait.thread]
        for monitor in (_monitors_of(wait) or callers or monitors)[:1]:
            if not wait.is_reported and monotonic() - wait.began >= monitor.stall_seconds:
                wait.is_reported = True
                monitor.report(wait)
    finally:
        _is_reviewing = False


reviewers.append(_review)
os.register_at_fork(after_in_child=_monitors.clear)
