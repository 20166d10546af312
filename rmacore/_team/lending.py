"""What compiled kernels are lent: views of the ranks' windows, and handles of their counters."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from rmacore._team.group import Group
from rmacore.api import Counter, Segment, Transport
from rmacore.toolkit._handles import HostHandle
from rmacore.toolkit._memory import host_array
from rmacore.toolkit._shortcuts import shortcut

# They last as the team does, so a kernel that outlives its flag still reads a sound record.
_handles: weakref.WeakKeyDictionary[Group, dict[Counter, Any]] = weakref.WeakKeyDictionary()


def view_of(
    group: Group,
    segment: Segment,
    rank: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    order: str,
) -> tuple[int, Any] | None:
    """The address of a peer's part and an array over it, if it is mapped."""
    transport = _untraced(group)
    if on_device := shortcut(transport, "_view_part"):
        return on_device(segment, rank, shape, dtype, order)  # type: ignore[no-any-return]
    if not (address := transport.mapped(segment, rank)):
        return None
    part = Segment(segment.key, address, math.prod(shape) * dtype.itemsize, segment)
    return address, host_array(part, shape, dtype, order)


def handle_of(group: Group, counter: Counter, own: Counter) -> int | None:
    """None unless a kernel can both add to ``counter`` and wait on ``own``, this rank's."""
    known, transport = _handles.setdefault(group, {}), _untraced(group)
    if counter not in known:
        if on_device := shortcut(transport, "_new_handle"):
            known.setdefault(counter, on_device(counter))
        elif transport.mapped_counter(own) and (mapped := transport.mapped_counter(counter)):
            known.setdefault(counter, HostHandle(mapped))
        else:
            return None
    group.monitor.has_lent_addresses = True
    return int(known[counter].address)


def _untraced(group: Group) -> Transport:
    """A trace hides what is mapped, so as to see every put. It must not change what kernels get."""
    find = shortcut(group.transport, "_get_untraced")
    return find() if find else group.transport
