"""Reads the mappings that ``plan_tensors`` is given, as parts that lie somewhere in a whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rmacore._errors import checks
from rmacore._memory import shards
from rmacore._memory.arrays import Array, describe_plain, has_plain_class, watching
from rmacore._memory.shards import Index
from rmacore._plans.aliases import memory_key
from rmacore._plans.legs import plan_array
from rmacore._plans.parts import HeldPart
from rmacore._team.team import Team


@dataclass(frozen=True, eq=False, slots=True)
class Part:
    """For ``plan_tensors``: an array that lies at index ``start`` of a whole tensor.

    The array may be any view, so a transposed or padded copy is filled in place.
    """

    array: Any
    start: Sequence[int]
    """One index for each axis of the array."""


class Place(NamedTuple):
    """What peers are told of a part."""

    name: str
    start: Index
    shape: Index
    dtype: np.dtype[Any]


class Inventory(NamedTuple):
    """One mapping, without its arrays."""

    places: list[Place]
    shapes: dict[str, Index | None]
    """Of each whole tensor, where that is stated."""


def read_tensors(
    team: Team, given: Any, what: str, *, writable: bool
) -> tuple[Inventory, list[HeldPart]]:
    """The parts of ``send`` or ``receive``, in the order of their places."""
    inventory = Inventory([], {})
    parts = []
    for name, value in _mapping(given, what).items():
        if not isinstance(name, str):
            raise TypeError(f"the names in {what} must be strings, not {name!r}")
        label = f"{what}[{name!r}]"
        if isinstance(value, Part | list | tuple):
            found, shape = list(_listed(team, value, label, writable)), None
        else:
            blocks, shape = _blocks(team, value, label, writable)
            found = [(label, start, array) for start, array in blocks]
        inventory.shapes[name] = shape
        for label, start, array in found:
            inventory.places.append(Place(name, start, array.shape, array.dtype))
            parts.append(HeldPart(label, array, None))
    return inventory, parts


def read_again(
    team: Team, planned: Inventory, what: str, given: Any, *, writable: bool
) -> list[HeldPart]:
    """For ``bind``: the parts of a mapping that must be like ``planned``, in any order of names."""
    given = _mapping(given, what)
    for name in given.keys() ^ planned.shapes.keys():
        how = f"has {name!r}, which the plan lacks" if name in given else f"lacks {name!r}"
        raise ValueError(f"{what} {how}: bind takes the names that were planned")
    ordered = {name: given[name] for name in planned.shapes}
    inventory, parts = read_tensors(team, ordered, what, writable=writable)
    for old, new, part in zip(planned.places, inventory.places, parts, strict=False):
        if old[:2] != new[:2]:
            raise ValueError(
                f"{part.name} starts at {new.start}, where the plan has a part of {old.name!r} "
                f"that starts at {old.start}"
            )
    return parts


def read_plain(planned: Inventory, what: str, given: Any) -> list[Array | None] | None:
    """The arrays of ``read_again``, quickly, if all are ordinary and start where planned."""
    if not isinstance(given, Mapping) or given.keys() != planned.shapes.keys():
        return None
    arrays: list[Array | None] = []
    places = iter(planned.places)
    for name in planned.shapes:
        for start, array in _plain_blocks(given[name], f"{what}[{name!r}]"):
            place = next(places, None)
            if not place or place.name != name or place.start != start:
                return None
            arrays.append(array)
    return arrays


def _plain_blocks(value: Any, label: str) -> Sequence[tuple[Index | None, Array | None]]:
    if type(value) is Part:
        return [_plain_part(value)]
    if has_plain_class(value):
        return [((0,) * value.ndim, describe_plain(value, despite_grad=True))]
    if type(value) is list:
        return [_plain_part(each) if type(each) is Part else (None, None) for each in value]
    if not shards.is_dtensor(value):
        return [(None, None)]
    return [
        (blocks[0].start, describe_plain(find(), despite_grad=True, find=find))
        if len(blocks) == 1
        else (None, None)
        for find, blocks in shards.shards_of(value, label) or ()
    ]


def _plain_part(part: Part) -> tuple[Index | None, Array | None]:
    start = part.start
    is_plain = type(start) is tuple or type(start) is list
    return tuple(start) if is_plain else None, describe_plain(part.array, despite_grad=True)


def ties(places: Sequence[Place], parts: Sequence[HeldPart | None]) -> dict[int, int]:
    """For each target whose memory an earlier name has too, the number of that one's part."""
    first: dict[Hashable, int] = {}
    tied = {}
    for number, part in enumerate(parts):
        if part and 0 not in part.array.shape:
            earlier = first.setdefault(memory_key(part.array), number)
            if places[earlier].name != places[number].name:
                tied[number] = earlier
    return tied


def _mapping(given: Any, what: str) -> Mapping[Any, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{what} must map names to arrays, not be {type(given).__name__}")
    return given or {}


def _listed(
    team: Team, value: Any, label: str, writable: bool
) -> Iterator[tuple[str, Index, Array]]:
    is_one = isinstance(value, Part)
    for number, part in enumerate([value] if is_one else value):
        what = label if is_one else f"{label}[{number}]"
        if not isinstance(part, Part):
            raise TypeError(
                f"{what} must be a Part, which says where in the whole an array lies, "
                f"not {type(part).__name__}"
            )
        blocks, shape = _blocks(team, part.array, what, writable)
        origin = _start(part.start, len(shape), what)
        for start, array in blocks:
            yield what, tuple(map(int.__add__, origin, start)), array


def _start(given: Any, ndim: int, what: str) -> Index:
    many = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    start = tuple(checks.count(at, f"the start of {what}") for at in (given if many else [given]))
    if len(start) != ndim:
        raise ValueError(f"{what} has {ndim} axes, so its start needs as many indices, not {start}")
    return start


def _blocks(
    team: Team, value: Any, what: str, writable: bool
) -> tuple[list[tuple[Index, Array]], Index]:
    """The arrays that this rank has of an object, each with its start there, and its shape."""
    if writable and shards.is_immutable(value):
        raise TypeError(f"{what} is a JAX array, which is immutable: receive into another kind")
    if (found := shards.shards_of(value, what)) is None:
        array = _local(team, lambda: value, what, writable)
        return [((0,) * len(array.shape), array)], array.shape
    blocks = []
    for shard in found:
        array = _local(team, shard.find, what, writable)
        for start, offset, shape in shard.blocks:
            address = array.address + sum(map(int.__mul__, offset, array.strides))
            blocks.append((start, array._replace(address=address, shape=shape)))
    return blocks, tuple(value.shape)


def _local(team: Team, find: Callable[[], Any], what: str, writable: bool) -> Array:
    """Weights are data here, so autograd is left out. It is the tensor given that is watched."""
    value = find()
    is_tensor = hasattr(value, "requires_grad")
    try:
        array = plan_array(team, value.detach() if is_tensor else value, what, writable=writable)
    except TypeError as error:
        raise error if what in str(error) else TypeError(f"{what}: {error}") from None
    return watching(array, find) if is_tensor else array
