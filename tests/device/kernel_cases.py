"""The paths of the copy and reduce kernels that the conformance suite's small arrays miss."""

import time
from unittest import mock

import cupy
import ml_dtypes
import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read
from rmacore_device import _cuda_stream, _exchanges, _movers

UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}


def test_large_copies_between_any_orders_of_axes(team, rng):
    for dtype in ("u1", "u2", "f4", "f8", "c16"):
        shape = rng.permutation([rng.choice([48, 47]), 64, rng.choice([25, 32])])
        values = rng.integers(0, 200, shape).astype(dtype)
        axes, step = tuple(rng.permutation(3).tolist()), int(rng.choice([1, -1]))
        source, expected = own(team, values).transpose(axes), values.transpose(axes)
        for order in "CF":
            with team.window(expected.shape, dtype, order) as window:
                window.at(team.rank)[::step].put(source)
                assert_holds(window, expected[::step])


def test_large_copies_with_ragged_ends(team, rng):
    values = rng.integers(1, 200, 70_100, "u1")
    source = own(team, values)
    for start, offset, length in (3, 3, 70_001), (0, 0, 70_015), (4, 8, 70_000), (1, 2, 70_000):
        with team.window(values.size, "u1") as window:
            window.at(team.rank)[offset : offset + length].put(source[start : start + length])
            expected = np.zeros_like(values)
            expected[offset : offset + length] = values[start : start + length]
            assert_holds(window, expected)


@pytest.mark.parametrize("op", UFUNCS)
def test_every_type_reduces_as_in_numpy(team, rng, op):
    integers = [f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)]
    for dtype in map(np.dtype, ["?", *integers, "f2", ml_dtypes.bfloat16, "f4", "f8"]):
        # Any bits: extremes, subnormal numbers, infinities and NaNs.
        held, arriving = rng.integers(0, 2 if dtype.kind == "b" else 256, (2, 8192), "u1").view(
            dtype
        )
        with team.window(held.size, dtype) as window, np.errstate(all="ignore"):
            window.at(team.rank).put(held)
            window.at(team.rank).accumulate(arriving, op)
            got, expected = (
                window.at(team.rank).get(np.empty_like(held)),
                UFUNCS[op](held, arriving),
            )
            wide = "f8" if dtype.kind in "fV" else dtype
            np.testing.assert_array_equal(got.astype(wide), expected.astype(wide), str(dtype))


@pytest.mark.parametrize("dtype", ["c8", "c16", "m8[s]"])
def test_wide_and_odd_types_reduce_into_repeated_targets(team, rng, dtype):
    op, places = "min" if dtype[0] == "m" else "prod", rng.integers(9, size=30)
    held, arriving = np.split(rng.choice([-2, -1, 1, 2], 39).astype(dtype), [9])
    arriving[::7] = "NaT" if dtype[0] == "m" else 1 + 1j
    with team.window(9, dtype) as window:
        window.at(team.rank).put(held)
        window.at(team.rank)[places].accumulate(arriving, op)
        UFUNCS[op].at(held, places, arriving)
        np.testing.assert_array_equal(window.at(team.rank).get(np.empty_like(held)), held)


@pytest.mark.parametrize("targets", [7, 3000], ids=["long chains", "no repeat"])
def test_atomics_on_many_elements_keep_their_arrays_on_the_gpu(team, rng, targets):
    window, places = team.window(3000, "i4"), rng.permutation(3000) % targets
    ones, expected = own(team, np.ones(3000, "i4")), np.zeros(3000, "i4")
    with mock.patch.object(_movers.Mover, "_download", side_effect=AssertionError):
        old = window.at(neighbours(team)[1])[places].fetch_add(ones)
    for target in range(targets):
        expected[places == target] = np.arange((places == target).sum())
    assert isinstance(old, cupy.ndarray)
    assert_holds(old, expected)


def test_atomics_lose_no_update(team):
    window, ones, stream = team.window(2, "i8"), own(team, np.ones(20, "i8")), team.stream()
    for _ in range(10):
        window.at(0)[np.ones(20, int)].accumulate(ones, stream=stream)
        window.at(0)[1].fetch_add(1)
        window.at(0)[[1, 1]].fetch_add(1)
    stream.synchronize()
    team.barrier()
    assert_holds(window.at(0).get(), [0, 230 * team.size])


@pytest.mark.ranks(least=2)
def test_atomics_wait_for_a_slow_peer(team):
    window = team.window(1, "i8")
    one, launch = own(team, [1]), _cuda_stream.CudaStream.launch

    def launch_late(stream, *kernels):
        cupy.cuda.get_current_stream().launch_host_func(time.sleep, 0.003)
        launch(stream, *kernels)

    with mock.patch.object(_cuda_stream.CudaStream, "launch", launch_late):
        for _ in range(30):
            window.at(0).accumulate(one)
    team.barrier()
    assert_holds(window.at(0).get(), [30 * team.size])


@pytest.mark.parametrize("targets", [40, 2], ids=["in passes", "by one thread"])
def test_a_schedule_adds_floats_in_the_order_given(team, rng, targets):
    _, right = neighbours(team)
    values = (rng.standard_normal(400) * 10.0 ** rng.integers(-6, 6, 400)).astype("f4")
    places, window = rng.integers(0, targets, 400), team.window(targets, "f4")
    source = rma.local(own(team, values))
    rma.plan_exchange(team, [(source, window.at(right)[places])], op="sum").run()
    expected = np.zeros(targets, "f4")
    np.add.at(expected, places, values)
    np.testing.assert_array_equal(read(window), expected)


@pytest.mark.parametrize("queued", [False, True], ids=["called", "queued"])
@pytest.mark.parametrize("memory", ["gpu", "host"])
def test_own_arrays_go_through_bounded_staging_in_many_rounds(team, rng, memory, queued):
    shape, stream = (37, 41), team.stream()
    rows, columns = rma.Block(shape, (team.size, 1)), rma.Block(shape, (1, team.size))
    whole = rng.integers(0, 1000, shape).astype("i2")
    source, target = (
        whole[rows.slices(team.rank)].copy(),
        np.zeros_like(whole[columns.slices(team.rank)]),
    )
    if memory == "gpu":
        source, target = own(team, source), own(team, target)
    with mock.patch.object(_exchanges, "STAGING_BYTES", 64):
        plan = rma.plan_reshard(team, source, rows, target, columns)
    for run in range(2):
        plan.run(stream=stream if queued else None)
        stream.synchronize()
        assert_holds(target, whole[columns.slices(team.rank)] + run)
        source += 1


def test_a_host_scalar_or_row_is_broadcast_on_the_gpu(team):
    window = filled(team, np.zeros((600, 300)))
    window.at(team.rank).put(np.arange(600.0)[::-2])
    window.at(team.rank)[::2].put(2.5)
    expected = np.tile(np.arange(600.0)[::-2], (600, 1))
    expected[::2] = 2.5
    assert_holds(window, expected)
