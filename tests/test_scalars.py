"""Scalars and lists are converted within their kind or upward, and never with a loss."""

import datetime

import ml_dtypes
import numpy as np
import pytest

import rmacore as rma

RECORD = np.dtype([("id", "i2"), ("position", "f4", 2)], align=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, "?"),
        (True, "u1"),
        (255, "u1"),
        (2**64 - 1, "u8"),
        ([2**63, 1], "u8"),
        ([2**70, 1], "f8"),
        (np.int64(-5), "i1"),
        (np.uint8(5), ">i4"),
        (3, "f2"),
        (0.1, "f4"),
        (np.float64(0.1), ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16(1.5), "f4"),
        (float("inf"), "f2"),
        (1.5, "c8"),
        ("abc", "U3"),
        (np.array(["ab", "c"], "U9")[0], "U3"),
        (b"abc", "S4"),
        ([b"a", b"bc"], "S2"),
        (b"abcd", "V4"),
        (np.datetime64("2020-02-02"), "M8[s]"),
        (np.datetime64("NaT", "s"), "M8[D]"),
        (datetime.date(2020, 2, 2), "M8[D]"),
        (datetime.timedelta(seconds=2), "m8[ms]"),
        (7, "m8[s]"),
        ((1, 2.5), RECORD),
        ([(1, 2.5), (2, 3)], RECORD),
        ([(1, [2.5, 1]), (2, [3, 4])], RECORD),
        (np.ones(1, RECORD)[0], RECORD),
        (0, RECORD),
    ],
    ids=repr,
)
def test_what_fits_is_stored_as_numpy_would(value, dtype):
    target, expected = np.zeros((2, 2), dtype)
    expected[...] = value
    rma.local(target).put(value)
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("value", "dtype", "error"),
    [
        (1, "?", TypeError),
        (1.0, "i8", TypeError),
        (np.float32(1), "i8", TypeError),
        ([1, 1.5], "i8", TypeError),
        (1j, "f8", TypeError),
        ("1", "f8", TypeError),
        (1, "U3", TypeError),
        (None, "f8", TypeError),
        ({1: 2}, "f8", TypeError),
        (5, "M8[s]", TypeError),
        (np.timedelta64(1, "s"), "i8", TypeError),
        ((1.5, 2), RECORD, TypeError),
        (256, "u1", ValueError),
        (-1, "u8", ValueError),
        (np.int64(300), "i1", ValueError),
        ([2**63, -1], "i8", ValueError),
        (2**64, "u8", ValueError),
        (1e300, "f4", ValueError),
        (10**400, "f8", ValueError),
        ("abcd", "U3", ValueError),
        (b"abcd", "S3", ValueError),
        (np.datetime64("2020-02-02T01"), "M8[D]", ValueError),
        (datetime.timedelta(milliseconds=1), "m8[s]", ValueError),
        ((2**20, 2), RECORD, ValueError),
        ([1, 2, 3], "i8", ValueError),
        ([[1], [2, 3]], "i8", ValueError),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_does_not_fit_is_refused_with_nothing_written(value, dtype, error):
    target = np.zeros(2, dtype)
    with pytest.raises(error):
        rma.local(target).put(value)
    assert not target.view("u1").any()


def test_a_wrapped_array_keeps_its_dtype():
    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return np.ones(2, "f4")

    narrow, wide = np.zeros(2, "f4"), np.zeros(2, "f8")
    rma.local(narrow).put(Wrapper())
    with pytest.raises(TypeError, match="float32"):
        rma.local(wide).put(Wrapper())
    assert (narrow.tolist(), wide.tolist()) == ([1, 1], [0, 0])
