"""How the workers of torchrun, or of a ``torch.distributed`` group, find each other."""

from __future__ import annotations

import datetime
import functools
import importlib
import itertools
import json
import os
import sys
import time
from typing import Any

from rmacore import api
from rmacore._launch.meeting import AddressRequest
from rmacore._launch.placement import fresh_name

_LONGEST_PAUSE = 0.05
_teams = itertools.count()


def request_under_torchrun(rank: int, size: int, timeout: float) -> api.Request:
    """Collective. It has an address only if the workers are on several hosts."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        # No other job on this host has that port, so there is no need to load PyTorch.
        job = map(os.environ.get, ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"))
        return api.Request(name=f"torchrun {[*job]} {next(_teams)}", rank=rank, size=size)
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ValueError(
            f"torchrun started {size} workers, but MASTER_ADDR or MASTER_PORT is not set; keep "
            "them, or join the workers with init(name=..., rank=..., size=...)"
        )
    return _request_by(_open_store(rank, size, timeout), rank, size, timeout)


def request_in_group(group: Any, timeout: float) -> api.Request:
    """The same for the members of a process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and group is distributed.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of the group")
    if not (distributed and isinstance(group, distributed.ProcessGroup)):
        raise TypeError(f"group must be a torch.distributed.ProcessGroup, not {group!r}")
    store = distributed.distributed_c10d._get_process_group_store(group)
    return _request_by(store, group.rank(), group.size(), timeout)


@functools.cache
def _open_store(rank: int, size: int, timeout: float) -> Any:
    """torchrun's own, or else one that rank 0 serves, and so must keep."""
    distributed: Any = importlib.import_module("torch.distributed")
    limit = datetime.timedelta(seconds=min(max(timeout, 1), 1e6))
    try:
        return next(distributed.rendezvous("env://", rank, size, timeout=limit))[0]
    except distributed.DistError as error:
        raise api.WaitTimeout(f"rank {rank} could not join torchrun's store: {error}") from None


def _request_by(store: Any, rank: int, size: int, timeout: float) -> api.Request:
    from rmacore.toolkit._cluster.topology import Location

    allgather = functools.partial(_allgather, store, rank, size, timeout)
    own = fresh_name(), _find_meeting_point(store), Location.here()[:2]
    names, hosts, places = zip(*map(json.loads, allgather(json.dumps(own).encode())), strict=True)
    if places.count(places[0]) == size:
        return api.Request(name=names[0], rank=rank, size=size)
    host = hosts[rank] or places[0][1][0]
    return AddressRequest(name=names[0], rank=rank, size=size, host=host, store=allgather)


def _find_meeting_point(store: Any) -> str:
    """A host that all ranks reach, if one is known."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR", "")


def _allgather(store: Any, rank: int, size: int, timeout: float, data: bytes) -> list[bytes]:
    """A store keeps the keys of workers that have been restarted, and agents count restarts apart.

    So rank 0 names each round afresh, and a rank takes only a result that holds its own fresh name.
    """
    entry, end, pause = f"{fresh_name()} {data.hex()}", time.monotonic() + timeout, 1e-3
    posted, missing = "", [0] if rank else list(range(1, size))
    if rank == 0:
        store.set("rmacore/round", posted := f"rmacore/{fresh_name()}")
        store.set(f"{posted}/0", entry)
    while True:
        if rank == 0:
            missing = list(itertools.dropwhile(lambda r: store.check([f"{posted}/{r}"]), missing))
            if not missing:
                keys = [f"{posted}/{peer}" for peer in range(size)]
                store.set(posted, b"\n".join(store.multi_get(keys)))
        # First, since rank 0 gives a round's result before it names the next.
        latest = store.get("rmacore/round").decode() if store.check(["rmacore/round"]) else ""
        if posted and store.check([posted]):
            entries = store.get(posted).decode().split("\n")
            if entry in entries:
                return [bytes.fromhex(each.partition(" ")[2]) for each in entries]
        if rank and latest != posted:
            store.set(f"{(posted := latest)}/{rank}", entry)
        if time.monotonic() > end:
            late = [peer for peer in missing if not store.check([f"{posted}/{peer}"])]
            who = "rank 0 and the others" if rank else f"rank(s) {late[:16]}"
            raise api.WaitTimeout(f"rank {rank} waited {timeout:g} s for {who} to join")
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
