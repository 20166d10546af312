"""Decides, from the seed alone, who goes on next, what lands, and when time passes.

One actor at a time has the turn, which protects all the state of the simulation. Ranks that can
go on come first. Streams, pollers and awaited signals come when no rank can; the rest of what is
under way when nothing else can; and only then does a wait expire, or a deadlock show.
"""

import math
import threading
from collections.abc import Callable
from random import Random

from rmacore_sim._actors import Actor, ActorState, Cancelled, SimulatedThread, Wait, report_waits
from rmacore_sim._network import Network

# What polling costs in simulated time while nothing else can go on, about what it does in real
# time; and what a call costs that gives way likewise but seems to be getting somewhere.
_POLL_SECONDS, _WORK_SECONDS = 1e-4, 1e-6
_IDLE_POLLS_PER_LANDING = 8
# The calls after which an actor yields, even if it never waits.
_LONGEST_TURN = 256
# How long the application's own threads get to end what looks like a deadlock, in real time.
_PATIENCE_SECONDS = 2.0


class Scheduler:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.random = Random(str(seed))
        self.network = Network(self.random)
        self.eager = seed % 2 == 1
        """Whether streams and overwrites may come early, which some bugs need to show."""
        self.landed_early = False
        self.now = 0.0
        self.actors: list[Actor] = []
        self.holder: Actor | None = None
        self.stopping = False
        self._switch_rate = self.random.choice((0.05, 0.2, 0.5, 1.0))
        self._idle_polls = 0
        self._stalled_for = 0.0
        self._bystanders = set(threading.enumerate())
        # Guards ``holder``, the next two, and each change to or from ``ActorState.AWAY``.
        self._mutex = threading.Lock()
        self._arrivals: list[Actor] = []
        self._vacant = True
        """Whether nobody has the turn, nor is choosing who gets it."""

    # For the actor that has the turn

    def maybe_yield(self, actor: Actor) -> None:
        if actor.calls % _LONGEST_TURN == 0:
            self.go_last(actor)
        elif self.random.random() < self._switch_rate:
            self.yield_turn(actor, ActorState.READY)

    def yield_after_early_landing(self, actor: Actor) -> None:
        """Lets a peer act on a signal that landed early, before its sender goes on."""
        landed_early, self.landed_early = self.landed_early, False
        if landed_early:
            self.yield_turn(actor, ActorState.READY)

    def go_last(self, actor: Actor, idle: bool = False) -> None:
        """Gives way as a waiter would, but without a wait that could be part of a deadlock."""
        actor.idle = idle
        self.yield_turn(actor, ActorState.POLLING)

    def yield_turn(self, actor: Actor, state: ActorState) -> None:
        """Returns when it is this actor's turn again."""
        actor.state = state
        self._pass_turn()
        self.await_turn(actor)
        if self.stopping or actor.cancelled:
            raise Cancelled

    def end(self, actor: Actor) -> None:
        actor.state = ActorState.ENDED
        self.actors.remove(actor)
        self._pass_turn()

    # For any thread

    def enter(self, actor: Actor) -> bool:
        """Comes from the application's code. Returns whether it had to get the turn back."""
        with self._mutex:
            actor.depth = 1
            actor.calls += 1
            if self.holder is actor:
                return False
            actor.state = ActorState.READY
            self._arrivals.append(actor)
        self.resume()
        self.await_turn(actor)
        return True

    def await_turn(self, actor: Actor) -> None:
        try:
            actor.gate.acquire()
        except BaseException:  # Ctrl-C, where the main thread is a rank.
            with self._mutex:
                if self.holder is actor:
                    actor.gate.acquire(blocking=False)
                else:
                    actor.state = ActorState.AWAY
                    self._arrivals = [other for other in self._arrivals if other is not actor]
            raise

    def resume(self, after: float = 0.0) -> None:
        """Hands out the turn if nobody has it, ``after`` that many seconds of standstill."""
        with self._mutex:
            if not self._vacant:
                return
            self._vacant = False
        self.now += after
        self._stalled_for += after
        self._pass_turn()

    def take_turn_from(self, actor: Actor, calls: int) -> None:
        """Lets the others go on, if the actor is still in the application's code."""
        with self._mutex:
            if self.holder is not actor or actor.depth or actor.calls != calls:
                return
            actor.state, self.holder = ActorState.AWAY, None
        self._pass_turn()

    def interrupt(self, raise_in: Callable[[Actor], None]) -> None:
        """Calls ``raise_in`` for each actor that is in the application's code."""
        with self._mutex:
            for actor in list(self.actors):
                if not actor.depth:
                    raise_in(actor)

    def has_arrivals(self) -> bool:
        return bool(self._arrivals)

    # Choosing

    def _pass_turn(self) -> None:
        while True:
            chosen = self._choose()
            with self._mutex:
                if self._arrivals and chosen is None:
                    continue
                if chosen is None or chosen.state is not ActorState.AWAY:
                    self.holder, self._vacant = chosen, chosen is None
                    if chosen:
                        chosen.state = ActorState.READY
                        chosen.gate.release()
                    return

    def _choose(self) -> Actor | None:
        if self._arrivals:
            with self._mutex:
                arrivals, self._arrivals = self._arrivals, []
            self.actors += [
                a for a in arrivals if a.state is ActorState.READY and a not in self.actors
            ]
            self._stalled_for = 0.0
        if self.stopping:
            return next(
                (actor for actor in self.actors if actor.state is not ActorState.AWAY), None
            )
        while True:
            ready = self._in_state(ActorState.READY)
            ranks = [actor for actor in ready if not actor.is_stream]
            if ranks:
                return self.random.choice(ready if self.eager else ranks)
            if self._wake_probed():
                continue
            pollers = self._in_state(ActorState.POLLING)
            expecting = self._any_expecting()
            if ready or expecting:
                group = self.random.choice([each for each in (ready, expecting, pollers) if each])
                if group is not expecting:
                    return self.random.choice(group)
                self.network.deliver([cell for cell in group[0].interest if cell.inbound])
            elif pollers:
                self._pass_time(all(actor.idle for actor in pollers))
                return self.random.choice(pollers)
            elif not (self.network.land_oldest() or self._end_standstill()):
                return None

    def _any_expecting(self) -> list[Actor]:
        """One of the actors, if any, that looked at a cell to which something is on its way."""
        first = self.random.randrange(len(self.actors) or 1)
        for actor in self.actors[first:] + self.actors[:first]:
            for cell in actor.interest:
                if cell.inbound:
                    return [actor]
        return []

    def _blocked(self) -> list[tuple[Actor, Wait]]:
        return [(actor, actor.wait) for actor in self._in_state(ActorState.BLOCKED) if actor.wait]

    def _in_state(self, state: ActorState) -> list[Actor]:
        return [actor for actor in self.actors if actor.state is state]

    def _wake_probed(self) -> bool:
        met = [actor for actor, wait in self._blocked() if wait.probe and wait.probe()]
        for actor in met:
            actor.wake()
        return bool(met)

    def _pass_time(self, idle: bool) -> None:
        self.now += _POLL_SECONDS if idle else _WORK_SECONDS
        self._idle_polls += idle
        if idle and self._idle_polls % _IDLE_POLLS_PER_LANDING == 0:
            self.network.land_oldest()
        self._expire()

    def _expire(self) -> bool:
        """Ends the wait that is most overdue, since its actor may go on to release the others."""
        overdue = [(actor, wait) for actor, wait in self._blocked() if wait.deadline <= self.now]
        if overdue:
            actor, wait = min(overdue, key=lambda pair: pair[1].deadline)
            wait.expired = True
            actor.wake()
        return bool(overdue)

    def _end_standstill(self) -> bool:
        """Expires a wait or reports a deadlock. False if an outside thread may yet act."""
        blocked = self._blocked()
        if not blocked or self._outsiders_may_act():
            return self._expire()
        earliest, first = min(blocked, key=lambda pair: pair[1].deadline)
        report = report_waits(self.actors)
        if first.deadline < math.inf and not first.inherited:
            earliest.standstill = f"No rank or stream could go on (seed {self.seed}):\n{report}"
            self.now = max(self.now, first.deadline)
            return self._expire()
        # Blame streams and collectives last: they only wait for some rank.
        lateness = {actor: (actor.is_stream, wait.collective) for actor, wait in blocked}
        least = min(lateness.values())
        for actor, wait in blocked:
            if lateness[actor] == least:
                wait.deadlock, wait.expired = report, first.deadline < math.inf
                actor.wake()
        return True

    def _outsiders_may_act(self) -> bool:
        if self._in_state(ActorState.AWAY):
            return True
        return self._stalled_for < _PATIENCE_SECONDS and any(
            not isinstance(thread, SimulatedThread) and thread not in self._bystanders
            for thread in threading.enumerate()
        )
