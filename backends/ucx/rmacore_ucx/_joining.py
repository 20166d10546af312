"""Forms a team: its ranks start UCX, connect, and hand the toolkit a link."""

from __future__ import annotations

import hashlib
import os
import weakref
from array import array
from collections.abc import Callable, Sequence
from numbers import Real

from rmacore import api, toolkit
from rmacore_ucx import _library, _native


class _UcxLink(toolkit.Link):
    """``members`` are ranks of the network, which the first team of a family made."""

    description = "UCX messages"
    max_message_bytes = (128 << 10) + 64

    def __init__(self, network: int, members: Sequence[int], rank: int, name: str) -> None:
        self.network, self.members, self.rank, self.size = network, members, rank, len(members)
        team = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])
        packed = array("i", members).tobytes()
        self.table = _native.open_link(network, team, packed, self.max_message_bytes)

    def close(self, abandoned: bool, has_failed: bool = False) -> None:
        table, self.table = self.table, 0
        if table:
            _native.close_link(table, has_failed)


_links: weakref.WeakKeyDictionary[api.Transport, _UcxLink] = weakref.WeakKeyDictionary()


def join(request: api.Request) -> api.Transport:
    rank, size, allgather = request.rank, request.size, request.allgather
    assert rank is not None and size and allgather and request.ip
    devices, patience, ranks_per_node = _parse_options(request)
    choices = allgather(f"variant={request.variant!r}, {ranks_per_node=}".encode())
    for peer, theirs in enumerate(choices):
        if theirs != choices[0]:
            raise api.MismatchError(
                f"rank 0 has {choices[0].decode()}, and rank {peer} has {theirs.decode()}"
            )
    token = allgather(os.urandom(16))[0]
    devices = devices or _native.find_interface(request.ip).partition(":")[0]
    network, own_address = _library.start(rank, size, token, patience, devices)
    try:
        for peer, address in enumerate(allgather(own_address)):
            if peer != rank:
                _native.connect(network, peer, address)
        link = _UcxLink(network, range(size), rank, "")
    except BaseException:
        _native.close_network(network)
        raise
    return _join_cluster(link, request, allgather)


def split(
    parent: api.Transport, members: Sequence[int], request: api.Request
) -> api.Transport | None:
    """The new team uses its parent's connections."""

    def allgather(data: bytes) -> list[bytes]:
        gathered = parent.allgather(data)
        return [gathered[member] for member in members]

    if not members:
        allgather(b"")
        return None
    outer = _links[parent]
    processes = [outer.members[member] for member in members]
    link = _UcxLink(outer.network, processes, members.index(parent.rank), str(request.name))
    return _join_cluster(link, request, allgather)


def _join_cluster(
    link: _UcxLink, request: api.Request, allgather: Callable[[bytes], Sequence[bytes]]
) -> api.Transport:
    try:
        transport = toolkit.join_cluster(
            link,
            request,
            _library.CAPABILITIES,
            allgather,
            ranks_per_node=_parse_options(request)[2],
        )
    except BaseException:
        link.close(abandoned=True, has_failed=True)  # There is no messenger to tell the others.
        raise
    _links[transport] = link
    return transport


def _parse_options(request: api.Request) -> tuple[str, float, int | None]:
    devices = request.options.get("devices", os.environ.get("UCX_NET_DEVICES", ""))
    patience = request.options.get("peer_timeout", 10)
    most = request.options.get("ranks_per_node")
    if not isinstance(devices, str):
        raise TypeError(f"the option devices must be text such as 'eth0,eth1', not {devices!r}")
    if patience != "inf" and not (isinstance(patience, Real) and float(patience) >= 2):
        raise ValueError(f"the option peer_timeout must be 2 seconds or more, not {patience!r}")
    if most is not None and (type(most) is not int or most < 1):
        raise ValueError(f"the option ranks_per_node must be a positive integer, not {most!r}")
    return devices, float(patience), 1 if request.variant else most
