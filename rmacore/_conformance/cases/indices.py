"""Random NumPy indices. NumPy itself says what they mean."""

import numpy as np


def basic(rng, shape):
    """Integers, slices of any step, ``...`` and ``None``."""
    return _decorated(rng, [_integer_or_slice(rng, length) for length in shape])


def advanced(rng, shape):
    """A basic index with masks or integer arrays, which may repeat, on some axes."""
    if not shape or 0 in shape:
        return basic(rng, shape)
    entries = [_integer_or_slice(rng, length) for length in shape]
    axes = rng.permutation(len(shape))[: rng.integers(1, 3)]
    if rng.random() < 0.3:
        covered = slice(axes.min(), axes.max() + 1)
        entries[covered] = [rng.random(shape[covered]) < 0.5]
        return tuple(entries)
    count, crossed = rng.integers(min(shape[axis] for axis in axes) + 1), rng.random() < 0.5
    for n, axis in enumerate(axes):
        picks = rng.choice(shape[axis], count, replace=rng.random() < 0.3)
        picks -= shape[axis] * rng.integers(2, size=count)
        picks = picks[:, None] if crossed and n == 0 else picks
        entries[axis] = picks.tolist() if count and rng.random() < 0.3 else picks.astype("i4")
    return _decorated(rng, entries)


def chain(rng, shape, kinds):
    """An index of each kind, one after another, and the row-major places that they pick."""
    places, indices = np.arange(np.prod(shape)).reshape(shape), []
    for kind in kinds:
        # The largest of a few, or most chains would pick nothing.
        drawn = [kind(rng, places.shape) for _ in range(rng.integers(1, 4))]
        indices.append(drawn[np.argmax([places[index].size for index in drawn])])
        places = np.asarray(places[indices[-1]])
    return indices, places


def follow(region, indices):
    for index in indices:
        region = region[index]
    return region


def _integer_or_slice(rng, length):
    if length and rng.random() < 0.2:
        return int(rng.integers(-length, length))
    step = int(rng.choice([1, 1, 1, 2, 3, -1, -2]))
    ends = sorted(rng.integers(length + 2, size=2).tolist())[:: 1 if step > 0 else -1]
    start, stop = (None if rng.random() < 0.6 else end - length * (end == 2) for end in ends)
    return slice(start, stop, step)


def _decorated(rng, entries):
    plain = [n for n, entry in enumerate(entries) if isinstance(entry, slice)]
    if plain and rng.random() < 0.3:
        entries[rng.choice(plain)] = ...
    elif entries and rng.random() < 0.2:
        entries.pop()
    if rng.random() < 0.3:
        entries.insert(rng.integers(len(entries) + 1), None)
    return entries[0] if len(entries) == 1 else tuple(entries)
