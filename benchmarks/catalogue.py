"""Every case, in the order of the report."""

from benchmarks import (
    apps,
    atomics,
    binding,
    blocks,
    collectives,
    costs,
    event_loop,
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
        apps,
        latency,
        event_loop,
        link,
        halo,
        reshard,
        tensors,
        blocks,
        routers,
        patterns,
        collectives,
        atomics,
        binding,
        costs,
    )
    return [case for module in modules for case in module.cases(quick)]
