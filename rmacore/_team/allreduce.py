"""Reductions over a team. Each element is folded in rank order, so all ranks get the same bits."""

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore._errors import checks
from rmacore._memory.arrays import describe
from rmacore._native import core
from rmacore._team.group import Group, dumps, head_of, require_agreement
from rmacore._team.regions.operands import check_reachable, whole
from rmacore._team.regions.ports import ArrayPort
from rmacore.api import Reduction
from rmacore.toolkit._memory import reduction_code

_UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# Up to this size every rank folds everything; above it each folds one share.
_SMALL_BYTES = 32 << 10

_CALL = "allreduce()"
_HEAD = head_of(_CALL)


def allreduce(group: Group, value: Any, op: str) -> Any:
    """Plain numbers and small arrays are folded natively, if every rank gives the same kind.

    Otherwise each rank sees that from the same entries, and all go on to the general way.
    """
    own = core.allreduce_entry(_HEAD, value, op)
    entries = group.allgather(own)
    result = core.allreduce_result(_HEAD, own, entries, value)
    if result is None:
        group.without_heads(_CALL, entries)
        return _allreduce_anything(group, value, op)
    return result


def _allreduce_anything(group: Group, value: Any, op: str) -> Any:
    def check() -> tuple[Any, object]:
        name = checks.op(op, checks.BASIC_OPS)
        own = _number(value, name) if _is_number(value) else _host_array(group, value, name)
        if not isinstance(own, np.ndarray):
            return own, (name, "a number", own)
        # As bytes, which pickle many times faster than an array.
        data = own.tobytes() if own.nbytes <= _SMALL_BYTES else None
        return own, (name, _described(own.shape, own.dtype), data)

    own, entries = group.share(_CALL, check)
    if any(entry[:2] != entries[0][:2] for entry in entries):
        require_agreement(_CALL, [{"op": e[0], "the value": e[1]} for e in entries])
    values = [entry[2] for entry in entries]
    if not isinstance(own, np.ndarray):
        return _fold_numbers(values, op)
    if own.nbytes <= _SMALL_BYTES:
        result = _fold([np.frombuffer(data, own.dtype) for data in values], op).reshape(own.shape)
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
    folded = group.gather(_CALL, _fold(parts, op).tobytes())
    return np.frombuffer(bytearray().join(folded), own.dtype).reshape(own.shape)
