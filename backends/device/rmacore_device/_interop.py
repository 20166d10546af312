"""The application's own streams and arrays."""

from __future__ import annotations

import sys
from typing import Any

from rmacore import api
from rmacore.toolkit._common import Refusal
from rmacore_device import _cupy
from rmacore_device._driver import LEGACY_STREAM, call, cu, failure, finished
from rmacore_device._gpu import Gpu
from rmacore_device._heap import Piece
from rmacore_device._segments import PeerAddresses

PER_THREAD_STREAM = 2
"""CUDA's per-thread default stream: the one handle names another stream in each thread."""
_OURS = (PeerAddresses, Piece)
_ORDINAL = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_IS_MANAGED = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED


class Capturing(Refusal, ValueError):
    """A call would have been captured into a CUDA graph."""


def _torch() -> Any:
    """PyTorch, if the application has begun to use CUDA through it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return sys.modules["torch"] if cuda and cuda.is_initialized() else None


def chosen_gpu() -> int | None:
    """The GPU that the application has made this thread's current one, if any."""
    if int(call(cu.cuCtxGetCurrent)):
        return _cupy.current_device()
    # PyTorch may put off making a context until it needs one.
    return int(torch.cuda.current_device()) if (torch := _torch()) else None


def current_streams(gpu: Gpu) -> list[int]:
    """CuPy's current stream, and PyTorch's if that is another. Neither may be capturing."""
    streams = [_cupy.current_stream() or LEGACY_STREAM]
    if torch := _torch():
        theirs = torch.cuda.current_stream(gpu.ordinal).cuda_stream or LEGACY_STREAM
        streams += [theirs] * (theirs != streams[0])
    for stream in streams:
        refuse_capture(stream)
    return streams


def is_capturing(stream: int) -> bool:
    """Ask this first: a query of a capturing stream would ruin the capture."""
    result, status = cu.cuStreamIsCapturing(stream)
    if not result:
        return bool(status)
    # That is the default stream's answer while a stream that it waits for is capturing.
    if result == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    raise failure(cu.cuStreamIsCapturing, result)


def refuse_capture(stream: int) -> None:
    if is_capturing(stream):
        raise Capturing(
            "the stream, or the current one, is capturing a CUDA graph, whose replays would wait "
            "for counts long past: call rmacore between graphs"
        )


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
    return handle or LEGACY_STREAM


def follow(gpu: Gpu, producer: int, stream: int) -> bool:
    """Orders a stream after what is now on another. False if there was no need."""
    # Skip the event for an idle stream: it could get stuck behind a wait in a shared queue.
    if producer == stream or finished(cu.cuStreamQuery, producer):
        return False
    gpu.order(producer, stream)
    return True


def foreign_array(local: api.Local) -> Any:
    """The GPU array behind these bytes, unless the current streams stand for its producer."""
    array = getattr(local.owner, "source", local.owner)
    if not local.on_device or isinstance(array, _OURS) or _cupy.is_array(array):
        return None
    return None if (torch := _torch()) and isinstance(array, torch.Tensor) else array


def follow_producer(gpu: Gpu, array: Any, stream: int) -> None:
    """Orders a stream after the work that makes another library's array."""
    # DLPack comes first, because an array interface may name no stream.
    if hasattr(array, "__dlpack__"):
        # PyTorch, which a wrapper may ask, refuses the per-thread stream. It follows the default.
        array.__dlpack__(stream=LEGACY_STREAM if stream == PER_THREAD_STREAM else stream)
    elif producer := getattr(array, "__cuda_array_interface__", {}).get("stream"):
        follow(gpu, producer, stream)


def check_reachable(gpu: Gpu, local: api.Local) -> None:
    """Refuses memory of another GPU. A kernel that touched it would ruin the context."""
    if not local.on_device or not local.nbytes or isinstance(local.owner, _OURS):
        return
    address = local.address + local.form.low
    result, ordinal = cu.cuPointerGetAttribute(_ORDINAL, address)
    if not result and ordinal == gpu.ordinal:
        return
    if any(address in part for parts in list(gpu.viewed.values()) for part in parts):
        return
    if result:
        raise ValueError(f"the array's address {address:#x} is not memory that CUDA knows")
    if not call(cu.cuPointerGetAttribute, _IS_MANAGED, address):
        raise ValueError(f"the array is on GPU {ordinal}, but this rank uses GPU {gpu.ordinal}")
