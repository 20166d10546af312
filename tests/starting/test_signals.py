"""Signals to the launcher reach the ranks, as under mpiexec and srun."""

import os
import signal
import time
from pathlib import Path

import pytest

# Rank 1 takes longer to save than the survivors of a failure are given.
CHECKPOINTING = """
    def main(team):
        def save(number, frame):
            time.sleep({seconds} * team.rank)
            open(f"checkpoint {{team.rank}}", "w").close()
            sys.exit({status})
        signal.signal({number}, save)
        team.barrier()
        print("ready", flush=True)
        while True:
            time.sleep(0.01)
"""
DEAF = """
    signal.signal(signal.SIGTERM, lambda *_: print("heard", flush=True))
    signal.signal(signal.SIGINT, lambda *_: print("heard", flush=True))
    rma.init().barrier()
    print("ready", flush=True)
    while True:
        time.sleep(0.01)
"""


def signalled(shell, command, number):
    process = shell.start(*command)
    assert shell.read_lines(process, 2) == ["ready"] * 2
    process.send_signal(number)
    return process


def checkpoints(shell):
    return len(list(shell.folder.glob("checkpoint *")))


@pytest.mark.parametrize(
    ("number", "seconds", "status"),
    [(signal.SIGTERM, 3, 99), (signal.SIGUSR1, 0.2, 0), (signal.SIGINT, 0.2, 0)],
)
def test_every_rank_saves_its_checkpoint(shell, job, number, seconds, status):
    script = CHECKPOINTING.format(number=number, seconds=seconds, status=status)
    done = shell.finish(signalled(shell, job(script + "    main(rma.init())"), number))
    assert (checkpoints(shell), done.returncode) == (2, status), done.stderr
    assert not shell.leftovers()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 0)])
def test_a_sweep_of_seeds_passes_signals_on_and_waits(shell, job, backend, number, status):
    if backend != "sim":
        pytest.skip("only sim has seeds")
    script = CHECKPOINTING.format(number=number, seconds=0.2, status=0) + "    main(rma.init())"
    process = signalled(shell, job(script, "--seeds", 1), number)
    assert (process.wait(20), checkpoints(shell)) == (status, 2)
    assert ("passed" in shell.finish(process).stderr) == (status == 0)


def test_the_caller_of_run_passes_sigterm_on_and_then_dies_of_it(shell, driver, processes):
    script = CHECKPOINTING.format(number=signal.SIGTERM, seconds=0.2, status=0)
    done = shell.finish(signalled(shell, driver(script + "    rma.run(main, 2)"), signal.SIGTERM))
    assert (checkpoints(shell), done.returncode) == (2, -signal.SIGTERM)
    assert not shell.leftovers()


def test_ranks_are_killed_when_the_grace_is_over(shell, job):
    done = shell.finish(signalled(shell, job(DEAF, "--grace", 0.5), signal.SIGTERM), limit=20)
    assert (done.returncode, done.stdout.count("heard")) == (128 + signal.SIGTERM, 2)
    assert "--grace" in done.stderr
    assert not shell.leftovers()


def test_a_signal_that_slurm_sends_to_every_process_is_heard_once(shell, job, backend, processes):
    if backend != "shm":
        pytest.skip("mpiexec would look for the rest of Slurm")
    script = """
        for number in signal.SIGUSR2, signal.SIGTERM:
            signal.signal(number, lambda number, frame: print(signal.Signals(number).name))
        print(os.getpgrp())
        while True:
            time.sleep(0.01)
    """
    process = shell.start(*job(script, "-n", 1), env={"SLURM_JOB_ID": "1"})
    os.killpg(int(shell.read_lines(process, 1)[0]), signal.SIGUSR2)
    assert shell.read_lines(process, 1) == ["SIGUSR2"]
    process.send_signal(signal.SIGUSR2)
    process.send_signal(signal.SIGTERM)
    assert shell.read_lines(process, 1) == ["SIGTERM"]


def test_a_second_ctrl_c_kills_at_once(shell, job):
    process = signalled(shell, job(DEAF, "--grace", "inf"), signal.SIGINT)
    assert shell.read_lines(process, 2) == ["heard"] * 2
    process.send_signal(signal.SIGINT)
    assert shell.finish(process, limit=20).returncode == 128 + signal.SIGINT
    assert not shell.leftovers()


def test_ctrl_z_stops_the_ranks_until_the_launcher_goes_on(shell, job, processes):
    def await_state(pids, stopped):
        deadline = time.monotonic() + 20
        while any((") T " in Path(f"/proc/{pid}/stat").read_text()) != stopped for pid in pids):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    process = shell.start(*job("rma.init(); print(os.getpid()); time.sleep(100)"))
    pids = [process.pid, *shell.read_lines(process, 2)]
    process.send_signal(signal.SIGTSTP)
    await_state(pids, stopped=True)
    process.send_signal(signal.SIGCONT)
    await_state(pids, stopped=False)


def test_ranks_die_with_a_caller_whose_fork_lives_on(shell, driver, processes):
    script = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def main(team):
            print(os.getpid())
            time.sleep(100)
        threading.Thread(target=rma.run, args=(main, 1)).start()
        signal.signal(signal.SIGUSR1, lambda *_: print(os.fork() or time.sleep(100), flush=True))
        while True:
            time.sleep(0.01)
    """
    caller = shell.start(*driver(script))
    (rank,) = shell.read_lines(caller, 1)
    caller.send_signal(signal.SIGUSR1)
    shell.read_lines(caller, 1)
    caller.kill()
    deadline = time.monotonic() + 20
    while int(rank) in shell.processes():
        assert time.monotonic() < deadline
        time.sleep(0.02)
