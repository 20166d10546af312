"""The teams that a rank has left open: closed together after success, abandoned after failure."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING

from rmacore import api
from rmacore._errors import ClosedError
from rmacore._launch.system import flush_output

if TYPE_CHECKING:
    from rmacore._team.team import Team


class OpenTeams:
    """The teams that one rank has joined and not closed."""

    def __init__(self) -> None:
        self._teams: list[Team] = []
        self._backends: list[api.Backend] = []

    def use(self, backend: api.Backend) -> None:
        if backend not in self._backends:
            self._backends.append(backend)

    def add(self, team: Team) -> None:
        self._teams = [*(other for other in self._teams if not other._closed), team]

    def close(self) -> None:
        """Collective. The newest goes first, which is an order that all ranks share."""
        for team in self._teams:
            with contextlib.suppress(ClosedError):
                team._finish()
        while self._teams:
            try:
                self._teams[-1]._close_at_end()
            except ClosedError:  # The program has finalised MPI, say.
                self._teams[-1]._abandon()
            self._teams.pop()

    def close_patiently(self) -> None:
        """Like ``close``, however long the other ranks go on working.

        The timeout is no deadline for the job, and a launcher ends one whose ranks are stuck.
        """
        for team in self._teams:
            for each in team._family():
                each._transport.timeout = math.inf
        self.close()

    def abandon(self) -> None:
        while self._teams:
            # The rank is failing already. Another error must not hide the first, or stop the exit.
            with contextlib.suppress(Exception):
                self._teams.pop()._abandon()

    def abort(self, status: int) -> None:
        """Abandons the teams, and tells the backends that this process is about to fail."""
        flush_output()
        self.abandon()
        for backend in self._backends:
            backend.abort(status)
