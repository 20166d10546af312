"""What backends share: reference versions of optional methods, the mapped route and clusters."""

import typing as _typing

from rmacore._lazy import on_first_use as _on_first_use
from rmacore.toolkit._agreement import together
from rmacore.toolkit._engine import PROCESS, Engine
from rmacore.toolkit._memory import (
    atomic,
    copier,
    copy,
    host_segment,
    load,
    local_bytes,
    runs,
    view,
)
from rmacore.toolkit._node.sockets import connect
from rmacore.toolkit._node.transport import MappedTransport
from rmacore.toolkit._reference.streams import HostQueue
from rmacore.toolkit._reference.transport import BaseTransport
from rmacore.toolkit._schedule.executor import StepRun
from rmacore.toolkit._schedule.lowering import Lowered, fused, lower_exchange

if _typing.TYPE_CHECKING:
    from rmacore.toolkit._cluster.link import Link
    from rmacore.toolkit._cluster.transport import join_cluster
else:  # A team on one node starts without them.
    __getattr__, __dir__ = _on_first_use(
        globals(),
        {"toolkit._cluster.link": ("Link",), "toolkit._cluster.transport": ("join_cluster",)},
    )

__all__ = [
    "PROCESS",
    "BaseTransport",
    "Engine",
    "HostQueue",
    "Link",
    "Lowered",
    "MappedTransport",
    "StepRun",
    "atomic",
    "connect",
    "copier",
    "copy",
    "fused",
    "host_segment",
    "join_cluster",
    "load",
    "local_bytes",
    "lower_exchange",
    "runs",
    "together",
    "view",
]
