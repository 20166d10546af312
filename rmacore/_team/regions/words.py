"""Values to synchronise on: the operations on a region of one ``uint64``."""

from __future__ import annotations

import contextlib
from typing import Any, Literal

from rmacore._errors import PeerError, checks
from rmacore._team.group import Group
from rmacore._team.regions.atomics import integers
from rmacore._team.regions.view import View
from rmacore._team.streams import operations, wait_while_open
from rmacore.api import Condition, Word

_ALL_ONES = 2**64 - 1


class WordOperations(View):
    __slots__ = ()

    def write_value(self, v: int, *, stream: Any = None) -> None:
        """Stores ``v`` in one ``uint64`` of any rank, after what was sent to that rank before.

        Without ``stream``, a write to this rank is visible on return.
        """
        group, word = self._value_word("write_value")
        operations(group, stream).write_value(word, checks.integer_within(v, "v", 0, _ALL_ONES))

    def read_value(self) -> int:
        """The content of one ``uint64``, with all that its writer sent before it."""
        group, word = self._value_word("read_value")
        with contextlib.suppress(PeerError):
            group.transport.serve()
        return group.transport.read(word)

    def wait_value(
        self,
        v: int,
        cmp: Literal["geq", "eq", "and", "nor"] = "geq",
        *,
        timeout: float | None = None,
        stream: Any = None,
    ) -> None:
        """Waits until one ``uint64`` of this rank compares with ``v``.

        ``geq`` is cyclic: the difference, read as signed, is not negative. ``and`` needs a bit
        set in both, and ``nor`` one clear in both. Raises ``WaitTimeout`` or ``PeerError``.
        """
        group, word = self._value_word("wait_value", own=True)
        value = checks.integer_within(v, "v", 0, _ALL_ONES)
        if cmp not in ("geq", "eq", "and", "nor"):
            raise ValueError(f"cmp must be 'geq', 'eq', 'and' or 'nor', not {cmp!r}")
        if (cmp, value) in (("and", 0), ("nor", _ALL_ONES)):
            raise ValueError(f"no content of a word satisfies {cmp!r} with {value:#x}")
        limit = checks.timeout(timeout, group.timeout)
        name = f"the word at byte {word.offset} of {self._storage.name}"
        condition = Condition(word, cmp, value, name)
        if stream is None:
            wait_while_open(group, condition, self._storage.check_open, limit)
        else:
            operations(group, stream).wait(condition, limit)

    @property
    def address(self) -> int:
        """The address of one ``uint64`` of this rank, for a kernel that includes ``rmacore.h``."""
        group, word = self._value_word("address", own=True)
        group.monitor.has_lent_addresses = True
        return word.segment.address + word.offset

    def _value_word(self, call: str, own: bool = False) -> tuple[Group, Word]:
        self._storage.check_open()
        cache = self._cache()
        if call not in cache:
            group, place = integers(self, call, ("uint64",))
            if place.nbytes != 8:
                shape = self._selection().shape
                raise ValueError(f"{call} needs a region of one element, not of shape {shape}")
            if own and place.rank != group.rank:
                raise ValueError(
                    f"{call} is for a word of this rank, {group.rank}, not of {place.rank}"
                )
            cache[call] = group, Word(place.segment, place.rank, place.form.low)
        return cache[call]  # type: ignore[no-any-return]
