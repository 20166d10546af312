"""What a benchmark is: one piece of work, and the ways in which each contender does it."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

NumPyArray: TypeAlias = NDArray[Any]
Work: TypeAlias = Callable[[], object]
Setting: TypeAlias = Literal["mapped", "fast link", "two hosts"]
"""The fast link is ``mpi:messages`` on one host, where MPI's messages are as quick as a fabric."""


@dataclass(frozen=True)
class Method:
    """One way to do the work. Every rank calls each of its functions, between barriers."""

    run: Callable[[int], object]
    """Does the work so many times. Only this is timed."""
    reset: Callable[[], object]
    """Restores the sources, and spoils the targets."""
    check: Callable[[], bool]
    """Whether this rank's result is right, after ``reset()`` and ``run(1)``."""
    divisor: int = 1
    """The units of work in one run, such as the two ways of a round trip."""
    notes: Mapping[str, object] = field(default_factory=dict)
    """Other figures of rank 0, such as memory, to report as they are."""
    own_seconds: Callable[[], float] | None = None
    """Collective. What counts of the latest ``run``, where that is not all of its time."""


Setup: TypeAlias = Callable[[Any, ExitStack], Mapping[str, Method]]
"""Collective. Given a team or a communicator, returns methods by name; the stack frees them."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """A piece of work. Its module lists it in ``cases(quick)``, with small data if ``quick``."""

    name: str
    title: str
    rmacore: Setup
    """Runs on each backend. The targets apply to its first method."""
    mpi4py: Setup | None = None
    """The peers, run on each MPI library."""
    torch: Setup | None = None
    """Peers that are given ``torch.distributed``, where it is installed."""
    baseline: Setup | None = None
    """Peers that need no MPI. They are given the team of ``shm``."""
    limit: Setup | None = None
    """What the hardware allows. It is given the team of ``shm``."""
    computing: Setup | None = None
    """An application's kernels with no communication. It is given a team, in every setting."""
    ranks: int = 2
    """More than two are confined to two cores."""
    shm_only: bool = False
    mapped: bool = True
    """Whether it runs between mapped ranks, besides any link that it has a target for."""
    must: float | None = None
    """The least that the best peer's time may be, divided by rmacore's."""
    goal: float | None = None
    must_on_fast_link: float | None = None
    must_on_two_hosts: float | None = None
    """The same on a link, against the same MPI library. A case without it does not run there."""
    goal_on_two_hosts: float | None = None
    must_on_ucx: float | None = None
    """The same for ``ucx`` on two hosts, against the best peer of any library."""

    def runs_in(self, setting: Setting) -> bool:
        if setting == "two hosts" and self.must_on_ucx is not None:
            return True
        return self.mapped if setting == "mapped" else self.get_targets(setting)[0] is not None

    def get_targets(self, setting: Setting) -> tuple[float | None, float | None]:
        """What it must reach, and its goal."""
        if setting == "mapped":
            return self.must, self.goal
        if setting == "fast link":
            return self.must_on_fast_link, None
        return self.must_on_two_hosts, self.goal_on_two_hosts


def looped(work: Work, *more: Work) -> Callable[[int], None]:
    """A ``Method.run`` that calls ``work``, and then any ``more``."""

    def run(times: int) -> None:
        for _ in range(times):
            work()

    def run_all(times: int) -> None:
        for _ in range(times):
            work()
            for step in more:
                step()

    return run_all if more else run


def in_turn(steps: Iterable[Work]) -> Work:
    """The steps as one, with no loop around a single step."""
    listed = list(steps)

    def work() -> None:
        for step in listed:
            step()

    return listed[0] if len(listed) == 1 else work


def fastest(*candidates: Work) -> Work:
    """Tunes a peer: the quickest here and now, of local steps that have the same effect."""
    once = min(timeit.timeit(work, number=1) for work in candidates)
    number, times = max(1, int(2e-4 / once)), [float("inf")] * len(candidates)
    for _ in range(5 if once < 1e-3 else 2):
        for i, work in enumerate(candidates):
            times[i] = min(times[i], timeit.timeit(work, number=number))
    return candidates[times.index(min(times))]


def one_copy(nbytes: int) -> Setup:
    """The limit of most cases: each rank copies ``nbytes`` adjacent bytes of its own."""

    def setup(team: Any, stack: ExitStack) -> dict[str, Method]:
        # Whole pages apart: on some processors, a few bytes more make memcpy many times slower.
        apart = nbytes + -nbytes % 4096
        both = np.ones(apart + nbytes, np.uint8)
        source, target = both[:nbytes], both[apart:]
        into, out_of = target.data, source.data

        def run(times: int) -> None:
            for _ in range(times):
                into[:] = out_of

        return {"one local copy": Method(run, lambda: target.fill(0), lambda: bool(target.all()))}

    return setup
