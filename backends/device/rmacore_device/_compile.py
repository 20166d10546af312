"""Compiles the kernels with NVRTC, which needs no GPU, and keeps the result between jobs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from rmacore import api

_FILES = ("_primitives.cuh", "_copy.cuh", "_reduce.cuh", "_cast.cuh", "_words.cuh", "_fetch.cuh")


def kernel_source() -> str:
    """The one module of kernels."""
    package = resources.files("rmacore_device")
    return "".join(f'#line 1 "{name}"\n{(package / name).read_text()}' for name in _FILES)


def version() -> list[int]:
    """NVRTC's major and minor version."""
    return list(_checked(nvrtc.nvrtcVersion()))


def architectures() -> list[int]:
    """The compute capabilities that NVRTC can compile for, such as 90."""
    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


def compile_cubin(source: str, architecture: int) -> bytes:
    """Machine code, not PTX: the driver then needs no compiler as new as NVRTC."""
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"rmacore.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if result:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise api.BackendUnavailable(
                f"NVRTC could not compile for sm_{architecture} ({result.name}):\n"
                + log.rstrip(b"\0").decode(errors="replace")
            )
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def kernels(architecture: int) -> bytes:
    """The kernels' machine code, from the user's cache if an intact copy is there."""
    source = kernel_source()
    key = hashlib.sha256(f"{version()} {source}".encode()).hexdigest()[:32]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rmacore")
    path = folder / f"kernels-sm_{architecture}-{key}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin = compile_cubin(source, architecture)
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(draft.name, path)
    return cubin


def _checked(outcome: tuple[Any, ...]) -> Any:
    result, *values = outcome
    if result:
        raise api.BackendUnavailable(f"NVRTC failed with {result.name}")
    return values[0] if len(values) == 1 else values
