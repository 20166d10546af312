"""From the plan of a collective to a schedule, which has its own staging."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from rmacore._planners.collectives.steps import CollectivePlan
from rmacore._team.collectives.wiring import Wiring, plan_run
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore.api import Local, Reduction, Remote


def collective_schedule(
    team: Team,
    name: str,
    plan: CollectivePlan,
    buffers: Sequence[Local | None],
    reductions: Sequence[Reduction],
    arrays: Sequence[Local | Remote],
    more_scratch_bytes: int = 0,
) -> Schedule:
    """Collective. ``arrays`` are the application's, on this rank and on any that it reaches."""
    group, transport = team._group, team._transport
    with ExitStack() as resources:
        staging = group.communicate(transport.reserve, plan.staging_bytes)
        resources.callback(transport.release, staging)
        wiring = Wiring(group, name, plan, staging)
        resources.callback(wiring.release)
        steps = wiring.steps(buffers, reductions)
        run = group.together(name, lambda: plan_run(transport, name, steps, reductions))
        wiring.tune(run)
        run.scratch_bytes += staging.nbytes + more_scratch_bytes
        return Schedule(
            team,
            name,
            run,
            arrays=arrays,
            sent=plan.sent,
            received=plan.received,
            cleanup=resources.pop_all().close,
        )
