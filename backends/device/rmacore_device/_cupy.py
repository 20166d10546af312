"""The only module that uses CuPy."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
import numpy as np

if TYPE_CHECKING:
    from rmacore_device._heap import Piece
    from rmacore_device._segments import PeerPart

xp: ModuleType = cupy


class _Handle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def use_device(ordinal: int) -> None:
    """Makes it the calling thread's current GPU."""
    cupy.cuda.Device(ordinal).use()


def current_device() -> int:
    return int(cupy.cuda.Device().id)


def current_stream() -> int:
    """The handle of the calling thread's current stream; 0 is the default one."""
    return int(cupy.cuda.get_current_stream().ptr)


def as_current(handle: int) -> AbstractContextManager[object]:
    """Makes a stream the current one within a ``with`` block."""
    stream: AbstractContextManager[object] = cupy.cuda.Stream.from_external(_Handle(handle))
    return stream


def is_array(candidate: object) -> bool:
    """Whether it is a CuPy array. Those count as produced by the current stream."""
    return isinstance(candidate, cupy.ndarray)


def array_over(
    piece: Piece | PeerPart, ordinal: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: str
) -> Any:
    """An array over GPU memory, which stays valid as long as it is referenced."""
    memory = cupy.cuda.UnownedMemory(piece.address, piece.nbytes, piece, ordinal)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), order=order)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An array from CuPy's pool. Given its memory, an array may have a dtype that CuPy lacks."""
    return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize))
