"""What environment variables say about this process, and which of them a new job gets."""

import math
import numbers
import operator
import os
from collections.abc import Mapping
from typing import NamedTuple

MOST_RANKS = 4096

# The id of the process that is the MPI rank. Its children inherit the launcher's variables too.
_MPI_OWNER = "RMACORE_MPI_OWNER"

# What a launcher gives its ranks, as opposed to the settings that users give a launcher.
_MPI_IDENTITY = (
    _MPI_OWNER,
    "PMI_",
    "PMIX_RANK",
    "PMIX_NAMESPACE",
    "PMIX_SERVER_",
    "OMPI_COMM_WORLD_",
    "OMPI_UNIVERSE_SIZE",
    "OMPI_MCA_ess",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "HYDI_CONTROL_FD",
    "SLURM_STEP",
)

# Slurm numbers its batch, extern and interactive steps from here. They are not parallel tasks.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


class MpiPlace(NamedTuple):
    """This process's place in an MPI job, as far as the launcher tells."""

    rank: int
    size: int | None


def mpi_place() -> MpiPlace | None:
    """None unless ``mpiexec`` or ``srun`` started this process."""
    if _number(_MPI_OWNER) not in (None, os.getpid()):
        return None
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    in_step = "SLURM_STEP_NUM_TASKS" in os.environ if step is None else step < _SLURM_SPECIAL_STEPS
    slurm_size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if in_step else None
    for rank, size in (
        (_number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_SIZE")),
        (_number("PMI_RANK", "PMI_ID"), _number("PMI_SIZE")),
        (_number("PMIX_RANK"), slurm_size),
        (_number("SLURM_PROCID") if in_step else None, slurm_size),
    ):
        if rank is not None:
            return MpiPlace(rank, size)
    return None


def claim_mpi_place() -> None:
    """Keeps this process's children from taking its place in the MPI job for their own."""
    os.environ[_MPI_OWNER] = str(os.getpid())


def torchrun_size() -> int | None:
    """The number of workers, if ``torchrun`` started this process."""
    return _number("WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in os.environ else None


def job_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The environment of a new job: this one's, without its place in an outer job."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_MPI_IDENTITY)}
    return {**kept, **extra}


def resolve_timeout(timeout: float | None) -> float:
    """The argument, else ``RMACORE_TIMEOUT``, else no limit."""
    source = "timeout"
    if timeout is None:
        source = "RMACORE_TIMEOUT"
        text = os.environ.get(source) or "inf"
        try:
            timeout = float(text)
        except ValueError:
            raise ValueError(f"{source} must be a number of seconds, not {text!r}") from None
    if not _is_real(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if math.isnan(timeout) or timeout < 0:
        raise ValueError(f"{source} must be 0 or more seconds, not {timeout!r}")
    return float(timeout)


def checked_integer(name: str, value: int, least: int, most: int) -> int:
    """``value`` as an ``int``, if it is an integer in range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _number(*names: str) -> int | None:
    for name in names:
        if (text := os.environ.get(name, "")).isdecimal():
            return int(text)
    return None
