"""``global_array``: every access does to the parts what NumPy does to the whole."""

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.layout_models import (
    numbered,
    part_of,
    random_block,
    random_boxes,
    random_cyclic,
    random_index,
    random_widths,
)
from rmacore._conformance.helpers import assert_holds, filled, own, read


def padded(whole, layout, rank, halo):
    pairs = [np.broadcast_to(entry, 2) for entry in halo] + [(0, 0)] * (whole.ndim - len(halo))
    return np.pad(part_of(whole, layout, rank), pairs, constant_values=-1)


def in_rows(team, whole):
    layout = rma.Block(whole.shape, (team.size, 1))
    window = filled(team, whole[layout.slices(team.rank)])
    return layout, window, rma.global_array(window, layout)


@pytest.mark.parametrize("make", [random_block, random_cyclic, random_boxes])
def test_random_accesses(team, rng, make):
    for ndim in 1, 2, 3:
        shape, halo = tuple(rng.integers(1, 9, ndim).tolist()), random_widths(rng, ndim, 2)
        layout, whole = make(rng, shape, team.size), numbered(shape + (3,) * rng.integers(2), "i8")
        window = filled(team, padded(whole, layout, team.rank, halo), rng.choice(["C", "F"]).item())
        array = rma.global_array(window, layout, halo)
        assert (array.shape, array.dtype) == (whole.shape, whole.dtype)
        copies = sum(np.isin(whole, part_of(whole, layout, rank)) for rank in range(team.size))
        numbers = whole.copy()
        for _ in range(6):
            index, writer = random_index(rng, whole.shape, ndim), rng.integers(team.size)
            patch, chosen = array[index], numbers[index]
            assert_holds(patch.get(), whole[index], (layout, index))
            team.barrier()
            values = rng.integers(100, size=chosen.shape[rng.integers(2) :])
            if np.unique(chosen).size == chosen.size and rng.random() < 0.5:
                whole[index] = values
                if team.rank == writer:
                    patch.put(own(team, values))
            elif np.any(copies[index] > 1):
                with pytest.raises(ValueError, match="replicates"):
                    patch.accumulate(1)
            else:
                np.add.at(whole, index, np.broadcast_to(values, chosen.shape) * team.size)
                patch.accumulate(own(team, values))
            team.barrier()
            assert_holds(window, padded(whole, layout, team.rank, halo), (layout, index))
        window.close()


def test_a_get_reads_the_lowest_of_the_replicas(team):
    layout = rma.Boxes(team.size + 2, [np.s_[rank : rank + 3] for rank in range(team.size)][::-1])
    array = rma.global_array(filled(team, np.full(3, team.rank)), layout)
    everything = np.arange(team.size + 2)
    for index in np.s_[:], everything:
        assert_holds(array[index].get(), layout.owner(everything))
    team.barrier()


def test_operands_are_those_of_a_region(team):
    whole = numbered((2 * team.size, 4))
    layout, window, array = in_rows(team, whole)
    wide = own(team, np.zeros((2 * team.size, 8)))
    out = rma.local(wide)[:, [6, 4, 2, 0]]
    assert array[...].get(out) is out
    assert_holds(wide[:, 6::-2], whole)
    array[:, 1].get(rma.typed(wide, "f8", 2 * team.size))
    assert_holds(wide.reshape(-1)[: 2 * team.size], whole[:, 1])
    assert_holds(array[own(team, [-1, 0]), 1].get(), whole[[-1, 0], 1])
    team.barrier()
    if team.rank == 0:
        array[:, 0].put(7)
        array[:, 1:3].put([1, 2])
        array[::-1, 3].put(rma.local(own(team, whole))[np.arange(len(whole)), 2])
        team.flush()
        array[:, 1:3].accumulate(1.5, "max")
    team.barrier()
    whole[::-1, 3], whole[:, :3] = whole[:, 2].copy(), [7, 1.5, 2]
    assert_holds(window, whole[layout.slices(team.rank)])


def test_an_operand_may_lie_in_the_window_itself(team):
    whole = numbered((2 * team.size + 2, 4))
    layout, window, array = in_rows(team, whole)
    rows = layout.local_shape(0)[0] - (team.size == 1)
    if team.rank == 0:
        array[1 : rows + 1].put(window.local[:rows])
        team.flush()
        array[rows:0:-1].get(window.local[:rows])
    team.barrier()
    whole[1 : rows + 1] = whole[:rows].copy()
    whole[:rows] = whole[rows:0:-1].copy()
    assert_holds(window, whole[layout.slices(team.rank)])


def test_a_wrong_access_writes_nothing(team):
    whole = numbered((2 * team.size, 4))
    layout, window, array = in_rows(team, whole)
    out = own(team, np.zeros(4))
    for access, error, message in [
        (lambda: array[2 * team.size], IndexError, "out of bounds"),
        (lambda: array[[0], [4]], IndexError, "out of bounds"),
        (lambda: array[0, 0, 0], IndexError, "too many"),
        (lambda: array[[0], :], IndexError, "an integer array for each"),
        (lambda: array[[0]], IndexError, "an integer array for each"),
        (lambda: array[None], IndexError, "takes integers"),
        (lambda: array[whole > 0], IndexError, "takes integers"),
        (lambda: array[0.5], IndexError, "0.5"),
        (lambda: array[[0, -1, -1], 0].put(9), ValueError, "twice"),
        (lambda: array[:].put(own(team, np.zeros(5))), ValueError, "broadcast"),
        (lambda: array[:].put(own(team, np.zeros(4, "f4"))), TypeError, "dtype"),
        (lambda: array[:0].accumulate(1, "mean"), ValueError, "op"),
        (lambda: array[:].accumulate(1, "xor"), TypeError, "xor"),
        (lambda: array[:].get(out), ValueError, "shape"),
        (lambda: array.__setitem__(0, 1), TypeError, "put"),
        (lambda: np.asarray(array), TypeError, "get"),
        (lambda: rma.global_array(window, layout, 1), ValueError, "on rank 0"),
        (lambda: rma.global_array(window.local, layout), TypeError, "Window"),
        (lambda: rma.global_array(window, rma.Block(99, 99)), ValueError, "needs 99 ranks"),
        (
            lambda: rma.global_array(window, rma.Boxes((3, 4), [np.s_[:2, :]]))[1:].put(9),
            ValueError,
            "no rank holds 4",
        ),
    ]:
        with pytest.raises(error, match=message):
            access()
    team.barrier()
    assert_holds(window, whole[layout.slices(team.rank)])
    assert not read(out).any()
    patch = array[:0]
    window.close()
    for access in patch.get, lambda: patch.put(0), lambda: array[0]:
        with pytest.raises(rma.ClosedError):
            access()
