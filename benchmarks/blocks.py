"""In-place redistribution of full ranks at random, against the out-of-place Alltoallv."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers, shared_memory
from benchmarks.case import Case, Method, NumPyArray, looped, one_copy
from benchmarks.touching import rewriting

MIB = 1 << 20
SCRATCH = 2 * MIB


class Problem:
    """One rank's share of a random permutation of the slots of all ranks."""

    def __init__(self, rank: int, size: int, nbytes: int, block_bytes: int) -> None:
        count = nbytes // block_bytes
        goes_to = np.random.default_rng(0).permutation(size * count)
        comes_from = np.empty_like(goes_to)
        comes_from[goes_to] = np.arange(goes_to.size)
        mine = slice(rank * count, (rank + 1) * count)
        self.shape = count, block_bytes // 8
        self.ranks, self.indices = np.divmod(goes_to[mine], count)
        self._before, self._after = np.arange(mine.start, mine.stop), comes_from[mine].copy()

    def method(self, blocks: NumPyArray, work: Callable[[], object], **notes: object) -> Method:
        def reset() -> None:
            blocks[:] = self._before[:, None]

        def check() -> bool:
            return bool((blocks == self._after[:, None]).all())

        # One pass reads what the last run brought, and writes what this one sends.
        return Method(looped(rewriting(blocks), work), reset, check, notes=notes)


def in_place(
    nbytes: int, block_bytes: int, replan: bool, team: Any, stack: ExitStack
) -> dict[str, Method]:
    import rmacore as rma

    problem = Problem(team.rank, team.size, nbytes, block_bytes)

    def method(blocks: NumPyArray) -> Method:
        plan = partial(
            rma.plan_blocks, team, blocks, problem.ranks, problem.indices, scratch=SCRATCH
        )

        def plan_and_run() -> None:
            with plan() as fresh:
                fresh.run()

        if replan:
            return problem.method(blocks, plan_and_run)
        tracemalloc.start()
        kept = stack.enter_context(plan())
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        notes = {
            "peak extra MiB": round((peak + SCRATCH) / MIB, 1),
            "bytes kept a block": round(held / len(blocks), 1),
        }
        return problem.method(blocks, kept.run, **notes)

    window = stack.enter_context(team.window(problem.shape, "i8"))
    return {"window": method(window.local), "own array": method(np.empty(problem.shape, "i8"))}


def out_of_place(
    nbytes: int, block_bytes: int, replan: bool, comm: Any, stack: ExitStack
) -> dict[str, Method]:
    from mpi4py import MPI

    problem = Problem(comm.rank, comm.size, nbytes, block_bytes)
    blocks, outgoing, incoming = (np.zeros(problem.shape, "i8") for _ in range(3))
    row = MPI.BYTE.Create_contiguous(block_bytes).Commit()
    stack.callback(row.Free)
    # NumPy indexes whole rows fastest as single elements.
    rows, incoming_rows = (each.view(f"V{block_bytes}")[:, 0] for each in (blocks, incoming))

    def sort() -> tuple[NumPyArray, ...]:
        # A stable sort of bytes is a radix sort.
        order = np.argsort(problem.ranks.astype(np.uint8), kind="stable")
        sent = np.bincount(problem.ranks, minlength=comm.size)
        received, slots = np.empty_like(sent), np.empty_like(problem.indices)
        comm.Alltoall(sent, received)
        comm.Alltoallv([problem.indices.take(order), sent], [slots, received])
        return order, sent, received, slots

    def run(order: NumPyArray, sent: NumPyArray, received: NumPyArray, slots: NumPyArray) -> None:
        # Any mode but "raise" spares a hidden copy.
        blocks.take(order, axis=0, out=outgoing, mode="clip")
        comm.Alltoallv([outgoing, sent, row], [incoming, received, row])
        rows[slots] = incoming_rows

    work = (lambda: run(*sort())) if replan else partial(run, *sort())
    notes = {"peak extra MiB": 2 * nbytes // MIB}
    methods = {"take, Alltoallv, scatter": problem.method(blocks, work, **notes)}
    if shared_memory.is_possible(comm):
        methods |= _shared(problem, outgoing, replan, comm, stack)
    return methods


def _shared(
    problem: Problem, spare: NumPyArray, replan: bool, comm: Any, stack: ExitStack
) -> dict[str, Method]:
    """Each rank indexes all ranks' blocks as one array, and needs room for a copy of its own."""
    from mpi4py import MPI

    def all_and_mine(shape: tuple[int, ...]) -> tuple[NumPyArray, NumPyArray]:
        # The parts of a shared window are adjacent, unless that is turned off.
        _, parts = peers.shared_window(stack, comm, shape, "i8")
        memory = MPI.buffer.fromaddress(parts[0].ctypes.data, comm.size * parts[0].nbytes)
        return np.frombuffer(memory, "i8").reshape(-1, *shape[1:]), parts[comm.rank]

    count, row = len(spare), f"V{spare[0].nbytes}"
    (whole, blocks), (origins, my_origins) = all_and_mine(spare.shape), all_and_mine((count,))
    rows, spare_rows = (each.view(row)[:, 0] for each in (whole, spare))
    mine = np.arange(comm.rank * count, (comm.rank + 1) * count)

    def destinations() -> NumPyArray:
        return problem.ranks * count + problem.indices

    kept = destinations()
    origins[kept] = mine

    def push() -> None:
        spare[...] = blocks
        comm.Barrier()
        rows[destinations() if replan else kept] = spare_rows
        comm.Barrier()

    def pull() -> None:
        if replan:
            origins[destinations()] = mine
        comm.Barrier()
        whole.take(my_origins, axis=0, out=spare, mode="clip")
        comm.Barrier()
        blocks[...] = spare

    notes = {"peak extra MiB": spare.nbytes // MIB}
    return {
        "shared window, push": problem.method(blocks, push, **notes),
        "shared window, pull": problem.method(blocks, pull, **notes),
    }


def cases(quick: bool) -> list[Case]:
    nbytes = MIB // 4 if quick else 128 * MIB
    return [
        Case(
            name=f"blocks/{label}{'-planned' if replan else ''}",
            title=f"{nbytes / MIB:g} MiB a rank, permuted in place in blocks of {block_bytes} B"
            + (", planning included" if replan else ""),
            rmacore=partial(in_place, nbytes, block_bytes, replan),
            mpi4py=partial(out_of_place, nbytes, block_bytes, replan),
            limit=one_copy(nbytes),
            must=0.5 if replan else 1.25,
            goal=None if replan else 3,
        )
        for replan in (False, True)
        for label, block_bytes in (("64B", 64), ("4KiB", 4096))
    ]
