"""Whether the backend can run, which GPU a rank takes, and whether the team's GPUs fit together."""

from __future__ import annotations

import importlib
import logging
import operator
import secrets
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rmacore import api

_INSTALL = 'run pip install ".[cuda]" in a clone of rmacore, or ".[cuda12]" for CUDA 12'
# The kernels use __grid_constant__, __nanosleep and system-scope loads and stores.
_OLDEST_ARCHITECTURE = 70
_OLDEST_DRIVER = 12000
_WAITS = ("auto", "kernel", "memop")

CAPABILITIES = api.Capabilities(async_progress=True, detects_peer_failure=True, host_memory=False)
OPTIONS = {
    "gpu": "the GPU's number, or a list that the ranks take in turn (default: the current one)",
    "waits": "how streams wait with no deadline: auto, kernel, or memop for values too",
}


_has_warned = False


class GpuInfo(NamedTuple):
    """A rank's GPU, as its peers can identify it: ordinals differ between processes."""

    uuid: bytes
    bus: bytes
    has_mps: bool


class Reach(NamedTuple):
    """What a rank knows of its peers' GPUs."""

    sees_all: bool
    has_atomics: bool


def unavailable(cause: str) -> api.BackendUnavailable:
    return api.BackendUnavailable(
        f"the device backend cannot run: {cause}. The same stream code runs on the shm backend, "
        "with NumPy arrays"
    )


def count_gpus() -> int:
    """Raises ``BackendUnavailable``, naming all that is missing, unless there is one to use."""
    missing = []
    count = 0
    try:
        count = _ask_driver()
    except ImportError:
        missing.append(f"the package cuda-bindings is missing ({_INSTALL})")
    except _Missing as error:
        missing.append(str(error))
    try:
        importlib.import_module("rmacore_device._cupy")
    except ImportError as error:
        problem = "is missing" if error.name == "cupy" else f"does not load: {error}"
        missing.append(f"CuPy {problem} ({_INSTALL})")
    if missing:
        raise unavailable("; ".join(missing))
    return count


class _Missing(Exception):
    pass


def _ask_driver() -> int:
    from rmacore_device import _compile
    from rmacore_device._driver import call, cu

    try:
        (result,) = cu.cuInit(0)
    except RuntimeError:
        raise _Missing("no NVIDIA driver was found (libcuda.so.1; install one)") from None
    if result and result != cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise _Missing(f"the NVIDIA driver does not start ({result.name}; try nvidia-smi)")
    if result or not (count := int(call(cu.cuDeviceGetCount))):
        raise _Missing("the NVIDIA driver sees no GPU (check nvidia-smi and CUDA_VISIBLE_DEVICES)")
    if (version := call(cu.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise _Missing(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10} (install one "
            "for CUDA 12 or later)"
        )
    try:
        needed = max(_compile.version()[0], cu.CUDA_VERSION // 1000)
    except RuntimeError:
        raise _Missing(f"NVRTC, the package nvidia-cuda-nvrtc, is missing ({_INSTALL})") from None
    if version // 1000 < needed:
        raise _Missing(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and the "
            f'packages for CUDA {needed} (in a new environment, run pip install ".[cuda12]")'
        )
    return count


def choose_gpu(option: Any, rank: int, count: int) -> int:
    """The ordinal that the ``gpu`` option gives this rank; by default, the GPUs in turn."""
    if option is None:
        return rank % count
    try:
        listed = [operator.index(each) for each in option] if _is_list(option) else None
        ordinals = listed if listed is not None else [operator.index(option)]
    except TypeError:
        raise TypeError(f"option gpu must be a number or a list of them, not {option!r}") from None
    if not ordinals or not all(0 <= ordinal < count for ordinal in ordinals):
        raise ValueError(f"option gpu is {option!r}, but this process sees GPUs 0 to {count - 1}")
    return ordinals[rank % len(ordinals)]


def _is_list(option: object) -> bool:
    return isinstance(option, list | tuple | range)


def choose_waits(option: object) -> str:
    if option not in _WAITS:
        raise ValueError(f"option waits must be one of {', '.join(_WAITS)}, not {option!r}")
    return str(option)


def named(request: api.Request, error: Exception | None = None) -> api.Request:
    """The request with a name, a rank and a size, agreed through MPI if it has none.

    One rank's ``error`` is raised on all.
    """
    if request.name is not None:
        return request
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as cause:
        raise unavailable(
            f"under an MPI launcher it needs mpi4py and an MPI library ({cause}); install them, or "
            "start the program with rmacore run"
        ) from cause
    comm = MPI.COMM_WORLD if request.comm is None else request.comm
    # Containers may share a host name, or a kernel, and still not see each other.
    with open("/proc/sys/kernel/random/boot_id") as boot:
        here = socket.gethostname(), boot.read()
    nodes, names, errors = zip(*comm.allgather((here, secrets.token_hex(16), error)), strict=True)
    if first := next(filter(None, errors), None):
        raise first
    if len(set(nodes)) > 1:
        hosts = ", ".join(sorted(host for host, _ in set(nodes)))
        raise api.BackendUnavailable(
            f"the device backend shares GPU memory within one node, but the ranks are on {hosts}. "
            "Give it a communicator of one node, from comm.Split_type(MPI.COMM_TYPE_SHARED)"
        )
    return replace(request, name=names[0], rank=comm.Get_rank(), size=comm.Get_size(), comm=None)


def check_architecture(ordinal: int) -> None:
    from rmacore_device import _compile, _gpu
    from rmacore_device._driver import call, cu

    architecture = _gpu.architecture(call(cu.cuDeviceGet, ordinal))
    if architecture < _OLDEST_ARCHITECTURE or architecture not in _compile.architectures():
        known = ", ".join(f"sm_{each}" for each in _compile.architectures())
        raise unavailable(f"GPU {ordinal} is sm_{architecture}, and NVRTC compiles for {known}")


def describe_gpu(device: object) -> GpuInfo:
    from rmacore_device._driver import DriverError, attribute, call, cu

    uuid = bytes(call(cu.cuDeviceGetUuid, device).bytes)
    bus = bytes(call(cu.cuDeviceGetPCIBusId, 32, device)).split(b"\0")[0]
    try:
        has_mps = bool(attribute(device, "MPS_ENABLED"))
    except DriverError:  # The first drivers for CUDA 12 cannot say.
        has_mps = False
    return GpuInfo(uuid, bus, has_mps)


def warn_if_shared(rank: int, gpus: Sequence[GpuInfo]) -> None:
    """Says, once, that ranks will take turns on a GPU. Their results are the same."""
    global _has_warned
    uuids = [info.uuid for info in gpus if not info.has_mps]
    if rank == 0 and len(set(uuids)) < len(uuids) and not _has_warned:
        _has_warned = True
        logging.getLogger("rmacore.device").warning(
            "rmacore: ranks share a GPU without MPS, so each hand-over can cost a time slice"
        )


def check_peers(device: object, rank: int, gpus: Sequence[GpuInfo]) -> Reach:
    """Refuses a peer's GPU that this one can see, and cannot reach."""
    from rmacore_device._driver import DriverError, call, cu

    sees_all = has_atomics = True
    for peer, info in enumerate(gpus):
        if info.uuid == gpus[rank].uuid:
            continue
        try:
            other = call(cu.cuDeviceGetByPCIBusId, info.bus)
        except DriverError:
            # CUDA_VISIBLE_DEVICES hides it. Its memory may still open, but nothing can be asked.
            sees_all = has_atomics = False
            continue
        if not call(cu.cuDeviceCanAccessPeer, device, other):
            raise unavailable(
                f"the GPU of rank {rank} ({gpus[rank].bus.decode()}) has no peer access to that "
                f"of rank {peer} ({info.bus.decode()}); choose GPUs that have, by the option gpu "
                "(nvidia-smi topo -p2p r lists them)"
            )
        native = cu.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        has_atomics &= bool(call(cu.cuDeviceGetP2PAttribute, native, device, other))
    return Reach(sees_all, has_atomics)
