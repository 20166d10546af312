"""Conjugate gradients on an unstructured mesh: a solver on ``plan_ghosts``, both ways.

    rmacore run -n 4 examples/mesh.py

It solves ``(I + L) u = f``, where ``L`` is the weighted Laplacian of a mesh of triangles. A rank
owns some vertices and the edges that start at them; the far ends of those edges are its ghosts.
The result is checked against a serial solver.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rmacore as rma

SIDE = 24
MOST_ITERATIONS = 200


class Mesh(NamedTuple):
    points: NDArray[np.float64]
    edges: NDArray[np.int64]
    """The two vertices of each edge."""
    weights: NDArray[np.float64]
    load: NDArray[np.float64]


def make_mesh(side: int) -> Mesh:
    """A shaken grid with random diagonals, and its vertices numbered in no order."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(side**2).reshape(side, side)
    points = np.empty((side**2, 2))
    points[ids] = np.indices(ids.shape).transpose(1, 2, 0) - (side - 1) / 2
    points += rng.uniform(-0.3, 0.3, points.shape)
    rising = rng.random((side - 1, side - 1)) < 0.5
    ends = [
        (ids[:-1], ids[1:]),
        (ids[:, :-1], ids[:, 1:]),
        (ids[1:, :-1][rising], ids[:-1, 1:][rising]),
        (ids[:-1, :-1][~rising], ids[1:, 1:][~rising]),
    ]
    edges = np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in ends])
    lengths = np.hypot(*(points[edges[:, 0]] - points[edges[:, 1]]).T)
    return Mesh(points, edges, 0.25 / lengths, np.sin(points[:, 0]) + points[:, 1] / side)


def partition(mesh: Mesh, size: int) -> NDArray[np.int64]:
    """The owner of each vertex: the mesh is cut like a cake. A real code would call METIS."""
    by_angle = np.argsort(np.arctan2(*mesh.points.T))
    return np.argsort(by_angle).astype(np.int64) * size // len(mesh.points)


class Operator:
    """``I + L`` on the vertices that this rank owns."""

    def __init__(self, team: rma.Team, mesh: Mesh, owners: NDArray[np.int64]) -> None:
        self.xp = team.xp
        self.owned = np.flatnonzero(owners == team.rank)
        mine = owners[mesh.edges[:, 0]] == team.rank
        ghosts = np.setdiff1d(mesh.edges[mine], self.owned)
        vertices = np.concatenate([self.owned, ghosts])
        row_of = np.empty(len(mesh.points), np.int64)
        row_of[vertices] = np.arange(vertices.size)
        self.first, self.second = (self.xp.asarray(row_of[end]) for end in mesh.edges[mine].T)
        self.weights = self.xp.asarray(mesh.weights[mine])

        self.values = team.window(vertices.size, "f8").local
        self.sums = team.window(vertices.size, "f8").local
        ids = self.owned, ghosts, owners[ghosts]
        self.fill_ghosts = rma.plan_ghosts(team, self.values, *ids)
        self.add_to_owners = rma.plan_ghosts(team, self.sums, *ids, reverse="sum")

    def __call__(self, vector: Any) -> Any:
        count = self.owned.size
        self.values[:count] = vector
        self.fill_ghosts.run()
        flux = self.weights * (self.values[self.first] - self.values[self.second])
        self.sums[...] = 0
        self.xp.add.at(self.sums, self.first, flux)
        self.xp.add.at(self.sums, self.second, -flux)
        self.add_to_owners.run()
        return vector + self.sums[:count]


def conjugate_gradients(team: rma.Team, operator: Operator, load: Any) -> tuple[Any, int]:
    """This rank's part of the solution, and the number of iterations."""

    def dot(one: Any, other: Any) -> float:
        return float(team.allreduce(float((one * other).sum())))

    solution, residual, direction = 0 * load, load, load
    norm, iterations = dot(residual, residual), 0
    # Every rank gets the same bits from allreduce, so all stop together.
    while norm > 1e-20 and iterations < MOST_ITERATIONS:
        image = operator(direction)
        step = norm / dot(direction, image)
        solution, residual = solution + step * direction, residual - step * image
        previous, norm = norm, dot(residual, residual)
        direction = residual + norm / previous * direction
        iterations += 1
    return solution, iterations


def solve_serially(mesh: Mesh) -> NDArray[Any]:
    matrix = np.zeros((len(mesh.points),) * 2)
    matrix[*mesh.edges.T] = -mesh.weights
    matrix += matrix.T
    np.fill_diagonal(matrix, 1 - matrix.sum(axis=1))
    return np.linalg.solve(matrix, mesh.load)


def main() -> int:
    mesh = make_mesh(SIDE)
    with rma.init() as team:
        operator = Operator(team, mesh, partition(mesh, team.size))
        load = team.xp.asarray(mesh.load[operator.owned])
        solution, iterations = conjugate_gradients(team, operator, load)

        parts = team.exchange({0: (operator.owned, solution.tolist())})
        if team.rank != 0:
            return 0
        whole = np.full(len(mesh.points), np.nan)
        for vertices, values in parts.values():
            whole[vertices] = values
        error = np.abs(whole - solve_serially(mesh)).max()
        correct = error < 1e-9
        print(
            f"mesh: {whole.size} vertices on {team.size} ranks of {team.backend}, {iterations} "
            f"iterations, off the serial solver by {error:.1e}: {'ok' if correct else 'WRONG'}"
        )
        return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
