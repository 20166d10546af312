"""The operations on a region of one integer: atomics, and values to synchronise on."""

from __future__ import annotations

import contextlib
from typing import Any, Literal

from rmacore._errors import PeerError, checks
from rmacore._team.group import Group
from rmacore._team.regions.operands import Located
from rmacore._team.streams import operations
from rmacore.api import Condition, Word

_ALL_ONES = 2**64 - 1


class WordOperations(Located):
    __slots__ = ()

    def fetch_add(self, n: int) -> int:
        """Adds ``n`` to one aligned 32- or 64-bit integer, atomically, and returns the old value.

        It is complete at the target on return. The sum wraps.
        """
        return self._fetch("fetch_add", "add", n, 0)

    def compare_swap(self, expected: int, new: int) -> int:
        """Stores ``new`` if the integer is ``expected``, atomically, and returns the old value."""
        return self._fetch("compare_swap", "cas", new, expected)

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
        name = f"the word at byte {word.offset} of {self._port.name}"
        operations(group, stream).wait(Condition(word, cmp, value, name), limit)

    @property
    def address(self) -> int:
        """The address of one ``uint64`` of this rank, for a kernel that includes ``rmacore.h``."""
        _, word = self._value_word("address", own=True)
        return word.segment.address + word.offset

    def _fetch(self, call: str, op: Literal["add", "cas"], operand: int, expected: int) -> int:
        group, word = self._word(call, ("int32", "uint32", "int64", "uint64"))
        dtype = self._selection().dtype
        modulus = 1 << 8 * dtype.itemsize
        greatest = (modulus // 2 if dtype.kind == "i" else modulus) - 1
        # An unsigned count may be decremented.
        least = -modulus // 2 if op == "add" or dtype.kind == "i" else 0
        operand = checks.integer_within(operand, "the operand", least, greatest) % modulus
        expected = checks.integer_within(expected, "expected", least, greatest) % modulus
        old = group.transport.fetch(word, dtype.itemsize, op, operand, expected)
        return old - modulus if old > greatest else old

    def _value_word(self, call: str, own: bool = False) -> tuple[Group, Word]:
        group, word = self._word(call, ("uint64",))
        if own and word.rank != group.rank:
            raise ValueError(f"{call} is for a word of this rank, {group.rank}, not of {word.rank}")
        return group, word

    def _word(self, call: str, dtypes: tuple[str, ...]) -> tuple[Group, Word]:
        port, selection = self._port, self._selection()
        port.check_open()
        if call in selection.checked:
            return selection.checked[call]  # type: ignore[no-any-return]
        if port.group is None:
            raise TypeError(f"{call} is for a region of a window, not of the application's array")
        if not any(selection.dtype == name for name in dtypes):
            wanted = dtypes[0] if len(dtypes) == 1 else "a 32- or 64-bit integer"
            raise TypeError(f"{call} needs {wanted}, not dtype {selection.dtype}")
        form, width = selection.form, selection.dtype.itemsize
        if form.nbytes != width:
            raise ValueError(
                f"{call} needs a region of one element, not of shape {selection.shape}"
            )
        if form.low % width:
            raise ValueError(
                f"misaligned: {call} needs its element on a multiple of {width} bytes, and this "
                f"one is at byte {form.low}"
            )
        found = port.group, Word(port.remote(form).segment, port.rank, form.low)
        selection.checked[call] = found
        return found
