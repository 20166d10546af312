"""The schedule that ``plan_blocks`` returns."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from rmacore._errors import PeerError, WaitTimeout, checks
from rmacore._team.schedules import Schedule, restated

_REPORT_SECONDS = 0.05
# A run that stands still for this long is awaited as long, which shows whether a peer has finished.
_STILL_SECONDS = 0.7


class BlockSchedule(Schedule):
    """A redistribution in place. Between ``start`` and ``wait``, leave the whole array alone."""

    def __init__(self, *arguments: Any, count: int, copied_bytes: int, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._count, self._copied_bytes = count, copied_bytes

    @property
    def count(self) -> int:
        """This rank's number of live blocks after a run. It is known before one."""
        return self._count

    def run(
        self,
        *,
        timeout: float | None = None,
        stream: Any = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """``start`` and ``wait`` in one call. After a ``WaitTimeout``, either resumes the run.

        ``progress(done, total)`` is called in this thread at the start, about twenty times a
        second while data moves, and at the end, with the bytes that this rank copies. If it raises
        in mid-run, that run can be resumed too. It cannot be combined with ``stream``
        (``ValueError``).
        """
        if progress is None:
            super().run(timeout=timeout, stream=stream)
            return
        if not callable(progress):
            raise TypeError(f"progress must be a function of (done, total), not {progress!r}")
        if stream is not None:
            raise ValueError("a run on a stream returns at once, so it cannot report progress")
        limit = checks.timeout(timeout, self._group.timeout)
        deadline, total = time.monotonic() + limit, self._copied_bytes
        self._check_open()
        if not self._is_running():
            progress(0, total)
        moved, moved_at = 0, time.monotonic()
        while True:
            now = time.monotonic()
            interval = _REPORT_SECONDS if now - moved_at < _STILL_SECONDS else _STILL_SECONDS
            if not (expiry := self._run_briefly(max(min(deadline - now, interval), 0))):
                break
            if time.monotonic() >= deadline:
                raise WaitTimeout(restated(expiry, limit))
            if moved != (moved := self._run.moved()):
                moved_at = time.monotonic()
            progress(moved, total)
        progress(total, total)

    def _run_briefly(self, seconds: float) -> str | None:
        """Why the run has not ended, if it has not."""
        try:
            super().run(timeout=seconds)
        except WaitTimeout as error:
            if self._closed_because or isinstance(error, PeerError):
                raise
            return str(error)
        return None
