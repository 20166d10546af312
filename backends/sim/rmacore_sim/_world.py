"""One simulated job: its ranks, from their start to their end, and its teams."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Sequence

from rmacore import api
from rmacore_sim._actors import Actor, Cancelled, SimulatedThread
from rmacore_sim._clocks import Clocks
from rmacore_sim._options import SimOptions
from rmacore_sim._process import Process, current_process
from rmacore_sim._scheduler import Scheduler
from rmacore_sim._teams import SharedTeam
from rmacore_sim._watchdog import Watchdog

# After a failure, how long the other ranks have to end by themselves, and then to unwind.
_GRACE_SECONDS = 2.0
_UNWIND_SECONDS = 1.0
_SIGNAL_SECONDS = 0.1

_this_thread = threading.local()


class World:
    def __init__(self, size: int, options: SimOptions) -> None:
        self._scheduler = Scheduler(options.seed)
        self._clocks = Clocks()
        self.processes = [
            Process(rank, self._scheduler, self._clocks, options) for rank in range(size)
        ]
        self._teams: dict[str, SharedTeam] = {}
        self._launched = False
        self._settled = threading.Event()
        """Set when a rank has failed, or all have ended."""
        self._pid = os.getpid()
        self._watchdog = Watchdog(self._scheduler)

    @classmethod
    def of_this_thread(cls, request: api.Request) -> tuple[World, Process]:
        """The job that launched this thread, or else one in which it is the only rank."""
        options = SimOptions.parse(request.options)
        world: World | None = getattr(_this_thread, "world", None)
        process = current_process()
        if not (world and process and world._pid == os.getpid()):
            world = process = None
        place = (process.rank, len(world.processes)) if world and process else (0, 1)
        if (request.rank, request.size) != place:
            raise api.BackendUnavailable(
                "the ranks of backend 'sim' are threads that it starts itself, so it cannot join "
                "others by name; use rma.run or `rmacore run --backend sim`"
            )
        if world and process:
            return world, process
        world = _this_thread.world = cls(1, options)
        process = world.processes[0]
        process.adopt_thread(process.add_actor(Actor(process.strand)))
        world._watchdog.start()
        world._scheduler.await_turn(process.actors[0])
        return world, process

    def team(self, name: str, processes: Sequence[Process]) -> SharedTeam:
        if name not in self._teams:
            team = self._teams[name] = SharedTeam(processes)
            _notice_ended(team)
        return self._teams[name]

    def leave(self, name: str) -> None:
        """Called when a rank has closed its end of a team."""
        team = self._teams[name]
        if all(member.closed for member in team.members):
            del self._teams[name]
            for member in team.members:
                member.drain()
                member.memories.clear()
                while member.channels:
                    self._clocks.give_back(member.channels.popitem()[1].component)

    def end_if_unused(self) -> None:
        """A job of one, made by ``init``, lasts as long as it has a team."""
        process = self.processes[0]
        if self._launched or self._teams or process.ended:
            return
        if (actor := process.actors[0]).thread is threading.current_thread():
            process.come_back(actor)
            process.end_actor(actor)
        process.ended = True
        self._watchdog.stop()

    def run(self, job: api.Job) -> None:
        self._launched = True
        threads = []
        try:
            for process in self.processes:
                actor = process.add_actor(Actor(process.strand))
                actor.depth = 1
                actor.thread = SimulatedThread(
                    target=self._run_rank,
                    args=(job, process, actor),
                    name=f"rank {process.rank}",
                    daemon=True,
                )
                try:
                    actor.thread.start()
                except RuntimeError as error:
                    self._scheduler.actors.remove(actor)
                    raise api.BackendUnavailable(
                        f"no thread could be started for rank {process.rank}; use fewer ranks"
                    ) from error
                threads.append(actor.thread)
            self._watchdog.start()
            # In slices: a signal that another thread takes does not end this one's sleep.
            while not self._settled.wait(_SIGNAL_SECONDS):
                pass
            _join(threads, _GRACE_SECONDS)
        finally:
            self._stop()
            self._watchdog.stop()

    def _run_rank(self, job: api.Job, process: Process, actor: Actor) -> None:
        _this_thread.world = self
        process.adopt_thread(actor)
        self._scheduler.await_turn(actor)
        succeeded = False
        with contextlib.suppress(Cancelled):
            actor.depth = 0
            if not self._scheduler.stopping:
                succeeded = job.run_rank("job", process.rank)
        process.come_back(actor)
        process.ended = True
        self._clocks.busy.discard(process.strand)
        for team in list(self._teams.values()):
            _notice_ended(team)
        if not succeeded or all(other.ended for other in self.processes):
            self._settled.set()
        process.end_actor(actor)

    def _stop(self) -> None:
        """Unwinds what is left. A thread that is stuck in C code cannot be ended, and stays."""
        scheduler = self._scheduler
        scheduler.stopping = True
        actors = [actor for actor in scheduler.actors if not actor.is_guest]
        scheduler.interrupt(_interrupt)
        scheduler.resume()
        _join([actor.thread for actor in actors], _UNWIND_SECONDS)


def _notice_ended(team: SharedTeam) -> None:
    for rank, member in enumerate(team.members):
        if member.process.ended and not member.closed:
            team.lose(rank, f"ended without {'closing' if member.joined else 'joining'} the team")


def _interrupt(actor: Actor) -> None:
    """Raises in a thread that runs the application's code, as Ctrl-C does in the main one."""
    thread = ctypes.c_ulong(actor.thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Cancelled))


def _join(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
