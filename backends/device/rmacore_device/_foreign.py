"""The queues onto the application's own CUDA streams."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from rmacore_device import _interop
from rmacore_device._rank import RankContext
from rmacore_device._streams import DeviceQueue

_KEPT = 8


class ForeignStreams:
    """One queue for each stream in use. A queue keeps its stream alive."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self._queues: dict[tuple[int, int], DeviceQueue] = {}

    def queue(self, foreign: object) -> DeviceQueue:
        handle = _interop.stream_handle(foreign)
        _interop.refuse_capture(handle)
        key = handle, threading.get_ident() if handle == _interop.PER_THREAD_STREAM else 0
        with self._lock:
            queue = self._queues.pop(key, None)
            if queue is None:
                # The least recently used come first.
                for old in list(self._queues)[:-_KEPT]:
                    if self._queues[old].is_spent:
                        self._queues.pop(old).close(abandoned=True)
                queue = DeviceQueue(self._rank, foreign, handle)
            self._queues[key] = queue
        return queue

    def report(self) -> None:
        """Raises the first error that nobody has seen, and lets go of what finished work used."""
        for queue in tuple(self._queues.values()):
            queue.report()
            queue.let_go()

    def revoke(self, is_closed: Callable[[object], bool], error: Exception) -> None:
        for queue in tuple(self._queues.values()):
            queue._revoke(is_closed, error)

    def close(self) -> bool:
        """Finishes what is not blocked, and returns whether that was all. Raises what failed."""
        finished: list[bool] = []

        def close(queue: DeviceQueue) -> None:
            finished.append(queue.close(abandoned=False))

        with contextlib.ExitStack() as stack:
            while self._queues:
                stack.callback(close, self._queues.popitem()[1])
        return all(finished)
