"""What regions do on mapped memory without a line of Python, compared with NumPy."""

import contextlib
import gc
import sys

import numpy as np
import pytest

import rmacore as rma

SHAPE = 6, 5, 4, 3
INTEGERS = int, np.int8, np.int64, np.uint16, np.uint64


@contextlib.contextmanager
def python_calls():
    """Lists the functions of rmacore that run."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("rmacore"):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.fixture
def team():
    with rma.init("shm") as team:
        yield team


def random_index(rng):
    """Integers, slices, None, an ellipsis, and at least one array or list, all of one length."""
    count, items = rng.integers(1, 5), []
    for length in SHAPE:
        positions = rng.integers(-length, length, 2 * count)[::2]
        choices = [
            INTEGERS[rng.integers(len(INTEGERS))](rng.integers(length)),
            slice(None, None, int(rng.choice([1, 2, -1]))),
            positions,
            positions.tolist(),
            (positions % length).astype(rng.choice(["u1", ">i4", "u8"])),
        ]
        items.append(choices[rng.choice(5, p=[0.2, 0.4, 0.2, 0.1, 0.1])])
    for extra in None, ...:
        if rng.random() < 0.3:
            items.insert(rng.integers(len(items) + 1), extra)
    has_array = any(isinstance(item, list | np.ndarray) for item in items)
    return tuple(items) if has_array else random_index(rng)


def test_index_arrays_mean_what_they_do_in_numpy():
    rng, outcomes = np.random.default_rng(1), set()
    numbers = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    for _ in range(400):
        array = numbers[::-1].copy(str(rng.choice(["C", "F"])))[::-1]
        whole, index, expected = rma.local(array), random_index(rng), numbers.copy()
        places = numbers[index]
        distinct = np.unique(places).size == places.size
        with python_calls() as calls:
            got = whole[index].get()
            whole[index].accumulate(1000)
        np.add.at(expected, index, 1000)
        assert (calls, got.tolist(), array.tolist()) == ([], places.tolist(), expected.tolist())
        if distinct:
            with python_calls() as calls:
                whole[index].put(-places)
            expected[index] = -places
        else:
            with pytest.raises(ValueError, match="twice"):
                whole[index].put(-places)
        assert (calls, array.tolist()) == ([], expected.tolist())
        # Python's description of the same region.
        assert whole[index][...].get().tolist() == expected[index].tolist()
        outcomes.add(distinct)
    assert outcomes == {True, False}


@pytest.mark.parametrize("count", [2, 100, 257, 5000])
def test_one_repeat_among_many_indices_is_found(count):
    array, rng = np.zeros(10_000), np.random.default_rng(count)
    positions = rng.permutation(array.size)[:count]
    rma.local(array)[positions].put(1)
    for order in positions, np.sort(positions):
        order[-1] = order[rng.integers(count - 1)] - array.size
        with pytest.raises(ValueError, match="twice"):
            rma.local(array)[order].put(2)
    assert array.sum() == count


def test_distinct_indices_into_overlapping_rows_are_refused():
    rows = np.lib.stride_tricks.as_strided(np.zeros(5), (3, 3), (8, 8))
    with pytest.raises(ValueError, match="twice"):
        rma.local(rows)[[0, 1]].put(1)


@pytest.mark.parametrize(
    "index",
    [[4], [-5], np.array([2**64 - 1], "u8"), [2**63], np.uint64(2**64 - 1), np.timedelta64(1, "s")],
    ids=repr,
)
def test_a_wrong_position_is_an_index_error(index):
    with pytest.raises(IndexError):
        rma.local(np.zeros(4))[index]


def test_a_kept_region_outlives_its_index_and_is_tuned_once():
    array, positions = np.arange(50_000), np.arange(40_000)
    region = rma.local(array)[positions]
    positions[:] = 0
    with python_calls() as calls:
        for _ in range(20):
            assert np.array_equal(region.get(), array[:40_000])
    assert calls.count("_get") == 1


def test_atomics_on_fresh_elements_and_rows_run_no_python(team):
    window = team.window((4, 2), "u8")
    table, row, key = window.at(0), np.int64(2), np.uint64(2**63 + 5)
    with python_calls() as calls:
        olds = table[row, 0].compare_swap(0, key), table[2, 0].swap(7), table[row, 1].fetch_add(-1)
        table[row, 1].accumulate(3)
        table[3].accumulate(np.array([6, 5], "u8"), "xor", atomic=False)
        rows = table[[3, 3]].fetch_add(1)
        table[0, 0].put(key)
        first = table[0, 0].get()
    assert (calls, olds, rows.tolist(), first) == ([], (0, key, 0), [[6, 5], [7, 6]], key)
    assert window.local.tolist() == [[key, 0], [0, 0], [7, 2], [8, 7]]


@pytest.mark.parametrize("call", ["get", "put", "accumulate", "fetch_add", "swap", "compare_swap"])
def test_a_closed_window_takes_no_operation(team, call):
    with team.window(4, "i8") as window:
        regions = window.at(0)[1], window.at(0)[[0, 1]]
    for region in regions:
        with pytest.raises(rma.ClosedError):
            getattr(region, call)(*{"get": (), "compare_swap": (0, 1)}.get(call, (1,)))


def test_fresh_indices_leak_no_reference(team):
    dtype = np.dtype("i8", copy=True)  # NumPy's own is shared with the whole process.
    table, positions, values = team.window(9, dtype).at(0), np.array([3, 1]), np.ones(2, dtype)
    assert table.dtype is dtype

    def references_after(turns):
        for _ in range(turns):
            table[positions].compare_swap(values, table[positions].get(values))
            with pytest.raises(IndexError):
                table[positions + 9]
        gc.collect()
        return [sys.getrefcount(each) for each in (positions, values, dtype, table._storage)]

    assert references_after(1) == references_after(100)
