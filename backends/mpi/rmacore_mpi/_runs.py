"""Schedules of a team that spans nodes. No step blocks, so ``start`` never waits for a peer."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rmacore import api, toolkit
from rmacore.api import Await, Copy, Leg, Put, Repeat, Signal, Step
from rmacore_mpi import _exit
from rmacore_mpi._pipes import Pipe, Swap
from rmacore_mpi._tasks import LOCK, Ready, Task, Work, next_turn

if TYPE_CHECKING:
    from rmacore_mpi._transport import SpreadTransport

# A lane pauses after copying this much, for the other lanes, for timeouts and for Ctrl-C.
_TURN_BYTES = 4 << 20
_BATCH = 256


class _Lanes(api.Run):
    """Tasks side by side, and the native run ``near`` of the legs within this node."""

    def __init__(self, transport: SpreadTransport, name: str, near: Any) -> None:
        self._transport = transport
        self._name = name
        self._near = near
        self._near_is_over = True
        self._tasks: list[Task] = []
        self._closed = False
        self.scratch_bytes = near.scratch_bytes if near else 0

    @abstractmethod
    def _lanes(self) -> Iterable[Work[None]]:
        """The work of one run."""

    @abstractmethod
    def _awaited(self) -> Iterable[int]:
        """The ranks that the lanes are waiting for."""

    def start(self) -> None:
        with LOCK:
            self._transport.require_sound()
            self._near_is_over = self._near is None
            # The network first: it can work while this rank copies.
            self._tasks = [task for task in map(Task, self._lanes()) if not task.advance()]
            if self._near:
                self._near.start()
                self._near_is_over = self._near.advance()
                if not self._near_is_over:
                    self._tasks.insert(0, Task(self._watch_near()))
            self._transport.started.add(self)

    def _watch_near(self) -> Work[None]:
        yield self._near.advance
        self._near_is_over = True

    def advance(self) -> bool:
        """Does what needs no waiting, and returns whether the run is over."""
        with LOCK:
            if self._tasks:
                self._tasks = [task for task in self._tasks if not task.advance()]
            if self._tasks:
                return False
            self._transport.started.discard(self)
            return True

    def finish(self, timeout: float) -> None:
        if not self._transport.block(self.advance, timeout, self):
            peers = sorted({*self._awaited()})
            whom = [f"rank(s) {', '.join(map(str, peers))}"] if peers else []
            whom += [] if self._near_is_over else ["ranks of this node"]
            raise api.WaitTimeout(
                f"rank {self._transport.rank} waited {timeout:g} s for {self}"
                + (f": {' and '.join(whom)} have not done their part" if whom else "")
            )
        if self._closed:
            raise api.ClosedError(f"{self} was closed during the wait for it")

    def route(self, peer: int) -> str:
        index = self._transport.node.index.get(peer)
        if self._near and index is not None:
            return str(self._near.route(index))
        return self._transport.route(peer)

    def close(self, abandoned: bool) -> None:
        with LOCK:
            self._closed = True
            self._transport.started.discard(self)
            if self._tasks:
                _exit.keep_for_ever(self._tasks)
            self._tasks = []
        if self._near:
            self._near.close(abandoned)

    def __str__(self) -> str:
        return f"the schedule {self._name!r}"


class MessageRun(_Lanes):
    """An exchange with a pipe to and from each peer on another node."""

    def __init__(
        self, transport: SpreadTransport, far: api.Exchange, near: Any, tag: int, staging: int
    ) -> None:
        super().__init__(transport, far.name, near)
        self._tag = tag
        comm = transport.group.comm
        self._outgoing = [
            Pipe(comm, tag, legs, staging, sends=True) for legs in _by_peer(far.sends)
        ]
        self._incoming = [
            Pipe(comm, tag, legs, staging, sends=False) for legs in _by_peer(far.receives)
        ]
        # Starting after this rank spreads the load over the targets.
        self._outgoing.sort(key=lambda pipe: (pipe.peer - transport.rank) % transport.size)
        self._senders = {pipe.peer for pipe in self._incoming}
        self._reducing = [pipe for pipe in self._incoming if pipe.reduces]
        self._copying = [pipe for pipe in self._incoming if not pipe.reduces]
        self.scratch_bytes += sum(pipe.scratch_bytes for pipe in self._outgoing + self._incoming)
        receivers = {pipe.peer for pipe in self._outgoing}
        brief = all(pipe.is_brief for pipe in self._outgoing + self._incoming)
        self._swap = None
        if brief and receivers <= self._senders:
            self._swap = Swap(self._outgoing, self._incoming)

    def finish(self, timeout: float) -> None:
        self._transport.begin_wait()
        # Testing its own requests makes MPI progress, so a short wait needs no other polling.
        if not (timeout and any(self.advance() for _ in self._transport.burst)) or self._closed:
            super().finish(timeout)

    def _lanes(self) -> Iterable[Work[None]]:
        return [self._swap.run()] if self._swap else self._pipelines()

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
        yield lambda: self._near_is_over
        for pipe in self._reducing:
            yield from pipe.receive()

    def _awaited(self) -> Iterable[int]:
        with LOCK:
            pipes = self._swap.unfinished() if self._swap else self._outgoing + self._incoming
            return [pipe.peer for pipe in pipes if pipe.under_way]

    def moved(self) -> int:
        sent = sum(pipe.nbytes for pipe in self._outgoing if not pipe.under_way)
        return sent + (int(self._near.moved()) if self._near else 0)

    def route(self, peer: int) -> str:
        route = super().route(peer)
        return route if peer in self._transport.node.index else f"{route}, persistent"

    def close(self, abandoned: bool) -> None:
        super().close(abandoned)
        with LOCK:
            if _exit.is_running():
                for pipe in self._outgoing + self._incoming:
                    pipe.close()
            # After an abandoned run, a message with this tag may still be on its way.
            if not abandoned:
                self._transport.group.release_tag(self._tag)
        self._outgoing = self._incoming = self._reducing = self._copying = []
        self._swap = None


class StepsRun(_Lanes):
    """Steps, with the consecutive puts to one rank issued together."""

    def __init__(
        self,
        transport: SpreadTransport,
        name: str,
        steps: Iterable[Step],
        near: Any = None,
        lowered: toolkit.Lowered | None = None,
    ) -> None:
        super().__init__(transport, name, near)
        self._steps: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            self._steps[step.lane].append(step)
        self._lowered = lowered and lowered._replace(steps=())
        self.scratch_bytes += lowered.scratch.nbytes if lowered else 0
        self._runs = 0
        self._moved = 0
        self._waits: dict[int, int] = {}

    def _lanes(self) -> list[Work[None]]:
        self._runs += 1
        self._moved = 0
        return [self._follow(lane, steps) for lane, steps in self._steps.items()]

    def _follow(self, lane: int, steps: Sequence[Step]) -> Work[None]:
        transport, link = self._transport, self._transport.link
        signals: dict[int, Task] = {}
        pause_at = self._moved + _TURN_BYTES
        for step in self._batched(steps):
            if isinstance(step, Await):
                self._waits[lane] = step.peer
                yield self._reached(step)
            elif isinstance(step, Signal):
                if (rank := step.counter.rank) in transport.node.index:
                    transport.signal(step.counter, 1)
                else:
                    signals[rank] = link.submit(rank, link.signal(step.counter, 1))
            elif isinstance(step, list):
                self._waits[lane] = rank = step[0].target.rank
                yield link.submit(rank, link.put_many(step)).is_done
                self._moved += sum(put.source.nbytes for put in step)
            elif isinstance(step, Put):
                transport.put(step.source, step.target, step.signal, None)
                self._moved += step.source.nbytes
            else:
                if step.reduction:  # In a fixed order, with this node's contributions first.
                    yield lambda: self._near_is_over
                toolkit.copy(step.source, step.target, step.reduction)
                self._moved += step.source.nbytes
            if self._moved >= pause_at:
                yield next_turn()
                pause_at = self._moved + _TURN_BYTES
        for self._waits[lane], task in signals.items():
            yield task.is_done
        self._waits.pop(lane, None)

    def _batched(self, steps: Sequence[Step]) -> Iterator[Await | Signal | Put | Copy | list[Put]]:
        near = self._transport.node.index
        batch: list[Put] = []
        for step in _unrolled(steps):
            far = step if isinstance(step, Put) and step.target.rank not in near else None
            if batch and (not far or far.target.rank != batch[0].target.rank or batch[_BATCH:]):
                yield batch
                batch = []
            if far:
                batch.append(far)
            else:
                yield step
        if batch:
            yield batch

    def _reached(self, step: Await) -> Ready:
        count, slot = self._transport.link.count, step.counter.slot
        reach = step.reach + step.period * (self._runs - 1)
        return lambda: count(slot) >= reach

    def _awaited(self) -> Iterable[int]:
        return list(self._waits.values())

    def moved(self) -> int:
        return self._moved + (int(self._near.moved()) if self._near else 0)

    def route(self, peer: int) -> str:
        way = self._lowered and self._lowered.ways.get(peer)
        return f"{super().route(peer)}, {way}" if way else super().route(peer)

    def close(self, abandoned: bool) -> None:
        super().close(abandoned)
        if self._lowered and not abandoned:
            self._lowered.release(self._transport)
        self._lowered = None
        self._steps.clear()


def _by_peer(legs: Sequence[Leg]) -> list[list[Leg]]:
    def peer(leg: Leg) -> int:
        return leg.peer

    return [list(group) for _, group in itertools.groupby(sorted(legs, key=peer), peer)]


def _unrolled(steps: Sequence[Step]) -> Iterator[Await | Signal | Put | Copy]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from step.unrolled()
        else:
            yield step
