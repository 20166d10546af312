"""``plan_halo``: ghost cells end up as NumPy's indexing of the whole array says."""

import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.layout_models import (
    KINDS,
    combined_parts,
    numbered,
    padded_part,
    placed,
    random_block,
    random_widths,
)
from rmacore._conformance.helpers import own, read, write

OPS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def check_halo(
    team, layout, kind, width=1, periodic=False, corners=True, trailing=(), runs=2, fill_empty=False
):
    options = {"periodic": periodic, "corners": corners, "fill_empty": fill_empty}

    def states(run):
        whole = numbered(layout.shape + trailing) + 1000 * run
        return padded_part(whole, layout, team.rank, width, blank=-1, **options)

    array = placed(team, kind, states(0)[0])
    with rma.plan_halo(team, array, layout, width, **options) as halo:
        np.testing.assert_array_equal(read(array), states(0)[0], "planning moved something")
        for run in range(runs):
            before, after = states(run)
            write(array, before)
            halo.run()
            np.testing.assert_array_equal(read(array), after, f"{layout}, run {run}")


def slabs(team, rows=3):
    return rma.Block((rows * team.size + 1, 5), (team.size, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_random_halos(team, rng, kind):
    for ndim in 1, 2, 3:
        layout = random_block(rng, tuple(rng.integers(1, 8, ndim).tolist()), team.size)
        width, periodic = random_widths(rng, ndim, 3), rng.random(ndim) < 0.6
        trailing = (3,) if rng.random() < 0.3 else ()
        check_halo(team, layout, kind, width, periodic, bool(rng.integers(2)), trailing)


@pytest.mark.parametrize("kind", KINDS)
def test_random_reverse_halos(team, rng, kind):
    for ndim, (op, ufunc) in enumerate(rng.permutation([*OPS.items()]), 1):
        layout = random_block(rng, tuple(rng.integers(1, 8, ndim).tolist()), team.size)
        width, periodic = random_widths(rng, ndim, 4 - ndim), rng.random(ndim) < 0.6
        corners, fill_empty = rng.random(2) < 0.6
        trailing, dtype = (2,) * rng.integers(2), rng.choice(["f8", "i4", "f4"])
        shapes = [layout.local_shape(rank, width) + trailing for rank in range(team.size)]
        array = placed(team, kind, np.zeros(shapes[team.rank], dtype))
        options = {"periodic": periodic, "corners": corners, "fill_empty": fill_empty}
        with rma.plan_halo(team, array, layout, width, reverse=op, **options) as halo:
            for _ in range(2):
                before = [rng.integers(-99, 99, shape).astype(dtype) for shape in shapes]
                write(array, before[team.rank])
                halo.run()
                after = combined_parts(before, ufunc, layout, width, *options.values())
                np.testing.assert_array_equal(read(array), after[team.rank], f"{layout}, {op}")


@pytest.mark.needs("host_memory")
def test_a_reverse_halo_sums_timedeltas(team):
    layout = rma.Block(team.size, team.size)
    array = placed(team, "window", np.array([1, 10, 100], "m8[s]"))
    rma.plan_halo(team, array, layout, periodic=True, reverse="sum").run()
    assert read(array).astype(int).tolist() == [1, 111, 100]


def test_a_reverse_halo_gives_the_same_bits_whoever_is_late(team, rng):
    layout = rma.Block((team.size, 2), (team.size, 1))
    shape = team.size, *layout.local_shape(team.rank, halo=2)
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(-8, 8, shape))[team.rank]
    array, results = placed(team, "window", values), set()
    halo = rma.plan_halo(team, array, layout, 2, periodic=True, reverse="sum")
    for late in range(min(team.size, 4)):
        write(array, values)
        time.sleep(0.01 * (team.rank == late))
        halo.run()
        results.add(read(array).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("periodic", [False, True])
def test_the_ghosts_of_empty_parts_are_filled_on_request(team, periodic):
    layout = rma.Block((1, 3), (team.size, 1), counts=[np.eye(team.size, dtype=int)[-1], None])
    check_halo(team, layout, "window", [(1, 2), 1], periodic, fill_empty=True, runs=1)
    check_halo(team, rma.Block((2, 3), (team.size, 1)), "own", 1, periodic, fill_empty=True, runs=1)
    if team.size > 1:
        with pytest.raises(ValueError, match="array is None"):
            array = own(team, np.zeros(layout.local_shape(team.rank, 1))) if team.rank else None
            rma.plan_halo(team, array, layout, fill_empty=True)


def test_a_staggered_grid_has_a_layout_for_each_array(team):
    cells, faces = (rma.Block((team.size - 1 + n, 4), (team.size, 1)) for n in (0, 1))
    layouts, width = [cells, faces, faces], [(2, 0), 1]
    if team.size == 1:
        layouts[0] = rma.Block((3, 2), (1, 1))
    states = [
        padded_part(numbered(layout.shape) + 100 * n, layout, team.rank, width, True, True, -1)
        for n, layout in enumerate(layouts)
    ]
    arrays = [placed(team, kind, state[0]) for kind, state in zip(KINDS, states, strict=False)]
    given = [arrays[0] if all(layouts[0].local_shape(team.rank)) else None, *arrays[1:]]
    halo = rma.plan_halo(team, given, layouts, width, periodic=True)
    halo.run()
    given[2] = arrays[2] = own(team, states[2][0])
    halo.bind(given).run()
    for array, (_, after) in zip(arrays, states, strict=True):
        np.testing.assert_array_equal(read(array), after)


@pytest.mark.parametrize("corners", [False, True])
def test_a_periodic_cube(team, corners):
    shape = (6, 7, 8)
    layout = rma.Block(shape, rma.balanced_grid(shape, team.size))
    check_halo(team, layout, "window", periodic=True, corners=corners)


@pytest.mark.parametrize("periodic", [False, True])
def test_a_halo_wider_than_the_whole_axis_with_more_ranks_than_rows(team, periodic):
    check_halo(team, rma.Block((2, 3), (team.size, 1)), "window", (5, 1), periodic)


def test_a_width_of_zero_moves_nothing(team):
    check_halo(team, slabs(team), "own", 0, periodic=True)


def test_a_list_of_arrays_and_none_where_a_rank_owns_nothing(team):
    ranks = range(team.size - 1, 0, -1) or [0]
    layout = rma.Block((4, 7), (1, len(ranks)), ranks=ranks)
    wholes = [numbered((4, 7), "i1"), numbered((4, 7, 2), "c16"), numbered((4, 7), "f4")]
    states = [padded_part(whole, layout, team.rank, 1, True, True, -1) for whole in wholes]
    arrays = [placed(team, kind, state[0]) for kind, state in zip(KINDS, states, strict=False)]
    rma.plan_halo(team, arrays if team.rank in ranks else None, layout, periodic=True).run()
    for array, (_, after) in zip(arrays, states, strict=True):
        np.testing.assert_array_equal(read(array), after)


@pytest.mark.needs("host_memory")
def test_a_view_of_some_fields_leaves_the_others_alone(team):
    layout = slabs(team)
    before, after = padded_part(numbered(layout.shape), layout, team.rank, 1, True, True, -1)
    cells = team.window(before.shape, [("a", "f8"), ("b", "i2"), ("c", "f4")]).local
    cells["a"], cells["b"], cells["c"] = before, before, before
    rma.plan_halo(team, cells[["a", "c"]], layout, periodic=True).run()
    for field, expected in ("a", after), ("b", before), ("c", after):
        np.testing.assert_array_equal(cells[field], expected)
    rma.plan_halo(team, [cells[["a", "c"]], cells[["b"]]], layout, periodic=True).run()
    np.testing.assert_array_equal(cells["b"], after)


@pytest.mark.parametrize("kind", ["window", "own"])
def test_fast_ranks_neither_overwrite_a_slow_one_nor_read_it_early(team, kind):
    layout = slabs(team)
    array = placed(team, kind, np.zeros(layout.local_shape(team.rank, halo=1)))
    halo = rma.plan_halo(team, array, layout, periodic=True)
    for run in range(6):
        whole = numbered(layout.shape) + 1000 * run
        _, after = padded_part(whole, layout, team.rank, 1, True, True, -1)
        write(array, after[1:-1, 1:-1], np.s_[1:-1, 1:-1])
        halo.start()
        halo.wait()
        if team.rank == run // 2 % team.size:
            time.sleep(0.01)
        np.testing.assert_array_equal(read(array), after)


def test_halos_may_be_awaited_in_any_order(team):
    layout = slabs(team)
    wholes = [numbered(layout.shape) + 1000 * number for number in range(3)]
    states = [padded_part(whole, layout, team.rank, 1, True, True, -1) for whole in wholes]
    arrays = [placed(team, kind, state[0]) for kind, state in zip(KINDS, states, strict=False)]
    halos = [rma.plan_halo(team, array, layout, periodic=True) for array in arrays]
    for halo in halos:
        halo.start()
    for number in np.roll(range(3), team.rank):
        halos[number].wait()
        np.testing.assert_array_equal(read(arrays[number]), states[number][1])


def test_a_wrong_argument_on_one_rank_is_raised_on_all(team):
    layout = slabs(team)
    array = own(team, np.zeros(layout.local_shape(team.rank, halo=1)))
    good, too_many = {"array": array, "layout": layout}, team.size + 1
    for wrong, error, message in [
        ({"array": array[1:]}, ValueError, "array has shape"),
        ({"array": None}, ValueError, "array is None"),
        ({"array": []}, ValueError, "empty list"),
        ({"array": [array, array]}, ValueError, r"array\[0\] and array\[1\] overlap"),
        ({"array": "u"}, TypeError, "str"),
        ({"layout": rma.BlockCyclic(layout.shape, layout.grid, 1)}, TypeError, "must be a Block"),
        ({"layout": rma.Block((9, 5), (too_many, 1))}, ValueError, f"needs {too_many} ranks"),
        ({"width": -1}, ValueError, "width must be at least 0"),
        ({"width": 1.0}, TypeError, "width must be an integer"),
        ({"width": (1, 1, 1)}, ValueError, "one entry per axis"),
        ({"width": [(1, 1, 1), 1]}, ValueError, "a pair, low and high"),
        ({"width": [(1, -1), 1]}, ValueError, "width must be at least 0"),
        ({"layout": [layout, layout]}, ValueError, r"2 layout\(s\) for 1 array"),
        ({"layout": [None]}, TypeError, r"layout\[0\] of a halo must be a Block"),
        ({"reverse": "prod"}, ValueError, "reverse must be"),
        ({"fill_empty": "yes"}, TypeError, "True or False"),
        ({"periodic": [True]}, ValueError, "one entry per axis"),
        ({"periodic": "no"}, TypeError, "True or False"),
    ]:
        with pytest.raises(error, match=message):
            rma.plan_halo(team, **(good | wrong if team.rank == team.size - 1 else good))
    check_halo(team, layout, "window", runs=1)


@pytest.mark.needs("host_memory")
def test_an_array_that_cannot_be_written_is_refused(team):
    layout = slabs(team)
    array = np.zeros(layout.local_shape(team.rank, halo=1))
    array.flags.writeable = team.rank != 0
    with pytest.raises(ValueError, match="read-only"):
        rma.plan_halo(team, array, layout)


@pytest.mark.ranks(least=2)
def test_ranks_that_disagree_are_told(team):
    layout = slabs(team)
    shape = layout.local_shape(team.rank, halo=1)
    array = own(team, np.zeros(shape))
    good = {"array": array, "layout": layout}
    for other, message in [
        ({"array": own(team, np.zeros(shape, "i8"))}, "dtype"),
        ({"array": own(team, np.zeros((*shape, 2)))}, "trailing axes"),
        ({"array": [array, own(team, np.zeros(shape))]}, "number of arrays"),
        ({"layout": slabs(team, rows=4)}, "layout"),
        ({"width": 2}, "width"),
        ({"periodic": (True, False)}, "periodic"),
        ({"corners": False}, "corners"),
        ({"width": [(2, 0), 1]}, "width"),
        ({"reverse": "sum"}, "reverse"),
        ({"fill_empty": True}, "fill_empty"),
    ]:
        with pytest.raises(rma.MismatchError, match=message):
            rma.plan_halo(team, **(good | other if team.rank == 1 else good))
    check_halo(team, layout, "window", runs=1)
