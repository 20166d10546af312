"""The application's side of a transfer: the sender writes its data, and the receiver reads it.

Without that, data can stay in the cache of whichever core copies it, and never cross. These touch
one element in each cache line, which moves the lines as a computation would, in the least time.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import NumPyArray, Work

_LINE = 64


def reading(array: NumPyArray, indices: Iterable[Any] | None = None) -> Work:
    """Reads a contiguous array, or the parts of it that ``indices`` select."""
    if indices is None:
        return partial(np.bitwise_or.reduce, _one_a_line(array))
    places = _places(array, indices)
    return partial(array.reshape(-1).take, places, 0, np.empty(places.size, array.dtype), "clip")


def rewriting(array: NumPyArray, indices: Iterable[Any] | None = None) -> Work:
    """Reads the same, and writes back what it read, so that the result can still be checked."""
    if indices is None:
        words = _one_a_line(array)
        return partial(np.positive, words, words)
    flat, places = array.reshape(-1), _places(array, indices)

    def work() -> None:
        flat[places] = flat[places]

    return work


def _one_a_line(array: NumPyArray) -> NumPyArray:
    return array.reshape(-1).view("u8")[:: _LINE // 8]


def _places(array: NumPyArray, indices: Iterable[Any]) -> NumPyArray:
    """The flat index of one selected element in each cache line that has any."""
    selected = np.zeros(array.shape, bool)
    for index in indices:
        selected[index] = True
    places = np.flatnonzero(selected)
    lines = (array.ctypes.data + places * array.itemsize) // _LINE
    return places[np.unique(lines, return_index=True)[1]]
