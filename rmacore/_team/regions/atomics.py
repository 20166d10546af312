"""The atomics that return old values, in the cases that _native/binding/atomics.c declines."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from rmacore._errors import OutOfRange, checks
from rmacore._memory import overlap
from rmacore._team.group import Group
from rmacore._team.regions import extensions, operands
from rmacore._team.regions.scalars import converted
from rmacore._team.regions.view import View
from rmacore.api import Local, Remote, Word
from rmacore.toolkit._memory import FetchOp

_INTEGERS = "int32", "uint32", "int64", "uint64"


class AtomicOperations(View):
    __slots__ = ()

    def _fetch_add(self, n: Any) -> Any:
        return self._fetch("fetch_add", "add", n, 0)

    def _swap(self, new: Any) -> Any:
        return self._fetch("swap", "swap", new, 0)

    def _compare_swap(self, expected: Any, new: Any) -> Any:
        return self._fetch("compare_swap", "cas", new, expected)

    def _fetch(self, call: str, op: FetchOp, operand: Any, expected: Any) -> Any:
        self._storage.check_open()
        cache = self._cache()
        group, target = cache.get("fetch") or cache.setdefault(
            "fetch", integers(self, call, _INTEGERS)
        )
        transport, dtype = group.transport, self._selection().dtype
        operand = _checked(operand, "the operand", dtype, may_decrement=op == "add")
        expected = _checked(expected, "expected", dtype)
        width = dtype.itemsize
        if target.nbytes == width and type(operand) is type(expected) is int:
            word, modulus = Word(target.segment, target.rank, target.form.low), 256**width
            old = extensions.fetch(
                transport, word, width, op, operand % modulus, expected % modulus
            )
            return old - modulus if dtype.kind == "i" and old >= modulus // 2 else old
        wanted = self._packed(group, expected)[1] if op == "cas" else None
        result, values = self._packed(group, operand)
        if target.nbytes:
            extensions.fetch_elements(transport, target, width, op, values, wanted)
        return result

    def _packed(self, group: Group, operand: Any) -> tuple[Any, Local]:
        """A new array with the operand of each element, and its bytes."""
        selection = self._selection()
        source = operands.source_bytes(operand, selection)
        operands.check_reachable(group, source)
        array = group.transport.empty(selection.shape, selection.dtype)
        packed = operands.packed_bytes(array)
        group.transport.copy(source, packed)
        return array, packed


def integers(region: View, call: str, dtypes: tuple[str, ...]) -> tuple[Group, Remote]:
    """The team and the bytes of a region, which must be aligned integers in a window."""
    storage, selection = region._storage, region._resolved()
    if storage.group is None:
        raise TypeError(f"{call} is for a region of a window, not of the application's array")
    if selection.dtype not in dtypes:
        wanted = dtypes[0] if len(dtypes) == 1 else "a 32- or 64-bit integer"
        raise TypeError(f"{call} needs {wanted}, not dtype {selection.dtype}")
    form, width = selection.form, selection.dtype.itemsize
    if (overlap.grain_of(form) | form.offset) % width:
        raise ValueError(
            f"misaligned: {call} needs each element on a multiple of {width} bytes, and these "
            f"lie at bytes {form.low} to {form.high}"
        )
    return storage.group, storage.remote(form)


def _checked(operand: Any, what: str, dtype: np.dtype[Any], may_decrement: bool = False) -> Any:
    """A scalar as an ``int`` that fits the dtype. Anything else is left to the rules of a put.

    With ``may_decrement``, an unsigned dtype also takes the negative numbers of the signed one.
    """
    if isinstance(operand, list | tuple) and may_decrement and dtype.kind == "u":
        try:
            return converted(operand, dtype)
        except OutOfRange:
            return converted(operand, np.dtype(f"i{dtype.itemsize}")).view(dtype)
    if not _is_scalar(operand):
        return operand
    half = 256**dtype.itemsize // 2
    if dtype.kind == "i":
        return checks.integer_within(operand, what, -half, half - 1)
    return checks.integer_within(operand, what, -half * may_decrement, 2 * half - 1) % (2 * half)


def _is_scalar(operand: Any) -> bool:
    """Also true of a number of the wrong kind, and of an array that passes for an integer."""
    if operand is None or isinstance(operand, int | float | complex | str | np.generic):
        return True
    if type(operand) is not np.ndarray and isinstance(operand, np.ndarray):
        return False  # It may be masked.
    try:
        operator.index(operand)
    except TypeError:
        return False
    return True
