"""Draws each family of cases as bars: rmacore's speed over the best peer's. Needs Matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.results import Result

_FAMILIES = {"pattern": "patterns", "cost": "costs", "collective": "costs", "app": "programs"}


def draw(results: Sequence[Result], folder: Path, prefix: str) -> None:
    """Writes an SVG file for each family that was measured, and one for the fast link."""
    families: dict[str, list[Result]] = {}
    for result in results:
        if result.best("peer") and result.measured("rmacore"):
            family = _FAMILIES.get(result.name.partition("/")[0], "speed")
            if result.setting == "fast link":
                family = "fast-link"
            families.setdefault(family, []).append(result)
    folder.mkdir(parents=True, exist_ok=True)
    # Text stays text, and nothing in the file changes unless a figure does.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rmacore"}):
        for family, members in families.items():
            metadata = {"Date": None, "Creator": None}
            _figure(members).savefig(folder / f"{prefix}{family}.svg", metadata=metadata)


def _figure(results: Sequence[Result]) -> Figure:
    names = list(dict.fromkeys(t.contender for r in results for t in r.measured("rmacore")))
    figure = Figure(figsize=(9, 1.4 + 0.5 * len(results)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    legend: dict[str, Any] = {}
    for row, result in enumerate(results):
        for timing in result.measured("rmacore"):
            ratio, place = result.ratio(timing), names.index(timing.contender)
            assert ratio is not None
            y = row - 0.4 + (place + 0.5) * height
            # Bars grow from 1, so a loss points left.
            legend[timing.contender] = axes.barh(y, ratio.median - 1, height, 1, color=f"C{place}")
            axes.plot([ratio.low, ratio.high], [y, y], color="black", linewidth=1)
        if result.must is not None:
            legend["target"] = axes.vlines(result.must, row - 0.45, row + 0.45, "C3")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(results)), [result.title for result in results])
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the best peer's (median and quartiles)")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    return figure
