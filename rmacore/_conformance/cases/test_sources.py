"""What a put takes and a get fills: broadcasting, overlap, scalars, and what is refused."""

import array
import types

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own


def test_sources_broadcast(team):
    _, right = neighbours(team)
    shapes = [(), (1,), (4,), (3, 1), (1, 1, 3, 4)]
    window, arrived = team.window((len(shapes), 3, 8), "f8"), team.flag()
    expected = np.zeros((len(shapes), 3, 8))
    for n, shape in enumerate(shapes):
        source = 1.0 + np.arange(np.prod(shape)).reshape(shape)
        window.at(right)[n, :, ::2].put(own(team, source), flag=arrived)
        expected[n, :, ::2] = source
    arrived.wait(len(shapes))
    assert_holds(window, expected)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        pytest.param(np.s_[1:], np.s_[:-1], id="up"),
        pytest.param(np.s_[:-1], np.s_[1:], id="down"),
        pytest.param(np.s_[::-1], np.s_[:], id="reversed"),
        pytest.param(np.s_[:, [3, 0, 1]], np.s_[:, :3], id="picked"),
    ],
)
def test_overlap_reads_the_whole_source_first(team, target, source):
    before = np.arange(400).reshape(20, 20)
    expected = before.copy()
    expected[target] = before[source]
    put, got = filled(team, before), filled(team, before)
    put.at(team.rank)[target].put(put.local[source])
    got.at(team.rank)[source].get(rma.local(got.local)[target])
    team.flush()
    assert_holds(put, expected)
    assert_holds(got, expected)


def test_scalars_and_lists_convert_within_their_kind_or_upward(team):
    _, right = neighbours(team)
    for dtype, sources in {
        "u1": [True, 255, np.int64(7), [1, 2]],
        "f4": [3, 0.1, np.float64(2.5), np.int8(-4), [1, 2.5]],
        "c16": [1, 2.5, 1 - 2j, np.float32(0.5)],
    }.items():
        window, arrived = team.window((len(sources), 2), dtype), team.flag()
        for n, source in enumerate(sources):
            window.at(right)[n].put(source, flag=arrived)
        arrived.wait(len(sources))
        assert_holds(window, [np.broadcast_to(source, 2) for source in sources])


def test_buffers_and_array_interfaces_are_sources(team):
    _, right = neighbours(team)
    values = np.array([1, 9, 2, 9, 3, 9], "u1")[::2]
    sources = [
        bytes([1, 2, 3]),
        array.array("B", [1, 2, 3]),
        memoryview(values),
        types.SimpleNamespace(__array_interface__=values.__array_interface__),
        types.SimpleNamespace(
            __dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__
        ),
    ]
    window, arrived = team.window((len(sources), 3), "u1"), team.flag()
    for n, source in enumerate(sources):
        window.at(right)[n].put(source, flag=arrived)
    arrived.wait(len(sources))
    assert_holds(window, [[1, 2, 3]] * len(sources))


def test_get_fills_and_returns_out(team):
    _, right = neighbours(team)
    window = filled(team, np.arange(6).reshape(2, 3) + team.rank)
    for whole in (own(team, np.full((3, 4), -1)), np.full((3, 4), -1)):
        out = whole.T[::2]
        assert window.at(right).get(out) is out
        assert_holds(whole.T[::2], np.arange(6).reshape(2, 3) + right)
        assert_holds(whole.T[1::2], np.full((2, 3), -1))


def test_what_get_returns_is_a_copy(team):
    window = filled(team, [1, 2])
    got = window.at(team.rank).get()
    assert type(got) is team.xp.ndarray
    window.at(team.rank).put(0)
    team.flush()
    assert_holds(got, [1, 2])


def test_a_wrong_source_moves_nothing_and_raises_no_flag(team):
    window, arrived, done = team.window((2, 3), "i4"), team.flag(), team.flag()
    region = window.at(neighbours(team)[1])
    for source, error in [
        (np.ones((2, 3), "i8"), TypeError),
        (np.ones((2, 3), "f4"), TypeError),
        (np.ones((2, 3), ">i4"), TypeError),
        (np.ones((2, 3), object), TypeError),
        (np.ones((3, 2), "i4"), ValueError),
        (np.ones(6, "i4"), ValueError),
        (np.ones((2, 2, 3), "i4"), ValueError),
        (1.5, TypeError),
        (np.float32(1), TypeError),
        ([1, 2, 3.5], TypeError),
        ("1", TypeError),
        (None, TypeError),
        (2**31, (ValueError, OverflowError)),
        (np.int64(2**31), (ValueError, OverflowError)),
    ]:
        with pytest.raises(error):
            region.put(source, flag=arrived, local_flag=done)
    for wrong in ({"flag": "arrived"}, {"local_flag": 1.5}, {"stream": "stream"}):
        with pytest.raises(TypeError):
            region.put(1, **wrong)
    team.barrier()
    assert (arrived.value, done.value) == (0, 0)
    assert_holds(window, np.zeros((2, 3), "i4"))


def test_a_wrong_out_is_left_alone(team):
    window, was_read = filled(team, np.ones((2, 3), "i4")), team.flag()
    for out, error in [
        (np.zeros((2, 3), "i8"), TypeError),
        (np.zeros((3, 2), "i4"), ValueError),
        (np.zeros(3, "i4"), ValueError),
        (np.frombuffer(bytes(24), "i4").reshape(2, 3), ValueError),
        ([[0, 0, 0], [0, 0, 0]], TypeError),
    ]:
        with pytest.raises(error):
            window.at(neighbours(team)[1]).get(out, flag=was_read)
        assert not np.any(out)
    team.barrier()
    assert was_read.value == 0
