"""The executor of steps in Python, and what it shares with every other kind of run."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from rmacore import api
from rmacore.api import Await, Copy, Put, Repeat, Signal, Step
from rmacore.toolkit._common import unrolled
from rmacore.toolkit._engine import Engine
from rmacore.toolkit._schedule.lowering import LEAST_CHUNK, STAGING_BYTES, Lowered
from rmacore.toolkit._shortcuts import shortcut
from rmacore.toolkit._tasks import ACTIVITY, Ready, Task, Work, next_turn

# A lane stops after this much, for the other lanes, for timeouts and for Ctrl-C.
_TURN_BYTES = 4 << 20
_TURN_STEPS = 256

_Plain = Await | Signal | Put | Copy


class Issuer(Protocol):
    """Starts the steps that would block, and gives a test of their end. A cluster has one."""

    def is_far(self, rank: int) -> bool: ...
    def start_puts(self, puts: Sequence[Put]) -> Ready: ...
    def start_signal(self, counter: api.Counter) -> Ready: ...


class ServedRun(api.Run):
    """A run that its rank's waits advance. It releases the resources of ``lowered`` on closing."""

    _may_reduce: Ready = staticmethod(lambda: True)
    """Whether it is the turn of this run's reductions, where it is part of a larger one."""

    _serial = 0
    """That of its schedule, by which peers know it."""

    def __init__(self, transport: api.Transport, name: str, lowered: Lowered | None = None) -> None:
        self._transport = transport
        self._name = name
        self._resources = lowered and lowered._replace(steps=())
        self.scratch_bytes = lowered.scratch.nbytes if lowered else 0

    @abstractmethod
    def advance(self) -> bool:
        """Does what needs no waiting, and returns whether the run is over."""

    @abstractmethod
    def _awaited_ranks(self) -> Iterable[int]:
        """The ranks that must do something more before the run can end, as far as is known now."""

    @abstractmethod
    def _is_over(self) -> bool:
        """Whether no run is under way. Any thread may ask."""

    @abstractmethod
    def _drop_arrays(self) -> None:
        """Lets go of the application's memory, between runs. It may be called from a finaliser."""

    def finish(self, timeout: float) -> None:
        if not self._transport.block(self.advance, timeout, self):
            raise self._expired(timeout)

    def route(self, peer: int) -> str:
        route = self._transport.route(peer)
        ways = self._resources and self._resources.ways.get(peer)
        return f"{route}, {ways}" if ways else route

    def close(self, abandoned: bool) -> None:
        if self._resources and not abandoned:
            self._resources.release(self._transport)
        self._resources = None

    def _set_serial(self, serial: int) -> None:
        self._serial = serial

    def _expired(self, timeout: float) -> api.WaitTimeout:
        awaited = ", ".join(map(str, sorted(set(self._awaited_ranks()))))
        return api.WaitTimeout(
            f"rank {self._transport.rank} waited {timeout:g} s for {self}"
            + (f": rank(s) {awaited} have not done their part" if awaited else "")
        )

    def __str__(self) -> str:
        return f"the schedule {self._name!r}"


class StepRun(ServedRun):
    """Runs steps through a transport's ``put``, ``signal``, ``copy`` and ``read``.

    The transport is a ``BaseTransport``. The resources of ``lowered`` are released on closing.
    """

    def __init__(
        self,
        transport: api.Transport,
        name: str,
        steps: Iterable[Step],
        lowered: Lowered | None = None,
    ) -> None:
        super().__init__(transport, name, lowered)
        self._engine: Engine = transport.engine  # type: ignore[attr-defined]
        self._lanes: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            self._lanes[step.lane].append(step)
        get_issuer = shortcut(transport, "_get_issuer")
        self._issuer: Issuer | None = get_issuer and get_issuer()
        self._batch_bytes = _batch_bytes(self._lanes.values(), self._issuer)
        self._tasks: list[Task] = []
        self._waits: dict[int, Await] = {}
        self._runs = self._moved = self._steps_taken = 0
        self._busy = False
        self._error: Exception | None = None

    def start(self) -> None:
        self._runs += 1
        self._moved = 0
        self._tasks = [Task(self._follow(*lane)) for lane in self._lanes.items()]
        self._engine.add(self._take_turn)
        self.advance()

    def advance(self) -> bool:
        self._take_turn()
        if self._error:
            raise self._error
        return not self._tasks

    def finish(self, timeout: float) -> None:
        super().finish(timeout)
        self._engine.remove(self._take_turn)

    def moved(self) -> int:
        return self._moved

    def close(self, abandoned: bool) -> None:
        self._engine.remove(self._take_turn)
        self._error = api.ClosedError(f"{self} is closed")
        self._drop_arrays()
        super().close(abandoned)

    def _awaited_ranks(self) -> list[int]:
        return [step.peer for step in list(self._waits.values()) if not self._is_reached(step)()]

    def _is_over(self) -> bool:
        return not self._tasks

    def _drop_arrays(self) -> None:
        self._lanes = {}

    def _take_turn(self) -> bool:
        # A step may block and so serve this very run; another thread may be at it, too.
        if self._error or self._busy:
            return False
        try:
            self._busy = True
            before, tasks = self._steps_taken, self._tasks
            tasks[:] = [task for task in tasks if not task.advance()]
            ACTIVITY.work += self._steps_taken - before
            return self._steps_taken != before
        except Exception as error:
            self._error = error
            return False
        finally:
            self._busy = False

    def _follow(self, lane: int, steps: Sequence[Step]) -> Work[None]:
        transport, issuer = self._transport, self._issuer
        signals: dict[int, Ready] = {}
        enough, taken = self._moved + _TURN_BYTES, 0
        for step in self._batched(steps) if issuer else unrolled(steps):
            if isinstance(step, Await):
                self._waits[lane] = step
                yield self._is_reached(step)
            elif isinstance(step, Signal):
                if issuer and issuer.is_far(step.counter.rank):
                    signals[step.counter.rank] = issuer.start_signal(step.counter)
                else:
                    transport.signal(step.counter, 1)
            elif isinstance(step, list):
                assert issuer
                yield issuer.start_puts(step)
                self._moved += sum(put.source.nbytes for put in step)
            elif isinstance(step, Put):
                transport.put(step.source, step.target, step.signal, None)
                self._moved += step.source.nbytes
            else:
                if step.reduction:
                    yield self._may_reduce
                transport.copy(step.source, step.target, step.reduction)
                self._moved += step.source.nbytes
            self._steps_taken += 1
            if self._moved >= enough or (taken := taken + 1) == _TURN_STEPS:
                yield next_turn()
                self._steps_taken += 1
                enough, taken = self._moved + _TURN_BYTES, 0
        yield from signals.values()
        self._waits.pop(lane, None)

    def _is_reached(self, step: Await) -> Ready:
        read, reach = self._transport.read, step.reach + step.period * (self._runs - 1)
        return lambda: read(step.counter) >= reach

    def _batched(self, steps: Sequence[Step]) -> Iterator[_Plain | list[Put]]:
        """Consecutive puts to a far rank go together, so that one completion serves them all."""
        assert self._issuer
        batch: list[Put] = []
        nbytes = 0
        for step in unrolled(steps):
            far = isinstance(step, Put) and self._issuer.is_far(step.target.rank)
            if batch and not (far and _rank_of(step) == batch[0].target.rank):
                yield batch
                batch, nbytes = [], 0
            if not far:
                yield step
                continue
            assert isinstance(step, Put)
            for piece in _pieces(step, self._batch_bytes):
                if batch and (
                    batch[_TURN_STEPS:] or nbytes + piece.source.nbytes > self._batch_bytes
                ):
                    yield batch
                    batch, nbytes = [], 0
                batch.append(piece)
                nbytes += piece.source.nbytes
        if batch:
            yield batch


def _rank_of(step: Step) -> int | None:
    return step.target.rank if isinstance(step, Put) else None


def _batch_bytes(lanes: Iterable[Sequence[Step]], issuer: Issuer | None) -> float:
    """A route copies what it sends, so many receivers must share the buffers of a few."""
    if not issuer:
        return math.inf
    plain = (
        s
        for lane in lanes
        for step in lane
        for s in (step.steps if isinstance(step, Repeat) else [step])
    )
    receivers = {rank for rank in map(_rank_of, plain) if rank is not None and issuer.is_far(rank)}
    return max(STAGING_BYTES // len(receivers), LEAST_CHUNK) if len(receivers) > 2 else math.inf


def _pieces(put: Put, most: float) -> Iterator[Put]:
    start = 0
    while put.source.nbytes - start > most:
        yield Put(put.source.cut(start, int(most)), put.target.cut(start, int(most)))
        start += int(most)
    rest = put.source.nbytes - start
    yield (
        Put(put.source.cut(start, rest), put.target.cut(start, rest), put.signal) if start else put
    )
