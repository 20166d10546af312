"""Which reductions a transport takes, and ``accumulate`` for one that does not take them all.

API version 1 promises a backend only atomic sums, minima and maxima of numbers. A transport that
also takes the other ops, timedelta and ``NonAtomicReduction`` sets ``_takes_extended_ops``.
"""

from __future__ import annotations

from typing import cast

import numpy as np

from rmacore import toolkit
from rmacore._errors import checks
from rmacore.api import Counter, Form, Local, Operations, Queue, Reduction, Remote, Transport, Word
from rmacore.toolkit._reference import piecewise
from rmacore.toolkit._shortcuts import is_extended, shortcut


def accepted(transport: Transport, reduction: Reduction) -> Reduction | None:
    """What to hand the transport for this reduction; None if the core must do it instead."""
    if is_extended(transport):
        return reduction
    is_basic = reduction.op in checks.BASIC_OPS and reduction.dtype.kind != "m"
    return Reduction(*reduction) if is_basic else None


def accumulate(
    transport: Transport,
    ops: Operations,
    source: Local,
    target: Remote,
    reduction: Reduction,
    signal: Counter | None,
    done: Counter | None,
) -> None:
    """``ops.accumulate`` with any reduction. ``ops`` is the transport or one of its queues."""
    if handed := accepted(transport, reduction):
        ops.accumulate(source, target, handed, signal, done)
        return
    work = transport, source, target, reduction
    if ops is transport:
        _emulate(*work)
    elif transport.capabilities.host_memory:
        cast(Queue, ops).launch(_emulate, work)
    else:
        cast(Queue, ops).synchronize(transport.timeout)
        _emulate(*work)
    for counter in filter(None, (signal, done)):
        ops.signal(counter, 1)


def _emulate(transport: Transport, source: Local, target: Remote, reduction: Reduction) -> None:
    """Reduces on this rank, and stores the results. It is complete on return."""
    if toolkits_own := shortcut(transport, "_accumulate_any"):
        toolkits_own(source, target, reduction)
        return
    if source.on_device:
        on_host = toolkit.local_bytes(np.empty(source.nbytes, np.uint8))
        transport.copy(source, on_host)
        source = on_host
    transport.flush(target.rank)
    width = reduction.dtype.itemsize
    if not reduction._is_atomic or width not in (4, 8):
        piecewise.accumulate(transport, source, target, reduction)
        return
    value = np.zeros(1, f"u{width}")
    result = toolkit.local_bytes(value)
    for here, offsets in piecewise.elements(source, target, width):
        # A guess at each element, which the compare-and-swap corrects.
        guesses = np.empty(offsets.size, value.dtype)
        places = Remote(Form.run(width).placed(offsets), target.segment, target.rank)
        transport.get(places, toolkit.local_bytes(guesses), None, None)
        for index, (offset, seen) in enumerate(
            zip(offsets.tolist(), guesses.tolist(), strict=True)
        ):
            word, expected = Word(target.segment, target.rank, offset), None
            while seen != expected:
                value[0] = expected = seen
                toolkit.copy(here.cut(index * width, width), result, reduction)
                seen = transport.fetch(word, width, "cas", int(value[0]), expected)
