"""A random rank, or the launcher, is killed, stopped or interrupted at a random moment."""

import contextlib
import itertools
import os
import re
import signal
import time
from pathlib import Path
from typing import NamedTuple

WORKLOAD = Path(__file__).with_name("workload.py")
SIZE = 3
TIMEOUT = 2
# After the timeout, the launcher's periods of grace; and the rest of start-up on a busy machine.
LIMIT = TIMEOUT + 20

# The longest pause, in seconds, between the start of a phase and the fault.
PHASES = {"launch": 0.3, "start-up": 0.05, "puts": 0.1, "schedule": 0.1, "shutdown": 0.01}
SIGNALS = signal.SIGKILL, signal.SIGSTOP, signal.SIGINT


class Fault(NamedTuple):
    victim: str
    number: signal.Signals
    phase: str

    def __str__(self):
        return f"{self.victim}-{self.number.name}-{self.phase}"


def faults(long, chance):
    """Every fault or, in short, each victim with each signal, in phases that take turns."""
    blows = list(itertools.product(("rank", "launcher"), SIGNALS))
    if long:
        every = (Fault(*blow, phase) for blow in blows for phase in PHASES)
        return [fault for fault in every if (fault.victim, fault.phase) != ("rank", "launch")]
    phases = chance.sample(list(PHASES)[1:], 4)
    turns = [Fault(*blow, phase) for blow, phase in zip(blows, itertools.cycle(phases))]
    return [*turns, Fault("launcher", signal.SIGKILL, "launch")]


def shared_files(pids):
    """The files under /dev/shm that the processes have mapped."""
    names = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            names.update(re.findall(r"/dev/shm/\S+$", Path(f"/proc/{pid}/maps").read_text(), re.M))
    return names


def send(pid, number, shell):
    if pid in shell.processes():  # In shutdown it may have gone.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def test_a_fault_ends_the_job_and_leaves_nothing(shell, backend, chance, fault, repeat):
    launcher = shell.start(
        *(*shell.rmacore, "run", "-n", SIZE, "--backend", backend, "--timeout", TIMEOUT),
        *("--grace", 2, WORKLOAD, fault.phase),
        env={"TMPDIR": str(shell.folder)},
    )
    lines, ranks = [], []
    while fault.phase != "launch" and len(ranks) < SIZE:
        lines += shell.read_lines(launcher, 1)
        ranks = [int(line.split()[1]) for line in lines if line.startswith("reached")]
    time.sleep(chance.uniform(0, PHASES[fault.phase]))

    # Until it has started, an MPI library's own files are beyond anyone's reach.
    files = shared_files(ranks) if fault.phase != "start-up" else ()
    victim = chance.choice(sorted(ranks)) if fault.victim == "rank" else launcher.pid
    send(victim, fault.number, shell)
    if (fault.victim, fault.number) == ("launcher", signal.SIGSTOP):
        time.sleep(0.3)
        send(victim, signal.SIGCONT, shell)
        send(victim, signal.SIGINT, shell)

    done = shell.finish(launcher, limit=LIMIT)
    lines += done.stdout.splitlines()
    assert "WRONG DATA" not in lines
    assert done.returncode != 0 or lines.count("checked") == SIZE, done.stderr
    if fault.victim == "rank" and fault.phase in ("puts", "schedule"):
        expected = {signal.SIGKILL: "signal 9", signal.SIGINT: "KeyboardInterrupt"}
        assert expected.get(fault.number, "WaitTimeout") in done.stderr.splitlines()[-1]
    assert not shell.leftovers()
    assert not [name for name in files if os.path.exists(name)]
    assert not os.listdir(shell.folder)
