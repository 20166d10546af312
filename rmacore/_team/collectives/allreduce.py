"""``team.allreduce``. Every way folds in the same order, so all give the same bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from rmacore._native import core
from rmacore._planners.collectives.reductions import add_allreduce
from rmacore._team.calls import ALLREDUCE, ALLREDUCE_RECORD
from rmacore._team.collectives import elements, ops
from rmacore._team.collectives.elements import Elements
from rmacore._team.collectives.opening import Checked, Opening, begin
from rmacore._team.collectives.runner import Runner, nodes_of
from rmacore._team.group import Group
from rmacore.api import Reduction
from rmacore.toolkit._agreement import reduced, reducing_record

_OPENING = Opening(ALLREDUCE, ["op", "the value"])
# Up to this size an array rides in a round's record, as in _native/binding/allreduce.c.
_SMALL_BYTES = 32 << 10
# Lengths are planned for in 2**3 classes to a power of two, which keeps the ranks' shares even.
_FINENESS = 3


def allreduce(runner: Runner, value: Any, op: Any, out: Any, merged: bytes | None = None) -> Any:
    """Plain numbers and small arrays ride in the first round, if every rank gives the same kind.

    ``merged`` is the outcome of that round, if it has been made and has shown that they do not.
    """
    group = runner.group
    if not merged and (
        record := core.allreduce_record(ALLREDUCE_RECORD, group.rank, value, op, out)
    ):
        merged = group.agreement.merge(record)
        if (result := core.allreduce_result(merged, value, out, group.size)) is not None:
            return result
    (result, source, target), _ = begin(runner, _OPENING, _check, (value, op, out), merged)
    if source is None:
        return ops.fold_numbers(group.gather(result), op)
    if source.nbytes <= _SMALL_BYTES and group.transport.capabilities.host_memory:
        _reduce_in_a_round(group, source, target, op)
    else:
        _reduce_by_plan(runner, source, target, op)
    if not target.dtype.isnative:
        ops.restore_byte_order(group, target)
    return result


def _check(group: Group, value: Any, op: Any, out: Any) -> Checked[tuple[Any, Any, Any]]:
    op = ops.op_or_mean(op)
    if ops.is_number(value):
        if out is not None:
            raise TypeError(f"out needs the value to be an array, not {type(value).__name__}")
        return (ops.number(value, op), None, None), (op, "a number"), None
    source, dtype = ops.operand(group, value, op)
    if out is None:
        on_host = not elements.on_device(source)
        out, target = elements.new_array(group, source.shape, dtype, on_host=on_host)
    else:
        elements.check_out(target := elements.writable(group, out), source.shape, dtype)
        source = elements.safe_source(group, source, target)
    return (out, source, target), (op, elements.described(source.shape, dtype)), None


def _reduce_in_a_round(group: Group, source: Elements, target: Elements, op: ops.OpOrMean) -> None:
    fold, *divide = ops.reductions_of(op, source.dtype)
    data = elements.on_host(group, source).tobytes()
    merged = group.agreement.merge(
        reducing_record(ALLREDUCE, 0, Reduction(*fold), group.rank, data)
    )
    total = np.frombuffer(reduced(merged), (divide or [fold])[0].dtype)
    if divide:
        with np.errstate(all="ignore"):
            total = total / np.array(group.size).astype(total.dtype)
    elements.copy(group, total, target)


def _reduce_by_plan(runner: Runner, source: Elements, target: Elements, op: ops.OpOrMean) -> None:
    group, dtype = runner.group, source.dtype
    nbytes = runner.length_class(source.nbytes, _FINENESS)
    plan = runner.find(key := (ALLREDUCE, nbytes, op, dtype))
    if plan is None:
        array, reductions = ops.folding(nbytes, op, range(3)), ops.reductions_of(op, dtype)
        plan = runner.keep(
            key,
            ALLREDUCE,
            lambda plan: add_allreduce(
                plan, group.rank, nodes_of(group), array, ops.is_exact(dtype), runner.is_mapped()
            ),
            3,
            reductions,
        )
        plan.divisors = ops.divisors(group, reductions, nbytes)
    plan.run([source, None if source is target and group.size == 1 else target, plan.divisors])
