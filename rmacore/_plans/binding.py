"""``schedule.bind``: points a plan at other arrays.

A planning call says which of its arguments hold arrays, and how it makes a schedule of them:
see ``bindable``. If every rank's new arrays lie as the old ones did and its run is a native table,
one round changes the addresses in that table. Otherwise the ranks plan again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rmacore._memory.arrays import Held
from rmacore._memory.watch import Watch
from rmacore._plans.addresses import Addresses, Moves
from rmacore._plans.legs import plan_array
from rmacore._plans.parts import HeldPart, named, refuse_overlap
from rmacore._team.schedules import Schedule
from rmacore._team.team import Team
from rmacore.toolkit._agreement import Round

S = TypeVar("S", bound=Schedule)
Parts: TypeAlias = Sequence[HeldPart | None]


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


def bindable(
    team: Team,
    arguments: Sequence[Argument],
    plan: Callable[..., S],
    check: Callable[..., None] | None = None,
) -> S:
    """Collective. ``plan(*parts)``, with each argument's parts, as a schedule that has ``bind``.

    ``plan`` is collective, and may be called again with parts of the same shapes and dtypes.
    ``check(*parts)`` raises if this rank's new parts do not go together; by default, if a written
    one overlaps another. These functions live as long as the schedule, so they must hold no array.
    """
    schedule = plan(*(argument.parts for argument in arguments))
    kept = [argument._replace(given=_copied(argument.given)) for argument in arguments]
    Binding(team, kept, plan, check).attach(schedule)
    return schedule


class Binding:
    """The arrays of one schedule."""

    def __init__(
        self,
        team: Team,
        arguments: list[Argument],
        plan: Callable[..., Schedule],
        check: Callable[..., None] | None,
    ) -> None:
        self._team, self._arguments, self._plan, self._check = team, arguments, plan, check
        self._addresses = Addresses(team, _arrays(arguments))

    def attach(self, schedule: Schedule) -> None:
        schedule._binding = self
        schedule._watches = [each for argument in self._arguments for each in _watches(argument)]

    def bind(self, schedule: Schedule, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Collective."""
        group, addresses = self._team._group, self._addresses

        def prepare(own: Round) -> tuple[list[Argument], list[Any], Moves | None]:
            schedule._check_between_runs(own)
            arguments = self._checked(args, keywords)
            arrays = _arrays(arguments)
            return arguments, arrays, addresses.offer(schedule._run, arrays, own)

        call = f"bind of {schedule._identity}"
        (arguments, arrays, moves), everyone = group.agree_to_bind(
            call, schedule._serial or 0, prepare
        )
        is_cut_short = bool(everyone.marks["cut short"])
        if "the runs" in everyone.differing and not is_cut_short:
            schedule._require_equal_runs()
        if moves and addresses.may_move(everyone) and not is_cut_short:
            schedule._use_windows(addresses.move(schedule._run, arrays, moves, everyone))
        else:
            # What this rank has sent must have landed before its peers free the old counters.
            group.communicate(group.transport.flush)
            planned = self._plan(*(argument.parts for argument in arguments))
            schedule._take_over(planned, call, is_cut_short)
            self._addresses = Addresses(self._team, arrays)
        self._arguments = arguments
        self.attach(schedule)

    def _checked(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Argument]:
        names = [argument.name for argument in self._arguments]
        if len(args) > len(names) or keywords.keys() - names[len(args) :]:
            raise TypeError(
                f"bind takes {' and '.join(names)}, each at most once, but was given "
                f"{len(args)} positional argument(s) and the keywords {list(keywords)}"
            )
        given = dict(zip(names, args, strict=False), **keywords)
        arguments = []
        for argument in self._arguments:
            if argument.name in given:
                argument = self._with(argument, _copied(given[argument.name]))
            elif any(watch.pin() is None for _, watch in _watches(argument)):
                argument = self._with(argument, argument.given)
            arguments.append(argument)
        if self._check:
            self._check(*(argument.parts for argument in arguments))
        else:
            refuse_overlap(
                targets=[part for each in arguments if each.written for part in each.parts],
                sources=[part for each in arguments if not each.written for part in each.parts],
            )
        return arguments

    def _with(self, argument: Argument, given: Any) -> Argument:
        name, _, planned, written, read = argument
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
        parts = [
            _in_place_of(*pair, name, isinstance(given, Mapping))
            for pair in zip(planned, parts, strict=True)
        ]
        return Argument(name, given, parts, written, read)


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


def _arrays(arguments: Sequence[Argument]) -> list[Any]:
    return [part.array for each in arguments for part in each.parts if part and _has_elements(part)]


def _watches(argument: Argument) -> Iterator[tuple[str, Watch]]:
    for part in argument.parts:
        if part and isinstance(owner := part.array.owner, Held) and owner.watch:
            yield part.name, owner.watch


def _copied(given: Any) -> Any:
    """The same arrays in containers of our own, since the application may change its."""
    if type(given) is list:
        return list(map(_copied, given))
    if isinstance(given, dict):
        return {key: _copied(value) for key, value in given.items()}
    return given
