"""Joins a rank's plan to its peers' by counters and staging, and makes a run of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from rmacore import toolkit
from rmacore._planners.collectives.steps import (
    STAGING,
    AwaitPeer,
    CollectivePlan,
    Event,
    Inlet,
    PlainStep,
    Position,
    RepeatSteps,
    SignalPeer,
)
from rmacore._team.collectives.elements import is_same
from rmacore._team.collectives.ops import needs_host
from rmacore._team.group import Group
from rmacore._team.regions.reductions import accepted
from rmacore.api import (
    Await,
    Copy,
    Counter,
    Form,
    Local,
    Put,
    Reduction,
    Remote,
    Repeat,
    Run,
    Scratch,
    Signal,
    Step,
    Transport,
)
from rmacore.toolkit._agreement import Round
from rmacore.toolkit._engine import PROCESS
from rmacore.toolkit._memory import Converted, cast_of, stored
from rmacore.toolkit._node.program import NativeRun

_CACHED_BYTES = 16 << 20


class Wiring:
    """Collective. A plan, with a counter for each peer and event that it awaits."""

    def __init__(self, group: Group, call: str, plan: CollectivePlan, staging: Scratch) -> None:
        self._transport = group.transport
        self._plan = plan
        self._staging = staging
        self._counters: dict[tuple[int, Event], Counter] = {}

        def invite(_: Round) -> dict[int, object]:
            slots: dict[int, dict[Event, int]] = defaultdict(dict)
            for peer, event in plan.awaited:
                counter = self._transport.new_counter(f"{event!r} of {call} with rank {peer}")
                self._counters[peer, event], slots[peer][event] = counter, counter.slot
            return {
                peer: (own, [staging.offset + start for start in plan.inlets.get(peer, ())])
                for peer, own in slots.items()
            }

        try:
            told, _ = group.swap(call, invite)
        except MemoryError:
            self.release()
            raise
        self._their_slots = {peer: slots for peer, (slots, _) in told.items()}
        self._their_inlets = {peer: inlets for peer, (_, inlets) in told.items()}

    def release(self) -> None:
        """Frees the counters. That is safe after any whole run, which awaits every signal."""
        while self._counters:
            self._transport.free_counter(self._counters.popitem()[1])

    def tune(self, run: Run) -> None:
        """The caller will soon read a result, so one that fits the last cache is left there."""
        if isinstance(run, NativeRun) and self._plan.longest <= _CACHED_BYTES:
            run.keep_targets_cached()

    def steps(
        self, buffers: Sequence[Local | None], reductions: Sequence[Reduction], runs: int = 0
    ) -> list[Step]:
        """The plan over these buffers, after so many ``runs`` with the same counters."""
        steps: list[Step] = []
        for step in self._plan.steps:
            if isinstance(step, RepeatSteps):
                lowered = (self._step(each, buffers, reductions, runs) for each in step.steps)
                if kept := [pair for pair in zip(lowered, step.advances, strict=True) if pair[0]]:
                    steps.append(Repeat(step.times, *zip(*kept, strict=True)))
            elif plain := self._step(step, buffers, reductions, runs):
                steps.append(plain)
        return steps

    def _step(
        self,
        step: PlainStep,
        buffers: Sequence[Local | None],
        reductions: Sequence[Reduction],
        runs: int,
    ) -> Await | Signal | Put | Copy | None:
        if isinstance(step, AwaitPeer):
            period = self._plan.awaited[key := (step.peer, step.event)]
            return Await(self._counters[key], step.times + runs * period, period, step.peer)
        if isinstance(step, SignalPeer):
            return Signal(self._counter_on(*step))
        source = self._bytes(step.source, step.nbytes, buffers)
        assert source
        if isinstance(inlet := step.target.buffer, Inlet):
            slot = self._slot(inlet, step.target.start, step.nbytes)
            return Put(source, slot, self._counter_on(inlet.peer, "arrived"))
        target = self._bytes(step.target, step.nbytes, buffers)
        reduction = None if step.reduction is None else reductions[step.reduction]
        if target is None or (is_same(source, target) and not reduction):
            return None
        return Copy(source, target, reduction)

    def _counter_on(self, peer: int, event: Event) -> Counter:
        return Counter(peer, self._their_slots[peer][event])

    def _slot(self, inlet: Inlet, start: int, nbytes: int) -> Remote:
        start += self._their_inlets[inlet.peer][inlet.number]
        return Remote(Form.run(nbytes, start), self._staging.segment, inlet.peer)

    def _bytes(self, at: Position, nbytes: int, buffers: Sequence[Local | None]) -> Local | None:
        if isinstance(at.buffer, Inlet):
            return mapped(self._transport, self._slot(at.buffer, at.start, nbytes))
        if at.buffer == STAGING:
            segment, offset, _ = self._staging
            on_device = not self._transport.capabilities.host_memory
            form = Form.run(nbytes, offset + at.start)
            return Local(form, segment.address, segment.owner, on_device)
        whole = buffers[at.buffer]
        return whole and whole.cut(at.start, nbytes)


def mapped(transport: Transport, place: Remote) -> Local:
    """A mapped rank's bytes, as this process sees them."""
    address = transport.mapped(place.segment, place.rank)
    assert address
    return Local(place.form, address, place.segment.owner)


def plan_run(
    transport: Transport, name: str, steps: Sequence[Step], reductions: Sequence[Reduction]
) -> Run:
    """A run of steps that have these reductions. The core makes those that the transport cannot."""
    handed = {reduction: _handed(transport, reduction) for reduction in reductions}
    if None in handed.values():
        return run_on_host(transport, name, steps)

    def with_handed(step: Any) -> Any:
        if isinstance(step, Repeat):
            return step._replace(steps=[*map(with_handed, step.steps)])
        reduces = isinstance(step, Copy) and step.reduction
        return step._replace(reduction=handed[step.reduction]) if reduces else step

    if any(given is not taken for given, taken in handed.items()):
        steps = [*map(with_handed, steps)]
    return transport.plan_steps(name, steps)


def _handed(transport: Transport, reduction: Reduction) -> Reduction | None:
    return None if needs_host(transport, reduction.dtype) else accepted(transport, reduction)


def run_on_host(
    transport: Transport, name: str, steps: Sequence[Step], lowered: toolkit.Lowered | None = None
) -> Run:
    """A run whose reductions and casts the transport never sees."""
    return toolkit.StepRun(cast(Any, _ComputingOnHost(transport)), name, steps, lowered)


class _ComputingOnHost:
    """A transport, whose reductions and casts within the rank are made by the native engine."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.engine = getattr(transport, "engine", PROCESS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        if reduction is None and not cast_of(source, target):
            self._transport.copy(source, target)
            return
        total = self._downloaded(target)
        toolkit.copy(self._downloaded(source), total, reduction)
        if target.on_device:
            self._transport.copy(stored(total), stored(target))

    def _downloaded(self, side: Local) -> Local:
        if not side.on_device:
            return side
        on_host = toolkit.local_bytes(np.empty(stored(side).nbytes, np.uint8))
        self._transport.copy(stored(side), on_host)
        if isinstance(side, Converted):
            return Converted(on_host.form, on_host.address, on_host.owner, cast=side.cast)
        return on_host
