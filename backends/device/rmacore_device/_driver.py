"""The CUDA driver, through ``cuda.bindings``, which returns errors instead of raising them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from rmacore import api

__all__ = ["LEGACY_STREAM", "DriverError", "attribute", "call", "cu", "failure", "finished"]

LEGACY_STREAM = 1
"""The default stream, as the driver, DLPack and the CUDA array interface all accept it."""


class DriverError(api.RmaError):
    """A driver call failed."""


def call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    """Calls the driver and returns its first output. Raises ``MemoryError`` or ``DriverError``."""
    outcome = function(*args)
    if outcome[0]:
        raise failure(function, outcome[0])
    return outcome[1] if len(outcome) > 1 else None


def finished(query: Callable[[Any], tuple[Any, ...]], handle: object) -> bool:
    """The answer of ``cuStreamQuery`` or ``cuEventQuery``."""
    (result,) = query(handle)
    if result and result != cu.CUresult.CUDA_ERROR_NOT_READY:
        raise failure(query, result)
    return not result


def attribute(device: object, name: str) -> int:
    """The device's ``CU_DEVICE_ATTRIBUTE_`` of that name."""
    code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, code, device))


def failure(function: Callable[..., object], result: Any) -> Exception:
    kind = MemoryError if result == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
    return kind(f"{function.__name__} failed with {result.name}")
