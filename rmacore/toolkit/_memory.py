"""The native engine, for this process's host memory."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rmacore._memory.casts import Cast as Cast
from rmacore._native import core
from rmacore.api import Form, Local, Reduction, Remote, Runs, Segment
from rmacore.toolkit._capacity import require_memory

LINE = 64

FetchOp: TypeAlias = Literal["add", "swap", "cas"]

# In the order of _native/engine/reduce.h.
_OPS = ("", "sum", "min", "max", "prod", "and", "or", "xor", "divide")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_REALS = ("float16", "bfloat16", "float32", "float64", "float128")
_COMPLEX = ("complex64", "complex128", "complex256")
_TYPES = (*_INTEGERS, *_REALS, *_COMPLEX, "timedelta64")
_NOT_ATOMIC = 0x1000

_ON_BOOLEANS = {"sum": "max", "or": "max", "prod": "min", "and": "min"}
_BITWISE = _INTEGERS, "integers or booleans"
_ORDERED = (*_INTEGERS, *_REALS, "timedelta64"), "real numbers or timedeltas"
# The types that each op takes, and how to say so.
_OPERANDS = {
    "sum": (_TYPES, "numbers or timedeltas"),
    "prod": ((*_INTEGERS, *_REALS, *_COMPLEX), "numbers"),
    **dict.fromkeys(("min", "max"), _ORDERED),
    **dict.fromkeys(("and", "or", "xor"), _BITWISE),
    "divide": (_REALS, "floats"),  # For a mean alone.
}
_RUNS_AT_ONCE = 1 << 14

atomic = core.atomic
load = core.load
view = core.view


def round_up(nbytes: int, unit: int = LINE) -> int:
    return -(-nbytes // unit) * unit


class NonAtomicReduction(Reduction):
    """A reduction into targets that nobody else touches meanwhile. It is as quick as a copy."""

    __slots__ = ()

    @property
    def _is_atomic(self) -> bool:
        return False

    # Caches must tell it from the atomic one.
    def __eq__(self, other: object) -> bool:
        return type(other) is NonAtomicReduction and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = Reduction.__hash__


@dataclass(slots=True)
class Converted(Local):
    """The end of a transfer at which elements are cast. The other end has the narrower type.

    ``form`` is that of the stored elements, but ``start`` and ``nbytes`` count the bytes that
    travel, so steps cut it like any other. A released plugin is never handed one.
    """

    cast: Cast = field(kw_only=True)

    def __post_init__(self) -> None:
        if self.nbytes < 0:
            self.nbytes = self.form.nbytes // self.cast.scale - self.start


def stored(side: Local) -> Local:
    """The bytes in memory that a side reads or writes."""
    if not isinstance(side, Converted):
        return side
    start, nbytes = side.start * side.cast.scale, side.nbytes * side.cast.scale
    return Local(side.form, side.address, side.owner, side.on_device, start=start, nbytes=nbytes)


def cast_of(source: Local, target: Local) -> Cast | None:
    """The cast that a copy makes, if any."""
    if isinstance(source, Converted):
        return source.cast
    return target.cast if isinstance(target, Converted) else None


@functools.lru_cache(maxsize=128)
def reduction_code(reduction: Reduction | None) -> int:
    """The engine's number for a reduction. Raises ``TypeError`` if it has none."""
    if reduction is None:
        return 0
    op: str = reduction.op
    dtype = reduction.dtype
    name = "timedelta64" if dtype.kind == "m" else dtype.name
    if dtype.kind == "b":
        name, op = "uint8", _ON_BOOLEANS.get(op, op)
    types, needed = _OPERANDS[op]
    if name not in types:
        raise TypeError(f"cannot take the {op} of dtype {dtype}: that needs {needed}")
    check_byte_order(reduction.op, dtype)
    if dtype.kind == "c" and op == "sum":
        name = f"float{dtype.itemsize * 4}"
    code = _TYPES.index(name) * len(_OPS) + _OPS.index(op)
    return code if reduction._is_atomic else code + _NOT_ATOMIC


def check_byte_order(op: str, dtype: np.dtype[Any]) -> None:
    if not dtype.isnative:
        raise TypeError(
            f"cannot take the {op} of dtype {dtype}: this call needs this machine's byte order, so "
            "use astype()"
        )


def transfer_arguments(source: Local, target: Local, reduction: Reduction | None) -> Any:
    if source.on_device or target.on_device:
        raise TypeError("this array is in GPU memory, which only the 'device' backend can reach")
    cast = cast_of(source, target)
    return (
        *(target.address, target.form.code, target.start),
        *(source.address, source.form.code, source.start),
        *(source.nbytes, cast.code if cast else reduction_code(reduction)),
    )


def copy(source: Local, target: Local, reduction: Reduction | None = None) -> None:
    """Copies or reduces ``source`` into ``target``, which has as many bytes and no overlap."""
    core.transfer(*transfer_arguments(source, target, reduction))


def copier(source: Local, target: Local, reduction: Reduction | None = None) -> Callable[[], None]:
    """That ``copy``, prepared once to be called often. It keeps both sides alive."""
    call = functools.partial(core.transfer, *transfer_arguments(source, target, reduction))
    call.__dict__["sides"] = source, target
    return call


def atomics(target: Local, width: int, op: FetchOp, values: Local, expected: Local | None) -> None:
    """``atomic`` on each element, in order. ``values``, one run, has the operands and then the old
    values. ``expected`` is another run, for a compare-and-swap."""
    operands = (
        run.address + run.form.offset + run.start if run else 0 for run in (values, expected)
    )
    core.atomics(
        target.address, target.form.code, target.start, target.nbytes, width, op, *operands
    )


def local_bytes(buffer: Any) -> Local:
    """All the bytes of a contiguous buffer."""
    array = np.frombuffer(buffer, np.uint8)
    return Local(Form.run(array.size), core.address_of(array), array)


def runs(where: Local | Remote) -> Iterator[Runs]:
    """The offsets and lengths of the adjacent bytes, in order, a bounded number at a time."""
    start, left = where.start, where.nbytes
    while left:
        capacity = min(where.form.run_count, _RUNS_AT_ONCE)
        offsets, lengths = np.empty((2, capacity), np.int64)
        count = core.list_runs(where.form.code, start, left, offsets, lengths, capacity)
        listed = int(lengths[:count].sum())
        start, left = start + listed, left - listed
        yield Runs(offsets[:count], lengths[:count])


def element_offsets(where: Local | Remote, itemsize: int) -> NDArray[np.int64]:
    """The offset of each element, in order. There must be one."""
    offsets, lengths = map(np.concatenate, zip(*runs(where), strict=True))
    shifts = np.repeat(offsets - lengths.cumsum() + lengths, lengths // itemsize)
    return np.asarray(shifts + np.arange(0, where.nbytes, itemsize), np.int64)


def host_segment(key: int, nbytes: int) -> Segment:
    """A zeroed, aligned segment of private memory. Raises ``MemoryError`` if it would not fit."""
    require_memory(nbytes)
    memory = np.zeros(nbytes + LINE, np.uint8)
    return Segment(key, round_up(core.address_of(memory)), nbytes, memory)


class _Exported:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def host_array(segment: Segment, shape: tuple[int, ...], dtype: np.dtype[Any], order: Any) -> Any:
    memory = np.asarray(_Exported(segment.address, segment.nbytes, segment.owner))
    return np.ndarray(shape, dtype, memory, order=order)
