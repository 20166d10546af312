"""The normal form: where a sequence of bytes lies, relative to some base address.

NumPy indices and datatypes both reduce to it, and every copy engine reads it. It is a nest of
loops around a body. A loop is a ``Stride`` or, where the data is irregular, an array of offsets.
The body is one run of bytes, a list of uneven runs, or several forms one after another.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Int64s: TypeAlias = NDArray[np.int64]

# The node kinds of ``Form.code``; _native/engine/form.h has the same.
_RUN, _STRIDE, _OFFSETS, _RUNS, _PARTS = range(5)
# Half of the 64-bit range, so that the sum of two offsets cannot wrap in C.
_LIMIT = 2**62
# Joining lists the runs of parts that have this many at most: a flat list is walked faster.
_FEW_RUNS = 16


class Stride(NamedTuple):
    """A regular loop: ``times`` repeats, ``step`` bytes apart."""

    times: int
    step: int


class Runs(NamedTuple):
    """Runs of bytes of different lengths, none of them empty."""

    offsets: Int64s
    lengths: Int64s


Loop: TypeAlias = Stride | Int64s
Body: TypeAlias = "int | Runs | list[Form]"


class Form:
    """An immutable sequence of byte offsets, with adjacent runs merged and strides found.

    Build one with the class methods and the methods that return a form. They raise
    ``ValueError`` if a size or an offset would overflow 64 bits.

    Attributes:
        offset: added to every offset.
        loops: outermost first.
        body: a run's length, ``Runs``, or a list of forms.
        nbytes: the length of the sequence.
        low, high: the least offset, and one past the greatest; both 0 if empty.
    """

    __slots__ = ("__weakref__", "_code", "body", "high", "loops", "low", "nbytes", "offset")

    def __init__(
        self, offset: int, loops: tuple[Loop, ...], body: Body, nbytes: int, low: int, high: int
    ) -> None:
        if max(nbytes, -low, high, abs(offset), high - low) > _LIMIT:
            raise ValueError(
                f"64-bit overflow: {nbytes} bytes at offsets {low} to {high} cannot be addressed"
            )
        self.offset = offset
        self.loops = loops
        self.body = body
        self.nbytes = nbytes
        self.low = low
        self.high = high
        self._code: Int64s | None = None

    @classmethod
    def run(cls, nbytes: int, offset: int = 0) -> Form:
        """``nbytes`` adjacent bytes."""
        return cls(offset, (), nbytes, nbytes, offset, offset + nbytes) if nbytes else EMPTY

    @classmethod
    def strided(
        cls, shape: Sequence[int], strides: Sequence[int], itemsize: int, offset: int = 0
    ) -> Form:
        """The elements of a strided array, in row-major order."""
        form = cls.run(itemsize, offset)
        for times, step in zip(reversed(shape), reversed(strides), strict=True):
            form = form.repeated(times, step)
        return form

    @classmethod
    def from_runs(cls, offsets: ArrayLike, lengths: ArrayLike) -> Form:
        """Runs of bytes, in the order given."""
        starts, sizes = np.asarray(offsets, np.int64), np.asarray(lengths, np.int64)
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if not starts.size:
            return EMPTY
        if sizes.min() == sizes.max():
            return cls.run(int(sizes[0])).placed(starts)
        # In floating point, since the exact sums are what may have wrapped.
        if max(sizes.sum(dtype=float), np.abs(starts.astype(float)).max()) > _LIMIT:
            raise ValueError("64-bit overflow in the lengths or offsets of a list of runs")
        firsts = np.flatnonzero(np.r_[True, starts[1:] != starts[:-1] + sizes[:-1]])
        starts, sizes = starts[firsts], np.add.reduceat(sizes, firsts)
        if sizes.min() == sizes.max():
            return cls.run(int(sizes[0])).placed(starts)
        low, high = int(starts.min()), int((starts + sizes).max())
        return cls(0, (), Runs(starts, sizes), int(sizes.sum()), low, high)

    @classmethod
    def joined(cls, forms: Iterable[Form]) -> Form:
        """The forms one after another."""
        parts = [form for form in forms if form.nbytes]
        if len(parts) <= 1:
            return parts[0] if parts else EMPTY
        first = parts[0]
        if all(first.differs_only_by_offset(part) for part in parts[1:]):
            return first.placed([part.offset - first.offset for part in parts])
        if all(part.run_count <= _FEW_RUNS for part in parts):
            offsets, lengths = zip(*(part.runs() for part in parts), strict=True)
            return cls.from_runs(np.concatenate(offsets), np.concatenate(lengths))
        nbytes = sum(part.nbytes for part in parts)
        low, high = min(part.low for part in parts), max(part.high for part in parts)
        return cls(0, (), parts, nbytes, low, high)

    def shifted(self, distance: int) -> Form:
        """The same form, ``distance`` bytes on."""
        if not distance or not self.nbytes:
            return self
        low, high = self.low + distance, self.high + distance
        return Form(self.offset + distance, self.loops, self.body, self.nbytes, low, high)

    def repeated(self, times: int, step: int) -> Form:
        """This form ``times`` times, ``step`` bytes apart, in constant time."""
        if times == 1:
            return self
        if not times or not self.nbytes:
            return EMPTY
        loops, body = self.loops, self.body
        if not loops and isinstance(body, int) and step == body:
            body *= times
        elif loops and isinstance(outer := loops[0], Stride) and step == outer.times * outer.step:
            loops = (Stride(times * outer.times, outer.step), *loops[1:])
        else:
            loops = (Stride(times, step), *loops)
        reach = (times - 1) * step
        low, high = self.low + min(reach, 0), self.high + max(reach, 0)
        return Form(self.offset, loops, body, self.nbytes * times, low, high)

    def placed(self, offsets: ArrayLike) -> Form:
        """This form once at each of ``offsets``, which are copied."""
        places = np.asarray(offsets, np.int64).reshape(-1)
        if not places.size or not self.nbytes:
            return EMPTY
        low, high = self.low + int(places.min()), self.high + int(places.max())
        nbytes = self.nbytes * places.size
        # Checked before any difference of offsets is taken.
        Form(0, (), 0, nbytes, low, high)
        form = self
        while places.size > 1 and (inner := _inner_stride(places)):
            form, places = form.repeated(*inner), places[:: inner.times]
        if places.size == 1:
            return form.shifted(int(places[0]))
        if not form.loops and isinstance(form.body, int):
            firsts = np.flatnonzero(np.r_[True, np.diff(places) != form.body])
            # Even runs are copied faster than uneven ones, so merge only if many go.
            if 4 * firsts.size <= places.size:
                lengths = np.diff(firsts, append=places.size) * form.body
                return Form.from_runs(places[firsts] + form.offset, lengths)
        return Form(form.offset, (places.copy(), *form.loops), form.body, nbytes, low, high)

    @property
    def is_run(self) -> bool:
        """Whether the bytes are adjacent and in order, from ``offset``."""
        return not self.loops and isinstance(self.body, int)

    @property
    def is_regular(self) -> bool:
        """Whether strides alone describe it."""
        return isinstance(self.body, int) and all(isinstance(loop, Stride) for loop in self.loops)

    @property
    def run_count(self) -> int:
        """How many runs ``runs()`` would list."""
        body = self.body
        if isinstance(body, int):
            return self.nbytes // body if body else 0
        if isinstance(body, Runs):
            count = body.offsets.size
        else:
            count = sum(part.run_count for part in body)
        for loop in self.loops:
            count *= _times(loop)
        return count

    def runs(self) -> Runs:
        """Every run, in order. It expands the form: ``toolkit.runs`` goes piece by piece."""
        body = self.body
        if isinstance(body, int):
            offsets, lengths = np.zeros(int(body > 0), np.int64), np.array([body], np.int64)
        elif isinstance(body, Runs):
            offsets, lengths = body
        else:
            offsets, lengths = map(np.concatenate, zip(*(p.runs() for p in body), strict=True))
        for loop in reversed(self.loops):
            places = np.arange(loop.times) * loop.step if isinstance(loop, Stride) else loop
            offsets = np.add.outer(places, offsets).reshape(-1)
        return Runs(offsets + self.offset, np.tile(lengths, offsets.size // lengths.size))

    def differs_only_by_offset(self, other: Form) -> bool:
        """Whether ``other`` is this form, shifted. It may miss one that was built otherwise."""
        return (
            self.nbytes == other.nbytes
            and len(self.loops) == len(other.loops)
            and all(map(_same, (self.body, *self.loops), (other.body, *other.loops)))
        )

    @property
    def code(self) -> Int64s:
        """The form as 64-bit words, for C, CUDA and the wire.

        Word 0 is ``offset`` and a node starts at word 1. Each node begins with its kind and
        the number of bytes under it:

        - ``0, nbytes``: a run.
        - ``1, nbytes, n, step``: a stride. The node to repeat comes next.
        - ``2, nbytes, n, offsets[n]``: a list of offsets. The node to repeat comes next.
        - ``3, nbytes, n, offsets[n], ends[n]``: uneven runs. ``ends`` sums their lengths.
        - ``4, nbytes, n, offsets[n], ends[n], nodes[n]``: parts. ``nodes`` are their places,
          counted from this node's first word.
        """
        if self._code is None and self.is_regular:
            # The same words, without the general way's cost to a plan of thousands of forms.
            words, nbytes = [self.offset], self.nbytes
            for times, step in self.loops:
                words += _STRIDE, nbytes, times, step
                nbytes //= times
            self._code = np.array([*words, _RUN, nbytes], np.int64)
            self._code.setflags(write=False)
        if self._code is None:
            pieces: list[Any] = [[self.offset]]
            self._encode(pieces)
            code = np.concatenate(pieces, dtype=np.int64)
            code.flags.writeable = False
            self.loops = _as_views_of(code, self.loops)
            self._code = code
        return self._code

    def _encode(self, pieces: list[Any]) -> int:
        """Appends this form's nodes, and returns their number of words."""
        own: list[Any] = []
        nbytes, body = self.nbytes, self.body
        for loop in self.loops:
            if isinstance(loop, Stride):
                own.append([_STRIDE, nbytes, *loop])
            else:
                own += [[_OFFSETS, nbytes, loop.size], loop]
            nbytes //= _times(loop)
        if isinstance(body, int):
            own.append([_RUN, nbytes])
        elif isinstance(body, Runs):
            own += [[_RUNS, nbytes, body.offsets.size], body.offsets, np.cumsum(body.lengths)]
        else:
            nodes: list[int] = []
            ends = np.cumsum([part.nbytes for part in body])
            own += [[_PARTS, nbytes, len(body)], [part.offset for part in body], ends, nodes]
            place = 3 + 3 * len(body)
            for part in body:
                nodes.append(place)
                place += part._encode(own)
        pieces += own
        return sum(map(len, own))

    def __reduce__(self) -> tuple[Any, ...]:
        return Form, (self.offset, self.loops, self.body, self.nbytes, self.low, self.high)

    def __repr__(self) -> str:
        loops = "".join(
            f"{loop.times} x step {loop.step} of "
            if isinstance(loop, Stride)
            else f"{loop.size} offsets of "
            for loop in self.loops
        )
        if isinstance(self.body, int):
            body = f"{self.body} bytes"
        elif isinstance(self.body, Runs):
            body = f"{self.body.offsets.size} uneven runs"
        else:
            body = f"{len(self.body)} parts"
        return f"<Form: {loops}{body} at {self.offset}>"


EMPTY = Form(0, (), 0, 0, 0, 0)


def _times(loop: Loop) -> int:
    return loop.times if isinstance(loop, Stride) else loop.size


def _inner_stride(places: Int64s) -> Stride | None:
    """The stride that ``places`` follow in groups of one size, if there is one."""
    step = int(places[1] - places[0])
    # Most irregular lists are told by their head, without a pass over the rest.
    for head in (places[:64], places):
        breaks = np.flatnonzero(np.diff(head) != step) + 1
        if breaks.size:
            times = int(breaks[0])
            if places.size % times or (breaks % times).any():
                return None
    return Stride(int(breaks[0]) if breaks.size else places.size, step)


def _same(one: Loop | Body, other: Loop | Body) -> bool:
    if one is other:
        return True
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, Runs) and isinstance(other, Runs):
        return all(map(np.array_equal, one, other))
    return isinstance(one, int | Stride) and type(one) is type(other) and one == other


def _as_views_of(code: Int64s, loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
    """The loops with their offsets taken from ``code``, so that those are stored once."""
    views: list[Loop] = []
    place = 1
    for loop in loops:
        words = 1 if isinstance(loop, Stride) else loop.size
        views.append(loop if isinstance(loop, Stride) else code[place + 3 : place + 3 + words])
        place += 3 + words
    return tuple(views)
