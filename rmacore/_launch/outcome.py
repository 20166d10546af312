"""What is known of each rank of a job, and what that means for the job."""

import math
import pickle
import time
from collections import Counter
from typing import Any

from rmacore._launch import channel
from rmacore._launch.failures import Blame, Failure, first_cause


class Outcome:
    def __init__(self, size: int) -> None:
        self.must_finish = True
        """Otherwise a rank may leave by ``os._exit(0)``, if no peer minds."""
        self.results: list[Any] = [None] * size
        self.failed_at = math.inf
        self.launcher_status = 0
        """Set if an outside launcher failed, and some ranks were out of sight on other hosts."""
        self.started: set[int] = set()
        self.ended: set[int] = set()
        self._finished: set[int] = set()
        self._failures: dict[int, Failure] = {}
        self._joins: Counter[int] = Counter()

    def cause(self) -> Failure | None:
        return first_cause(self._failures.values())

    def fail(self, failure: Failure) -> None:
        """Records a rank's first failure."""
        self._failures.setdefault(failure.rank, failure)
        if failure.blame != Blame.SUSPECT:
            self.failed_at = min(self.failed_at, time.monotonic())

    def joining(self, rank: int) -> None:
        self._joins[rank] += 1
        for gone in self.ended:
            self._check_joined(gone, self._joins[rank])

    def finished(self, rank: int, result_file: int | None) -> None:
        self._finished.add(rank)
        if result_file is None:
            return
        try:
            self.results[rank] = channel.unpickle(result_file)
        except Exception as error:
            self.fail(
                Failure(rank, f"returned a result that cannot be unpickled: {error}", error=error)
            )

    def raised(self, report_file: int) -> None:
        failure, pickled_error = channel.unpickle(report_file)
        try:
            failure.error = pickle.loads(pickled_error)
        except Exception:
            failure.error = RuntimeError(f"{failure}, which cannot be pickled")
        self.fail(failure)

    def exited(self, rank: int, code: int, when: float) -> None:
        self.ended.add(rank)
        self._check_joined(rank, max(self._joins.values(), default=0), code)
        if code or rank not in self._finished:
            failure = Failure.of_exit(rank, code)
            failure.when = when
            if not (code or self.must_finish):
                failure.blame = Blame.SUSPECT
            self.fail(failure)

    def lost(self, rank: int, what: str, status: int) -> None:
        """Records a rank whose keeper could not say how it ended."""
        self.ended.add(rank)
        self.fail(Failure(rank, what, status, Blame.EFFECT))

    def _check_joined(self, gone: int, teams: int, code: int = 0) -> None:
        # No backend can notice this: the others would wait for it to join for ever.
        if not code and self._joins[gone] < teams:
            self.fail(Failure(gone, "exited without joining the team that the others wait in"))
