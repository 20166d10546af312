"""Heat in a ring, solved by one kernel launch on each rank, in C or in CUDA.

    rmacore run -n 4 examples/fused_ring.py
    rmacore run -n 2 --backend device examples/fused_ring.py

At each step the kernel computes, stores its two edges into its neighbours' ghost cells, signals
them, and waits for their signals. Python has no part in it until the last step is done.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import rmacore as rma

CELLS, STEPS = 1000, 200
KERNEL = """
#include <rmacore.h>

#ifdef __CUDACC__ /* One block, whose first thread does the signalling. */
#define THREAD threadIdx.x
#define THREADS blockDim.x
#define ALL_THREADS(are_well) __syncthreads_and(are_well)
#else
#define THREAD 0
#define THREADS 1
#define ALL_THREADS(are_well) (are_well)
#endif

#ifdef __cplusplus
extern "C" __global__
#endif
void solve(double *u, double *left, double *right, long long cells, long long steps,
           rmacore_word tell_left, rmacore_word tell_right,
           rmacore_word from_left, rmacore_word from_right, long long *done)
{
    /* Steps write the two rows in turn, so a neighbour that is one step ahead spoils nothing. */
    for (long long step = 1; step <= steps; step++) {
        const long long old = (step - 1) % 2 * (cells + 2), next = step % 2 * (cells + 2);
        for (long long i = 1 + THREAD; i <= cells; i += THREADS)
            u[next + i] = (u[old + i - 1] + 2 * u[old + i] + u[old + i + 1]) / 4;
        int is_well = ALL_THREADS(1);
        if (THREAD == 0) {
            left[next + cells + 1] = u[next + 1];
            rmacore_flag_add(tell_left, 1);
            right[next] = u[next + cells];
            rmacore_flag_add(tell_right, 1);
            is_well = rmacore_flag_wait(from_left, step, 30.0) &&
                      rmacore_flag_wait(from_right, step, 30.0);
            *done += is_well;
        }
        if (!ALL_THREADS(is_well))
            return;
    }
}
"""


def launch(team: rma.Team, *arguments: Any) -> None:
    """Compiles the kernel and calls it, on arrays and 64-bit integers."""
    include = f"-I{rma.get_include()}"
    if not team.capabilities.host_memory:
        given = tuple(np.uint64(each) if isinstance(each, int) else each for each in arguments)
        team.xp.RawKernel(KERNEL, "solve", options=(include,))((1,), (256,), given)
        return
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "solve.c"), Path(directory, "solve.so")
        source.write_text(KERNEL)
        command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-shared", "-fPIC", include]
        subprocess.run([*command, str(source), "-o", str(library)], check=True)
        solve = ctypes.CDLL(str(library)).solve
    solve(*(ctypes.c_uint64(x if isinstance(x, int) else x.ctypes.data) for x in arguments))


def main(team: rma.Team) -> None:
    left, right = (team.rank - 1) % team.size, (team.rank + 1) % team.size
    u, from_left, from_right = team.window((2, CELLS + 2), "f8"), team.flag(), team.flag()
    views = u.view(left), u.view(right)
    tell = from_right.handle(left), from_left.handle(right)
    if any(team.allgather(any(each is None for each in (*views, *tell)))):
        raise SystemExit(f"on {team.backend}, these ranks' kernels cannot reach their neighbours")

    whole, start = np.random.default_rng(0).random(CELLS * team.size), CELLS * team.rank
    u.local[0] = team.xp.asarray(np.pad(whole, 1, "wrap")[start : start + CELLS + 2])
    done = team.xp.zeros(1, "i8")
    team.barrier()
    hear = from_left.handle(team.rank), from_right.handle(team.rank)
    launch(team, u.local, *views, CELLS, STEPS, *tell, *hear, done)
    if int(done[0]) != STEPS:
        raise SystemExit(f"rank {team.rank}: a neighbour was silent after step {int(done[0])}")

    for _ in range(STEPS):
        whole = (np.roll(whole, 1) + 2 * whole + np.roll(whole, -1)) / 4
    error = abs(u.local[STEPS % 2, 1:-1] - team.xp.asarray(whole[start : start + CELLS])).max()
    if team.allreduce(float(error), "max") > 1e-12:
        raise SystemExit(f"rank {team.rank}: the result is WRONG")
    if team.rank == 0:
        print(f"{STEPS} steps on {team.size} rank(s) in one launch: ok")


if __name__ == "__main__":
    with rma.init() as team:
        main(team)
