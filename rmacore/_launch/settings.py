"""What is chosen for a whole job, and the checks of it."""

import math
import numbers
import operator
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

MOST_RANKS = 4096


class LaunchSettings(NamedTuple):
    backend: str
    size: int
    options: Mapping[str, Any]
    timeout: float
    trace: str | None = None

    def options_for(self, backend: str) -> Mapping[str, Any]:
        """The job's options, unless the program has asked for another backend."""
        return self.options if backend.partition(":")[0] == self.backend.partition(":")[0] else {}


def resolve_timeout(timeout: float | None) -> float:
    """The argument, else ``RMACORE_TIMEOUT``, else no limit."""
    source = "timeout"
    if timeout is None:
        source = "RMACORE_TIMEOUT"
        text = os.environ.get(source) or "inf"
        try:
            timeout = float(text)
        except ValueError:
            raise ValueError(f"{source} must be a number of seconds, not {text!r}") from None
    if not _is_real(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if math.isnan(timeout) or timeout < 0:
        raise ValueError(f"{source} must be 0 or more seconds, not {timeout!r}")
    return float(timeout)


def checked_integer(name: str, value: int, least: int, most: int) -> int:
    """``value`` as an ``int``, if it is an integer in range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
