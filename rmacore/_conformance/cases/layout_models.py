"""For the cases on plans: random layouts, places for arrays, and what NumPy expects of them."""

import math

import numpy as np

from rmacore import Block, BlockCyclic, Boxes
from rmacore._conformance.helpers import own, write

KINDS = ["window", "own", "strided", "column-major", "mixed"]


def placed(team, kind, values):
    """Collective. An array of one of the ``KINDS`` that holds ``values``."""
    if kind == "own":
        return own(team, values)
    if kind == "strided":
        wider = team.window([2 * length + 1 for length in values.shape], values.dtype)
        array = wider.local[(np.s_[-2::-2],) * values.ndim]
    else:
        array = team.window(values.shape, values.dtype, "F" if kind == "column-major" else "C")
    write(array, values)
    # Odd ranks differ from even ones both in where their memory lies and in its order.
    return own(team, values.T.copy()).T if kind == "mixed" and team.rank % 2 else array


def numbered(shape, dtype="f8"):
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def random_grid(rng, ndim, size):
    """A grid of ``size`` places at most, and the ranks to put at them."""
    grid = [1] * ndim
    for axis in rng.permutation(ndim):
        most = size // math.prod(grid)
        grid[axis] = int(max(rng.integers(1, most + 1, 2)))
    return grid, rng.permutation(size)[: math.prod(grid)] if rng.random() < 0.5 else None


def random_block(rng, shape, size):
    grid, ranks = random_grid(rng, len(shape), size)
    counts = [
        rng.multinomial(length, rng.dirichlet([0.5] * parts)) if rng.random() < 0.4 else None
        for length, parts in zip(shape, grid, strict=True)
    ]
    return Block(shape, grid, counts=counts, ranks=ranks)


def random_cyclic(rng, shape, size):
    grid, ranks = random_grid(rng, len(shape), size)
    return BlockCyclic(shape, grid, rng.integers(1, 6, len(shape)), ranks=ranks)


def random_boxes(rng, shape, size):
    """Boxes that leave no gap: those of a grid, grown at random, and copies of them."""
    tiles = random_block(rng, shape, size)
    boxes = []
    for rank in range(size):
        model = rank if rank in tiles.ranks else rng.choice(tiles.ranks)
        below, above = rng.integers(0, 4, 2) * (rng.random() < 0.5)
        box = [slice(max(s.start - below, 0), s.stop + above) for s in tiles.slices(model)]
        boxes.append(box if rank == model or rng.random() < 0.7 else None)
    return Boxes(shape, boxes)


def random_layout(rng, shape, size):
    return (random_block, random_cyclic, random_boxes)[rng.integers(3)](rng, shape, size)


def part_of(whole, layout, rank):
    return whole[np.ix_(*layout.indices(rank))]


def padded_part(whole, layout, rank, widths, periodic, corners, blank):
    """A rank's array before and after a halo exchange. Ghosts start as ``blank``."""
    ndim = len(layout.shape)
    widths, periodic = np.broadcast_to(widths, ndim), np.broadcast_to(periodic, ndim)
    before = np.full(layout.local_shape(rank, widths) + whole.shape[ndim:], blank, whole.dtype)
    after = before.copy()
    if 0 in layout.local_shape(rank):
        return before, after
    slices = layout.slices(rank)
    index = np.ix_(
        *(np.arange(s.start - w, s.stop + w) for s, w in zip(slices, widths, strict=True))
    )
    values = whole[tuple(at % length for at, length in zip(index, layout.shape, strict=True))]
    outside = sum((at < s.start) | (at >= s.stop) for at, s in zip(index, slices, strict=True))
    filled = outside <= (ndim if corners else 1)
    for at, length, wraps in zip(index, layout.shape, periodic, strict=True):
        filled &= wraps | ((at >= 0) & (at < length))
    before[outside == 0] = values[outside == 0]
    after[filled] = values[filled]
    return before, after
