"""A thread that releases a team's streams, whatever the application's threads are blocked in."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol

from rmacore import api

_QUICKEST, _SLOWEST_WHEN_BUSY, _IDLE = 50e-6, 2e-3, 0.05


class Watched(Protocol):
    """A stream or a run."""

    def watch(self) -> bool:
        """Does what is due, without blocking. True if more will be due soon."""

    def activity(self) -> int | None:
        """Grows as it works. None while the GPU has some of that left, which may signal."""

    def abort(self) -> None:
        """Releases its waits and skips its work, without blocking."""

    def close(self, abandoned: bool) -> object: ...


class Watcher:
    """Calls ``watch`` on everything in ``watched``, and ``abort`` once a peer is lost."""

    def __init__(self, check_peers: Callable[[], None]) -> None:
        self.watched: set[Watched] = set()
        self.failure: api.RmaError | None = None
        self._check_peers = check_peers
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="rmacore-device", daemon=True)
        vars(self._thread)["_signals_nothing"] = True

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        pause = _IDLE
        while not self._stopping:
            if self._wake.wait(pause):
                self._wake.clear()
                pause = _QUICKEST
            try:
                self._check_peers()
            except api.RmaError as error:
                self.failure = self.failure or error.with_traceback(None)
            pause = min(2 * pause, _SLOWEST_WHEN_BUSY) if self._watch_all() else _IDLE

    def _watch_all(self) -> bool:
        """On its own, so that the sleeping thread holds no closed run, and with it its arrays."""
        busy = False
        for each in tuple(self.watched):
            if self.failure:
                each.abort()
            busy |= each.watch()
        return busy
