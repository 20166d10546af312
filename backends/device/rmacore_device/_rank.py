"""What the streams and runs of one rank of one team have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from rmacore import api, toolkit
from rmacore_device._counters import Counters
from rmacore_device._gpu import Gpu
from rmacore_device._segments import Segments
from rmacore_device._watcher import Watcher


class _LaunchContext(threading.local):
    launching: api.Queue | None = None
    """The stream whose ``launch`` is calling the application. Calls without one go to it."""


@dataclass(frozen=True, kw_only=True)
class RankContext:
    number: int
    timeout: float
    gpu: Gpu
    counters: Counters
    segments: Segments
    watcher: Watcher
    engine: toolkit.Engine
    block: Callable[[Callable[[], bool], float, object], bool]
    """``Transport.block``."""
    parks_schedules: bool
    """Whether schedules wait by memory operations, not by a kernel."""
    parks_values: bool
    """The same for ``wait_value`` with no deadline."""
    flushes: bool
    """Whether a memory operation must make other GPUs' writes visible when its wait ends."""
    has_atomics: bool
    """Whether atomics hold among all the team's GPUs."""
    thread: _LaunchContext = field(default_factory=_LaunchContext)

    def await_room(self, has_room: Callable[[], bool]) -> None:
        """Waits for a stream's launch queue, within the team's timeout."""
        what = "room on a CUDA stream, which has hundreds of operations pending"
        if not self.block(has_room, self.timeout, what):
            raise api.WaitTimeout(f"rank {self.number} waited {self.timeout:g} s for {what}")
