"""Windows: an array on each rank, which every rank can reach."""

from __future__ import annotations

import bisect
import contextlib
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rmacore._datatypes.elements import plain_dtype
from rmacore._errors import checks
from rmacore._memory import dlpack
from rmacore._team.flags import Flag
from rmacore._team.group import Group, Member
from rmacore._team.lending import view_of
from rmacore._team.regions.region import Region
from rmacore._team.regions.selection import Selection
from rmacore._team.regions.storage import WindowStorage
from rmacore._team.regions.typed import typed
from rmacore._team.streams import revoke
from rmacore.api import Local, Remote, Segment
from rmacore.toolkit._agreement import Round
from rmacore.toolkit._reference.pools import allocate_sizes

_MAX_AXES = 64
_MAX_BYTES = 2**62

_Part = tuple[tuple[int, ...], np.dtype[Any], str]  # shape, dtype, order


class Window(Member):
    """An array on each rank, from ``team.window()``. The dtype is common; shapes may differ."""

    def __init__(
        self, group: Group, index: WindowIndex, shape: Any, dtype: Any, order: str
    ) -> None:
        def check(own: Round) -> _Part:
            own.hints["the part"] = part = _checked(shape, dtype, order)
            own.facts.append({"the dtype": part[1]})
            return part

        self._part, team = group.agree("window()", check)
        shape, self._dtype, order = self._part
        self._parts = group.gather(self._part) if "the part" in team.differing else None
        """Every rank's, unless all are like this one's."""
        nbytes = math.prod(shape) * self._dtype.itemsize
        sizes = [math.prod(part[0]) * self._dtype.itemsize for part in self._parts or ()] or None
        segment = group.communicate(allocate_sizes, group.transport, nbytes, sizes)
        self._segment: Segment | None = segment
        self._local = group.transport.array(segment, shape, self._dtype, order)
        self._regions: dict[int, Region] = {}
        self._index = index
        self._users: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        """The schedules that read or write it."""
        self._enrol(group, f"window {group.serial()}")
        index.add(self, segment)

    @property
    def local(self) -> Any:
        """This rank's part, a plain ``team.xp`` array that is valid as long as it is referenced."""
        self._check_open()
        return self._local

    @local.setter
    def local(self, value: Any) -> None:
        # ``window.local += 1`` ends by assigning the same array back.
        if value is not self.local:
            raise AttributeError(
                "window.local cannot be replaced: write window.local[...] = values to fill it"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's part."""
        return self._part[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of every part."""
        return self._dtype

    def at(self, rank: int) -> Region:
        """The whole part of a rank, which may be this one. ``IndexError`` outside the team."""
        if type(rank) is int and (region := self._regions.get(rank)) is not None:
            return region
        self._check_open()
        rank = checks.rank(rank, self._group.size)
        if rank not in self._regions:
            assert self._segment is not None
            shape, _, order = self._get_part(rank)
            storage = WindowStorage(self._group, self._label, self._segment, rank, self._local)
            selection = Selection(shape, _strides(shape, self._dtype, order), 0, self._dtype)
            self._regions.setdefault(rank, Region._make(storage, selection, distinct=True))
        return self._regions[rank]

    def view(self, rank: int) -> Any:
        """A rank's part as a ``team.xp`` array, or None unless the rank is this one or is mapped.

        Loads and stores through it are ordered as gets and puts are, by flags and barriers.
        """
        storage = self.at(rank)._storage
        assert isinstance(storage, WindowStorage) and self._segment is not None
        if not storage.is_addressable:
            shape, dtype, order = self._get_part(storage.rank)
            found = view_of(self._group, self._segment, storage.rank, shape, dtype, order)
            if found is None:
                return None
            storage.note_view(*found)
        self._group.monitor.has_lent_addresses = True
        return storage.array

    def put_sametype(
        self,
        source: Any,
        count: int,
        datatype: Any,
        target_offset: int = 0,
        *,
        rank: int,
        local_flag: Flag | int | None = None,
        flag: Flag | int | None = None,
        stream: Any = None,
    ) -> None:
        """Puts ``count`` of ``datatype`` from a buffer to the same places on ``rank``.

        There they start ``target_offset`` bytes into the window. It completes as ``put`` does.
        """
        target = typed(self.at(rank), datatype, count, target_offset)
        target.put(typed(source, datatype, count), flag=flag, local_flag=local_flag, stream=stream)

    def _get_part(self, rank: int) -> _Part:
        return self._parts[rank] if self._parts else self._part

    def _own_region(self) -> Region:
        return self.at(self._group.rank)

    def _leave(self) -> None:
        super()._leave()
        if segment := self._segment:
            revoke(self._group, self._label, lambda place: place is segment)

    def _shut(self, because: str) -> None:
        if self._closed_because:
            return
        super()._shut(because)
        regions, self._regions, self._local = self._regions, {}, None
        for region in regions.values():
            assert isinstance(region._storage, WindowStorage)
            region._storage.shut(f"{self._label} {because}")
        for schedule in self._users:
            schedule._shut(f"uses {self._label}, which {because}")
        self._index.remove(self)

    def _is_running(self) -> bool:
        return any(schedule._is_running() for schedule in self._users)

    def _stop(self) -> None:
        for schedule in self._users:
            schedule._stop()

    def _free(self) -> None:
        segment, self._segment = self._segment, None
        assert segment is not None
        self._group.transport.free(segment)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a window is not an array: window.local is this rank's part")

    def __dlpack__(self, **options: Any) -> Any:
        """Exports this rank's part, of bfloat16 or float8 too: ``torch.from_dlpack(window)``."""
        return dlpack.export(self.local, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.local.__dlpack_device__()  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        state = ", closed" if self._closed_because else ""
        return f"<rmacore.Window {self.shape} of {self._dtype} on rank {self._group.rank}{state}>"


class WindowIndex:
    """A team's open windows, by segment key and by address."""

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self.windows: dict[int, Window] = {}
        self._starts: list[tuple[int, int]] = []

    def add(self, window: Window, segment: Segment) -> None:
        self.segments[segment.key], self.windows[segment.key] = segment, window
        if segment.nbytes:
            bisect.insort(self._starts, (segment.address, segment.key))

    def remove(self, window: Window) -> None:
        segment = window._segment
        # An exception, such as Ctrl-C, may have cut ``add`` short.
        if segment is not None and segment.key in self.segments:
            del self.segments[segment.key], self.windows[segment.key]
            with contextlib.suppress(ValueError):
                self._starts.remove((segment.address, segment.key))

    def containing(self, address: int) -> Segment | None:
        """The segment of this rank that has that byte."""
        if after := bisect.bisect(self._starts, (address, math.inf)):
            segment = self.segments[self._starts[after - 1][1]]
            if address < segment.address + segment.nbytes:
                return segment
        return None

    def locate(self, side: Local, rank: int) -> Remote | None:
        """The same bytes as a place in a window of this rank, if they are in one."""
        low, high = side.address + side.form.low, side.address + side.form.high
        if after := bisect.bisect(self._starts, (low, math.inf)):
            segment = self.segments[self._starts[after - 1][1]]
            if high <= segment.address + segment.nbytes:
                form = side.form.shifted(side.address - segment.address)
                return Remote(form, segment, rank, start=side.start, nbytes=side.nbytes)
        return None


def _checked(shape: Any, dtype: Any, order: Any) -> _Part:
    element = plain_dtype(dtype)
    many = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
    lengths = tuple(checks.integer(n, "a window's length") for n in (shape if many else [shape]))
    lengths, element = lengths + element.shape, element.base
    if min(lengths, default=0) < 0 or len(lengths) > _MAX_AXES:
        raise ValueError(f"a shape has up to {_MAX_AXES} lengths of 0 or more, not {lengths}")
    if math.prod(filter(None, lengths)) * element.itemsize > _MAX_BYTES:
        raise ValueError(f"64-bit overflow: a window of shape {lengths} and {element} is too big")
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    return lengths, element, order


def _strides(shape: Sequence[int], dtype: np.dtype[Any], order: str) -> tuple[int, ...]:
    return tuple(
        dtype.itemsize * math.prod(shape[:axis] if order == "F" else shape[axis + 1 :])
        for axis in range(len(shape))
    )
