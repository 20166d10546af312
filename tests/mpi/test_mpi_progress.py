"""A target answers: by its thread, or else from any blocking call, even one on its own memory."""

import ctypes
import os
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rmacore as rma

pytest.importorskip("mpi4py")

ROUTES = ["mpi:messages", "mpi:rma"]
NO_THREAD = {"progress_thread": False}


def await_stop(pid):
    while "(stopped)" not in Path(f"/proc/{pid}/status").read_text():
        time.sleep(0.001)


def ask_everything(team, window):
    """Short and long, adjacent and scattered, there and back."""
    theirs, values = window.at(1), np.arange(window.local.size)
    for index in np.s_[:1], np.s_[:], np.s_[::2]:
        theirs[index].put(values[index] + 1)
        team.flush()
        np.testing.assert_array_equal(theirs[index].get(), values[index] + 1)
    assert theirs[0].fetch_add(1) == 1


@pytest.mark.parametrize("backend", ROUTES)
def test_a_rank_that_is_busy_with_anything_else_answers(backend, tmp_path):
    def sleeping(done):
        while not done.exists():
            time.sleep(0.01)

    def holding_the_gil(done):
        wait = f"timeout 25 sh -c 'until test -e {done}; do sleep 0.01; done'"
        assert ctypes.PyDLL(None).system(wait.encode()) == 0

    def main(team):
        from mpi4py import MPI

        assert team.capabilities.async_progress
        window = team.window(100_000, "i8")
        # The one-sided route applies scattered puts in Python.
        ways = [sleeping, None, *[holding_the_gil] * (backend == "mpi:messages")]
        for number, busy in enumerate(ways):
            done = tmp_path / str(number)
            if team.rank == 0:
                ask_everything(team, window)
                done.touch()
            elif busy:
                busy(done)
            MPI.COMM_WORLD.Barrier()

    rma.run(main, 2, backend=backend, timeout=30)


@pytest.mark.parametrize("backend", ROUTES)
def test_with_no_thread_calls_on_a_ranks_own_memory_serve_its_peers(backend):
    def main(team):
        assert not team.capabilities.async_progress
        words = team.window(3, "i8").at(0)
        lock, seen, tasks = words[0], words[1], words[2]
        if team.rank == 1:
            assert lock.compare_swap(0, 2) == 0
        team.barrier()
        if team.rank == 1:
            lock.swap(0)
            seen.put(1)
            team.flush()
        deadline = time.monotonic() + 20
        while team.rank == 0 and lock.compare_swap(0, 1):
            assert time.monotonic() < deadline
        while team.rank == 0 and not (
            seen.get() if backend == "mpi:messages" else seen.fetch_add(0)
        ):
            assert time.monotonic() < deadline
        team.barrier()
        taken = 0
        while tasks.fetch_add(1) < 100:
            taken += 1
            time.sleep(0.002)
        return taken

    shares = rma.run(main, 2, backend=backend, options=NO_THREAD, timeout=30)
    assert sum(shares) == 100
    assert min(shares) >= (25 if backend == "mpi:messages" else 10)


@pytest.mark.parametrize("options", [{}, NO_THREAD], ids=["thread", "none"])
def test_with_local_flag_a_call_returns_before_its_transfer_ends(options):
    def main(team):
        from mpi4py import MPI

        window, free, arrived = team.window(1 << 20, "i8"), team.flag(), team.flag()
        # A rank that is stopped cannot answer, whatever its threads.
        pids = team.allgather(os.getpid())
        if team.rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
            try:
                await_stop(pids[1])
                time.sleep(0.05)
                window.at(1).put(np.arange(1 << 20), flag=arrived, local_flag=free)
                out = window.at(1)[:9].get(local_flag=free)
                assert free.value == 0
            finally:
                os.kill(pids[1], signal.SIGCONT)
            # What was issued goes on while the application is in MPI.
            MPI.COMM_WORLD.Barrier()
            free.wait(2)
            np.testing.assert_array_equal(out, np.arange(9))
        else:
            arrived.wait(1)
            np.testing.assert_array_equal(window.local, np.arange(1 << 20))
            MPI.COMM_WORLD.Barrier()

    rma.run(main, 2, backend="mpi:messages", options=options, timeout=30)


def test_a_closed_local_flag_does_not_count_for_the_next():
    def main(team):
        window = team.window(1 << 20, "i8")
        for _ in range(5):
            with team.private_flag() as free:
                window.at(1 - team.rank).get(local_flag=free)
            with team.private_flag() as fresh:
                team.flush()
                assert fresh.value == 0

    rma.run(main, 2, backend="mpi:messages", timeout=30)


def test_below_thread_multiple_there_is_no_thread(shell):
    script = """
    import mpi4py
    mpi4py.rc.thread_level = "serialized"
    import rmacore as rma

    with rma.init("mpi:messages", timeout=20) as team:
        assert not team.capabilities.async_progress
        assert team.allreduce(1) == 2
    """
    shell.output(*shell.rmacore, "run", "-n", 2, "--backend", "mpi", shell.write("job.py", script))


def test_an_unknown_library_gets_the_link_in_python_and_explain_says_so():
    def main(team):
        from mpi4py import MPI

        from rmacore_mpi import _link

        routes = []
        for known in _link._KNOWN_LIBRARIES, _link._KNOWN_LIBRARIES * team.rank:
            with mock.patch.object(_link, "_KNOWN_LIBRARIES", known):
                other = rma.init("mpi:messages", comm=MPI.COMM_WORLD, timeout=20)
            with other:
                window, array = other.window(100_000, "i8"), np.full((3, 40_000), team.rank)
                if team.rank == 0:
                    ask_everything(other, window)
                MPI.COMM_WORLD.Barrier()
                with rma.plan_halo(other, array, rma.Block((2,), (2,)), periodic=True) as halo:
                    halo.run()
                    routes.append(halo.explain())
                assert other.allreduce(array).min(axis=1).tolist() == [1, 1, 1]
        return ["sent from Python" in route for route in routes]

    assert rma.run(main, 2, backend="mpi", timeout=30) == [[False, True]] * 2


def test_a_started_schedule_goes_on_behind_a_link_in_python():
    def main(team):
        from mpi4py import MPI

        from rmacore_mpi import _link

        with mock.patch.object(_link, "_KNOWN_LIBRARIES", ()):
            other = rma.init("mpi:messages", comm=MPI.COMM_WORLD, timeout=10)
        # So long a leg is sent only once its receiver has started.
        array = np.full((3, 40_000), team.rank)
        with other, rma.plan_halo(other, array, rma.Block((2,), (2,)), periodic=True) as halo:
            if team.rank == 0:
                halo.start()
            MPI.COMM_WORLD.Barrier()
            if team.rank == 1:
                halo.run()
            MPI.COMM_WORLD.Barrier()
            if team.rank == 0:
                halo.wait()
        return array.min(axis=1).tolist()

    assert rma.run(main, 2, backend="mpi", timeout=30) == [[1, 0, 1], [0, 1, 0]]


def test_with_no_thread_a_spin_on_a_mapped_word_serves_other_teams():
    def main(team):
        from mpi4py import MPI

        lock = team.window(1, "i8").at(0)[0]
        with rma.init("mpi:messages", comm=MPI.COMM_WORLD, options=NO_THREAD, timeout=10) as far:
            window = far.window(1, "i8")
            MPI.COMM_WORLD.Barrier()
            if team.rank == 1:
                lock.swap(1 + window.at(0)[0].fetch_add(1))
            deadline = time.monotonic() + 10
            while team.rank == 0 and not lock.fetch_add(0):
                assert time.monotonic() < deadline

    rma.run(main, 2, backend="mpi", timeout=30)


def test_peers_that_stop_in_mid_transfer_hold_up_no_other():
    """Each leaves a buffer of the target waiting, until it enters MPI again."""

    def main(team):
        window, free, go = team.window(1 << 18, "i8"), team.flag(), team.flag()
        scattered, pids = window.at(0)[::2], team.allgather(os.getpid())
        if team.rank == 0:
            go.wait(3)
        elif team.rank < 3:
            scattered.get(local_flag=free)
            go.add(rank=3)
            os.kill(os.getpid(), signal.SIGSTOP)
            free.wait(1)
            go.add(rank=0)
        else:
            go.wait(2)
            try:
                for pid in pids[1:3]:
                    await_stop(pid)
                assert not scattered.get().any()
            finally:
                for pid in pids[1:3]:
                    os.kill(pid, signal.SIGCONT)
            go.add(rank=0)

    rma.run(main, 4, backend="mpi:messages", options=NO_THREAD, timeout=30)
