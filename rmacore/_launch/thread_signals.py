"""Lets ranks that are threads set handlers of signals, which Python allows only its main thread.

The main thread calls them in turn. One that exits ends the job, once all have been called.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rmacore._launch import signals
from rmacore._launch.failures import RankFailure, exit_status
from rmacore._launch.outcome import Outcome
from rmacore._launch.placement import Placement, current_placement, placed_thread


class RankSignals:
    def __init__(self, outcome: Outcome, grace: float) -> None:
        self._outcome, self._grace = outcome, grace
        self._handlers: dict[int, dict[Placement, Any]] = {n: {} for n in signals.PASSED_ON}
        self._original = signal.signal
        self._grace_is_over = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with signals.handling(signals.PASSED_ON, self._deliver):
            signal.signal = self._set_handler  # type: ignore[assignment]
            try:
                yield
            except _JobStopped:
                pass
            finally:
                signal.signal = self._original

    def _set_handler(self, number: int, handler: Any) -> Any:
        placement = current_placement()
        if placement is None or number not in self._handlers:
            return self._original(number, handler)
        previous = self._handlers[number].get(placement, signal.SIG_DFL)
        self._handlers[number][placement] = handler
        return previous

    def _deliver(self, number: int) -> None:
        outcome, handlers = self._outcome, dict(self._handlers[number])
        again = number == outcome.stopped_by and (number == signal.SIGINT or self._grace_is_over)
        if again or set(handlers.values()) <= {signal.SIG_DFL}:
            outcome.stopped_by, outcome.cut_short = number, True
            raise _JobStopped
        if number in signals.STOPPING and not outcome.stopped_by:
            outcome.stopped_by = number
            timer = threading.Timer(min(self._grace, threading.TIMEOUT_MAX), self._end_grace)
            timer.daemon = True
            timer.start()
        ended = [self._call(handler, number, rank) for rank, handler in handlers.items()]
        if any(ended):
            outcome.seal()
            raise _JobStopped

    def _call(self, handler: Any, number: int, placement: Placement) -> bool:
        """Whether the handler ended its rank."""
        try:
            with placed_thread(placement):
                if callable(handler):
                    handler(number, sys._getframe())
        except _JobStopped:
            raise
        except BaseException as error:
            if not isinstance(error, SystemExit) or exit_status(error.code):
                self._outcome.fail(RankFailure.of_exception(placement.rank, error))
            return True
        return False

    def _end_grace(self) -> None:
        self._grace_is_over = True
        os.kill(os.getpid(), self._outcome.stopped_by)


class _JobStopped(BaseException):
    """Makes the backend end its threads, as ``KeyboardInterrupt`` would."""
