"""The parent of ranks. It starts them, reports how each ended, and lets none outlive the job."""

import contextlib
import fcntl
import json
import mmap
import os
import select
import signal
import struct
import sys
import termios
import time
import tty
from collections.abc import Sequence
from typing import NoReturn

from rmacore._launch import channel, environment, plugins, signals, system
from rmacore._launch.channel import JobSocket
from rmacore._launch.failures import RankFailure
from rmacore._launch.orders import Orders

# A rank that stays stopped would hang the calls that cannot time out, such as MPI_Init. It is
# killed this many seconds after the job's timeout, so that waits that can expire do so first.
_STOP_BEYOND_TIMEOUT = 3.0
# How far apart two processes of a job may get a signal of scancel.
_SLURM_SIGNAL_SECONDS = 0.5


def keep(orders: Orders) -> None:
    """Returns only in the rank of a function, which then ends as any Python program does."""
    supervisor = channel.connect(orders.job)
    if supervisor is None and not (orders.is_script and orders.under_launcher):
        sys.exit("rmacore: a rank cannot reach the process that started it" + _advice(orders))
    ranks = _ranks_to_start(orders)
    _share_cores(environment.ranks_on_this_host() or orders.size)
    # Launchers send these to the whole process group, and mean them for the ranks.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.PASSED_ON)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if supervisor and not orders.is_script:
        # NumPy is imported once, for all the forks. A script may have to prepare for it.
        from rmacore._launch.function_rank import run_function

        _, (program, standard_input) = supervisor.receive()
        os.dup2(standard_input, 0)
        os.close(standard_input)
        loaded = mmap.mmap(-1, len(ranks))

    keeper, children = os.getpid(), {}
    reports, to_keeper = channel.pair()
    for rank in ranks:
        if pid := system.fork():
            children[pid] = rank
            continue
        system.die_with(keeper)
        reports.socket.close()
        if supervisor:
            supervisor.socket.close()
            _connect_output(to_keeper, rank, orders.terminals)
        if rank:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if orders.is_script:
            _exec_script(orders, rank, to_keeper, relayed=supervisor is not None)
        run_function(orders, rank, to_keeper, program, loaded)
        return
    _Keeper(orders, children, reports, supervisor).run()


def _advice(orders: Orders) -> str:
    if not orders.under_launcher:
        return ""
    return "; rma.run starts ranks on its own host only, so use `rmacore run` or mpiexec for more"


def _ranks_to_start(orders: Orders) -> range:
    if not orders.under_launcher:
        return range(orders.size)
    found = environment.position_in_new_job()
    if found is None:
        sys.exit("rmacore: the launcher set none of PMI_RANK, PMIX_RANK and SLURM_PROCID")
    if found.size not in (None, orders.size) or found.rank >= orders.size:
        sys.exit(f"rmacore: {orders.size} ranks were asked for, but {found.size} were started")
    return range(found.rank, found.rank + 1)


def _share_cores(ranks_on_host: int) -> None:
    """Each rank's BLAS would otherwise start a thread for every core."""
    # An MPI launcher has all the host's cores, and may have bound this process to a few.
    share = len(os.sched_getaffinity(os.getppid())) // ranks_on_host
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(share, len(os.sched_getaffinity(0))))))


def _connect_output(
    keeper: JobSocket, rank: int, terminals: Sequence[tuple[int, int] | None]
) -> None:
    """Gives the supervisor a pipe for each stream, or for rank 0 a terminal like the caller's."""
    ends = [_terminal(*size) if size and rank == 0 else os.pipe() for size in terminals]
    keeper.send("output", [read for read, _ in ends], rank=rank)
    for standard, (read, write) in enumerate(ends, start=1):
        os.dup2(write, standard)
        os.close(read)
        os.close(write)


def _terminal(rows: int, columns: int) -> tuple[int, int]:
    read, write = os.openpty()
    tty.setraw(write)
    fcntl.ioctl(write, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    return read, write


def _exec_script(orders: Orders, rank: int, keeper: JobSocket, *, relayed: bool) -> NoReturn:
    keeper.socket.set_inheritable(True)
    brief = orders._replace(python=(), argv=(), path=())
    placement = [os.getpid(), rank, keeper.socket.fileno(), relayed, brief]
    os.environ[environment.PLACEMENT] = json.dumps(placement)
    environment.claim_position()
    # Unbuffered, so that output shows at once, and is not lost if the rank is killed. An MPI
    # launcher would shuffle the words of such lines, so its ranks buffer by line from `init` on.
    os.execv(orders.python[0], [*orders.python, *["-u"] * relayed, *orders.argv])


def _sent_by_slurm_too(number: int) -> bool:
    """Slurm may signal every process of a job. Then this one, which blocks it, gets it as well."""
    in_slurm = "SLURM_JOB_ID" in os.environ and number in signals.PASSED_ON
    return in_slurm and signal.sigtimedwait([number], _SLURM_SIGNAL_SECONDS) is not None


class _Keeper:
    def __init__(
        self,
        orders: Orders,
        children: dict[int, int],
        reports: JobSocket,
        supervisor: JobSocket | None,
    ) -> None:
        self._orders = orders
        self._ranks = children
        self._reports = reports
        self._supervisor = supervisor
        self._stop_deadlines: dict[int, float] = {}
        self._unfinished = set() if orders.is_script else set(children.values())
        self._joined = self._failed = self._paused = False
        self._holding = False
        """After a signal to stop, an MPI launcher must see no failure until all have stopped."""
        self._status = 0

    def run(self) -> NoReturn:
        child_changed, wake = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._reports.socket.setblocking(False)
        events = select.poll()
        events.register(child_changed, select.POLLIN)
        events.register(self._reports.socket, select.POLLIN)
        if self._supervisor:
            events.register(self._supervisor.socket, select.POLLIN)

        with contextlib.suppress(EOFError):
            while self._watch_ranks() or self._holding:
                ready = {each for each, _ in events.poll(100 if self._stop_deadlines else None)}
                if child_changed in ready:
                    os.read(child_changed, 4096)
                if self._supervisor and self._supervisor.socket.fileno() in ready:
                    self._obey(self._supervisor)
        self._end()

    def _end(self) -> NoReturn:
        for pid in self._ranks:
            os.kill(pid, signal.SIGKILL)
        for pid in self._ranks:
            os.waitpid(pid, 0)
        self._pass_reports_on()
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGTERM)  # Whatever the ranks started and left running.
        status = self._status or int(bool(self._ranks))
        if status and not self._supervisor and (self._unfinished or not self._joined):
            # Nobody else is there to end the ranks that wait for this one: MPICH's launcher may
            # end only those of this host.
            source = plugins.Source(*self._orders.backend_source)
            plugins.load(self._orders.backend, source).backend.abort(status)
        system.exit_now(status)

    def _obey(self, supervisor: JobSocket) -> None:
        """Handles one message. Raises ``EOFError`` if the supervisor wants the ranks killed."""
        message, _ = supervisor.receive()
        if message["kind"] == "release":
            self._holding = False
            return
        number = message["number"]
        self._paused = number == signal.SIGSTOP
        self._holding |= self._orders.under_launcher and number in signals.STOPPING
        if number in signals.FROM_TERMINAL and os.getpgrp() == os.getpid():
            os.killpg(0, number)
        elif not _sent_by_slurm_too(number):
            for pid in self._ranks:
                os.kill(pid, number)

    def _pass_reports_on(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                message, descriptors = self._reports.receive()
                kind = message.pop("kind")
                if kind == "joining":
                    self._joined = True
                    self._unfinished.add(message["rank"])
                elif kind == "finished":
                    self._unfinished.discard(message["rank"])
                elif kind == "failed":
                    self._failed = self._orders.under_launcher
                if self._supervisor:
                    self._supervisor.send(kind, descriptors, **message)
                for descriptor in descriptors:
                    os.close(descriptor)

    def _watch_ranks(self) -> bool:
        """Reports what they have said and which have ended, and returns whether any is left."""
        self._pass_reports_on()
        if self._failed and not self._holding:
            self._failed = False
            self._reports.send("abort")
        changes = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
        while self._ranks and (change := os.waitpid(-1, changes))[0]:
            pid, raw = change
            self._stop_deadlines.pop(pid, None)
            if pid not in self._ranks or os.WIFCONTINUED(raw):
                continue
            if not os.WIFSTOPPED(raw):
                self._ended(pid, os.waitstatus_to_exitcode(raw))
            elif not self._paused:
                longest = self._orders.timeout + _STOP_BEYOND_TIMEOUT
                self._stop_deadlines[pid] = time.monotonic() + longest
        for pid, deadline in list(self._stop_deadlines.items()):
            if time.monotonic() > deadline:
                del self._stop_deadlines[pid]
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                self._ended(pid, -signal.SIGSTOP)
        return bool(self._ranks)

    def _ended(self, pid: int, code: int) -> None:
        self._pass_reports_on()
        rank = self._ranks.pop(pid)
        if self._supervisor:
            self._supervisor.send("ended", rank=rank, code=code, when=time.monotonic())
        if code or rank in self._unfinished:
            # A status other than 0 is what makes an MPI launcher end the other ranks.
            self._status = self._status or RankFailure.of_exit(rank, code).status
