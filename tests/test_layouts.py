"""Layouts, against NumPy's own ways to split an array."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest

from rmacore import Block, BlockCyclic, Boxes, balanced_grid

LAYOUTS = [
    Block(7, 3),
    Block((2, 5), (4, 2)),
    Block((5, 0), (2, 2)),
    Block((6, 7), (3, 2), counts=[(0, 6, 0), None]),
    Block((4, 5, 3), (2, 1, 2), ranks=[5, 0, 3, 1]),
    BlockCyclic(11, 3, 2),
    BlockCyclic((3, 4), (4, 1), 2),
    BlockCyclic((13, 9), (2, 3), (3, 1), ranks=[[6, 5, 4], [2, 1, 0]]),
    Boxes((4, 6), [np.s_[:, :2], None, np.s_[:1, 2:], np.s_[1:, -4:], np.s_[2:2, :]]),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_parts_tile_the_array_and_owner_is_the_inverse(layout):
    owners, times = np.full(layout.shape, -1), np.zeros(layout.shape, int)
    for rank in range(10):
        index = np.ix_(*layout.indices(rank))
        owners[index] = rank
        times[index] += 1
        assert layout.local_shape(rank) == owners[index].shape
    assert (times == 1).all()
    np.testing.assert_array_equal(layout.owner(*np.indices(layout.shape)), owners)
    np.testing.assert_array_equal(layout.owner(*np.indices(layout.shape, sparse=True)), owners)


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_a_layout_is_a_plain_value(layout):
    names = {"Block": Block, "BlockCyclic": BlockCyclic, "Boxes": Boxes}
    for twin in pickle.loads(pickle.dumps(layout)), copy.copy(layout), eval(repr(layout), names):
        assert twin == layout
        assert hash(twin) == hash(layout)
    assert LAYOUTS.count(layout) == 1
    with pytest.raises(AttributeError):
        layout.shape = (1,)


def test_block_splits_as_array_split_does():
    for length, parts in itertools.product(range(12), range(1, 7)):
        layout, whole = Block(length, parts), np.arange(length)
        for rank, expected in enumerate(np.array_split(whole, parts)):
            assert whole[layout.slices(rank)].tolist() == expected.tolist()
            assert layout.owner(expected).tolist() == [rank] * expected.size


def test_block_cyclic_deals_blocks_in_turn():
    for length, parts, block in itertools.product(range(14), range(1, 5), range(1, 6)):
        layout, whole = BlockCyclic(length, parts, block), np.arange(length)
        for rank in range(parts):
            assert (
                layout.indices(rank)[0].tolist() == whole[whole // block % parts == rank].tolist()
            )


def test_places_go_to_ranks_in_row_major_order_or_as_listed():
    assert Block((4, 6), (2, 3)).slices(1) == np.s_[0:2, 2:4]
    listed = Block((4, 6), (2, 1), ranks=[3, 1])
    assert listed.slices(3) == np.s_[0:2, 0:6]
    assert listed.local_shape(0) == listed.local_shape(99) == (0, 0)
    assert (listed.grid, listed.ranks, listed.counts) == ((2, 1), (3, 1), ((2, 2), (6,)))


def test_a_halo_is_added_to_every_axis_empty_or_not():
    layout = Block((2, 6), (3, 1))
    assert layout.local_shape(0, halo=2) == (5, 10)
    assert layout.local_shape(2, halo=(1, 0)) == (2, 6)
    assert layout.local_shape(3, halo=1) == (2, 2)


def test_spelling_does_not_change_the_value():
    assert Block([5], np.array([2]), counts=[[3, 2]], ranks=range(2)) == Block(5, 2)
    assert Block(5, 2, counts=[[2, 3]]) != Block(5, 2)
    assert BlockCyclic((4, 4), (2, 1), 2) == BlockCyclic((4, 4), (2, 1), (2, 2))
    assert Boxes(5, [np.s_[-2:]]) == Boxes((5,), [(slice(3, 99),)])


def test_a_layout_does_not_follow_its_arguments():
    counts, ranks = np.array([1, 4]), np.array([1, 0])
    layout = Block(5, 2, counts=[counts], ranks=ranks)
    counts[:], ranks[:] = [4, 1], [0, 1]
    assert layout.local_shape(0) == (4,)


def test_owner_of_replicas_gaps_and_single_elements():
    layout = Boxes(6, [None, np.s_[2:5], np.s_[1:4]])
    assert layout.owner(np.arange(6)).tolist() == [-1, 2, 1, 1, 1, -1]
    assert type(layout.owner(1)) is int
    assert Block((4, 4), (2, 2)).owner(-1, 0) == 2
    assert Block(4, 2).owner([]).shape == (0,)
    assert Boxes((), [None, ()]).owner() == 1


def test_huge_layouts_cost_nothing():
    layout = Block((10**15, 10**12), (10**9, 10**6))
    assert layout.local_shape(10**15 - 1) == (10**6, 10**6)
    assert layout.owner(10**15 - 1, 0) == 10**15 - 10**6
    assert BlockCyclic(10**18 + 1, 2, 5).local_shape(0) == (10**18 // 2 + 1,)


def test_long_lists_are_abridged_but_still_told_apart():
    ranks = list(range(1, 4097))
    one = Block(4096, 4096, ranks=ranks)
    other = Block(4096, 4096, ranks=[*ranks[:99], 0, *ranks[100:]])
    assert (
        repr(one) == repr(other) == "Block((4096,), (4096,), ranks=[1, 2, 3, 4, ..., 4095, 4096])"
    )
    assert one != other
    assert one._fingerprint != other._fingerprint


def test_balanced_grid_has_the_least_surface():
    def surface(shape, grid):
        return sum(math.prod(shape) // n * parts for n, parts in zip(shape, grid, strict=True))

    rng = np.random.default_rng(1)
    for _ in range(100):
        shape, size = rng.integers(1, 60, rng.integers(1, 5)).tolist(), int(rng.integers(1, 49))
        divisors = [factor for factor in range(1, size + 1) if size % factor == 0]
        grids = [g for g in itertools.product(divisors, repeat=len(shape)) if math.prod(g) == size]
        grid = balanced_grid(shape, size)
        assert grid in grids
        assert surface(shape, grid) == min(surface(shape, other) for other in grids)
    assert balanced_grid((64, 64, 64), 2) == (2, 1, 1)
    assert balanced_grid((512, 512, 512), 4096) == (16, 16, 16)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Block((4.0, 4), (1, 1)), TypeError, "shape must be an integer, not 4.0"),
        (lambda: Block({4, 5}, (1, 1)), TypeError, "shape must be an integer"),
        (lambda: Block((4, -1), (1, 1)), ValueError, "at least 0, not -1"),
        (lambda: Block(2**63, 1), ValueError, "64 bits"),
        (lambda: Block((4, 4), 2), ValueError, "grid must have one entry per axis, 2 in all"),
        (lambda: Block(4, 0), ValueError, "grid must be at least 1"),
        (lambda: Block(4, 2, counts=[[1, 2]]), ValueError, "adds up to 3, but shape.0. is 4"),
        (lambda: Block(4, 2, counts=[[4]]), ValueError, "has 1 sizes, but grid.0. is 2"),
        (lambda: Block(4, 2, counts=[[5, -1]]), ValueError, "at least 0"),
        (lambda: Block(4, 2, counts=[2, 2]), ValueError, "counts must have one entry per axis"),
        (lambda: Block((4, 4), (1, 1), counts=[4, 4]), TypeError, "sequence of sizes or None"),
        (lambda: Block(4, 2, ranks=[1, 1]), ValueError, "rank 1 more than once"),
        (lambda: Block(4, 2, ranks=[0]), ValueError, "each of the 2 places"),
        (lambda: Block(4, 2, ranks=[0, -1]), ValueError, "negative"),
        (lambda: Block(4, 2, ranks=[0, 1.0]), TypeError, "not float64"),
        (lambda: BlockCyclic(4, 2, 0), ValueError, "block must be at least 1"),
        (lambda: BlockCyclic(4, 2, (1, 1)), ValueError, "block must have one entry per axis"),
        (lambda: Boxes(4, None), TypeError, "one entry per rank"),
        (lambda: Boxes((4, 4), [np.s_[:2]]), ValueError, "boxes.0. must have one entry per axis"),
        (lambda: Boxes((4, 4), [None, np.s_[1, :]]), TypeError, "boxes.1. must be made of slices"),
        (lambda: Boxes(4, [np.s_[::2]]), ValueError, "no step"),
        (lambda: Boxes(4, [np.s_[:2.0]]), TypeError, "integer bounds"),
        (lambda: Block(4, 2).indices(-1), IndexError, "negative"),
        (lambda: Block(4, 2).slices(1.0), TypeError, "rank must be an integer"),
        (lambda: Block(4, 2).local_shape(0, halo=-1), ValueError, "halo must be at least 0"),
        (lambda: Block(4, 2).owner([0, 4]), IndexError, "index 4 is out of bounds for axis 0"),
        (lambda: Block(4, 2).owner(0, 0), IndexError, "one index per axis"),
        (lambda: Block(4, 2).owner(1.5), TypeError, "integers, not float64"),
        (lambda: Block(4, 2).owner([True]), TypeError, "integers, not bool"),
        (lambda: balanced_grid((4, 4), 0), ValueError, "size must be at least 1"),
        (lambda: balanced_grid((), 2), ValueError, "an axis to divide"),
    ],
)
def test_wrong_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_block_tells_interiors_places_and_neighbors():
    layout = Block((5, 1), (3, 2), ranks=[6, 5, 4, 3, 2, 1])
    assert layout.local_shape(4, [(2, 0), 1]) == layout.local_shape(4, np.array([[0, 2], [1, 1]]))
    assert layout.interior(4, [(2, 0), 1]) == np.s_[2:4, 1:2]
    assert layout.interior(3, 1) == np.s_[1:3, 1:1]
    assert [layout.coords(rank) for rank in (6, 3, 0, 7)] == [(0, 0), (1, 1), None, None]
    assert [layout.neighbor(6, step) for step in [(0, 0), (2, 1), (3, 0), (0, -1)]] == [
        6,
        1,
        None,
        None,
    ]
    assert [layout.neighbor(6, step, (True, False)) for step in [(-4, 1), (1, 2)]] == [1, None]
    assert layout.neighbor(0, (0, 0)) is None
    assert Block(4, 4).neighbor(0, -1, periodic=True) == 3
    with pytest.raises(ValueError, match="one entry per axis"):
        layout.neighbor(6, 1)
    with pytest.raises(IndexError, match="negative"):
        layout.coords(-1)
