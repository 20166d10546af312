"""Scalars and lists are converted within their kind or upward, and never with a loss."""

import collections
import datetime

import ml_dtypes
import numpy as np
import pytest

import rmacore as rma

RECORD = np.dtype([("id", "i2"), ("position", "f4", 2)], align=True)
MASKED = np.ma.array([1.0, 2.0], mask=[False, True])


class Wrapper:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array

    def __repr__(self):
        return "a wrapped array"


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
        (2**63 - 1, "m8[s]"),
        ([1, np.timedelta64(1, "s")], "m8[ms]"),
        (["ab", np.str_("c")], "U3"),
        (6.9, ml_dtypes.float4_e2m1fn),
        (-7, ml_dtypes.float6_e2m3fn),
        (float("nan"), ml_dtypes.float8_e4m3fn),
        ([-8, 7], ml_dtypes.int4),
        (complex("inf+1j"), "c8"),
        (-(2**63), "i8"),
        (np.uint64(2**64 - 1), "u8"),
        (2**60 + 2**36 + 1, "f8"),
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
        (2**63, "m8[s]", ValueError),
        (-(2**63), "m8[s]", ValueError),
        (np.uint64(2**63), "m8[s]", ValueError),
        ([2**63, -1], "m8[s]", ValueError),
        (2**70, "m8[s]", ValueError),
        (datetime.timedelta.max, "m8[us]", ValueError),
        (datetime.date.max, "M8[ns]", ValueError),
        ([np.timedelta64(2**62, "s"), np.timedelta64(1, "ns")], "m8[ns]", ValueError),
        (1000.0, ml_dtypes.float4_e2m1fn, ValueError),
        (-7, ml_dtypes.float4_e2m1fn, ValueError),
        (2**70, ml_dtypes.float6_e3m2fn, ValueError),
        (float("inf"), ml_dtypes.float6_e2m3fn, ValueError),
        (float("nan"), ml_dtypes.float4_e2m1fn, ValueError),
        (float("inf"), ml_dtypes.float8_e4m3fn, ValueError),
        (1000.0, ml_dtypes.float8_e4m3fn, ValueError),
        (-1.0, ml_dtypes.float8_e8m0fnu, ValueError),
        (8, ml_dtypes.int4, ValueError),
        (2**70, ml_dtypes.uint4, ValueError),
        (complex(1e300, float("inf")), "c8", ValueError),
        (2**63, "i8", ValueError),
        (-(2**31) - 1, "i4", ValueError),
        (np.uint64(2**63), "i8", ValueError),
        (["a", 1], "U3", TypeError),
        ([b"a", 1.5], "S9", TypeError),
        ([MASKED[:1], MASKED[1:]], "f8", TypeError),
        ([[MASKED]], "f8", TypeError),
        (collections.deque([MASKED]), "f8", TypeError),
        ([1.0, np.ma.masked], "f8", TypeError),
        ((1, MASKED), RECORD, TypeError),
        (Wrapper(MASKED), "f8", TypeError),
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
    wrapped = Wrapper(np.ones(2, "f4"))
    narrow, wide = np.zeros(2, "f4"), np.zeros(2, "f8")
    rma.local(narrow).put(wrapped)
    with pytest.raises(TypeError, match="float32"):
        rma.local(wide).put(wrapped)
    assert (narrow.tolist(), wide.tolist()) == ([1, 1], [0, 0])


def test_no_collective_call_drops_a_mask_either():
    with rma.init("shm") as team, team.router() as router:
        for call in (
            lambda: team.allreduce([MASKED, MASKED]),
            lambda: team.alltoallv([MASKED], [1]),
            lambda: router.send(Wrapper(MASKED), [0, 0]),
        ):
            with pytest.raises(TypeError, match="mask"):
                call()
