"""Every case, in the order of the report."""

from benchmarks import (
    atomics,
    blocks,
    collectives,
    costs,
    halo,
    latency,
    link,
    patterns,
    reshard,
    routers,
    tensors,
)
from benchmarks.case import Case


def all_cases(quick: bool) -> list[Case]:
    modules = (
        latency,
        link,
        halo,
        reshard,
        tensors,
        blocks,
        routers,
        patterns,
        collectives,
        atomics,
        costs,
    )
    return [case for module in modules for case in module.cases(quick)]
