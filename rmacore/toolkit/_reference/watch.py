"""Waits on words that may hold the wanted value only for a moment."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rmacore.api import Condition, Transport


class Watch:
    """A condition that, once anyone has seen it hold, stays met."""

    def __init__(self, transport: Transport, condition: Condition) -> None:
        self._transport = transport
        self._condition = condition
        self._met = False

    def test(self) -> bool:
        if not self._met and self._condition.holds(self._transport.read(self._condition.place)):
            self._met = True
        return self._met

    def wait(self, timeout: float) -> None:
        if self._transport.block(self.test, timeout, self._condition):
            return
        seen = self._transport.read(self._condition.place)
        if not self._condition.holds(seen):
            raise self._condition.expired(seen, timeout)


class Watchers:
    """The tests that a rank makes around each of its writes to its own words."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tests: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def including(self, test: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._tests.append(test)
        try:
            yield
        finally:
            with self._lock:
                self._tests.remove(test)

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """Tests before, for what a kernel stored, and after, in case one overwrites ours."""
        with self._lock:
            self._test_all()
            yield
            self._test_all()

    def _test_all(self) -> None:
        for test in self._tests:
            test()
