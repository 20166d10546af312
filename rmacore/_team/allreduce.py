"""Reductions over a team. Each element is folded in rank order, so all ranks get the same bits."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import checks
from rmacore._memory.arrays import describe
from rmacore._native import core
from rmacore._team.group import Group, dumps
from rmacore._team.regions.operands import check_reachable, whole
from rmacore._team.regions.ports import ArrayPort
from rmacore.api import Reduction
from rmacore.toolkit._agreement import bare_record, reduced, reducing_record
from rmacore.toolkit._memory import reduction_code

_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# Up to this size every rank folds everything; above it each folds one share.
_SMALL_BYTES = 32 << 10

_FOLD_WIDTH = 64

_CALL = "allreduce()"
_BARE = bare_record(_CALL)


def allreduce(group: Group, value: Any, op: str) -> Any:
    """Plain numbers and small arrays ride in the first round, if every rank gives the same kind.

    Otherwise each rank sees that in the merged record, and all go on to the general way.
    """
    merged = group.agreement.merge(core.allreduce_record(_BARE, group.rank, value, op) or _BARE)
    result = core.allreduce_result(merged, value)
    if result is None:
        group.agreement.check_call(_CALL, merged)
        return _allreduce_anything(group, value, op)
    return result


def _allreduce_anything(group: Group, value: Any, op: str) -> Any:
    def check() -> Any:
        name = checks.op(op, checks.BASIC_OPS)
        return _number(value, name) if _is_number(value) else _host_array(group, value, name)

    def facts(own: Any) -> dict[str, object]:
        kind = _described(own.shape, own.dtype) if isinstance(own, np.ndarray) else "a number"
        return {"op": op, "the value": kind}

    own = group.together(_CALL, check, facts)
    if not isinstance(own, np.ndarray):
        return _fold_in_runs(functools.partial(_fold_numbers, op=op), group.gather(own))
    if own.nbytes <= _SMALL_BYTES:
        native = own.astype(own.dtype.newbyteorder("="), order="C")
        reduction = Reduction(checks.op(op), native.dtype)
        merged = group.agreement.merge(
            reducing_record(_CALL, 0, reduction, group.rank, native.tobytes())
        )
        result = np.frombuffer(reduced(merged), native.dtype).astype(own.dtype).reshape(own.shape)
    else:
        result = _fold_shares(group, own, op)
    array = None if own is value else describe(value)
    return group.transport.xp.asarray(result) if array and array.on_device else result


@functools.lru_cache(maxsize=64)
def _described(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    return f"an array of shape {shape} and dtype {dtype}"


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if isinstance(value, np.generic):
        return isinstance(value.item(), numbers.Number) and value.dtype.kind not in "mM"
    return isinstance(value, int | float | numbers.Number)


def _number(value: Any, op: str) -> Any:
    number = value.item() if isinstance(value, np.generic) else value
    if op != "sum" and isinstance(number, complex):
        raise TypeError(f"cannot take the {op} of complex numbers")
    return number


def _host_array(group: Group, value: Any, op: checks.Op) -> NDArray[Any]:
    if type(value) is np.ndarray and value.dtype.kind in "iuf":
        return value
    array = describe(np.asarray(value) if isinstance(value, list | tuple) else value)
    if array is None:
        raise TypeError(f"allreduce takes a number or an array, not {type(value).__name__}")
    reduction_code(Reduction(op, array.dtype.newbyteorder("=")))
    host = np.empty(array.shape, array.dtype)
    target = describe(host)
    assert target is not None
    source = ArrayPort(array).local(whole(array).form)
    check_reachable(group, source)
    group.transport.copy(source, ArrayPort(target).local(whole(target).form))
    # Truths are counted, as numpy.sum does.
    return host.astype(np.int64) if op == "sum" and host.dtype == bool else host


def _fold_in_runs(fold: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
    """Folds each run of 64 ranks' values, and then those results in the same way."""
    while len(values) > _FOLD_WIDTH:
        starts = range(0, len(values), _FOLD_WIDTH)
        values = [fold(values[start : start + _FOLD_WIDTH]) for start in starts]
    return fold(values)


def _fold_numbers(values: Sequence[Any], op: str) -> Any:
    if op == "sum":
        return functools.reduce(operator.add, values, 0)
    not_a_number = next((value for value in values if value != value), None)
    return not_a_number or (min(values) if op == "min" else max(values))


def _fold(arrays: Sequence[NDArray[Any]], op: str) -> NDArray[Any]:
    result = np.array(arrays[0])
    with np.errstate(all="ignore"):
        for array in arrays[1:]:
            _UFUNCS[op](result, array, out=result)
    return result


def _fold_shares(group: Group, own: NDArray[Any], op: str) -> NDArray[Any]:
    shares = np.array_split(own.reshape(-1), group.size)
    # As bytes, since pickling may change an array's byte order.
    received = group.deliver({rank: dumps(share.tobytes()) for rank, share in enumerate(shares)})
    parts = [np.frombuffer(data, own.dtype) for data in received.values()]
    folded = group.gather(_fold_in_runs(functools.partial(_fold, op=op), parts).tobytes())
    return np.frombuffer(bytearray().join(folded), own.dtype).reshape(own.shape)
