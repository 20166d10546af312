"""What this process's threads are blocked in, as the check for waits that cannot end sees it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable

from rmacore._native import core
from rmacore.api import Condition
from rmacore.toolkit._tasks import ACTIVITY
from rmacore.toolkit._waiting import LongWait, long_waits, threads_that_may_signal

# A wait that expires this soon is left to do so: the program may well expect it.
SHORT_TIMEOUT = 5.0
_DEFAULT_STALL_SECONDS = 60.0


def awaited_ranks(wait: LongWait) -> Iterable[int]:
    """The ranks from which the wait is known to need something."""
    return getattr(wait.what, "_awaited_ranks", tuple)()


def blocked_waits(since: float) -> list[LongWait] | None:
    """The waits of all the threads, if each was unmet after ``since`` and can only be signalled."""
    waits = dict(long_waits)
    if threads_that_may_signal() - waits.keys():
        return None
    for wait in waits.values():
        is_passive = isinstance(wait.what, Condition) or hasattr(wait.what, "_awaited_ranks")
        if not is_passive or wait.tested <= since or wait.may_be_released or wait.error:
            return None
    return list(waits.values())


def activity() -> tuple[object, ...]:
    """Changes whenever a thread leaves its wait, and whenever a schedule or collective advances."""
    waits = [wait.began for wait in list(long_waits.values())]
    return ACTIVITY.work, core.count_advances(), *waits


def stall_seconds() -> float:
    """How long a call may block before it says what it waits for."""
    text = os.environ.get("RMACORE_STALL", "").strip()
    try:
        seconds = float(text or _DEFAULT_STALL_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"RMACORE_STALL is {text!r}; wanted a number of seconds, or inf for never")
    return seconds
