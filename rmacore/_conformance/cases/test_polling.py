"""Waits that block no thread: ``schedule.test()``, and ``wait_async`` of flags and schedules."""

import asyncio
import threading
import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.test_schedules import Shift, kinds
from rmacore._conformance.helpers import assert_holds, neighbours, own


@kinds
def test_testing_alone_takes_a_run_to_its_end(team, kind):
    shift = Shift(team, kind, length=100_000)
    for step in range(2):
        shift.fill(step)
        shift.plan.start()
        while not shift.plan.test():
            pass
        assert shift.plan.test()
        with pytest.raises(rma.RmaError, match="already started"):
            shift.plan.start()
        shift.plan.wait(timeout=0)
        shift.check(step)
    with pytest.raises(rma.RmaError, match="not started"):
        shift.plan.test()


@pytest.mark.ranks(2)
def test_a_test_is_false_until_the_peers_have_started(team):
    shift, go = Shift(team), team.flag()
    shift.fill(0)
    if team.rank == 0:
        shift.plan.start()
        assert shift.plan.test() is False
        for rank in range(1, team.size):
            go.add(rank=rank)
        shift.plan.wait()
    else:
        go.wait(1)
        shift.plan.run()
    shift.check(0)


def test_a_run_that_was_started_on_a_stream_is_tested(team):
    shift = Shift(team)
    with team.stream() as stream:
        for step, waiting in enumerate([None, stream]):
            shift.fill(step)
            shift.plan.start(stream=stream)
            while not shift.plan.test():
                pass
            shift.plan.wait(stream=waiting)
            stream.synchronize()
            shift.check(step)


@pytest.mark.ranks(2)
def test_tests_of_a_run_that_a_peer_has_dropped_come_to_an_end(team):
    shift = Shift(team)
    if team.rank == 0:
        shift.plan.start()
        with pytest.raises(rma.PeerError, match="dropped"):
            asyncio.run(shift.plan.wait_async())
    del shift
    team.barrier()


def test_a_flags_data_is_there_when_its_task_resumes(team):
    window, flag, (left, right) = team.window((5, 100), "i8"), team.flag(), neighbours(team)

    async def main():
        for step in range(5):
            window.at(right)[step].put(own(team, np.full(100, 10 * step + team.rank)), flag=flag)
            await flag.wait_async(step + 1)
            assert_holds(window.local[step], np.full(100, 10 * step + left))

    asyncio.run(main())


def test_many_waits_are_pending_with_no_thread_and_end_in_their_turn(team):
    flags, ended = [team.flag(), team.private_flag()], []

    async def wait(flag, n):
        await flag.wait_async(n)
        ended.append(n)

    async def main():
        threads = threading.active_count()
        tasks = [asyncio.create_task(wait(flags[n % 2], n)) for n in range(200, 0, -1)]
        await asyncio.sleep(0.01)
        assert (threading.active_count(), ended) == (threads, [])
        for total in 100, 200:
            for flag in flags:
                flag.add(100, rank=team.rank)
            await asyncio.gather(*tasks[200 - total :])
            assert sorted(ended) == list(range(1, total + 1))

    asyncio.run(main())


@kinds
def test_schedules_are_awaited_side_by_side(team, kind):
    shifts = [Shift(team, kind, length) for length in (64, 300_000)]

    async def main():
        for step in range(2):
            for shift in shifts:
                shift.fill(step)
                shift.plan.start()
            # Two tasks may await one run.
            await asyncio.gather(*(shift.plan.wait_async() for shift in shifts * 2))
            for shift in shifts:
                shift.check(step)

    asyncio.run(main())


@pytest.mark.ranks(2)
def test_an_expired_or_cancelled_wait_can_be_tried_again(team):
    shift, flag, go = Shift(team), team.flag("late"), team.flag()
    shift.fill(0)

    async def main():
        shift.plan.start()
        for wait in shift.plan.wait_async, lambda timeout=None: flag.wait_async(1, timeout):
            for limit in 0, 0.02:
                with pytest.raises(rma.WaitTimeout, match=f"waited {limit} s"):
                    await wait(timeout=limit)
            task = asyncio.create_task(wait())
            await asyncio.sleep(0.005)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        for rank in range(1, team.size):
            go.add(rank=rank)
        await asyncio.gather(shift.plan.wait_async(), flag.wait_async(team.size - 1))

    if team.rank == 0:
        asyncio.run(main())
    else:
        go.wait(1)
        flag.add(rank=0)
        shift.plan.run()
    shift.check(0)


def test_wrong_waits_are_refused(team):
    shift, flag = Shift(team), team.private_flag()

    async def main():
        with pytest.raises(rma.RmaError, match="not started"):
            await shift.plan.wait_async()
        with pytest.raises(ValueError, match="count"):
            await flag.wait_async(-1)
        with pytest.raises(ValueError, match="timeout"):
            await flag.wait_async(0, timeout=-1)
        task = asyncio.create_task(flag.wait_async(1))
        await asyncio.sleep(0)
        flag.close()
        with pytest.raises(rma.ClosedError):
            await task

    asyncio.run(main())


@pytest.mark.ranks(2)
def test_a_pending_wait_serves_its_peers_and_leaves_the_loop_free(team):
    window, flag, ticks = team.window(1, "i8"), team.flag(), []

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(0.001))

    async def main():
        ticking = asyncio.create_task(tick())
        await asyncio.sleep(0.003)
        before = len(ticks)
        await flag.wait_async(team.size - 1)
        ticking.cancel()
        assert len(ticks) > before
        assert_holds(window, [team.size - 1])

    if team.rank == 0:
        asyncio.run(main())
    else:
        time.sleep(0.1)
        window.at(0)[0].fetch_add(1)
        flag.add(rank=0)
    team.barrier()
