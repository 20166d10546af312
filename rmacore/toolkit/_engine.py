"""Everything that a rank must keep serving while it waits for anything."""

import os
import threading
from collections.abc import Callable

from rmacore._native import core

Server = Callable[[], object]


class Engine:
    """The servers of one rank: its teams that need polling, and its started runs.

    A server does what it can without waiting, raises nothing, and returns true if it did any.
    Ranks that are processes share :data:`PROCESS`.
    """

    def __init__(self) -> None:
        self.servers: tuple[Server, ...] = ()
        self._lock = threading.Lock()

    def add(self, server: Server) -> None:
        """Has every blocking call of this rank call ``server``."""
        with self._lock:
            self._replace((*self.servers, server))

    def remove(self, server: Server) -> None:
        """Undoes ``add``, if that was done."""
        with self._lock:
            self._replace(tuple(other for other in self.servers if other != server))

    def serve(self, skip: Server | None = None) -> bool:
        """Gives each server one turn, native runs included. Returns whether any did work."""
        worked = core.serve()
        for server in self.servers:
            if server != skip and server():
                worked = True
        return worked

    def _replace(self, servers: tuple[Server, ...]) -> None:
        # Native waits hand over to Python while it has any.
        core.add_python_servers(len(servers) - len(self.servers))
        self.servers = servers

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._replace(())


PROCESS = Engine()
os.register_at_fork(after_in_child=PROCESS._forget)
