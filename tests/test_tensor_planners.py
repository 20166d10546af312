"""The pure parts of ``plan_tensors``: who supplies what, and which arrays share memory."""

import itertools

import numpy as np
import pytest

from rmacore._memory import overlap
from rmacore._memory.arrays import describe
from rmacore._planners.tensors import Chooser, Holdings, box_at
from rmacore._plans.aliases import memory_key, sharing_pair


def random_box(rng, shape):
    start = rng.integers(shape)
    return tuple(start.tolist()), tuple(rng.integers(start + 1, np.add(shape, 1)).tolist())


def index(box):
    return tuple(map(slice, *box))


@pytest.mark.parametrize("seed", range(4))
def test_each_wanted_element_comes_once_and_from_this_rank_if_it_can(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        shape = tuple(rng.integers(1, 9, rng.integers(1, 4)).tolist())
        whole = np.arange(np.prod(shape)).reshape(shape)
        held = {(n % 4, n): random_box(rng, shape) for n in range(rng.integers(1, 30))}
        is_held, is_own = np.zeros((2, *shape), bool)
        for (rank, _), box in held.items():
            is_held[index(box)] = True
            is_own[index(box)] |= rank == 1
        holdings, wanted = Holdings(list(held.items()), 1), random_box(rng, shape)
        pieces = Chooser(seed).pieces(holdings, wanted)
        if not is_held[index(wanted)].all():
            assert pieces is None
            first = np.argwhere(~is_held[index(wanted)])[0] + wanted[0]
            assert holdings.first_missing(wanted) == tuple(first)
            continue
        arrivals = np.zeros_like(whole[index(wanted)])
        for holder, there, here, lengths in pieces:
            into = index(box_at(here, lengths))
            given = whole[index(held[holder])][index(box_at(there, lengths))]
            assert np.array_equal(given, whole[index(wanted)][into])
            assert (is_own[index(wanted)][into] == (holder[0] == 1)).all()
            arrivals[into] += 1
        assert (arrivals == 1).all()


def test_receivers_of_one_small_tensor_take_turns_at_its_replicas():
    box = (0,), (4,)
    held = [((rank, 0), box) for rank in range(3)]
    chosen = [Chooser(turn).pieces(Holdings(held, 3 + turn), box)[0][0][0] for turn in range(6)]
    assert chosen == [0, 1, 2] * 2


@pytest.mark.parametrize("seed", range(4))
def test_a_pair_that_shares_memory_is_found_among_any_views(seed):
    rng, memory = np.random.default_rng(seed), np.zeros(7200, "i2")

    def view(whole):
        starts, steps = rng.integers(whole.shape), rng.choice([1, 1, 2, -1, 7], whole.ndim)
        part = whole[tuple(map(slice, starts, [None] * whole.ndim, steps))]
        return part[tuple(map(slice, rng.integers(1, 4, whole.ndim)))].T

    for _ in range(150):
        shapes = [(20, 18, 20), (90, 80), (60, 120)][: rng.integers(1, 4)]
        count = rng.integers(2, 40)
        views = [view(memory.reshape(shapes[n % len(shapes)])) for n in range(count)]
        targets = rng.integers(1, count + 1)
        pairs = itertools.combinations(range(count), 2)
        shared = {(a, b) for a, b in pairs if a < targets and np.shares_memory(views[a], views[b])}
        found = sharing_pair(list(map(describe, views)), targets)
        assert found in shared if shared else found is None


def test_the_slices_of_an_array_need_no_comparing():
    whole = np.zeros((6, 50, 40))
    for views in (
        [whole[:, :, n] for n in range(40)],
        [whole[:, n].T for n in range(50)],
        [whole[::-1, n : n + 5, m : m + 8] for n in range(0, 50, 5) for m in range(0, 40, 8)],
    ):
        assert not list(overlap.interleaved_groups(list(map(describe, views))))


def test_views_are_tied_only_if_they_have_the_same_elements():
    whole = np.zeros((4, 6), "f4")
    same = [whole, whole.T, whole[::-1], whole.ravel(), whole.reshape(3, 1, 8)]
    others = [whole[:3], whole[:, :5], whole.view("i4"), whole.copy()]
    assert len({memory_key(describe(view)) for view in same}) == 1
    assert len({memory_key(describe(view)) for view in same + others}) == 1 + len(others)
