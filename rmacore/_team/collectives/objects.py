"""``allgather`` and ``exchange``. Objects are pickled, but their large arrays travel apart."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rmacore._errors import checks
from rmacore._team.calls import dumps, loads
from rmacore._team.collectives import elements
from rmacore._team.collectives.elements import Elements
from rmacore._team.collectives.runner import Runner
from rmacore._team.group import Group
from rmacore.toolkit._agreement import Round

# Arrays travel apart once those in a pickle come to this much, which repays planning for them.
_PICKLED_BYTES = 256 << 10
_LEAST_APART = 16 << 10
# No pickle begins so. The stubs follow it, and then the object.
_WITH_ARRAYS = b"+"


class ArrayStub(NamedTuple):
    """What a receiver must know of an array that was left out of a pickle."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    on_host: bool
    transposed: bool
    """A column-major array travels as its transpose."""


def _array_left_out(number: int) -> Any:
    raise pickle.UnpicklingError("this pickle's arrays travel apart from it")


class _LeavingArraysOut:
    """For a subclass of a pickler."""

    group: Group
    arrays: list[Elements]
    stubs: list[ArrayStub]
    _room = _PICKLED_BYTES

    def reducer_override(self, obj: Any) -> Any:
        on_host = type(obj) is np.ndarray
        if on_host and not obj.dtype.hasobject:
            self._room -= obj.nbytes
            apart = self._room < 0 and obj.nbytes >= _LEAST_APART
        else:
            apart = not on_host and type(obj) is self.group.transport.xp.ndarray
        if not apart:
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited else NotImplemented
        transposed = obj.flags.f_contiguous and not obj.flags.c_contiguous
        self.arrays.append(elements.readable(self.group, obj.T if transposed else obj, "an array"))
        self.stubs.append(ArrayStub(self.arrays[-1].shape, obj.dtype, on_host, transposed))
        return _array_left_out, (len(self.arrays) - 1,)


class _Pickler(_LeavingArraysOut, pickle.Pickler):
    pass


class _Unpickler(pickle.Unpickler):
    arrays: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.arrays.__getitem__ if found is _array_left_out else found


def pickled(group: Group, obj: object) -> tuple[list[Elements], bytes]:
    """Pickles, by value where a class or function has no name that peers can import."""

    def by(kind: Any) -> tuple[list[Elements], bytes]:
        pickler = kind(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.group, pickler.arrays, pickler.stubs = group, [], []
        pickler.dump(obj)
        head = _WITH_ARRAYS + dumps(pickler.stubs) if pickler.stubs else b""
        return pickler.arrays, head + stream.getvalue()

    try:
        return by(_Pickler)
    except Exception:
        import cloudpickle

        try:
            return by(type("ByValue", (_LeavingArraysOut, cloudpickle.Pickler), {}))
        except Exception as error:
            raise TypeError(f"this {type(obj).__name__} cannot be pickled: {error}") from error


def has_arrays(data: bytes) -> bool:
    return data[:1] == _WITH_ARRAYS


class Arriving:
    """An object whose arrays are yet to be written into ``targets``."""

    def __init__(self, group: Group, data: bytes) -> None:
        stream, stubs = io.BytesIO(data), []
        if has_arrays(data):
            stream.seek(len(_WITH_ARRAYS))
            stubs = pickle.load(stream)
        self._data = stream.read()
        self._arrays = []
        self.targets: list[Elements] = []
        for shape, dtype, on_host, transposed in stubs:
            array, target = elements.new_array(group, shape, dtype, on_host=on_host)
            self._arrays.append(array.T if transposed else array)
            self.targets.append(target)

    def load(self) -> Any:
        return loads(self._data, self._unpickle)

    def _unpickle(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.arrays = self._arrays
        return unpickler.load()


def allgather(runner: Runner, obj: object) -> list[Any]:
    call, group = "allgather()", runner.group
    arrays, data = group.together(call, lambda: pickled(group, obj))
    entries = group.transport.allgather(data)
    if not any(map(has_arrays, entries)):
        return list(map(loads, entries))
    outgoing = dict.fromkeys(range(group.size), arrays)
    return list(_with_arrays(runner, call, outgoing, dict(enumerate(entries))).values())


def exchange(runner: Runner, messages: Any) -> dict[int, Any]:
    call, group = "exchange()", runner.group

    def pickle_all(own: Round) -> dict[int, list[Elements]]:
        if not isinstance(messages, Mapping):
            raise TypeError(f"exchange takes {{rank: object}}, not {type(messages).__name__}")
        made = {
            checks.rank(rank, group.size): pickled(group, obj) for rank, obj in messages.items()
        }
        own.messages = {rank: data for rank, (_, data) in made.items()}
        own.marks["arrays"] = any(arrays for arrays, _ in made.values())
        return {rank: arrays for rank, (arrays, _) in made.items()}

    outgoing, team = group.agree(call, pickle_all, exchanging=True)
    entries = dict(sorted(team.messages.items()))
    if not team.marks["arrays"]:
        return {rank: loads(data) for rank, data in entries.items()}
    return _with_arrays(runner, call, outgoing, entries)


def _with_arrays(
    runner: Runner,
    call: str,
    outgoing: Mapping[int, Sequence[Elements]],
    entries: Mapping[int, bytes],
) -> dict[int, Any]:
    group = runner.group
    arriving = group.together(call, lambda: {r: Arriving(group, e) for r, e in entries.items()})
    sends = ((rank, array) for rank, arrays in outgoing.items() for array in arrays)
    receives = ((rank, target) for rank, each in arriving.items() for target in each.targets)
    runner.swap_once(call, sends, receives)
    return {rank: each.load() for rank, each in arriving.items()}
