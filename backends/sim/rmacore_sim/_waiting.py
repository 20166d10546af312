"""Blocking, in simulated time."""

from __future__ import annotations

from collections.abc import Callable

from rmacore import api, toolkit
from rmacore_sim._actors import Actor, ActorState, TimedDeadlockError, Wait
from rmacore_sim._process import Process


def new_wait(
    process: Process, transport: api.Transport, describe: Callable[[], str], timeout: float
) -> Wait:
    deadline = process.scheduler.now + timeout
    return Wait(describe, deadline, timeout, inherited=timeout == transport.timeout)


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
                scheduler.yield_turn(actor, ActorState.BLOCKED)
    finally:
        actor.wait = outer
        actor.interest.clear()


def _deadlock(process: Process, wait: Wait) -> api.DeadlockError:
    text = f"no rank or stream can go on (seed {process.scheduler.seed})"
    if not wait.expired:
        return api.DeadlockError(f"{text}:\n{wait.deadlock}")
    limit = f" of {wait.timeout:g} s" if wait.inherited else ""
    return TimedDeadlockError(
        f"{text}, so the team's timeout{limit} would expire:\n{wait.deadlock}"
    )


class WordWatch:
    """A wait on a word, which stays met once the word has held a value that ends it."""

    def __init__(self, condition: api.Condition, address: int) -> None:
        self._condition, self._address = condition, address
        self._met = False

    def test(self) -> bool:
        self._met = self._met or self._condition.holds(toolkit.load(self._address))
        return self._met


def watch_for(condition: api.Condition) -> WordWatch | None:
    """None for a counter, which only grows and so needs no watching."""
    if isinstance(word := condition.place, api.Counter):
        return None
    return WordWatch(condition, word.segment.address + word.offset)
