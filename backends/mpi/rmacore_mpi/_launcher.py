"""Chooses the mpiexec that belongs to mpi4py's library, and its arguments."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

from rmacore.api import BackendUnavailable, Job
from rmacore_mpi import _library

# As variables, so that the user's own launcher arguments and environment win.
_OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # A rank bound to one core would share it with its streams.
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # The same two, as Open MPI 4 spells them.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}


def launch(job: Job, launcher: str | None) -> None:
    """Runs the job under ``launcher``, or else under the library's own mpiexec."""
    vendor = _library.vendor()
    program = _find(vendor) if launcher is None else shutil.which(launcher)
    if program is None:
        raise BackendUnavailable(f"the option launcher={launcher!r} names no program")
    defaults = _OPEN_MPI_DEFAULTS if vendor == "Open MPI" else {}
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    job.run_launcher([program, "-n", str(job.size), *job.launcher_args], environment)


def _find(vendor: str) -> str:
    # mpi4py too looks in Python's own prefix first.
    folders = [os.path.join(sys.prefix, "bin"), *os.get_exec_path()]
    foreign = None
    for folder in dict.fromkeys(folders):
        if program := shutil.which("mpiexec", path=folder):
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
