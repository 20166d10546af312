"""A team's collective calls. Each fails on all ranks, or else breaks the team."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any, NoReturn, TypeVar

from rmacore import api
from rmacore._errors import ClosedError, PeerError, RmaError, WaitTimeout
from rmacore._native import core
from rmacore.toolkit._agreement import Agreement, Facts, Round, agreed, bare_record, is_agreed
from rmacore.toolkit._shortcuts import is_extended, shortcut

T = TypeVar("T")

_BARRIER = "barrier()"
_BARRIER_RECORD = bare_record(_BARRIER)
ALLREDUCE = "allreduce()"
ALLREDUCE_RECORD = bare_record(ALLREDUCE)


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


def loads(data: bytes, unpickle: Callable[[bytes], Any] = pickle.loads) -> Any:
    try:
        return unpickle(data)
    except Exception:
        # If it fails again the pickle is at fault, not a signal handler, and the ranks are in step.
        try:
            unpickle(data)
        except Exception as error:
            raise agreed(error) from None
        raise


class CollectiveCalls(core.CallsBase, ABC):
    def __init__(self, transport: api.Transport) -> None:
        self.transport = transport
        self.rank, self.size, self.timeout = transport.rank, transport.size, transport.timeout
        self.agreement = Agreement(transport)
        self.closed_because: str | None = None
        self.caller = 0
        """The thread that is in a collective call, if any."""
        self.calls_begun = 0
        self._lost_peer: PeerError | None = None
        if mailboxes := shortcut(transport, "_own_mailboxes"):
            boxes, self._meet_slowly = mailboxes()
            self._use_mailboxes(boxes, 0, self.timeout, _BARRIER_RECORD, ALLREDUCE_RECORD)
        elif mailboxes := shortcut(transport, "_node_mailboxes"):
            boxes, self._meet_slowly, messenger = mailboxes()
            self._use_mailboxes(boxes, messenger, self.timeout, _BARRIER_RECORD, ALLREDUCE_RECORD)

    @abstractmethod
    def abandon(self, because: str) -> None:
        """Closes with no communication."""

    def check_open(self) -> None:
        if self.closed_because:
            raise ClosedError(f"the team {self.closed_because}")

    def communicate(self, call: Callable[..., T], *args: Any) -> T:
        """Makes a call that every rank makes. One that is cut short cannot be resumed.

        Python runs a signal handler only after a call or at a loop's end. Nothing outside the
        ``try`` is either, so no exception can slip in between the call's end and its return.
        """
        thread = get_ident()
        outer = self.caller
        if self.closed_because or self._lost_peer or (outer and outer != thread):
            self._refuse_call()
        try:
            self.caller = thread
            self.calls_begun += not outer
            return call(*args)
        except BaseException as error:
            self.note_failure(error)
            raise
        finally:
            self.caller = outer

    def in_step(self, call: Callable[..., T], *args: Any, **named: Any) -> T:
        """A whole public call. If this rank alone leaves it part of the way, the team breaks."""
        before = self.calls_begun
        try:
            return call(*args, **named)
        except BaseException as error:
            if self.calls_begun != before:
                self.note_failure(error)
            raise

    def _refuse_call(self) -> NoReturn:
        self.check_open()
        if self._lost_peer:
            raise PeerError(str(self._lost_peer), self._lost_peer.rank)
        # Nothing was sent, so the ranks are still in step.
        text = "another thread is in a collective call of this team: make one at a time"
        raise agreed(RmaError(text))

    def note_failure(self, error: BaseException) -> None:
        if isinstance(error, PeerError):
            self._lost_peer = PeerError(str(error), error.rank)
        elif isinstance(error, WaitTimeout) or not (is_agreed(error) or self._may_be_agreed(error)):
            self.abandon(f"is broken: a collective call ended in {error!r}")

    def _may_be_agreed(self, error: BaseException) -> bool:
        """A plugin raises these on every rank, but cannot mark them so."""
        is_plugin = not is_extended(self.transport)
        return is_plugin and isinstance(error, RmaError | MemoryError)

    def barrier(self, merged: bytes | None = None) -> None:
        """``merged`` is the outcome of its round, if that has been made."""
        self.communicate(self._barrier, merged)

    def _barrier(self, merged: bytes | None) -> None:
        if merged is None:
            self.transport.flush()
            merged = self.agreement.merge(_BARRIER_RECORD)
        if merged != _BARRIER_RECORD:
            self.agreement.check_call(_BARRIER, merged)

    def agree(
        self, call: str, work: Callable[[Round], T], *, exchanging: bool = False
    ) -> tuple[T, Round]:
        """One round, as in ``Agreement.agree``. Every collective call begins with one."""
        return self.communicate(lambda: self.agreement.agree(call, work, exchanging=exchanging))

    def together(
        self, call: str, work: Callable[[], T], agree: Callable[[T], Facts] | None = None
    ) -> T:
        """``work()``, raising everywhere if it does anywhere or if ``agree``'s facts differ."""

        def with_facts(own: Round) -> T:
            result = work()
            own.facts.append(agree(result) if agree else {})
            return result

        return self.agree(call, with_facts)[0]

    def share(self, call: str, work: Callable[[], tuple[T, object]]) -> tuple[T, list[Any]]:
        """``together``, where ``work`` returns what to keep and what to give to every rank."""

        def pickled() -> tuple[T, bytes]:
            kept, published = work()
            return kept, dumps(published)

        kept, data = self.together(call, pickled)
        return kept, list(map(loads, self.communicate(self.transport.allgather, data)))

    def gather(self, obj: T) -> list[T]:
        """Every rank's object. Only for use within a collective call that has begun."""
        return list(map(loads, self.communicate(self.transport.allgather, dumps(obj))))

    def swap(
        self, call: str, work: Callable[[Round], Mapping[int, object]]
    ) -> tuple[dict[int, Any], Round]:
        """One round, which delivers the objects that ``work`` returns by rank."""

        def pickled(own: Round) -> None:
            own.messages = {rank: dumps(obj) for rank, obj in work(own).items()}

        _, team = self.agree(call, pickled, exchanging=True)
        return _by_sender(team.messages), team

    def deliver(self, messages: Mapping[int, bytes]) -> dict[int, Any]:
        """Swaps pickles. Only for use within a collective call that has begun."""
        return _by_sender(self.communicate(self.transport.exchange, messages))


def _by_sender(pickles: Mapping[int, bytes]) -> dict[int, Any]:
    return {rank: loads(pickles[rank]) for rank in sorted(pickles)}
