"""Chooses the mpiexec that belongs to mpi4py's library, and its arguments."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import sys

from rmacore.api import BackendUnavailable, Job
from rmacore_mpi import _defaults, _library


def launch(job: Job, launcher: str | None) -> None:
    """Runs the job under ``launcher``, or else under the library's own mpiexec."""
    vendor = _library.vendor()
    program = _find(vendor) if launcher is None else shutil.which(launcher)
    if program is None:
        raise BackendUnavailable(f"the option launcher={launcher!r} names no program")
    # Inside a step of Slurm, mpiexec starts another, which would wait for this one's cores.
    environment = {"SLURM_OVERLAP": "1"} if "SLURM_STEP_ID" in os.environ else {}
    if vendor == "Open MPI":
        environment |= _defaults.for_open_mpi_launcher(program, job.size, job.launcher_args)
    job.run_launcher([program, "-n", str(job.size), *job.launcher_args], environment)


def _find(vendor: str) -> str:
    # mpi4py too looks in Python's own prefix first.
    folders = [os.path.join(sys.prefix, "bin"), *os.get_exec_path()]
    foreign = None
    # Debian lets the two libraries stand side by side, under these names.
    names = ["mpiexec", "mpiexec.openmpi" if vendor == "Open MPI" else "mpiexec.mpich"]
    for folder, name in itertools.product(dict.fromkeys(folders), names):
        if program := shutil.which(name, path=folder):
            if _is_open_mpi(program) == (vendor == "Open MPI"):
                return program
            foreign = foreign or program
    found = f"{foreign} belongs to another MPI" if foreign else "there is no mpiexec on PATH"
    raise BackendUnavailable(
        f"mpi4py loads {vendor}, but {found}: put that library's mpiexec on PATH, "
        "or name it in the option 'launcher'"
    )


def _is_open_mpi(program: str) -> bool:
    answer = subprocess.run(
        [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    return any(name in answer.stdout + answer.stderr for name in (b"Open MPI", b"OpenRTE"))
