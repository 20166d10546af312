"""A flag's handle is the address of a record, which ``rmacore_flag_`` in rmacore.h describes."""

import numpy as np

from rmacore._native import core
from rmacore.api import MappedCounter

RECORD_WORDS = 5


def handle_record(
    at: int, added: int, *, doorbell: int = 0, first: int = 0, terms: int = 1, step: int = 0
) -> list[int]:
    """The words of a record that lies ``at`` an address, for a kernel that adds to ``added``.

    The count is that word, or the sum of ``terms`` words from ``first``, ``step`` bytes apart.
    """
    return [added - at, doorbell and doorbell - at, (first or added) - at, terms, step]


class HostHandle:
    """The record of a counter in host memory. It keeps that memory valid."""

    def __init__(self, counter: MappedCounter) -> None:
        self._words, self._owner = np.empty(RECORD_WORDS, np.int64), counter.owner
        self.address = core.address_of(self._words)
        self._words[:] = handle_record(self.address, counter.address, doorbell=counter.doorbell)
