"""Choosing a grid."""

import math
from functools import cache
from typing import SupportsIndex

from rmacore._layouts.arguments import Integers, integer, integers


def balanced_grid(shape: Integers, size: SupportsIndex) -> tuple[int, ...]:
    """The grid of ``size`` ranks whose parts of ``shape`` have the least surface.

    Among equals it has more parts on earlier axes, whose faces are contiguous in row-major order.

    Raises:
        TypeError: a size is not an integer.
        ValueError: ``size`` is less than 1, or ``shape`` has no axis or a negative one.
    """
    lengths = [max(length, 1) for length in integers(shape, "shape", 0)]
    ranks = integer(size, "size", 1)
    if not lengths:
        raise ValueError("shape must have an axis to divide, but is ()")
    faces = [math.prod(lengths) // length for length in lengths]
    small = [factor for factor in range(1, math.isqrt(ranks) + 1) if ranks % factor == 0]
    divisors = sorted({*small, *(ranks // factor for factor in small)}, reverse=True)

    def surface(grid: tuple[int, ...]) -> int:
        """Of all the parts, across the last ``len(grid)`` axes."""
        return sum(parts * face for parts, face in zip(grid, faces[-len(grid) :], strict=True))

    @cache
    def best(axes: int, places: int) -> tuple[int, ...]:
        """The best grid of ``places`` for the last ``axes`` axes."""
        if axes == 1:
            return (places,)
        factors = (factor for factor in divisors if places % factor == 0)
        return min(((parts, *best(axes - 1, places // parts)) for parts in factors), key=surface)

    return best(len(lengths), ranks)
