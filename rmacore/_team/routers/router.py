"""``Router`` and ``Delivery``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from rmacore._errors import ClosedError, MismatchError, PeerError, RmaError, WaitTimeout
from rmacore._memory.arrays import host_integers
from rmacore._memory.forms import Int64s
from rmacore._native import core
from rmacore._team.group import Group, Member
from rmacore._team.routers.arrays import Arrays, RowCopier, as_given, text_of
from rmacore._team.routers.inboxes import Inboxes, NoSuchRank
from rmacore._team.windows import WindowIndex

# As in _native/engine/router.h and _native/binding/router.c.
_CALLS = ("send", "reply", "migrate")
_SEND, _REPLY, _MIGRATE = range(3)
_WAITING, _MISMATCHED = -1, -2


class Router(Member):
    """Moves rows whose destinations change at every call. It comes from ``team.router()``.

    Every rank makes its calls in the same order, one thread at a time, but waits only for its
    neighbours, in either direction. A wrong argument raises on its own rank before anything moves,
    and the call may be made again. Any later exception breaks the router: it then raises
    ``ClosedError``, and ranks that wait for it get ``PeerError``.
    """

    def __init__(
        self, group: Group, windows: WindowIndex, neighbors: Iterable[int | None] | None
    ) -> None:
        self._inboxes = inboxes = Inboxes(group, neighbors)
        self._engine: core.RouterEngine | None = inboxes.make_engine()
        self._copier = RowCopier(group, windows, inboxes.is_mapped)
        self._lost_peer: PeerError | None = None
        self._enrol(group, f"router {group.serial()}")

    def send(self, arrays: Any, dest_ranks: Any) -> Delivery:
        """Sends row ``i`` of an array, or of each of a list, to ``dest_ranks[i]``; -1 drops it.

        Rows beyond ``dest_ranks`` are ignored. On return this rank has all that was sent to it, and
        the arrays may be reused. Raises ``MismatchError`` if a sender has other rows, or made
        another call.
        """
        engine = self._engine or self._refuse()
        order, starts, _ = self._sort(engine, dest_ranks, False)
        given = tuple(arrays) if isinstance(arrays, list | tuple) else (arrays,)
        label, sources, listed = self._copier.sources(given, len(order), False, order)
        calls = engine.calls
        try:
            count = self._start(engine, _SEND, 0, label, sources, listed, starts)
            results = self._copier.empty_like(sources, count)
            received = self._finish(engine, results, None, None)
            return Delivery(self, calls + 1, as_given(results, arrays), order, starts, received)
        except BaseException as error:
            self._break_if_begun(engine, calls, error)
            raise

    def migrate(self, arrays: Any, dest_ranks: Any) -> tuple[Any, int]:
        """Like ``send``, in place. Returns the arrays, and the count of live rows at their front.

        Rows that stay move only to fill holes, and the order is the same on every run. The arrays
        are writable NumPy or ``team.xp`` arrays outside windows. One that the arrivals do not fit
        is returned as a larger copy. Rows beyond ``dest_ranks`` may be overwritten.
        """
        engine, copier = self._engine or self._refuse(), self._copier
        given = tuple(arrays) if isinstance(arrays, list | tuple) else (arrays,)
        order, starts, holes = self._sort(engine, dest_ranks, True)
        before = len(dest_ranks)
        if not core.are_apart_and_writable(given) or copier.may_hold_windows(given):
            copier.check_in_place(given)
        label, sources, listed = copier.sources(given, before, False, order)
        calls = engine.calls
        try:
            arrivals = self._start(engine, _MIGRATE, 0, label, sources, listed, starts)
            count = before - len(holes) + arrivals
            results = given
            if count > before:
                results = tuple([copier.with_room(each, before, count) for each in given])
            movers, places = core.fill_holes(holes, before, count)
            if sources is given:
                self._finish(engine, results, places, movers)
            else:
                self._fill_by_copies(engine, results, arrivals, places, movers)
            return as_given(results, arrays), count
        except BaseException as error:
            self._break_if_begun(engine, calls, error)
            raise

    def close(self) -> None:
        """Collective, and idempotent. A rank that still waits for this one gets ``PeerError``."""
        self._hang_up("is closed")
        super().close()

    # The steps of a call

    def _sort(
        self, engine: core.RouterEngine, dest_ranks: Any, leaving_only: bool
    ) -> tuple[Int64s, Int64s, Int64s]:
        """The rows by bin, with the dropped ones last; where each bin starts; and the holes."""
        result = engine.sort(dest_ranks, leaving_only)
        if type(result) is tuple:
            return result
        ranks = host_integers(dest_ranks, "dest_ranks", "row")
        result = engine.sort(ranks, leaving_only)
        if isinstance(result, tuple):
            return result
        rank, own, size = int(ranks[result]), self._group.rank, self._group.size
        if not 0 <= rank < size:
            raise NoSuchRank(
                f"dest_ranks[{result}] is {rank}, which is outside a team of {size}: it must be 0 "
                f"to {size - 1}, or -1 to drop the row"
            )
        raise ValueError(
            f"dest_ranks[{result}] is {rank}, which is not among the neighbours of rank {own}: "
            f"{sorted(self._inboxes.targets - {own})}"
        )

    def _reply(
        self, number: int, arrays: Any, order: Int64s, sent: Int64s, received: Int64s
    ) -> Any:
        engine, copier = self._engine or self._refuse(), self._copier
        given = tuple(arrays) if isinstance(arrays, list | tuple) else (arrays,)
        label, sources, _ = copier.sources(given, received.item(-1), True, None)
        results, live = copier.empty_like(sources, len(order)), sent.item(-2)
        if live < len(order):
            for each in results:
                copier.clear(each, order[live:])
        calls = engine.calls
        try:
            self._start(engine, _REPLY, number, label, sources, None, received)
            if self._inboxes.on_gpu:
                answers = copier.empty_like(sources, live)
                self._finish(engine, answers, None, None)
                for each, sorted_rows in zip(results, answers, strict=True):
                    copier.copy(each, order[:live], sorted_rows)
            else:
                self._finish(engine, results, order, None)
            return as_given(results, arrays)
        except BaseException as error:
            self._break_if_begun(engine, calls, error)
            raise

    def _fill_by_copies(
        self, engine: core.RouterEngine, arrays: Arrays, count: int, places: Int64s, movers: Int64s
    ) -> None:
        """Ends a migration in arrays that are not plain, in the order that the engine would."""
        arrivals = self._copier.empty_like(arrays, count)
        first = self._finish(engine, arrivals, None, None).item(self._inboxes.own_bin)
        own = slice(first, first + len(movers))
        for array, arrived in zip(arrays, arrivals, strict=True):
            self._copier.copy(array, places[own], array, movers)
            self._copier.copy(array, np.delete(places, own), arrived)

    def _start(
        self,
        engine: core.RouterEngine,
        call: int,
        delivery: int,
        label: bytes,
        sources: Arrays,
        order: Int64s | None,
        starts: Int64s,
    ) -> int:
        """Begins to send, and returns how many rows come to this rank."""
        count = engine.start(call, delivery, label, self._copier.for_engine(sources), order, starts)
        if count is None:
            raise _InUse(f"another thread is in a call of {self._label}: make one at a time")
        return count if count >= 0 else self._wait(engine, count)

    def _finish(
        self,
        engine: core.RouterEngine,
        targets: Arrays,
        places: Int64s | None,
        movers: Int64s | None,
    ) -> Int64s:
        """Moves the rest, and returns where each bin's rows start."""
        status = engine.place(self._copier.for_engine(targets), places, movers)
        if status < 0:
            self._wait(engine, status)
        self._inboxes.spools.clear()
        return engine.end()

    def _wait(self, engine: core.RouterEngine, status: int) -> int:
        group, waiting = self._group, _Waiting(self, engine)
        while status == _WAITING:
            if not group.transport.block(waiting.is_over, group.timeout, waiting):
                raise WaitTimeout(f"rank {group.rank} waited {group.timeout:g} s for {waiting}")
            status = engine.advance()
        if status >= 0:
            return status
        rank = self._inboxes.ranks[engine.culprit]
        if status == _MISMATCHED:
            raise self._mismatch(engine, rank)
        raise PeerError(
            f"rank {rank} has closed or broken {self._label}, while rank {group.rank} still waits "
            f"for it in {_CALLS[engine.head(self._inboxes.own_bin)[0]]}()",
            rank,
        )

    # Failing and closing

    def _mismatch(self, engine: core.RouterEngine, rank: int) -> MismatchError:
        call, delivery, label = engine.head(self._inboxes.own_bin)
        their_call, their_delivery, their_label = engine.head(engine.culprit)
        if call != their_call:
            what, own, theirs = "made different calls", _CALLS[call], _CALLS[their_call]
        elif delivery != their_delivery:
            what = "replied to different deliveries"
            own, theirs = f"that of call {delivery}", f"that of call {their_delivery}"
        else:
            what = f"gave {_CALLS[call]}() rows of different dtypes or shapes"
            own, theirs = text_of(label), text_of(their_label)
        return MismatchError(
            f"in call {engine.calls} of {self._label} the ranks {what}: {own} on rank "
            f"{self._group.rank}, but {theirs} on rank {rank}"
        )

    def _break_if_begun(self, engine: core.RouterEngine, calls: int, error: BaseException) -> None:
        """Even a call that had all but returned: its result is lost, and it cannot be repeated."""
        if engine.calls != calls and not isinstance(error, _InUse):
            if isinstance(error, PeerError):
                self._lost_peer = PeerError(str(error), error.rank)
            self._hang_up(f"is broken: a call ended in {error!r}")
            engine.end()
            self._inboxes.spools.clear()

    def _hang_up(self, because: str) -> None:
        self._shut(because)
        if self in self._group.members:
            self._inboxes.say_gone()

    def _refuse(self) -> NoReturn:
        if self._lost_peer and self in self._group.members:
            raise PeerError(str(self._lost_peer), self._lost_peer.rank)
        raise ClosedError(f"{self._label} {self._closed_because}")

    def _shut(self, because: str) -> None:
        super()._shut(because)
        self._engine = None

    def _abandon(self) -> None:
        with contextlib.suppress(Exception):
            self._hang_up("is closed")
        super()._abandon()

    def _free(self) -> None:
        self._inboxes.free()

    def __reduce__(self) -> Any:
        raise TypeError("a router belongs to its process, and cannot be pickled")

    def __repr__(self) -> str:
        state = (
            ", closed" if self not in self._group.members else "" if self._engine else ", broken"
        )
        count = len(self._inboxes.ranks) - 1
        return f"<rmacore.Router on rank {self._group.rank}, {count} neighbour(s){state}>"


class Delivery:
    """The rows that one ``router.send`` brought to this rank, and the way back to their senders."""

    arrays: Any
    """The rows, by sender and then in the sender's order: one array or a list, as was sent."""

    def __init__(
        self,
        router: Router,
        number: int,
        arrays: Any,
        order: Int64s,
        sent: Int64s,
        received: Int64s,
    ) -> None:
        self.arrays = arrays
        self._router, self._number = router, number
        self._order, self._sent, self._received = order, sent, received

    @functools.cached_property
    def source_ranks(self) -> Any:
        """Each row's sender, as a ``team.xp`` array of ``int64``."""
        ranks = np.repeat(np.array(self._router._inboxes.ranks, np.int64), np.diff(self._received))
        return self._router._group.transport.xp.asarray(ranks)

    def reply(self, arrays: Any) -> Any:
        """Sends back one row for each row received, of any dtype and trailing shape.

        Returns one for each of the ``dest_ranks`` that this rank gave to ``send``, in that order,
        with zeros for those dropped. It is a call of the router, and may be made again, also after
        later sends.
        """
        return self._router._reply(self._number, arrays, self._order, self._sent, self._received)

    def __repr__(self) -> str:
        return (
            f"<rmacore.Delivery of {self._received[-1]} row(s) on rank {self._router._group.rank}>"
        )


class _InUse(RmaError):
    """A second thread's call, which leaves the first one's alone."""


class _Waiting:
    """What a call of a router waits for."""

    def __init__(self, router: Router, engine: core.RouterEngine) -> None:
        self._router, self._engine = router, engine

    def is_over(self) -> bool:
        self._router._check_open()
        self._router._inboxes.poll(self._engine)
        return self._engine.can_advance()

    def _awaited_ranks(self) -> list[int]:
        """The ranks from which the call still needs something."""
        inboxes = self._router._inboxes
        inboxes.poll(self._engine)
        return [inboxes.ranks[bin_] for bin_ in self._engine.awaited()]

    def __str__(self) -> str:
        inboxes, engine = self._router._inboxes, self._engine
        ranks = ", ".join(str(inboxes.ranks[bin_]) for bin_ in engine.awaited())
        call = _CALLS[engine.head(inboxes.own_bin)[0]]
        return f"rank(s) {ranks} to take part in {call}() of {self._router._label}"
