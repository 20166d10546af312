"""What the device backend owes beyond the conformance suite, as cases for the same runner.

They hold on a real GPU as on the stand-in, and in one hardware queue.
"""

import gc
import os
import time
from unittest import mock

import cupy
import numpy as np
import pytest
from cuda.bindings import driver as cu

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read
from rmacore_device import _gpu


def assign(target, source):
    target[...] = source


def assign_late(target, source):
    """Queues an assignment on the current stream that happens only after a while."""
    cupy.cuda.get_current_stream().launch_host_func(time.sleep, 0.05)
    target[...] = source


class ByInterface:
    """Another library's array, made on ``stream``."""

    def __init__(self, array, stream):
        self._array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": stream.ptr}


class ByDLPack:
    def __init__(self, array, stream):
        self._array, self._stream = array, stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **settings):
        with self._stream:
            return self._array.__dlpack__(**settings)


@pytest.mark.parametrize("protocol", [ByInterface, ByDLPack])
@pytest.mark.parametrize("way", ["call", "stream", "plan"])
def test_a_source_is_read_after_the_stream_that_produces_it(team, protocol, way):
    window, source = team.window(8, "i8"), own(team, np.zeros(8, "i8"))
    producer, stream = cupy.cuda.Stream(non_blocking=True), team.stream()
    foreign, here = protocol(source, producer), window.at(team.rank)
    plan = rma.plan_exchange(team, [(rma.local(foreign), here)])
    with producer:
        assign_late(source, 7)
    if way == "plan":
        plan.run(stream=stream)
    else:
        here.put(foreign, stream=stream if way == "stream" else None)
    stream.synchronize()
    assert_holds(window, [7] * 8)


@pytest.mark.parametrize("sent_by", ["put", "queued put", "flag", "queued flag", "barrier"])
def test_what_is_on_the_current_stream_comes_first(team, sent_by):
    left, right = neighbours(team)
    window, arrived, stream = team.window(2, "i8"), team.flag(), team.stream()
    stream = stream if sent_by.startswith("queued") else None
    with cupy.cuda.Stream(non_blocking=True):
        assign_late(window.local[:1], team.rank + 1)
        if sent_by.endswith("put"):
            window.at(right)[1:].put(window.local[:1], flag=arrived, stream=stream)
        elif sent_by == "barrier":
            team.barrier()
        else:
            arrived.add(rank=right, stream=stream)
    arrived.wait(int(sent_by != "barrier"))
    place = window.at(team.rank)[1] if sent_by.endswith("put") else window.at(left)[0]
    assert_holds(place.get(), left + 1)


def test_the_applications_stream_serves_and_reports_at_its_next_use(team):
    left, right = neighbours(team)
    window, arrived, never = team.window(2, "i8"), team.flag(), team.flag("never")
    source, stream = own(team, [0]), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.get_current_stream().synchronize()
    with stream:
        assign_late(source, team.rank + 1)
    window.at(right)[:1].put(source, flag=arrived, stream=stream)
    arrived.wait(1, stream=stream)
    never.wait(1, timeout=0.01, stream=stream)
    window.at(team.rank)[1:].put(source, stream=stream)
    stream.synchronize()
    with pytest.raises(rma.WaitTimeout, match="never"):
        arrived.wait(1, stream=stream)
    arrived.wait(1, stream=stream)
    assert_holds(window, [left + 1, 0])
    with pytest.raises(TypeError, match="not int"):
        arrived.wait(1, stream=stream.ptr)


def test_closing_a_flag_fails_the_applications_stream_that_waits_on_it(team):
    never, stream = team.flag("never"), cupy.cuda.Stream(non_blocking=True)
    never.wait(1, stream=stream)
    never.close()
    with pytest.raises(rma.ClosedError, match="never"):
        team.flush()


def test_closing_the_team_reports_a_wait_that_it_gives_up_on_the_applications_stream(team):
    team.flag().wait(1, stream=cupy.cuda.Stream(non_blocking=True))
    with pytest.raises(RuntimeWarning, match="skipped"):
        team.close()


@pytest.mark.ranks(2)
def test_a_rank_that_has_finished_still_serves_a_run_on_the_applications_stream(team):
    theirs = cupy.cuda.Stream(non_blocking=True)
    with team.split(0) as pair:
        window, other = filled(pair, [pair.rank + 1, 0]), 1 - pair.rank
        plan = rma.plan_exchange(pair, [(window.local[:1], window.at(other)[1:])])
        if pair.rank == 0:
            theirs.launch_host_func(time.sleep, 0.8)
            plan.run(stream=theirs)
        else:
            stream = pair.stream()
            plan.run(stream=stream)
            stream.synchronize()
            assert_holds(window, [2, 1])


@pytest.mark.ranks(2)
def test_a_queued_run_that_a_peer_has_dropped_comes_to_an_end(team):
    window, stream = filled(team, [1, 0]), team.stream()
    plan = rma.plan_exchange(team, [(window.local[:1], window.at(1 - team.rank)[1:])])
    if team.rank == 0:
        del plan
        gc.collect()
    else:
        plan.run(stream=stream)
        with pytest.raises(rma.PeerError, match="rank 0 has dropped"):
            stream.synchronize()
    team.barrier()


def test_cupy_takes_a_stream_of_the_team(team):
    window, stream = team.window(1, "i8"), team.stream()
    with cupy.cuda.Stream.from_external(stream):
        assign_late(window.local, 3)
    stream.synchronize()
    assert_holds(window, [3])


def test_host_memory_is_read_and_written_in_its_turn(team, rng):
    values = rng.integers(0, 99, 300_001)
    first, second = filled(team, values), team.window(values.size, "i8")
    go, stream, relay = team.flag(), team.stream(), np.zeros(2 * values.size, "i8")[::2]
    go.wait(1, stream=stream)
    first.at(team.rank).get(relay, stream=stream)
    second.at(team.rank)[::-1].put(relay, stream=stream)
    assert not relay.any()
    go.add(rank=team.rank)
    # Through CuPy, which does nothing for rmacore meanwhile.
    cupy.cuda.Stream.from_external(stream).synchronize()
    assert_holds(second, values[::-1])


def test_nothing_is_sent_after_a_wait_that_expired(team):
    window, words = team.window(3, "i8"), team.window(1, "u8")
    never, arrived, stream = team.flag("never"), team.flag(), team.stream()
    here, source, out = window.at(team.rank), own(team, [1]), np.full(3, -1)
    never.wait(1, timeout=0.05, stream=stream)
    here[:1].put(source, flag=arrived, stream=stream)
    here[1:2].put(np.array([1]), stream=stream)
    here[2:].accumulate(source, stream=stream)
    here.get(out, stream=stream)
    words.at(team.rank)[0].write_value(1, stream=stream)
    with pytest.raises(rma.WaitTimeout, match=r"never.* value is 0"):
        stream.synchronize()
    assert (arrived.value, read(words)[0], *read(window), *out) == (0, 0, 0, 0, 0, -1, -1, -1)
    here.put(np.arange(3), flag=arrived, stream=stream)
    stream.synchronize()
    assert (arrived.value, *read(window)) == (1, 0, 1, 2)


def test_a_kernels_error_is_raised_once_and_later_work_is_skipped(team):
    window, stream = team.window(2, "i8"), team.stream()
    window.at(team.rank)[0].put(1, stream=stream)
    stream.launch({}.pop, "first")
    window.at(team.rank)[1].put(1, stream=stream)
    with pytest.raises(KeyError, match="first"):
        stream.synchronize()
    stream.synchronize()
    assert_holds(window, [1, 0])


def test_calls_within_a_kernel_are_queued_on_its_stream(team):
    word, go = team.window(1, "u8").at(team.rank)[0], team.flag()
    one, two = team.stream(), team.stream()
    two.launch(go.wait, 1)
    two.launch(word.write_value, 2)
    one.launch(word.wait_value, 2)
    with pytest.raises(rma.WaitTimeout):
        one.synchronize(timeout=0.01)
    go.add(rank=team.rank)
    one.synchronize()


RELAY = """
#include <rmacore.h>

extern "C" __global__ void relay(rmacore_word *word, unsigned long long awaited, long long *held) {
    *held = rmacore_wait_value(word, awaited, RMACORE_GEQ, awaited < 9 ? 20.0 : 0.01);
    if (*held) rmacore_write_value(word, awaited + 1);
}
"""


def test_a_running_kernel_waits_and_writes_through_the_header(team):
    kernel = cupy.RawKernel(RELAY, "relay", options=(f"-I{rma.get_include()}",))
    word, held = team.window(1, "u8").at(team.rank)[0], own(team, [-1] * 3)
    one, two = team.stream(), team.stream()

    def relay(turn, awaited):
        kernel((1,), (1,), (np.uint64(word.address), np.uint64(awaited), held[turn:]))

    relay(0, 0)  # A kernel's first launch must not come behind a wait.
    word.wait_value(1)
    word.write_value(2, stream=two)
    one.launch(relay, 1, 2)
    word.wait_value(3, stream=two)
    two.launch(relay, 2, 9)
    two.synchronize()
    assert (word.read_value(), *read(held)) == (3, 1, 1, 0)


def four_plans(team):
    """A halo, ghosts, a reshard and blocks, each with its array and what one run leaves in it."""
    rank, size = team.rank, team.size
    left, right = neighbours(team)
    halo = filled(team, [0, rank + 1, 0])
    rows = own(team, [rank + 1, 0])
    slab, column = own(team, np.full((1, size), rank + 1)), own(team, np.zeros((size, 1), "i8"))
    blocks = filled(team, np.full((3, 4), rank + 1))
    by_rows, by_columns = rma.Block((size, size), (size, 1)), rma.Block((size, size), (1, size))
    return [
        (
            rma.plan_halo(team, halo, rma.Block((size,), (size,)), periodic=True),
            (halo, [left + 1, rank + 1, right + 1]),
        ),
        (rma.plan_ghosts(team, rows, [rank], [left], [left]), (rows, [rank + 1, left + 1])),
        (
            rma.plan_reshard(team, slab, by_rows, column, by_columns),
            (column, np.arange(size)[:, None] + 1),
        ),
        (
            rma.plan_blocks(team, blocks, [right] * 3, [0, 1, 2], scratch=32),
            (blocks, np.full((3, 4), left + 1)),
        ),
    ]


@pytest.mark.ranks(least=2)
def test_every_plan_runs_on_a_stream_with_no_help_from_the_host(team):
    plans, stream = four_plans(team), team.stream()
    # One rank at a time, so that a call which waited for a peer would never return.
    for rank in range(team.size):
        if rank == team.rank:
            for plan, _ in plans:
                plan.run(stream=stream)
        team.barrier()
    cupy.cuda.Stream.from_external(stream).synchronize()
    for _, (array, expected) in plans:
        assert_holds(array, expected)


@pytest.mark.ranks(least=2)
def test_queued_schedules_start_and_end_in_any_order(team, rng):
    plans, stream = four_plans(team), team.stream()
    starts, waits = (rng.permuted([range(4)] * team.size, axis=1)[team.rank] for _ in range(2))
    for index in starts:
        plans[index][0].start(stream=stream)
    for index in waits:
        plans[index][0].wait(stream=stream)
    stream.synchronize()
    for _, (array, expected) in plans:
        assert_holds(array, expected)


@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("timeout", [None, 30])
def test_later_runs_start_in_any_order_too(team, timeout):
    shifts, stream = [shift(team), shift(team)], team.stream()
    for turn in range(3):
        for _, plan in shifts[:: (-1) ** team.rank]:
            plan.start(stream=stream)
        for _, plan in shifts:
            plan.wait(stream=stream, timeout=timeout)
        if turn:
            stream.synchronize()
    for window, _ in shifts:
        assert_holds(window, [team.rank + 1, neighbours(team)[0] + 1])


def shift(team):
    window = filled(team, [team.rank + 1, 0])
    _, right = neighbours(team)
    return window, rma.plan_exchange(team, [(window.local[:1], window.at(right)[1:])])


@pytest.mark.ranks(least=2)
def test_a_queued_wait_for_a_schedule_expires_and_can_be_tried_again(team):
    (window, plan), stream = shift(team), team.stream()
    if team.rank == 0:
        plan.run(timeout=0.02, stream=stream)
        with pytest.raises(rma.WaitTimeout, match=r"0.02 s for .*plan_exchange"):
            stream.synchronize()
    team.barrier()
    # Where streams may share a hardware queue, keeping the deadline can cost the schedule.
    if "STANDIN_GPUS" not in os.environ or "STANDIN_ONE_QUEUE" in os.environ:
        return
    if team.rank:
        plan.start()
    plan.wait()
    assert_holds(window, [team.rank + 1, neighbours(team)[0] + 1])


@pytest.mark.ranks(least=2)
def test_closing_a_stream_breaks_off_the_schedule_that_it_waits_for(team):
    (window, plan), stream = shift(team), team.stream()
    if team.rank == 0:
        plan.run(stream=stream)
        with pytest.raises(RuntimeWarning, match="skipped"):
            stream.close()
        with pytest.raises(rma.RmaError, match="broken off"):
            plan.run()
    team.barrier()
    assert_holds(window, [team.rank + 1, 0])


def test_a_schedule_behind_a_wait_that_expired_sends_nothing(team):
    (window, plan), never, stream = shift(team), team.flag("never"), team.stream()
    never.wait(1, timeout=0.05, stream=stream)
    plan.run(stream=stream)
    with pytest.raises(rma.WaitTimeout, match="never"):
        stream.synchronize()
    team.barrier()
    assert_holds(window, [team.rank + 1, 0])


def test_all_of_a_halo_is_one_launch(team):
    layout = rma.Block((6 * team.size, 6, 6), (team.size, 1, 1))
    window, stream = team.window(layout.local_shape(team.rank, halo=1), "f8"), team.stream()
    plan = rma.plan_halo(team, window, layout, periodic=True)
    with mock.patch.object(
        _gpu.Launch, "submit", autospec=True, side_effect=_gpu.Launch.submit
    ) as spy:
        plan.run(stream=stream)
    stream.synchronize()
    kernels = [call.args[0].kernel for call in spy.call_args_list]
    assert [kernel for kernel in kernels if "copy" in kernel] == ["copy_batch"]


def test_nothing_is_allocated_or_freed_behind_a_wait(team, rng):
    values, order = np.arange(1_100_000), rng.permutation(500)
    window, large, go = filled(team, values), team.window(9 << 20, "u1"), team.flag()
    stream = team.stream()
    go.wait(1, stream=stream)
    large.close()
    del large
    other = team.stream()
    many = window.at(team.rank)[:600_000].get(stream=stream)
    few = window.at(team.rank)[order].get(stream=other)
    go.add(rank=team.rank)
    stream.synchronize()
    other.synchronize()
    assert_holds(many, values[:600_000])
    assert_holds(few, order)


def test_an_allocation_that_a_wait_holds_up_is_refused_on_every_rank(team):
    go, stream = team.flag(), team.stream()
    if team.rank == 0:
        go.wait(1, stream=stream)
    with (
        mock.patch.object(_gpu, "PATIENCE", 0.02),
        pytest.raises(rma.RmaError, match="before queueing"),
    ):
        team.window(9 << 20, "u1")
    go.add(rank=team.rank)
    assert team.window(9 << 20, "u1").local.nbytes == 9 << 20


def test_closed_windows_give_their_memory_back(team):
    def free_bytes():
        team.window(1, "u1").close()  # Only allocating frees.
        team.barrier()
        return cu.cuMemGetInfo()[1]

    before = free_bytes()
    for _ in range(3):
        team.window(16 << 20, "u1").close()
    assert free_bytes() > before - (16 << 20)
