"""The native copy engine, against NumPy's indexing of the same bytes."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import rmacore as rma
from rmacore import toolkit
from rmacore._memory import overlap
from rmacore.api import Form, Local, Reduction
from rmacore.toolkit._memory import NonAtomicReduction


def byte_offsets(form):
    offsets, lengths = form.runs()
    ranges = [np.arange(start, start + n) for start, n in zip(offsets, lengths, strict=True)]
    return np.concatenate([np.zeros(0, int), *ranges])


def random_form(rng, depth=3):
    """One that names no byte twice, starting at offset 0."""
    if not depth:
        return Form.run(int(rng.choice([1, 2, 3, 4, 5, 8, 12, 16, 24, 40, 64, 100, 256, 300])))
    inner = random_form(rng, int(rng.integers(depth)))
    room = inner.high + int(rng.choice([0, 0, 1, 8]))
    match rng.integers(4):
        case 0:
            form = inner.repeated(int(rng.integers(1, 9)), room * int(rng.choice([1, -1, 2])))
        case 1:
            form = inner.placed(rng.permutation(40)[: rng.integers(1, 40)] * room)
        case 2:
            form = Form.from_runs(rng.permutation(9) * 50, rng.integers(1, 51, 9))
        case _:
            form = Form.joined([inner, random_form(rng, depth - 1).shifted(room)])
    return form.shifted(-form.low)


def over(memory, form):
    return Local(form, memory.ctypes.data, memory)


@pytest.mark.parametrize("seed", range(4))
def test_any_stretch_of_any_form_goes_to_any_other(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        forms = [random_form(rng, int(rng.integers(4))) for _ in range(2)]
        source, target = (rng.integers(256, size=form.high, dtype="u1") for form in forms)
        nbytes = int(rng.integers(min(form.nbytes for form in forms) + 1))
        read, written = (int(rng.integers(form.nbytes - nbytes + 1)) for form in forms)
        places = byte_offsets(forms[1])[written : written + nbytes]
        expected = target.copy()
        expected[places] = source[byte_offsets(forms[0])[read : read + nbytes]]

        cut = over(target, forms[1]).cut(written, nbytes)
        toolkit.copy(over(source, forms[0]).cut(read, nbytes), cut)

        assert np.array_equal(target, expected), forms
        listed = [byte_offsets(Form.from_runs(*runs)) for runs in toolkit.runs(cut)]
        assert np.array_equal(np.concatenate([places[:0], *listed]), places)


@pytest.mark.parametrize("dtype", ["u1", "u2", "S3", "f4", "f8", "S12", "c16", "S24", "S32", "S40"])
def test_transposes_in_pieces(dtype):
    rng = np.random.default_rng(1)
    itemsize = np.dtype(dtype).itemsize
    for _ in range(25):
        shape = tuple(rng.choice([1, 2, 5, 33, 70, 150], 3, p=[0.2, 0.2, 0.3, 0.1, 0.1, 0.1]))
        order = rng.permutation(3)
        source = rng.integers(256, size=(*shape, itemsize), dtype="u1").view(dtype)[..., 0]
        source = source[:: rng.choice([1, -1]), :, :: rng.choice([1, -1])].transpose(order)
        memory = np.zeros([n + 3 for n in source.shape], dtype)
        target = memory[1:-2, 2:-1, 1:-2]
        sides = [over(a, Form.strided(a.shape, a.strides, itemsize)) for a in (source, target)]
        cuts = [0, *sorted(rng.integers(source.nbytes + 1, size=2).tolist()), source.nbytes]
        for start, end in itertools.pairwise(cuts):
            toolkit.copy(*(side.cut(start, end - start) for side in sides))
        assert target.tobytes() == source.tobytes()
        target[...] = np.zeros((), dtype)
        assert not memory.view("u1").any()


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("columns", [2048, 2051])
def test_copies_large_enough_to_bypass_the_cache(dtype, columns):
    source = np.arange(2100 * columns).astype(dtype).reshape(2100, columns)
    for view in source, source[:, 3:-2], source.T, source[1:, 1:].T:
        for pad in 0, 1:
            memory = np.zeros((view.shape[0], view.shape[1] + 16 * pad), dtype)
            rma.local(memory)[:, pad : view.shape[1] + pad].put(view)
            assert np.array_equal(memory, np.pad(view, [(0, 0), (pad, 15 * pad)]))


def test_long_runs_at_every_alignment():
    rng = np.random.default_rng(2)
    source = rng.integers(1, 256, size=6000, dtype="u1")
    for length, shift in itertools.product([255, 256, 257, 320, 2048, 2111, 2113, 5000], range(65)):
        target, start = np.zeros(6000, "u1"), int(rng.integers(64))
        run = source[start : start + length]
        toolkit.copy(over(run, Form.run(length)), over(target, Form.run(length, shift)))
        assert np.array_equal(target, np.pad(run, (shift, 6000 - shift - length)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", [Reduction, NonAtomicReduction])
@pytest.mark.parametrize(
    ("op", "ufunc"),
    [("sum", np.add), ("min", np.minimum), ("max", np.maximum), ("prod", np.multiply)],
)
def test_every_16_bit_float_reduces_as_in_numpy(dtype, kind, op, ufunc):
    rng = np.random.default_rng(2)
    every = np.arange(2**16, dtype="u2")
    near = every + rng.integers(-3000, 3000, every.size).astype("u2")
    for other in rng.permutation(every), near, near ^ 0x8000:
        target, source = every.copy().view(dtype), other.view(dtype)
        with np.errstate(all="ignore"):
            expected = ufunc(target, source).astype("f4")
            sides = (toolkit.local_bytes(array.view("u2")) for array in (source, target))
            toolkit.copy(*sides, kind(op, np.dtype(dtype)))
            assert np.array_equal(target.astype("f4"), expected, equal_nan=True)


def test_overlap_is_exact():
    rng = np.random.default_rng(3)
    outcomes = set()
    for _ in range(400):
        unit = int(rng.choice([1, 4, 8]))
        one, other = (
            Form.strided(
                rng.integers(1, 4, 2).tolist(), (rng.integers(-20, 20, 2) * unit).tolist(), unit
            ).placed(rng.integers(60, size=rng.integers(1, 4)) * unit)
            for _ in range(2)
        )
        ones, others = byte_offsets(one), byte_offsets(other)
        assert overlap.repeats(one) == (np.unique(ones).size < ones.size)
        read, written = (Local(form, 1 << 20, None) for form in (one, other))
        meet = bool(np.intersect1d(ones, others).size)
        assert (overlap.clash([read], [written], shared=True) is not None) == meet
        outcomes.add((meet, overlap.repeats(one)))
    assert len(outcomes) == 4


@pytest.mark.parametrize(
    "dtype", ["i1", "u2", "i4", "u8", "f4", "f8", "g", "c8", "c16", "G", "m8[s]"]
)
def test_plain_reductions_of_any_length_are_numpys_and_stay_in_bounds(dtype):
    rng, dtype = np.random.default_rng(4), np.dtype(dtype)
    ufuncs = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    ufuncs |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    ops = {"f": list(ufuncs)[:4], "c": ["sum", "prod"], "m": ["sum", "min", "max"]}
    for op, nbytes in itertools.product(ops.get(dtype.kind, ufuncs), [32, 16352, 16384, 40_032]):
        numbers = rng.integers(-999, 999, (3, nbytes // dtype.itemsize + 2))
        target, source = (
            numbers[:2] + 1j * numbers[2] if dtype.kind == "c" else numbers[:2]
        ).astype(dtype)
        expected = target.copy()
        ufuncs[op](expected[1:-1], source[1:-1], out=expected[1:-1])
        sides = (toolkit.local_bytes(array[1:-1].view("u1")) for array in (source, target))
        toolkit.copy(*sides, NonAtomicReduction(op, dtype))
        assert np.array_equal(target, expected), (op, nbytes)
