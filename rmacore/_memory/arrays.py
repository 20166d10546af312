"""Finds where an object keeps its elements, whichever array protocol it speaks."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import RmaError
from rmacore._memory import dlpack
from rmacore._memory.watch import MemoryWatch, watch_of
from rmacore._native import core

# Bits of ``ndarray.flags.num``.
_WRITEABLE, _WARN_ON_WRITE = 1 << 10, 1 << 31


_TENSOR_CLASSES = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter")}
# By PyTorch's layout and dtype, as far as DLPack has shown them.
_tensor_dtypes: dict[tuple[object, object], np.dtype[Any]] = {}


class Held(NamedTuple):
    """The owner of an array that is not NumPy's: the object given, and what it exported."""

    source: Any
    keepalive: Any
    watch: MemoryWatch | None = None
    """Set if holding those two does not keep the memory where it is."""


class Array(NamedTuple):
    """Strided elements. ``address`` is the first one's, and is valid while ``owner`` is held."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool
    on_device: bool
    owner: Any


def describe(obj: Any) -> Array | None:
    """The object's own memory, never a copy; ``None`` for a scalar, a list or anything else.

    Raises ``TypeError`` for an array whose bytes are not its values, or cannot be reached.
    """
    if array := describe_plain(obj):
        return array
    if type(obj) is getattr(sys.modules.get("cupy"), "ndarray", None):
        # Its interface says no more, and takes several times as long.
        dtype, owner = _plain(obj.dtype), Held(obj, None)
        return Array(obj.data.ptr, obj.shape, obj.strides, dtype, True, True, owner)
    if isinstance(obj, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(obj, np.ma.MaskedArray):
            raise _masked(obj)
        return _from_ndarray(obj, obj)
    if isinstance(obj, np.generic | int | float | complex | str | list | tuple | type):
        return None
    if hasattr(obj, "_own_region"):  # A window, which exports DLPack only for other libraries.
        return None
    _refuse_lazy_tensor(obj)
    # DLPack cannot state every NumPy dtype or stride, so CuPy and its like go by their interface.
    if not hasattr(obj, "__dlpack__") or isinstance(getattr(obj, "dtype", None), np.dtype):
        array = _from_cuda_interface(obj)
        if array:
            return array
    if not hasattr(obj, "__dlpack__"):
        return _from_host_protocols(obj)
    try:
        return _from_dlpack(obj)
    except BufferError as error:
        array = _from_host_protocols(obj)
        if array is None:
            raise TypeError(f"cannot use this {type(obj).__name__} in place: {error}") from error
        return array


def has_plain_class(obj: Any) -> bool:
    """Whether it is of NumPy's or PyTorch's own class, and so one array with no shards."""
    kind = type(obj)
    return kind is np.ndarray or (kind.__module__, kind.__name__) in _TENSOR_CLASSES


def describe_plain(
    obj: Any, *, despite_grad: bool = False, find: Callable[[], Any] | None = None
) -> Array | None:
    """``describe`` for NumPy's arrays and ordinary CPU tensors, which is quick. Otherwise None.

    A tensor is watched as the one that ``find()`` gives, or else as itself.
    """
    if type(obj) is np.ndarray:
        return _from_ndarray(obj, obj)
    if not has_plain_class(obj) or (dtype := _tensor_dtypes.get((obj.layout, obj.dtype))) is None:
        return None
    is_lazy = obj.is_conj() or obj.is_neg() or (obj.requires_grad and not despite_grad)
    if is_lazy or not obj.is_cpu:
        return None
    try:
        watch = MemoryWatch(find or (lambda: obj))
    except (RuntimeError, BufferError):  # It only stands for others, or its memory is gone.
        return None
    address, shape, steps, _ = watch.place
    strides = tuple([step * dtype.itemsize for step in steps])
    return Array(address, tuple(shape), strides, dtype, True, False, Held(obj, None, watch))


def watching(array: Array, find: Callable[[], Any]) -> Array:
    """``array``, which describes a detached tensor, watched as the tensor that ``find()`` gives."""
    return array._replace(owner=array.owner._replace(watch=MemoryWatch(find)))


def pinned(owner: Any) -> Any:
    """An array's owner, which also keeps a tensor's memory through a ``tensor.data = new``.

    Raises ``RmaError`` if that memory has moved or been freed since it was described.
    """
    if type(owner) is not Held or owner.watch is None:
        return owner
    if (pin := owner.watch.pin()) is None:
        raise RmaError(
            f"the memory of this {type(owner.source).__name__} has moved or been freed since "
            "rmacore was given it: make the region or the call again"
        )
    return Held(owner.source, (owner.keepalive, pin), owner.watch)


def refuse_masks(values: Any) -> None:
    """Raises ``TypeError`` if nested sequences hold a masked array, whose mask NumPy would drop."""
    if "numpy.ma" not in sys.modules:
        return
    if isinstance(values, np.ma.MaskedArray):
        raise _masked(values)
    if is_sequence(values) and not set(map(type, values)) <= {int, float}:
        for item in values:
            refuse_masks(item)


def is_sequence(value: Any) -> bool:
    """Whether NumPy takes it for an axis, as it does a list."""
    return isinstance(value, Sequence) and not isinstance(
        value, str | bytes | bytearray | memoryview
    )


def on_host(values: Any) -> Any:
    """A host copy of an array of CuPy or PyTorch that is on a GPU. Anything else as it is."""
    if not hasattr(values, "__cuda_array_interface__"):
        return values
    if hasattr(values, "cpu"):
        return values.cpu().numpy()
    return values.get() if hasattr(values, "get") else values


def host_integers(values: Any, what: str, unit: str) -> NDArray[np.int64]:
    """One integer for each ``unit``, contiguous on the host. Such an array is not copied."""
    if (described := describe(values)) and described.on_device:
        values = on_host(values)
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must hold integers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{what} must have one entry a {unit}, but its shape is {array.shape}")
    if array.dtype.kind == "u" and array.itemsize == 8:
        # Or the largest would wrap to -1, and its row be dropped.
        array = np.minimum(array, np.iinfo(np.int64).max)
    return np.require(array, np.int64, ["C_CONTIGUOUS", "ALIGNED"])


def _from_ndarray(array: NDArray[Any], owner: Any) -> Array:
    address, dtype = core.address_of(array), _plain(array.dtype)
    # Reading ``flags.writeable`` of what ``np.broadcast_arrays`` gives would warn.
    writable = array.flags.num & (_WRITEABLE | _WARN_ON_WRITE) == _WRITEABLE
    return Array(address, array.shape, array.strides, dtype, writable, False, owner)


def _from_dlpack(obj: Any) -> Array:
    address, shape, strides, dtype, writable, on_device, capsule = dlpack.read(obj)
    # A PyTorch tensor that only wraps or stands for others exports a null pointer, plus its offset.
    if all(shape) and address == getattr(obj, "storage_offset", int)() * dtype.itemsize:
        raise BufferError("it has no memory of its own (of a DTensor, pass to_local())")
    if writable is None:
        other = None if on_device else _from_host_protocols(obj)
        # JAX's arrays are immutable, but say so only through a buffer, which not all have.
        writable = other.writable if other else not hasattr(obj, "is_deleted")
    strides = strides or _row_major(shape, dtype)
    if has_plain_class(obj):
        _tensor_dtypes[obj.layout, obj.dtype] = dtype
    return Array(
        address, shape, strides, dtype, writable, on_device, Held(obj, capsule, watch_of(obj))
    )


def _from_cuda_interface(obj: Any) -> Array | None:
    interface = _interface(obj, "__cuda_array_interface__")
    if interface is None:
        return None
    # The type string says only "2 bytes" of bfloat16, and nothing of fields.
    dtype = getattr(obj, "dtype", None)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and "descr" in interface and interface["descr"][0][0]:
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
    address, read_only = interface["data"]
    shape = tuple(map(operator.index, interface["shape"]))
    strides = tuple(map(operator.index, interface.get("strides") or _row_major(shape, dtype)))
    return Array(
        address or 0,
        shape,
        strides,
        _plain(dtype),
        not read_only,
        True,
        Held(obj, None, watch_of(obj)),
    )


def _from_host_protocols(obj: Any) -> Array | None:
    if _interface(obj, "__array_interface__") is not None:
        array = np.asarray(obj)
    else:
        try:
            buffer = memoryview(obj)
        except (TypeError, BufferError):  # The latter for a dtype that buffers cannot state.
            return None
        try:
            array = np.asarray(buffer)
        except (ValueError, BufferError) as error:
            raise TypeError(f"cannot use this {type(obj).__name__} in place: {error}") from error
    return _from_ndarray(array, Held(obj, array, watch_of(obj)))


def _interface(obj: Any, name: str) -> Mapping[str, Any] | None:
    interface: Mapping[str, Any] | None = getattr(obj, name, None)
    if interface is not None and interface.get("mask") is not None:
        raise _masked(obj)
    return interface


def _refuse_lazy_tensor(obj: Any) -> None:
    """PyTorch can leave a negation or a conjugation pending, and exports some such as they are."""
    if getattr(obj, "requires_grad", False) is True:
        raise TypeError(
            "this tensor requires grad, and autograd cannot follow a transfer: pass tensor.detach()"
        )
    if getattr(obj, "is_deleted", bool)() is True:
        raise TypeError(f"this {type(obj).__name__} has been deleted or donated, and has no memory")
    for bit, meaning in ("conj", "conjugate"), ("neg", "negative"):
        if hasattr(obj, f"resolve_{bit}") and getattr(obj, f"is_{bit}")():
            raise TypeError(
                f"this tensor has its {meaning} bit set, so its memory does not hold its values: "
                f"pass tensor.resolve_{bit}()"
            )


def _masked(obj: Any) -> TypeError:
    return TypeError(
        f"a masked array ({type(obj).__name__}) would lose its mask: "
        "transfer its data and its mask as two arrays"
    )


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.hasobject:
        raise TypeError(
            f"an array of dtype {dtype} holds references to objects, which mean nothing to "
            "another rank: a dtype of fixed size is needed"
        )
    return dtype


def _row_major(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    strides, step = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))
