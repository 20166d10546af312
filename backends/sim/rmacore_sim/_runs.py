"""Schedules. Each is a strand of its own, which ``start`` forks and ``wait`` joins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from rmacore import api, toolkit
from rmacore.api import Counter, Local, Reduction, Remote
from rmacore_sim._actors import Actor
from rmacore_sim._clocks import Strand
from rmacore_sim._history import Operation
from rmacore_sim._issuer import Issuer
from rmacore_sim._memory import changed_bytes, packed

if TYPE_CHECKING:
    from rmacore_sim._transport import SimTransport


class _StepTransport:
    """The transport as steps see it: whichever thread serves them, they are the schedule's."""

    issuer: Issuer

    def __init__(self, transport: SimTransport) -> None:
        self._transport = transport

    def put(self, source: Local, target: Remote, signal: Counter | None, done: None) -> None:
        self.issuer.put(source, target, signal, done)

    def copy(self, source: Local, target: Local, reduction: Reduction | None) -> None:
        self.issuer.copy(source, target, reduction)

    def signal(self, counter: Counter, amount: int) -> None:
        self.issuer.signal(counter, amount)

    def read(self, counter: Counter) -> int:
        return self.issuer.read(counter, self._transport.process.scheduler.holder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class SimRun(toolkit.StepRun):
    """``sources`` are bytes that must not change during a run."""

    def __init__(
        self,
        transport: SimTransport,
        name: str,
        steps: Sequence[api.Step],
        lowered: toolkit.Lowered | None = None,
        sources: Sequence[Local] = (),
    ) -> None:
        self._steps = _StepTransport(transport)
        super().__init__(cast(toolkit.BaseTransport, self._steps), name, steps, lowered)
        self._owner, self._process = transport, transport.process
        self._strand = Strand(self._process.clocks, f"{self} of rank {self._process.rank}")
        # Stores to a window are found with their place and time, which makes a better report.
        self._sources = [
            source
            for source in sources
            if self._process.options.watches(source.nbytes) and not self._process.locate(source)
        ]
        self._contents: list[bytearray] = []
        self._unfinished = self._skipped = self._closed = False
        self._booked = 0
        self._pending_turns: set[int] = set()

    def start(self) -> None:
        with self._process.call() as actor:
            self._site = actor.site
            self._strand.learn(actor.strand.stamp())
            self._process.clocks.busy.add(self._strand)
            self._contents = [packed(source) for source in self._sources]
            self._steps.issuer = self._owner.issuer(self._strand, actor.site, "schedules")
            super().start()
            self._unfinished, self._skipped = True, False
            self._process.wake()

    def finish(self, timeout: float) -> None:
        with self._process.call() as actor:
            super().finish(timeout)
            self._unfinished = False
            actor.strand.learn(self._strand.stamp())
            self._process.clocks.busy.discard(self._strand)
            contents, self._contents = self._contents, []
            for source, content in zip(self._sources, contents, strict=False):
                if changed := changed_bytes(source, content):
                    self._process.report_changed_source(
                        f"{changed} of a source that was changed before the schedule's wait",
                        Operation("the reading of a source", self._strand.name, self._site),
                    )

    def close(self, abandoned: bool) -> None:
        with self._process.call(quiet=True):
            super().close(abandoned)
            if not self._closed:
                self._closed, self._sources, self._contents = True, [], []
                self._strand.retire()
                self._process.wake()

    # Calls that come by different streams, and from the rank itself, take effect in their order.

    def book_turn(self) -> int:
        self._booked += 1
        self._pending_turns.add(self._booked)
        return self._booked

    def end_turn(self, turn: int, skipped_start: bool = False) -> None:
        self._pending_turns.discard(turn)
        self._skipped = self._skipped or (skipped_start and not self._unfinished)
        self._process.wake()

    def start_in_turn(self, actor: Actor, turn: int | None) -> None:
        self._await_turn(actor, turn, self._owner.timeout)
        if self._unfinished:
            raise api.RmaError("the schedule's previous run is not over: wait for it again first")
        self.start()

    def finish_in_turn(self, actor: Actor, turn: int | None, timeout: float) -> None:
        self._await_turn(actor, turn, timeout)
        if self._skipped:
            raise api.RmaError("the schedule's start was skipped, after an error on its stream")
        if self._unfinished:
            self.finish(timeout)
        actor.strand.learn(self._strand.stamp())

    def _await_turn(self, actor: Actor, turn: int | None, timeout: float) -> None:
        place = self._booked + 1 if turn is None else turn
        what = f"a stream to reach an earlier call of {self}"

        def is_first() -> bool:
            return min(self._pending_turns, default=place) >= place

        if not self._owner.block(is_first, timeout, what):
            raise api.WaitTimeout(f"rank {self._owner.rank} waited {timeout:g} s for {what}")
