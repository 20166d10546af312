"""Puts and waits from several threads of a rank."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rmacore._conformance.helpers import assert_holds, filled, neighbours, read

pytestmark = pytest.mark.needs("threads")
THREADS = 3


def on_threads(work):
    # Not in a `with`, which would hide one thread's error behind another's endless wait.
    pool = ThreadPoolExecutor(THREADS)
    results = list(pool.map(work, range(THREADS)))
    pool.shutdown()
    return results


def test_threads_put_and_wait_side_by_side(team):
    left, right = neighbours(team)
    window = team.window((THREADS, 15, 200), "i8")
    flags = [team.flag() for _ in range(THREADS)]

    def work(thread):
        for step in range(15):
            window.at(right)[thread, step].put(step + 100 * team.rank, flag=flags[thread])
            flags[thread].wait(step + 1)
            assert (read(window, (thread, step)) == step + 100 * left).all()

    on_threads(work)


def test_threads_share_one_flag(team):
    _, right = neighbours(team)
    flag = team.flag()

    def work(thread):
        for _ in range(50):
            flag.add(rank=right)
        flag.wait(50 * THREADS)

    on_threads(work)
    team.barrier()
    assert flag.value == 50 * THREADS


def test_each_thread_gets_its_own_answer(team):
    _, right = neighbours(team)
    window = filled(team, np.arange(THREADS)[:, None] + np.full(50, 10 * team.rank))

    def work(thread):
        for _ in range(10):
            assert_holds(window.at(right)[thread].get(), np.full(50, thread + 10 * right))

    on_threads(work)


def test_a_waiting_thread_holds_up_neither_collectives_nor_puts(team):
    left, right = neighbours(team)
    window, arrived = team.window(1, "i8"), team.flag()

    def receive():
        arrived.wait(1)
        return read(window)

    pool = ThreadPoolExecutor(1)
    received = pool.submit(receive)
    for step in range(5):
        assert team.allreduce(step) == step * team.size
    window.at(right).put(team.rank + 1, flag=arrived)
    assert_holds(received.result(), [left + 1])
    pool.shutdown()
