"""The inside of a team: collective calls that fail together, and the life of what it makes."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

from rmacore import api
from rmacore._errors import ClosedError, MismatchError, PeerError, RmaError, WaitTimeout

T = TypeVar("T")

_GOOD, _BAD = b"+", b"-"
_numbers = itertools.count(1)
_groups: weakref.WeakSet[Group] = weakref.WeakSet()


def dumps(obj: object) -> bytes:
    """Pickles, by value where a class or function has no name that peers can import."""
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception:
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(obj))
        except Exception as error:
            raise TypeError(f"this {type(obj).__name__} cannot be pickled: {error}") from error


def head_of(call: str) -> bytes:
    """What a rank's entry in a collective call begins with."""
    return call.encode(errors="backslashreplace") + b"\n"


class Closable:
    """A context manager that closes, and that communicates nothing while an exception unwinds."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abandon()


class Member(Closable):
    """Something that a team made. Closing first shuts it to users, and later frees it."""

    _group: Group
    _label: str
    _identity: str
    """The same on every rank, if it was made collectively."""
    _closed_because: str | None = None

    def _enrol(self, group: Group, identity: str, label: str | None = None) -> None:
        self._group, self._identity, self._label = group, identity, label or identity
        group.members[self] = None

    def close(self) -> None:
        """Closes it. Collective, and idempotent. Operations issued before are completed first."""
        if self in self._group.members:
            self._group.close_member(self)

    def _abandon(self) -> None:
        # Peers may go on using it, so what it holds is kept until the team closes.
        self._stop()
        self._leave()

    def _leave(self) -> None:
        self._group.members.pop(self, None)
        self._shut("is closed")

    def _check_open(self) -> None:
        if self._closed_because:
            raise ClosedError(f"{self._label} {self._closed_because}")

    def _shut(self, because: str) -> None:
        self._closed_because = self._closed_because or because

    def _is_running(self) -> bool:
        """Whether it may be communicating by itself."""
        return False

    def _stop(self) -> None:
        """Ends that, without communication."""

    def _free(self) -> None:
        """Gives back what it holds, now that no rank uses it. Every rank that has it calls this."""

    def _release(self) -> None:
        """Gives back what closing the transport would not."""


class Group:
    def __init__(self, transport: api.Transport) -> None:
        self.transport = transport
        self.rank, self.size, self.timeout = transport.rank, transport.size, transport.timeout
        self.number = next(_numbers)
        self.members: dict[Member, None] = {}
        self.streams: list[Member] = []
        self.closed_because: str | None = None
        self.tag = 0
        """Nearly unique among a job's teams, and the same on every rank."""
        self._serials = itertools.count(1)
        self._unfreed: list[tuple[Member, bool]] = []
        self._unfreed_alone: list[Member] = []
        self._lost_peer: PeerError | None = None
        self._calling = threading.RLock()
        _groups.add(self)
        self.communicate(transport.open)
        self.tag = int(self.gather("init", b"%d" % self.number)[0])

    def check_open(self) -> None:
        if self.closed_because:
            raise ClosedError(f"the team {self.closed_because}")

    def serial(self) -> int:
        """Numbers what is made collectively. Call it once all ranks are known to agree."""
        return next(self._serials)

    # Collective calls

    def communicate(self, call: Callable[..., T], *args: Any) -> T:
        """Makes a collective call of the transport. One that is cut short cannot be resumed."""
        if self.closed_because or self._lost_peer or not self._calling.acquire(False):
            self._refuse_call()
        try:
            return call(*args)
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            self._calling.release()

    def allgather(self, entry: bytes, flush: bool = False) -> list[bytes]:
        """``communicate`` for the commonest call, in half the time. ``entry`` has its head."""
        if self.closed_because or self._lost_peer or not self._calling.acquire(False):
            self._refuse_call()
        try:
            if flush:
                self.transport.flush()
            return self.transport.allgather(entry)
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            self._calling.release()

    def _refuse_call(self) -> NoReturn:
        self.check_open()
        if self._lost_peer:
            raise PeerError(str(self._lost_peer), self._lost_peer.rank)
        raise RmaError("another thread is in a collective call of this team: make one at a time")

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, PeerError):
            self._lost_peer = PeerError(str(error), error.rank)
        elif isinstance(error, WaitTimeout | KeyboardInterrupt | SystemExit):
            self.abandon(f"is broken: a collective call ended in {error!r}")

    def gather(self, call: str, data: bytes = b"", flush: bool = False) -> list[bytes]:
        """Every rank's data. Each collective begins so, which shows whether the calls match."""
        head = head_of(call)
        entries = self.allgather(head + data, flush)
        if not data and entries.count(head) == self.size:
            return [data] * self.size
        return self.without_heads(call, entries)

    def without_heads(self, call: str, entries: list[bytes]) -> list[bytes]:
        """What each rank gave to ``call``. Raises ``MismatchError`` if one made another call."""
        head = head_of(call)
        for rank, entry in enumerate(entries):
            if not entry.startswith(head):
                theirs = entry.partition(b"\n")[0][:200].decode(errors="replace")
                raise MismatchError(
                    f"the ranks made different collective calls: {call} on rank {self.rank}, "
                    f"but {theirs} on rank {rank}"
                )
        return [entry[len(head) :] for entry in entries]

    def share(self, call: str, work: Callable[[], tuple[T, object]]) -> tuple[T, list[Any]]:
        """``work`` returns what to keep and what to publish. If it raises anywhere, all raise."""
        self.check_open()
        failure = None
        try:
            kept, published = work()
            entry = _GOOD + dumps(published)
        except Exception as error:
            failure, entry = error, _BAD + _dumps_error(error)
        entries = self.gather(call, entry)
        for rank, entry in enumerate(entries):
            if entry[0] == _BAD[0]:
                if failure and entry == entries[self.rank]:
                    raise failure
                theirs = pickle.loads(entry[1:])
                theirs.add_note(f"It arose on rank {rank}, in {call}.")
                raise theirs
        return kept, [pickle.loads(entry[1:]) for entry in entries]

    def together(
        self,
        call: str,
        work: Callable[[], T],
        agree: Callable[[T], Mapping[str, object]] | None = None,
    ) -> T:
        """``work()``, raising everywhere if it does anywhere or if ``agree``'s facts differ."""

        def with_facts() -> tuple[T, object]:
            result = work()
            return result, dict(agree(result)) if agree else {}

        result, facts = self.share(call, with_facts)
        require_agreement(call, facts)
        return result

    def barrier(self, call: str, data: bytes = b"") -> list[bytes]:
        return self.gather(call, data, flush=True)

    def deliver(self, messages: Mapping[int, bytes]) -> dict[int, Any]:
        """Swaps pickles. Only for use within a collective call that has begun."""
        received = self.communicate(self.transport.exchange, messages)
        return {rank: pickle.loads(received[rank]) for rank in sorted(received)}

    # Closing

    def has_queued_work(self) -> bool:
        return any(stream._is_running() for stream in self.streams)

    def free_alone(self, member: Member) -> None:
        """Frees what is this rank's alone, as soon as no queued operation can still use it."""
        self._unfreed_alone.append(member)
        self.free_leftovers()

    def free_leftovers(self) -> None:
        if self._unfreed_alone and not self.has_queued_work():
            leftovers, self._unfreed_alone = self._unfreed_alone, []
            self.transport.flush(self.rank)
            for member in leftovers:
                member._free()

    def close_member(self, member: Member) -> None:
        call = f"close of {member._identity}"
        try:
            states = self.barrier(call, bytes([self.has_queued_work(), member._is_running()]))
            member._leave()
            self._unfreed.append((member, any(state[1] for state in states)))
            # A queued operation would hit whatever took the member's place.
            if any(state[0] for state in states):
                return
            unfreed, self._unfreed = self._unfreed, []
            self._stop(call, unfreed, False)
            for closed, _ in unfreed:
                self.communicate(closed._free)
        except PeerError:
            member._abandon()

    def announce_close(self) -> None:
        """Lets peers that wait for this rank stop, unless it still has a run to serve."""
        if not any(member._is_running() for member in self.members):
            self.transport.announce_close()

    def close(self) -> None:
        """Collective. A peer's failure is left to the calls that needed the peer to report."""
        try:
            members = list(self.members)
            running = any(member._is_running() for member in members)
            states = self.barrier("close of the team", bytes([running]))
            running = any(state[0] for state in states)
            leftovers = self._unfreed + [(member, running) for member in reversed(members)]
            self._stop("close of the team", leftovers, running)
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

    def abandon(self, because: str) -> None:
        if self.closed_because:
            return
        for member in [*self.streams, *self.members, *(member for member, _ in self._unfreed)]:
            member._stop()
        self._end(because, abandoned=True)

    def shut(self, because: str) -> None:
        self.closed_because = because
        for member in [*self.streams, *self.members]:
            member._shut(f"belongs to a team that {because}")
        self.members.clear()
        self.streams.clear()
        self._unfreed.clear()

    def _stop(self, call: str, members: list[tuple[Member, bool]], meet: bool) -> None:
        """Stops what was running on any rank, and waits until every rank has done so."""
        stopping = [member for member, running in members if running]
        for member in stopping:
            member._stop()
        if stopping or meet:
            self.barrier(call)

    def _end(self, because: str, abandoned: bool) -> None:
        self.shut(because)
        self.transport.retire()
        self.transport.close(abandoned)


def require_agreement(call: str, facts: list[Mapping[str, object]]) -> None:
    """Raises ``MismatchError`` if two ranks state one fact differently."""
    first: dict[str, tuple[int, object]] = {}
    for rank, stated in enumerate(facts):
        for key, value in stated.items():
            other, known = first.setdefault(key, (rank, value))
            if other != rank and known != value:
                raise MismatchError(
                    f"{call}: the ranks disagree on {key}: rank {other} has {known}, "
                    f"and rank {rank} has {value}"
                )


def _dumps_error(error: Exception) -> bytes:
    with contextlib.suppress(Exception):
        data = pickle.dumps(error)
        pickle.loads(data)
        return data
    return pickle.dumps(RmaError(f"{type(error).__name__}: {error}"))


def _disown_in_child() -> None:
    for group in list(_groups):
        if not group.closed_because:
            group.shut("was inherited through fork: only the process that joined it can use it")


os.register_at_fork(after_in_child=_disown_in_child)
