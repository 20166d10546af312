"""The round with which a collective on arrays begins, in a microsecond if nothing in it is new."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rmacore._errors import PeerError, WaitTimeout
from rmacore._team.collectives.elements import Elements, new_array
from rmacore._team.collectives.runner import Runner
from rmacore._team.group import Group
from rmacore.toolkit._agreement import bare_record, is_clean, stating_record

T = TypeVar("T")

Kind: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]
"""A shape and a dtype."""
Checked: TypeAlias = tuple[T, tuple[Hashable, ...], Hashable]
"""What to keep, the facts that all ranks must have alike, and a statement or None.

A statement is what only some ranks know, such as the shape of the root's array.
"""

_MOST_REMEMBERED = 256
# A rank that lacks even this much memory breaks the team instead.
LARGE_RESULT = 32 << 20


@dataclass(frozen=True, eq=False)
class Opening:
    call: str
    facts: Sequence[str]
    """What the facts are, for a message."""
    settle: Callable[[Sequence[Any], Sequence[Any]], Any] | None = None
    """Given the facts and every rank's statement, returns the one that counts, or raises."""


_record = functools.lru_cache(maxsize=_MOST_REMEMBERED)(stating_record)


def begin(
    runner: Runner,
    opening: Opening,
    check: Callable[..., Checked[T]],
    arguments: tuple[Any, ...],
    merged: bytes | None = None,
) -> tuple[T, Any]:
    """Collective. ``check(group, *arguments)``, which raises everywhere if it does anywhere.

    Returns what it kept, and the statement that counts. ``merged`` is the outcome of a round that
    the caller has already made, and that was not clean.
    """
    group, outcome = runner.group, None
    try:
        kept, facts, statement = outcome = check(group, *arguments)
    except (PeerError, WaitTimeout):
        raise
    except Exception as error:
        failure = error
    if merged is None:
        record = _record(opening.call, facts, statement) if outcome else bare_record(opening.call)
        merged = group.agreement.merge(record)
        if merged in runner.settled:
            return kept, runner.settled[merged]
    group.agreement.check_call(opening.call, merged)
    if not (outcome and is_clean(merged)):

        def stated_facts() -> dict[str, object]:
            if not outcome:
                raise failure
            return dict(zip(opening.facts, facts, strict=True))

        group.together(opening.call, stated_facts, dict)
    settled = opening.settle and opening.settle(facts, group.gather(statement))
    if is_clean(merged):
        if len(runner.settled) == _MOST_REMEMBERED:
            runner.settled.clear()
        runner.settled[merged] = settled
    return kept, settled


def allocate(group: Group, call: str, kind: Kind | None, most: int) -> tuple[Any, Elements] | None:
    """Collective. A new result, whose ``kind`` the round has shown, or None if this rank has none.

    No rank's takes more than ``most`` bytes. If that is much, all raise if one has no room.
    """
    if most >= LARGE_RESULT:
        return group.together(call, lambda: kind and new_array(group, *kind))
    try:
        return kind and new_array(group, *kind)
    except MemoryError:
        group.abandon(f"is broken: there was no memory for the result of {call}")
        raise
