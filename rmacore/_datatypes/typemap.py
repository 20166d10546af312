"""MPI's type maps, and the arithmetic of their bounds, without ever listing their entries."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rmacore._datatypes.elements import DType, alignment, element_form
from rmacore._datatypes.signature import Signature
from rmacore._memory.forms import EMPTY, Form, Int64s, Runs, Stride

MAX_DEPTH = 64
"""How deeply datatypes may be nested."""
# The limit on sizes and offsets. The sum of two numbers below it cannot wrap.
_REACH = 2**62
# The limit on a form's size when it is written out for copying, counted in listed offsets. Structs
# that share members double at each level. A part is a Python object, and counts as many offsets.
_MAX_COST = 2**26
_PART_COST = 512


class Typemap(NamedTuple):
    """Bytes, their basic types, and the bounds that place one copy after another."""

    form: Form = EMPTY
    signature: Signature = Signature()
    lb: int = 0
    ub: int = 0
    sticky: bool = False
    """The bounds were set by ``resized``. They override those of neighbours, and get no padding."""
    alignment: int = 1
    padding: int = 0
    """What was added to ``ub`` to align the next copy."""

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(dtype: DType) -> Typemap:
        """One element."""
        form, signature = element_form(dtype), Signature.of(dtype)
        return Typemap(form, signature, 0, dtype.itemsize, False, alignment(dtype))

    @property
    def extent(self) -> int:
        return self.ub - self.lb

    def resized(self, lb: int, extent: int) -> Typemap:
        _check_reach(lb, extent, lb + extent)
        return self._replace(lb=lb, ub=lb + extent, sticky=True, padding=0)

    def shifted(self, distance: int) -> Typemap:
        return self._copies(self.form.shifted(distance), 1, distance, distance)

    def repeated(self, times: int, step: int) -> Typemap:
        """``times`` copies, ``step`` bytes apart."""
        reach = (times - 1) * step
        return self._copies(self.form.repeated(times, step), times, min(reach, 0), max(reach, 0))

    def in_blocks(self, lengths: Int64s, displacements: Int64s, unit: int) -> Typemap:
        """Blocks of consecutive copies, each at its displacement, counted in ``unit`` bytes."""
        lengths, displacements = lengths[lengths > 0], displacements[lengths > 0]
        if not lengths.size:
            return Typemap()
        longest, extent = int(lengths.max()), self.extent
        _check_reach(int(displacements.min()) * unit, int(displacements.max()) * unit)
        _check_reach(longest * extent)
        starts = displacements * unit
        lasts = starts + (lengths - 1) * extent
        least, most = int(min(starts.min(), lasts.min())), int(max(starts.max(), lasts.max()))
        total = int(lengths.sum() if longest * lengths.size < _REACH else sum(lengths.tolist()))
        _check_reach(least, most, total * self.form.nbytes)
        return self._copies(_blocks(self.form, extent, lengths, starts, total), total, least, most)

    def _copies(self, form: Form, count: int, least: int, most: int) -> Typemap:
        """``count`` copies, whose origins range from ``least`` to ``most``."""
        if not count or not (self.sticky or self.extent):
            return Typemap()
        signature = self.signature.repeated(count)
        lb, ub = self.lb + least, self.ub - self.padding + most
        return _padded(Typemap(form, signature, lb, ub, self.sticky, self.alignment))


def joined(placed: Sequence[tuple[Typemap, int]]) -> Typemap:
    """The members of a struct, each with its displacement.

    As in C, MPICH and Open MPI, a member takes up its padding, and an empty one its place.
    """
    members = [member for member, _ in placed]
    sticky = any(member.sticky for member in members)
    if not sticky and not any(member.extent for member in members):
        return Typemap()
    form = Form.joined(member.form.shifted(at) for member, at in placed)
    if isinstance(form.body, list):
        _check_cost(_cost(form, {}))
    signature = sum((member.signature for member in members), Signature())
    lb = min(member.lb + at for member, at in placed if member.sticky == sticky)
    ub = max(member.ub + at for member, at in placed if member.sticky == sticky)
    strictest = max(member.alignment for member in members)
    return _padded(Typemap(form, signature, lb, ub, sticky, strictest))


def _padded(typemap: Typemap) -> Typemap:
    if not typemap.sticky:
        padding = -typemap.extent % typemap.alignment
        typemap = typemap._replace(ub=typemap.ub + padding, padding=padding)
    _check_reach(typemap.lb, typemap.ub, typemap.extent)
    return typemap


def _blocks(form: Form, extent: int, lengths: Int64s, starts: Int64s, total: int) -> Form:
    if not form.nbytes:
        return EMPTY
    if lengths.min() == lengths.max():
        return form.repeated(int(lengths[0]), extent).placed(starts)
    if form.is_run and form.nbytes == extent:
        return Form.from_runs(starts, lengths * extent).shifted(form.offset)
    # Uneven blocks with gaps: list every copy or, if the blocks are long, make each a part.
    cost_of_parts = lengths.size * (_PART_COST + _cost(form, {}))
    _check_cost(min(total, cost_of_parts))
    if cost_of_parts < total:
        blocks = zip(lengths.tolist(), starts.tolist(), strict=True)
        return Form.joined(form.repeated(length, extent).shifted(at) for length, at in blocks)
    within = np.arange(total) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return form.placed(np.repeat(starts, lengths) + within * extent)


def _cost(form: Form, known: dict[int, int]) -> int:
    cost = sum(loop.size for loop in form.loops if not isinstance(loop, Stride))
    body = form.body
    if isinstance(body, int):
        return cost
    if isinstance(body, Runs):
        return cost + 2 * body.offsets.size
    if id(body) not in known:
        known[id(body)] = sum(_PART_COST + _cost(part, known) for part in body)
    return cost + known[id(body)]


def _check_cost(cost: int) -> None:
    if cost > _MAX_COST:
        raise ValueError(
            "this datatype is too intricate: with its members spelt out, it passes the limit of "
            f"{_MAX_COST // _PART_COST:,} unlike parts or {_MAX_COST:,} listed offsets"
        )


def _check_reach(*amounts: int) -> None:
    for amount in amounts:
        if abs(amount) >= _REACH:
            raise ValueError(
                f"64-bit overflow: a datatype's sizes and offsets must be below 2**62 bytes, "
                f"and this one has {amount}"
            )
