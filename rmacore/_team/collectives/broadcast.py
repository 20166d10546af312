"""``team.broadcast``: the root's array or object, on every rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rmacore._errors import checks
from rmacore._planners.collectives.copies import add_broadcast
from rmacore._team.calls import loads
from rmacore._team.collectives import elements, objects
from rmacore._team.collectives.elements import Elements
from rmacore._team.collectives.opening import Checked, Kind, Opening, allocate, begin
from rmacore._team.collectives.runner import Runner, nodes_of
from rmacore._team.group import Group
from rmacore._team.regions import operands
from rmacore.toolkit._agreement import agreed, bare_record

_CALL = "broadcast()"
_BARE = bare_record(_CALL)
_AN_OBJECT = "an object"
_PROTOCOLS = "__dlpack__", "__array_interface__", "__cuda_array_interface__"


def broadcast(runner: Runner, value: Any, root: Any, out: Any) -> Any:
    if runner.mapped:
        result = runner.group.broadcast_by_post(_BARE, value, root, out)
        if type(result) is not bytes:
            return result
        runner.group.agreement.check_call(_CALL, result)
    (root, source, target), kind = begin(runner, _OPENING, _check, (value, root, out))
    if kind == _AN_OBJECT:
        return _broadcast_object(runner, value, root)
    most = math.prod(kind[0]) * kind[1].itemsize
    if made := allocate(runner.group, _CALL, kind if out is None else None, most):
        out, target = made
    _spread(runner, root, source, target)
    return out


def _check(group: Group, value: Any, root: Any, out: Any) -> Checked[tuple[int, Any, Any]]:
    if type(root) is not int or not 0 <= root < group.size:
        root = checks.rank(root, group.size)
    target = None if out is None else elements.writable(group, out)
    if group.rank != root:
        return (
            (root, None, target),
            (root,),
            None if target is None else (target.shape, target.dtype),
        )
    if value is out and target is not None:
        return (root, target, target), (root,), (target.shape, target.dtype)
    if out is None and not _is_array(value):
        return (root, None, None), (root,), _AN_OBJECT
    source = elements.readable(group, value, "the root's value", "an array to fill out")
    if target is not None:
        elements.check_out(target, source.shape, source.dtype)
        source = elements.safe_source(group, source, target)
    return (root, source, target), (root,), (source.shape, source.dtype)


def _is_array(value: Any) -> bool:
    """Bytes, and arrays with a mask or with references, are objects."""
    if isinstance(value, np.ndarray):
        return not (value.dtype.hasobject or hasattr(value, "mask"))
    # An object that makes up its attributes, such as a dict of options, seems to be any array.
    kind = type(value)
    if hasattr(kind, "__getattr__") and not any(hasattr(kind, name) for name in _PROTOCOLS):
        return False
    plain_bytes = isinstance(value, bytes | bytearray)
    return not plain_bytes and operands.local_side(value, "the value") is not None


def _settle(facts: Sequence[int], kinds: Sequence[Any]) -> Kind | str:
    """The root's kind of value. The others have stated that of their ``out``."""
    wanted: Kind | str = kinds[facts[0]]
    for rank, kind in enumerate(kinds):
        if kind is None or kind == wanted:
            continue
        what = wanted if isinstance(wanted, str) else elements.described(*wanted)
        error = ValueError if what != wanted and kind[1] == wanted[1] else TypeError
        given = elements.described(*kind)
        raise agreed(error(f"{_CALL}: out is {given} on rank {rank}, but the root has {what}"))
    return wanted


_OPENING = Opening(_CALL, ["the root"], _settle)


def _spread(runner: Runner, root: int, source: Elements | None, target: Elements) -> None:
    group = runner.group
    peers = (peer for peer in range(group.size) if peer != root or source is not target)
    sends = () if source is None else ((peer, source) for peer in peers)
    receives = () if source is target else [(root, target)]
    # The root writes a share of each target, so that every rank copies about as much.
    if runner.copy_directly(target.nbytes, sends, receives, 1 / group.size):
        return
    nbytes = runner.length_class(target.nbytes)
    plan = runner.find(key := (_CALL, nbytes, root)) or runner.keep(
        key,
        _CALL,
        lambda plan: add_broadcast(
            plan, runner.group.rank, nodes_of(group), root, nbytes, range(2)
        ),
        2,
    )
    plan.run([source, None if source is target else target])


def _broadcast_object(runner: Runner, value: Any, root: int) -> Any:
    group = runner.group
    arrays, data = group.together(
        _CALL, lambda: objects.pickled(group, value) if group.rank == root else ([], b"")
    )
    data = group.transport.allgather(data)[root]
    if not objects.has_arrays(data):
        return loads(data)
    arriving = group.together(_CALL, lambda: objects.Arriving(group, data))
    for number, target in enumerate(arriving.targets):
        _spread(runner, root, arrays[number] if arrays else None, target)
    return arriving.load()
