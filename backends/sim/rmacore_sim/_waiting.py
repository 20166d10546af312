"""Blocking, in simulated time."""

from __future__ import annotations

from collections.abc import Callable

from rmacore import api
from rmacore_sim._actors import Actor, DeadlockError, State, Wait
from rmacore_sim._process import Process


def serve(process: Process) -> None:
    """Takes the rank's started schedules as far as they go."""
    while process.engine.serve():
        process.wake()


def poll(process: Process, actor: Actor, idle: bool = True) -> None:
    serve(process)
    process.scheduler.go_last(actor, idle)
    actor.interest.clear()
    serve(process)


def block(
    process: Process, actor: Actor, ready: Callable[[], bool], wait: Wait, check: Callable[[], None]
) -> bool:
    """Returns false if the wait expired. ``check`` raises if it can no longer end."""
    scheduler = process.scheduler
    polls = wait.deadline <= scheduler.now
    outer, actor.wait, actor.standstill = actor.wait, wait, None
    try:
        while True:
            if wait.error:
                raise wait.error
            actor.interest.clear()
            serve(process)
            if ready():
                return True
            process.raise_race(actor)
            check()
            if wait.deadlock:
                raise _deadlock(process, wait)
            if wait.expired:
                return False
            if polls:
                wait.expired = True
                scheduler.go_last(actor, idle=True)
            else:
                scheduler.give_way(actor, State.BLOCKED)
    finally:
        actor.wait = outer
        actor.interest.clear()


def _deadlock(process: Process, wait: Wait) -> api.DeadlockError:
    text = f"no rank or stream can go on (seed {process.scheduler.seed})"
    if not wait.expired:
        return api.DeadlockError(f"{text}:\n{wait.deadlock}")
    limit = f" of {wait.timeout:g} s" if wait.inherited else ""
    return DeadlockError(f"{text}, so the team's timeout{limit} would expire:\n{wait.deadlock}")


class WordWatch:
    """A wait on a word, which stays met once the word has held a value that ends it."""

    def __init__(self, condition: api.Condition, peek: Callable[[], int]) -> None:
        self._condition, self._peek = condition, peek
        self._met = False

    def test(self) -> bool:
        self._met = self._met or self._condition.holds(self._peek())
        return self._met
