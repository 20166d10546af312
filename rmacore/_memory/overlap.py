"""Whether forms name the same byte: by their strides where that settles it, else byte by byte."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from rmacore._memory.arrays import Array
from rmacore._memory.forms import Form, Runs, Stride
from rmacore._native import core

# Marks are kept relative to this, so that no offset makes an address wrap.
_ANYWHERE = 1 << 62


class Buffer(Protocol):
    """What is read of an ``api.Local``."""

    form: Form
    address: int
    nbytes: int
    on_device: bool


@dataclass
class _BufferAnywhere:
    form: Form
    nbytes: int
    address: int = _ANYWHERE
    on_device: bool = False


def repeats(form: Form) -> bool:
    """Whether a form names a byte twice."""
    if form.nbytes > form.high - form.low:
        return True
    return not is_spread_out(form) and clash([], [_BufferAnywhere(form, form.nbytes)]) is not None


def may_overlap(one: Buffer, other: Buffer) -> bool:
    """By their bounds alone."""
    (low, high), (other_low, other_high) = _bounds(one), _bounds(other)
    return bool(one.nbytes and other.nbytes) and low < other_high and other_low < high


def clash(read: Sequence[Buffer], written: Sequence[Buffer], shared: bool = False) -> Buffer | None:
    """One that has a byte in common with one that is written, if any.

    With ``shared``, written ones may overlap each other, and themselves.
    """
    for cluster in _clusters([(side, False) for side in read] + [(side, True) for side in written]):
        readers = [side for side, writes in cluster if not writes]
        writers = [side for side, writes in cluster if writes]
        if not writers or (not readers and (shared or _is_lone_and_spread_out(writers))):
            continue
        low = min(_bounds(side)[0] for side, _ in cluster)
        high = max(_bounds(side)[1] for side, _ in cluster)
        grain = math.gcd(
            *(math.gcd(s.address - low + s.form.offset, grain_of(s.form)) for s, _ in cluster)
        )
        shift = (grain & -grain).bit_length() - 1
        bits = np.zeros(((high - low) >> shift) // 64 + 1, np.uint64)
        for side in writers:
            if core.meets_marks(
                side.address, side.form.code, 0, bits, low, shift, True, not shared
            ):
                return side
        for side in readers:
            if core.meets_marks(side.address, side.form.code, 0, bits, low, shift, False, True):
                return side
    return None


class _Footprint(NamedTuple):
    """Where an array's bytes may be, once offsets are taken modulo its longer strides."""

    low: int
    high: int
    number: int
    axes: list[tuple[int, int]]
    """The step and the length of those that are left, in ascending order."""


def interleaved_groups(arrays: Sequence[Array]) -> Iterator[list[int]]:
    """The numbers of the arrays, in ascending order, in groups outside which none shares a byte.

    Views that cut one array along any of its axes, as its columns do, are in no group.
    """
    pending: list[list[_Footprint]] = [[], []]
    for number, array in enumerate(arrays):
        if 0 not in array.shape:
            low, high, axes = array.address, array.address + array.dtype.itemsize, []
            for times, step in zip(array.shape, array.strides, strict=True):
                if times > 1:
                    axes.append((abs(step), times))
                    if step < 0:
                        low += step * (times - 1)
                    else:
                        high += step * (times - 1)
            pending[array.on_device].append(_Footprint(low, high, number, sorted(axes)))
    while pending:
        for cluster in _touching(pending.pop()):
            if folded := _folded(cluster):
                pending.append(folded)
            else:
                yield sorted(each.number for each in cluster)


def _touching(footprints: list[_Footprint]) -> Iterator[list[_Footprint]]:
    """Groups of two or more whose bounds hang together."""
    footprints.sort()
    first = end = 0
    for place, each in enumerate(footprints):
        if each.low >= end:
            if place - first > 1:
                yield footprints[first:place]
            first = place
        end = max(end, each.high)
    if footprints[first + 1 :]:
        yield footprints[first:]


def _folded(cluster: list[_Footprint]) -> list[_Footprint] | None:
    """The same, modulo the longest stride. None if there is none, or any would wrap around."""
    period = max((each.axes[-1][0] for each in cluster if each.axes), default=0)
    if not period:
        return None
    folded = []
    for low, high, number, axes in cluster:
        start, length = (low - cluster[0].low) % period, high - low
        if axes and axes[-1][0] == period:
            length, axes = length - period * (axes[-1][1] - 1), axes[:-1]
        if start + length > period:
            return None
        folded.append(_Footprint(start, start + length, number, axes))
    return folded


def grain_of(form: Form) -> int:
    """The greatest power of two that divides each run's length and distance from ``offset``."""
    numbers = [
        loop.step if isinstance(loop, Stride) else int(np.bitwise_or.reduce(loop))
        for loop in form.loops
    ]
    if isinstance(form.body, int):
        numbers.append(form.body)
    elif isinstance(form.body, Runs):
        numbers += [int(np.bitwise_or.reduce(values)) for values in form.body]
    else:
        numbers += [number for part in form.body for number in (part.offset, grain_of(part))]
    return min((number & -number for number in numbers if number), default=0)


def _bounds(side: Buffer) -> tuple[int, int]:
    return side.address + side.form.low, side.address + side.form.high


def _is_lone_and_spread_out(sides: Sequence[Buffer]) -> bool:
    return len(sides) == 1 and is_spread_out(sides[0].form)


def is_spread_out(form: Form) -> bool:
    """Whether each stride steps over all that the smaller ones cover."""
    if not isinstance(form.body, int):
        return False
    covered = form.body
    strides = [loop for loop in form.loops if isinstance(loop, Stride)]
    for times, step in sorted(strides, key=lambda loop: abs(loop.step)):
        if abs(step) < covered:
            return False
        covered += (times - 1) * abs(step)
    return len(strides) == len(form.loops)


def _clusters(sides: list[tuple[Buffer, bool]]) -> Iterator[list[tuple[Buffer, bool]]]:
    """Groups whose bounds hang together."""
    cluster: list[tuple[Buffer, bool]] = []
    end = 0
    for entry in sorted((e for e in sides if e[0].nbytes), key=lambda e: _bounds(e[0])):
        low, high = _bounds(entry[0])
        if cluster and low >= end:
            yield cluster
            cluster = []
        cluster.append(entry)
        end = max(end, high)
    if cluster:
        yield cluster
