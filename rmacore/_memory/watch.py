"""Notices when another library has moved or freed an array's memory.

Holding a PyTorch tensor, or its DLPack capsule, does not hold its memory: ``tensor.data = new``
and ``tensor.untyped_storage().resize_(0)`` both free it. So whatever keeps an address beyond one
call keeps a ``MemoryWatch`` too, and asks it before each use.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class MemoryWatch:
    """Where the tensor that ``find()`` gives has its elements now.

    Raises ``BufferError`` if its storage does not have them all.
    """

    __slots__ = ("_find", "_storage_bytes", "place")

    def __init__(self, find: Callable[[], Any]) -> None:
        tensor = find()
        self._find, self.place = find, _place_of(tensor)
        address, shape, steps, dtype = self.place
        storage = tensor.untyped_storage()
        start, self._storage_bytes = storage.data_ptr(), 0
        if 0 not in shape:
            last = sum(map(operator.mul, shape, steps)) - sum(steps)
            self._storage_bytes = address - start + (last + 1) * dtype.itemsize
            if not start or storage.nbytes() < self._storage_bytes:
                raise BufferError("its storage has been freed, or made too small for it")

    def pin(self) -> object | None:
        """What keeps the memory through a ``tensor.data = new``, or None if it has moved."""
        tensor = self._find()
        storage: Any = tensor.untyped_storage()
        # A smaller storage may have been given the address of one that was freed.
        is_there = storage.nbytes() >= self._storage_bytes and _place_of(tensor) == self.place
        return storage if is_there else None


class _DeletionWatch(MemoryWatch):
    """For an array that never moves but may be deleted or donated, as JAX's."""

    __slots__ = ()

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find = find

    def pin(self) -> object | None:
        array: object = self._find()
        return None if array.is_deleted() else array  # type: ignore[attr-defined]


def watch_of(obj: Any) -> MemoryWatch | None:
    """None for an array whose memory stays where it is for as long as it is held."""
    if hasattr(obj, "untyped_storage"):
        return MemoryWatch(lambda: obj)
    return _DeletionWatch(lambda: obj) if hasattr(obj, "is_deleted") else None


def _place_of(tensor: Any) -> tuple[int, Any, Any, Any]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
