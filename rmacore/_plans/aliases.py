"""Which of a plan's arrays share memory, in time that grows with their number."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from rmacore._datatypes.elements import element_form
from rmacore._memory import overlap
from rmacore._memory.arrays import Array
from rmacore._planners.picks import Transfer
from rmacore.api import Local

# Telling whether strided arrays overlap is NP-complete; views made by indexing need far less.
_MOST_OVERLAP_WORK: Any = 1_000_000
# Up to so many targets, comparing each with all the others is quicker than marking their bytes.
_FEW_TARGETS = 16


def sharing_pair(arrays: Sequence[Array], targets: int) -> tuple[int, int] | None:
    """The numbers of two arrays that share memory, one of them among the first ``targets``."""
    for group in overlap.interleaved_groups(arrays):
        suspects = [number for number in group if number < targets]
        if len(suspects) > _FEW_TARGETS:
            sides = [_bytes_of(arrays[number]) for number in group]
            clashing = overlap.clash(sides[len(suspects) :], sides[: len(suspects)])
            suspects = [n for n, side in zip(group, sides, strict=True) if side is clashing]
        for one in suspects:
            for other in group:
                is_relevant = one != other and min(one, other) < targets
                if is_relevant and _share_memory(arrays[one], arrays[other]):
                    return min(one, other), max(one, other)
    return None


def memory_key(array: Array) -> Hashable:
    """Equal for views of exactly the same elements, however they are transposed or reshaped."""
    axes: list[tuple[int, int]] = []
    low = array.address
    for stride, length in sorted(
        zip(array.strides, array.shape, strict=True), key=lambda a: abs(a[0])
    ):
        low += min(stride * (length - 1), 0)
        if axes and axes[-1][0] * axes[-1][1] == abs(stride):
            axes[-1] = axes[-1][0], axes[-1][1] * length
        elif length != 1:
            axes.append((abs(stride), length))
    return low, tuple(axes), array.dtype, array.on_device


def _share_memory(one: Array, other: Array) -> bool:
    # NumPy clears interleaved views by their strides; only what it cannot goes byte by byte.
    if not np.may_share_memory(_outline(one), _outline(other), max_work=_MOST_OVERLAP_WORK):
        return False
    return overlap.clash([_bytes_of(one)], [_bytes_of(other)]) is not None


def _bytes_of(array: Array) -> Local:
    form = Transfer(0, ()).form(element_form(array.dtype), array.shape, array.strides)
    return Local(form, array.address, None, array.on_device)


def _outline(array: Array) -> Any:
    """A NumPy array at the same addresses. It must not be read, since they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (array.address, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
