"""``schedule.bind``: points a plan at other arrays.

A planning call says which of its arguments hold arrays, and how it makes a schedule of them:
see ``bindable``. If every rank's new arrays lie as the old ones did and its run is a native table,
one round changes the addresses in that table. Otherwise the ranks plan again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rmacore._memory.arrays import Array, Held, describe_plain
from rmacore._memory.watch import MemoryWatch
from rmacore._plans.addresses import Addresses, Moves
from rmacore._plans.legs import plan_array
from rmacore._plans.parts import HeldPart, named, refuse_overlap
from rmacore._team.between_runs import check_between_runs, replace_run, report_runs, use_windows
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore._team.windows import Window
from rmacore.toolkit._agreement import Round

S = TypeVar("S", bound=Schedule)
Parts: TypeAlias = Sequence[HeldPart | None]


def _plain_arrays(given: Any) -> list[Array | None]:
    entries = given if type(given) is list or type(given) is tuple else [given]
    return [describe_plain(each.local if type(each) is Window else each) for each in entries]


class Argument(NamedTuple):
    """An argument of a planning call that holds arrays, and so one of ``bind``."""

    name: str
    given: Any
    parts: Parts
    """What the planning call made of ``given``."""
    written: bool
    read: Callable[[Any], Parts] | None = None
    """Makes the like of what ``bind`` is given, unless that is one array, a list or None.

    The parts' shapes and dtypes are compared with those planned, and for a mapping their names.
    """
    read_plain: Callable[[Any], Sequence[Array | None] | None] = _plain_arrays
    """The quick way of that: the parts' arrays, with None wherever ``read`` has more to do."""


def bindable(
    team: Team,
    arguments: Sequence[Argument],
    plan: Callable[..., S],
    check: Callable[..., None] | None = None,
) -> S:
    """Collective. ``plan(*parts)``, with each argument's parts, as a schedule that has ``bind``.

    ``plan`` is collective, and may be called again with parts of the same shapes and dtypes.
    ``check(*parts)`` raises if this rank's new parts do not go together; by default, if a written
    one overlaps another. It is left out if these and the planned parts lie alike and far apart.
    These functions live as long as the schedule, so they must hold no array.
    """
    schedule = plan(*(argument.parts for argument in arguments))
    kept = [argument._replace(given=_copied(argument.given)) for argument in arguments]
    Binding(team, schedule, kept, plan, check)
    return schedule


class Binding:
    """The arrays of one schedule, which holds it."""

    def __init__(
        self,
        team: Team,
        schedule: Schedule,
        arguments: list[Argument],
        plan: Callable[..., Schedule],
        check: Callable[..., None] | None,
    ) -> None:
        self._team, self._plan, self._check = team, plan, check
        self._names = [argument.name for argument in arguments]
        self._note_plan(schedule, arguments)

    def bind(self, schedule: Schedule, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Collective."""
        group, addresses = self._team._group, self._addresses

        def prepare(own: Round) -> tuple[list[Argument], list[Any], Moves | None]:
            report_runs(schedule, own)
            arguments = self._arguments_of(args, keywords)
            arrays = [
                each.parts[number].array  # type: ignore[union-attr]
                for each, numbers in zip(arguments, self._filled, strict=True)
                for number in numbers
            ]
            moves = addresses.moves(arrays)
            if not (moves and addresses.are_apart(arrays)):
                self._check_together(arguments)
            addresses.offer(moves, own)
            return arguments, arrays, moves

        call, serial = f"bind of {schedule._identity}", schedule._serial or 0
        (arguments, arrays, moves), everyone = group.agree_to_bind(call, serial, prepare)
        is_cut_short = check_between_runs(schedule, everyone)
        if moves and addresses.may_move(everyone) and not is_cut_short:
            use_windows(schedule, addresses.move(arrays, moves, everyone))
            self._note_arguments(schedule, arguments)
        else:
            # What this rank has sent must have landed before its peers free the old counters.
            group.communicate(group.transport.flush)
            planned = self._plan(*(argument.parts for argument in arguments))
            replace_run(schedule, planned, call, is_cut_short)
            self._note_plan(schedule, arguments)

    def _note_plan(self, schedule: Schedule, arguments: list[Argument]) -> None:
        self._filled = [
            [number for number, part in enumerate(each.parts) if _has_elements(part)]
            for each in arguments
        ]
        """For each argument, the parts that have elements."""
        parts = [(p, each) for each in arguments for p in each.parts if p and _has_elements(p)]
        arrays, written = [part.array for part, _ in parts], [each.written for _, each in parts]
        self._addresses = Addresses(self._team, schedule._run, arrays, written)
        self._note_arguments(schedule, arguments)

    def _note_arguments(self, schedule: Schedule, arguments: list[Argument]) -> None:
        self._arguments, schedule._binding = arguments, self
        schedule._watches = [each for argument in arguments for each in _watches(argument)]

    def _arguments_of(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Argument]:
        names = self._names
        if len(args) > len(names) or (keywords and keywords.keys() - names[len(args) :]):
            raise TypeError(
                f"bind takes {' and '.join(names)}, each at most once, but was given "
                f"{len(args)} positional argument(s) and the keywords {list(keywords)}"
            )
        given = dict(zip(names, args, strict=False), **keywords)
        arguments = []
        for argument in self._arguments:
            new = given.get(argument.name, argument.given)
            is_kept = argument.name not in given or _has_the_same(new, argument.given)
            if not is_kept or any(watch.pin() is None for _, watch in _watches(argument)):
                argument = self._with(argument, new)
            arguments.append(argument)
        return arguments

    def _check_together(self, arguments: Sequence[Argument]) -> None:
        if self._check:
            self._check(*(argument.parts for argument in arguments))
        else:
            refuse_overlap(
                targets=[part for each in arguments if each.written for part in each.parts],
                sources=[part for each in arguments if not each.written for part in each.parts],
            )

    def _with(self, argument: Argument, given: Any) -> Argument:
        name, _, planned, written, read, read_plain = argument
        parts = _twins(argument, given)
        if parts is not None:
            return Argument(name, _copied(given), parts, written, read, read_plain)
        if read:
            parts = read(given)
        else:
            parts = [
                None
                if each is None
                else HeldPart(what, plan_array(self._team, each, what, writable=written), None)
                for what, each in named(given, name, len(planned))
            ]
        if not planned and not any(map(_has_elements, parts)):
            return argument
        if len(parts) != len(planned):
            raise ValueError(
                f"{name} has {len(parts)} array(s), but the plan was made for {len(planned)}"
            )
        by_name = isinstance(given, Mapping)
        parts = [_in_place_of(*pair, name, by_name) for pair in zip(planned, parts, strict=True)]
        return Argument(name, _copied(given), parts, written, read, read_plain)


def _twins(argument: Argument, given: Any) -> Parts | None:
    """The parts of arrays that differ from the present ones by their addresses alone, or None.

    Such arrays need none of the checks that would otherwise be most of a ``bind``.
    """
    parts, written, arrays = argument.parts, argument.written, argument.read_plain(given)
    if arrays is None or len(arrays) != len(parts):
        return None
    twins = []
    for part, new in zip(parts, arrays, strict=True):
        if part is None or new is None or (written and not new.writable):
            return None
        name, old, trailing = part
        if (
            new.shape != old.shape
            or new.strides != old.strides
            or new.dtype != old.dtype
            or old.on_device
        ):
            return None
        if type(old) is not Array:
            new = old._replace(address=new.address, owner=new.owner)
        twins.append(HeldPart(name, new, trailing))
    return twins


def _has_the_same(given: Any, kept: Any) -> bool:
    """Whether a mapping has the very tensors that it had, whose watches see any change in them."""
    if not (isinstance(given, dict) and isinstance(kept, dict) and len(given) == len(kept)):
        return False
    return all(
        value is kept.get(name) and hasattr(value, "untyped_storage")
        for name, value in given.items()
    )


def _in_place_of(
    old: HeldPart | None, new: HeldPart | None, argument: str, by_name: bool
) -> HeldPart | None:
    """An array with no elements and None may stand for each other."""
    if old is None or new is None:
        if new and _has_elements(new):
            raise ValueError(f"{new.name} has shape {new.array.shape}, but was planned as None")
        if old and _has_elements(old):
            raise ValueError(f"{old.name} is None, but was planned with shape {old.array.shape}")
        return old
    if new.name != old.name and by_name:
        raise ValueError(f"{argument} has {new.name} where the plan has {old.name}")
    if new.array.dtype != old.array.dtype:
        raise TypeError(
            f"{new.name} has dtype {new.array.dtype}, but was planned with {old.array.dtype}"
        )
    if new.array.shape != old.array.shape:
        raise ValueError(
            f"{new.name} has shape {new.array.shape}, but was planned with {old.array.shape}"
        )
    return old._replace(array=new.array)


def _has_elements(part: HeldPart | None) -> bool:
    return part is not None and 0 not in part.array.shape


def _watches(argument: Argument) -> list[tuple[str, MemoryWatch]]:
    return [
        (part.name, owner.watch)
        for part in argument.parts
        if part and type(owner := part.array.owner) is Held and owner.watch
    ]


def _copied(given: Any) -> Any:
    """The same arrays in containers of our own, since the application may change its."""
    if isinstance(given, list):
        return given[:]
    if isinstance(given, Mapping):
        return {key: each[:] if isinstance(each, list) else each for key, each in given.items()}
    return given
