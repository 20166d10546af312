"""What ``bind`` needs of a schedule: that no rank is in a run, and then a change of its run."""

from __future__ import annotations

from rmacore._errors import RmaError
from rmacore._team.schedules import _BUSY, _IDLE, Schedule
from rmacore._team.windows import Window
from rmacore.toolkit._agreement import Round, agreed, require_agreement


def report_runs(schedule: Schedule, own: Round) -> None:
    """This rank's part in the round of ``bind``."""
    label, run = schedule._label, schedule._run
    if schedule._state == _BUSY and not schedule._stopped:
        raise RmaError(f"another thread is in a call of {label}, or one was interrupted")
    if schedule._queued_on and schedule._is_queued():
        raise RmaError(f"{label} is queued on a stream: synchronize() before bind")
    is_started = schedule._state != _IDLE
    if schedule._streamed and (is_over := getattr(run, "_is_over", None)):
        is_started |= not is_over()
    own.marks["started"] = is_started
    own.marks["cut short"] = schedule._stopped or (is_started and hasattr(run, "_has_met_bind"))
    own.hints["the runs"] = _runs_so_far(schedule)


def check_between_runs(schedule: Schedule, everyone: Round) -> bool:
    """Collective. Whether ``bind`` must give up a run, since on some rank that cannot end."""
    group, label = schedule._group, schedule._label
    if everyone.marks["cut short"]:
        return True
    if everyone.marks["started"]:
        ranks = group.gather(schedule._state != _IDLE)
        where = f"on rank {ranks.index(True)}" if any(ranks) else "on a stream"
        raise agreed(RmaError(f"{label} is started {where}: wait() for it before bind"))
    if "the runs" in everyone.differing:
        # Otherwise what one rank has sent would meet another's new arrays, or be lost.
        runs = group.gather(_runs_so_far(schedule))
        facts = [{} if n is None else {"the runs so far": n} for n in runs]
        require_agreement(f"bind of {label}", facts)
    return False


def use_windows(schedule: Schedule, windows: set[Window]) -> None:
    """From now on the schedule closes with these windows, and no others."""
    for window in schedule._windows - windows:
        window._users.pop(schedule, None)
    for window in windows - schedule._windows:
        window._users[schedule] = None
    schedule._arrays, schedule._pins, schedule._windows = (), (), windows


def replace_run(schedule: Schedule, planned: Schedule, call: str, is_cut_short: bool) -> None:
    """Collective. Frees the schedule's run, and has it go on with that of ``planned``."""
    group = schedule._group
    group.stop_together(call, [(schedule, is_cut_short)], False)
    if not is_cut_short:
        getattr(schedule._run, "_drop_arrays", tuple)()
    group.communicate(schedule._free)
    names = {"_identity": schedule._identity, "_label": schedule._label}
    vars(schedule).update(vars(planned) | names)
    schedule._state, schedule._runs = _IDLE, 0
    use_windows(planned, set())
    planned._leave()
    schedule._rejoin()


def _runs_so_far(schedule: Schedule) -> int | None:
    """None if that is not known, since a stream may have skipped some."""
    return None if schedule._streamed else schedule._runs
