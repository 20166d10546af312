"""Who takes part in a run, and the commands that start their ranks."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_TWO_HOSTS = Path(__file__).resolve().parent.parent / "tests" / "two-hosts"


@dataclass(frozen=True)
class Contender:
    """A library, with the backend and the MPI that it runs on."""

    library: Literal["rmacore", "mpi4py", "torch"]
    python: str = sys.executable
    backend: str = ""
    mpi: str = ""
    two_hosts: bool = False

    @property
    def name(self) -> str:
        name = f"{self.library} {self.backend}".strip()
        return f"{name} ({self.mpi})" if self.mpi else name

    def commands(self, ranks: int, script: Sequence[str]) -> list[list[str]]:
        """What to start so that ``script`` and its arguments run on ``ranks`` ranks."""
        if self.two_hosts and not self.mpi:
            return [[str(_TWO_HOSTS), "-", str(ranks // 2), self.python, *script]]
        if self.library == "torch":
            shared = ["env", "GLOO_SOCKET_IFNAME=lo", f"WORLD_SIZE={ranks}"]
            return [[*shared, f"RANK={rank}", self.python, *script] for rank in range(ranks)]
        if not self.mpi:
            return [[self.python, "-m", "rmacore", "run", "-n", str(ranks), *script]]
        beside = Path(self.python).with_name("mpiexec")
        mpiexec = str(beside) if beside.exists() else shutil.which("mpiexec") or "mpiexec"
        if self.two_hosts:
            return [[str(_TWO_HOSTS), mpiexec, str(ranks // 2), self.python, *script]]
        return [[mpiexec, *self._tuning(ranks), "-n", str(ranks), self.python, *script]]

    def _tuning(self, ranks: int) -> list[str]:
        crowded = ranks > min(2, len(os.sched_getaffinity(0)))
        if self.mpi == "MPICH":
            return [] if crowded else ["-bind-to", "core"]
        options = ["--allow-run-as-root", "--oversubscribe", "--mca", "osc_ucx_verbose", "-1"]
        # Naming the shared-memory route spares a second of probing for networks.
        options += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
        if crowded:
            return [*options, "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
        return [*options, "--bind-to", "core"]


def contenders(
    mpis: Mapping[str, str], torch: str | None, backends: Sequence[str], two_hosts: bool
) -> list[Contender]:
    """rmacore on ``backends``, then its peers. ``mpis`` has the Python of each MPI library."""
    found = [Contender("rmacore", backend="shm")] if "shm" in backends else []
    if "ucx" in backends:
        found.append(Contender("rmacore", backend="ucx", two_hosts=two_hosts))
    for mpi, python in mpis.items():
        on_mpi = [backend for backend in backends if backend not in ("shm", "ucx")]
        found += [Contender("rmacore", python, backend, mpi, two_hosts) for backend in on_mpi]
    found += [Contender("mpi4py", python, "", mpi, two_hosts) for mpi, python in mpis.items()]
    return [*found, Contender("torch", torch, two_hosts=two_hosts)] if torch else found


def confined(ranks: int, command: Sequence[str]) -> list[str]:
    """More than two ranks share two cores, however many the machine has."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    return ["taskset", "-c", cores, *command] if ranks > 2 else list(command)
