"""``Router`` and ``Delivery``."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from rmacore._errors import ClosedError, MismatchError, PeerError, RmaError, WaitTimeout
from rmacore._memory.arrays import host_integers
from rmacore._memory.forms import Int64s
from rmacore._native import core
from rmacore._team.group import Group, Member
from rmacore._team.routers.arrays import (
    Arrays,
    RowCopier,
    as_arrays,
    as_given,
    label_if_plain,
    text_of,
)
from rmacore._team.routers.inboxes import Inboxes, NoSuchRank
from rmacore._team.routers.results import ResultPool
from rmacore._team.windows import WindowIndex

# As in _native/engine/router.h.
_CALLS = ("send", "reply", "migrate")
_SEND, _REPLY, _MIGRATE = range(3)
_MOST_LABELS = 256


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
        self._windows, self._pool = windows.segments, ResultPool()
        self._lost_peer: PeerError | None = None
        self._enrol(group, f"router {group.serial()}")

    def send(self, arrays: Any, dest_ranks: Any) -> Delivery:
        """Sends row ``i`` of an array, or of each of a list, to ``dest_ranks[i]``; -1 drops it.

        Rows beyond ``dest_ranks`` are ignored. On return this rank has all that was sent to it, and
        the arrays may be reused. Raises ``MismatchError`` if a sender has other rows, or made
        another call.
        """
        engine = self._engine or self._refuse()
        calls = engine.calls
        try:
            order, starts, _, _ = self._sort(engine, dest_ranks, False)
            results, received = self._transfer(engine, _SEND, 0, arrays, order, starts, None)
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
        engine = self._engine or self._refuse()
        calls = engine.calls
        try:
            order, starts, holes, before = self._sort(engine, dest_ranks, True)
            moved = None
            if not (self._windows and self._copier.has_part_of_window(arrays)):
                moved = engine.migrate(self, arrays, before, order, starts, holes, False)
            results, count = moved or self._migrate_any(
                engine, arrays, before, order, starts, holes
            )
            if self._pool.buffers:
                self._pool.forget_idle(calls)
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
    ) -> tuple[Int64s, Int64s, Int64s, int]:
        """The rows by bin, the dropped last; each bin's start; the holes; and the count given."""
        result = engine.sort(dest_ranks, leaving_only)
        if type(result) is tuple:
            return result
        ranks = host_integers(self._copier.as_array(dest_ranks, "dest_ranks"), "dest_ranks", "row")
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

    def _send_sorted(self, array: Any, counts: list[int]) -> tuple[Any, Int64s]:
        """``alltoallv``, on a router to all ranks. The caller breaks the team if it fails."""
        engine = self._engine or self._refuse()
        starts = np.array([0, *itertools.accumulate(counts), len(array)], np.int64)
        (rows,), received = self._transfer(engine, _SEND, 0, array, None, starts, None)
        return rows, received[1:] - received[:-1]

    def _reply(
        self, number: int, arrays: Any, order: Int64s, sent: Int64s, received: Int64s
    ) -> Any:
        engine = self._engine or self._refuse()
        calls, live = engine.calls, sent.item(-2)
        try:
            if self._inboxes.on_gpu:
                answers, _ = self._transfer(engine, _REPLY, number, arrays, None, received, None)
                results = self._new_results(engine, answers, len(order))
                for each, sorted_rows in zip(results, answers, strict=True):
                    self._copier.copy(each, order[:live], sorted_rows)
            else:
                results, _ = self._transfer(engine, _REPLY, number, arrays, None, received, order)
            if live < len(order):
                for each in results:
                    self._copier.clear(each, order[live:])
            return as_given(results, arrays)
        except BaseException as error:
            self._break_if_begun(engine, calls, error)
            raise

    def _transfer(
        self,
        engine: core.RouterEngine,
        call: int,
        delivery: int,
        arrays: Any,
        order: Int64s | None,
        starts: Int64s,
        places: Int64s | None,
    ) -> tuple[Arrays, Int64s]:
        """``engine.transfer``, for any arrays."""
        done, copier = None, self._copier
        if copier.sees_windows or not copier.has_part_of_window(arrays):
            done = engine.transfer(self, call, delivery, None, arrays, order, starts, places)
        if done is None:
            given, count = as_arrays(arrays), starts.item(-1)
            label, sources, order = copier.sources(given, count, call == _REPLY, order)
            done = engine.transfer(self, call, delivery, label, sources, order, starts, places)
            assert done
        if self._pool.buffers:
            self._pool.forget_idle(engine.calls)
        return done

    def _migrate_any(
        self,
        engine: core.RouterEngine,
        arrays: Any,
        before: int,
        order: Int64s,
        starts: Int64s,
        holes: Int64s,
    ) -> tuple[Arrays, int]:
        """``engine.migrate``, for any arrays. The rows end in the same order."""
        given, copier = as_arrays(arrays), self._copier
        copier.check_in_place(given)
        if moved := engine.migrate(self, given, before, order, starts, holes, True):
            return moved
        label, sources, listed = copier.sources(given, before, False, order)
        done = engine.transfer(self, _MIGRATE, 0, label, sources, listed, starts, None)
        assert done
        arrivals, received = done
        count = before - len(holes) + received.item(-1)
        results = self._with_room(given, before, count)
        movers, places = core.fill_holes(holes, before, count)
        first = received.item(self._inboxes.own_bin)
        own = slice(first, first + len(movers))
        for array, arrived in zip(results, arrivals, strict=True):
            copier.copy(array, places[own], array, movers)
            copier.copy(array, np.delete(places, own), arrived)
        return results, count

    # What the engine asks for

    def _learn_label(self, labels: dict[bytes, Any], key: bytes, arrays: Arrays) -> Any:
        if len(labels) >= _MOST_LABELS:
            labels.clear()
        # The key holds the addresses of the dtypes, which must therefore stay alive.
        labels[key] = entry = label_if_plain(arrays), [each.dtype for each in arrays]
        return entry

    def _new_results(self, engine: core.RouterEngine, like: Arrays, count: int) -> Arrays:
        shapes = [((count, *each.shape[1:]), each.dtype) for each in like]
        if self._inboxes.on_gpu:
            return tuple([self._group.transport.empty(*each) for each in shapes])
        return tuple([self._pool.empty(*each, engine.calls) for each in shapes])

    def _with_room(self, arrays: Arrays, count: int, needed: int) -> Arrays:
        return tuple(self._copier.with_room(each, count, needed) for each in arrays)

    def _block(self, engine: core.RouterEngine) -> None:
        group, waiting = self._group, _Waiting(self, engine)
        if not group.transport.block(waiting.is_over, group.timeout, waiting):
            raise WaitTimeout(f"rank {group.rank} waited {group.timeout:g} s for {waiting}")

    def _refuse_second_thread(self) -> NoReturn:
        raise _InUse(f"another thread is in a call of {self._label}: make one at a time")

    def _raise_lost(self, engine: core.RouterEngine) -> NoReturn:
        rank, call = self._inboxes.ranks[engine.culprit], engine.head(self._inboxes.own_bin)[0]
        raise PeerError(
            f"rank {rank} has closed or broken {self._label}, while rank {self._group.rank} still "
            f"waits for it in {_CALLS[call]}()",
            rank,
        )

    def _raise_mismatch(self, engine: core.RouterEngine) -> NoReturn:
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
        raise MismatchError(
            f"in call {engine.calls} of {self._label} the ranks {what}: {own} on rank "
            f"{self._group.rank}, but {theirs} on rank {self._inboxes.ranks[engine.culprit]}"
        )

    # Failing and closing

    def _break_if_begun(self, engine: core.RouterEngine, calls: int, error: BaseException) -> None:
        """Even a call that had all but returned: its result is lost, and it cannot be repeated."""
        if engine.calls != calls and not isinstance(error, _InUse):
            if isinstance(error, PeerError):
                self._lost_peer = PeerError(str(error), error.rank)
            self._hang_up(f"is broken: a call ended in {error!r}")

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
        self._pool.buffers = []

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
        return [self._router._inboxes.ranks[bin_] for bin_ in self._engine.awaited()]

    def __str__(self) -> str:
        ranks = ", ".join(map(str, self._awaited_ranks()))
        call = _CALLS[self._engine.head(self._router._inboxes.own_bin)[0]]
        return f"rank(s) {ranks} to take part in {call}() of {self._router._label}"
