"""The normal form, against the offsets of its bytes listed one by one."""

import pickle

import numpy as np
import pytest

from rmacore._datatypes import fingerprint
from rmacore._memory.forms import EMPTY, Form, Stride


def spelt_out(offsets, lengths):
    return [int(at) + i for at, n in zip(offsets, lengths, strict=True) for i in range(n)]


def decoded(code):
    """The byte offsets of ``Form.code``, read as its docstring tells C and CUDA to."""

    def node(place):
        kind, nbytes = code[place : place + 2]
        if kind == 0:
            return list(range(nbytes))
        n = code[place + 2]
        first, ends, nodes = (code[place + 3 + i * n : place + 3 + (i + 1) * n] for i in range(3))
        if kind == 1:
            result = [i * code[place + 3] + at for i in range(n) for at in node(place + 4)]
        elif kind == 2:
            result = [offset + at for offset in first for at in node(place + 3 + n)]
        elif kind == 3:
            result = spelt_out(first, np.diff([0, *ends]))
        else:
            parts = [node(place + distance) for distance in nodes]
            assert np.cumsum([len(part) for part in parts]).tolist() == ends
            result = [offset + at for offset, part in zip(first, parts, strict=True) for at in part]
        assert len(result) == nbytes
        return result

    return [code[0] + at for at in node(1)]


def random_places(rng, width):
    """Offsets that are regular, nearly so, mostly adjacent, or shuffled."""
    grid = np.add.outer(
        rng.integers(-99, 99, rng.integers(1, 4)), np.arange(rng.integers(1, 5)) * 7
    )
    match rng.integers(4):
        case 0:
            return grid.reshape(-1)
        case 1:
            return np.append(grid, rng.integers(-99, 99))
        case 2:
            return np.delete(np.arange(12), rng.integers(12)) * width
    return rng.integers(-99, 99, rng.integers(6))


def random_form(rng, depth):
    if not depth:
        offsets, lengths = rng.integers(-9, 9, (n := rng.integers(1, 4))), rng.integers(0, 5, n)
        return Form.from_runs(offsets, lengths), spelt_out(offsets, lengths)
    form, offsets = random_form(rng, depth - 1)
    match rng.integers(4):
        case 0:
            times = int(rng.choice([0, 1, 2, 3, 9], p=[0.03, 0.1, 0.3, 0.3, 0.27]))
            step = int(rng.choice([form.nbytes, form.high - form.low, 0, rng.integers(-40, 40)]))
            return form.repeated(times, step), [i * step + a for i in range(times) for a in offsets]
        case 1:
            places = random_places(rng, form.nbytes).tolist()
            return form.placed(places), [place + at for place in places for at in offsets]
        case 2:
            other, more = random_form(rng, depth - 1)
            return Form.joined([form, EMPTY, other]), offsets + more
    distance = int(rng.integers(-50, 50))
    return Form.joined([form, form.shifted(distance)]), offsets + [a + distance for a in offsets]


def test_random_forms_list_the_same_bytes_in_every_way():
    bodies = set()
    for seed in range(600):
        form, offsets = random_form(np.random.default_rng(seed), seed % 4)
        bodies.add(type(form.body))
        assert form.nbytes == len(offsets), seed
        assert (form.low, form.high) == (min(offsets, default=0), max(offsets, default=-1) + 1)
        assert form.run_count == form.runs().offsets.size, seed
        assert decoded(form.code.tolist()) == offsets, seed
        assert spelt_out(*form.runs()) == offsets, seed
        assert spelt_out(*pickle.loads(pickle.dumps(form)).runs()) == offsets, seed
    assert len(bodies) == 3


def test_a_fingerprint_depends_on_the_offsets_alone():
    for seed in range(150):
        form, offsets = random_form(np.random.default_rng(seed), seed % 4)
        expected, point = 0, fingerprint.power(1)
        for offset in reversed(offsets):
            expected = (expected * point + offset) % fingerprint.PRIME
        assert fingerprint.of_form(form) == expected, seed


def test_strided_is_what_numpy_reads():
    rng = np.random.default_rng(0)
    whole = np.arange(4 * 5 * 6, dtype="i2").reshape(4, 5, 6)
    for _ in range(100):
        index = tuple(slice(None, None, step) for step in rng.choice([1, 1, -1, 2, -3], 3))
        view = whole[index].transpose(rng.permutation(3))
        form = Form.strided(view.shape, view.strides, 2, 2 * int(view[0, 0, 0]))
        assert whole.reshape(-1).view("u1")[spelt_out(*form.runs())].tobytes() == view.tobytes()


@pytest.mark.parametrize(
    ("form", "offset", "loops", "body"),
    [
        (Form.strided((3, 4, 5), (160, 40, 8), 8), 0, (), 480),
        (Form.strided((3, 1, 4), (64, 999, 16), 8), 0, (Stride(12, 16),), 8),
        (Form.strided((3, 4), (100, 8), 8), 0, (Stride(3, 100),), 32),
        (Form.run(8).placed(np.arange(5, 1005) * 8), 40, (), 8000),
        (Form.run(8).placed(np.arange(1000)[::-3] * 8), 7992, (Stride(334, -24),), 8),
        (Form.run(4).placed([0, 8, 16, 100, 108, 116]), 0, (Stride(2, 100), Stride(3, 8)), 4),
        (Form.from_runs([0, 3, 20, 21], [3, 5, 1, 7]), 0, (Stride(2, 20),), 8),
        (Form.from_runs([4, 99, 7], [3, 0, 5]), 4, (), 8),
        (Form.joined([Form.run(4, 8), Form.run(12, 12)]), 8, (), 16),
        (Form.joined([Form.run(4, i * 10) for i in range(50)]), 0, (Stride(50, 10),), 4),
    ],
)
def test_runs_merge_and_strides_are_found(form, offset, loops, body):
    assert form.is_regular
    assert (form.offset, form.loops, form.body) == (offset, loops, body)


@pytest.mark.parametrize("spoilt", [1, 63, 64, 65, 500, 999])
def test_one_stray_offset_is_not_taken_for_a_stride(spoilt):
    places = np.arange(1000) * 16
    places[spoilt] += 1
    assert Form.run(8).placed(places).runs().offsets.tolist() == places.tolist()


def test_placed_copies_its_offsets():
    places = np.array([40, 0, 16])
    form = Form.run(8).placed(places)
    places[:] = 0
    assert form.runs().offsets.tolist() == [40, 0, 16]


def test_a_huge_regular_form_is_a_few_words():
    form = Form.run(8).repeated(10**9, 16).repeated(10**6, -(10**11))
    assert (form.nbytes, form.run_count, form.code.size) == (8 * 10**15, 10**15, 11)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Form.run(2**63),
        lambda: Form.run(8).shifted(-(2**63)),
        lambda: Form.run(8).repeated(2**61, 0),
        lambda: Form.run(8).repeated(3, 2**62),
        lambda: Form.run(8).placed([2**63 - 1, -(2**63), 0]),
        lambda: Form.from_runs([0, 1, 2, 3], [2**62, 2**62, 2**62, 2**62 + 1]),
        lambda: Form.from_runs([2**63 - 2, 0], [4, 1]),
        lambda: Form.joined([Form.run(1, 2**62 - 1), Form.run(2, -(2**62))]),
    ],
)
def test_overflow_is_refused(make):
    with pytest.raises(ValueError, match="overflow"):
        make()
