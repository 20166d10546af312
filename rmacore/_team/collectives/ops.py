"""What each ``op`` of a collective means, for arrays and for Python's numbers."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast, get_args

import numpy as np

from rmacore._errors import checks
from rmacore._memory.forms import Form
from rmacore._planners.collectives.reductions import RUN, Folding
from rmacore._team.collectives import elements
from rmacore._team.collectives.elements import Buffer, Elements
from rmacore._team.group import Group
from rmacore.api import Reduction, Transport
from rmacore.toolkit._agreement import agreed
from rmacore.toolkit._memory import NonAtomicReduction, check_byte_order, reduction_code

OpOrMean = Literal["sum", "min", "max", "prod", "and", "or", "xor", "mean"]

_OPS_AND_MEAN = get_args(OpOrMean)
_DIVISOR_BYTES = 4 << 10


def op_or_mean(value: Any) -> OpOrMean:
    return checks.op(value, _OPS_AND_MEAN)


# Arrays


@functools.lru_cache(maxsize=128)
def reductions_of(op: OpOrMean, dtype: np.dtype[Any]) -> Sequence[Reduction]:
    """The one that folds and, for a mean, the one that divides. ``TypeError`` if there is none."""
    if op != "mean":
        reduction_code(fold := NonAtomicReduction(op, dtype))
        return [fold]
    if not (dtype.kind in "fc" or dtype.name == "bfloat16"):
        raise TypeError(
            f"cannot take the mean of dtype {dtype}: that needs floats, so use astype(), or divide "
            "the sum"
        )
    check_byte_order(op, dtype)
    real = np.empty(0, dtype).real.dtype
    return [NonAtomicReduction("sum", dtype), NonAtomicReduction(cast(Any, "divide"), real)]


def needs_host(transport: Transport, dtype: np.dtype[Any]) -> bool:
    """Whether the transport's GPU lacks the dtype."""
    return dtype.char in "gG" and not transport.capabilities.host_memory


def check_plannable(group: Group, op: OpOrMean, dtype: np.dtype[Any]) -> None:
    reductions_of(op, dtype)
    if needs_host(group.transport, dtype):
        raise TypeError(f"a schedule on the GPU cannot take the {op} of dtype {dtype}")


def folding(nbytes: int, op: OpOrMean, buffers: Sequence[int], first_reduction: int = 0) -> Folding:
    """``buffers`` are the numbers of the source, the target and, for a mean, the divisors."""
    divide = (buffers[2], first_reduction + 1) if op == "mean" else None
    # Of 0.0 and -0.0, a minimum or a maximum keeps the first.
    return Folding(
        nbytes, buffers[0], buffers[1], first_reduction, op not in ("min", "max"), divide
    )


def is_exact(dtype: np.dtype[Any]) -> bool:
    """Whether reductions give the same bits in any order."""
    return dtype.kind in "biu"


def divisors(group: Group, reductions: Sequence[Reduction], nbytes: int) -> Buffer:
    """For a mean, at least ``nbytes`` of the team's size."""
    if len(reductions) == 1:
        return None
    dtype = reductions[1].dtype
    values = np.full(_DIVISOR_BYTES // dtype.itemsize, group.size).astype(dtype)
    _, block = elements.new_array(group, values.shape, dtype)
    elements.copy(group, values, block)
    place = elements.as_local(block)
    assert place
    form = Form.run(_DIVISOR_BYTES).repeated(nbytes // _DIVISOR_BYTES + 1, 0)
    return place.address, form.code, form, place.owner, place.on_device


def operand(group: Group, value: Any, op: OpOrMean) -> tuple[Elements, np.dtype[Any]]:
    """An array as it is folded, and the dtype of its result. They differ in byte order at most."""
    array = elements.readable(group, value, "the value", "a number or an array")
    dtype = array.dtype
    if dtype.kind == "b" and op == "sum":
        # Truths are counted, as numpy.sum does.
        array = _counts_of(group, array)
        dtype = array.dtype
    elif native(dtype) is not dtype:
        array = elements.readable(group, elements.on_host(group, array).astype(native(dtype)), "")
    reductions_of(op, array.dtype)
    return array, dtype


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which numbers of ``dtype`` are folded."""
    return dtype if dtype.isnative or dtype.names else dtype.newbyteorder("=")


def _counts_of(group: Group, truths: Elements) -> Elements:
    on_host = not elements.on_device(truths)
    array, copied = elements.new_array(group, truths.shape, truths.dtype, on_host=on_host)
    elements.copy(group, truths, copied)
    return elements.readable(group, array.astype(np.int64), "")


def restore_byte_order(group: Group, result: Elements) -> None:
    """Turns what was folded in this machine's byte order into that of ``result``'s dtype."""
    swapped = elements.on_host(group, result).byteswap()
    elements.copy(group, swapped, result)


# Numbers


def is_number(value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    if isinstance(value, np.generic):
        return isinstance(value.item(), numbers.Number) and value.dtype.kind not in "mM"
    return isinstance(value, int | float | numbers.Number)


def number(value: Any, op: OpOrMean) -> Any:
    """The Python number that stands for ``value``. ``TypeError`` if ``op`` does not take it."""
    plain = value.item() if isinstance(value, np.generic) else value
    if op in ("min", "max") and isinstance(plain, complex):
        raise TypeError(f"cannot take the {op} of complex numbers")
    if op in ("and", "or", "xor") and not isinstance(plain, numbers.Integral):
        raise TypeError(f"cannot take the {op} of {plain!r}: that needs integers or booleans")
    return plain


def _keeping_nan(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda held, given: given if given != given else pick(held, given)


_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": _keeping_nan(min),
    "max": _keeping_nan(max),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
# As in Python's sum() and math.prod(), which make an int of a bool, and 0.0 of -0.0.
IDENTITIES = {"sum": 0, "mean": 0, "prod": 1}


def fold_numbers(values: Sequence[Any], op: OpOrMean) -> Any:
    """Promotes as Python does, and groups as for arrays. It is the last thing that a call does."""
    try:
        return _folded(values, op)
    except (ArithmeticError, TypeError) as error:
        # The numbers do not combine, but the ranks are in step.
        raise agreed(error) from None


def _folded(values: Sequence[Any], op: OpOrMean) -> Any:
    count, fold = len(values), _ON_NUMBERS[op]
    if op in IDENTITIES:
        values = [fold(IDENTITIES[op], values[0]), *values[1:]]
    while len(values) > 1:
        runs = range(0, len(values), RUN)
        values = [functools.reduce(fold, values[start : start + RUN]) for start in runs]
    return values[0] / count if op == "mean" else values[0]
