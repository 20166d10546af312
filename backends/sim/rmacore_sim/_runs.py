"""Schedules. Each is a strand of its own, which ``start`` forks and ``wait`` joins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from rmacore import api, toolkit
from rmacore.api import Counter, Local, Reduction, Remote
from rmacore.toolkit._memory import stored
from rmacore_sim._clocks import Strand
from rmacore_sim._history import Operation
from rmacore_sim._issuer import MakeIssuer, SimIssuer
from rmacore_sim._memory import changed_bytes, packed
from rmacore_sim._process import Process


class _StepTransport:
    """The transport as steps see it: whichever thread serves them, they are the schedule's."""

    issuer: SimIssuer

    def __init__(self, transport: api.Transport, process: Process) -> None:
        self._transport, self._process = transport, process

    def put(self, source: Local, target: Remote, signal: Counter | None, done: None) -> None:
        self.issuer.put(source, target, signal, done)

    def copy(self, source: Local, target: Local, reduction: Reduction | None) -> None:
        self.issuer.copy(source, target, reduction)

    def signal(self, counter: Counter, amount: int) -> None:
        self.issuer.signal(counter, amount)

    def read(self, counter: Counter) -> int:
        return self.issuer.read(counter, self._process.scheduler.holder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class SimRun(toolkit.StepRun):
    """A schedule's steps, with a check that its ``sources`` do not change during a run."""

    def __init__(
        self,
        transport: api.Transport,
        process: Process,
        issuer: MakeIssuer,
        name: str,
        steps: Sequence[api.Step],
        lowered: toolkit.Lowered | None = None,
        sources: Sequence[Local] = (),
    ) -> None:
        self._steps = _StepTransport(transport, process)
        super().__init__(cast(toolkit.BaseTransport, self._steps), name, steps, lowered)
        self._process, self._make_issuer = process, issuer
        self._strand = Strand(self._process.clocks, f"{self} of rank {self._process.rank}")
        # Watch only the application's own arrays: stores to a window get a better report anyway.
        self._sources = [
            source
            for source in map(stored, sources)
            if self._process.options.watches(source.nbytes) and not self._process.locate(source)
        ]
        self._contents: list[bytearray] = []
        self._closed = False

    def start(self) -> None:
        with self._process.call() as actor:
            self._site = actor.site
            self._strand.join(actor.strand.stamp())
            self._process.clocks.busy.add(self._strand)
            self._contents = [packed(source) for source in self._sources]
            self._steps.issuer = self._make_issuer(self._strand, actor.site, "schedules")
            super().start()
            self._process.wake()

    def finish(self, timeout: float) -> None:
        with self._process.call() as actor:
            super().finish(timeout)
            actor.strand.join(self._strand.stamp())
            self._process.clocks.busy.discard(self._strand)
            contents, self._contents = self._contents, []
            for source, content in zip(self._sources, contents, strict=False):
                if changed := changed_bytes(source, content):
                    self._process.report_store_during(
                        f"{changed} of a source that was changed before the schedule's wait",
                        Operation("the reading of a source", self._strand.name, self._site),
                    )

    def _drop_arrays(self) -> None:
        super()._drop_arrays()
        self._sources = []
        if self._serial:
            self._steps.note_dropped(self._serial)

    def close(self, abandoned: bool) -> None:
        with self._process.call(quiet=True):
            super().close(abandoned)
            if not self._closed:
                self._closed, self._sources, self._contents = True, [], []
                self._strand.retire()
                self._process.wake()
