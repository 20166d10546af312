"""An exchange between nodes as persistent messages, with a pipe to and from each peer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rmacore import api
from rmacore.toolkit._cluster.progress import Progress
from rmacore.toolkit._cluster.wire import RUN
from rmacore.toolkit._common import by_peer
from rmacore.toolkit._schedule.executor import ServedRun
from rmacore.toolkit._tasks import ACTIVITY, LOCK, Task, Work, keep_for_ever
from rmacore_mpi import _exit
from rmacore_mpi._link import MpiLink
from rmacore_mpi._pipes import Pipe, Swap


class MessageRun(ServedRun):
    def __init__(
        self,
        transport: api.Transport,
        progress: Progress,
        link: MpiLink,
        exchange: api.Exchange,
        staging: int,
    ) -> None:
        super().__init__(transport, exchange.name)
        self._progress, self._link, self._tag = progress, link, link.claim_tag()
        self._tasks: list[Task] = []
        self._closed = False
        self._runs = 0
        self._told: dict[int, bytes] = {}
        self._outgoing, self._incoming = (
            [
                Pipe(link.comm, self._tag, legs, staging, sends=sends)
                for _, legs in sorted(by_peer(all_legs).items())
            ]
            for all_legs, sends in ((exchange.sends, True), (exchange.receives, False))
        )
        # Starting after this rank spreads the load over the targets.
        self._outgoing.sort(key=lambda pipe: (pipe.peer - transport.rank) % transport.size)
        self._senders = {pipe.peer for pipe in self._incoming}
        self._reducing = [pipe for pipe in self._incoming if pipe.reduces]
        self._copying = [pipe for pipe in self._incoming if not pipe.reduces]
        self.scratch_bytes = sum(pipe.scratch_bytes for pipe in self._pipes)
        receivers = {pipe.peer for pipe in self._outgoing}
        self._swap = None
        if all(pipe.is_brief for pipe in self._pipes) and receivers <= self._senders:
            self._swap = Swap(self._outgoing, self._incoming)

    @property
    def _pipes(self) -> list[Pipe]:
        return self._outgoing + self._incoming

    def start(self) -> None:
        with LOCK:
            self._progress.raise_if_closed_or_broken()
            self._runs += 1
            lanes = [self._swap.run()] if self._swap else self._pipelines()
            self._tasks = [task for task in map(Task, lanes) if not task.advance()]
            if self._tasks:
                self._progress.started.add(self)

    def advance(self) -> bool:
        with LOCK:
            if self._closed:
                raise api.ClosedError(f"{self} was closed during the wait for it")
            if self._tasks:
                before = ACTIVITY.steps
                self._tasks = [task for task in self._tasks if not task.advance()]
                ACTIVITY.work += ACTIVITY.steps - before
                if self._tasks:
                    return False
            self._progress.started.discard(self)
            return True

    def is_in_flight(self) -> bool:
        """Tells the awaited peers which run this is. If one waits in the same, data is moving."""
        messages, number = self._progress.messages, b"%d" % self._runs
        peers = set(self._awaited_ranks())
        for peer in peers:
            if self._told.get(peer) != number:
                self._told[peer] = number
                messages.submit(peer, messages.send_control(peer, RUN, self._tag, number))
        return any(messages.control[RUN, self._tag].get(peer) == number for peer in peers)

    def moved(self) -> int:
        return sum(pipe.nbytes for pipe in self._outgoing if not pipe.under_way)

    def route(self, peer: int) -> str:
        return f"{super().route(peer)}, persistent"

    def close(self, abandoned: bool) -> None:
        with LOCK:
            self._closed = True
            self._progress.started.discard(self)
            self._progress.messages.control.pop((RUN, self._tag), None)
            if self._tasks:
                keep_for_ever(self._tasks)
            if _exit.is_running():
                for pipe in self._pipes:
                    pipe.close()
            # After an abandoned run, a message with this tag may still be on its way.
            if not abandoned:
                self._link.release_tag(self._tag)
        self._outgoing = self._incoming = self._reducing = self._copying = []
        self._tasks, self._swap = [], None

    def _awaited_ranks(self) -> Iterable[int]:
        with LOCK:
            return [pipe.peer for pipe in self._pipes if pipe.awaits_peer()]

    def _is_over(self) -> bool:
        return not self._tasks

    def _drop_arrays(self) -> None:
        self._swap = None
        for pipe in self._pipes:
            pipe.drop_arrays()

    def _pipelines(self) -> Iterator[Work[None]]:
        for pipe in self._incoming:
            pipe.post()
        for pipe in self._outgoing:
            yield pipe.send(pipe.peer in self._senders)
        for pipe in self._copying:
            yield pipe.receive()
        if self._reducing:
            yield self._reduce()

    def _reduce(self) -> Work[None]:
        """In a fixed order: this node's contributions, then the others' by rank."""
        yield self._may_reduce
        for pipe in self._reducing:
            yield from pipe.receive()
