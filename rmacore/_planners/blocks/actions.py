"""What the planners are given, what they return, and how they talk to other ranks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

Counts: TypeAlias = Mapping[int, int]
"""A positive number of blocks for each of some other ranks."""


class Load(NamedTuple):
    """One rank's counts, which every rank knows. All but ``edges`` count blocks."""

    edges: int
    """The other ranks that it sends to."""
    incoming: int
    spare: int
    """Its dead slots at the start."""
    intake: int
    """What it can receive in a round, while it is no fuller than at the start or at the end."""
    overflow: int
    """What can wait in its scratch for a slot."""


class Action(NamedTuple):
    """A round, done ``times`` times. The ranks at both ends of a transfer have the same ``times``.

    In a round, a rank tells its senders that it is ready, sends to each receiver once that is
    ready, and waits for what it receives. With both sides filled, it is a send-and-replace.
    """

    times: int
    sends: Counts
    receives: Counts


class Allgather(NamedTuple):
    """Answered with every rank's ``value``."""

    value: Any


class SendMessages(NamedTuple):
    """Answered with the messages for this rank, by sender."""

    messages: Mapping[int, Any]


Conversation: TypeAlias = Generator[Allgather | SendMessages, Any, T]
"""One rank's side of a collective computation. It yields each request to whoever drives it."""


def in_lock_step(
    conversations: Sequence[Conversation[T]],
    listen: Callable[[Sequence[Allgather | SendMessages]], object] | None = None,
) -> list[T]:
    """Drives all ranks in this thread, to check or time a planner. ``listen`` sees each turn."""
    answers: list[Any] = [None] * len(conversations)
    while True:
        requests, results = [], []
        for conversation, answer in zip(conversations, answers, strict=True):
            try:
                requests.append(conversation.send(answer))
            except StopIteration as end:
                results.append(end.value)
        if not requests:
            return results
        if results or len(set(map(type, requests))) > 1:
            raise AssertionError("the ranks are in different collective calls")
        if listen:
            listen(requests)
        values = [request.value for request in requests if isinstance(request, Allgather)]
        answers = [values or {} for _ in requests]
        for sender, request in enumerate(requests):
            if isinstance(request, SendMessages):
                for receiver, message in request.messages.items():
                    answers[receiver][sender] = message
