"""The indices that two spans of an axis share, in a size that does not grow with the axis."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rmacore._layouts.axes import Span
from rmacore._planners.picks import Pattern, Stretch

# The most stretches that become separate transfers, which are copied fastest. More are kept
# together, since the numbers of transfers multiply over the axes.
_FEW_STRETCHES = 3


def shared(one: Span, other: Span) -> list[Stretch | Pattern]:
    """The global indices in both spans. The order of the arguments makes no difference."""
    if one.is_interval and other.is_interval:
        start, stop = max(one.start, other.start), min(one.stop, other.stop)
        return [Stretch(start, stop - start)] if start < stop else []
    if one.is_interval or other.is_interval:
        interval, dealt = (one, other) if one.is_interval else (other, one)
        return list(_between(dealt, interval.start, interval.stop))
    fine, coarse = sorted((one, other), key=lambda span: (span.period, span))
    period, stop = math.lcm(fine.period, coarse.period), min(fine.stop, coarse.stop)
    times = stop // period
    whole = _grouped(_in_both(fine, coarse, 0, period), times, period) if times else []
    return whole + _grouped(_in_both(fine, coarse, times * period, stop), 1, 0)


def within(span: Span, pick: Stretch | Pattern) -> Stretch | Pattern:
    """Global indices that ``span`` has, as places in its owner's array."""
    if isinstance(pick, Stretch):
        return _stretch_within(span, pick)
    stretches = tuple(_stretch_within(span, stretch) for stretch in pick.stretches)
    step = span.position(pick.stretches[0].start + pick.step) - stretches[0].start
    return Pattern(stretches, pick.times, step)


def _stretch_within(span: Span, stretch: Stretch) -> Stretch:
    start = span.position(stretch.start)
    step = span.position(stretch.start + stretch.step) - start if stretch.step else 0
    return Stretch(start, stretch.length, stretch.times, step)


def _between(span: Span, start: int, stop: int) -> Iterator[Stretch]:
    """The indices of a span in an interval: the end of a block, whole ones, the start of one."""
    start, stop = max(start, span.start), min(stop, span.stop)
    if start >= stop:
        return
    phase = (start - span.start) % span.period
    if phase:
        if phase < span.block:
            yield Stretch(start, min(span.block - phase, stop - start))
        start += span.period - phase
    whole = (stop - start - span.block) // span.period + 1
    if whole > 0:
        yield Stretch(start, span.block, whole, span.period if whole > 1 else 0)
        start += whole * span.period
    if start < stop:
        yield Stretch(start, stop - start)


def _in_both(fine: Span, coarse: Span, start: int, stop: int) -> list[Stretch]:
    """What two spans share from ``start``, where a period of both begins, up to ``stop``."""
    return [
        stretch
        for first in range(start + coarse.start, stop, coarse.period)
        for stretch in _between(fine, first, min(first + coarse.block, stop))
    ]


def _grouped(stretches: list[Stretch], times: int, step: int) -> list[Stretch | Pattern]:
    if len(stretches) > _FEW_STRETCHES:
        return [Pattern(tuple(stretches), times, step)]
    return [Pattern((stretch,), times, step) if times > 1 else stretch for stretch in stretches]
