"""How a team that spans nodes waits, serves its peers, and breaks."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Protocol, TypeVar

from rmacore import api
from rmacore.toolkit._cluster.link import Link
from rmacore.toolkit._cluster.messages import MessageRoute
from rmacore.toolkit._cluster.route import Route
from rmacore.toolkit._engine import Engine
from rmacore.toolkit._tasks import ACTIVITY, LOCK, Ready, Task, Work, keep_for_ever
from rmacore.toolkit._waiting import WaitLoop, mark_idle

T = TypeVar("T")

_POLLS = range(100)
# No sleep until nothing has moved for this long: a large message shows no sign of progress, and
# advances only while both ends poll.
_QUIET_SECONDS = 2e-3
_SHORTEST_SLEEP = 200e-6
_THREAD_PAUSE = 200e-6


class NetworkRun(Protocol):
    """A started run whose data goes by none of the routes, but by a way of the backend's own."""

    def advance(self) -> bool: ...
    def is_in_flight(self) -> bool:
        """Whether its data may be moving although both ends are waiting."""


class Progress:
    """``route`` carries the data. It is ``messages``, unless the backend has a way of its own."""

    def __init__(self, transport: api.Transport, link: Link, engine: Engine, crowded: bool) -> None:
        self.messages = MessageRoute(link)
        self.route: Route = self.messages
        self.failure: api.RmaError | None = None
        self.started: set[NetworkRun] = set()
        self.loop = WaitLoop(
            engine, self._pass_time, self.serve, poll=self._poll_once, crowded=crowded
        )
        self._transport, self._link, self._engine = transport, link, engine
        self._activity = (0, 0.0)
        self._stop_thread = threading.Event()

    @property
    def routes(self) -> list[Route]:
        return list(dict.fromkeys([self.route, self.messages]))

    def raise_if_closed_or_broken(self) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)

    def poll(self) -> None:
        """Does all that needs no waiting. Raises ``PeerError`` once a peer is lost."""
        with LOCK:
            for _ in _POLLS:
                if not self._poll_once():
                    break
                ACTIVITY.steps += 1
            for run in list(self.started):
                run.advance()
        if lost := self.messages.lost:
            raise api.PeerError(str(lost), lost.rank)

    def serve(self) -> None:
        """``poll``, for another team's wait, which must not raise this one's errors."""
        with contextlib.suppress(api.RmaError):
            self.poll()

    def pass_time(self, pause: float) -> None:
        """``Transport.progress``."""
        self.poll()
        if not pause:
            return
        now = time.monotonic()
        if ACTIVITY.steps != self._activity[0]:
            self._activity = ACTIVITY.steps, now
        awake_until = max(self._activity[1] + _QUIET_SECONDS, self.route.awake_until)
        if pause < _SHORTEST_SLEEP or now < awake_until:
            os.sched_yield()
        else:
            self._link.sleep(pause)

    def await_end(self, ended: Ready, what: object) -> None:
        """Serves until ``ended()``, which is called with the lock. Giving up breaks the team."""
        transport = self._transport

        def ready() -> bool:
            with LOCK:
                if self.failure:
                    self.raise_if_closed_or_broken()
                return ended()

        try:
            if not self.loop.until(ready, transport.timeout, what):
                raise api.WaitTimeout(
                    f"rank {transport.rank} waited {transport.timeout:g} s for {what}"
                )
        except BaseException as error:
            keep_for_ever(ended)
            if not isinstance(error, api.PeerError):
                cause = f"the team is broken: {type(error).__name__} ended a wait for {what}"
                self.failure = self.failure or api.ClosedError(cause)
            raise

    def drive(self, work: Work[T], what: object) -> T:
        """Does work that belongs to no one peer."""
        task = Task(work)
        self.await_end(task.advance, what)
        result: T = task.result
        return result

    def submit(self, rank: int, work: Work[T]) -> Task:
        """Begins work of the route's, in its turn."""
        with LOCK:
            self.raise_if_closed_or_broken()
            return self.route.submit(rank, work)

    def ask(self, rank: int, work: Work[T]) -> T:
        """The same, and waits for its result."""
        task = self.submit(rank, work)
        if not task.done:
            self.await_end(task.is_done, f"rank {rank} to take part in a transfer")
        result: T = task.result
        return result

    def start_thread(self) -> None:
        """Serves peers from now on, whatever the application does."""
        thread = threading.Thread(target=self._keep_serving, name="rmacore progress", daemon=True)
        mark_idle(thread)
        thread.start()

    def stop_thread(self) -> None:
        self._stop_thread.set()

    def _keep_serving(self) -> None:
        while not self._stop_thread.wait(_THREAD_PAUSE):
            self._engine.serve()

    def _poll_once(self) -> bool:
        with LOCK:
            if self.failure:
                self.raise_if_closed_or_broken()
            moved = self.messages.poll()
            return self.route.poll() or moved if self.route is not self.messages else moved

    def _pass_time(self, ready: Ready, pause: float) -> None:
        self.pass_time(pause)
