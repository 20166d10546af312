"""``plan_ghosts``: rows go from owners to ghosts, or are combined the other way."""

import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.layout_models import KINDS, placed
from rmacore._conformance.helpers import own, read, write


class Mesh:
    """Sparse ids in no order. Ghosts repeat, and some are their own rank's."""

    def __init__(self, team, rng, count=40, ranks=None):
        ranks = ranks or team.size
        ids, owners = rng.permutation(count) * 10**12 - 5, rng.integers(0, ranks, count)
        self.ghosts_of = [rng.integers(0, count, 25 * (rank < ranks)) for rank in range(team.size)]
        self.owned, self.ghosts = np.flatnonzero(owners == team.rank), self.ghosts_of[team.rank]
        self.rows = np.concatenate([self.owned, self.ghosts])
        self.ids = ids[self.owned], ids[self.ghosts], owners[self.ghosts]

    def without_ghosts(self, values):
        return np.concatenate([values[self.owned], np.full_like(values[self.ghosts], -1)])


@pytest.mark.parametrize("kind", KINDS)
def test_owners_fill_their_ghosts(team, rng, kind):
    mesh = Mesh(team, rng)
    array = placed(team, kind, np.zeros((mesh.rows.size, 3)))
    ghosts = rma.plan_ghosts(team, array, *mesh.ids)
    for run in range(3):
        values = rng.random((40, 3))
        write(array, mesh.without_ghosts(values))
        ghosts.run()
        if team.rank == run % team.size:
            time.sleep(0.005)
        np.testing.assert_array_equal(read(array), values[mesh.rows])


@pytest.mark.parametrize(
    ("reverse", "kind", "dtype"),
    [
        ("sum", "window", "f8"),
        ("sum", "own", "i4"),
        ("min", "strided", "f4"),
        ("max", "column-major", "i8"),
        ("sum", "window", "c16"),
    ],
)
def test_ghosts_are_combined_into_their_owners(team, rng, reverse, kind, dtype):
    mesh = Mesh(team, rng)
    combine = {"sum": np.add, "min": np.minimum, "max": np.maximum}[reverse]
    values = rng.integers(-99, 99, (40, 2)).astype(dtype)
    in_ghosts = rng.integers(-99, 99, (team.size, 25, 2)).astype(dtype)
    array = placed(team, kind, np.concatenate([values[mesh.owned], in_ghosts[team.rank]]))
    plan = rma.plan_ghosts(team, array, *mesh.ids, reverse=reverse)
    for _ in range(2):
        plan.run()
        combine.at(values, np.array(mesh.ghosts_of), in_ghosts)
        expected = np.concatenate([values[mesh.owned], in_ghosts[team.rank]])
        np.testing.assert_array_equal(read(array), expected)


def test_sums_have_the_same_bits_whichever_rank_is_late(team, rng):
    mesh = Mesh(team, rng, count=6)
    values = np.random.default_rng(team.rank).lognormal(0, 9, mesh.rows.size)
    array = placed(team, "window", values)
    plan = rma.plan_ghosts(team, array, *mesh.ids, reverse="sum")
    results = set()
    for late in range(team.size + 1):
        write(array, values)
        if team.rank == late:
            time.sleep(0.005)
        plan.run()
        results.add(read(array).tobytes())
    assert len(results) == 1


def test_a_list_of_arrays_and_none_where_a_rank_has_no_rows(team, rng):
    mesh = Mesh(team, rng, ranks=max(team.size - 1, 1))
    wholes = [rng.random((40, 2, 2)), rng.integers(0, 99, 40).astype("i1")]
    kinds = zip(("window", "own"), wholes, strict=True)
    arrays = [placed(team, kind, mesh.without_ghosts(whole)) for kind, whole in kinds]
    lists = (ids.tolist() for ids in mesh.ids)
    rma.plan_ghosts(team, arrays if mesh.rows.size else None, *lists).run()
    for array, whole in zip(arrays, wholes, strict=True):
        np.testing.assert_array_equal(read(array), whole[mesh.rows])


def ring(team):
    """Arguments with which each rank owns two rows, and has a ghost of the next rank's first."""
    after = (team.rank + 1) % team.size
    return {
        "array": own(team, [team.rank, 0.0, -1.0]),
        "owned_ids": [10 * team.rank, 10 * team.rank + 1],
        "ghost_ids": [10 * after],
        "owners": [after],
    }


def test_a_wrong_argument_on_one_rank_is_raised_on_all(team):
    good = ring(team)
    for wrong, error, message in [
        ({"ghost_ids": [7]}, ValueError, "rank 0 as the owner of ghost id 7"),
        ({"ghost_ids": [10**6]}, ValueError, "ghost id 1000000"),
        ({"ghost_ids": [0.0]}, TypeError, "ghost_ids must be .* integers"),
        ({"ghost_ids": np.array([2**63], "u8")}, ValueError, "must fit in int64"),
        ({"owned_ids": [5, 5]}, ValueError, "id 5 more than once"),
        ({"owned_ids": [[5, 6]]}, ValueError, "one axis"),
        ({"owners": [team.size]}, IndexError, f"is {team.size}, but"),
        ({"owners": [-1]}, IndexError, "is -1, but"),
        ({"owners": []}, ValueError, "one rank for each of the 1 ghost_ids"),
        ({"array": good["array"][:2]}, ValueError, r"has shape \(2,\)"),
        ({"array": None}, ValueError, "is None"),
        ({"reverse": True}, ValueError, "reverse must be"),
    ]:
        with pytest.raises(error, match=message):
            rma.plan_ghosts(team, **(good | wrong if team.rank == team.size - 1 else good))
    rma.plan_ghosts(team, **good).run()
    assert read(good["array"]).tolist() == [team.rank, 0, (team.rank + 1) % team.size]


@pytest.mark.needs("host_memory")
def test_rows_that_are_not_numbers_cannot_be_summed(team):
    with pytest.raises(TypeError, match="S4"):
        rma.plan_ghosts(team, **(ring(team) | {"array": np.zeros(3, "S4")}), reverse="sum")


@pytest.mark.ranks(least=2)
def test_ranks_that_disagree_are_told(team):
    good = ring(team)
    for other, message in ({"reverse": "sum"}, "reverse"), ({"array": own(team, [1] * 3)}, "dtype"):
        with pytest.raises(rma.MismatchError, match=message):
            rma.plan_ghosts(team, **(good | other if team.rank == 1 else good))
