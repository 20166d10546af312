"""Rearranges a copy so that the GPU's accesses are wide and coalesced. It touches no GPU."""

from __future__ import annotations

import math
import weakref
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rmacore import api

WIDEST = 16
# The smallest copy to rearrange. Below it, that costs the host more than it saves the GPU.
_WORTH_ARRANGING = 64 << 10
# A square of this side is one block of threads.
_SQUARE = 16

_alignments: weakref.WeakKeyDictionary[api.Form, int] = weakref.WeakKeyDictionary()


class _Axis(NamedTuple):
    times: int
    source_step: int
    target_step: int


def width(source: api.Local, target: api.Local) -> int:
    """The widest unit, up to 16 bytes, in which both sides are aligned throughout."""
    numbers = [source.nbytes]
    for side in (source, target):
        numbers += side.address + side.form.offset, side.start, _alignment(side.form)
    return math.gcd(WIDEST, *numbers)


def arranged(source: api.Local, target: api.Local) -> list[tuple[api.Local, api.Local]]:
    """Copies that together do the same as this one, in any order."""
    nbytes = source.nbytes
    if nbytes < _WORTH_ARRANGING:
        return [(source, target)]
    if all(side.form.is_regular and side.form.nbytes == nbytes for side in (source, target)):
        source, target = _reordered(source, target)
    if not (source.form.is_run and target.form.is_run):
        return [(source, target)]
    # Ragged ends go on their own, or they would make the whole copy narrow.
    head = -(target.address + target.form.offset + target.start) % WIDEST
    body = (nbytes - head) // WIDEST * WIDEST
    cuts = [(0, head), (head, body), (head + body, nbytes - head - body)]
    return [(_run(source, *cut), _run(target, *cut)) for cut in cuts if cut[1]]


def _run(side: api.Local, start: int, nbytes: int) -> api.Local:
    form = api.Form.run(nbytes, side.form.offset + side.start + start)
    return replace(side, form=form, start=0, nbytes=nbytes)


def _alignment(form: api.Form) -> int:
    """What divides every run's length, and its distance from the form's offset."""
    if isinstance(form.body, int) and not form.loops:
        return form.body
    if form not in _alignments:
        numbers = [loop.step if isinstance(loop, api.Stride) else loop for loop in form.loops]
        if isinstance(form.body, int):
            numbers.append(form.body)
        elif isinstance(form.body, api.Runs):
            numbers += form.body
        else:
            numbers += [part.offset | _alignment(part) for part in form.body]
        _alignments[form] = math.gcd(WIDEST, *(int(np.bitwise_or.reduce(n, None)) for n in numbers))
    return _alignments[form]


def _reordered(source: api.Local, target: api.Local) -> tuple[api.Local, api.Local]:
    """Two nests of strides, walked in the order of the target's memory."""
    axes = _common_axes(source.form, target.form)
    if not axes:
        return source, target
    axes.sort(key=lambda axis: abs(axis.target_step))
    element = 1
    while axes and axes[0].source_step == axes[0].target_step == element:
        element *= axes.pop(0).times
    if element <= WIDEST and len(axes) > 1:
        axes = _squared(axes)
    times, source_steps, target_steps = ([axis[n] for axis in reversed(axes)] for n in range(3))
    return (
        replace(source, form=api.Form.strided(times, source_steps, element, source.form.offset)),
        replace(target, form=api.Form.strided(times, target_steps, element, target.form.offset)),
    )


def _common_axes(source: api.Form, target: api.Form) -> list[_Axis] | None:
    """Loops, innermost first, that step through both forms at once; None if none do."""
    ours, theirs = _strides(source), _strides(target)
    axes = []
    while ours and theirs:
        times = min(ours[-1].times, theirs[-1].times)
        axes.append(_Axis(times, ours[-1].step, theirs[-1].step))
        for loops in (ours, theirs):
            whole = loops.pop()
            if whole.times % times:
                return None
            if whole.times > times:
                loops.append(api.Stride(whole.times // times, whole.step * times))
    return axes


def _strides(form: api.Form) -> list[api.Stride]:
    assert isinstance(form.body, int)
    loops = [*form.loops, api.Stride(form.body, 1)]
    return [loop for loop in loops if isinstance(loop, api.Stride) and loop.times > 1]


def _squared(axes: list[_Axis]) -> list[_Axis]:
    """A transpose goes square by square, so that a block uses whole sectors on both sides."""
    across = min(range(len(axes)), key=lambda index: abs(axes[index].source_step) or math.inf)
    if not across:
        return axes
    inner = []
    for index in (0, across):
        times, source_step, target_step = axes[index]
        side = max(n for n in range(1, _SQUARE + 1) if times % n == 0)
        inner.append(_Axis(side, source_step, target_step))
        axes[index] = _Axis(times // side, source_step * side, target_step * side)
    return inner + axes
