"""What was measured, and the ratios that follow from it."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks.case import Setting

Role = Literal["rmacore", "variant", "peer", "limit", "computing"]
"""Targets apply to ``rmacore``. A ``variant`` is another way to use it."""


class Spread(NamedTuple):
    """The quartiles of some samples."""

    low: float
    median: float
    high: float


@dataclass
class Timing:
    """One method of one contender. Sample ``i`` of every timing comes from the same round."""

    contender: str
    method: str
    role: Role
    seconds: list[float] = field(default_factory=list)
    notes: dict[str, object] = field(default_factory=dict)
    error: str | None = None
    mpi: str = ""
    """The library, if it is compared only with the peers on that one."""
    must: float | None = None
    """A target of its own, in place of the result's."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Result:
    """A case. ``must`` and ``goal`` are ratios; ``within`` is a limit in seconds."""

    name: str
    title: str
    must: float | None = None
    goal: float | None = None
    within: float | None = None
    timings: list[Timing] = field(default_factory=list)
    setting: Setting = "mapped"

    def measured(self, *roles: Role) -> list[Timing]:
        return [t for t in self.timings if t.role in roles and t.seconds and not t.error]

    def best(self, role: Role, mpi: str = "") -> Timing | None:
        rivals = (timing for timing in self.measured(role) if mpi in ("", timing.mpi))
        return min(rivals, key=lambda timing: timing.median, default=None)

    def ratio(self, timing: Timing, peer: Timing | None = None) -> Spread | None:
        """A peer's time, or the best's, over this one's: by round, so that slow spells cancel."""
        peer = peer or self.best("peer", timing.mpi)
        if peer is None:
            return None
        ratios = [theirs / ours for theirs, ours in zip(peer.seconds, timing.seconds, strict=False)]
        return Spread(*np.quantile(ratios, [0.25, 0.5, 0.75]).tolist())

    def communicating(self, timing: Timing) -> float | None:
        """The share of an application's step that is not spent in its kernels."""
        kernels = self.best("computing")
        spread = kernels and self.ratio(timing, kernels)
        return spread and max(0, 1 - spread.median)

    def verdict(self, timing: Timing) -> str:
        if timing.role != "rmacore":
            return ""
        if self.within is not None:
            return "met" if timing.median < self.within else "MISSED"
        ratio, must = self.ratio(timing), timing.must or self.must
        if ratio is None or must is None:
            return ""
        if self.goal is not None and ratio.median >= self.goal:
            return "goal met"
        return "met" if ratio.median >= must else "MISSED"

    def as_json(self) -> dict[str, Any]:
        record = asdict(self)
        for timing, entry in zip(self.timings, record["timings"], strict=True):
            if timing.seconds and not timing.error:
                ratio = self.ratio(timing)
                entry.update(median=timing.median, verdict=self.verdict(timing))
                entry.update(communicating=self.communicating(timing))
                entry.update(ratio_to_best_peer=ratio and ratio._asdict())
        return record
