"""Datatypes to and from mpi4py.

MPI libraries differ on the bounds of some types. Both directions therefore compare bounds at every
level and resize where they differ, so that the copy names the same bytes as the original.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from rmacore._datatypes.elements import DType, element_form, fields, is_union, plain_dtype
from rmacore._datatypes.typemap import MAX_DEPTH
from rmacore._errors import RmaError

if TYPE_CHECKING:
    from mpi4py import MPI

_MPI_NAMES = {
    np.dtype(code): name
    for code, name in [
        ("?", "C_BOOL"),
        ("S1", "CHAR"),
        ("U1", "WCHAR"),
        ("f4", "FLOAT"),
        ("f8", "DOUBLE"),
        ("g", "LONG_DOUBLE"),
        ("c8", "C_FLOAT_COMPLEX"),
        ("c16", "C_DOUBLE_COMPLEX"),
        ("G", "C_LONG_DOUBLE_COMPLEX"),
        ("f2", "FLOAT16_T"),
        *((f"int{bits}", f"INT{bits}_T") for bits in (8, 16, 32, 64)),
        *((f"uint{bits}", f"UINT{bits}_T") for bits in (8, 16, 32, 64)),
    ]
}
# The predefined types that hold a value and an int, for MINLOC and MAXLOC.
_PAIRS = {
    "SHORT_INT": "h",
    "INT_INT": "i",
    "LONG_INT": "l",
    "FLOAT_INT": "f",
    "DOUBLE_INT": "d",
    "LONG_DOUBLE_INT": "g",
}


class Derived(Protocol):
    """What this module reads of a ``Datatype``, whose own module imports this one."""

    _constructor: str
    _arguments: tuple[Any, ...]

    @property
    def size(self) -> int: ...
    @property
    def lb(self) -> int: ...
    @property
    def extent(self) -> int: ...


def from_mpi(datatype: MPI.Datatype, constructors: Any) -> Any:
    """Rebuilds an MPI datatype with ``constructors``, which is the class ``Datatype``."""
    # Do not import MPI: a wrong argument must not start it, and a right one has imported it.
    module = sys.modules.get("mpi4py.MPI")
    if module is None or not isinstance(datatype, module.Datatype):
        raise TypeError(f"from_mpi needs an mpi4py datatype, not {type(datatype).__name__}")
    if datatype == module.DATATYPE_NULL:
        raise ValueError("from_mpi was given MPI.DATATYPE_NULL, or a datatype that was freed")
    with ExitStack() as handles:
        reader = _FromMpi(handles, constructors)
        return reader.derived(reader.read(datatype, 0))


def to_mpi(datatype: Derived) -> MPI.Datatype:
    with ExitStack() as handles:
        return _ToMpi(handles).write(datatype).Dup().Commit()


def _running_mpi() -> Any:
    from mpi4py import MPI

    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise RmaError("MPI datatypes exist only between MPI.Init() and MPI.Finalize()")
    return MPI


class _FromMpi:
    def __init__(self, handles: ExitStack, constructors: Any) -> None:
        self.make = constructors
        self.mpi = _running_mpi()
        self.handles = handles
        self.known: dict[int, Derived] = {}

    def read(self, handle: MPI.Datatype, depth: int) -> Derived | DType:
        if handle.is_predefined:
            return self._predefined(handle)
        if depth >= MAX_DEPTH:
            raise ValueError(f"this MPI datatype is nested past the nesting limit of {MAX_DEPTH}")
        if handle.handle not in self.known:
            inner, combiner, given = handle.decode()
            members = given.get("datatypes", [inner])
            for member in members:
                if not member.is_predefined:
                    self.handles.callback(member.Free)
            bases = [self.read(member, depth + 1) for member in members]
            result = self._combined(combiner, given, bases)
            if (result.lb, result.extent) != handle.Get_extent():
                result = self.make.resized(result, *handle.Get_extent())
            self.known[handle.handle] = result
        return self.known[handle.handle]

    def derived(self, base: Derived | DType) -> Derived:
        result: Derived = self.make.contiguous(1, base) if isinstance(base, np.dtype) else base
        return result

    def _predefined(self, handle: MPI.Datatype) -> DType:
        for name, value in _PAIRS.items():
            if handle == getattr(self.mpi, name):
                return np.dtype([("value", value), ("index", "i")], align=True)
        if not handle.is_named and handle.combiner == self.mpi.COMBINER_VALUE_INDEX:
            pair = handle.decode()[2]
            return np.dtype([(key, self._predefined(pair[key])) for key in pair], align=True)
        if handle == self.mpi.BFLOAT16_T:
            return plain_dtype("bfloat16")
        if handle.size != handle.extent or not handle.size:
            raise TypeError(f"no NumPy dtype matches the MPI datatype {handle.name}")
        return plain_dtype(handle.typestr)

    def _combined(self, combiner: str, given: dict[str, Any], bases: list[Any]) -> Derived:
        if combiner == "STRUCT":
            return self.derived(
                self.make.struct(given["blocklengths"], given["displacements"], bases)
            )
        (base,) = bases
        if combiner == "DUP":
            return self.derived(base)
        if combiner == "DARRAY":
            return self._darray(given, base)
        if combiner.endswith("_BLOCK"):
            combiner = combiner.removesuffix("_BLOCK")
            given["blocklengths"] = np.full(len(given["displacements"]), given.pop("blocklength"))
        if combiner == "SUBARRAY":
            given["order"] = "C" if given["order"] == self.mpi.ORDER_C else "F"
        # mpi4py names the combiners and their arguments as the constructors do.
        result: Derived = getattr(self.make, combiner.lower())(**given, base=base)
        return result

    def _darray(self, given: dict[str, Any], base: Any) -> Derived:
        places = [int(place) for place in np.unravel_index(given["rank"], given["psizes"])]
        columns = (given[key] for key in ("gsizes", "distribs", "dargs", "psizes"))
        axes = list(zip(*columns, places, strict=True))
        if given["order"] == self.mpi.ORDER_C:
            axes.reverse()
        result = self.derived(base)
        for size, distribution, block, parts, place in axes:
            if distribution == self.mpi.DISTRIBUTE_NONE:
                block = size
            elif block == self.mpi.DISTRIBUTE_DFLT_DARG:
                block = -(-size // parts) if distribution == self.mpi.DISTRIBUTE_BLOCK else 1
            result = self._cyclic(result, size, max(block, 1), parts, place)
        return result

    def _cyclic(self, base: Derived, size: int, block: int, parts: int, place: int) -> Derived:
        """The share of ``place`` when ``size`` copies are dealt to ``parts``, a block at a time."""
        first, period = place * block, parts * block
        whole = len(range(first, size - block + 1, period))
        last = first + whole * period
        share = self.make.struct(
            [1, max(size - last, 0)],
            [first * base.extent, last * base.extent],
            [self.make.vector(whole, block, period, base), base],
        )
        return self.derived(self.make.resized(share, 0, size * base.extent))


class _ToMpi:
    def __init__(self, handles: ExitStack) -> None:
        self.mpi = _running_mpi()
        self.handles = handles
        self.known: dict[int, MPI.Datatype] = {}

    def write(self, base: Derived | DType) -> MPI.Datatype:
        if isinstance(base, np.dtype):
            return self._bounded(self._element(base), 0, base.itemsize)
        if id(base) not in self.known:
            self.known[id(base)] = self._bounded(self._derived(base), base.lb, base.extent)
        return self.known[id(base)]

    def _kept(self, handle: MPI.Datatype) -> MPI.Datatype:
        self.handles.callback(handle.Free)
        return handle

    def _bounded(self, handle: MPI.Datatype, lb: int, extent: int) -> MPI.Datatype:
        if handle.Get_extent() == (lb, extent):
            return handle
        return self._kept(handle.Create_resized(lb, extent))

    def _element(self, dtype: DType) -> MPI.Datatype:
        if dtype.subdtype:
            item = dtype.subdtype[0]
            count = dtype.itemsize // item.itemsize if dtype.itemsize else 0
            return self._kept(self.write(item).Create_contiguous(count))
        if fields(dtype) and not is_union(dtype):
            members, offsets = zip(*fields(dtype), strict=True)
            handles = [self.write(member) for member in members]
            return self._kept(self.mpi.Datatype.Create_struct([1] * len(handles), offsets, handles))
        named: MPI.Datatype = getattr(self.mpi, _MPI_NAMES.get(dtype, "DATATYPE_NULL"))
        if named != self.mpi.DATATYPE_NULL:
            return named
        starts, lengths = element_form(dtype).runs()
        return self._kept(self.mpi.BYTE.Create_hindexed(lengths.tolist(), starts.tolist()))

    def _derived(self, datatype: Derived) -> MPI.Datatype:
        name = datatype._constructor
        given = [a.tolist() if isinstance(a, np.ndarray) else a for a in datatype._arguments]
        if not datatype.size:
            # Use an empty contiguous type: libraries refuse some others, such as a subarray.
            return self._kept(self.mpi.BYTE.Create_contiguous(0))
        if name == "struct":
            # Leave out empty members: MPICH divides by their size when it packs.
            blocks = [(n, at, self.write(base)) for n, at, base in zip(*given, strict=True)]
            blocks = [block for block in blocks if block[0] * block[2].size]
            return self._kept(self.mpi.Datatype.Create_struct(*zip(*blocks, strict=True)))
        if name == "subarray":
            given.append(self.mpi.ORDER_C if given.pop() == "C" else self.mpi.ORDER_F)
        base = self.write(given.pop({"resized": 0, "subarray": 3}.get(name, -1)))
        if name == "subarray" and not given[0]:
            return base
        if name.endswith("vector") and given[2] * (base.extent if name == "vector" else 1) == -1:
            return self._backwards(given[0], given[1], base)
        return self._kept(getattr(base, f"Create_{name}")(*given))

    def _backwards(self, count: int, blocklength: int, base: MPI.Datatype) -> MPI.Datatype:
        """Lists the blocks, since Open MPI takes a stride of -1 byte to mean "the default"."""
        return self._kept(base.Create_hindexed_block(blocklength, range(0, -count, -1)))
