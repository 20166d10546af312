"""Takes casts out of the puts to ranks that are not mapped, so that a route carries plain bytes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rmacore.api import Await, Copy, Local, Put, Repeat, Segment, Signal, Step
from rmacore.toolkit._memory import LINE, Converted, local_bytes

# All the lanes of a schedule share this much, within these sizes for each.
_BUFFER_BYTES = 2 << 20
_LEAST_BUFFER, _LARGEST_BUFFER = 4 << 10, 256 << 10

_Plain = Await | Signal | Put | Copy


def with_local_casts(
    steps: Sequence[Step], mapped: Callable[[Segment, int], int | None]
) -> list[Step]:
    """Has each such put cast into a buffer of its lane, a piece at a time, and send that."""

    def must_split(put: Put) -> bool:
        return isinstance(put.source, Converted) and not mapped(put.target.segment, put.target.rank)

    longest: dict[int, int] = {}
    for step in steps:
        for each in step.steps if isinstance(step, Repeat) else [step]:
            if isinstance(each, Put) and must_split(each):
                longest[step.lane] = max(longest.get(step.lane, 0), each.source.nbytes)
    if not longest:
        return list(steps)
    most = min(max(_BUFFER_BYTES // len(longest) // LINE * LINE, _LEAST_BUFFER), _LARGEST_BUFFER)
    buffers = {lane: local_bytes(np.empty(min(n, most), np.uint8)) for lane, n in longest.items()}

    def in_turn(step: _Plain, advance: tuple[int, int]) -> Iterator[tuple[_Plain, tuple[int, int]]]:
        if isinstance(step, Put) and must_split(step):
            for cast, put in _pieces(step, buffers[step.lane]):
                yield from ((cast, (advance[0], 0)), (put, (0, advance[1])))
        else:
            yield step, advance

    result: list[Step] = []
    for step in steps:
        if isinstance(step, Repeat):
            turn = [
                new for old in zip(step.steps, step.advances, strict=True) for new in in_turn(*old)
            ]
            result.append(Repeat(step.times, [s for s, _ in turn], [a for _, a in turn], step.lane))
        elif isinstance(step, Put) and must_split(step):
            result += _repeated_pieces(step, buffers[step.lane])
        else:
            result.append(step)
    return result


def _pieces(put: Put, buffer: Local, first: int = 0) -> Iterator[tuple[Copy, Put]]:
    """From piece ``first`` on. The last one signals."""
    total, lane = put.source.nbytes, put.lane
    for start in range(first * buffer.nbytes, total, buffer.nbytes):
        nbytes = min(buffer.nbytes, total - start)
        held, signal = buffer.cut(0, nbytes), put.signal if start + nbytes == total else None
        yield (
            Copy(put.source.cut(start, nbytes), held, None, lane),
            Put(held, put.target.cut(start, nbytes), signal, lane),
        )


def _repeated_pieces(put: Put, buffer: Local) -> Iterator[Step]:
    size = buffer.nbytes
    before_last = (put.source.nbytes - 1) // size
    if before_last:
        yield Repeat(before_last, next(_pieces(put, buffer)), [(size, 0), (0, size)], put.lane)
    yield from next(_pieces(put, buffer, before_last))
