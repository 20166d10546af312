"""The engine's casts: their bits, and any stretch of any two forms, and what a plugin sees."""

import numpy as np
import pytest

import rmacore as rma
from rmacore import toolkit
from rmacore._conformance.cases.floats import FLOAT_TYPES, astype, telling_values
from rmacore._memory.arrays import describe
from rmacore._plans.casts import received_from, sent_as
from rmacore.api import Form, Local


def ends(source, target, rows=None):
    """Both ends of a cast between two arrays. ``rows`` picks the source's."""

    def side(values, rows):
        array = describe(values)
        form = Form.strided(array.shape, array.strides, values.itemsize)
        if rows is not None:
            row = Form.strided(array.shape[1:], array.strides[1:], values.itemsize)
            form = row.placed(rows * array.strides[0])
        return Local(form, array.address, values)

    return (
        sent_as(side(source, rows), source.dtype, target.dtype),
        received_from(side(target, None), target.dtype, source.dtype),
    )


@pytest.mark.parametrize("source", FLOAT_TYPES)
def test_every_value_has_the_bits_of_astype(source):
    values = telling_values(source)
    for dtype in FLOAT_TYPES:
        target, unsigned = np.zeros(values.size, dtype), f"u{np.dtype(dtype).itemsize}"
        toolkit.copy(*ends(values, target))
        wrong = target.view(unsigned) != astype(values, dtype).view(unsigned)
        assert not wrong.any(), (dtype, values[wrong][:3].tobytes().hex())


def test_a_transposing_cast_keeps_the_bits_of_nans_too():
    values = telling_values("float32", 1 << 12)[: 100 * 150].reshape(100, 150)
    for source in values, np.where(np.isnan(values), np.float32(1), values):
        target = np.zeros(source.shape[::-1], "bfloat16")
        toolkit.copy(*ends(source.T, target))
        assert target.tobytes() == astype(source.T, "bfloat16").tobytes()


def scattered(rng, shape, dtype):
    """A view with any order of axes, steps and alignment, and the zeros that it lies in."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    lengths = np.multiply(shape, abs(steps))[order]
    memory = np.zeros(lengths.prod() * np.dtype(dtype).itemsize + 16, np.uint8)
    whole = np.ndarray(lengths, dtype, memory, rng.integers(9)).transpose(np.argsort(order))
    return whole[tuple(slice(None, None, step) for step in steps)], memory


@pytest.mark.parametrize("seed", range(4))
def test_any_stretch_of_any_view_is_cast_to_any_other(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        ndim = rng.integers(1, 4)
        shape = rng.integers(1, [3000, 200, 30][ndim - 1], ndim)
        types = rng.choice([*FLOAT_TYPES[:4], "float8_e5m2"], 2)
        (source, _), (target, memory) = (scattered(rng, shape, dtype) for dtype in types)
        source[...] = astype(rng.uniform(1, 9, shape), source.dtype)
        rows = rng.permutation(shape[0]) if rng.random() < 0.2 else None
        here, there = ends(source, target, rows)
        unit = min(source.itemsize, target.itemsize)
        first, last = sorted(rng.integers(source.size + 1, size=2).tolist())
        toolkit.copy(*(end.cut(first * unit, (last - first) * unit) for end in (here, there)))

        expected = astype(source if rows is None else source[rows], target.dtype).flatten()
        expected[:first] = expected[last:] = 0
        assert target.tobytes() == expected.tobytes()
        target[...] = 0
        assert not memory.any()


def test_a_released_plugin_is_handed_plain_puts_alone():
    def main(team):
        from rmacore._conformance.cases import test_casts

        handed = set()

        def recording(name):
            def method(*arguments):
                handed.update((name, type(each).__name__) for each in arguments if each)
                return original(*arguments)

            original = getattr(team._transport, name)
            return method

        del team._transport._takes_extended_ops
        for name in "put", "copy", "plan_exchange", "plan_steps":
            setattr(team._transport, name, recording(name))
        for types in ("f4", "f2"), ("f2", "f8"):
            rng = np.random.default_rng(0)
            test_casts.test_a_cast_of_many_chunks(team, rng, *types, ("window", "window"))
        return handed

    plain = {("put", "Local"), ("put", "Remote"), ("put", "Counter")}
    assert set.union(*rma.run(main, 2, backend="shm", timeout=60)) == plain
