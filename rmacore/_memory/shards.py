"""Which elements of a whole tensor a DTensor or a JAX array has here. It imports neither."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Index = tuple[int, ...]
_Indices = list[range]
"""Some indices along an axis, in the order in which a rank stores them."""


class ShardBlock(NamedTuple):
    """``shape`` elements that lie at ``offset`` in a local array, and at ``start`` in the whole."""

    start: Index
    offset: Index
    shape: Index


class Shard(NamedTuple):
    find: Callable[[], Any]
    """Gives the local array, as the sharded object has it at that moment."""
    blocks: Sequence[ShardBlock]


def is_immutable(obj: Any) -> bool:
    return hasattr(type(obj), "addressable_shards")


def is_dtensor(obj: Any) -> bool:
    return hasattr(obj, "device_mesh") and hasattr(obj, "placements")


def shards_of(obj: Any, what: str) -> list[Shard] | None:
    """None unless it is a sharded object. ``ValueError`` if its shards are not its values."""
    if is_dtensor(obj):
        return list(_of_dtensor(obj, what))
    return list(_of_jax_array(obj, what)) if is_immutable(obj) else None


def _of_dtensor(tensor: Any, what: str) -> Iterator[Shard]:
    mesh, cuts = tensor.device_mesh, []
    if (coordinates := mesh.get_coordinate()) is None:
        return
    for placement, count, index in zip(tensor.placements, mesh.shape, coordinates, strict=True):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            cuts.append((placement.dim, int(getattr(placement, "split_factor", 1)), count, index))
        elif kind != "Replicate":
            cause = "holds terms and not values" if placement.is_partial() else "is not known here"
            raise ValueError(
                f"{what} has the placement {placement!r}, which {cause}: redistribute() it to "
                "Shard or Replicate first"
            )

    def find() -> Any:
        local = tensor._local_tensor
        # After an asynchronous redistribute(), it stands for a result that is yet to come.
        return local.wait() if hasattr(local, "trigger_wait") else local

    (shape, blocks), actual = _left_by(tuple(cuts), tuple(tensor.shape)), tuple(find().shape)
    if shape != actual and not (0 in shape and 0 in actual):
        raise ValueError(
            f"{what} has a local tensor of shape {actual}, but its placements {tensor.placements} "
            f"and its shape {tuple(tensor.shape)} give this rank {shape}: pass uneven shards to "
            "DTensor.from_local with shape= and stride=, or give each as a Part"
        )
    if 0 not in shape:
        yield Shard(find, blocks)


@functools.lru_cache(maxsize=256)  # A model has few shapes, and each bind asks again.
def _left_by(cuts: tuple[Index, ...], whole: Index) -> tuple[Index, Sequence[ShardBlock]]:
    """The local shape and its blocks. Each cut divides what the ones before it have left.

    A cut splits an axis into groups, and takes one of so many chunks from each group.
    """
    axes = [[range(length)] for length in whole]
    for axis, groups, count, index in cuts:
        chunks = (_chunk(_chunk(axes[axis], groups, each), count, index) for each in range(groups))
        axes[axis] = _merged([run for chunk in chunks for run in chunk])
    return tuple(sum(map(len, runs)) for runs in axes), tuple(_blocks(axes))


def _chunk(runs: _Indices, count: int, index: int) -> _Indices:
    """As ``torch.chunk``, whose last chunks may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, kept = index * size, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return kept


def _merged(runs: _Indices) -> _Indices:
    merged: _Indices = []
    for run in filter(None, runs):
        follows = merged and merged[-1].stop == run.start
        merged.append(range(merged.pop().start, run.stop) if follows else run)
    return merged


def _blocks(axes: list[_Indices]) -> Iterator[ShardBlock]:
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in axes
    ]
    for picks in itertools.product(*placed):
        start, shape = tuple(run.start for run, _ in picks), tuple(len(run) for run, _ in picks)
        yield ShardBlock(start, tuple(offset for _, offset in picks), shape)


def _of_jax_array(array: Any, what: str) -> Iterator[Shard]:
    if array.is_deleted():
        raise TypeError(f"{what} has been deleted or donated, and has no memory")
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise ValueError(f"{what} is unreduced, and holds terms and not values: reshard it first")
    by_start = {
        tuple(part.start or 0 for part in shard.index): shard.data
        for shard in array.addressable_shards
    }
    for start, data in sorted(by_start.items()):
        yield Shard(_constant(data), [ShardBlock(start, (0,) * len(start), tuple(data.shape))])


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value
