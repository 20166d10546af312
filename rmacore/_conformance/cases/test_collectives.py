"""The collectives on arrays, against NumPy."""

import decimal
import functools
import itertools
import math
import operator
import tracemalloc

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, own, read, write

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
SHORT, LONG = 13, 9001
"""Lengths on either side of what travels in a call's first round, in float32."""
RECORD = np.dtype({"names": ["a", "b"], "formats": ["i2", "f8"], "offsets": [0, 8]})


def values(rng, shape, dtype):
    """Floats whose sums and products depend on the order."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)
    return (rng.choice([-1, 1], shape) * 2 ** rng.uniform(-1, 1, shape)).astype(dtype)


def folded(parts, op="sum"):
    """Each run of 64 ranks from left to right, and then those results in the same way."""
    size, ufunc = len(parts), UFUNCS["sum" if op == "mean" else op]
    dtype = parts[0].dtype
    with np.errstate(all="ignore"):
        while len(parts) > 1:
            parts = [
                functools.reduce(ufunc, parts[at : at + 64]) for at in range(0, len(parts), 64)
            ]
        return np.asarray(parts[0] / size if op == "mean" else parts[0]).astype(dtype)


def assert_new(team, result, expected):
    assert isinstance(result, team.xp.ndarray)
    assert_holds(result, expected)
    write(result, np.zeros_like(expected))


def refused(team, error, call, *, right, wrong, match=None):
    """The last rank has the ``wrong`` arguments."""
    with pytest.raises(error, match=match):
        call(**(right | wrong if team.rank == team.size - 1 else right))


# allreduce


@pytest.mark.parametrize("length", [SHORT, pytest.param(4 * LONG, marks=pytest.mark.ranks(most=8))])
def test_allreduce_takes_every_op(team, rng, length):
    cases = [(op, "i4") for op in UFUNCS] + [(op, "?") for op in ("and", "or", "xor")]
    cases += [("prod", "f4"), ("min", "f8"), ("sum", "c8")]
    cases += [("mean", dtype) for dtype in ("f2", "f4", "f8")]
    for op, dtype in cases:
        parts = values(rng, (team.size, length), dtype)
        assert_holds(team.allreduce(own(team, parts[team.rank]), op), folded(parts, op), op)


@pytest.mark.slow
def test_allreduce_takes_bfloat16(team, rng):
    dtype = team.window(0, "bfloat16").dtype
    for op, length in itertools.product(["sum", "mean"], [SHORT, 4 * LONG]):
        parts = values(rng, (team.size, length), dtype)
        assert_holds(team.allreduce(own(team, parts[team.rank]), op), folded(parts, op), op)


def test_the_bits_of_a_reduction_do_not_depend_on_the_length(team, rng):
    parts = values(rng, (team.size, 100_003 if team.size < 10 else LONG), "f4")
    expected = folded(parts)
    for length in 1, 8192, 8193, 8999, parts.shape[1] - 9, parts.shape[1]:
        assert_new(team, team.allreduce(own(team, parts[team.rank, :length])), expected[:length])
    assert team.allreduce(float(parts[team.rank, 0])) == folded(parts[:, 0].astype("f8"))


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_minimum_keeps_the_first_of_two_zeros(team, length):
    zeros = np.full(length, -0.0 if team.rank else 0.0, "f4")
    assert_holds(team.allreduce(own(team, zeros), "min"), np.zeros(length, "f4"))


@pytest.mark.parametrize("length", [0, SHORT, LONG])
def test_allreduce_fills_and_returns_out(team, rng, length):
    parts = values(rng, (team.size, length), "f4")
    expected, window = folded(parts), team.window((length, 2), "f4")
    for out in own(team, np.zeros(length, "f4")), np.zeros(length, "f4"), window.local[::-1, 1]:
        assert team.allreduce(own(team, parts[team.rank]), out=out) is out
        assert_holds(out, expected)
        write(out, parts[team.rank])
        assert team.allreduce(out, out=out) is out
        assert_holds(out, expected)
    assert not read(window)[:, 0].any()


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_ranks_may_give_allreduce_different_kinds_of_array(team, rng, length):
    parts = values(rng, (team.size, length), "f4")
    window, mine = filled(team, parts[team.rank]), parts[team.rank]
    shifted = own(team, np.append(mine, mine[:1]))
    kinds = [
        (mine, None),
        (window, None),
        (own(team, mine), np.zeros(length, "f4")),
        (window.at(team.rank)[np.arange(length)], None),
        (shifted[:-1], shifted[1:]),
    ]
    for turn in range(len(kinds)):
        value, out = kinds[(team.rank + turn) % len(kinds)]
        assert_holds(team.allreduce(value, out=out), folded(parts))


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_allreduce_counts_truths_and_keeps_a_byte_order(team, rng, length):
    truths = values(rng, (team.size, length), "?")
    assert_holds(team.allreduce(own(team, truths[team.rank])), truths.sum(axis=0))
    parts = values(rng, (team.size, length), ">f4")
    mine = parts[team.rank].copy()
    assert_holds(team.allreduce(mine, "mean", out=mine), folded(parts, "mean"))


def test_allreduce_of_numbers_takes_every_op(team):
    numbers = [3 * rank + 5 for rank in range(team.size)]
    mine = numbers[team.rank]
    assert team.allreduce(mine, "prod") == math.prod(numbers)
    assert team.allreduce(-0.5, "prod") == (-0.5) ** team.size
    assert team.allreduce(mine, "mean") == team.allreduce(mine / 1, "mean") == np.mean(numbers)
    for op in "and", "or", "xor":
        fold = getattr(operator, f"__{op}__")
        assert team.allreduce(mine, op) == functools.reduce(fold, numbers)
        assert team.allreduce(mine << 70, op) == functools.reduce(fold, numbers) << 70
        truth = team.allreduce(team.rank == 0, op)
        assert truth is functools.reduce(fold, [rank == 0 for rank in range(team.size)])


@pytest.mark.ranks(least=2)
def test_numbers_that_do_not_combine_raise_on_all_and_leave_the_team_usable(team):
    for call in team.allreduce, team.scan:
        for error, value in (TypeError, decimal.Decimal(1)), (OverflowError, 10**400):
            refused(team, error, call, right={"value": 0.5}, wrong={"value": value})
    assert team.allreduce(1) == team.size


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_wrong_argument_of_allreduce_raises_on_all_and_writes_nothing(team, length):
    value, out = own(team, np.ones(length, "f4")), own(team, np.zeros(length, "f4"))
    frozen, whole = np.zeros(length, "f4"), np.ones(length, "i4")
    frozen.flags.writeable = False
    for error, wrong, match in [
        (ValueError, {"op": "median"}, "mean"),
        (TypeError, {"op": "xor"}, "xor"),
        (TypeError, {"op": "and", "value": 0.5, "out": None}, "integers"),
        (TypeError, {"op": "mean", "value": whole, "out": whole}, "mean"),
        (TypeError, {"value": "text"}, "number or an array"),
        (TypeError, {"value": 1.0}, "out"),
        (TypeError, {"out": np.zeros(length)}, "dtype"),
        (TypeError, {"out": [0] * length}, "out"),
        (ValueError, {"out": out[1:]}, "shape"),
        (ValueError, {"out": frozen}, "read-only"),
    ] + [(rma.MismatchError, {"value": value[1:], "out": out[1:]}, "shape")] * (team.size > 1):
        right = {"value": value, "out": out}
        refused(team, error, team.allreduce, right=right, wrong=wrong, match=match)
    assert not read(out).any()
    assert_holds(team.allreduce(value, out=out), [team.size] * length)


@pytest.mark.slow
@pytest.mark.ranks(most=4)
def test_plans_that_are_dropped_from_the_cache_leave_nothing_behind(team):
    for length in (LONG * 9**step // 8**step for step in [*range(34), 0, 1]):
        array = np.full(length, team.rank, "i1")
        assert_holds(team.allreduce(array, "max", out=array), np.full(length, team.size - 1, "i1"))


# broadcast


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (70_001,)], ids=str)
def test_broadcast_gives_everyone_a_new_array(team, rng, shape):
    for root in {0, team.size - 1}:
        whole = values(rng, shape, "f8")
        given = own(team, whole) if team.rank == root else "ignored"
        assert_new(team, team.broadcast(given, root), whole)
        if team.rank == root:
            assert_holds(given, whole)


def test_broadcast_fills_out_on_the_ranks_that_give_one(team, rng):
    root, window = team.size // 2, team.window((LONG, 3), "i2", order="F")
    for turn in range(3):
        whole = values(rng, window.shape, "i2")
        value = own(team, whole.T.copy()).T if team.rank == root else None
        out = [window, None, own(team, whole * 0) if value is None else value][
            (team.rank + turn) % 3
        ]
        result = team.broadcast(value, root, out=out)
        assert out is None or result is out
        assert_holds(result, whole)


def test_broadcast_leaves_the_gaps_between_fields_alone(team):
    wide = np.full(LONG, team.rank, [("a", "i2"), ("gap", "i2"), ("b", "f8")])
    team.broadcast(wide[["a", "b"]], out=wide[["a", "b"]])
    assert wide.tolist() == [(0, team.rank, 0)] * LONG


def test_broadcast_takes_any_object(team):
    for obj in None, 2.5, b"bytes", "text", [1, 2], {"f": 3}, np.float32(2), np.array([None, "a"]):
        result = team.broadcast(obj if team.rank == team.size - 1 else np.ones(3), team.size - 1)
        assert (type(result), repr(result)) == (type(obj), repr(obj))


class Options(dict):
    __getattr__ = dict.get


def test_broadcast_takes_an_object_that_has_every_attribute(team):
    assert team.broadcast(Options(rows=team.rank + 7)).rows == 7


def test_broadcast_fills_out_from_a_list_or_bytes(team):
    assert_holds(team.broadcast([team.rank, 2.5], out=own(team, np.ones(2))), [0, 2.5])
    assert team.broadcast(bytes([team.rank, 2]), out=bytearray(b"ab")) == bytes([0, 2])


def test_a_wrong_argument_of_broadcast_raises_on_all_and_writes_nothing(team):
    value, out = own(team, np.ones(5)), own(team, np.zeros(5))
    team.broadcast(value)  # A first call may take another way than later ones.
    for error, wrong in [
        (IndexError, {"root": team.size}),
        (TypeError, {"root": None}),
        (ValueError, {"out": out[1:]}),
        (TypeError, {"out": np.zeros(5, "f4")}),
    ] + [(rma.MismatchError, {"root": 1})] * (team.size > 1):
        refused(team, error, team.broadcast, right={"value": value, "out": out}, wrong=wrong)
    refused(team, TypeError, team.broadcast, right={"value": "text"}, wrong={"out": out})
    with pytest.raises(TypeError, match="pickled"):
        team.broadcast(team)
    assert not read(out).any()
    assert_holds(team.broadcast(value, out=out), [1] * 5)


# scan


@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (40_001,)], ids=str)
def test_scan_reduces_the_ranks_so_far(team, rng, shape):
    parts = values(rng, (team.size, *shape), "i4")
    mine = own(team, parts[team.rank])
    for op in "sum", "max", "xor":
        assert_new(team, team.scan(mine, op), folded(parts[: team.rank + 1], op))
    for op, reduce in ("sum", np.sum), ("prod", np.prod):
        before = reduce(parts[: team.rank], axis=0, dtype="i4")
        assert_new(team, team.scan(mine, op, exclusive=True), before)
    assert_holds(mine, parts[team.rank])


def test_scan_of_floats_gives_the_same_bits_every_time(team, rng):
    parts = values(rng, (team.size, LONG), ">f8")
    first = read(team.scan(parts[team.rank]))
    assert np.allclose(first, parts.cumsum(axis=0)[team.rank])
    assert_holds(team.scan(parts[team.rank]), first)


def test_scan_of_numbers_gives_numbers(team):
    rank = team.rank
    assert repr(team.scan(rank + 1)) == repr((rank + 1) * (rank + 2) // 2)
    assert repr(team.scan(np.int64(rank), exclusive=True)) == repr(rank * (rank - 1) // 2)
    assert repr(team.scan(0.5, "prod", exclusive=True)) == repr(0.5**rank)
    assert team.scan(-rank, "max") == 0


def test_a_wrong_argument_of_scan_raises_on_all(team):
    for error, wrong in [
        (ValueError, {"op": "mean"}),
        (ValueError, {"op": "min", "exclusive": True}),
        (TypeError, {"value": None}),
        (TypeError, {"exclusive": "no"}),
    ] + [(rma.MismatchError, {"exclusive": True})] * (team.size > 1):
        refused(team, error, team.scan, right={"value": 1}, wrong=wrong)
    assert team.scan(1) == team.rank + 1


# alltoallv


@pytest.mark.parametrize(("most", "row"), [(0, ()), (3, (2, 3)), (4, (0,)), (30_000, ())], ids=str)
def test_alltoallv_delivers_rows_by_sender(team, rng, most, row):
    for way in 0, 1, 2, team.rank % 3:
        counts = rng.integers(0, most // (1 if team.size < 10 else 99) + 1, (team.size, team.size))
        counts *= rng.random(counts.shape) < 0.8
        arrays = [values(rng, (sent.sum(), *row), "f8") for sent in counts]
        pieces = [
            np.split(a, sent.cumsum())[team.rank] for a, sent in zip(arrays, counts, strict=True)
        ]
        mine, sent = arrays[team.rank], counts[team.rank]
        given = [
            (own(team, mine), sent),
            (own(team, mine[::-1])[::-1], list(sent)),
            (mine, own(team, sent)),
        ]
        rows, received = team.alltoallv(*given[way])
        assert_new(team, rows, np.concatenate(pieces))
        assert received.tolist() == counts[:, team.rank].tolist()
        back, _ = team.alltoallv(own(team, np.concatenate(pieces)), received)
        assert_holds(back, mine)


def test_a_wrong_argument_of_alltoallv_raises_on_all(team):
    array, ones = np.zeros(team.size, "i8"), [1] * team.size
    team.alltoallv(array, ones)
    for error, wrong in [
        (ValueError, {"counts": [*ones, 0]}),
        (ValueError, {"counts": [2, *ones[1:]]}),
        (ValueError, {"counts": [0, *ones[1:]]}),
        (ValueError, {"counts": [-1, *ones[1:]]}),
        (TypeError, {"counts": np.ones(team.size)}),
        (TypeError, {"counts": 1}),
        (TypeError, {"array": None}),
        (ValueError, {"array": np.zeros(())}),
    ] + [(rma.MismatchError, {"array": np.zeros(team.size)})] * (team.size > 1):
        refused(team, error, team.alltoallv, right={"array": array, "counts": ones}, wrong=wrong)
    array = np.zeros(team.size, RECORD)
    array["b"] = team.rank
    assert read(team.alltoallv(array, ones)[0])["b"].tolist() == list(range(team.size))


# scatter and gather


def layouts(size):
    overlapping = [(slice(rank, rank + 3), slice(None)) for rank in range(size)]
    return [
        rma.Block((size * 500 + 1, 9), (size, 1)),
        rma.Block((3, size - 1), (1, size)),
        rma.BlockCyclic((41, 37), rma.balanced_grid((41, 37), size), 2),
        rma.Boxes((size + 2, 4), overlapping),
    ]


@pytest.mark.parametrize("trailing", [(), (3,)], ids=str)
def test_scatter_and_gather_follow_a_layout(team, rng, trailing):
    for root, layout in zip(itertools.cycle([0, team.size - 1]), layouts(team.size)):
        whole = values(rng, layout.shape + trailing, "f4")
        expected = whole[np.ix_(*layout.indices(team.rank))]
        given = own(team, whole.T.copy()).T if team.rank == root else None
        assert_new(team, rma.scatter(team, given, layout, root), expected)

        part = None if whole.size and not expected.size else own(team, expected)
        gathered = rma.gather(team, part, layout, root)
        assert (gathered is None) == (team.rank != root)
        if team.rank == root:
            assert_new(team, gathered, whole)
        assert_new(team, rma.gather(team, part, layout, root=None), whole)


def test_a_layout_with_no_axes_has_a_part_on_its_owner_alone(team):
    layout = rma.Block((), ())
    part = rma.scatter(team, np.arange(3), layout, team.size - 1)
    assert (part is None) == (team.rank != 0)
    assert_new(team, rma.gather(team, part, layout, None), np.arange(3))


def test_gather_takes_the_inside_of_a_padded_window(team, rng):
    layout = rma.Block((5, 2 * team.size), (1, team.size))
    for _ in range(2):
        whole = values(rng, layout.shape, "i8")
        window = filled(team, np.pad(whole[layout.slices(team.rank)], 1))
        assert_new(team, rma.gather(team, window.local[1:-1, 1:-1], layout, None), whole)


def test_a_wrong_argument_of_scatter_or_gather_raises_on_all(team):
    layout, other = (rma.Block((n * team.size,), (team.size,)) for n in (2, 3))
    gather, scatter = (functools.partial(call, team) for call in (rma.gather, rma.scatter))
    gapped = rma.Boxes((3,), [slice(0, 2)])
    gather(np.ones(2), layout)
    for error, wrong in [
        (ValueError, {"part": np.ones(3)}),
        (ValueError, {"part": None}),
        (TypeError, {"layout": (2,)}),
        (ValueError, {"layout": rma.Block((99,), (team.size + 1,))}),
        (IndexError, {"root": -1}),
    ] + (team.size > 1) * [
        (rma.MismatchError, {"part": np.ones(2, "f4")}),
        (rma.MismatchError, {"part": np.ones((2, 2))}),
        (rma.MismatchError, {"layout": other, "part": np.ones(3)}),
        (rma.MismatchError, {"root": None}),
    ]:
        refused(team, error, gather, right={"part": np.ones(2), "layout": layout}, wrong=wrong)
    with pytest.raises(ValueError, match="no rank holds"):
        gather(None if team.rank else np.ones(2), gapped)
    right = {"whole": np.ones(layout.shape), "layout": layout, "root": team.size - 1}
    for error, wrong in (ValueError, {"whole": np.ones(1)}), (TypeError, {"whole": None}):
        refused(team, error, scatter, right=right, wrong=wrong)
    refused(team, TypeError, scatter, right=right, wrong={"root": None})
    assert_holds(scatter(**right), [1, 1])


@pytest.mark.parametrize("length", [3, 20_001, pytest.param(300_001, marks=pytest.mark.slow)])
@pytest.mark.ranks(most=8)
def test_contiguous_arrays_move_whatever_way_their_size_takes(team, rng, length):
    size, rank = team.size, team.rank
    layout = rma.Block((size * length + 1, 2), (size, 1))
    for root in 0, size - 1:
        whole = values(rng, layout.shape, "f4")
        part = whole[layout.slices(rank)]
        assert_new(team, rma.scatter(team, own(team, whole), layout, root), part)
        assert_new(team, rma.gather(team, own(team, part), layout, None), whole)
        if (gathered := rma.gather(team, own(team, part), layout, root)) is not None:
            assert_new(team, gathered, whole)
        assert (gathered is None) == (rank != root)

        out = own(team, whole * (rank == root))
        assert team.broadcast(out, root, out=out) is out
        assert_holds(out, whole)
        assert_new(team, team.broadcast(out, root), whole)

        counts = [layout.local_shape(peer)[0] for peer in range(size)]
        rows, received = team.alltoallv(own(team, whole + rank), counts)
        assert_new(team, rows, np.concatenate([part + peer for peer in range(size)]))
        assert received.tolist() == [len(part)] * size


@pytest.mark.ranks(least=2)
def test_different_collectives_on_arrays_are_a_mismatch(team):
    array, layout = np.ones(team.size), rma.Block((team.size**2,), (team.size,))
    calls = [
        team.barrier,
        lambda: team.broadcast(array),
        lambda: team.allreduce(array),
        lambda: team.alltoallv(array, [1] * team.size),
        lambda: rma.gather(team, array, layout),
        lambda: team.scan(array),
        lambda: rma.plan_allreduce(team, array),
    ]
    for call, other in itertools.pairwise([*calls, calls[0]]):
        call()
        with pytest.raises(rma.MismatchError, match="different collective calls"):
            (other if team.rank == 0 else call)()


# Arrays inside objects


def nested(rank):
    large = np.arange(80_000.0).reshape(200, -1) + rank
    return {"same": [large, large], "F": large.T, "strided": large[::-2], "small": large[0, :3]}


def assert_nested(received, sender):
    for name, array in nested(sender).items():
        assert type(received[name]) is type(array)
        assert np.array_equal(received[name], array)
    assert received["same"][0] is received["same"][1]
    assert received["F"].flags.f_contiguous and received["strided"].flags.writeable


@pytest.mark.ranks(most=8)
def test_objects_may_hold_large_arrays(team):
    mine, after = nested(team.rank), (team.rank + 1) % team.size
    for rank, received in enumerate(team.allgather(mine if team.rank != 1 else None)):
        assert (received is None) == (rank == 1)
        if received:
            assert_nested(received, rank)
    for sender, received in team.exchange({after: mine, 0: mine}).items():
        assert_nested(received, sender)
    function, received = team.broadcast((lambda: 7, mine))
    assert_nested(received, 0)
    assert function() == 7


@pytest.mark.ranks(most=2)
def test_a_large_array_may_have_a_dtype_that_is_pickled_by_value(team):
    dtype = np.dtype("f8", metadata={"unit": lambda: "m"})
    for array in team.allgather(np.ones(40_000, dtype)):
        assert array.all() and array.dtype.metadata["unit"]() == "m"


def test_the_teams_own_arrays_stay_such_inside_objects(team):
    for rank, (array,) in enumerate(team.allgather([own(team, [team.rank] * 3)])):
        assert_new(team, array, np.full(3, rank))


@pytest.mark.slow
@pytest.mark.ranks(most=2)
def test_large_arrays_are_not_copied_on_their_way(team):
    if not team.capabilities.processes:
        pytest.skip("memory is measured for a process")
    array, after = np.ones(2 << 20), (team.rank + 1) % team.size
    team.allreduce(array[:LONG])
    for results, call in [
        (0, lambda: team.allreduce(array, out=array)),
        (1, lambda: team.exchange({after: {"weights": array}})),
        (team.size, lambda: team.allgather([array])),
    ]:
        tracemalloc.start()
        try:
            call()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < (results + 0.5) * array.nbytes


# Planned reductions


@pytest.mark.parametrize("kind", ["windows", "own arrays", "one window"])
@pytest.mark.parametrize("op", ["sum", "mean", "max"])
def test_plan_allreduce_reduces_a_list_of_arrays_in_place(team, rng, kind, op):
    kinds = [
        ((3, 2), "f8"),
        ((0,), "f4"),
        ((70_001 if team.size < 10 else LONG,), "f4"),
        ((), "f2"),
    ]
    windows = [team.window(shape, dtype) for shape, dtype in kinds]
    in_windows = kind == "windows" or (kind == "one window" and team.rank == 0)
    arrays = windows if in_windows else [own(team, read(window)) for window in windows]
    plan = rma.plan_allreduce(team, arrays, op)
    assert isinstance(plan, rma.Schedule)
    rma.plan_allreduce(team, arrays[1], op).run()  # The empty one alone.
    for _ in range(3):
        wholes = [values(rng, (team.size, *shape), dtype) for shape, dtype in kinds]
        for array, parts in zip(arrays, wholes, strict=True):
            write(array, parts[team.rank])
        plan.run()
        for array, parts in zip(arrays, wholes, strict=True):
            assert_holds(array, folded(parts, op))


@pytest.mark.parametrize("op", ["sum", "xor"])
def test_plan_allreduce_fills_out_and_runs_on_a_stream(team, rng, op):
    parts = values(rng, (team.size, LONG), "i8")
    source, window = filled(team, parts[team.rank]), team.window((LONG, 2), "i8")
    for out in window.local[:, team.rank % 2], own(team, np.zeros(LONG, "i8")):
        with rma.plan_allreduce(team, source, op, out=out) as plan, team.stream() as stream:
            plan.start()
            team.barrier()
            plan.wait()
            assert_holds(out, folded(parts, op))
            write(out, 0)
            plan.run(stream=stream)
            stream.synchronize()
            assert_holds(out, folded(parts, op))
    assert_holds(source, parts[team.rank])


@pytest.mark.parametrize(("op", "dtype"), [("mean", ">f4"), ("sum", ">c16"), ("min", ">i2")])
def test_plan_allreduce_keeps_a_byte_order(team, rng, op, dtype):
    long, short, out = (team.window(n, dtype) for n in (LONG, 3, (3, 2)))
    plain = team.window(3, "f8")
    targets = [long, out.local[:, 1], plain]
    plan = rma.plan_allreduce(team, [long, short, plain], op, out=targets)
    for _ in range(2):
        wholes = [values(rng, (team.size, *w.shape), w.dtype) for w in (long, short, plain)]
        for window, parts in zip((long, short, plain), wholes, strict=True):
            write(window, parts[team.rank])
        plan.run()
        for target, parts in zip(targets, wholes, strict=True):
            assert_holds(target, folded(parts, op))


def test_a_wrong_argument_of_plan_allreduce_raises_on_all(team):
    array, plan = own(team, np.ones(6)), functools.partial(rma.plan_allreduce, team)
    for error, wrong in [
        (ValueError, {"op": "median"}),
        (TypeError, {"op": "or"}),
        (TypeError, {"array": 1.0}),
        (ValueError, {"array": []}),
        (ValueError, {"array": [array, array]}),
        (ValueError, {"array": np.broadcast_to(1.0, 6)}),
        (ValueError, {"out": array[::-1]}),
        (ValueError, {"out": np.ones(5)}),
        (ValueError, {"out": [np.ones(6), np.ones(6)]}),
    ] + [(rma.MismatchError, {"array": array[1:]})] * (team.size > 1):
        refused(team, error, plan, right={"array": array}, wrong=wrong)
    plan(array, out=array).run()
    assert_holds(array, [team.size] * 6)


@pytest.mark.parametrize("op", ["sum", "prod", "min", "xor"])
def test_a_reshard_with_an_op_reduces_over_the_holders(team, rng, op):
    size, shape = team.size, (team.size + 2, 3000 if team.size < 10 else 9)
    everywhere = rma.Boxes(shape, [np.s_[:, :]] * size)
    ragged = rma.Boxes(shape, [np.s_[rank : rank + 3, :] for rank in range(size)])
    columns, on_last = (
        rma.Block(shape, (1, size)),
        rma.Boxes(shape, [None] * (size - 1) + [np.s_[:, :]]),
    )
    for old, new in (
        (everywhere, columns),
        (everywhere, on_last),
        (ragged, ragged),
        (columns, ragged),
    ):
        source = own(team, np.zeros(old.local_shape(team.rank), "i8"))
        target = filled(team, np.full(new.local_shape(team.rank), 77))
        with rma.plan_reshard(team, source, old, target, new, op=op) as plan:
            for _ in range(2):
                wholes = np.ma.masked_all((size, *shape), "i8")
                for rank in range(size):
                    wholes[rank][old.slices(rank)] = values(rng, old.local_shape(rank), "i8")
                write(source, wholes[team.rank][old.slices(team.rank)].data)
                plan.run()
                expected = folded(wholes.filled({"prod": 1, "min": 999}.get(op, 0)), op)
                assert_holds(target, expected[new.slices(team.rank)])


def test_a_wrong_op_of_a_reshard_raises_on_all(team):
    layout = rma.Boxes((4,), [slice(None)] * team.size)
    plan = functools.partial(rma.plan_reshard, team, np.ones(4), layout, np.ones(4), layout)
    refused(team, ValueError, plan, right={"op": "sum"}, wrong={"op": "mean"})
    refused(team, TypeError, plan, right={"op": "xor"}, wrong={})
    if team.size > 1:
        refused(team, rma.MismatchError, plan, right={"op": "sum"}, wrong={"op": None})
