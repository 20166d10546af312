"""How a rank failed, and which of several failures caused the others."""

from __future__ import annotations

import enum
import os
import signal
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import TracebackType

from rmacore._errors import PeerError


class Blame(enum.IntEnum):
    """How surely a failure is a cause and not an effect. The lowest is the surest."""

    CERTAIN = 0
    SUSPECT = 1
    """A script left by ``os._exit(0)``, which is no failure unless it made a peer fail."""
    EFFECT = 2


@dataclass
class RankFailure:
    rank: int
    what: str
    """Completes the sentence that begins "rank 3 ..."."""
    status: int = 1
    """What the launcher should exit with."""
    blame: int = Blame.CERTAIN
    traceback: str = ""
    error: BaseException | None = None
    while_joining: bool = False
    when: float = field(default_factory=time.monotonic)

    @classmethod
    def of_exception(cls, rank: int, error: BaseException) -> RankFailure:
        error.__traceback__ = _without_launcher_frames(error.__traceback__)
        described = traceback.TracebackException.from_exception(error)
        failure = cls(rank, "", traceback="".join(described.format()), error=error)
        if isinstance(error, SystemExit):
            status = exit_status(error.code)
            failure.what = f"exited with status {status}" + ("" if status else " and no result")
            failure.status = status % 256 or 1
        else:
            headline = str(described).partition("\n")[0]
            failure.what = f"raised {type(error).__name__}" + (f": {headline}" if headline else "")
        if isinstance(error, KeyboardInterrupt):
            failure.status = 128 + signal.SIGINT
        if follows_from_peer(error):
            failure.blame = Blame.EFFECT
        return failure

    @classmethod
    def of_exit(cls, rank: int, code: int) -> RankFailure:
        """``code`` is an exit status or, as in ``subprocess``, a signal's number negated."""
        if code == -signal.SIGSTOP:
            return cls(rank, "stayed stopped for longer than the timeout", 128 + signal.SIGKILL)
        if code < 0:
            return cls(rank, f"was killed by signal {-code} ({_signal_name(-code)})", 128 - code)
        if code:
            return cls(rank, f"exited with status {code}", code)
        return cls(rank, "exited with status 0 before it had finished")

    def __str__(self) -> str:
        return f"rank {self.rank} {self.what}"


def exit_status(code: object) -> int:
    """The status that ``sys.exit(code)`` asks for."""
    if code is None:
        return 0
    return code if isinstance(code, int) else 1


def first_cause(failures: Iterable[RankFailure]) -> RankFailure | None:
    """The failure to report, or None if the job succeeded."""
    ordered = sorted(failures, key=lambda failure: (failure.blame, failure.when))
    return None if all(failure.blame == Blame.SUSPECT for failure in ordered) else ordered[0]


def follows_from_peer(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PeerError):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _without_launcher_frames(entry: TracebackType | None) -> TracebackType | None:
    here = os.path.dirname(__file__)
    while entry and entry.tb_next and os.path.dirname(entry.tb_frame.f_code.co_filename) == here:
        entry = entry.tb_next
    return entry


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return "real-time"
