"""``team.scan``: the reduction over the ranks up to this one."""

from __future__ import annotations

from typing import Any

import numpy as np

from rmacore._errors import checks
from rmacore._planners.collectives.reductions import add_scan
from rmacore._team.collectives import elements, ops
from rmacore._team.collectives.elements import Elements
from rmacore._team.collectives.opening import Checked, Opening, begin
from rmacore._team.collectives.runner import Runner
from rmacore._team.group import Group

_CALL = "scan()"
_OPENING = Opening(_CALL, ["op", "exclusive", "the value"])


def scan(runner: Runner, value: Any, op: Any, exclusive: Any) -> Any:
    (result, source, target), _ = begin(runner, _OPENING, _check, (value, op, exclusive))
    if source is None:
        values = runner.group.gather(result)
        # If one rank's numbers do not combine, neither do the last rank's, so all raise.
        if longest := values[: len(values) - bool(exclusive)]:
            ops.fold_numbers(longest, op)
        values = values[: runner.group.rank + (not exclusive)]
        return ops.fold_numbers(values, op) if values else type(result + 0)(ops.IDENTITIES[op])
    _scan_array(runner, source, target, op, bool(exclusive))
    return result


def _check(group: Group, value: Any, op: Any, exclusive: Any) -> Checked[tuple[Any, Any, Any]]:
    op = checks.op(op)
    if not isinstance(exclusive, bool | np.bool_):
        raise TypeError(f"exclusive must be True or False, not {exclusive!r}")
    if exclusive and op not in ops.IDENTITIES:
        raise ValueError(f"an exclusive scan takes 'sum' or 'prod', not {op!r}")
    if ops.is_number(value):
        return (ops.number(value, op), None, None), (op, bool(exclusive), "a number"), None
    source, dtype = ops.operand(group, value, op)
    result, target = elements.new_array(group, source.shape, dtype)
    kind = elements.described(source.shape, dtype)
    return (result, source, target), (op, bool(exclusive), kind), None


def _scan_array(
    runner: Runner, source: Elements, target: Elements, op: checks.Op, exclusive: bool
) -> None:
    group = runner.group
    nbytes = runner.length_class(source.nbytes)
    key, array = (_CALL, nbytes, op, source.dtype, exclusive), ops.folding(nbytes, op, range(2))
    plan = runner.find(key) or runner.keep(
        key,
        _CALL,
        lambda plan: add_scan(plan, group.rank, group.size, array, exclusive),
        2,
        ops.reductions_of(op, source.dtype),
    )
    plan.run([source, target])
    if exclusive and not group.rank:
        elements.fill(group, target, np.array(ops.IDENTITIES[op]).astype(target.dtype))
    elif not target.dtype.isnative:
        ops.restore_byte_order(group, target)
