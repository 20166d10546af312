"""Memory that a node's ranks share: one anonymous file for each segment, which all map whole."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rmacore import api
from rmacore._native import core
from rmacore.toolkit._capacity import require_memory
from rmacore.toolkit._memory import round_up
from rmacore.toolkit._node.board import Board

_PAGE = os.sysconf("SC_PAGE_SIZE")
_HUGE_PAGE = 2 << 20
# Half of Linux's usual limit, at which Python itself could no longer allocate.
_MOST_MAPPINGS = 32768
# Populating stops this often, for Ctrl-C.
_POPULATE_BYTES = 256 << 20


@dataclass(eq=False)
class SharedSegment(api.Segment):
    addresses: Sequence[int]
    """Of the part of each rank of the node, which starts on a page of its own."""


def reach(remote: api.Remote) -> api.Local:
    """The bytes of a rank of the node, as this process sees them."""
    segment = remote.segment
    assert isinstance(segment, SharedSegment)
    address = segment.addresses[remote.rank]
    return api.Local(remote.form, address, segment.owner, start=remote.start, nbytes=remote.nbytes)


def share_memory(
    board: Board, key: int, rank: int, sizes: Sequence[int], populate: bool, timeout: float
) -> SharedSegment:
    """Collective. A ``MemoryError`` follows the communication, perhaps on some ranks only."""
    offsets, total = _lay_out(sizes)
    descriptor = problem = None
    try:
        # Rank 0 checks for all, before any has taken its share. The rest may have other cgroups.
        require_memory((sizes[rank] if rank else total) * populate)
        descriptor = None if rank else _create(total)
    except MemoryError as error:
        problem = error
    try:
        descriptor = board.tree.broadcast(descriptor, timeout)
    except api.RmaError:
        board.check(now=True)  # The rank's parent may have left only because of another.
        raise
    if descriptor is None:
        raise problem or MemoryError("a rank has too many open files to receive shared memory")
    try:
        if problem:
            raise problem
        memory = _map(descriptor, total)
    finally:
        os.close(descriptor)
    # Each rank touches its own part, which places it near that rank's core.
    end = offsets[rank] + round_up(sizes[rank] or 1, _PAGE) * populate
    for offset in range(offsets[rank], end, _POPULATE_BYTES):
        if not memory.populate(offset, min(_POPULATE_BYTES, end - offset)):
            raise MemoryError(f"the machine ran out of memory for {total:,} shared bytes")
    start = memory.address
    if isinstance(offsets, range):
        addresses: Sequence[int] = range(start, start + offsets.stop, offsets.step)
    else:
        addresses = [start + offset for offset in offsets]
    return SharedSegment(key, addresses[rank], sizes[rank], memory, addresses)


def _lay_out(sizes: Sequence[int]) -> tuple[Sequence[int], int]:
    """Where each part begins, and where the last ends."""
    lengths = [round_up(size or 1, _PAGE) for size in sizes]
    offsets, total = [], 0
    for length in lengths:
        offsets.append(round_up(total, _HUGE_PAGE if length >= _HUGE_PAGE else _PAGE))
        total = offsets[-1] + length
    if len(lengths) > 1 and len(set(lengths)) == 1:
        return range(0, total, offsets[1]), total
    return offsets, total


def _create(total: int) -> int:
    try:
        return core.create_memory(total)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot create {total:,} bytes of shared memory: {error}") from error


def _map(descriptor: int, total: int) -> core.Mapping:
    if core.count_mappings() >= _MOST_MAPPINGS:
        raise MemoryError(
            f"this process has {_MOST_MAPPINGS:,} windows and other shared mappings, which is "
            "the limit: close some, and drop the arrays that refer to them"
        )
    try:
        return core.Mapping(descriptor, total)
    except OSError as error:
        raise MemoryError(f"cannot map {total:,} bytes of shared memory: {error}") from error
