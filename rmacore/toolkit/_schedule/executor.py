"""The reference executor of schedules: an interpreter of steps."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rmacore import api
from rmacore.api import Await, Copy, Put, Signal, Step
from rmacore.toolkit._common import unrolled
from rmacore.toolkit._schedule.lowering import Lowered

if TYPE_CHECKING:
    from rmacore.toolkit._reference.transport import BaseTransport

# A lane stops after this much, for the other lanes, for timeouts and for Ctrl-C.
_TURN_BYTES = 4 << 20
_TURN_STEPS = 256

_Plain = Await | Signal | Put | Copy


class LoweredRun(api.Run):
    """What every executor of steps shares: a name, and the resources of a lowered exchange."""

    def __init__(self, transport: BaseTransport, name: str, lowered: Lowered | None) -> None:
        self._transport = transport
        self._name = name
        self._resources = lowered and lowered._replace(steps=())
        self.scratch_bytes = lowered.scratch.nbytes if lowered else 0

    def route(self, peer: int) -> str:
        route = self._transport.route(peer)
        ways = self._resources and self._resources.ways.get(peer)
        return f"{route}, {ways}" if ways else route

    def close(self, abandoned: bool) -> None:
        if self._resources and not abandoned:
            self._resources.release(self._transport)
        self._resources = None

    def _expired(self, timeout: float, peers: Iterable[int]) -> api.WaitTimeout:
        awaited = ", ".join(map(str, sorted(set(peers))))
        return api.WaitTimeout(
            f"rank {self._transport.rank} waited {timeout:g} s for {self}"
            + (f": rank(s) {awaited} have not done their part" if awaited else "")
        )

    def __str__(self) -> str:
        return f"the schedule {self._name!r}"


class StepRun(LoweredRun):
    """Runs steps through a transport's ``put``, ``signal``, ``copy`` and ``read``.

    It releases the resources of ``lowered`` when it is closed.
    """

    def __init__(
        self,
        transport: BaseTransport,
        name: str,
        steps: Iterable[Step],
        lowered: Lowered | None = None,
    ) -> None:
        super().__init__(transport, name, lowered)
        self._lanes: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            self._lanes[step.lane].append(step)
        self._pending: list[tuple[_Plain, Iterator[_Plain]]] = []
        self._runs = 0
        self._moved = 0
        self._busy = threading.Lock()
        self._error: Exception | None = None

    def start(self) -> None:
        with self._busy:
            lanes = map(unrolled, self._lanes.values())
            self._pending = [(step, rest) for rest in lanes if (step := next(rest, None))]
            self._runs += 1
            self._moved = 0
        self._transport.engine.add(self._take_turn)
        self.advance()

    def advance(self) -> bool:
        """Does what needs no waiting, and returns whether the run is over."""
        self._take_turn()
        if self._error:
            raise self._error
        return not self._pending

    def finish(self, timeout: float) -> None:
        if not self._transport.block(self.advance, timeout, self):
            waits = (step.peer for step, _ in self._pending if isinstance(step, Await))
            raise self._expired(timeout, waits)
        self._transport.engine.remove(self._take_turn)

    def moved(self) -> int:
        return self._moved

    def close(self, abandoned: bool) -> None:
        self._transport.engine.remove(self._take_turn)
        self._error = api.ClosedError(f"{self} is closed")
        self._lanes.clear()
        super().close(abandoned)

    def _take_turn(self) -> bool:
        # A step may block and so serve this very run; another thread may be at it, too.
        if self._error or not self._busy.acquire(blocking=False):
            return False
        try:
            before = self._pending
            after = [self._advance_lane(*lane) for lane in before]
            self._pending = [(step, rest) for step, rest, _ in after if step]
            return any(worked for _, _, worked in after)
        except Exception as error:
            self._error = error
            return False
        except BaseException:
            self._error = api.RmaError(f"{self} was interrupted in the middle of a step")
            raise
        finally:
            self._busy.release()

    def _advance_lane(
        self, step: _Plain | None, rest: Iterator[_Plain]
    ) -> tuple[_Plain | None, Iterator[_Plain], bool]:
        enough, taken = self._moved + _TURN_BYTES, 0
        while step and self._moved < enough and taken < _TURN_STEPS and self._take(step):
            step, taken = next(rest, None), taken + 1
        return step, rest, taken > 0

    def _take(self, step: _Plain) -> bool:
        transport = self._transport
        if isinstance(step, Await):
            return transport.read(step.counter) >= step.reach + step.period * (self._runs - 1)
        if isinstance(step, Signal):
            transport.signal(step.counter, 1)
            return True
        if isinstance(step, Put):
            transport.put(step.source, step.target, step.signal, None)
        else:
            transport.copy(step.source, step.target, step.reduction)
        self._moved += step.source.nbytes
        return True
