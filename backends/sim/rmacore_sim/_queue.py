"""Streams: threads that take turns like ranks do, but get them last."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from rmacore import api
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Word
from rmacore_sim import _waiting
from rmacore_sim._actors import Actor, Cancelled, SimulatedThread, State, Wait
from rmacore_sim._clocks import Stamp, Strand
from rmacore_sim._history import Operation
from rmacore_sim._runs import SimRun
from rmacore_sim._sites import Site

if TYPE_CHECKING:
    from rmacore_sim._transport import SimTransport

# In simulated time: a stream that is being closed counts as blocked when it stands still so long.
_GRACE_SECONDS = 0.5
# In real seconds. A kernel that sleeps is probably in the C header's wait, and a C one surely.
_KERNEL_PATIENCE, _NATIVE_PATIENCE = 0.05, 0.001


@dataclass(eq=False)
class _Task:
    work: Callable[[], object]
    site: Site
    stamp: Stamp
    watch: _waiting.WordWatch | None
    clean_up: Callable[[bool], None] | None
    """Called at the end, with whether the task was skipped."""


class SimQueue(api.Queue):
    def __init__(self, transport: SimTransport) -> None:
        self._transport = transport
        process = self._process = transport.process
        process.streams_made += 1
        name = f"stream {process.streams_made} of rank {process.rank}"
        self._actor = Actor(Strand(process.clocks, name), is_stream=True)
        self._actor.depth, self._actor.state = 1, State.BLOCKED
        self._tasks: deque[_Task] = deque()  # The first is the one being done.
        self._done = 0
        self._after_done = self._actor.strand.stamp()
        self._error: BaseException | None = None
        self._closing = False
        self._actor.thread = SimulatedThread(target=self._work, name=name, daemon=True)
        self._actor.thread.start()
        process.add_actor(self._actor)
        process.word_tests.append(self._test_front)

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        self._send(source, target, None, signal, done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        self._send(source, target, reduction, signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        def work() -> None:
            self._transport.get(source, target, signal, None)
            self._finish_transfer(source.rank, done)

        self._add(work)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        self._add(partial(self._transport.copy, source, target, reduction))

    def signal(self, counter: Counter, amount: int) -> None:
        def work() -> None:
            self._transport.signal(counter, amount)
            self._finish_transfer(counter.rank, None)

        self._add(work)

    def write_value(self, word: Word, value: int) -> None:
        self._add(partial(self._transport.write_value, word, value))

    def wait(self, condition: Condition, timeout: float) -> None:
        watch = self._transport.watch(condition)
        self._add(partial(self._transport.wait, condition, timeout, watch), watch)

    def start(self, run: api.Run) -> None:
        schedule = cast(SimRun, run)
        with self._process.call():
            turn = schedule.book_turn()
            work = partial(schedule.start_in_turn, self._actor, turn)
            self._add(work, clean_up=partial(schedule.end_turn, turn))

    def finish(self, run: api.Run, timeout: float) -> None:
        schedule = cast(SimRun, run)
        with self._process.call():
            turn = schedule.book_turn()
            work = partial(schedule.finish_in_turn, self._actor, turn, timeout)
            self._add(work, clean_up=lambda _: schedule.end_turn(turn))

    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._add(partial(self._run_kernel, function, args))

    def synchronize(self, timeout: float) -> None:
        with self._process.call() as actor:
            if actor is self._actor:
                raise api.RmaError("a kernel cannot synchronize its own stream, which waits for it")
            wanted = self._done + len(self._tasks)
            wait = self._transport.new_wait(lambda: self._actor.strand.name, timeout)
            if not self._block(actor, lambda: self._done >= wanted, wait):
                raise api.WaitTimeout(
                    f"rank {self._transport.rank} waited {timeout:g} s for "
                    f"{self._actor.strand.name}, with {len(self._tasks)} operation(s) left"
                )
            self._join(actor)

    def close(self, abandoned: bool) -> bool:
        try:
            return not abandoned and self._drain()
        finally:
            with self._process.call(quiet=True):
                self._closing = self._actor.cancelled = True
                self._actor.wake()

    def _drain(self) -> bool:
        """Whether no wait had to be released."""
        with self._process.call() as actor:
            if actor is self._actor:
                return False
            unblocked = True
            while self._tasks:
                done, now = self._done, self._process.scheduler.now
                wait = Wait(lambda: self._actor.strand.name, now + _GRACE_SECONDS)
                moved = self._block(actor, partial(self._is_past, done), wait)
                # A kernel that is not waiting in rmacore is still at work.
                if not moved and self._actor.wait:
                    self._actor.cancelled, unblocked = True, False
                    self._actor.wake()
            self._join(actor)
            return unblocked

    def _is_past(self, done: int) -> bool:
        return self._done > done

    def _block(self, actor: Actor, ready: Callable[[], bool], wait: Wait) -> bool:
        # A lost peer fails the task that needs it, and that is the error to raise.
        return _waiting.block(self._process, actor, ready, wait, lambda: None)

    def _join(self, actor: Actor) -> None:
        actor.strand.learn(self._after_done)
        error, self._error = self._error, None
        if error:
            raise error

    def _add(
        self,
        work: Callable[[], object],
        watch: _waiting.WordWatch | None = None,
        clean_up: Callable[[bool], None] | None = None,
    ) -> None:
        with self._process.call() as actor:
            self._tasks.append(_Task(work, actor.site, actor.strand.stamp(), watch, clean_up))
            self._process.clocks.busy.add(self._actor.strand)
            self._actor.wake()

    def _send(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction | None,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        process, strand = self._process, self._actor.strand

        def work() -> None:
            if queued and queued.change:
                store, changed, component, time = queued.change
                if strand.clock[component] < time:
                    name = "an accumulate" if reduction else "a put"
                    where = f"{changed} of a source that was changed before its stream read it"
                    process.report(where, Operation(name, strand.name, self._actor.site), store)
            issuer = self._transport.issuer(strand, self._actor.site)
            issuer.put(source, target, signal, None, reduction)
            self._finish_transfer(target.rank, done)

        with process.call():
            queued = process.queue_source(source)
            self._add(work, clean_up=lambda _: process.unqueue_source(queued))

    def _finish_transfer(self, rank: int, done: Counter | None) -> None:
        """What a stream does to its own rank is over before its next task."""
        issuer = self._transport.issuer(self._actor.strand, self._actor.site)
        if done is not None:
            issuer.signal(done, 1)
        if done is not None or rank == self._transport.rank:
            issuer.complete_here()

    def _test_front(self) -> None:
        for task in self._tasks:
            if not (task.watch and task.watch.test()):
                break

    # On the stream's thread

    def _run_kernel(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        actor = self._actor
        is_ctypes = hasattr(function, "argtypes")
        actor.patience = _NATIVE_PATIENCE if is_ctypes else _KERNEL_PATIENCE
        actor.depth = 0
        try:
            function(*args)
        finally:
            self._process.come_back(actor)
            self._process.find_stores(actor, Site("the end of its kernel"))

    def _work(self) -> None:
        process, actor = self._process, self._actor
        process.adopt_thread(actor)
        process.scheduler.await_turn(actor)
        while self._tasks or not (self._closing or process.scheduler.stopping):
            if self._tasks:
                self._do(self._tasks[0])
            if not self._tasks:
                process.clocks.busy.discard(actor.strand)
            if not (self._closing or process.scheduler.stopping):
                with contextlib.suppress(Cancelled):
                    process.scheduler.give_way(actor, State.READY if self._tasks else State.BLOCKED)
        process.word_tests.remove(self._test_front)
        actor.strand.retire()
        process.end_actor(actor)

    def _do(self, task: _Task) -> None:
        actor = self._actor
        actor.strand.learn(task.stamp)
        actor.begin_at(task.site)
        skipped = bool(self._error) or actor.cancelled or self._process.scheduler.stopping
        try:
            if not skipped:
                task.work()
        except Cancelled:
            pass
        except BaseException as error:
            self._error = error
        if task.clean_up:
            task.clean_up(skipped)
        self._tasks.popleft()
        self._done += 1
        self._after_done = actor.strand.stamp()
        self._process.wake()
