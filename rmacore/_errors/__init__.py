"""The errors that are not a wrong argument's TypeError, ValueError or IndexError."""

from collections.abc import Sequence
from typing import Any


class RmaError(RuntimeError):
    """The base of rmacore's own errors. Raised itself for a call made at the wrong time."""


class WaitTimeout(RmaError, TimeoutError):
    """A wait expired. The message names the rank, what it waited for and what it saw."""


class _AboutRank(RmaError):
    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.rank), self.__dict__


class PeerError(_AboutRank):
    """A peer died or abandoned the team; ``rank`` says which."""


class RankError(_AboutRank):
    """A rank of ``run`` failed; ``rank`` says which, and ``__cause__`` is its exception."""


class MismatchError(RmaError):
    """The ranks made different collective calls, or disagree on a dtype or layout."""


class ClosedError(RmaError):
    """The object is closed, its team is broken, or it was inherited through ``fork``."""


class BackendUnavailable(RmaError):
    """The backend cannot run here. The message gives the cause and the remedy."""


class CapacityError(RmaError, ValueError):
    """A rank has too few slots; ``needed`` lists the slots that each rank needs."""

    def __init__(self, message: str, needed: Sequence[int]) -> None:
        super().__init__(message)
        self.needed = list(needed)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.needed), self.__dict__


class RaceError(RmaError):
    """The ``sim`` backend saw two accesses to the same bytes that nothing orders."""


class DeadlockError(RmaError):
    """The ``sim`` backend saw that no rank or stream can go on."""
