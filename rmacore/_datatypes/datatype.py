"""The ``Datatype`` that users hold: its constructors' arguments, its identity and its text."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NoReturn, SupportsIndex, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike

from rmacore._datatypes import fingerprint, mpi
from rmacore._datatypes.elements import DType, plain_dtype
from rmacore._datatypes.signature import Signature
from rmacore._datatypes.typemap import MAX_DEPTH, Typemap, joined
from rmacore._errors.pickles import public
from rmacore._memory.arrays import describe
from rmacore._memory.forms import Form, Int64s

if TYPE_CHECKING:
    from mpi4py import MPI

Base: TypeAlias = "Datatype | DTypeLike"
Integers: TypeAlias = Iterable[SupportsIndex]

_ITEMS_SHOWN = 6
_LEVELS_SHOWN = 4


@final
@public
class Datatype:
    """An immutable description of bytes in memory, with the bounds that MPI defines.

    Constructors take their arguments in MPI's order, and ``base`` is a NumPy dtype or a
    ``Datatype``. None is collective, and nothing needs to be committed or freed. They raise
    ``TypeError`` for an argument that is no integer or no dtype, and ``ValueError`` for a negative
    count, lists of unequal length, 64-bit overflow, or nesting more than 64 deep.

    Two datatypes are equal if they have the same basic types at the same offsets, in the same
    order, and the same ``lb`` and ``extent``, whichever constructors made them.
    """

    __slots__ = ("__weakref__", "_arguments", "_constructor", "_depth", "_map", "_offsets_print")

    _constructor: str
    _arguments: tuple[Any, ...]
    _depth: int
    _map: Typemap
    _offsets_print: int | None

    def __init__(self) -> None:
        raise TypeError("make a Datatype with one of its constructors, such as Datatype.vector")

    @staticmethod
    @public
    def contiguous(count: SupportsIndex, base: Base) -> Datatype:
        """``count`` copies of ``base``, one extent apart."""
        count, (base, element) = _count(count, "count"), _base(base)
        return _made("contiguous", (count, base), _block(count, element))

    @staticmethod
    @public
    def vector(
        count: SupportsIndex, blocklength: SupportsIndex, stride: SupportsIndex, base: Base
    ) -> Datatype:
        """``count`` blocks of ``blocklength`` copies, starting ``stride`` extents apart."""
        return _vector("vector", count, blocklength, stride, base)

    @staticmethod
    @public
    def hvector(
        count: SupportsIndex, blocklength: SupportsIndex, stride: SupportsIndex, base: Base
    ) -> Datatype:
        """``vector``, with ``stride`` in bytes."""
        return _vector("hvector", count, blocklength, stride, base)

    @staticmethod
    @public
    def indexed(blocklengths: Integers, displacements: Integers, base: Base) -> Datatype:
        """Blocks of copies of ``base``, each at its displacement, counted in extents."""
        return _indexed("indexed", blocklengths, displacements, base)

    @staticmethod
    @public
    def hindexed(blocklengths: Integers, displacements: Integers, base: Base) -> Datatype:
        """``indexed``, with ``displacements`` in bytes."""
        return _indexed("hindexed", blocklengths, displacements, base)

    @staticmethod
    @public
    def struct(blocklengths: Integers, displacements: Integers, bases: Iterable[Base]) -> Datatype:
        """``hindexed``, with a base for each block. The extent is padded as a C struct's is."""
        if isinstance(bases, str | np.dtype) or not isinstance(bases, Iterable):
            raise TypeError(f"bases must be a sequence, with one base a block, not {bases!r}")
        lengths = _counts(blocklengths, "blocklengths")
        places = _integers(displacements, "displacements")
        members = [_base(base) for base in bases]
        _same_length(blocklengths=lengths.size, displacements=places.size, bases=len(members))
        blocks = zip(lengths.tolist(), places.tolist(), members, strict=True)
        typemap = joined([(_block(n, element), at) for n, at, (_, element) in blocks if n])
        return _made("struct", (lengths, places, tuple(base for base, _ in members)), typemap)

    @staticmethod
    @public
    def subarray(
        sizes: Integers,
        subsizes: Integers,
        starts: Integers,
        base: Base,
        order: Literal["C", "F"] = "C",
    ) -> Datatype:
        """A box of ``subsizes`` at ``starts`` in an array of ``sizes``, whose bounds it has.

        Raises ``ValueError`` if the box does not lie within the array.
        """
        whole, part = _counts(sizes, "sizes"), _counts(subsizes, "subsizes")
        corner = _counts(starts, "starts")
        _same_length(sizes=whole.size, subsizes=part.size, starts=corner.size)
        if order not in ("C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {order!r}")
        base, typemap = _base(base)
        step = typemap.extent
        for axis in range(whole.size)[:: -1 if order == "C" else 1]:
            size, subsize, start = int(whole[axis]), int(part[axis]), int(corner[axis])
            if start + subsize > size:
                raise ValueError(
                    f"the subarray is outside the array on axis {axis}: "
                    f"start {start} and subsize {subsize} pass size {size}"
                )
            typemap, step = typemap.repeated(subsize, step).shifted(start * step), size * step
        return _made("subarray", (whole, part, corner, base, order), typemap.resized(0, step))

    @staticmethod
    @public
    def resized(base: Base, lb: SupportsIndex, extent: SupportsIndex) -> Datatype:
        """The bytes of ``base`` with new bounds, which hold in every type built from it."""
        (base, element), lb, extent = _base(base), _integer(lb, "lb"), _integer(extent, "extent")
        return _made("resized", (base, lb, extent), element.resized(lb, extent))

    @staticmethod
    def from_array(view: Any) -> Datatype:
        """The elements of an array of any strides, in row-major order, from its first element."""
        array = describe(view)
        if array is None:
            raise TypeError(f"from_array needs an array, not {type(view).__name__}")
        if 0 in array.shape:
            return Datatype.contiguous(0, array.dtype)
        axes = [axis for axis in zip(array.shape, array.strides, strict=True) if axis[0] > 1]
        block = axes.pop()[0] if axes and axes[-1][1] == array.dtype.itemsize else 1
        if not axes:
            return Datatype.contiguous(block, array.dtype)
        count, stride = axes.pop()
        datatype = Datatype.hvector(count, block, stride, array.dtype)
        for count, stride in reversed(axes):
            datatype = Datatype.hvector(count, 1, stride, datatype)
        return datatype

    @staticmethod
    def from_mpi(datatype: MPI.Datatype) -> Datatype:
        """The same bytes and bounds as an mpi4py datatype, which is left as it is."""
        converted: Datatype = mpi.from_mpi(datatype, Datatype)
        return converted

    def to_mpi(self) -> MPI.Datatype:
        """A new, committed mpi4py datatype with the same bytes and bounds. The caller frees it.

        This imports ``mpi4py.MPI``. A basic type that MPI lacks becomes so many ``MPI.BYTE``.
        """
        return mpi.to_mpi(self)

    @property
    def size(self) -> int:
        """The number of bytes of data, without gaps or padding."""
        return self._map.form.nbytes

    @property
    def lb(self) -> int:
        """The lower bound, in bytes from the origin."""
        return self._map.lb

    @property
    def extent(self) -> int:
        """The distance in bytes from one copy to the next."""
        return self._map.extent

    @property
    def _form(self) -> Form:
        return self._map.form

    @property
    def _signature(self) -> Signature:
        return self._map.signature

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Datatype):
            return NotImplemented
        if self._outline() != other._outline():
            return False
        one, two = self._form, other._form
        if one.offset == two.offset and one.differs_only_by_offset(two):
            return True
        return self._fingerprint() == other._fingerprint()

    def __hash__(self) -> int:
        return hash(self._outline())

    def _outline(self) -> tuple[object, ...]:
        return self.lb, self.extent, self._form.low, self._form.high, self._signature

    def _fingerprint(self) -> int | None:
        if self._offsets_print is None:
            object.__setattr__(self, "_offsets_print", fingerprint.of_form(self._form))
        return self._offsets_print

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Datatype is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Datatype is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr(Datatype, self._constructor), self._arguments

    def __repr__(self) -> str:
        bounds = f"size={self.size}, lb={self.lb}, extent={self.extent}"
        return f"<Datatype {_text(self, _LEVELS_SHOWN)}: {bounds}>"


def _made(constructor: str, arguments: tuple[Any, ...], typemap: Typemap) -> Datatype:
    bases = arguments[-1] if constructor == "struct" else arguments
    depth = 1 + max((base._depth for base in bases if isinstance(base, Datatype)), default=0)
    if depth > MAX_DEPTH:
        raise ValueError(f"this datatype is nested {depth} deep: the nesting limit is {MAX_DEPTH}")
    datatype = object.__new__(Datatype)
    object.__setattr__(datatype, "_constructor", constructor)
    object.__setattr__(datatype, "_arguments", arguments)
    object.__setattr__(datatype, "_depth", depth)
    object.__setattr__(datatype, "_map", typemap)
    object.__setattr__(datatype, "_offsets_print", None)
    return datatype


def _vector(
    name: str, count: SupportsIndex, blocklength: SupportsIndex, stride: SupportsIndex, base: Base
) -> Datatype:
    count, blocklength = _count(count, "count"), _count(blocklength, "blocklength")
    stride, (base, element) = _integer(stride, "stride"), _base(base)
    step = stride * element.extent if name == "vector" else stride
    typemap = _block(blocklength, element).repeated(count, step)
    return _made(name, (count, blocklength, stride, base), typemap)


def _indexed(name: str, blocklengths: Integers, displacements: Integers, base: Base) -> Datatype:
    lengths = _counts(blocklengths, "blocklengths")
    places = _integers(displacements, "displacements")
    _same_length(blocklengths=lengths.size, displacements=places.size)
    base, element = _base(base)
    typemap = element.in_blocks(lengths, places, element.extent if name == "indexed" else 1)
    return _made(name, (lengths, places, base), typemap)


def _block(count: int, element: Typemap) -> Typemap:
    return element.repeated(count, element.extent)


def _base(base: Base) -> tuple[Datatype | DType, Typemap]:
    if isinstance(base, Datatype):
        return base, base._map
    if type(base).__module__ == "mpi4py.MPI":
        raise TypeError("base is an mpi4py datatype: convert it with Datatype.from_mpi")
    dtype = plain_dtype(base)
    return dtype, Typemap.of(dtype)


def _integer(value: SupportsIndex, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if abs(number) >= 2**63:
        raise ValueError(f"64-bit overflow: {name} is {number}")
    return number


def _count(value: SupportsIndex, name: str) -> int:
    number = _integer(value, name)
    if number < 0:
        raise ValueError(f"{name} must not be negative, and is {number}")
    return number


def _integers(values: Integers, name: str) -> Int64s:
    """The values as a new array, so that the caller may change its own."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu":
        if values.size:
            _integer(values.max(), f"one of {name}")
        return np.array(values, np.int64)
    try:
        return np.fromiter(map(operator.index, values), np.int64)
    except TypeError as error:
        raise TypeError(f"{name} must be a flat sequence of integers: {error}") from None
    except OverflowError:
        raise ValueError(f"64-bit overflow in one of {name}") from None


def _counts(values: Integers, name: str) -> Int64s:
    numbers = _integers(values, name)
    _count(numbers.min(initial=0), f"each of {name}")
    return numbers


def _same_length(**lengths: int) -> None:
    if len(set(lengths.values())) > 1:
        given = ", ".join(f"{length} {name}" for name, length in lengths.items())
        raise ValueError(f"the lists must have the same length, and there are {given}")


def _text(argument: object, levels: int) -> str:
    """An argument as it would be written, cut short where it is long or deep."""
    if isinstance(argument, Datatype):
        inner = [_text(each, levels - 1) for each in argument._arguments] if levels else ["..."]
        return f"{argument._constructor}({', '.join(inner)})"
    if isinstance(argument, np.ndarray | tuple):
        items = [_text(each, levels) for each in argument[:_ITEMS_SHOWN]]
        more = [f"... {len(argument)} in all"] if len(argument) > _ITEMS_SHOWN else []
        return f"[{', '.join(items + more)}]"
    return repr(argument) if isinstance(argument, str) else str(argument)
