"""Schedules. Each is a strand of its own, which ``start`` forks and ``wait`` joins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from rmacore import api, toolkit
from rmacore.api import Counter, Local, Reduction, Remote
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
        self._closed = False

    def start(self) -> None:
        with self._process.call() as actor:
            self._site = actor.site
            self._strand.learn(actor.strand.stamp())
            self._process.clocks.busy.add(self._strand)
            self._contents = [packed(source) for source in self._sources]
            self._steps.issuer = self._owner.issuer(self._strand, actor.site, "schedules")
            super().start()
            self._process.wake()

    def finish(self, timeout: float) -> None:
        with self._process.call() as actor:
            super().finish(timeout)
            actor.strand.learn(self._strand.stamp())
            self._process.clocks.busy.discard(self._strand)
            contents, self._contents = self._contents, []
            for source, content in zip(self._sources, contents, strict=False):
                if changed := changed_bytes(source, content):
                    self._process.report_store_during(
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
