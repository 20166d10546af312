"""What backends share: reference versions of optional methods, the mapped route and clusters."""

from rmacore.toolkit._agreement import together
from rmacore.toolkit._cluster.link import Link
from rmacore.toolkit._cluster.transport import join_cluster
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
