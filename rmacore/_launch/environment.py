"""What environment variables say about this process, and which of them a new job gets."""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# Holds the place that rmacore's own launcher gave to a script's rank.
PLACEMENT = "RMACORE_PLACEMENT"
# Children inherit a launcher's variables. This names the process that they were meant for.
_CLAIM = "RMACORE_CLAIM"
# The claim that this process's own has replaced.
_inherited: list[str] = []


class Launcher(NamedTuple):
    """The variables by which a launcher tells a process its rank and the job's size."""

    name: str
    rank: str
    size: str = ""
    job: tuple[str, ...] = ()
    """Further variables that tell one of its jobs from another."""
    starts_mpi: bool = True


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_SRUN = Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", _SLURM_STEP)
TORCHRUN = Launcher(
    "torchrun", "RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID", "MASTER_PORT"), starts_mpi=False
)
# One launcher often runs inside another, and its processes get the variables of both.
# The likelier inner one comes first.
_LAUNCHERS = (
    TORCHRUN,
    Launcher("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    Launcher("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    Launcher("PMI", "PMI_RANK", "PMI_SIZE", ("PMI_FD", "PMI_JOBID", "MPI_LOCALNRANKS")),
    Launcher("PMI", "PMI_ID", "PMI_SIZE", ("PMI_PORT",)),
    Launcher("PMIx", "PMIX_RANK", job=("PMIX_NAMESPACE",)),
    Launcher("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_JOB_ID",)),
    Launcher("PALS", "PALS_RANKID", job=("PALS_APID",)),
    Launcher("aprun", "ALPS_APP_PE", job=("ALPS_APP_ID",)),
    _SRUN,
    # Last, since scripts also set these two themselves, from the variables above.
    Launcher("a launcher that sets WORLD_SIZE", "RANK", "WORLD_SIZE", starts_mpi=False),
)

# What launchers give their ranks. Users' settings, such as PMI_TIME, have the same prefixes.
_IDENTITY = {
    *(_CLAIM, "PMIX_RANK", "PMIX_NAMESPACE", "OMPI_UNIVERSE_SIZE", "HYDI_CONTROL_FD"),
    *("PMI_RANK", "PMI_SIZE", "PMI_ID", "PMI_FD", "PMI_PORT", "PMI_JOBID", "PMI_SPAWNED"),
    *("PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", "PMI_UNIVERSE_SIZE", "PMI_CONTROL_PORT"),
    *("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
_IDENTITY_PREFIXES = ("PMIX_SERVER_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess", "SLURM_STEP")
_RANKS_ON_HOST = (
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    *("MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
)

# Slurm numbers its batch, extern and interactive steps from here. They are not parallel tasks.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


class LaunchedRank(NamedTuple):
    """This process's rank in the job of an outside launcher, as far as that tells."""

    launcher: Launcher
    rank: int
    size: int | None


def position() -> LaunchedRank | None:
    """None unless an outside launcher started this process as a rank."""
    taken = _taken_by_ancestors()
    for found in _positions(os.environ):
        launcher = found.launcher
        if _fingerprint(launcher, os.environ) in taken and not _has_new_pmi_socket(launcher):
            continue
        if launcher is TORCHRUN and found.size == 1:
            taken |= _fingerprints_of_slurm(os.environ)
        # `srun -n1` only runs a command on a node, where `mpiexec -n 1` asks for MPI.
        elif found.size != 1 or (launcher.starts_mpi and not _is_from_slurm(launcher, os.environ)):
            return found
    return None


def position_in_new_job() -> LaunchedRank | None:
    """The position that the launcher of a new job gave, be it the only task of ``srun``."""
    taken = _taken_by_ancestors()
    fresh = (p for p in _positions(os.environ) if _fingerprint(p.launcher, os.environ) not in taken)
    return next(fresh, None)


def claim_position() -> None:
    """Keeps this process's children from taking its rank for their own."""
    global _inherited
    _inherited = _inherited_claim()
    os.environ[_CLAIM] = f"{os.getpid()} {_claim(os.environ)}"


def job_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The environment of a new job: this one's, without its place in an outer job."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in _IDENTITY and not name.startswith(_IDENTITY_PREFIXES)
    }
    return {**kept, _CLAIM: f"0 {_claim(kept)}", PLACEMENT: "", **extra}


def ranks_on_this_host() -> int | None:
    """How many an MPI launcher has started here, if it tells."""
    return _number(os.environ, *_RANKS_ON_HOST)


def _positions(variables: Mapping[str, str]) -> Iterator[LaunchedRank]:
    for launcher in _LAUNCHERS:
        rank, size = _number(variables, launcher.rank), _number(variables, launcher.size)
        if launcher is TORCHRUN:
            rank = rank or 0 if "TORCHELASTIC_RUN_ID" in variables else None
        if _is_from_slurm(launcher, variables):
            size = size or _number(variables, _SRUN.size, "SLURM_NTASKS")
        elif launcher is _SRUN:
            continue
        if rank is not None and (size or launcher.starts_mpi):
            yield LaunchedRank(launcher, rank, size)


def _is_from_slurm(launcher: Launcher, variables: Mapping[str, str]) -> bool:
    """Whether a step of ``srun`` set the launcher's variables, as it does those of PMI and PMIx."""
    step = _number(variables, "SLURM_STEP_ID", "SLURM_STEPID")
    if not (_SRUN.size in variables if step is None else step < _SLURM_SPECIAL_STEPS):
        return False
    if launcher.name == "PMI":
        return "MPI_LOCALNRANKS" not in variables
    return launcher is _SRUN or (
        launcher.name == "PMIx" and "OMPI_COMM_WORLD_RANK" not in variables
    )


def _fingerprint(launcher: Launcher, variables: Mapping[str, str]) -> str:
    values = [variables.get(name) for name in (launcher.rank, launcher.size, *launcher.job)]
    return f"{zlib.crc32(ascii((launcher.rank, values)).encode()):x}"


def _fingerprints_of_slurm(variables: Mapping[str, str]) -> set[str]:
    return {_fingerprint(each, variables) for each in _LAUNCHERS if _is_from_slurm(each, variables)}


def _claim(variables: Mapping[str, str]) -> str:
    """This process's PMI socket, and the fingerprint of each position in ``variables``."""
    prints = (_fingerprint(found.launcher, variables) for found in _positions(variables))
    return " ".join([_pmi_socket(), *prints])


def _inherited_claim() -> list[str]:
    owner, _, claim = os.environ.get(_CLAIM, "").partition(" ")
    return _inherited if owner == str(os.getpid()) else claim.split()


def _taken_by_ancestors() -> set[str]:
    """The fingerprints of the positions that are another process's."""
    taken = set(_inherited_claim()[1:])
    return taken | _fingerprints_of_slurm(os.environ) if _is_in_slurm_shell() else taken


def _is_in_slurm_shell() -> bool:
    """Whether this was typed into ``srun --pty bash``, which gives each command a process group."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with contextlib.suppress(KeyError, ValueError, OSError):
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    return True


def _has_new_pmi_socket(launcher: Launcher) -> bool:
    """MPICH's mpiexec names no job, so an inner one may set the very values of an outer one."""
    inner = launcher.name == "PMI" and not _is_from_slurm(launcher, os.environ)
    return inner and _pmi_socket() not in ("-", *_inherited_claim()[:1])


def _pmi_socket() -> str:
    """The inode of the socket to the launcher, if this process has inherited one."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        status = os.fstat(descriptor)
        if stat.S_ISSOCK(status.st_mode) and os.get_inheritable(descriptor):
            return str(status.st_ino)
    return "-"


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    for name in names:
        if (text := variables.get(name, "")).isdecimal():
            return int(text)
    return None
