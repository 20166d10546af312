"""Whole applications beside their twins in mpi4py. A module is imported only when it is run."""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.case import Case, Method


def cases(quick: bool) -> list[Case]:
    def app(
        name: str, title: str, module: str, sizes: tuple[int, int], must: float, **links: float
    ) -> Case:
        size = sizes[quick]
        setups: dict[str, Any] = {
            part: partial(_methods, module, part, size)
            for part in ("rmacore", "mpi4py", "computing")
        }
        targets = {"must_on_fast_link": 0.8, "must_on_two_hosts": 0.9, "goal_on_two_hosts": 1.1}
        title = title.format(f"{size:,}")
        return Case(name=f"app/{name}", title=title, must=must, **setups, **targets | links)

    jacobi = "Jacobi on {}², with a convergence test"
    return [
        app("jacobi-64", jacobi, "jacobi", (64, 64), 1.2, must_on_fast_link=1, must_on_two_hosts=1),
        app("jacobi-1024", jacobi, "jacobi", (1024, 128), 0.97),
        app("cg", "Conjugate gradients on a mesh of {}² vertices", "cg", (64, 16), 1.2),
        app("multigrid", "A multigrid V-cycle from {}² to 1", "multigrid", (127, 15), 1.1),
        app("fft", "A 3-D FFT of {}³, there and back", "fft", (64, 8), 1.15),
        app("pic", "Particle in cell, with {} particles on 64²", "pic", (10_000, 1000), 1.1),
        app("wavefront", "A wavefront over {} rows, a number a row", "wavefront", (256, 16), 1.5),
        app("hash-batches", "A hash table, {} keys at a time", "hash_batches", (512, 64), 1.5),
        app("hash-atomics", "A hash table, {} keys one by one", "hash_atomics", (64, 16), 1.5),
        app("sort", "A bucket sort of {} keys a rank", "sort", (32_768, 1024), 1.2),
    ]


def _methods(module: str, part: str, size: int, handle: Any, stack: ExitStack) -> dict[str, Method]:
    application = importlib.import_module(f"{__name__}.{module}").APPLICATION
    return dict(application.methods(part, handle, stack, size))
