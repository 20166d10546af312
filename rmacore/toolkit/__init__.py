"""What backends share: reference versions of the optional methods, and the mapped route."""

from rmacore.toolkit._base import BaseTransport
from rmacore.toolkit._engine import PROCESS, Engine
from rmacore.toolkit._lowering import Lowered, fused, lower_exchange
from rmacore.toolkit._mapped import MappedTransport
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
from rmacore.toolkit._pools import together
from rmacore.toolkit._queue import HostQueue
from rmacore.toolkit._sockets import connect
from rmacore.toolkit._steps import StepRun

__all__ = [
    "PROCESS",
    "BaseTransport",
    "Engine",
    "HostQueue",
    "Lowered",
    "MappedTransport",
    "StepRun",
    "atomic",
    "connect",
    "copier",
    "copy",
    "fused",
    "host_segment",
    "load",
    "local_bytes",
    "lower_exchange",
    "runs",
    "together",
    "view",
]
