"""Keeps a job going when the actor that has the turn blocks outside rmacore."""

import sys
import threading
import time
from pathlib import Path

from rmacore_sim._actors import Actor, SimulatedThread
from rmacore_sim._scheduler import Scheduler

_TICK_SECONDS, _KERNEL_TICK_SECONDS = 0.01, 0.001
_BLOCKING = ("wait", "join", "_wait_for_tstate_lock")


class Watchdog:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._over = threading.Event()
        self._thread = SimulatedThread(target=self._watch, name="sim watchdog", daemon=True)

    def start(self) -> None:
        self._scheduler.resume()
        self._thread.start()

    def stop(self) -> None:
        self._over.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        scheduler = self._scheduler
        seen, asleep = None, 0.0
        last, tick = time.monotonic(), _TICK_SECONDS
        while not self._over.wait(tick):
            elapsed = time.monotonic() - last
            last += elapsed
            actor = scheduler.holder
            tick = _KERNEL_TICK_SECONDS if actor and actor.is_stream else _TICK_SECONDS
            before, seen = seen, actor and (actor, actor.calls)
            if actor is None or seen is None or seen != before or actor.depth:
                asleep = 0.0
                if actor is None and before is None:
                    scheduler.resume(after=elapsed)
            elif len(scheduler.actors) > 1 or scheduler.has_arrivals():
                asleep = max(asleep + (tick if _is_asleep(actor) else -tick), 0)
                if (
                    asleep > actor.patience
                    or scheduler.has_arrivals()
                    or _waits_for_a_thread(actor)
                ):
                    scheduler.take_turn_from(*seen)


def _waits_for_a_thread(actor: Actor) -> bool:
    """Events, conditions, queues, futures and ``join`` all block inside ``threading``."""
    frame = sys._current_frames().get(actor.thread.ident or 0)
    if frame is None:
        return True
    return frame.f_code.co_filename == threading.__file__ and frame.f_code.co_name in _BLOCKING


def _is_asleep(actor: Actor) -> bool:
    try:
        status = Path(f"/proc/self/task/{actor.thread.native_id}/stat").read_bytes()
    except OSError:
        return True
    return status.rpartition(b")")[2].split()[0] == b"S"
