"""What the backend must not do to the driver's state, and the driver's limits, as cases.

They hold on a real GPU as on the stand-in.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cupy
import numpy as np
import pytest
from cuda.bindings import driver as cu

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own
from rmacore_device import _exchanges, _gpu

SITS = """
#include <rmacore.h>

extern "C" __global__ void sit(rmacore_word flag, long long *was_released) {
    *was_released = rmacore_flag_wait(flag, 1, 10.0);
}
"""


def shift(team):
    window = filled(team, [team.rank + 1, 0])
    return window, rma.plan_exchange(team, [(window.local[:1], window.at(neighbours(team)[1])[1:])])


def test_only_allocating_waits_for_a_kernel_of_the_application(team):
    kernel = cupy.RawKernel(SITS, "sit", options=(f"-I{rma.get_include()}",))
    first, second = team.window(16 << 20, "u1"), team.window(16 << 20, "u1")
    go, was_released, stream = team.flag(), own(team, [0]), team.stream()
    first.close()
    del first
    stream.launch(kernel, (1,), (1,), (np.uint64(go.handle(team.rank)), was_released))
    for _ in range(3):
        team.barrier()
        second.close()
        team.flush()
    go.add(rank=team.rank)
    stream.synchronize()
    assert_holds(was_released, [1])


@pytest.mark.parametrize("captured", ["the team's", "the application's", "current", "blocking"])
def test_a_capture_is_refused_and_neither_it_nor_the_team_is_ruined(team, captured):
    (window, plan), flag, stream = shift(team), team.flag(), team.stream()
    source, word = own(team, [9]), team.window(1, "u8").at(team.rank)[0]
    capture = cupy.cuda.Stream(non_blocking=captured != "blocking")
    if captured == "the team's":
        capture = cupy.cuda.Stream.from_external(stream)
    streams = {"the team's": [stream], "the application's": [capture]}.get(captured, [None, stream])

    @contextlib.contextmanager
    def refused():
        with capture if captured == "current" else contextlib.nullcontext():
            capture.begin_capture()
            try:
                with pytest.raises(ValueError, match="capturing a CUDA graph"):
                    yield
            finally:
                capture.end_capture()

    team.flush()
    for given in streams:
        for call in (
            lambda **queued: window.at(team.rank)[:1].put(source, **queued),
            lambda **queued: flag.add(rank=team.rank, **queued),
            lambda **queued: flag.wait(1, **queued),
            lambda **queued: word.wait_value(1, **queued),
            plan.run,
            plan.start,
        ):
            with refused():
                call(stream=given)
        plan.start()
        with refused():
            plan.wait(stream=given)
        plan.wait()
    stream.synchronize()
    assert (flag.value, *window.local.tolist()) == (0, team.rank + 1, neighbours(team)[0] + 1)


@contextlib.contextmanager
def impatience(team):
    """A short timeout, for the waits of the backend alone."""
    with mock.patch.dict(vars(team._transport._here), timeout=0.05):
        yield


@pytest.mark.parametrize("work", ["puts", "kernels", "schedules"])
def test_a_full_stream_refuses_a_call_in_time_and_loses_nothing(team, work):
    (_, plan), go, count, stream = shift(team), team.flag(), team.flag(), team.stream()
    window, source = team.window(1, "i8"), own(team, [1])
    call = {
        "puts": lambda: window.at(team.rank).put(source, flag=count, stream=stream),
        "kernels": lambda: stream.launch(cupy.add, window.local, source, window.local),
        "schedules": lambda: plan.run(stream=stream),
    }[work]
    call()
    stream.synchronize()
    team.barrier()
    go.wait(1, stream=stream)
    accepted = 1
    with impatience(team), pytest.raises(rma.WaitTimeout, match=r"room on .* not queued"):
        for _ in range(2000):
            call()
            accepted += 1
    go.add(rank=team.rank)
    assert accepted > {"puts": 250, "kernels": 150, "schedules": 80}[work]
    for _ in range(1100 if work == "puts" else 1):
        call()
        accepted += 1
    stream.synchronize()
    if work == "schedules":
        assert len(set(team.allgather(accepted))) == 1
    else:
        assert accepted == (count.value if work == "puts" else int(window.local[0]))


def test_a_stream_that_stays_full_in_the_middle_of_a_call_fails(team):
    window, go, arrived, stream = team.window(9000, "i8"), team.flag(), team.flag(), team.stream()
    go.wait(1, stream=stream)
    with (
        impatience(team),
        mock.patch("rmacore_device._movers._STAGE_BYTES", 64),
        pytest.raises(rma.WaitTimeout, match="room on"),
    ):
        window.at(team.rank).put(np.arange(1, 9001), flag=arrived, stream=stream)
    with pytest.raises(rma.RmaError, match="stayed full"):
        stream.synchronize()
    assert (arrived.value, int(window.local.max())) == (0, 0)


@pytest.mark.ranks(least=2)
def test_a_large_transfer_into_an_own_array_is_few_launches(team):
    length, stream = 4000 * team.size, team.stream()
    rows, columns = (
        rma.Block((length, team.size), grid) for grid in [(team.size, 1), (1, team.size)]
    )
    whole = np.arange(length * team.size).reshape(length, -1)
    source, target = own(team, whole[rows.slices(team.rank)]), own(team, np.zeros((length, 1), int))
    with mock.patch.object(_exchanges, "STAGING_BYTES", 64):
        plan = rma.plan_reshard(team, source, rows, target, columns)
    submit = _gpu.Launch.submit
    with mock.patch.object(_gpu.Launch, "submit", autospec=True, side_effect=submit) as spy:
        plan.run(stream=stream)
    stream.synchronize()
    assert spy.call_count <= 52
    assert_holds(target, whole[columns.slices(team.rank)])


@pytest.mark.parametrize("caller", ["on another GPU", "a new thread"])
def test_the_callers_gpu_is_left_as_it_was(team, caller):
    (window, plan), flag, source = shift(team), team.flag(), own(team, [7])
    other = (cupy.cuda.Device().id + 1) % cu.cuDeviceGetCount()[1]

    def use():
        before, stream, target = int(cu.cuCtxGetCurrent()[1]), team.stream(), team.window(1, "i8")
        for call in (
            team.flush,
            team.barrier,
            lambda: target.at(team.rank).put(source, flag=flag, stream=stream),
            lambda: flag.wait(1),
            lambda: target.at(team.rank)[0].fetch_add(1),
            lambda: flag.handle(team.rank),
            plan.run,
            lambda: plan.run(stream=stream),
            stream.synchronize,
            lambda: team.split(0).close(),
            stream.close,
            plan.close,
        ):
            call()
            assert int(cu.cuCtxGetCurrent()[1]) == before
        return target.at(team.rank).get()

    team.flush()
    if caller == "a new thread":
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(use).result()
    else:
        with cupy.cuda.Device(other):
            result = use()
    assert_holds(result, [8])
    assert_holds(window, [team.rank + 1, neighbours(team)[0] + 1])


@pytest.mark.ranks(least=2)
def test_a_view_that_has_outlived_its_team_is_refused(team):
    window = team.window(1, "i8")
    with team.split(0) as brief:
        view = brief.window(2 << 20, "i8").view(neighbours(brief)[1])[:1]
    with pytest.raises(ValueError, match="not memory that CUDA knows"):
        window.at(team.rank).put(view)


def test_arrays_and_masks_on_the_gpu_index(team):
    values = np.arange(12).reshape(4, 3)
    window, rows = filled(team, values), np.array([3, 0, -2])
    region = window.at(neighbours(team)[1])
    for index in rows, values % 5 == 0, np.array(2), np.array(True):
        assert_holds(region[own(team, index)].get(), values[index])
    assert_holds(region[own(team, rows), 1:].get(), values[rows, 1:])
    with pytest.raises(IndexError, match="out of bounds"):
        region[own(team, [4])]
    with pytest.raises(IndexError, match="float64"):
        region[own(team, [1.0])]


def test_lists_of_ghosts_may_be_on_the_gpu(team):
    left, _ = neighbours(team)
    rows = own(team, [team.rank + 1, 0])
    rma.plan_ghosts(team, rows, *(own(team, [each]) for each in (team.rank, left, left))).run()
    assert_holds(rows, [team.rank + 1, left + 1])


def test_a_repeated_put_follows_its_source_and_its_flag(team):
    window, flags, stream = team.window(4, "i8"), [team.flag(), team.flag()], team.stream()
    values, region = own(team, np.arange(8)), window.at(team.rank)
    for turn in range(2):
        for index in np.s_[:4], np.s_[4:], np.s_[::2], np.s_[:1]:
            region.put(values[index], flag=flags[turn], stream=stream)
            stream.synchronize()
            assert_holds(window, np.broadcast_to(np.arange(8)[index], 4))
    assert [flag.value for flag in flags] == [4, 4]
