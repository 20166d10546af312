"""What a transport takes beyond API version 1, and the atomics that are built where it does not.

One that sets ``_takes_extended_ops`` is handed every reduction, and ``fetch`` with ``"swap"``. A
plugin written for version 1 never is.
"""

from functools import partial
from typing import cast

import numpy as np

from rmacore.api import Local, Remote, Transport, Word
from rmacore.toolkit import BaseTransport
from rmacore.toolkit._common import swap_by_comparing
from rmacore.toolkit._memory import FetchOp, element_offsets, local_bytes
from rmacore.toolkit._shortcuts import is_extended, shortcut


def doorbell_for_atomics(transport: Transport, rank: int) -> int:
    """The doorbell of a mapped rank, if the core may do atomics on it by itself; else 0."""
    if not is_extended(transport):
        return 0
    return cast(BaseTransport, transport)._doorbell_for_atomics(rank)


def fetch(
    transport: Transport, word: Word, width: int, op: FetchOp, operand: int, expected: int
) -> int:
    """``Transport.fetch``, and a swap that is atomic with a compare-and-swap."""
    if op != "swap" or is_extended(transport):
        return transport.fetch(word, width, op, operand, expected)  # type: ignore[arg-type]
    # Not ``atomic``, which has a swap, but need not be atomic with ``fetch``.
    return swap_by_comparing(partial(transport.fetch, word, width, "cas", operand))


def fetch_elements(
    transport: Transport,
    target: Remote,
    width: int,
    op: FetchOp,
    values: Local,
    expected: Local | None,
) -> None:
    """``BaseTransport._fetch_elements`` on any transport."""
    if all_at_once := shortcut(transport, "_fetch_elements"):
        all_at_once(target, width, op, values, expected)
        return
    # By way of the transport's own copy, since the operands may be on a GPU.
    numbers, wanted = np.zeros((2, values.nbytes // width), f"u{width}")
    transport.copy(values, local_bytes(numbers))
    if expected:
        transport.copy(expected, local_bytes(wanted))
    for index, offset in enumerate(element_offsets(target, width).tolist()):
        word = Word(target.segment, target.rank, offset)
        numbers[index] = fetch(transport, word, width, op, int(numbers[index]), int(wanted[index]))
    transport.copy(local_bytes(numbers), values)
