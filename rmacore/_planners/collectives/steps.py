"""The steps that the planners of collectives emit, and the pipelines that they are written as.

A plan is one sequence of steps. Data passes from rank to rank a chunk at a time, through slots in
the receiver's staging. The receiver grants the sender each use of a slot, the first included, and
every signal is awaited within the run. So plans can share staging, and runs need no barrier.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

STAGING_BYTES = 2 << 20
"""No plan needs more staging on a rank."""
STAGING = -1
"""The number of the buffer that is this rank's staging."""
# A cache line, which is also a multiple of every element that can be reduced.
_ALIGNMENT = 64
# A message has several chunks, so that its two copies overlap. They are long enough to repay
# their signals, and short enough to stay in a core's own cache.
_CHUNKS, _LEAST_CHUNK, LARGEST_CHUNK = 4, 16 << 10, 128 << 10
LARGEST_MESSAGE = 1 << 20
"""The same between nodes, where each chunk costs a handshake."""

Event: TypeAlias = Literal["arrived", "granted"]
"""What a rank counts for a peer: the chunks that came from it, and the rounds it has room for."""


class Inlet(NamedTuple):
    """The ``number``-th slots in ``peer``'s staging that this rank writes or, if mapped, reads."""

    peer: int
    number: int


class Position(NamedTuple):
    buffer: int | Inlet
    start: int


class Move(NamedTuple):
    """Copies, or applies the reduction of that number. Into an inlet, it signals "arrived"."""

    source: Position
    target: Position
    nbytes: int
    reduction: int | None = None


class AwaitPeer(NamedTuple):
    """Waits until ``peer`` has signalled ``event`` so many times in this run."""

    peer: int
    event: Event
    times: int


class SignalPeer(NamedTuple):
    peer: int
    event: Event


PlainStep: TypeAlias = Move | AwaitPeer | SignalPeer


class RepeatSteps(NamedTuple):
    """As ``rmacore.api.Repeat``."""

    times: int
    steps: Sequence[PlainStep]
    advances: Sequence[tuple[int, int]]


class Strip(NamedTuple):
    """In round ``k``, ``chunk`` bytes of a buffer from ``start + k * step``, up to ``end``."""

    start: int
    end: int
    chunk: int
    step: int

    @property
    def rounds(self) -> int:
        return max(-((self.start - self.end) // self.step), 0)


def strips(
    nbytes: int, count: int, slots: int, *, chunks: int = _CHUNKS, largest: int = LARGEST_CHUNK
) -> list[Strip]:
    """Deals ``nbytes`` out to at most ``count`` strips, of which ``slots`` chunks fit the staging.

    A strip that is long enough gets at least so many ``chunks``.
    """
    if not nbytes:
        return []
    share = -(-nbytes // count)
    room = STAGING_BYTES // slots // _ALIGNMENT * _ALIGNMENT
    longest = min(max(share // chunks, _LEAST_CHUNK), largest, room)
    rounds = -(-share // longest)
    chunk = -(-share // (rounds * _ALIGNMENT)) * _ALIGNMENT
    starts = range(0, min(count * chunk, nbytes), chunk)
    return [Strip(start, nbytes, chunk, count * chunk) for start in starts]


def strip(nbytes: int, slots: int) -> Strip:
    """All of ``nbytes``, which is not 0, as one strip."""
    return strips(nbytes, 1, slots)[0]


Operand: TypeAlias = int | Position
"""A strip's chunk: in the buffer of this number, or in the slots that start at this position."""


class _Action(NamedTuple):
    """A move that is made in every round of its strip."""

    strip: Strip
    source: Operand
    target: Operand
    reduction: int | None = None


class _Notice(NamedTuple):
    """The signal "arrived" to a peer, or the wait for one from it, in every round of a strip."""

    strip: Strip
    peer: int
    awaited: bool


class CollectivePlan:
    """One rank's steps, and what they need."""

    def __init__(self) -> None:
        self.steps: list[PlainStep | RepeatSteps] = []
        self.awaited: Counter[tuple[int, Event]] = Counter()
        """How many signals of each peer and event a run takes."""
        self.inlets: dict[int, list[int]] = defaultdict(list)
        """For each sender, where its messages go in this rank's staging."""
        self.staging_bytes = 0
        self.longest = 0
        """The bytes of its longest buffer."""
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self._inlets_used: Counter[int] = Counter()

    def next_inlet(self, peer: int) -> Position:
        self._inlets_used[peer] += 1
        return Position(Inlet(peer, self._inlets_used[peer] - 1), 0)

    def await_next(self, peer: int, event: Event) -> AwaitPeer:
        self.awaited[peer, event] += 1
        return AwaitPeer(peer, event, self.awaited[peer, event])

    def meet(self, peers: Sequence[int]) -> None:
        """Adds a barrier with these ranks."""
        self.steps += [SignalPeer(peer, "arrived") for peer in peers]
        self.steps += [self.await_next(peer, "arrived") for peer in peers]


class Pipeline:
    """Says what a rank does in one round. ``end`` adds the steps of all rounds to the plan.

    Two ranks must name the messages between them in the same order. A sender runs at most
    ``depth`` rounds ahead of its receiver.
    """

    def __init__(self, plan: CollectivePlan, depth: int) -> None:
        self._plan = plan
        self._depth = depth
        self._actions: list[_Action | _Notice] = []
        self._rounds_from: dict[int, int] = {}
        self._returns: list[_Notice] = []
        self._staged = 0

    def send(self, strip: Strip, source: Operand, peer: int) -> None:
        self._plan.sent[peer] += length(strip)
        self._actions.append(_Action(strip, source, self._plan.next_inlet(peer)))

    def lend(self, strip: Strip, slots: Position, peer: int) -> None:
        """Lets a mapped peer read a chunk in this rank's staging."""
        self._plan.inlets[peer].append(slots.start)
        self._plan.sent[peer] += length(strip)
        self._actions.append(_Notice(strip, peer, False))
        self._returns.append(_Notice(strip, peer, True))

    def copy_lent(self, strip: Strip, peer: int, target: int) -> None:
        self._plan.received[peer] += length(strip)
        lent = _Action(strip, self._plan.next_inlet(peer), target)
        self._actions += _Notice(strip, peer, True), lent, _Notice(strip, peer, False)

    def receive(self, strip: Strip, peer: int) -> Position:
        """The chunk that ``peer`` sent, which is this rank's to change until the round ends."""
        slots = self.spare(strip)
        self._plan.inlets[peer].append(slots.start)
        self._plan.received[peer] += length(strip)
        self._rounds_from[peer] = max(self._rounds_from.get(peer, 0), strip.rounds)
        self._actions.append(_Notice(strip, peer, True))
        return slots

    def spare(self, strip: Strip) -> Position:
        """Room for a chunk in this rank's staging."""
        start = self._staged
        self._staged += min(self._depth, strip.rounds) * strip.chunk
        return Position(STAGING, start)

    def move(
        self, strip: Strip, source: Operand, target: Operand, reduction: int | None = None
    ) -> None:
        self._actions.append(_Action(strip, source, target, reduction))

    def end(self) -> None:
        plan, depth = self._plan, self._depth
        plan.staging_bytes = max(plan.staging_bytes, self._staged)
        plan.longest = max([plan.longest, *(action.strip.end for action in self._actions)])
        self._actions += self._returns
        for peer, rounds in self._rounds_from.items():
            plan.steps += [SignalPeer(peer, "granted")] * min(depth, rounds)
        done = 0
        for last in sorted({action.strip.rounds for action in self._actions}):
            # Rounds are alike until a strip nears its end.
            times = (last - depth - done) // depth
            if times > 1:
                self._repeat(done, times)
                done += times * depth
            plan.steps += [step for k in range(done, last) for step, _ in self._round(k)]
            done = last

    def _repeat(self, first: int, times: int) -> None:
        """Adds ``times`` turns through all the slots."""
        awaited, before = self._plan.awaited, self._plan.awaited.copy()
        turn = list(itertools.chain(*map(self._round, range(first, first + self._depth))))
        taken = awaited - before
        advances = [
            (taken[step.peer, step.event], 0) if isinstance(step, AwaitPeer) else advance
            for step, advance in turn
        ]
        self._plan.steps.append(RepeatSteps(times, [step for step, _ in turn], advances))
        awaited.update({key: count * (times - 1) for key, count in taken.items()})

    def _round(self, k: int) -> Iterator[tuple[PlainStep, tuple[int, int]]]:
        """The steps of round ``k``, each with how far its ends move in a turn through the slots."""
        plan, granted = self._plan, set()
        for action in self._actions:
            start = action.strip.start + k * action.strip.step
            if start >= action.strip.end:
                continue
            if isinstance(action, _Notice):
                kind = plan.await_next if action.awaited else SignalPeer
                yield kind(action.peer, "arrived"), (0, 0)
                continue
            strip, source, target, reduction = action
            (out_of, first), (into, second) = (self._at(end, strip, k) for end in (source, target))
            if isinstance(into.buffer, Inlet) and into.buffer.peer not in granted:
                granted.add(into.buffer.peer)
                yield plan.await_next(into.buffer.peer, "granted"), (0, 0)
            nbytes = min(strip.chunk, strip.end - start)
            yield Move(out_of, into, nbytes, reduction), (first, second)
        for peer, rounds in self._rounds_from.items():
            if k + self._depth < rounds:
                yield SignalPeer(peer, "granted"), (0, 0)

    def _at(self, operand: Operand, strip: Strip, k: int) -> tuple[Position, int]:
        if isinstance(operand, int):
            return Position(operand, strip.start + k * strip.step), self._depth * strip.step
        return Position(operand.buffer, operand.start + k % self._depth * strip.chunk), 0


def length(strip: Strip) -> int:
    """The bytes of all its rounds."""
    before_last = strip.rounds - 1
    left = strip.end - strip.start - before_last * strip.step
    return before_last * strip.chunk + min(left, strip.chunk)
