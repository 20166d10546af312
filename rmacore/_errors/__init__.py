"""Every error of rmacore's own. A wrong argument is a TypeError, ValueError or IndexError."""

from collections.abc import Sequence
from typing import Any

from rmacore._errors.pickles import public


@public
class RmaError(RuntimeError):
    """The base of rmacore's own errors. Raised itself for a call made at the wrong time."""


@public
class WaitTimeout(RmaError, TimeoutError):
    """A wait expired. The message names the rank, what it waited for and what it saw."""


class _AboutRank(RmaError):
    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.rank), self.__dict__


@public
class PeerError(_AboutRank):
    """A peer died or abandoned the team; ``rank`` says which."""


@public
class RankError(_AboutRank):
    """A rank of ``run`` failed; ``rank`` says which, and ``__cause__`` is its exception."""


@public
class MismatchError(RmaError):
    """The ranks made different collective calls, or disagree on a dtype or layout."""


@public
class ClosedError(RmaError):
    """The object is closed, its team is broken, or it was inherited through ``fork``."""


@public
class BackendUnavailable(RmaError):
    """The backend cannot run here. The message gives the cause and the remedy."""


@public
class CapacityError(RmaError, ValueError):
    """A rank has too few slots; ``needed`` lists the slots that each rank needs."""

    def __init__(self, message: str, needed: Sequence[int]) -> None:
        super().__init__(message)
        self.needed = list(needed)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.needed), self.__dict__


@public
class RaceError(RmaError):
    """The ``sim`` backend saw two accesses to the same bytes that nothing orders."""


@public
class DeadlockError(RmaError):
    """The ``sim`` backend saw that no rank or stream can go on."""


# These are private: users catch them by either base. Pickles name them here, so they must stay.


class OutOfRange(OverflowError, ValueError):
    """A number that its type cannot hold. NumPy raises the first base; it is also a bad value."""


class OutsideBuffer(IndexError, ValueError):
    """A datatype that reaches outside its buffer: out of bounds, though no index was given."""


class StaleFlag(ClosedError, ValueError):
    """The id of a private flag that has been closed, which is also a wrong argument."""


class PeerFinished(PeerError, MismatchError):
    """A peer is closing the team while this rank makes another collective call."""


class EarlyTimeout(PeerError, WaitTimeout):
    """A wait that needs a finished peer, and whose program may well expect it to expire."""


class FailedRead(PeerError):
    """A peer's memory could not be read, so that the run can never end."""
