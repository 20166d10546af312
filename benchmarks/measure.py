"""Times a case. Methods take turns, in shuffled rounds, so that noise falls on all alike."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.case import Case, Setting
from benchmarks.contenders import Contender
from benchmarks.jobs import Job, JobFailed
from benchmarks.results import Result, Role, Timing

# After so many rounds, a peer stops if its best time is so many times the leader's median.
_SCREENING = {1: 4, 3: 1.5}
_LEAST_ROUNDS = 5


class Effort(NamedTuple):
    """How many rounds, and how many seconds a method's turn in each lasts at least."""

    quick: bool
    rounds: int
    turn: float
    budget: float
    """The seconds of rounds after which a case stops early, given enough samples."""


@dataclass
class _Entrant:
    job: Job
    timing: Timing
    turn: float
    times: int = 1

    def check(self) -> None:
        with self._noting_failure():
            if not all(self.job.ask("verify", self.timing.method)):
                self.timing.error = "its result is wrong"

    def take_turn(self) -> None:
        """Adds the slowest rank's time. A turn too short to trust is taken again, longer."""
        with self._noting_failure():
            while not self.timing.error:
                seconds, units = max(self.job.ask("time", self.timing.method, self.times))
                if seconds >= self.turn / 2:
                    self.timing.seconds.append(seconds / units)
                    return
                self.times = int(self.times * min(100, self.turn / seconds))

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except JobFailed as error:
            self.timing.error = str(error)


class Arena:
    """The jobs of all contenders, each started when a case first needs it."""

    def __init__(self, effort: Effort) -> None:
        self.effort = effort
        self.jobs: dict[tuple[Contender, int], Job] = {}
        self.versions: set[str] = set()

    def measure(
        self,
        case: Case,
        setting: Setting,
        contenders: Sequence[Contender],
        progress: Callable[[str], None],
    ) -> Result:
        result = Result(case.name, case.title, *case.get_targets(setting), setting=setting)
        jobs = [self._job(c, case.ranks) for c in contenders if _setups(case, c, setting)]
        has_shm = any(contender.backend == "shm" for contender in contenders)
        entrants: list[_Entrant] = []
        for job in jobs:
            progress(f"setting up {job.contender.name}")
            setups = _setups(case, job.contender, setting)
            if case.computing and job is jobs[0]:
                setups.append(("computing", "computing"))
            entrants += self._enter(case, job, setups, result, has_shm)
        for entrant in entrants:
            progress(f"checking {entrant.timing.contender}: {entrant.timing.method}")
            entrant.check()
        shuffler = random.Random(0)
        deadline = time.monotonic() + self.effort.budget
        for number in range(self.effort.rounds):
            if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
                break
            progress(f"round {number + 1} of {self.effort.rounds}")
            if factor := _SCREENING.get(number):
                entrants = [each for each in entrants if not _hopeless(each, result, factor)]
            for entrant in shuffler.sample(entrants, len(entrants)):
                entrant.take_turn()
        for job in jobs:
            self.versions.add(job.version)
            try:
                if job.alive:
                    job.ask("release")
            except JobFailed as error:
                result.timings.append(
                    Timing(job.contender.name, "closing", "variant", error=str(error))
                )
        return result

    def close(self) -> None:
        for job in self.jobs.values():
            job.dismiss()
        while self.jobs:
            self.jobs.popitem()[1].close()

    def _job(self, contender: Contender, ranks: int) -> Job:
        job = self.jobs.get((contender, ranks))
        if job is None or not job.alive:
            job = self.jobs[contender, ranks] = Job(contender, ranks, self.effort.quick)
        return job

    def _enter(
        self, case: Case, job: Job, setups: list[tuple[str, Role]], result: Result, has_shm: bool
    ) -> Iterator[_Entrant]:
        # Ranks that share cores start out of step by whole time slices.
        turn = self.effort.turn * (4 if case.ranks > 2 else 1)
        mpi = "" if result.setting == "mapped" else job.contender.mpi
        must = case.must_on_ucx if job.contender.two_hosts and not mpi else None
        for setup, role in setups:
            name = job.contender.name if setup == job.contender.library else setup
            try:
                methods = job.ask("prepare", case.name, setup, result.setting)[0]
            except JobFailed as error:
                result.timings.append(Timing(name, "setting up", role, error=str(error)))
                return
            for method, notes in methods.items():
                result.timings.append(Timing(name, method, role, notes=notes, mpi=mpi, must=must))
                yield _Entrant(job, result.timings[-1], turn)
                if role == "rmacore":
                    if job.contender.mpi and has_shm:
                        break  # On one host MPI's ranks are mapped too, so shm's variants do.
                    role = "variant"


def _hopeless(entrant: _Entrant, result: Result, factor: float) -> bool:
    timing, leader = entrant.timing, result.best("peer", entrant.timing.mpi)
    if timing.role != "peer" or timing.error or leader is None:
        return False
    return min(timing.seconds) > factor * leader.median


def _has_target(case: Case, contender: Contender) -> bool:
    """On two hosts, where each target is for one kind of contender."""
    if contender.library == "mpi4py":
        return True
    return (case.must_on_two_hosts if contender.mpi else case.must_on_ucx) is not None


def _setups(case: Case, contender: Contender, setting: Setting) -> list[tuple[str, Role]]:
    """The fields of the case that this contender runs."""
    setups: list[tuple[str, Role]] = [(contender.library, "peer")]
    if contender.backend == "shm":
        setups = [("rmacore", "rmacore"), ("baseline", "peer"), ("limit", "limit")]
    elif case.shm_only or (setting == "two hosts" and not _has_target(case, contender)):
        setups = []
    elif contender.library == "rmacore":
        is_variant = ":" in contender.backend and setting != "fast link"
        setups = [("rmacore", "variant" if is_variant else "rmacore")]
    return [(setup, role) for setup, role in setups if getattr(case, setup)]
