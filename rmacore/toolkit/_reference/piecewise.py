"""Any transfer, from contiguous puts and gets through a bounded buffer."""

from collections.abc import Callable, Iterator

import numpy as np

from rmacore._memory.forms import Int64s
from rmacore.api import Form, Local, Reduction, Remote, Segment, Transport
from rmacore.toolkit._memory import (
    NonAtomicReduction,
    copy,
    element_offsets,
    local_bytes,
    runs,
    view,
)

_BUFFER_BYTES = 1 << 20
_ELEMENTS_AT_ONCE = 1 << 16

_MoveBytes = Callable[[Segment, int, int, memoryview], None]


def put(transport: Transport, source: Local, target: Remote) -> None:
    for here, there in _pieces(source, target):
        _move(transport.put_bytes, there, _packed(here))


def get(transport: Transport, source: Remote, target: Local) -> None:
    for here, there in _pieces(target, source):
        buffer = here if here.form.is_run else _buffer(here.nbytes)
        _move(transport.get_bytes, there, buffer)
        if buffer is not here:
            copy(buffer, here)


def accumulate(transport: Transport, source: Local, target: Remote, reduction: Reduction) -> None:
    """Reads, reduces and writes back. The caller keeps other updates away meanwhile."""
    for some, copies in working_copies(transport, source, target, reduction.dtype.itemsize):
        copy(some, copies, NonAtomicReduction(*reduction))


def working_copies(
    transport: Transport, here: Local, there: Remote, itemsize: int
) -> Iterator[tuple[Local, Local]]:
    """Pieces of ``here``, each with a copy of its elements of ``there``. Changes go back."""
    element = Form.run(itemsize)
    for some, offsets in elements(here, there, itemsize):
        # Each element is fetched once, however often it is named.
        distinct, which = np.unique(offsets, return_inverse=True)
        values = np.empty(distinct.size, f"V{itemsize}")
        buffer = local_bytes(values)
        get(transport, Remote(element.placed(distinct), there.segment, there.rank), buffer)
        before = values.copy()
        yield some, Local(element.placed(which * itemsize), buffer.address, values)
        changed = values != before
        if changed.any():
            places = Remote(element.placed(distinct[changed]), there.segment, there.rank)
            put(transport, local_bytes(values[changed]), places)
            transport.flush(there.rank)


def elements(here: Local, there: Local | Remote, itemsize: int) -> Iterator[tuple[Local, Int64s]]:
    """Bounded pieces of ``here``, each with the offset of every element's place in ``there``."""
    most = _ELEMENTS_AT_ONCE * itemsize
    for start in range(0, here.nbytes, most):
        nbytes = min(most, here.nbytes - start)
        yield here.cut(start, nbytes), element_offsets(there.cut(start, nbytes), itemsize)


def _pieces(here: Local, there: Remote) -> Iterator[tuple[Local, Remote]]:
    if here.nbytes <= _BUFFER_BYTES:
        yield here, there
        return
    for start in range(0, here.nbytes, _BUFFER_BYTES):
        nbytes = min(_BUFFER_BYTES, here.nbytes - start)
        yield here.cut(start, nbytes), there.cut(start, nbytes)


def _buffer(nbytes: int) -> Local:
    return local_bytes(np.empty(nbytes, np.uint8))


def _packed(source: Local) -> Local:
    if source.form.is_run:
        return source
    buffer = _buffer(source.nbytes)
    copy(source, buffer)
    return buffer


def _move(move_bytes: _MoveBytes, there: Remote, buffer: Local) -> None:
    data = view(buffer.address + buffer.form.offset + buffer.start, buffer.nbytes)
    done = 0
    for offsets, lengths in runs(there):
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            move_bytes(there.segment, there.rank, offset, data[done : done + length])
            done += length
