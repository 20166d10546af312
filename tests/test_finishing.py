"""No job hangs because a rank has finished, and none that could go on is ended.

``RMACORE_BACKEND`` and ``RMACORE_OPTIONS`` (JSON) choose the route. A wait here has no timeout, so
each job has an alarm instead.
"""

import _thread
import asyncio
import ctypes
import gc
import json
import os
import signal
import threading
import time

import numpy as np
import pytest

import rmacore as rma

BACKEND = os.environ.get("RMACORE_BACKEND", "shm")
OPTIONS = json.loads(os.environ.get("RMACORE_OPTIONS", "{}"))
# Several times what the ranks take to find that a wait cannot end.
LATE = 1.2


def run(main, size):
    def with_alarm(team):
        signal.alarm(40)
        return main(team)

    return rma.run(with_alarm, size, backend=BACKEND, options=OPTIONS)


def ring(team):
    window = team.window(3, "f8")
    return rma.plan_halo(team, window, rma.Block((team.size,), (team.size,)), periodic=True)


def blamed(wait, *args, **named):
    with pytest.raises(rma.PeerError, match=r"has (finished|dropped)") as caught:
        wait(*args, **named)
    return caught.value.rank


def meet_outside(folder, team):
    """Of the ranks but 0. One that left a failed team would abandon it, and be blamed instead."""
    (folder / str(team.rank)).touch()
    while len(os.listdir(folder)) < team.size - 1:
        time.sleep(0.01)


def test_waits_that_anyone_could_end_fail_once_all_are_blocked():
    def main(team):
        flag, word, inner = team.flag(), team.window(1, "u8"), team.split(team.rank > 0)
        other, _idle = inner.flag(), team.stream()
        if team.rank:
            return [
                blamed(flag.wait, 1),
                blamed(word.at(team.rank)[0].wait_value, 1),
                blamed(rma.wait_any, [(flag, 1), (other, 1)]),
                blamed(other.wait, 1),
            ]
        return None

    assert run(main, 3) == [None, [0] * 4, [0] * 4]


def test_an_async_wait_fails_once_its_loop_has_nothing_else_to_do():
    def main(team):
        flag = team.flag()

        async def wait():
            asyncio.get_running_loop().call_later(2 * LATE, lambda: flag.add(rank=2))
            await flag.wait_async(1)

        async def wait_twice():
            await flag.wait_async(1)
            flag.add(rank=1)
            await asyncio.gather(flag.wait_async(2), flag.wait_async(3))

        if team.rank == 1:
            asyncio.run(wait())
            return blamed(flag.wait, 2)
        return blamed(asyncio.run, wait_twice()) if team.rank else None

    assert run(main, 3) == [None, 0, 0]


def test_a_collective_fails_while_the_finished_rank_closes_another_team():
    def main(team):
        _open = team.split(0)
        if team.rank == 1:
            assert blamed(team.barrier) == 0
        elif team.rank == 2:
            time.sleep(3 * LATE)
        return time.monotonic()

    _, raised, computed = run(main, 3)
    assert raised < computed


def test_a_collective_that_meets_the_close_of_its_team_fails_on_the_other_ranks_alone(tmp_path):
    def main(team):
        if team.rank:
            with pytest.raises(rma.MismatchError, match="rank 0 has finished") as caught:
                team.allreduce(1.0)
            assert isinstance(caught.value, rma.PeerError)
            meet_outside(tmp_path, team)

    run(main, 3)


def test_waits_fail_while_a_rank_is_closing_a_smaller_team(tmp_path):
    def main(team):
        flag, culprit = team.flag(), None
        with team.split(team.rank // 2):
            if team.rank:
                culprit = blamed(team.barrier) if team.rank == 1 else blamed(flag.wait, 1)
                meet_outside(tmp_path, team)
        return culprit

    assert run(main, 3) == [None, 0, 0]


def test_a_short_timeout_and_a_run_with_progress_hear_of_a_finished_rank_too():
    def main(team):
        plan, blocks = ring(team), rma.plan_blocks(team, np.zeros((2, 8)), [1 - team.rank] * 2)
        if team.rank:
            with pytest.raises(rma.WaitTimeout, match="rank 0 has finished") as caught:
                plan.run(timeout=5)
            assert isinstance(caught.value, rma.PeerError)
            assert blamed(blocks.run, progress=max) == 0

    run(main, 2)


def test_a_long_timeout_is_left_to_expire_while_a_peer_depends_on_it():
    def main(team):
        flag, never = team.flag(), team.flag()
        if team.rank == 1:
            with pytest.raises(rma.WaitTimeout):
                never.wait(1, timeout=5.2)
            flag.add(rank=2)
        elif team.rank == 2:
            flag.wait(1)

    run(main, 3)


def test_the_next_run_of_a_schedule_fails_and_then_those_that_wait_for_that_rank():
    def main(team):
        plan, flag = ring(team), team.flag()
        plan.run()
        if team.rank == 0:
            return None
        with pytest.raises(rma.PeerError, match="rank 0 has finished"):
            for _ in range(3):
                plan.run()
        return blamed(flag.wait, 1)

    assert run(main, 3) == [None, 0, 0]


def test_a_router_fails_on_a_finished_ranks_neighbour_and_then_on_the_next():
    def main(team):
        router = team.router([team.rank - 1] if team.rank else [])
        router.send(np.zeros(1), [-1])
        if team.rank == 0:
            return None
        with pytest.raises(rma.PeerError) as caught:
            for _ in range(3):
                router.send(np.zeros(1), [-1])
        return caught.value.rank

    assert run(main, 3) == [None, 0, 1]


def test_a_schedule_that_awaits_a_blocked_rank_counts_as_blocked():
    def main(team):
        flag, pair = team.flag(), team.split(team.rank > 0)
        window = pair.window((2, 1 << 17), "f8")
        peer = window.at((pair.rank + 1) % pair.size)
        plan = rma.plan_exchange(pair, [(window.local[0], peer[1])])
        if team.rank:
            return blamed(plan.run) if team.rank == 1 else blamed(flag.wait, 1)
        return None

    assert run(main, 3) == [None, 0, 0]


def test_a_finished_rank_still_does_its_part_in_a_run_that_it_started():
    def main(team):
        plan = ring(team)
        if team.rank == 0:
            plan.start()
            return
        time.sleep(LATE * (team.rank == 2))
        plan.run()
        with pytest.raises(rma.PeerError, match="rank 0 has finished"):
            for _ in range(3):
                plan.run()

    run(main, 3)


def test_a_peer_that_runs_a_dropped_schedule_is_told():
    def main(team):
        plan, told = ring(team), team.flag()
        plan.run()
        if team.rank == 0:
            del plan
            gc.collect()
            told.wait(1)
            return
        with pytest.raises(rma.PeerError, match="rank 0 has dropped"):
            for _ in range(3):
                plan.run()
        told.add(rank=0)

    run(main, 2)


def test_a_wait_is_left_alone_while_anything_could_still_signal():
    def later(call):
        time.sleep(LATE)
        call()

    def main(team):
        flag, never = team.flag(), team.flag()
        word = team.window(1, "u8").at(team.rank)[0]
        if team.rank == 0:
            return
        add = lambda: flag.add(rank=1)  # noqa: E731
        if team.rank == 2:
            # A rank that computes, one whose wait will expire, and one with a thread.
            later(add)
            with pytest.raises(rma.WaitTimeout):
                never.wait(1, timeout=LATE)
            add()
            threading.Thread(target=later, args=[add], name="rmacore-x").start()
            flag.wait(1)
            return
        flag.wait(3)
        flag.add(rank=2)
        _thread.start_new_thread(later, (add,))
        time.sleep(0.01)
        flag.wait(4)
        with team.stream() as stream:
            stream.launch(later, add)
            flag.wait(5)
        # A C thread stands for a kernel: it reads eight bytes from a pipe into the word.
        readable, writable = os.pipe()
        if (child := os.fork()) == 0:
            time.sleep(LATE)
            os.write(writable, np.uint64(7).tobytes())
            os._exit(0)
        request = AioRequest(readable, 0, 0, word.address, 8, notify=1)
        assert ctypes.CDLL(None).aio_read(ctypes.byref(request)) == 0
        word.wait_value(7)
        os.waitpid(child, 0)

    run(main, 3)


class AioRequest(ctypes.Structure):
    """glibc's ``struct aiocb``, whose reads a thread of the C library does."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("descriptor", "operation", "priority")),
        ("buffer", ctypes.c_void_p),
        ("nbytes", ctypes.c_size_t),
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("rest", ctypes.c_char * 256),
    )


def test_a_rank_that_is_blocked_on_a_team_with_other_ranks_may_yet_signal():
    def main(team):
        outer, inner = team.flag(), team.split(team.rank < 3)
        flag = inner.flag()
        if team.rank == 0:
            inner.close()
        elif team.rank == 1:
            flag.wait(1)
        elif team.rank == 2:
            outer.wait(1)
            flag.add(rank=1)
        else:
            time.sleep(LATE)
            outer.add(rank=2)

    run(main, 4)


def test_a_call_that_stalls_says_so_once_and_goes_on(shell):
    script = f"""
    import asyncio, time, rmacore as rma

    def main(team):
        flag = team.flag("late")
        if team.rank == 1:
            flag.wait(1)
        elif team.rank == 2:
            asyncio.run(flag.wait_async(1))
        elif team.rank == 3:
            time.sleep(3)
            flag.add(rank=1)
            flag.add(rank=2)

    rma.run(main, 4, backend={BACKEND!r}, options={OPTIONS!r})
    """
    command = *shell.python, shell.write("job.py", script)
    done = shell.run(*command, env={"RMACORE_STALL": "1"})
    assert done.returncode == 0, done.stderr
    for rank in 1, 2:
        [line] = [line for line in done.stderr.splitlines() if f"rank {rank} of 4" in line]
        assert "1 s for flag 'late' to reach 1" in line
        assert line.endswith("rank 0 has finished")


def test_a_stall_time_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("RMACORE_STALL", "soon")
    with pytest.raises(ValueError, match="RMACORE_STALL is 'soon'"):
        rma.init("shm")
