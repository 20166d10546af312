"""The application's own streams and arrays."""

from __future__ import annotations

from typing import Any

from rmacore import api
from rmacore_device import _cupy
from rmacore_device._driver import LEGACY_STREAM, DriverError, call, cu, finished
from rmacore_device._gpu import Gpu
from rmacore_device._heap import Piece
from rmacore_device._segments import PeerAddresses


def current_stream() -> int:
    """The handle of CuPy's current stream."""
    return _cupy.current_stream() or LEGACY_STREAM


def stream_handle(stream: Any) -> int:
    """The handle of a stream of CuPy, PyTorch or anything with ``__cuda_stream__``."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", None)
    # Refuse a bare number: a wrong one would crash the driver.
    if not isinstance(handle, int):
        raise TypeError(
            f"stream must come from team.stream(), or be a CUDA stream of CuPy, PyTorch or another "
            f"library with __cuda_stream__, not {type(stream).__name__}"
        )
    handle = handle or LEGACY_STREAM
    if call(cu.cuStreamIsCapturing, handle):
        raise ValueError(
            "the stream is capturing a CUDA graph, whose replays would wait for counts long past"
        )
    return handle


def follow(gpu: Gpu, producer: int, stream: int) -> None:
    """Orders a stream after what is now on another."""
    # Skip the event for an idle stream: it could get stuck behind a wait in a shared queue.
    if producer != stream and not finished(cu.cuStreamQuery, producer):
        gpu.order(producer, stream)


def foreign_array(local: api.Local) -> Any:
    """The GPU array behind these bytes, unless it is ours or CuPy's; else None."""
    array = getattr(local.owner, "source", local.owner)
    if not local.on_device or isinstance(array, PeerAddresses | Piece) or _cupy.is_array(array):
        return None
    return array


def follow_producer(gpu: Gpu, array: Any, stream: int) -> None:
    """Orders a stream after the work that makes another library's array."""
    # DLPack comes first, because PyTorch's array interface names no stream.
    if hasattr(array, "__dlpack__"):
        array.__dlpack__(stream=stream)
    elif producer := getattr(array, "__cuda_array_interface__", {}).get("stream"):
        follow(gpu, producer, stream)


def check_reachable(gpu: Gpu, local: api.Local) -> None:
    """Refuses memory of another GPU. A kernel that touched it would ruin the context."""
    if not local.on_device or not local.nbytes or isinstance(local.owner, PeerAddresses | Piece):
        return
    address = local.address + local.form.low
    if gpu.viewed and any(address in part for each in [*gpu.viewed.values()] for part in each):
        return
    attributes = cu.CUpointer_attribute
    try:
        ordinal = call(
            cu.cuPointerGetAttribute, attributes.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
    except DriverError:
        raise ValueError(
            f"the array's address {address:#x} is not memory that CUDA knows"
        ) from None
    if ordinal != gpu.ordinal and not call(
        cu.cuPointerGetAttribute, attributes.CU_POINTER_ATTRIBUTE_IS_MANAGED, address
    ):
        raise ValueError(f"the array is on GPU {ordinal}, but this rank uses GPU {gpu.ordinal}")
