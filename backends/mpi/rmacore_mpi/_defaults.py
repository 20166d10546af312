"""Settings that rmacore gives the MPI library, unless the user or the site has chosen them."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path


def for_open_mpi_launcher(program: str, size: int, arguments: Sequence[str]) -> dict[str, str]:
    """Variables, and not arguments, so that the user's own launcher ``arguments`` win."""
    defaults = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # Only when it is needed, since it turns binding off. Open MPI 5 and 4 spell it differently.
    if size > _slots(arguments):
        defaults["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
        defaults["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    return _not_chosen(defaults, Path(program).resolve())


def _slots(arguments: Sequence[str]) -> float:
    """How many ranks Open MPI would start. A host file or a batch system is trusted to suffice."""
    for flag, value in itertools.pairwise(arguments):
        if flag.lstrip("-") in ("H", "host", "hosts"):
            counts = (host.partition(":")[2] for host in value.split(","))
            return sum(int(count) if count.isdecimal() else 1 for count in counts)
        if flag.lstrip("-") in ("hostfile", "machinefile"):
            return math.inf
    if (tasks := os.environ.get("SLURM_NTASKS", "")).isdecimal():
        return int(tasks)
    if os.environ.keys() & {"SLURM_JOB_ID", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE"}:
        return math.inf
    folders = (
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology") for cpu in os.sched_getaffinity(0)
    )
    return len({file.read_text() for each in folders for file in each.glob("thread_siblings")})


def for_rank() -> dict[str, str]:
    """What the libraries read when they start. Call it once one has been loaded."""
    defaults = {
        # Open MPI otherwise prints its choice of component at every new window.
        "OMPI_MCA_osc_ucx_verbose": "-1",
        # Over TCP, MPICH otherwise stops reading from a peer that is 64 messages ahead.
        "FI_TCP_MAX_SAVED": str(1 << 20),
    }
    on_this_host = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    if on_this_host.isdecimal() and int(on_this_host) > (os.cpu_count() or 1):
        # A blocking call otherwise spins through the time slice that its peer needs.
        defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
    if on_this_host == os.environ.get("OMPI_COMM_WORLD_SIZE"):
        # On one host, Open MPI would spend a second looking for networks that it will not use.
        defaults["OMPI_MCA_btl"] = "^ofi,openib,uct,usnic"
    library = re.search(r"/\S*/libmpi\.so", Path("/proc/self/maps").read_text())
    return _not_chosen(defaults, Path(library[0] if library else "/"))


def _not_chosen(defaults: dict[str, str], installed_file: Path) -> dict[str, str]:
    """A variable would beat Open MPI's files, so those that they set are left out too."""
    home, prefix = Path(os.path.expanduser("~")), installed_file.parent.parent
    folders = [
        home / ".openmpi",
        home / ".prte",
        Path(os.environ.get("OPAL_PREFIX", prefix), "etc"),
    ]
    if installed_file.is_relative_to("/usr"):
        folders.append(Path("/etc/openmpi"))
    in_files = set()
    for file in (file for folder in folders for file in folder.glob("*mca-params*.conf")):
        with contextlib.suppress(OSError):
            in_files.update(re.findall(r"(?m)^\s*(\w+)\s*=", file.read_text(errors="replace")))
    return {
        name: value
        for name, value in defaults.items()
        if name not in os.environ and name.partition("_MCA_")[2] not in in_files
    }
