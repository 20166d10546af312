"""``plan_reshard``: each rank ends with its part of the whole array, whatever the two layouts."""

import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.layout_models import KINDS, numbered, part_of, placed, random_layout
from rmacore._conformance.helpers import own, read, write


def check_reshard(team, old, new, source_kind, target_kind, trailing=(), dtype="f8"):
    whole = numbered(old.shape + trailing, dtype)
    given, wanted = part_of(whole, old, team.rank), part_of(whole, new, team.rank)
    source = placed(team, source_kind, given)
    target = placed(team, target_kind, np.full_like(wanted, -1))
    with rma.plan_reshard(team, source, old, target, new) as reshard:
        assert (read(target) == -1).all(), "planning moved something"
        for run in range(2):
            write(source, given + run)
            reshard.run()
            np.testing.assert_array_equal(read(target), wanted + run, f"{old} to {new}")
            np.testing.assert_array_equal(read(source), given + run)


def rows_and_columns(team, shape=(7, 9)):
    return rma.Block(shape, (team.size, 1)), rma.Block(shape, (1, team.size))


def zeros(team, layout, dtype="f8", trailing=()):
    return own(team, np.zeros(layout.local_shape(team.rank) + trailing, dtype))


@pytest.mark.parametrize("target_kind", KINDS)
def test_random_reshards(team, rng, target_kind):
    for ndim in 1, 2, 3:
        shape = tuple(rng.integers(1, 90 // ndim**2, ndim).tolist())
        old, new = random_layout(rng, shape, team.size), random_layout(rng, shape, team.size)
        trailing = (2,) if rng.random() < 0.3 else ()
        dtype = rng.choice(["i2", "f4", "f8", "c16"])
        check_reshard(team, old, new, rng.choice(KINDS), target_kind, trailing, dtype)


@pytest.mark.parametrize("kind", ["window", "column-major"])
def test_block_cyclic_to_block_cyclic(team, kind):
    grid = rma.balanced_grid((1, 1), team.size)
    old, new = rma.BlockCyclic((150, 131), grid, 5), rma.BlockCyclic((150, 131), grid[::-1], (7, 3))
    check_reshard(team, old, new, kind, kind)


@pytest.mark.parametrize("kind", ["window", "own"])
def test_a_transpose_is_a_reshard_into_a_transposed_view(team, kind):
    rows, columns = rows_and_columns(team, (67, 45))
    whole = numbered(rows.shape)
    expected = whole.T[rma.Block((45, 67), (team.size, 1)).slices(team.rank)]
    source = placed(team, kind, whole[rows.slices(team.rank)])
    target = placed(team, kind, np.zeros(expected.shape))
    rma.plan_reshard(team, source, rows, getattr(target, "local", target).T, columns).run()
    np.testing.assert_array_equal(read(target), expected)


@pytest.mark.slow
def test_own_arrays_of_many_megabytes(team):
    check_reshard(team, *rows_and_columns(team, (1201, 1103)), "own", "own")


@pytest.mark.parametrize("shape", [(2, 1), (0, 3)])
def test_more_ranks_than_rows(team, shape):
    check_reshard(team, *rows_and_columns(team, shape), "window", "window")


def test_any_empty_array_stands_for_a_part_that_is_empty(team):
    shared, gathered = rma.Block(5, team.size), rma.Block(5, 1)
    whole = numbered((5, 2))
    target = team.window(0 if team.rank else (5, 2), "f8")
    rma.plan_reshard(
        team, own(team, whole[shared.slices(team.rank)]), shared, target, gathered
    ).run()
    assert read(target).tolist() == ([] if team.rank else whole.tolist())


def test_a_rank_that_holds_a_replica_takes_its_own(team):
    everywhere, rows = rma.Boxes(8, [np.s_[:]] * team.size), rma.Block(8, team.size)
    target = zeros(team, rows)
    rma.plan_reshard(team, own(team, np.full(8, team.rank + 1.0)), everywhere, target, rows).run()
    assert (read(target) == team.rank + 1).all()


def test_lists_of_arrays_and_layouts_between_two_groups_of_ranks(team):
    givers, takers = range(max(team.size - 1, 1)), [team.size - 1]
    wholes = [numbered((5, 6), "f4"), numbered((7, 2), "i8"), np.array(2.5)]
    old = [
        rma.Block((5, 6), (1, len(givers))),
        rma.BlockCyclic(7, len(givers), 2),
        rma.Boxes((), [()] * len(givers)),
    ]
    new = [rma.Block(layout.shape, [1] * len(layout.shape), ranks=takers) for layout in old]
    sources = [own(team, part_of(w, old[n], team.rank)) for n, w in enumerate(wholes)]
    targets = [own(team, np.zeros_like(whole)) for whole in wholes]
    sources, targets = sources if team.rank in givers else None, targets * (team.rank in takers)
    rma.plan_reshard(team, sources, old, targets or None, new).run()
    for target, whole in zip(targets, wholes, strict=False):
        np.testing.assert_array_equal(read(target), whole)


def test_two_interleaved_views_of_one_window_do_not_overlap(team):
    blocks, dealt = (
        rma.Block(4 * team.size, team.size),
        rma.BlockCyclic(4 * team.size, team.size, 1),
    )
    both = team.window((4, 2), "i8").local
    write(both, blocks.indices(team.rank)[0], np.s_[:, 0])
    rma.plan_reshard(team, both[:, 0], blocks, both[:, 1], dealt).run()
    np.testing.assert_array_equal(
        read(both).T, blocks.indices(team.rank) + dealt.indices(team.rank)
    )


@pytest.mark.parametrize("kind", ["window", "own"])
def test_fast_ranks_neither_overwrite_a_slow_one_nor_read_it_early(team, kind):
    rows, columns = rows_and_columns(team)
    whole = numbered(rows.shape)
    given, wanted = whole[rows.slices(team.rank)], whole[columns.slices(team.rank)]
    source, target = placed(team, kind, given), placed(team, kind, 0 * wanted)
    reshard = rma.plan_reshard(team, source, rows, target, columns)
    for run in range(6):
        write(source, given + 100 * run)
        reshard.run()
        write(source, -1)
        if team.rank == run // 2 % team.size:
            time.sleep(0.01)
        np.testing.assert_array_equal(read(target), wanted + 100 * run)


def test_an_element_that_no_source_holds_is_refused_on_all_ranks(team):
    old, new = rma.Boxes(12, [np.s_[:11]]), rma.Block(12, team.size)
    with pytest.raises(ValueError, match=r"element \(11,\)"):
        rma.plan_reshard(team, zeros(team, old), old, zeros(team, new), new)
    check_reshard(team, old, rma.Boxes(12, [np.s_[3:11]] * team.size), "own", "window")


def test_a_wrong_argument_on_one_rank_is_raised_on_all(team):
    rows, columns = rows_and_columns(team, (team.size * 2,) * 2)
    source, target = zeros(team, rows), zeros(team, columns)
    good = {"source": source, "source_layout": rows, "target": target, "target_layout": columns}
    many = team.size + 1
    for wrong, error, message in [
        ({"source": source[1:]}, ValueError, "source has shape"),
        ({"target": None}, ValueError, "target is None"),
        ({"target": source.T}, ValueError, "overlap"),
        ({"source": [source] * 2, "target": [target] * 2}, ValueError, "overlap"),
        ({"source": [source] * 2}, ValueError, "source has 2, target has 1"),
        ({"target": zeros(team, columns, "i8")}, TypeError, "float64 and target has int64"),
        ({"target": zeros(team, columns, trailing=(1,))}, ValueError, "same axes"),
        ({"source_layout": rows.shape}, TypeError, "must be a Block"),
        (
            {"target_layout": rma.Boxes(rows.shape, [None] * many)},
            ValueError,
            f"needs {many} ranks",
        ),
    ]:
        with pytest.raises(error, match=message):
            rma.plan_reshard(team, **(good | wrong if team.rank == team.size - 1 else good))
    with pytest.raises(ValueError, match="one shape"):
        rma.plan_reshard(team, source, rows, target, rma.Block((1, 1), (1, 1)))
    check_reshard(team, rows, columns, "window", "window")


@pytest.mark.ranks(least=2)
def test_ranks_that_disagree_are_told(team):
    rows, columns = rows_and_columns(team)
    mine = columns if team.rank else rma.BlockCyclic(rows.shape, columns.grid, 1)
    with pytest.raises(rma.MismatchError, match="target_layout"):
        rma.plan_reshard(team, zeros(team, rows), rows, zeros(team, mine), mine)

    # No rank has both a source and a target here, so none can see the difference alone.
    first, second = (rma.Block(4, 1, ranks=[rank]) for rank in (0, 1))
    for other, message in (np.zeros(4, "i8"), "dtype"), (np.zeros((4, 1)), "trailing axes"):
        source = own(team, np.zeros(4)) if team.rank == 0 else None
        target = own(team, other) if team.rank == 1 else None
        with pytest.raises(rma.MismatchError, match=message):
            rma.plan_reshard(team, source, first, target, second)
    check_reshard(team, rows, columns, "window", "window")
