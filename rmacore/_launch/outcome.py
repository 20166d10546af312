"""What is known of each rank of a job, and what that means for the job."""

import math
import pickle
import time
from collections import Counter
from typing import Any

from rmacore._launch import channel
from rmacore._launch.failures import Blame, RankFailure, first_cause


class Outcome:
    def __init__(self, size: int, needs_results: bool) -> None:
        self._needs_results = needs_results
        self.may_leave_early = False
        """Whether a rank may leave by ``os._exit(0)``, if no peer minds."""
        self.results: list[Any] = [None] * size
        self.failed_at = math.inf
        self.launcher_status = 0
        """Set if an outside launcher failed, and some ranks were out of sight on other hosts."""
        self.stopped_by = 0
        """The signal that asked the caller to stop, and was passed on to the ranks."""
        self.cut_short = False
        """Whether ranks were still running when the grace after that signal ended."""
        self.started: set[int] = set()
        self.ended: set[int] = set()
        self._finished: set[int] = set()
        self._failures: dict[int, RankFailure] = {}
        self._joins: Counter[int] = Counter()
        self._sealed = False

    def cause(self) -> RankFailure | None:
        return first_cause(self._failures.values())

    def all_have_stopped(self) -> bool:
        """Whether every rank has finished, failed or gone."""
        return len(self.ended | self._finished | self._failures.keys()) == len(self.results)

    def fail(self, failure: RankFailure) -> None:
        """Records a rank's first failure."""
        if self._sealed:
            return
        earlier = self._failures.get(failure.rank)
        if earlier is None or earlier.blame == Blame.SUSPECT:
            self._failures[failure.rank] = failure
        if failure.blame != Blame.SUSPECT:
            self.failed_at = min(self.failed_at, time.monotonic())

    def seal(self) -> None:
        """Ignores further failures, which come from ending the ranks."""
        self._sealed = True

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
                RankFailure(
                    rank, f"returned a result that cannot be unpickled: {error}", error=error
                )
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
        if code or (rank not in self._finished and (self._joins[rank] or self._needs_results)):
            failure = RankFailure.of_exit(rank, code)
            failure.when = when
            if not code and self.may_leave_early:
                failure.blame = Blame.SUSPECT
            self.fail(failure)

    def lost(self, rank: int, what: str, status: int) -> None:
        """Records a rank whose keeper could not say how it ended."""
        self.ended.add(rank)
        self.fail(RankFailure(rank, what, status, Blame.EFFECT))

    def _check_joined(self, gone: int, teams: int, code: int = 0) -> None:
        # No backend can notice this: the others would wait for it to join for ever.
        if not code and self._joins[gone] < teams:
            self.fail(RankFailure(gone, "exited without joining the team that the others wait in"))
