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


def mirrored_cells(layout, rank, widths, periodic, corners, fill_empty=False):
    """For a rank's padded array: each cell's global index, its own cells, and the ghosts filled."""
    ndim, shape = len(layout.shape), layout.local_shape(rank, widths)
    entries = [widths] * ndim if np.isscalar(widths) else widths
    slices, lows = layout.slices(rank), [np.ravel(entry)[0] for entry in entries]
    index = np.ix_(
        *(np.arange(n) + s.start - w for n, s, w in zip(shape, slices, lows, strict=True))
    )
    outside = sum((at < s.start) | (at >= s.stop) for at, s in zip(index, slices, strict=True))
    filled = (outside > 0) & (outside <= (ndim if corners else 1))
    filled &= rank in layout.ranks if fill_empty else 0 not in layout.local_shape(rank)
    for at, length, wraps in zip(index, layout.shape, np.broadcast_to(periodic, ndim), strict=True):
        filled &= wraps | ((at >= 0) & (at < length))
    wrapped = np.broadcast_arrays(*(at % n for at, n in zip(index, layout.shape, strict=True)))
    return tuple(wrapped), outside == 0, filled


def padded_part(whole, layout, rank, widths, periodic, corners, blank, fill_empty=False):
    """A rank's array before and after a halo exchange. Ghosts start as ``blank``."""
    index, inside, filled = mirrored_cells(layout, rank, widths, periodic, corners, fill_empty)
    values = whole[index]
    before, after = values.copy(), values.copy()
    before[~inside], after[~(inside | filled)] = blank, blank
    return before, after


def combined_parts(arrays, ufunc, layout, *options):
    """Every rank's padded array after a reverse halo. The options are ``mirrored_cells``'s."""
    cells = [mirrored_cells(layout, rank, *options) for rank in range(len(arrays))]
    whole = np.zeros(layout.shape + arrays[0].shape[len(layout.shape) :], arrays[0].dtype)
    for array, (index, inside, _) in zip(arrays, cells, strict=True):
        whole[tuple(at[inside] for at in index)] = array[inside]
    for array, (index, _, filled) in zip(arrays, cells, strict=True):
        ufunc.at(whole, tuple(at[filled] for at in index), array[filled])
    results = [array.copy() for array in arrays]
    for result, (index, inside, _) in zip(results, cells, strict=True):
        result[inside] = whole[index][inside]
    return results


def random_widths(rng, ndim, most):
    """Some axes have one width, and some a pair."""
    return [
        rng.integers(0, most + 1, 2 if rng.random() < 0.5 else ()).tolist() for _ in range(ndim)
    ]


def random_index(rng, shape, ndim):
    """An index of a global array whose layout has the first ``ndim`` axes."""

    def basic(length):
        if rng.random() < 0.25:
            return int(rng.integers(-length, length))
        ends = (None if rng.random() < 0.5 else rng.integers(-length - 1, length + 2) for _ in "ab")
        return slice(*ends, rng.choice([1, 1, 1, 2, 3, -1, -2]))

    items = list(map(basic, shape))
    if rng.random() < 0.35:
        block = rng.integers(0 if rng.random() < 0.1 else 1, 5, rng.integers(1, 3))
        for axis in range(ndim):
            lengths = np.where(rng.random(block.size) < 0.8, block, 1)
            items[axis] = rng.integers(-shape[axis], shape[axis], lengths)
        if ndim > 1 and rng.random() < 0.2:
            items[rng.integers(ndim)] = -1
        return tuple(items[: rng.integers(ndim, len(shape) + 1)])
    if rng.random() < 0.4:
        start = rng.integers(len(shape) + 1)
        items[start : rng.integers(start, len(shape) + 1)] = [...]
    return tuple(items)
