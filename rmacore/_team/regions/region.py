"""Put, get and accumulate.

``Region.put`` is native (_native/binding/put.c), and does the common cases on mapped memory by
itself. Everything else comes to ``_put`` here, which checks it and calls the backend.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from rmacore import toolkit
from rmacore._errors import checks
from rmacore._memory import overlap
from rmacore._memory.arrays import describe
from rmacore._team.flags import Flag, counter_of
from rmacore._team.regions import operands, reductions
from rmacore._team.regions.ports import ArrayPort
from rmacore._team.regions.scalars import converted
from rmacore._team.regions.selection import Selection
from rmacore._team.regions.words import WordOperations
from rmacore._team.streams import operations
from rmacore.api import Counter, Form, Local, Operations, Reduction

_SENDERS_KEPT = 8


class Region(WordOperations):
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

    def get(
        self,
        out: Any = None,
        *,
        flag: Flag | int | None = None,
        local_flag: Flag | int | None = None,
        stream: Any = None,
    ) -> Any:
        """Returns what ``target[index]`` holds, in ``out`` if that is given.

        The data is there on return or, with ``local_flag``, once that has grown by 1 on this
        rank. ``flag`` grows by 1 on the owner once the region has been read.
        """
        if out is not None:
            self._get(out, flag, local_flag, stream)
            return out
        selection, group = self._selection(), self._port.group
        result = (group.transport.empty if group else np.empty)(selection.shape, selection.dtype)
        self._get(result, flag, local_flag, stream, packed=not isinstance(selection, Selection))
        is_there = stream is None and not local_flag and isinstance(result, np.ndarray)
        return result[()] if is_there and not result.ndim else result

    def accumulate(
        self,
        source: Any,
        op: checks.Op = "sum",
        *,
        flag: Flag | int | None = None,
        local_flag: Flag | int | None = None,
        stream: Any = None,
    ) -> None:
        """Like ``put``, but combines each element with its target; a repeated index counts again.

        Concurrent updates of a 32- or 64-bit element are atomic when all use the same ``op``.
        """
        selection, name = self._resolved(), checks.op(op)
        if name not in selection.checked:
            port, form = self._port, selection.form
            self._check_writable("the target", repeats_allowed=True)
            # A window starts on a cache line, so offsets alone decide alignment there.
            place = Local(form, 0, None) if port.group else port.local(form)
            dtype = operands.reduced_dtype(selection)
            selection.checked[name] = operands.reduction_into(place, dtype, name)
        data = operands.source_bytes(source, selection)
        self._send(data, selection.checked[name], flag, local_flag, stream)

    def _put(
        self,
        source: Any,
        *,
        flag: Flag | int | None = None,
        local_flag: Flag | int | None = None,
        stream: Any = None,
    ) -> None:
        if isinstance(source, int | float) and isinstance(self._selection(), Selection):
            array = converted(source, self._element)
            self.put(array, flag=flag, local_flag=local_flag, stream=stream)
            return
        plain = local_flag is None and stream is None and type(source) is np.ndarray
        if plain and not self._port.here and self._put_quickly(source, flag):
            return
        selection = self._resolved()
        data = operands.source_bytes(source, selection)
        self._check_writable("the target")
        self._send(data, None, flag, local_flag, stream)

    def _put_quickly(self, source: Any, flag: Flag | int | None) -> bool:
        """Uses the backend's own short way, if it has one and the source needs no thought."""
        port, selection = self._port, self._selection()
        if not (
            self._distinct
            and (flag is None or (type(flag) is Flag and not flag._closed_because))
            and source.shape == selection.shape
            and source.dtype is self._element
            and source.flags.c_contiguous
        ):
            return False
        port.check_open()
        if flag not in selection.senders:
            assert port.group is not None
            signal = counter_of(port.group, flag, port.rank, "flag")
            whole = selection.dtype.names is None
            sender = whole and port.group.transport.sender(port.remote(selection.form), signal)
            if len(selection.senders) >= _SENDERS_KEPT:
                selection.senders.clear()
            selection.senders[flag] = sender
        if sender := selection.senders.get(flag):
            self._sender = flag, sender
            sender(source)
        return bool(sender)

    def _send(
        self, data: Local, reduction: Reduction | None, flag: Any, local_flag: Any, stream: Any
    ) -> None:
        port, form = self._port, self._selection().form
        signal, done = self._counters(flag, local_flag, stream)
        if port.group is None:
            copy_here(data, port.local(form), reduction)
            return
        operands.check_reachable(port.group, data)
        ops = operations(port.group, stream)
        if port.here and overlap.may_overlap(data, port.local(form)):
            data = self._copy_aside(ops, data)
        if reduction:
            transport = port.group.transport
            reductions.accumulate(transport, ops, data, port.remote(form), reduction, signal, done)
        else:
            ops.put(data, port.remote(form), signal, done)

    def _get(self, out: Any, flag: Any, local_flag: Any, stream: Any, packed: bool = False) -> None:
        if stream is None and self._try_get(out, flag, local_flag):
            return
        port, selection = self._port, self._resolved()
        target = _all_of(out) if packed else operands.out_bytes(out, selection)
        signal, done = self._counters(flag, local_flag, stream)
        if port.group is None:
            copy_here(port.local(selection.form), target)
            return
        operands.check_reachable(port.group, target)
        ops = operations(port.group, stream)
        if port.here and overlap.may_overlap(target, port.local(selection.form)):
            ops.copy(self._copy_aside(ops, port.local(selection.form)), target)
            for counter in filter(None, (signal, done)):
                ops.signal(counter, 1)
        else:
            ops.get(port.remote(selection.form), target, signal, done)

    def _counters(
        self, flag: Any, local_flag: Any, stream: Any
    ) -> tuple[Counter | None, Counter | None]:
        group = self._port.group
        if group is None:
            if flag or local_flag or stream is not None:
                raise TypeError("flags and streams are for a region of a window, not of an array")
            return None, None
        signal = counter_of(group, flag, self._port.rank, "flag")
        return signal, counter_of(group, local_flag, group.rank, "local_flag")

    def _copy_aside(self, ops: Operations, data: Local) -> Local:
        """NumPy reads all of an overlapping source before it writes."""
        assert self._port.group is not None
        aside = _all_of(self._port.group.transport.empty((data.nbytes,), np.dtype(np.uint8)))
        ops.copy(data, aside)
        return aside

    def _index(self, index: Any) -> Region:
        """``self[index]``, where the native one does not apply."""
        selection = self._selection()
        if not isinstance(selection, Selection):
            raise TypeError("a typed region cannot be indexed: give typed() an offset or a count")
        part = selection.indexed(index)
        region: Region = self._make(self._port, part, self._distinct and not part.tables)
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
        selection = self._selection()
        if isinstance(selection, Selection):
            return f"<rmacore.Region {selection.shape} of {selection.dtype} in {self._port.name}>"
        return (
            f"<rmacore.Region: {selection.signature} as {selection.datatype} in {self._port.name}>"
        )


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
    region: Region = Region._make(side._port, selection, distinct)
    return region


def copy_here(source: Local, target: Local, reduction: Reduction | None = None) -> None:
    """A copy between host arrays, which may overlap."""
    if overlap.may_overlap(source, target):
        aside = _all_of(np.empty(source.nbytes, np.uint8))
        toolkit.copy(source, aside)
        source = aside
    toolkit.copy(source, target, reduction)


def _all_of(contiguous: Any) -> Local:
    array = describe(contiguous)
    assert array is not None
    return ArrayPort(array).local(Form.run(operands.whole(array).size * array.dtype.itemsize))
