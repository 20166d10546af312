"""What a team imports on first use: a program of puts and schedules starts without it."""

from typing import TYPE_CHECKING

from rmacore._lazy import on_first_use

if TYPE_CHECKING:
    from rmacore._team.collectives.allreduce import allreduce
    from rmacore._team.collectives.alltoallv import alltoallv
    from rmacore._team.collectives.broadcast import broadcast
    from rmacore._team.collectives.objects import allgather, exchange
    from rmacore._team.collectives.runner import Runner
    from rmacore._team.collectives.scan import scan
    from rmacore._team.routers.router import Router
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
            "_team.collectives.allreduce": ("allreduce",),
            "_team.collectives.alltoallv": ("alltoallv",),
            "_team.collectives.broadcast": ("broadcast",),
            "_team.collectives.objects": ("allgather", "exchange"),
            "_team.collectives.runner": ("Runner",),
            "_team.collectives.scan": ("scan",),
            "_team.routers.router": ("Router",),
        },
    )

__all__ = [
    "Router",
    "Runner",
    "allgather",
    "allreduce",
    "alltoallv",
    "broadcast",
    "exchange",
    "scan",
]
