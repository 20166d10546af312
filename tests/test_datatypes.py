"""``Datatype``, against type maps listed entry by entry. tests/mpi_oracle asks MPI itself."""

import copy
import functools
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from rmacore._conformance.typemaps import build, listing, random_recipe
from rmacore._datatypes import Datatype
from rmacore._datatypes.elements import element_form, plain_dtype
from rmacore._datatypes.signature import Signature


def byte_offsets(form):
    return [at + i for at, length in zip(*form.runs(), strict=True) for i in range(length)]


def signature(dtypes):
    return sum((Signature.of(np.dtype(dtype)) for dtype in dtypes), Signature())


def test_random_nested_datatypes_match_their_type_maps():
    for seed in range(600):
        recipe = random_recipe(np.random.default_rng(seed), 1 + seed % 4)
        datatype, expected = build(recipe), listing(recipe)
        offsets = expected.byte_offsets().tolist()
        assert (datatype.lb, datatype.extent) == (expected.lb, expected.extent), recipe
        assert (datatype.size, byte_offsets(datatype._form)) == (len(offsets), offsets), recipe
        assert datatype._signature == signature(dtype for _, dtype in expected.entries), recipe


def test_equality_and_hash_ignore_how_a_datatype_was_built():
    for seed in range(150):
        recipe = random_recipe(np.random.default_rng(seed), 1 + seed % 3)
        datatype, expected = build(recipe), listing(recipe)

        def flat(entries, expected=expected):
            offsets, dtypes = [at for at, _ in entries], [dtype for _, dtype in entries]
            struct = Datatype.struct([1] * len(entries), offsets, dtypes)
            return Datatype.resized(struct, expected.lb, expected.extent)

        assert len({datatype, flat(expected.entries), pickle.loads(pickle.dumps(datatype))}) == 1
        backwards = expected.entries[::-1]
        assert (datatype == flat(backwards)) == (backwards == expected.entries), recipe


def test_datatypes_that_differ_in_one_respect_are_unequal():
    one = Datatype.vector(3, 1, 2, "f8")
    others = [Datatype.vector(3, 1, 2, dtype) for dtype in ("i8", ">f8", "c8")]
    others += [Datatype.resized(one, 0, 48), Datatype.resized(one, 8, 40), "f8"]
    assert one not in others


PAIR = Datatype.struct([1, 1], [0, 8], ["f8", "i1"])
MARKED = Datatype.resized("i4", -3, 9)


@pytest.mark.parametrize(
    ("datatype", "size", "lb", "extent"),
    [
        # The examples of the MPI standard's chapter on datatypes.
        (PAIR, 9, 0, 16),
        (Datatype.contiguous(3, PAIR), 27, 0, 48),
        (Datatype.vector(2, 3, 4, PAIR), 54, 0, 112),
        (Datatype.vector(3, 1, -2, PAIR), 27, -64, 80),
        (Datatype.indexed([3, 1], [4, 0], PAIR), 36, 0, 112),
        (Datatype.struct([2, 1, 3], [0, 16, 26], ["f4", PAIR, "i1"]), 20, 0, 32),
        (Datatype.contiguous(2, MARKED), 8, -3, 18),
        # Where MPICH and Open MPI differ.
        (Datatype.hvector(2, 1, 9, "f8"), 16, 0, 24),
        (Datatype.hvector(2, 1, 1, Datatype.hvector(2, 1, 9, "f8")), 32, 0, 24),
        (Datatype.struct([1, 1], [0, 64], [MARKED, "f8"]), 12, -3, 9),
        (Datatype.struct([1, 1, 1], [4, 12, 0], ["f8", "i1", "i1"]), 10, 0, 16),
        (Datatype.vector(3, 2, -1, "u1"), 6, -2, 4),
        (Datatype.vector(3, 0, 4, "f8"), 0, 0, 0),
        # Where they agree that a member's padding, or an empty member, counts.
        (Datatype.struct([1, 1], [0, 1], ["i1", PAIR]), 10, 0, 24),
        (Datatype.struct([1, 1], [0, 32], ["f8", Datatype.contiguous(0, "f8")]), 8, 0, 32),
        (Datatype.struct([1, 0], [0, 99], ["i2", "f8"]), 2, 0, 2),
        (Datatype.subarray([4, 5], [2, 0], [1, 5], "f8"), 0, 0, 160),
        # NumPy's own layout is kept.
        (Datatype.contiguous(3, "i1,f8"), 27, 0, 27),
        (Datatype.contiguous(3, np.dtype("i1,f8", align=True)), 27, 0, 48),
        (Datatype.struct([1, 1], [0, 16], ["f8,i8", "i1"]), 17, 0, 24),
        (Datatype.contiguous(2, ("f4", (2, 3))), 48, 0, 48),
        (Datatype.vector(2, 1, 3, "bfloat16"), 4, 0, 8),
    ],
)
def test_size_and_bounds(datatype, size, lb, extent):
    assert (datatype.size, datatype.lb, datatype.extent) == (size, lb, extent)


def test_from_array_names_a_views_elements_from_its_first():
    rng = np.random.default_rng(0)
    whole = np.arange(4 * 5 * 6, dtype="i4").reshape(4, 5, 6)
    views = [whole, whole[1, 2, 3, ...], whole[:, 2], np.broadcast_to(whole[0, 0], (3, 6))]
    for _ in range(50):
        index = tuple(slice(None, None, step) for step in rng.choice([1, -1, 2, -3, 9], 3))
        views.append(whole[index].transpose(rng.permutation(3)))
    for view in views:
        offsets = np.add(byte_offsets(Datatype.from_array(view)._form), 4 * int(view.flat[0]))
        assert whole.reshape(-1).view("u1")[offsets].tobytes() == view.tobytes()
    assert Datatype.from_array(whole[:0]).size == 0


def test_huge_regular_datatypes_take_no_memory():
    tracemalloc.start()
    vector = Datatype.vector(10**9, 2, 3, PAIR)
    uneven = Datatype.indexed([10**9, 1], [1, 0], Datatype.resized("f8", 0, 16))
    box = Datatype.subarray([10**5] * 3, [10**5, 1, 10**5], [0, 7, 0], "f8")
    same = Datatype.struct(
        [1, 2], [0, 48 * (10**9 - 1)], [Datatype.vector(10**9 - 1, 2, 3, PAIR), PAIR]
    )
    assert vector == same
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (vector.size, uneven.size, box.size) == (18 * 10**9, 8 * 10**9 + 8, 8 * 10**10)
    assert peak < 2**20


def test_long_uneven_blocks_with_gaps():
    datatype = Datatype.indexed([900, 700], [800, 0], Datatype.resized("u1", 0, 2))
    assert byte_offsets(datatype._form) == [*range(1600, 3400, 2), *range(0, 1400, 2)]


def test_a_regular_index_list_becomes_a_stride():
    count = 10**5
    datatype = Datatype.indexed(np.full(count, 2), np.arange(count) * 5, "f8")
    assert datatype._form.is_regular
    assert datatype == Datatype.vector(count, 2, 5, "f8")


def test_immutable():
    places = np.array([4, 0, 9])
    datatype = Datatype.indexed([1, 1, 1], places, "f8")
    places[:] = 0
    assert copy.deepcopy(datatype) == datatype == Datatype.indexed([1, 1, 1], [4, 0, 9], "f8")
    for name in "size", "_map", "colour":
        with pytest.raises(AttributeError, match="immutable"):
            setattr(datatype, name, 1)


def test_prints_as_what_it_describes():
    assert repr(Datatype.vector(2, 3, 4, PAIR)) == (
        "<Datatype vector(2, 3, 4, struct([1, 1], [0, 8], [float64, int8])): "
        "size=54, lb=0, extent=112>"
    )
    assert "[0, 2, 4, 6, 8, 10, ... 50 in all]" in str(
        Datatype.indexed([1] * 50, range(0, 100, 2), "u1")
    )


def nested(depth):
    return functools.reduce(lambda base, _: Datatype.contiguous(1, base), range(depth), "f8")


def test_nesting_up_to_the_limit():
    deepest = nested(64)
    assert pickle.loads(pickle.dumps(deepest)) == Datatype.contiguous(1, "f8")
    assert len(repr(deepest)) < 200
    with pytest.raises(ValueError, match="nesting limit is 64"):
        Datatype.struct([1], [0], [deepest])


def test_shared_members_cannot_blow_up():
    def double(base, _):
        return Datatype.struct([1, 2], [0, 1], [base, Datatype.hvector(2, 1, 3, base)])

    with pytest.raises(ValueError, match="too intricate"):
        functools.reduce(double, range(22), Datatype.vector(20, 1, 2, "u1"))


@pytest.mark.parametrize(
    ("constructor", "arguments", "error", "message"),
    [
        ("contiguous", (-1, "f8"), ValueError, "count must not be negative"),
        ("contiguous", (2.0, "f8"), TypeError, "count must be an integer"),
        ("contiguous", (1, object), TypeError, "objects"),
        ("contiguous", (1, np.dtypes.StringDType()), TypeError, "objects"),
        ("contiguous", (1, "S"), TypeError, "no size"),
        ("contiguous", (1, None), TypeError, "None"),
        ("contiguous", (1, "no such type"), TypeError, "not understood"),
        ("vector", (1, -1, 1, "f8"), ValueError, "blocklength must not be negative"),
        ("vector", (1, 1, 1.5, "f8"), TypeError, "stride must be an integer"),
        ("indexed", ([1], [0, 1], "f8"), ValueError, "1 blocklengths, 2 displacements"),
        ("indexed", ([-1], [0], "f8"), ValueError, "blocklengths must not be negative"),
        ("indexed", ([1], np.array([0.5]), "f8"), TypeError, "displacements must be"),
        ("indexed", ([1], np.array([True]), "f8"), TypeError, "displacements must be"),
        ("indexed", ([1], np.zeros((1, 1), int), "f8"), TypeError, "flat sequence"),
        ("indexed", (1, [0], "f8"), TypeError, "blocklengths must be"),
        ("struct", ([1], [0], ["f8", "f8"]), ValueError, "2 bases"),
        ("struct", ([1, 1], [0, 8], "ff"), TypeError, "one base a block"),
        ("subarray", ([4], [3], [2], "f8"), ValueError, "outside the array on axis 0"),
        ("subarray", ([4], [3], [-1], "f8"), ValueError, "starts must not be negative"),
        ("subarray", ([4, 4], [3], [0], "f8"), ValueError, "same length"),
        ("subarray", ([4], [3], [0], "f8", "K"), ValueError, "order"),
        ("from_array", ([1, 2],), TypeError, "needs an array"),
        ("from_mpi", ("f8",), TypeError, "mpi4py datatype"),
        ("__call__", (), TypeError, "constructors"),
        ("contiguous", (2**61, "f8"), ValueError, "overflow"),
        ("contiguous", (2**64, "u1"), ValueError, "overflow"),
        ("vector", (2**32, 2**32, 0, "u1"), ValueError, "overflow"),
        ("vector", (2, 1, 2**61, "f8"), ValueError, "overflow"),
        ("hvector", (5, 1, -(2**62), "u1"), ValueError, "overflow"),
        ("indexed", ([1], [2**61], "f8"), ValueError, "overflow"),
        ("indexed", ([1, 1], [-1, 2**63], "u1"), ValueError, "overflow"),
        ("indexed", ([1], np.array([2**64 - 1], "u8"), "u1"), ValueError, "overflow"),
        ("indexed", ([2**61] * 8 + [1], [0] * 9, "u1"), ValueError, "overflow"),
        ("struct", ([1], [2**63 - 1], ["f8"]), ValueError, "overflow"),
        ("subarray", ([2**32] * 2, [1, 1], [0, 0], "u1"), ValueError, "overflow"),
        ("resized", ("f8", 2**62, 2**62), ValueError, "overflow"),
    ],
)
def test_bad_arguments(constructor, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(Datatype, constructor)(*arguments)


def test_signatures_are_equal_exactly_when_their_sequences_are():
    rng = np.random.default_rng(0)
    names = ["f8", ">f8", "i8", "V2", ml_dtypes.bfloat16]
    seen = {}
    for _ in range(400):
        start, unit = (rng.integers(len(names), size=rng.integers(n)).tolist() for n in (3, 9))
        times = int(rng.integers(5))
        sequence = start + unit * times
        made = signature(names[i] for i in start) + signature(names[i] for i in unit).repeated(
            times
        )
        assert made == signature(names[i] for i in sequence)
        assert seen.setdefault(made, sequence) == sequence
        assert (made.only is not None) == (len(set(sequence)) == 1)


def test_signatures_differ_past_what_they_show():
    long = signature(["f8", "i4"]).repeated(10**12)
    assert long + signature(["f4", "i4"]) != long + signature(["i4", "f4"])
    assert str(long).endswith("1 x float64, 1 x int32, ... (2000000000000 values)")


def test_structured_elements_are_their_fields():
    inner = np.dtype("i1,i4", align=True)
    dtype = np.dtype([("a", "i2"), ("b", inner, (2,))], align=True)
    assert Signature.of(dtype) == signature(["i2", "i1", "i4", "i1", "i4"])
    assert byte_offsets(element_form(dtype)) == [0, 1, 4, 8, 9, 10, 11, 12, 16, 17, 18, 19]


def test_overlapping_fields_are_one_value_and_name_each_byte_once():
    union = np.dtype({"names": ["a", "b"], "formats": ["i4", "i4"], "offsets": [3, 1]})
    assert byte_offsets(element_form(union)) == [1, 2, 3, 4, 5, 6]
    assert Signature.of(union).only == plain_dtype(union)
