"""``cast=True``: what arrives has the bits of ``astype``, whichever way it travels."""

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.floats import FLOAT_TYPES, astype, telling_values
from rmacore._conformance.cases.layout_models import KINDS, part_of, placed, random_layout
from rmacore._conformance.helpers import assert_holds, own, write


def check_cast(team, whole, dtype, old, new, source_kind, target_kind):
    given, wanted = part_of(whole, old, team.rank), part_of(whole, new, team.rank)
    source = placed(team, source_kind, given)
    target = placed(team, target_kind, np.zeros(wanted.shape, dtype))
    with rma.plan_reshard(team, source, old, target, new, cast=True) as reshard:
        for sign in 1, -1:
            write(source, astype(sign * given, whole.dtype))
            reshard.run()
            assert_holds(target, astype(sign * wanted, dtype), f"{whole.dtype}, {old} to {new}")


@pytest.mark.parametrize("source", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_a_cast_has_the_bits_of_astype(team, source):
    values = telling_values(source, 1 << 12)
    first, last = (rma.Block(values.size, 1, ranks=[rank]) for rank in (0, team.size - 1))
    targets = [own(team, np.zeros(values.size, dtype)) for dtype in FLOAT_TYPES]
    sent = [own(team, values)] * len(targets) if team.rank == 0 else None
    received = targets if team.rank == team.size - 1 else None
    rma.plan_reshard(team, sent, first, received, last, cast=received is not None).run()
    for target in received or ():
        assert_holds(target, astype(values, target.dtype))


@pytest.mark.parametrize("target_kind", KINDS)
def test_random_reshards_that_cast(team, rng, target_kind):
    for ndim, pair in enumerate([("f8", "f2"), ("f4", "bfloat16"), ("bfloat16", "f4")], 1):
        shape = tuple(rng.integers(1, 90 // ndim**2, ndim).tolist())
        old, new = random_layout(rng, shape, team.size), random_layout(rng, shape, team.size)
        whole = astype(rng.normal(size=shape), pair[0])
        check_cast(team, whole, pair[1], old, new, rng.choice(KINDS), target_kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ("f4", "bfloat16", ("own", "column-major")),
        ("f4", "f2", ("window", "window")),
        ("bfloat16", "f4", ("window", "window")),
        ("f2", "bfloat16", ("own", "own")),
    ],
)
def test_a_cast_of_many_chunks(team, rng, source, target, kinds):
    whole = astype(rng.normal(size=(1201, 1103)), source)
    old = rma.Block(whole.shape, (team.size, 1))
    check_cast(team, whole, target, old, rma.Block(whole.shape, (1, team.size)), *kinds)


@pytest.mark.ranks(least=2)
def test_each_rank_chooses_its_type_and_the_narrower_travels(team):
    whole = np.linspace(-3, 3, 24 * team.size, dtype="f4")
    first, shared = rma.Block(whole.size, 1), rma.Block(whole.size, team.size)
    dtype = np.dtype(["f4", "f2", "f8"][team.rank % 3])
    source, target = None if team.rank else own(team, whole), own(team, np.zeros(24, dtype))
    reshard = rma.plan_reshard(team, source, first, target, shared, cast=dtype != "f4")
    reshard.run()
    assert_holds(target, whole[shared.slices(team.rank)].astype(dtype))
    assert f"receives {24 * min(dtype.itemsize, 4)} bytes in a run" in reshard.explain()


def test_a_wrong_cast_is_refused_on_all_ranks(team):
    first, last = (rma.Block(4, 1, ranks=[rank]) for rank in (0, team.size - 1))
    is_last = team.rank == team.size - 1
    for source, target, options, error, message in [
        ("f4", "i4", {"cast": True}, TypeError, "only real floating"),
        ("i2", "f4", {"cast": True}, TypeError, "only real floating"),
        ("c16", "c8", {"cast": True}, TypeError, "only real floating"),
        ("f4", "f2", {"cast": "f2"}, TypeError, "True or False"),
        ("f4", "f2", {"cast": True, "op": "sum"}, ValueError, "does not go with"),
        ("f4", "f2", {}, rma.MismatchError if team.size > 1 else TypeError, "dtype"),
    ]:
        sent = None if team.rank else own(team, np.zeros(4, source))
        received = own(team, np.zeros(4, target)) if is_last else None
        with pytest.raises(error, match=message):
            rma.plan_reshard(team, sent, first, received, last, **(options if is_last else {}))
    check_cast(team, np.arange(4.0), "f2", first, last, "own", "own")
