"""Put, get and accumulate.

The public methods are native (_native/binding/put.c), and do the common cases on mapped memory and
over a link by themselves. Everything else comes to the private method of the same name, which
checks it and calls the backend.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from rmacore import toolkit
from rmacore._errors import checks
from rmacore._memory import overlap
from rmacore._memory.arrays import pinned
from rmacore._team.flags import Flag, counter_of
from rmacore._team.group import Group
from rmacore._team.regions import operands, reductions
from rmacore._team.regions.atomics import AtomicOperations
from rmacore._team.regions.operands import packed_bytes
from rmacore._team.regions.scalars import converted
from rmacore._team.regions.selection import Selection
from rmacore._team.regions.words import WordOperations
from rmacore._team.streams import check_in_turn, operations
from rmacore.api import Counter, Local, Operations, Reduction
from rmacore.toolkit._memory import NonAtomicReduction

_SENDERS_KEPT = 8
_PYTHON_VALUES = (int, float, list)


class Region(AtomicOperations, WordOperations):
    """A place on any rank, from ``window.at(rank)``, ``local(array)`` or ``typed(...)``.

    It takes every NumPy index, giving another region and never a copy. It is resolved once, so
    keep one that is used often.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that ``get()`` gives."""
        return self._selection().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that ``get()`` gives."""
        return self._selection().dtype

    def _put(
        self, source: Any, *, flag: Any = None, local_flag: Any = None, stream: Any = None
    ) -> None:
        selection = self._resolved()
        if isinstance(source, _PYTHON_VALUES) and isinstance(selection, Selection):
            # As an array it may take the native way, or the backend's quicker one.
            array = converted(source, selection.dtype)
            self.put(array, flag=flag, local_flag=local_flag, stream=stream)
            return
        plain = local_flag is None and stream is None and type(source) is np.ndarray
        if plain and not self._storage.is_addressable and self._put_by_sender(source, flag):
            return
        data = operands.source_bytes(source, selection)
        self._check_writable("the target")
        self._send(data, None, flag, local_flag, stream)

    def _accumulate(
        self,
        source: Any,
        op: Any = "sum",
        *,
        flag: Any = None,
        local_flag: Any = None,
        stream: Any = None,
        atomic: Any = True,
    ) -> None:
        selection, name, cache = self._resolved(), checks.op(op), self._cache()
        if not isinstance(atomic, bool | np.bool_):
            raise TypeError(f"atomic must be True or False, not {atomic!r}")
        if name not in cache:
            storage, form = self._storage, selection.form
            self._check_writable("the target", repeats_allowed=True)
            # A window starts on a cache line, so offsets alone decide alignment there.
            place = Local(form, 0, None) if storage.group else storage.local(form)
            cache[name] = operands.reduction_into(place, operands.reduced_dtype(selection), name)
        reduction = cache[name] if atomic else NonAtomicReduction(*cache[name])
        self._send(operands.source_bytes(source, selection), reduction, flag, local_flag, stream)

    def _get(
        self, out: Any = None, *, flag: Any = None, local_flag: Any = None, stream: Any = None
    ) -> Any:
        selection, group = self._resolved(), self._storage.group
        if out is not None:
            self._receive(operands.out_bytes(out, selection), flag, local_flag, stream)
            return out
        result = (group.transport.empty if group else np.empty)(selection.shape, selection.dtype)
        has_gaps = isinstance(selection, Selection) and selection.dtype.names is not None
        target = operands.out_bytes(result, selection) if has_gaps else packed_bytes(result)
        self._receive(target, flag, local_flag, stream)
        is_there = stream is None and not local_flag and isinstance(result, np.ndarray)
        return result[()] if is_there and not result.ndim else result

    def _put_by_sender(self, source: Any, flag: Any) -> bool:
        """Uses the backend's quicker put, if it has one and the source needs no checks."""
        storage, selection = self._storage, self._selection()
        if not (
            self._distinct
            and (flag is None or (type(flag) is Flag and not flag._closed_because))
            and source.shape == selection.shape
            and source.dtype is self._element
            and source.flags.c_contiguous
        ):
            return False
        senders = self._cache().setdefault("senders", {})
        if flag not in senders:
            assert storage.group is not None
            signal = counter_of(storage.group, flag, storage.rank, "flag")
            whole = selection.dtype.names is None
            sender = whole and storage.group.transport.sender(
                storage.remote(selection.form), signal
            )
            if len(senders) >= _SENDERS_KEPT:
                senders.clear()
            senders[flag] = sender
        if sender := senders.get(flag):
            self._sender = flag, sender
            sender(source)
        return bool(sender)

    def _send(
        self, data: Local, reduction: Reduction | None, flag: Any, local_flag: Any, stream: Any
    ) -> None:
        storage, form = self._storage, self._selection().form
        signal, done = self._counters(flag, local_flag, stream)
        if storage.group is None:
            copy_here(data, storage.local(form), reduction)
            return
        operands.check_reachable(storage.group, data)
        if stream is not None or done:
            data = _held_until_used(storage.group, data, stream)
        ops = operations(storage.group, stream)
        if storage.is_addressable and overlap.may_overlap(data, storage.local(form)):
            data = self._copy_aside(ops, data)
        if reduction:
            transport = storage.group.transport
            reductions.accumulate(
                transport, ops, data, storage.remote(form), reduction, signal, done
            )
        else:
            ops.put(data, storage.remote(form), signal, done)

    def _receive(self, target: Local, flag: Any, local_flag: Any, stream: Any) -> None:
        storage, selection = self._storage, self._selection()
        signal, done = self._counters(flag, local_flag, stream)
        if storage.group is None:
            copy_here(storage.local(selection.form), target)
            return
        operands.check_reachable(storage.group, target)
        if stream is not None or done:
            target = _held_until_used(storage.group, target, stream)
        ops = operations(storage.group, stream)
        if storage.is_addressable and overlap.may_overlap(target, storage.local(selection.form)):
            ops.copy(self._copy_aside(ops, storage.local(selection.form)), target)
            for counter in filter(None, (signal, done)):
                ops.signal(counter, 1)
        else:
            ops.get(storage.remote(selection.form), target, signal, done)

    def _counters(
        self, flag: Any, local_flag: Any, stream: Any
    ) -> tuple[Counter | None, Counter | None]:
        group = self._storage.group
        if group is None:
            if flag or local_flag or stream is not None:
                raise TypeError("flags and streams are for a region of a window, not of an array")
            return None, None
        signal = counter_of(group, flag, self._storage.rank, "flag", stream)
        return signal, counter_of(group, local_flag, group.rank, "local_flag")

    def _copy_aside(self, ops: Operations, data: Local) -> Local:
        """NumPy reads all of an overlapping source before it writes."""
        assert self._storage.group is not None
        aside = packed_bytes(
            self._storage.group.transport.empty((data.nbytes,), np.dtype(np.uint8))
        )
        ops.copy(data, aside)
        return aside

    def _index(self, index: Any) -> Region:
        """``self[index]``, where the native one does not apply."""
        selection = self._selection()
        if not isinstance(selection, Selection):
            raise TypeError("a typed region cannot be indexed: give typed() an offset or a count")
        part = selection.indexed(index)
        region: Region = self._make(self._storage, part, self._distinct and not part.tables)
        return region

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a region is a place, not an array: get() reads it")

    def __bool__(self) -> bool:
        raise TypeError("a region is a place, with no truth value: get() reads it")

    def __iter__(self) -> NoReturn:
        raise TypeError("a region is a place, and cannot be iterated: get() reads it")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a region is not assigned to: write region[index].put(source)")

    def __repr__(self) -> str:
        selection, name = self._selection(), self._storage.name
        if isinstance(selection, Selection):
            return f"<rmacore.Region {selection.shape} of {selection.dtype} in {name}>"
        return f"<rmacore.Region: {selection.signature} as {selection.datatype} in {name}>"


# Python's own complaints about arguments should name the method that was called.
for _name in "put", "get", "accumulate", "fetch_add", "swap", "compare_swap":
    getattr(Region, f"_{_name}").__qualname__ = f"Region.{_name}"


def _held_until_used(group: Group, side: Local, stream: Any) -> Local:
    """For a transfer that outlasts its call. A tensor's memory may move before its turn comes."""
    owner = pinned(side.owner)
    if owner is side.owner:
        return side
    if stream is not None:
        check_in_turn(group, stream, partial(pinned, owner))
    return replace(side, owner=owner)


def local(array: Any) -> Region:
    """A region over the application's own array, which it holds by reference.

    ``local(a)[index]`` is a source or an ``out`` that needs no temporary.
    """
    side = operands.local_side(array, "the argument of local()")
    if side is None:
        raise TypeError(
            "local() needs an array, by NumPy, DLPack, an array interface or the buffer protocol, "
            f"not {type(array).__name__}"
        )
    selection = side._selection()
    distinct = side._distinct or overlap.is_spread_out(selection.form)
    region: Region = Region._make(side._storage, selection, distinct)
    return region


def copy_here(source: Local, target: Local, reduction: Reduction | None = None) -> None:
    """A copy between host arrays, which may overlap."""
    if overlap.may_overlap(source, target):
        aside = packed_bytes(np.empty(source.nbytes, np.uint8))
        toolkit.copy(source, aside)
        source = aside
    toolkit.copy(source, target, reduction)
