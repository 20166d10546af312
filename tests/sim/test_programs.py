"""Every kind of schedule and every example, over several seeds and on many ranks."""

from pathlib import Path

import numpy as np
import pytest

import rmacore as rma

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
RUNS = 3


def holding(team, values, in_window):
    if not in_window:
        return np.array(values)
    array = team.window(values.shape, values.dtype).local
    array[...] = values
    return array


def exchange(team, in_window):
    source, target = holding(team, np.zeros(2, "i8"), in_window), team.window(2, "i8")
    steps = [1, 3]
    shifts = rma.plan_exchange(
        team,
        [
            (rma.local(source)[n], target.at((team.rank + step) % team.size)[n])
            for n, step in enumerate(steps)
        ],
    )
    total = team.window(2, "i8")
    sums = rma.plan_exchange(team, [(rma.local(source), total.at(0))], op="sum")
    for run in range(RUNS):
        source[:] = team.rank + run
        shifts.start()
        sums.run()
        shifts.wait()
        assert target.local.tolist() == [(team.rank - step) % team.size + run for step in steps]
    if team.rank == 0:
        assert total.local[0] == np.add.outer(range(team.size), range(RUNS)).sum()


def halo(team, in_window):
    whole = np.arange(16 * 17).reshape(16, 17)
    layout = rma.Block(whole.shape, rma.balanced_grid(whole.shape, team.size))
    rows, columns = layout.slices(team.rank)
    wanted = np.pad(whole, 1, "wrap")[rows.start : rows.stop + 2, columns.start : columns.stop + 2]
    part, stream = holding(team, np.zeros_like(wanted), in_window), team.stream()
    plan = rma.plan_halo(team, part, layout, periodic=True)
    for run in range(RUNS):
        part[1:-1, 1:-1] = whole[rows, columns] + run
        plan.run(stream=stream if run % 2 else None)
        stream.synchronize()
        assert (part == wanted + run).all()


def ghosts(team, in_window):
    owners = [(team.rank + step) % team.size for step in (-1, 2)]
    rows = holding(team, np.zeros(3, "i8"), in_window)
    forward = rma.plan_ghosts(team, rows, [team.rank], owners, owners)
    backward = rma.plan_ghosts(team, rows, [team.rank], owners, owners, reverse="sum")
    for run in range(RUNS):
        rows[0] = team.rank + run
        forward.run()
        assert rows[1:].tolist() == [owner + run for owner in owners]
        backward.run()
        assert rows[0] == 3 * (team.rank + run)


def reshard(team, in_window):
    whole = np.arange(32 * 32).reshape(32, 32)
    before = rma.Block(whole.shape, rma.balanced_grid(whole.shape, team.size))
    after = rma.BlockCyclic(whole.shape, rma.balanced_grid(whole.shape, team.size), (2, 3))
    given, wanted = (whole[np.ix_(*layout.indices(team.rank))] for layout in (before, after))
    source, target = holding(team, given, in_window), holding(team, 0 * wanted, in_window)
    plan = rma.plan_reshard(team, source, before, target, after)
    for run in range(RUNS):
        source[...] = given + run
        plan.run()
        assert (target == wanted + run).all()


def blocks(team, in_window):
    slots = 3
    places = np.random.default_rng(0).permutation(team.size * slots).reshape(team.size, slots)
    array = holding(team, np.zeros((slots, 4), "i8"), in_window)
    for planner in "balanced", "cyclic":
        ranks, indices = np.divmod(places[team.rank], slots)
        plan = rma.plan_blocks(team, array, ranks, indices, scratch=32, planner=planner)
        for run in range(2):
            array[...] = places[team.rank, :, None] + run
            plan.run()
            assert (array == team.rank * slots + np.arange(slots)[:, None] + run).all()


@pytest.mark.parametrize(("ranks", "seeds"), [(5, range(4)), (64, [1])], ids=["5", "64"])
@pytest.mark.parametrize("schedule", [exchange, halo, ghosts, reshard, blocks])
def test_a_schedule(schedule, ranks, seeds):
    for seed in seeds:
        in_window = seed % 4 < 2
        rma.run(schedule, ranks, backend="sim", args=(in_window,), options={"seed": seed})


ARGUMENTS = {
    "fft3d.py": ["in.npy", "out.npy"],
    "heat.py": ["--size", "32", "--steps", "6"],
    "particles.py": ["--particles", "2000", "--steps", "3"],
    "pic.py": ["--particles", "500", "--steps", "2"],
}
# Its ranks do not talk to each other.
RANKS = {"handshake.py": 1}
# These choose their own backend: they show how to join mpi4py's or multiprocessing's processes.
EMBEDDINGS = {"embed_mpi4py.py", "reshard_weights.py"}
# Its kernels signal by handles, which the simulator cannot follow and so does not give.
FUSED = "fused_ring.py"


@pytest.mark.parametrize(
    ("example", "ranks", "seeds"),
    [
        (path.name, RANKS.get(path.name, 3), range(3))
        for path in sorted(EXAMPLES.glob("*.py"))
        if path.name not in {*EMBEDDINGS, FUSED}
    ]
    + [(example, 64, [2]) for example in ("fft3d.py", "heat.py")],
)
def test_an_example(example, ranks, seeds, shell):
    np.save(shell.folder / "in.npy", np.random.default_rng(0).random((8, 9, 10)))
    sweep = ["--option", f"seed={seeds[0]}", "--seeds", str(len(seeds))]
    script = [str(EXAMPLES / example), *ARGUMENTS.get(example, [])]
    shell.output(*shell.rmacore, "run", "-n", ranks, "--backend", "sim", *sweep, *script, limit=300)
