"""The ``sim`` backend: ranks as threads in a seeded order, which finds races and deadlocks."""

from collections.abc import Sequence
from typing import cast

from rmacore import api
from rmacore_sim._options import MEANINGS, SimOptions
from rmacore_sim._transport import CAPABILITIES, SimTransport
from rmacore_sim._world import World

__all__ = ["rmacore_backend"]


class _Simulation(api.Backend):
    api_version = 1
    options = MEANINGS

    def probe(self, variant: str | None) -> api.Capabilities:
        return CAPABILITIES

    def describe(self, variant: str | None) -> str:
        return "as late as the rules allow, between threads that take turns in a seeded order"

    def launch(self, job: api.Job) -> None:
        World(job.size, SimOptions.parse(job.options)).run(job)

    def join(self, request: api.Request) -> api.Transport:
        world, process = World.of_this_thread(request)
        name = str(request.name)
        return SimTransport(world, world.processes, process.rank, name, request.timeout)

    def split(
        self, parent: api.Transport, members: Sequence[int], request: api.Request
    ) -> api.Transport | None:
        if not members:
            return None
        outer = cast(SimTransport, parent)
        processes = [outer.processes[rank] for rank in members]
        rank = members.index(outer.rank)
        return SimTransport(outer.world, processes, rank, str(request.name), request.timeout)


@api.hookimpl
def rmacore_backend() -> api.Backend:
    return _Simulation()
