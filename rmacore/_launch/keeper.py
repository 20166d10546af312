"""The parent of ranks. It forks them, reports how each ended, and never lets them outlive the job.

Forking from an interpreter that has imported NumPy and run nothing else is as clean as starting
one for each rank, and costs milliseconds.
"""

import contextlib
import gc
import mmap
import os
import select
import signal
import sys
import time
import warnings
from typing import Any, NoReturn

from rmacore._launch import channel, environment, plugins
from rmacore._launch.exits import exit_now
from rmacore._launch.failures import Failure
from rmacore._launch.orders import Orders, die_with
from rmacore._launch.rank import Rank, Stage

# Launchers send these to the whole process group. They are meant for the ranks.
_SIGNALS_FOR_RANKS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# A rank that stays stopped would hang the calls that cannot time out, such as MPI_Init. It is
# killed this many seconds after the job's timeout, so that waits that can expire do so first.
_STOP_BEYOND_TIMEOUT = 3.0


def main(fields: dict[str, Any]) -> None:
    """Returns only in a rank, which then ends as any Python program does."""
    orders = Orders(**fields)
    supervisor = channel.connect(orders.job)
    if supervisor is None and not (orders.script and orders.under_launcher):
        sys.exit("rmacore: a rank cannot reach the process that started it" + _advice(orders))
    program = None
    if supervisor and not orders.script:
        _, (program,) = supervisor.receive()
    plugins.load(orders.backend, plugins.Source(*orders.backend_source))

    stages = mmap.mmap(-1, orders.size)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in _SIGNALS_FOR_RANKS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # Otherwise each rank copies every page of objects, just to collect none.

    keeper = os.getpid()
    children = {}
    for rank in _ranks_to_start(orders):
        if pid := _fork():
            children[pid] = rank
            continue
        die_with(keeper)
        for number in _SIGNALS_FOR_RANKS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Rank(orders, rank, supervisor, stages).run(program)
        return
    _Keeper(children, supervisor, stages, orders.timeout).run()


def _advice(orders: Orders) -> str:
    if not orders.under_launcher:
        return ""
    return "; rma.run starts ranks on its own host only, so use `rmacore run` or mpiexec for more"


def _ranks_to_start(orders: Orders) -> range:
    if not orders.under_launcher:
        return range(orders.size)
    place = environment.mpi_place()
    if place is None:
        sys.exit("rmacore: the launcher set none of PMI_RANK, PMIX_RANK and SLURM_PROCID")
    if place.size not in (None, orders.size) or place.rank >= orders.size:
        sys.exit(f"rmacore: {orders.size} ranks were asked for, but {place.size} were started")
    return range(place.rank, place.rank + 1)


def _fork() -> int:
    with warnings.catch_warnings():
        # The only other threads are those of NumPy's BLAS, which prepares for a fork by itself.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


class _Keeper:
    def __init__(
        self,
        children: dict[int, int],
        supervisor: channel.Channel | None,
        stages: mmap.mmap,
        timeout: float,
    ) -> None:
        self._ranks = children
        self._supervisor = supervisor
        self._stages = stages
        self._longest_stop = timeout + _STOP_BEYOND_TIMEOUT
        self._stop_deadlines: dict[int, float] = {}
        self._status = 0

    def run(self) -> NoReturn:
        child_changed, wake = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        events = select.poll()
        events.register(child_changed, select.POLLIN)
        if self._supervisor:
            events.register(self._supervisor.socket, select.POLLIN)
            # A child that the caller forked would keep the socket open after the caller's death.
            with contextlib.suppress(OSError):
                events.register(os.pidfd_open(self._supervisor.peer_pid), select.POLLIN)

        while self._watch_ranks():
            ready = {each for each, _ in events.poll(100 if self._stop_deadlines else None)}
            if ready - {child_changed}:
                self._status = self._status or 1
                break
            if ready:
                os.read(child_changed, 4096)

        for pid in self._ranks:
            os.kill(pid, signal.SIGKILL)
        for pid in self._ranks:
            os.waitpid(pid, 0)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGTERM)  # Whatever the ranks started and left running.
        exit_now(self._status)

    def _watch_ranks(self) -> bool:
        """Reports those that have ended, and returns whether any is left."""
        changes = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
        while self._ranks and (change := os.waitpid(-1, changes))[0]:
            pid, raw = change
            self._stop_deadlines.pop(pid, None)
            if pid not in self._ranks or os.WIFCONTINUED(raw):
                continue
            if os.WIFSTOPPED(raw):
                self._stop_deadlines[pid] = time.monotonic() + self._longest_stop
            else:
                self._ended(pid, os.waitstatus_to_exitcode(raw))
        for pid, deadline in list(self._stop_deadlines.items()):
            if time.monotonic() > deadline:
                del self._stop_deadlines[pid]
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                self._ended(pid, -signal.SIGSTOP)
        return bool(self._ranks)

    def _ended(self, pid: int, code: int) -> None:
        rank = self._ranks.pop(pid)
        if self._supervisor:
            with contextlib.suppress(OSError):
                self._supervisor.send("ended", rank=rank, code=code, when=time.monotonic())
        if code or self._stages[rank] != Stage.FINISHED:
            # A status other than 0 is what makes an MPI launcher end the other ranks.
            self._status = self._status or Failure.of_exit(rank, code).status
