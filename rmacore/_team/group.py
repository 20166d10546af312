"""The inside of a team, and the life of what it makes."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from operator import itemgetter
from types import TracebackType
from typing import Self, TypeVar

from rmacore import api
from rmacore._errors import ClosedError, MismatchError, PeerError
from rmacore._team.calls import CollectiveCalls
from rmacore._team.finishing import InBind, Monitor
from rmacore.toolkit._agreement import CLOSING, Round
from rmacore.toolkit._node.board import this_process
from rmacore.toolkit._shortcuts import shortcut

T = TypeVar("T")

_numbers = itertools.count(1)
_groups: weakref.WeakSet[Group] = weakref.WeakSet()


class Closable:
    """A context manager that closes, and that communicates nothing while an exception unwinds."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        raise NotImplementedError

    def _close_at_end(self) -> None:
        """Closes it because its block, or the program, has ended."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._close_at_end()
        else:
            self._abandon()


class Member(Closable):
    """Something that a team made. Closing first shuts it to users, and later frees it."""

    _group: Group
    _label: str
    _identity: str
    """The same on every rank, if it was made collectively."""
    _closed_because: str | None = None
    _is_collective = True
    _is_freed_when_dropped = False
    _is_member = False
    _serial: int | None = None
    """The number by which peers ask about a schedule."""

    def _enrol(self, group: Group, identity: str, label: str | None = None) -> None:
        self._group, self._identity, self._label = group, identity, label or identity
        self._is_member = True
        self._rejoin()
        if not self._is_freed_when_dropped:
            group.kept.add(self)

    def _rejoin(self) -> None:
        """Makes the weak references to it, which the garbage collector may clear."""
        self._group.members[self] = None

    def close(self) -> None:
        """Closes it. Collective, and idempotent. Operations issued before are completed first."""
        if self._is_member and not self._group.closed_because:
            self._group.in_step(self._group.close_member, self)

    def _abandon(self) -> None:
        # Peers may go on using it, so what it holds is kept until all have given it up.
        group = self._group
        is_shared = self._is_collective and self._is_member and not group.closed_because
        was_running = self._is_running() or group.has_queued_work()
        if was_running or not is_shared:
            self._stop()
        if is_shared:
            group.give_up(self, was_running or self._was_cut_short())
            self._let_go()
        self._leave()

    def _leave(self) -> None:
        self._is_member = False
        self._group.members.pop(self, None)
        self._group.kept.discard(self)
        self._shut("is closed")

    def _check_open(self) -> None:
        if self._closed_because:
            raise ClosedError(f"{self._label} {self._closed_because}")

    def _shut(self, because: str) -> None:
        self._closed_because = self._closed_because or because

    def _is_running(self) -> bool:
        """Whether it may be communicating by itself."""
        return False

    def _is_under_way(self) -> bool:
        """Whether it is running, and has yet to do all of its part."""
        return False

    def _is_queued(self) -> bool:
        """Whether a stream may yet run it."""
        return False

    def _has_met_bind(self) -> bool:
        """Whether its run has been found to wait for a rank inside ``bind``."""
        return False

    def _let_go(self) -> bool:
        """Drops the application's arrays, unless it is in use. A finaliser may call it."""
        return False

    def _has_let_go(self) -> bool:
        return False

    def _was_cut_short(self) -> bool:
        """Whether it was stopped in mid-run, so that something of it may still be on its way."""
        return False

    def _stop(self) -> None:
        """Ends that, without communication."""

    def _free(self) -> None:
        """Gives back what it holds, now that no rank uses it. Every rank that has it calls this."""

    def _release(self) -> None:
        """Gives back what closing the transport would not."""


class Group(CollectiveCalls):
    def __init__(self, transport: api.Transport) -> None:
        super().__init__(transport)
        self.number = next(_numbers)
        self.members: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        self.kept: set[Member] = set()
        """The members that live until they are closed, even if the application drops them."""
        self.streams: list[Member] = []
        self.given_up: dict[str, tuple[Member, bool]] = {}
        """What this rank has dropped or abandoned, by identity, and whether that was running."""
        self.dropped: list[Member] = []
        """What the application has let go of. A finaliser may add to it at any point."""
        self._compared: set[str] = set()
        self._serials = itertools.count(1)
        self._unfreed: list[tuple[Member, bool]] = []
        self._unfreed_alone: list[Member] = []
        _groups.add(self)
        self.communicate(transport.open)
        numbers, processes = zip(*self.gather((self.number, this_process())), strict=True)
        self.tag: int = numbers[0]
        """Nearly unique among a job's teams, and the same on every rank."""
        self._note_binding = shortcut(transport, "_note_binding")
        get_notices = shortcut(transport, "_get_notices")
        self.monitor = Monitor(self, get_notices and get_notices(), processes, self._is_done_with)

    def serial(self) -> int:
        """Numbers what is made collectively. Call it once all ranks are known to agree."""
        return next(self._serials)

    # Giving up

    def give_up(self, member: Member, was_running: bool) -> None:
        """Notes that this rank is done with it. It is freed once every rank is."""
        self.given_up[member._identity] = member, was_running

    def collect_dropped(self) -> None:
        """Gives up each dropped member that is not in use, and holds on to the others."""
        for _ in range(len(self.dropped)):
            member = self.dropped.pop(0)
            if member._let_go():
                self.give_up(member, member._was_cut_short())
                member._leave()
            elif member._is_member:
                member._rejoin()
                self.dropped.append(member)

    def _is_done_with(self, serial: int, finished: bool) -> bool:
        """Whether this rank will never again do its part in that schedule, or other thing."""
        for member in [*self.dropped, *(member for member, _ in list(self.given_up.values()))]:
            if member._serial == serial and member._has_let_go():
                return True
        members = [each for each in [*self.members, *self.dropped] if each._serial == serial]
        if any(member._was_cut_short() for member in members):
            return True
        return finished and not any(member._is_under_way() for member in members)

    def agree(
        self, call: str, work: Callable[[Round], T], *, exchanging: bool = False
    ) -> tuple[T, Round]:
        """One round, after which whatever all ranks have given up is freed."""
        self.collect_dropped()
        given_up = {
            name: cut_short
            for name, (_, cut_short) in sorted(self.given_up.items(), key=itemgetter(0))
        }
        queued = self.has_queued_work()

        def with_given_up(own: Round) -> T:
            own.hints["given up"] = given_up
            own.marks["more given up"] = not self._compared.issuperset(given_up)
            own.marks["queued"] = queued
            return work(own)

        def agree_and_free() -> tuple[T, Round]:
            if given_up:
                self.transport.flush()
            result, team = self.agreement.agree(call, with_given_up, exchanging=exchanging)
            # A queued operation would hit whatever took a member's place.
            if not team.marks["queued"]:
                self._free_given_up(given_up, team)
            return result, team

        return self.communicate(agree_and_free)

    def agree_to_bind(self, call: str, serial: int, work: Callable[[Round], T]) -> tuple[T, Round]:
        """The round of ``bind``. Meanwhile, runs that wait for this rank in vain are told so."""
        note = self._note_binding
        try:
            self.monitor.binding = InBind(serial, self.calls_begun + 1, self._is_between_runs)
            if note:
                note(self.monitor.binding)
            return self.communicate(lambda: self.agreement.agree(call, work, exchanging=True))
        finally:
            self.monitor.binding = None
            if note:
                note(None)

    def _is_between_runs(self, serial: int) -> bool:
        members = [each for each in list(self.members) if each._serial == serial]
        if any(member._has_met_bind() for member in members):
            return True
        return self._is_done_with(serial, True) and not any(each._is_queued() for each in members)

    def _free_given_up(self, given_up: dict[str, bool], team: Round) -> None:
        everyone = [given_up]
        if "given up" in team.differing:
            if not team.marks["more given up"]:
                return
            everyone = self.gather(given_up)
        common = [name for name in given_up if all(name in theirs for theirs in everyone)]
        self._compared = given_up.keys() - common
        for name in common:
            member, _ = self.given_up.pop(name)
            if any(theirs[name] for theirs in everyone):
                member._stop()
            member._free()

    # Closing

    def has_queued_work(self) -> bool:
        return any(stream._is_under_way() for stream in self.streams)

    def free_alone(self, member: Member) -> None:
        """Frees what is this rank's alone, as soon as no queued operation can still use it."""
        self._unfreed_alone.append(member)
        self.free_leftovers()

    def free_leftovers(self) -> None:
        for member in list(self.dropped):
            member._let_go()
        if self._unfreed_alone and not self.has_queued_work():
            leftovers, self._unfreed_alone = self._unfreed_alone, []
            self.transport.flush(self.rank)
            for member in leftovers:
                member._free()

    def close_member(self, member: Member) -> None:
        call = f"close of {member._identity}"
        self.collect_dropped()
        try:
            queued, running = self._meet(call, self.has_queued_work(), member._is_running())
            member._leave()
            self._unfreed.append((member, running))
            # A queued operation would hit whatever took the member's place.
            if queued:
                return
            unfreed, self._unfreed = self._unfreed, []
            self.stop_together(call, unfreed, False)
            for closed, _ in unfreed:
                self.communicate(closed._free)
        except PeerError:
            member._abandon()

    def _meet(self, call: str, *truths: bool) -> list[bool]:
        """A barrier, which tells whether each truth holds on any rank."""

        def meet() -> Round:
            self.transport.flush()
            return self.agreement.agree(call, lambda own: own.marks.update(enumerate(truths)))[1]

        return list(map(bool, self.communicate(meet).marks.values()))

    def announce_close(self) -> None:
        """Lets peers that wait for this rank stop. It still serves the runs that it has started."""
        self.collect_dropped()
        self.monitor.finish()
        if not any(member._is_running() for member in self.members):
            self.transport.announce_close()

    def close(self, outlasting: bool) -> None:
        """Collective. A peer's failure is left to the calls that needed the peer to report.

        Ranks that make another call get ``PeerError``. With ``outlasting`` this one waits on for
        them, and otherwise it raises ``MismatchError``.
        """
        try:
            members = list(self.members)
            running = any(member._is_running() for member in members)
            running = self._meet_to_close(running, outlasting)
            # No notice may be on its way when the memory goes.
            self.monitor.stop()
            members += (member for member, _ in self.given_up.values())
            leftovers = self._unfreed + [(member, running) for member in reversed(members)]
            self.stop_together(CLOSING, leftovers, True)
            # A rank may have left a window by an exception, so none is freed collectively here.
            for member, _ in leftovers:
                member._release()
        except PeerError:
            self.abandon("is closed")
        except BaseException:
            self.abandon("is closed")
            raise
        else:
            self._end("is closed", abandoned=False)

    def _meet_to_close(self, running: bool, outlasting: bool) -> bool:
        while True:
            try:
                return self._meet(CLOSING, running)[0]
            except MismatchError as error:
                if not outlasting or isinstance(error, PeerError):
                    raise

    def abandon(self, because: str) -> None:
        if self.closed_because:
            return
        left = [*self._unfreed, *self.given_up.values()]
        for member in [*self.streams, *self.members, *self.dropped, *(each for each, _ in left)]:
            member._stop()
        self._end(because, abandoned=True)

    def shut(self, because: str) -> None:
        self.closed_because = because
        if monitor := getattr(self, "monitor", None):  # It may have failed while opening.
            monitor.stop()
        for member in [*self.streams, *self.members]:
            member._shut(f"belongs to a team that {because}")
        self.members.clear()
        self.kept.clear()
        self.dropped.clear()
        self.given_up.clear()
        self.streams.clear()
        self._unfreed.clear()

    def stop_together(self, call: str, members: list[tuple[Member, bool]], meet: bool) -> None:
        """Stops what was running on any rank, and waits until every rank has done so."""
        stopping = [member for member, running in members if running]
        for member in stopping:
            member._stop()
        if stopping or meet:
            self._meet(call)

    def _end(self, because: str, abandoned: bool) -> None:
        self.shut(because)
        self.transport.retire()
        self.transport.close(abandoned)


def _disown_in_child() -> None:
    for group in list(_groups):
        if not group.closed_because:
            group.shut("was inherited through fork: only the process that joined it can use it")


os.register_at_fork(after_in_child=_disown_in_child)
