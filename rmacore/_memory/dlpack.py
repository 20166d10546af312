"""Reads and makes DLPack capsules. NumPy's own take neither GPU memory nor bfloat16."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np

_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPY = 1, 2
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_CODES_BEYOND_NUMPY = {"bfloat16": 4} | {
    name: code for code, name in _BYTE_TYPES.items() if name != "bool"
}

# Prototypes of our own: those of ``ctypes.pythonapi`` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class Tensor(NamedTuple):
    """What a producer exported. The memory is valid for as long as ``capsule`` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes; ``None`` is row-major order."""
    dtype: np.dtype[Any]
    writable: bool | None
    """``None`` before DLPack 1.0, which could not say."""
    on_device: bool
    capsule: object


def read(producer: Any) -> Tensor:
    """The producer's own memory. Raises ``BufferError`` if it cannot be had without a copy."""
    try:
        device = int(producer.__dlpack_device__()[0])
        if device not in (_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED):
            raise BufferError(f"it is on DLPack device type {device}, not in host or CUDA memory")
        on_device = device in (_CUDA, _CUDA_MANAGED)
        with _on_its_gpu(producer) if on_device else contextlib.nullcontext():
            capsule = _export(producer, on_device)
    except (RuntimeError, ValueError) as error:
        raise BufferError(str(error)) from error
    # The capsule is never marked as consumed, so its own destructor releases the tensor.
    name = _capsule_name(capsule)
    writable = None
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
        if managed.major != 1:
            raise BufferError(f"it exports DLPack {managed.major}, and version 1 was asked for")
        if managed.flags & _IS_COPY:
            raise BufferError("it exports a copy of its memory")
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY
    elif name == b"dltensor":
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, name))
    else:
        raise BufferError(f"it exports a capsule named {name!r}, not a fresh DLPack tensor")
    dtype = _dtype(tensor.code, tensor.bits, tensor.lanes)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = None
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    return Tensor(address, shape, strides, dtype, writable, on_device, capsule)


def export(array: Any, options: dict[str, Any]) -> object:
    """The array's capsule. One of a type of ``ml_dtypes`` is made as integers, and relabelled."""
    if (code := _CODES_BEYOND_NUMPY.get(array.dtype.name)) is None:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.dtype.itemsize}").__dlpack__(**options)
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        address += _DLManagedTensorVersioned.tensor.offset
    _DLTensor.from_address(address).code = code
    return capsule


def _on_its_gpu(producer: Any) -> Any:
    """PyTorch exports a tensor only while that tensor's GPU is the thread's current one."""
    torch = sys.modules.get("torch")
    if torch and isinstance(producer, torch.Tensor):
        return torch.cuda.device(producer.device.index)
    return contextlib.nullcontext()


def _export(producer: Any, on_device: bool) -> object:
    # Stream -1 asks for no ordering: the backend knows which stream the transfer will run on.
    ordering = {"stream": -1} if on_device else {}
    try:
        return producer.__dlpack__(max_version=(1, 1), copy=False, **ordering)
    except TypeError:
        return producer.__dlpack__(**ordering)


def _dtype(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    name = None
    if lanes == 1 and code in _SIZED_TYPES and bits % 8 == 0:
        name = f"{_SIZED_TYPES[code]}{bits}"
    elif lanes == 1 and bits == 8:
        name = _BYTE_TYPES.get(code)
    if name and name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (it gives NumPy the name)
    if name not in np.sctypeDict:
        raise BufferError(f"no NumPy dtype has DLPack type code {code}, {lanes} x {bits} bits")
    return np.dtype(name)
