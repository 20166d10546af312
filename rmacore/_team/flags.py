"""Flags: counters of arrivals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rmacore._errors import PeerError, StaleFlag, WaitTimeout, checks
from rmacore._native import core
from rmacore._team.group import Group, Member
from rmacore._team.lending import handle_of
from rmacore._team.streams import expect_generation, operations, revoke, wait_while_open
from rmacore.api import Condition, Counter
from rmacore.toolkit._agreement import Round
from rmacore.toolkit._memory import LINE
from rmacore.toolkit._shortcuts import messenger_address, shortcut

# A private flag's id holds, from its high bits down: a tag of the team, never 0, the generation of
# its slot, its rank and its slot.
_TAGS, _GENERATIONS, _RANKS, _SLOTS = 2**8, 2**19, 2**20, 2**16


class Flag(core.FlagBase, Member):
    """A 64-bit counter on each rank, which starts at 0 and only grows.

    It comes from ``team.flag()``, or on one rank alone from ``team.private_flag()``.
    """

    def __init__(
        self, group: Group, name: str | None, slots: int | Sequence[int], private: bool
    ) -> None:
        """``slots`` has each rank's, or is the one slot of all the ranks that have the flag."""
        identity = "the private flag" if private else f"flag {group.serial()}"
        self._is_collective = not private
        self._enrol(group, identity, None if name is None else f"flag {name!r}")
        self._slots = slots
        self._ranks = range(group.rank, group.rank + 1) if private else range(group.size)
        self._own = self._counter_on(group.rank)
        self._id = None
        if private:
            self._id = _make_id(group, self._own, group.transport.generation(self._own))
        self._last_read_alone: int | None = None
        self._map_counters()

    def _map_counters(self) -> None:
        """Fills in what the native put and wait read: each counter's address, and its doorbell."""
        group = self._group
        team_table = shortcut(group.transport, "_counter_table")
        if team_table and self._is_collective and isinstance(self._slots, int):
            self._table, self._memory = team_table()
            self._counter_offset, self._adds_natively = self._slots * LINE, True
        else:
            self._table = np.zeros((len(self._ranks), 2), np.int64)
            for row, rank in zip(self._table, self._ranks, strict=True):
                if mapped := group.transport.mapped_counter(self._counter_on(rank)):
                    row[:], self._memory = (mapped.address, mapped.doorbell), mapped.owner
        self._first_rank, self._table_rows = self._ranks.start, len(self._ranks)
        self._team_number, self._rank = group.number, group.rank
        self._default_timeout = group.timeout
        self._messenger_address = messenger_address(group.transport)
        self._table_address = core.address_of(self._table)
        first = int(self._table[group.rank - self._ranks.start, 0])
        self._own_address = first and first + self._counter_offset

    @property
    def id(self) -> int:
        """A private flag's positive ``int64``, which peers can pass as ``flag=``."""
        if self._id is None:
            raise AttributeError("only a private flag has an id: pass this flag itself as flag=")
        return self._id

    @property
    def value(self) -> int:
        """This rank's count. The data of every put that it counts is visible.

        Once a peer has failed, reading the same value twice raises ``PeerError``, so that no
        polling loop goes on for ever.
        """
        self._check_open()
        try:
            self._group.transport.serve()
        except PeerError:
            last, self._last_read_alone = self._last_read_alone, self._read()
            if last == self._last_read_alone:
                raise
        return self._read()

    def test(self, n: int) -> bool:
        """Whether ``value >= n``, without waiting. If not, and a peer has failed, ``PeerError``."""
        condition = self._condition(n)
        try:
            self._group.transport.serve()
        except PeerError:
            if not self._holds(condition):
                raise
        return self._holds(condition)

    def handle(self, rank: int) -> int | None:
        """Names that rank's counter for ``rmacore_flag_add`` and ``rmacore_flag_wait`` in a kernel.

        It serves this rank's kernels until the flag is closed. None where a kernel may not add to
        the counter: on a rank that is not mapped, and on some backends on any.
        """
        counter = self._counter_on(checks.rank(rank, self._group.size))
        return handle_of(self._group, counter, self._own)

    async def wait_async(self, n: int, timeout: float | None = None) -> None:
        """``wait``, for asyncio. Any number may be pending. Cancelling one is like its expiry."""
        n, limit = checks.count(n, "a flag's count"), checks.timeout(timeout, self._group.timeout)
        if self._open_value() >= n:
            return
        # asyncio is slow to import, and most programs have no use for it.
        import rmacore._team.event_loops as event_loops

        if limit and await event_loops.flag_reaches(self._group, self, n, limit):
            return
        if not self.test(n):
            raise self._condition(n).expired(self._read(), limit)

    def _add(self, n: int = 1, *, rank: int, stream: Any = None) -> None:
        """``add``, where the native one does not apply."""
        counter = self._counter_on(checks.rank(rank, self._group.size))
        amount = checks.count(n, "the amount to add to a flag")
        operations(self._group, stream).signal(counter, amount)

    def close(self) -> None:
        """Frees the flag. Collective unless it is private, and idempotent."""
        if self._id is None:
            super().close()
        elif not self._closed_because:
            self._leave()
            self._group.free_alone(self)

    def _wait(self, n: int, *, timeout: float | None = None, stream: Any = None) -> None:
        """``wait``, where the native one does not apply."""
        group, condition = self._group, self._condition(n)
        limit = group.timeout if timeout is None else checks.timeout(timeout, 0)
        if stream is None:
            wait_while_open(group, condition, self._check_open, limit)
        else:
            operations(group, stream).wait(condition, limit)

    def _wait_checked(self, n: int, timeout: float) -> None:
        """``wait``, where the native one could only check the arguments."""
        wait_while_open(self._group, (self._own, "geq", n, self._label), self._check_open, timeout)

    def _wait_on(self, n: int, timeout: float, waited: float) -> None:
        """The rest of a long native ``wait``."""
        condition = self._condition(n)
        try:
            wait_while_open(self._group, condition, self._check_open, timeout - waited)
        except WaitTimeout:
            raise condition.expired(self._read(), timeout) from None

    def _condition(self, n: int) -> Condition:
        self._check_open()
        return Condition(self._own, "geq", checks.count(n, "a flag's count"), self._label)

    def _read(self) -> int:
        return self._group.transport.read(self._own)

    def _open_value(self) -> int:
        if address := self._own_address:
            seen = core.load(address)
        else:
            seen = 0 if self._closed_because else self._read()
        if self._closed_because:  # After the reading, which may else be of the slot's next flag.
            self._check_open()
        return seen

    def _holds(self, condition: Condition) -> bool:
        return self._open_value() >= condition.value

    def _counter_on(self, rank: int) -> Counter:
        self._check_open()
        if rank not in self._ranks:
            raise ValueError(f"{self._label} is on rank {self._own.rank} alone, not on rank {rank}")
        return Counter(rank, self._slot_on(rank))

    def _slot_on(self, rank: int) -> int:
        return self._slots if isinstance(self._slots, int) else self._slots[rank]

    def _leave(self) -> None:
        super()._leave()
        revoke(self._group, self._label, self._has_counter)

    def _has_counter(self, place: object) -> bool:
        if not isinstance(place, Counter) or place.rank not in self._ranks:
            return False
        return place.slot == self._slot_on(place.rank)

    def _shut(self, because: str) -> None:
        self._table_address = 0
        super()._shut(because)

    def _free(self) -> None:
        self._group.transport.free_counter(self._own)

    def __repr__(self) -> str:
        state = "closed"
        if not self._closed_because:
            with contextlib.suppress(Exception):
                state = f"value {self._read()}"
        return f"<rmacore.Flag: {self._label} on rank {self._group.rank}, {state}>"


def make_flag(group: Group, name: str | None) -> Flag:
    taken = []

    def take(own: Round) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a flag's name must be a string or None, not {name!r}")
        new = shortcut(group.transport, "_new_shared_counter") or group.transport.new_counter
        taken.append(new("a flag" if name is None else f"flag {name!r}"))
        own.hints["the slot"] = taken[0].slot

    try:
        _, team = group.agree("flag()", take)
    except Exception:
        if taken and not group.closed_because:
            group.transport.free_counter(taken[0])
        raise
    slot = taken[0].slot
    slots = group.gather(slot) if "the slot" in team.differing else slot
    return Flag(group, name, slots, private=False)


def make_private_flag(group: Group) -> Flag:
    group.check_open()
    counter = group.transport.new_counter("a private flag")
    return Flag(group, None, counter.slot, private=True)


def counter_of(
    group: Group, flag: object, rank: int, what: str, stream: object = None
) -> Counter | None:
    """The counter on ``rank`` that a ``flag=`` or ``local_flag=`` means.

    An id may go stale while its operation is queued, so ``stream`` checks it again in its turn.
    """
    if flag is None:
        return None
    if isinstance(flag, Flag):
        if flag._group is not group:
            raise ValueError(f"{what} belongs to another team than the region")
        return flag._counter_on(rank)
    try:
        number = checks.integer(flag, what)
    except TypeError:
        raise TypeError(
            f"{what} must be a Flag, a private flag's id or None, not {flag!r}"
        ) from None
    if not number:
        return None
    rest, slot = divmod(number, _SLOTS)
    rest, owner = divmod(rest, _RANKS)
    if rest // _GENERATIONS != _tag(group) or owner >= group.size:
        raise ValueError(f"{what}={number} is not the id of a private flag of this team")
    if owner != rank:
        raise ValueError(f"{what}={number} is a private flag of rank {owner}, not of rank {rank}")
    counter = Counter(rank, slot)
    generation = group.transport.generation(counter)
    if _make_id(group, counter, generation) != number:
        raise _stale(what, number, rank)
    if stream is not None:
        expect_generation(group, stream, counter, generation, _stale(what, number, rank))
    return counter


def _stale(what: str, number: int, rank: int) -> StaleFlag:
    return StaleFlag(f"{what}={number} is stale: rank {rank} has closed that private flag")


def _tag(group: Group) -> int:
    return 1 + group.tag % (_TAGS - 1)


def _make_id(group: Group, counter: Counter, generation: int) -> int:
    generation %= _GENERATIONS
    return (
        (_tag(group) * _GENERATIONS + generation) * _RANKS + counter.rank
    ) * _SLOTS + counter.slot


Pairs = Iterable[tuple[Flag, int]]


def wait_all(pairs: Pairs, *, timeout: float | None = None) -> None:
    """Waits until ``flag.value >= n`` for every ``(flag, n)``. It consumes nothing."""
    if waits := _Waits(pairs, timeout):
        waits.until(all, "all")


def wait_any(pairs: Pairs, *, timeout: float | None = None) -> int:
    """Waits until one ``(flag, n)`` is reached, and returns the lowest index of those that are."""
    return wait_some(pairs, timeout=timeout)[0]


def wait_some(pairs: Pairs, *, timeout: float | None = None) -> list[int]:
    """Waits until one ``(flag, n)`` is reached, and returns the indices of all that are."""
    waits = _Waits(pairs, timeout)
    if not waits:
        raise ValueError("there is nothing to wait for: give at least one (flag, n) pair")
    return [index for index, reached in enumerate(waits.until(any, "any")) if reached]


class _Waits(list[tuple[Flag, Condition]]):
    def __init__(self, pairs: Pairs, timeout: float | None) -> None:
        for pair in pairs:
            if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], Flag)):
                raise TypeError(f"expected (flag, n) pairs, not {pair!r}")
            self.append((pair[0], pair[0]._condition(pair[1])))
        self._groups = list(dict.fromkeys(flag._group for flag, _ in self))
        default = min((group.timeout for group in self._groups), default=0)
        self._timeout = checks.timeout(timeout, default)
        self._mode = ""

    def until(self, enough: Callable[[list[bool]], bool], mode: str) -> list[bool]:
        self._mode = mode
        first, *others = self._groups

        def ready() -> bool:
            if enough(self._reached()):
                return True
            for group in others:
                group.transport.progress(0)
            return False

        if not first.transport.block(ready, self._timeout, self):
            values = ", ".join(str(flag._read()) for flag, _ in self)
            raise WaitTimeout(
                f"rank {first.rank} waited {self._timeout:g} s for {self}: the values are {values}"
            )
        return self._reached()

    def _awaited_ranks(self) -> Iterable[int]:
        """None in particular: any rank may raise a flag."""
        return ()

    def _reached(self) -> list[bool]:
        return [flag._holds(condition) for flag, condition in self]

    def __str__(self) -> str:
        return f"{self._mode} of: {', '.join(str(condition) for _, condition in self)}"
