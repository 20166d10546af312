"""How ranks agree that they make the same call with arguments that fit, and how they fail together.

A round merges one small record from each rank: see ``_native/engine/record.h``. Its pattern is the
same whatever the call. Only when it shows a difference or a failure do the ranks gather details.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rmacore._errors import MismatchError, PeerError, PeerFinished, RmaError, WaitTimeout
from rmacore._native import core
from rmacore.api import Reduction, Transport
from rmacore.toolkit._memory import reduction_code
from rmacore.toolkit._shortcuts import shortcut

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)
Facts = Mapping[str, object]

CLOSING = "close of the team"
"""The call of a rank that has finished."""
LEAVING = "close of the team's link"
"""What follows it between nodes. A rank whose MPI is being finalised goes straight to this."""
_ENDINGS = {CLOSING: 1, LEAVING: 2}

# As in record.h.
_HEAD = struct.Struct("=QQiiii")
_SPAN_BYTES = 8
_FAILED, _CALLS_DIFFER = 1, 2
_GREATEST_BYTE = reduction_code(Reduction("max", np.dtype(np.uint8)))

_HASH_BYTES = 8
_COMPLEMENT = bytes(range(255, -1, -1))
_NOTHING_STATED = bytes(2 * _HASH_BYTES)


class Round:
    """What a rank brings to a round, and afterwards what it has learnt."""

    def __init__(self) -> None:
        self.facts: list[Facts] = []
        """What must be the same on all the ranks that state it, most telling first."""
        self.hints: dict[str, object] = {}
        """What may differ. All ranks give the same keys."""
        self.differing: set[str] = set()
        """The hints that did."""
        self.marks: dict[object, int] = {}
        """Numbers from 0 to 255, each of which becomes the greatest of any rank."""
        self.messages: Mapping[int, bytes] = {}
        """By receiver, and afterwards by sender."""


class _Details(NamedTuple):
    call: str
    facts: Sequence[Facts] = ()
    error: bytes | None = None


class Agreement:
    """The rounds of one transport."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.merge: Callable[[bytes], bytes] = shortcut(transport, "_merge_records") or self._merge
        """Collective. One round: every rank's record, merged."""
        self._swap = shortcut(transport, "_swap_messages") or self._merge_and_exchange

    def agree(
        self,
        call: str,
        work: Callable[[Round], T],
        *,
        exchanging: bool = False,
        shared: type[Exception] = Exception,
    ) -> tuple[T, Round]:
        """Collective. ``work`` fills in the round, whose messages travel only with ``exchanging``.

        If it raises a ``shared`` error on any rank, or the ranks' facts differ, all raise.
        """
        own, failure = Round(), None
        try:
            result = work(own)
        except (PeerError, WaitTimeout):
            raise  # There is nobody left to tell.
        except shared as error:
            failure, own.messages = error, {}
        compared = [_pair(facts) if facts else _NOTHING_STATED for facts in own.facts]
        compared += map(_pair, own.hints.values())
        data = b"".join(compared) + bytes(own.marks.values())
        record = core.make_record(_number(call), 0, failure is not None, _GREATEST_BYTE, 0, data)
        if exchanging:
            merged, own.messages = self._swap(record, own.messages)
        else:
            merged = self.merge(record)
        if not is_clean(merged):
            self._explain(call, own.facts, failure)
            raise agreed(MismatchError(f"the ranks are at different points of {call}"))
        alike = [_is_alike(merged, index) for index in range(len(compared))]
        if not all(alike[: len(own.facts)]):
            self._explain(call, own.facts)
        hints = zip(own.hints, alike[len(own.facts) :], strict=True)
        own.differing = {name for name, same in hints if not same}
        own.marks = dict(zip(own.marks, merged[len(merged) - len(own.marks) :], strict=True))
        return result, own

    def check_call(self, call: str, merged: bytes) -> None:
        """Collective. Raises unless every rank began the round of ``merged`` with ``call``."""
        if _HEAD.unpack_from(merged)[2] & (_CALLS_DIFFER | _FAILED):
            self._explain(call)

    def _merge(self, record: bytes) -> bytes:
        records = list(map(bytes, self._transport.allgather(record)))
        return core.merge_records(records, len(records))

    def _merge_and_exchange(
        self, record: bytes, messages: Mapping[int, bytes]
    ) -> tuple[bytes, dict[int, bytes]]:
        merged = self.merge(record)
        return merged, self._transport.exchange(messages) if is_clean(merged) else {}

    def _explain(
        self, call: str, facts: Sequence[Facts] = (), failure: Exception | None = None
    ) -> None:
        """Collective. Raises the first thing that is wrong, if anything is."""
        error = None if failure is None else _dumps_error(failure)
        gathered = self._transport.allgather(pickle.dumps(_Details(call, facts, error)))
        everyone: list[_Details] = list(map(pickle.loads, gathered))
        _require_same_call(call, self._transport.rank, [details.call for details in everyone])
        for stage in range(max(len(details.facts) for details in everyone) + 1):
            for rank, details in enumerate(everyone):
                if details.error and len(details.facts) == stage:
                    if failure is not None and details.error == error:
                        raise agreed(failure)
                    theirs = pickle.loads(details.error)
                    theirs.add_note(f"It arose on rank {rank}, in {call}.")
                    raise agreed(theirs)
            require_agreement(call, [(*each.facts[stage:], {})[0] for each in everyone])


def together(
    transport: Transport, take: Callable[[], T], give_back: Callable[[T], None] | None = None
) -> T:
    """Collective. ``take()``; if any rank runs out of memory or fails, all give back and raise."""
    return take_together(transport, take, give_back, Exception)


def take_together(
    transport: Transport,
    take: Callable[[], T],
    give_back: Callable[[T], None] | None = None,
    shared: type[Exception] = MemoryError,
) -> T:
    """``together``, for a ``take`` that communicates: any other error may have cut that short."""
    taken: list[T] = []

    def work(_: Round) -> None:
        with naming_rank(transport.rank):
            taken.append(take())

    try:
        Agreement(transport).agree("taking resources", work, shared=shared)
    except Exception as error:
        if taken and give_back and is_agreed(error):
            give_back(taken.pop())
        raise
    return taken[0]


@contextlib.contextmanager
def naming_rank(rank: int) -> Iterator[None]:
    """Makes a ``MemoryError`` say which rank ran out."""
    try:
        yield
    except MemoryError as error:
        text = str(error) or "out of memory"
        raise MemoryError(text if " (on rank " in text else f"{text} (on rank {rank})") from None


def agreed(error: E) -> E:
    """Marks an error as one that every rank raises at this point, so that the team stays usable."""
    vars(error)["_raised_by_all"] = True
    return error


def is_agreed(error: BaseException) -> bool:
    return "_raised_by_all" in vars(error) and not isinstance(error, PeerError)


def bare_record(call: str) -> bytes:
    """The record of a call that brings nothing to its round."""
    return core.make_record(_number(call), 0, 0, 0, 0, b"")


def stating_record(call: str, label: object, statement: object) -> bytes:
    """Its merging is clean if all ranks give an equal ``label``, and shows what they stated."""
    data = _NOTHING_STATED if statement is None else _pair(statement)
    return core.make_record(_number(call), _number(label), 0, _GREATEST_BYTE, 0, data)


def reducing_record(call: str, label: object, reduction: Reduction, rank: int, data: Any) -> bytes:
    """A record whose ``data`` is reduced, provided that all ranks give an equal ``label``."""
    return core.make_record(_number(call), _number(label), 0, reduction_code(reduction), rank, data)


def is_clean(merged: bytes) -> bool:
    """Whether the ranks' records were of one call and one kind, and none of them failed."""
    return not _HEAD.unpack_from(merged)[2]


def reduced(merged: bytes) -> memoryview:
    """The data in the clean, merged record of a whole team."""
    return memoryview(merged)[_HEAD.size + _SPAN_BYTES * _HEAD.unpack_from(merged)[5] :]


def require_agreement(call: str, facts: Sequence[Facts]) -> None:
    """Raises ``MismatchError`` if two ranks state one fact differently."""
    first: dict[str, tuple[int, object]] = {}
    for rank, stated in enumerate(facts):
        for key, value in stated.items():
            other, known = first.setdefault(key, (rank, value))
            if other != rank and known != value:
                raise agreed(
                    MismatchError(
                        f"{call}: the ranks disagree on {key}: rank {other} has {known}, "
                        f"and rank {rank} has {value}"
                    )
                )


def _require_same_call(call: str, rank: int, calls: Sequence[str]) -> None:
    furthest = max(calls, key=lambda each: _ENDINGS.get(each, 0))
    if _ENDINGS.get(furthest, 0) > _ENDINGS.get(call, 0):
        peer = calls.index(furthest)
        raise PeerFinished(
            f"rank {peer} has finished and is in the {furthest}, while rank {rank} calls {call}",
            peer,
        )
    for peer, theirs in enumerate(calls):
        if theirs != call:
            raise agreed(
                MismatchError(
                    f"the ranks made different collective calls: {call} on rank {rank}, "
                    f"but {theirs} on rank {peer}"
                )
            )


def _hash(value: object) -> bytes:
    text = repr(value).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=_HASH_BYTES).digest()


def _number(value: object) -> int:
    return int.from_bytes(_hash(value))


def _pair(value: object) -> bytes:
    """A hash and its complement. Their greatest bytes are complements only if all hashes match."""
    digest = _hash(value)
    return digest + digest.translate(_COMPLEMENT)


def _is_alike(merged: bytes, index: int) -> bool:
    start = _HEAD.size + 2 * _HASH_BYTES * index
    pair = merged[start : start + 2 * _HASH_BYTES]
    matches = pair[:_HASH_BYTES].translate(_COMPLEMENT) == pair[_HASH_BYTES:]
    return matches or pair == _NOTHING_STATED


def _dumps_error(error: Exception) -> bytes:
    with contextlib.suppress(Exception):
        data = pickle.dumps(error)
        pickle.loads(data)
        return data
    return pickle.dumps(RmaError(f"{type(error).__name__}: {error}"))
