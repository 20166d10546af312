"""Turns transfers into launches of the copy, reduce, cast and fetch kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rmacore import api
from rmacore.toolkit._memory import Cast, cast_of, element_offsets, stored
from rmacore_device._gpu import Launch
from rmacore_device._tiling import arranged, width

INLINE_WORDS = 48
TRANSFER_WORDS = 9
_THREADS = 256
_TILE = 4 * _THREADS
_OPS = ("sum", "min", "max", "prod", "and", "or", "xor", "divide")
_TYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "timedelta64"),
)
# A reduction with more repeats of one target than this is left to a single thread.
_MOST_PASSES = 64


class GpuTransfer(NamedTuple):
    """A copy, a cast or a reduction between two places that the GPU can reach."""

    source: api.Local
    target: api.Local
    reduction: api.Reduction | None = None
    serial: bool = False
    """Whether one thread does it all, in order."""

    @property
    def cast(self) -> Cast | None:
        return cast_of(self.source, self.target)

    @property
    def is_copy(self) -> bool:
        return not (self.reduction or self.cast)


def element(reduction: api.Reduction) -> np.dtype[np.generic]:
    """The type that the kernel reduces. Raises ``TypeError`` if it has none."""
    dtype = reduction.dtype
    if dtype.kind == "c" and reduction.op == "sum":
        dtype = np.empty(0, dtype).real.dtype
    if _name(dtype) not in _TYPES or not dtype.isnative:
        raise TypeError(
            f"the GPU cannot take the {reduction.op} of {reduction.dtype}: it reduces booleans, "
            "timedeltas, and numbers whose parts have up to 64 bits, in native byte order"
        )
    return dtype


def _name(dtype: np.dtype[np.generic]) -> str:
    return "timedelta64" if dtype.kind == "m" else dtype.name


def parts(transfer: GpuTransfer) -> list[GpuTransfer]:
    """The transfer, in the shape in which the GPU does it best."""
    if transfer.reduction:
        # An element that no atomic can update must not meet its repeats in other threads.
        return (
            list(repeatable(transfer)) if element(transfer.reduction).itemsize > 8 else [transfer]
        )
    if transfer.cast:
        return [transfer]
    return [GpuTransfer(*pair) for pair in arranged(transfer.source, transfer.target)]


def single(transfer: GpuTransfer, code_at: Callable[[api.Form], int], table_at: int = 0) -> Launch:
    """A launch of one transfer. ``code_at`` says where a code too long to go along is.

    A cast's table is at ``table_at``.
    """
    codes = [side.form.code for side in transfer[:2]]
    places = [
        code_at(side.form) if code.size > INLINE_WORDS else 0
        for side, code in zip(transfer[:2], codes, strict=True)
    ]
    after = []
    if reduction := transfer.reduction:
        dtype = element(reduction)
        kernel, unit, tile = "reduce", dtype.itemsize, _THREADS
        # Threads may meet in a repeated target, even if no other rank does.
        atomic = reduction._is_atomic or not _nested(transfer.target.form)
        words = [_OPS.index(reduction.op), _TYPES.index(_name(dtype)), int(atomic)]
    elif cast := transfer.cast:
        kernel, unit, tile = "cast", cast.source.itemsize, _THREADS
        transfer = GpuTransfer(stored(transfer.source), stored(transfer.target))
        words = [0, 0, 0]
        after = [cast.method, cast.first, unit, cast.target.itemsize, table_at]
    else:
        kernel, unit, tile = "copy", width(transfer.source, transfer.target), _TILE
        words = [0, 0, 0]
    words += _words(transfer, places, unit, 0)
    for place, code in zip(places, codes, strict=True):
        inline = [] if place else code.tolist()
        words += inline + [0] * (INLINE_WORDS - len(inline))
    words += after
    if transfer.serial:
        return Launch(kernel, words)
    return Launch(kernel, words, -(-transfer.source.nbytes // (unit * tile)), _THREADS)


def chains(target: api.Local, width: int) -> NDArray[np.int64] | None:
    """The ``links`` of _fetch.cuh; None if no element is repeated."""
    if _nested(target.form):
        return None
    offsets = element_offsets(target, width)
    order = np.argsort(offsets, kind="stable")
    repeats = offsets[order[1:]] == offsets[order[:-1]]
    following = np.full(order.size, -1)
    following[order[:-1][repeats]] = order[1:][repeats]
    return np.r_[order[np.r_[True, ~repeats]], following] if repeats.any() else None


def fetch(
    target: api.Local,
    width: int,
    change: int,
    operands: Sequence[api.Local | None],
    code_at: Callable[[api.Form], int],
) -> Launch:
    """A launch of atomics. ``operands`` are its ``values``, ``expected`` and ``links``."""
    count, links, code = target.nbytes // width, operands[-1], target.form.code
    if links:
        count = links.nbytes // 8 - count
    words = [change, width, count]
    words += [run.address + run.form.offset + run.start if run else 0 for run in operands]
    place = code_at(target.form) if code.size > INLINE_WORDS else 0
    words += [target.address, place, target.start, *([] if place else code.tolist())]
    return Launch("fetch", words, -(-count // _THREADS), _THREADS)


def batch(
    copies: Sequence[GpuTransfer], codes: Mapping[api.Form, int], table_at: int
) -> tuple[Launch, list[int]]:
    """One launch of independent copies, and the table that it will look for at ``table_at``."""
    table: list[int] = []
    tiles = 0
    for copy in copies:
        unit = width(copy.source, copy.target)
        table += _words(copy, [codes[copy.source.form], codes[copy.target.form]], unit, tiles)
        tiles += -(-copy.source.nbytes // (unit * _TILE))
    return Launch("copy_batch", [table_at, len(copies), tiles], tiles, _THREADS), table


def _words(transfer: GpuTransfer, codes: Sequence[int], unit: int, first_tile: int) -> list[int]:
    source, target = transfer.source, transfer.target
    return [
        *(source.address, codes[0], source.start),
        *(target.address, codes[1], target.start),
        *(source.nbytes // unit, unit, first_tile),
    ]


def repeatable(transfer: GpuTransfer) -> Iterator[GpuTransfer]:
    """A reduction as passes that give the same bits on every run.

    Threads add in any order, which matters where floats meet in one target. Pass ``n`` has the
    ``n``-th arrival of each target.
    """
    assert transfer.reduction
    dtype = transfer.reduction.dtype
    rounds = dtype.kind not in "bium" and transfer.reduction.op in ("sum", "prod")
    if not rounds or transfer.serial or _nested(transfer.target.form):
        yield transfer
        return
    targets = element_offsets(transfer.target, dtype.itemsize)
    order = np.argsort(targets, kind="stable")
    ranked = targets[order]
    arrival = np.arange(ranked.size) - np.searchsorted(ranked, ranked)
    passes = int(arrival.max()) + 1
    if passes == 1 or passes > _MOST_PASSES:
        yield transfer._replace(serial=passes > 1)
        return
    sources = element_offsets(transfer.source, dtype.itemsize)
    for number in range(passes):
        chosen = order[arrival == number]
        source, target = (
            replace(side, form=api.Form.run(dtype.itemsize).placed(at[chosen]), start=0, nbytes=-1)
            for side, at in ((transfer.source, sources), (transfer.target, targets))
        )
        yield GpuTransfer(source, target, transfer.reduction)


def _nested(form: api.Form) -> bool:
    """Whether the strides alone show that no byte comes twice."""
    if not (form.is_regular and isinstance(reach := form.body, int)):
        return False
    strides = [(abs(loop.step), loop.times) for loop in form.loops if isinstance(loop, api.Stride)]
    for step, times in sorted(strides):
        if step < reach:
            return False
        reach += step * (times - 1)
    return True
