"""The planners, with no team: their transfers are carried out on NumPy arrays."""

import math
from collections import defaultdict

import numpy as np
import pytest

from rmacore import Block, BlockCyclic, Boxes
from rmacore._conformance.cases.layout_models import (
    combined_parts,
    padded_part,
    part_of,
    random_block,
    random_cyclic,
    random_layout,
    random_widths,
)
from rmacore._layouts.arguments import widths_per_axis
from rmacore._memory.forms import Form
from rmacore._planners.ghosts import MeshRows
from rmacore._planners.halo import halo_traffic
from rmacore._planners.patches import listed_pieces, sliced_pieces
from rmacore._planners.picks import Traffic
from rmacore._planners.reshard import reshard_traffic


def places(transfer, array, order=None):
    """The flat indices that a transfer's form reaches, if the array's elements were bytes."""
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    offsets, lengths = transfer.form(Form.run(1), array.shape, strides, order).runs()
    return np.repeat(offsets - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def carry_out(traffics, sources, targets, order=None, adding=False):
    """Pairs sends with receives, and checks that no element is overwritten twice."""
    posted = defaultdict(list)
    for rank, traffic in enumerate(traffics):
        for send in traffic.sends:
            posted[rank, send.peer].append(sources[rank].flat[places(send, sources[rank], order)])
    for rank, traffic in enumerate(traffics):
        written = np.zeros(targets[rank].size, int)
        for receive in traffic.receives:
            index, values = places(receive, targets[rank], order), posted[receive.peer, rank].pop(0)
            assert index.size == values.size > 0
            targets[rank].flat[index] = values + adding * targets[rank].flat[index]
            np.add.at(written, index, 1)
        assert adding or written.max(initial=0) <= 1
    assert not any(posted.values())


def check_reshard(source, target, size, order=None):
    whole = np.arange(math.prod(source.shape)).reshape(source.shape)
    sources = [part_of(whole, source, rank) for rank in range(size)]
    targets = [np.full(target.local_shape(rank), -1) for rank in range(size)]
    traffics = [reshard_traffic(source, target, rank) for rank in range(size)]
    carry_out(traffics, sources, targets, order)
    for rank in range(size):
        expected = part_of(whole, target, rank)
        assert np.array_equal(targets[rank], expected), (source, target, rank)
        kept = sum(places(t, expected).size for t in traffics[rank].receives if t.peer == rank)
        assert kept == np.isin(expected, sources[rank]).sum()


def peers(transfers):
    return sorted({transfer.peer for transfer in transfers})


def words(transfers, shape):
    """The size of the transfers' forms, for a row-major array of bytes."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return sum(transfer.form(Form.run(1), shape, strides).code.size for transfer in transfers)


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_random_halos(ndim):
    rng = np.random.default_rng(ndim)
    for _ in range(180 // ndim):
        shape, size = tuple(rng.integers(1, 8, ndim)), int(rng.integers(1, 9))
        layout, whole = random_block(rng, shape, size), np.arange(math.prod(shape)).reshape(shape)
        width, periodic = random_widths(rng, ndim, 9 // ndim), (rng.random(ndim) < 0.6).tolist()
        corners, fill_empty = (rng.random(2) < 0.5).tolist()
        options = widths_per_axis(width, "width", ndim), periodic, corners
        pairs = [padded_part(whole, layout, rank, *options, -1, fill_empty) for rank in range(size)]
        arrays = [before for before, _ in pairs]
        traffics = [halo_traffic(layout, rank, *options, fill_empty) for rank in range(size)]
        carry_out(traffics, arrays, arrays)
        for array, expected in pairs:
            assert np.array_equal(array, expected), (layout, options, fill_empty)

        arrays = [rng.integers(1000, size=array.shape) for array in arrays]
        sums = combined_parts(arrays, np.add, layout, *options, fill_empty)
        carry_out([traffic.reversed() for traffic in traffics], arrays, arrays, adding=True)
        assert all(map(np.array_equal, arrays, sums)), (layout, options, fill_empty)


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("copies", [False, True])
def test_random_patches(ndim, copies):
    rng = np.random.default_rng(ndim)
    for _ in range(150):
        shape, size = tuple(rng.integers(1, 30 // ndim, ndim).tolist()), int(rng.integers(1, 9))
        layout, whole = random_layout(rng, shape, size), np.arange(math.prod(shape)).reshape(shape)
        wanted = [
            range(rng.integers(n), rng.integers(n // 2, n + 1), rng.integers(1, 5)) for n in shape
        ]
        listed = [rng.integers(n, size=(3, 4)) for n in shape]
        for patch, pieces in [
            (whole[np.ix_(*wanted)], sliced_pieces(layout, wanted, copies)),
            (whole[tuple(listed)], listed_pieces(layout, listed, copies)),
        ]:
            parts, reached = [part_of(whole, layout, rank) for rank in range(size)], 0 * patch
            for rank, in_patch, in_part, count in pieces:
                assert np.array_equal(patch[in_patch], parts[rank][in_part]), (layout, wanted)
                assert count == patch[in_patch].size > 0
                assert copies or np.all(
                    layout.owner(*np.unravel_index(patch[in_patch], shape)) == rank
                )
                reached[in_patch] += 1
            holders = sum(np.isin(patch, part) for part in parts) if copies else 1
            assert np.all(reached == holders), (layout, wanted)


@pytest.mark.parametrize("corners", [False, True])
def test_opposite_faces_of_one_rank_follow_each_other(corners):
    traffic = halo_traffic(
        Block((5, 6, 7), (1, 1, 1)), 0, [(1, 1), (2, 2), (1, 1)], (True,) * 3, corners
    )
    for transfers in traffic:
        assert len(transfers) == (26 if corners else 6)
        for low, high in zip(transfers[::2], transfers[1::2], strict=True):
            assert [pick.size for pick in low.picks] == [pick.size for pick in high.picks]
            assert sum(a != b for a, b in zip(low.picks, high.picks, strict=True)) == 1


def test_a_halo_among_a_trillion_ranks_meets_only_its_neighbours():
    side = 10**4
    layout = Block((10**9,) * 3, (side,) * 3)
    faces = halo_traffic(layout, 0, [(1, 1)] * 3, (True,) * 3, False)
    assert peers(faces.sends) == sorted(side**k * step for k in range(3) for step in (1, side - 1))
    assert len(peers(halo_traffic(layout, 0, [(1, 1)] * 3, (True,) * 3, True).receives)) == 26


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_random_reshards(ndim):
    rng = np.random.default_rng(ndim)
    for _ in range(300 // ndim):
        shape, size = tuple(rng.integers(0, 40 // ndim, ndim)), int(rng.integers(1, 9))
        source, target = random_layout(rng, shape, size), random_layout(rng, shape, size)
        check_reshard(source, target, size, rng.permutation(ndim).tolist())


@pytest.mark.parametrize("ndim", [1, 2])
def test_block_cyclic_reshards_over_many_periods(ndim):
    rng = np.random.default_rng(ndim)
    for _ in range(80 // ndim):
        shape, size = tuple(rng.integers(60, 600 // ndim**2, ndim)), int(rng.integers(2, 7))
        check_reshard(random_cyclic(rng, shape, size), random_cyclic(rng, shape, size), size)


def test_patterns_on_two_axes_at_once():
    check_reshard(BlockCyclic((150, 170), (2, 2), 5), BlockCyclic((150, 170), (2, 2), (7, 8)), 4)


def test_boxes_that_no_plane_separates():
    pinwheel = [np.s_[:2, :4], np.s_[:4, 4:], np.s_[4:, 2:], np.s_[2:, :2], np.s_[1:5, 1:5]]
    check_reshard(Boxes((6, 6), pinwheel), BlockCyclic((6, 6), (3, 2), 1), 6)


def test_replicas_share_the_sending():
    source, target = Boxes(12, [np.s_[:]] * 3), Block(12, 6, ranks=range(3, 9))
    assert [len(reshard_traffic(source, target, rank).sends) for rank in range(3)] == [2, 2, 2]


def test_a_gap_matters_only_to_the_rank_that_needs_it():
    source = Boxes((4, 8), [np.s_[:, :5], np.s_[:2, 5:], np.s_[2:, 6:]])
    target = BlockCyclic((4, 8), (1, 2), 1)
    assert peers(reshard_traffic(source, target, 0).receives) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"rank 1 needs element \(2, 5\)"):
        reshard_traffic(source, target, 1)


def test_slabs_among_billions_of_ranks_meet_only_their_peers():
    ranks = 3 * 10**9
    source, target = Block((6 * ranks, 8), (ranks, 1)), Block((6 * ranks, 8), (ranks // 3, 1))
    traffic = reshard_traffic(source, target, 1000)
    assert (peers(traffic.sends), peers(traffic.receives)) == ([333], [3000, 3001, 3002])


def test_a_transpose_among_4096_ranks_has_one_regular_transfer_per_peer():
    shape = (8192, 12288)
    traffic = reshard_traffic(Block(shape, (4096, 1)), Block(shape, (1, 4096)), 77)
    assert [send.peer for send in traffic.sends] == list(range(4096))
    assert {tuple(pick.size for pick in t.picks) for t in traffic.receives} == {(2, 3)}
    assert traffic.sends[5].form(Form.run(8), (2, 12288), (98304, 8)).is_regular


def test_4096_boxes_that_overlap_their_neighbours():
    boxes = Boxes(40960, [np.s_[10 * rank : 10 * rank + 12] for rank in range(4096)])
    traffic = reshard_traffic(boxes, Block(40960, 2048), 1000)
    sizes = [(peer, pick.size) for peer, (pick,) in traffic.receives]
    assert sizes == [(1999, 2), (2000, 10), (2001, 8)]


@pytest.mark.parametrize(
    "make_source",
    [
        lambda shape: Block(shape, (3, 2)),
        lambda shape: BlockCyclic(shape, (3, 2), (7, 64)),
        lambda shape: BlockCyclic(shape, (3, 2), shape[0] // 7),
    ],
)
def test_plans_of_regular_layouts_do_not_grow_with_the_array(make_source):
    for length in 10**5 + 3, 10**9 + 3:
        source, target = make_source((length, length)), BlockCyclic((length, length), (2, 3), 5)
        traffic = reshard_traffic(source, target, 1)
        assert words(traffic.sends, source.local_shape(1)) < 5000
        assert words(traffic.receives, target.local_shape(1)) < 5000


def test_random_ghosts():
    rng = np.random.default_rng(4)
    for _ in range(60):
        size, count = int(rng.integers(1, 7)), int(rng.integers(1, 50))
        ids, owners = rng.permutation(count) * 10**15 - 7, rng.integers(0, size, count)
        wanted = [rng.integers(0, count, rng.integers(0, 30)) for _ in range(size)]
        expected = [np.r_[ids[owners == rank], ids[at]] for rank, at in enumerate(wanted)]
        arrays = [np.r_[ids[owners == rank], 0 * at] for rank, at in enumerate(wanted)]
        rows = [
            MeshRows(rank, size, ids[owners == rank], ids[at], owners[at])
            for rank, at in enumerate(wanted)
        ]
        asked = [
            {asker: its.requests[rank] for asker, its in enumerate(rows) if rank in its.requests}
            for rank in range(size)
        ]
        traffics = [Traffic(its.originals(asked[r]), its.ghosts) for r, its in enumerate(rows)]
        carry_out(traffics, arrays, arrays)
        assert all(map(np.array_equal, arrays, expected))
