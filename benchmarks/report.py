"""Results as text: each case in full as it ends, and a Markdown summary at the end."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks.results import Result, Timing


def duration(seconds: float) -> str:
    for unit, scale in ("µs", 1e6), ("ms", 1e3):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def in_full(result: Result) -> str:
    rows = []
    ours = result.measured("rmacore", "variant")
    others = sorted(result.measured("peer", "limit", "computing"), key=lambda t: (t.role, t.median))
    for timing in ours + others:
        notes = [str(v) if k == "explain" else f"{k}: {v}" for k, v in timing.notes.items()]
        if timing.role != "computing" and (share := result.communicating(timing)) is not None:
            notes.insert(0, f"communicating: {share:.0%}")
        rows.append(
            [
                f"  {timing.contender}",
                timing.method,
                duration(timing.median),
                _ratio(result, timing) if timing in ours else "",
                " ".join([result.verdict(timing), _against_shm(result, timing), *notes]).strip(),
            ]
        )
    where = "" if result.setting == "mapped" else f", {result.setting}"
    lines = [f"{result.name}{where}: {result.title}. Target: {_target(result) or 'none'}"]
    lines += ["  ".join(row).rstrip() for row in _aligned(rows)]
    for timing in result.timings:
        if timing.error:
            lines.append(f"  FAILED {timing.contender}, {timing.method}:")
            lines.append(textwrap.indent(timing.error, "    "))
    return "\n".join(lines)


def summary(results: Sequence[Result]) -> str:
    """A row a case: rmacore's time and its speed over the best peer's, with the quartiles."""
    settings = itertools.groupby(results, lambda result: result.setting)
    return "\n\n".join(f"{name.capitalize()}\n\n{_summary([*some])}" for name, some in settings)


def _applications(results: Sequence[Result]) -> Iterator[dict[str, str]]:
    """A row for each of rmacore's programs, beside the best twin and the best that sends."""
    for result in results:
        for timing in result.measured("rmacore", "variant"):
            twins = [twin for twin in result.measured("peer") if timing.mpi in ("", twin.mpi)]
            rivals = {"Best twin": twins}
            if result.setting == "mapped":
                rivals["Best without shared windows"] = [
                    t for t in twins if not t.notes["one node"]
                ]
            on = timing.contender + (", one array" if timing.notes["one node"] else "")
            row = {"Application": result.title, "Target": _target(result), "On": on}
            row["Step, communicating, lines"] = _step(result, timing)
            for heading, some in rivals.items():
                twin = min(some, key=lambda twin: twin.median, default=None)
                row[heading] = (
                    f"{_ratio(result, timing, twin)}: {_step(result, twin)}" if twin else ""
                )
            yield row | {"Verdict": result.verdict(timing)}


def _step(result: Result, timing: Timing) -> str:
    share = result.communicating(timing)
    return f"{duration(timing.median)}, {share:.0%}, {timing.notes['lines']}"


def _summary(results: Sequence[Result]) -> str:
    applications = [result for result in results if result.best("computing")]
    others = [result for result in results if not result.best("computing")]
    return table([*_applications(applications), *_cases(others)])


def _cases(results: Sequence[Result]) -> list[dict[str, str]]:
    names = dict.fromkeys(t.contender for result in results for t in result.measured("rmacore"))
    libraries = dict.fromkeys(t.mpi for result in results for t in result.measured("peer"))
    rows = []
    for result in results:
        row = {"Case": result.title, "Target": _target(result), **dict.fromkeys(names, "")}
        for timing in result.measured("rmacore"):
            missed = "**missed**" if result.verdict(timing) == "MISSED" else ""
            parts = duration(timing.median), _ratio(result, timing), missed
            row[timing.contender] = ", ".join(filter(None, parts))
        for mpi in libraries:
            peer = result.best("peer", mpi)
            who = peer and (peer.method if mpi else f"{peer.contender}: {peer.method}")
            heading = f"Best peer on {mpi}" if mpi else "Best peer"
            row[heading] = f"{duration(peer.median)}, {who}" if peer else ""
        if result.setting == "mapped":
            limit = result.best("limit")
            row["Limit"] = duration(limit.median) if limit else ""
        rows.append(row)
    return rows


def table(rows: Iterable[Mapping[str, object]]) -> str:
    """Markdown, with a new table wherever the keys change."""
    groups: list[list[list[str]]] = []
    for row in rows:
        if not groups or groups[-1][0] != list(row):
            groups.append([list(row), ["---"] * len(row)])
        groups[-1].append([f"{v:.3g}" if isinstance(v, float) else str(v) for v in row.values()])
    texts = ("\n".join(f"| {' | '.join(row)} |" for row in _aligned(group)) for group in groups)
    return "\n\n".join(texts)


def _aligned(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def _target(result: Result) -> str:
    if result.within is not None:
        return f"under {duration(result.within)}"
    goal = "" if result.goal is None else f", goal {result.goal:.3g}x"
    own = {f"{t.contender} {t.must:.3g}x" for t in result.measured("rmacore") if t.must}
    return "; ".join([*([] if result.must is None else [f"{result.must:.3g}x{goal}"]), *own])


def _ratio(result: Result, timing: Timing, peer: Timing | None = None) -> str:
    ratio = result.ratio(timing, peer)
    return f"{ratio.median:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})" if ratio else ""


def _against_shm(result: Result, timing: Timing) -> str:
    for shm in result.measured("rmacore"):
        if shm.contender == "rmacore shm" and timing.role == "rmacore" and timing is not shm:
            return f"[{timing.median / shm.median - 1:+.0%} on shm's time]"
    return ""
