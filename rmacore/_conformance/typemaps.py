"""Random nested datatypes, and their type maps listed entry by entry, to test against."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rmacore._datatypes import Datatype

BASIC_TYPES = ("u1", "i2", "i4", "f4", "f8", "c16")
_CONSTRUCTORS = (
    "contiguous",
    "vector",
    "hvector",
    "indexed",
    "hindexed",
    "struct",
    "subarray",
    "resized",
)


class Recipe(NamedTuple):
    """A constructor's name and arguments. A base among them is a dtype's name or a recipe."""

    constructor: str
    arguments: tuple[Any, ...]


class Listing(NamedTuple):
    """A type map: its entries as (offset, dtype), and its bounds."""

    entries: list[tuple[int, str]]
    lb: int
    extent: int
    unpadded: int
    sticky: bool

    def byte_offsets(self, count: int = 1) -> NDArray[np.int64]:
        """The offset of each byte of ``count`` copies, in order."""
        one = [at + i for at, dtype in self.entries for i in range(np.dtype(dtype).itemsize)]
        return np.add.outer(np.arange(count) * self.extent, np.array(one, np.int64)).reshape(-1)


def random_recipe(
    rng: np.random.Generator, depth: int, basics: Sequence[str] = BASIC_TYPES, grain: int = 1
) -> Recipe:
    """Nested up to ``depth`` deep, with every argument in bytes a multiple of ``grain``."""

    def base() -> Recipe | str:
        nested = depth > 1 and rng.random() < 0.8
        return random_recipe(rng, depth - 1, basics, grain) if nested else str(rng.choice(basics))

    def counts(n: int) -> list[int]:
        return [int(count) for count in rng.choice(4, n, p=[0.04, 0.46, 0.3, 0.2])]

    def between(low: int, high: int, n: int, unit: int = 1) -> list[int]:
        return [int(value) * unit for value in rng.integers(low // unit, high // unit + 1, n)]

    name = str(rng.choice(_CONSTRUCTORS))
    n = int(rng.integers(1, 4))
    match name:
        case "contiguous":
            return Recipe(name, (*counts(1), base()))
        case "vector":
            return Recipe(name, (*counts(2), *between(-5, 6, 1), base()))
        case "hvector":
            return Recipe(name, (*counts(2), *between(-200, 300, 1, grain), base()))
        case "indexed":
            return Recipe(name, (counts(n), between(-6, 12, n), base()))
        case "hindexed":
            return Recipe(name, (counts(n), between(-200, 400, n, grain), base()))
        case "struct":
            bases = [base() for _ in range(n)]
            return Recipe(name, (counts(n), between(-200, 400, n, grain), bases))
        case "subarray":
            subsizes, starts, rest = between(1, 2, n), between(0, 2, n), between(0, 1, n)
            sizes = [sum(parts) for parts in zip(subsizes, starts, rest, strict=True)]
            return Recipe(name, (sizes, subsizes, starts, base(), str(rng.choice(["C", "F"]))))
    return Recipe(name, (base(), *between(-32, 32, 1, grain), *between(-32, 160, 1, grain)))


def build(recipe: Any) -> Any:
    """The ``Datatype`` of a recipe."""
    if isinstance(recipe, Recipe):
        return getattr(Datatype, recipe.constructor)(*map(build, recipe.arguments))
    return [build(each) for each in recipe] if isinstance(recipe, list) else recipe


def listing(recipe: Recipe | str) -> Listing:
    """The type map of a recipe, from the definitions in the MPI standard, a copy at a time."""
    if isinstance(recipe, str):
        size = np.dtype(recipe).itemsize
        return Listing([(0, recipe)], 0, size, size, False)
    name, arguments = recipe
    if name == "resized":
        base, lb, extent = arguments
        return Listing(listing(base).entries, lb, extent, extent, True)
    if name == "subarray":
        return _subarray(*arguments)
    if name == "struct":
        members = zip(*arguments[:2], map(listing, arguments[2]), strict=True)
        copies = [(at + i * old.extent, old) for n, at, old in members for i in range(n)]
        return _of_copies([(at, old._replace(unpadded=old.extent)) for at, old in copies])
    old = listing(arguments[-1])
    unit = 1 if name.startswith("h") else old.extent
    if name == "contiguous":
        blocks = [(arguments[0], 0)]
    elif name.endswith("vector"):
        blocks = [(arguments[1], i * arguments[2] * unit) for i in range(arguments[0])]
    else:
        blocks = [(n, at * unit) for n, at in zip(*arguments[:2], strict=True)]
    return _of_copies([(at + i * old.extent, old) for n, at in blocks for i in range(n)])


def _of_copies(copies: list[tuple[int, Listing]]) -> Listing:
    entries = [(origin + at, dtype) for origin, old in copies for at, dtype in old.entries]
    sticky = any(old.sticky for _, old in copies)
    if not entries and not sticky:
        return Listing([], 0, 0, 0, False)
    bounding = [(origin + old.lb, old.unpadded) for origin, old in copies if old.sticky == sticky]
    lb = min(start for start, _ in bounding)
    span = max(start + length for start, length in bounding) - lb
    alignment = 1 if sticky else max(np.dtype(dtype).alignment for _, dtype in entries)
    return Listing(entries, lb, math.ceil(span / alignment) * alignment, span, sticky)


def _subarray(
    sizes: list[int], subsizes: list[int], starts: list[int], base: Recipe | str, order: str
) -> Listing:
    old = listing(base)
    if order == "F":
        sizes, subsizes, starts = sizes[::-1], subsizes[::-1], starts[::-1]
    box = itertools.product(*(range(a, a + n) for a, n in zip(starts, subsizes, strict=True)))
    origins = [int(np.ravel_multi_index(index, sizes)) * old.extent for index in box]
    entries = [(origin + at, dtype) for origin in origins for at, dtype in old.entries]
    extent = math.prod(sizes) * old.extent
    return Listing(entries, 0, extent, extent, True)
