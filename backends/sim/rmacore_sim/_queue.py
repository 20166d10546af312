"""Streams: threads that take turns like ranks do, but get them last."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rmacore import api
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Word
from rmacore.toolkit._reference.run_order import order_of
from rmacore_sim import _waiting
from rmacore_sim._actors import Actor, ActorState, Cancelled, SimulatedThread, Wait
from rmacore_sim._clocks import Stamp, Strand
from rmacore_sim._history import Operation
from rmacore_sim._issuer import MakeIssuer
from rmacore_sim._process import Process
from rmacore_sim._sites import Site

# In simulated time: a stream that is being closed counts as blocked when it stands still so long.
_GRACE_SECONDS = 0.5
# In real seconds. A kernel that sleeps is probably in the C header's wait, and a C one surely.
_KERNEL_PATIENCE, _NATIVE_PATIENCE = 0.05, 0.001

_Uses = tuple[Counter | api.Segment | None, ...]


@dataclass(eq=False)
class _SimWork:
    work: Callable[[], object]
    site: Site
    stamp: Stamp
    uses: _Uses
    watch: _waiting.WordWatch | None
    at_end: Callable[[], None] | None
    """Called whether the task was done, failed or was skipped."""
    revoked: Exception | None = None
    """The error to fail with, once something that it uses has been closed."""


class SimQueue(api.Queue):
    """``wait`` is the transport's, which also takes the watch that was set up on queueing."""

    def __init__(
        self,
        transport: api.Transport,
        process: Process,
        issuer: MakeIssuer,
        wait: Callable[[Condition, float, _waiting.WordWatch | None], None],
    ) -> None:
        self._transport, self._process = transport, process
        self._make_issuer, self._wait = issuer, wait
        process.streams_made += 1
        name = f"stream {process.streams_made} of rank {process.rank}"
        self._actor = Actor(Strand(process.clocks, name), is_stream=True)
        self._actor.depth, self._actor.state = 1, ActorState.BLOCKED
        self._tasks: deque[_SimWork] = deque()  # The first is the one being done.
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

        hazard = "a get's out that was changed before its stream filled it"
        self._add_transfer(work, "a get", hazard, target, source, signal, done)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        self._add(partial(self._transport.copy, source, target, reduction))

    def signal(self, counter: Counter, amount: int) -> None:
        def work() -> None:
            self._transport.signal(counter, amount)
            self._finish_transfer(counter.rank, None)

        self._add(work, (counter,))

    def write_value(self, word: Word, value: int) -> None:
        self._add(partial(self._transport.write_value, word, value), (word.segment,))

    def wait(self, condition: Condition, timeout: float) -> None:
        watch, place = _waiting.watch_for(condition), condition.place
        uses = (place if isinstance(place, Counter) else place.segment,)
        self._add(partial(self._wait, condition, timeout, watch), uses, watch)

    def start(self, run: api.Run) -> None:
        order = order_of(run)
        with self._process.call():
            call = order.queue_start()
            work = partial(order.start, self._transport, run, call)
            self._add(work, at_end=partial(order.end, call))

    def finish(self, run: api.Run, timeout: float) -> None:
        order = order_of(run)
        with self._process.call():
            call = order.queue_finish(run)
            work = partial(order.finish, self._transport, run, timeout, call)
            self._add(work, at_end=partial(order.end, call))

    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._add(partial(self._run_kernel, function, args))

    def synchronize(self, timeout: float) -> None:
        with self._process.call() as actor:
            if actor is self._actor:
                raise api.RmaError("a kernel cannot synchronize its own stream, which waits for it")
            wanted = self._done + len(self._tasks)
            wait = _waiting.new_wait(
                self._process, self._transport, lambda: self._actor.strand.name, timeout
            )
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
                return len(self._tasks) == 1
            unblocked = True
            while self._tasks:
                # A kernel that is not waiting in rmacore is still at work.
                if not self._moves_on(actor) and self._actor.wait:
                    self._actor.cancelled, unblocked = True, False
                    self._actor.wake()
            self._join(actor)
            return unblocked

    def _moves_on(self, actor: Actor) -> bool:
        """Waits a short while for the current task, and returns whether it ended."""
        done, now = self._done, self._process.scheduler.now
        wait = Wait(lambda: self._actor.strand.name, now + _GRACE_SECONDS)
        return self._block(actor, lambda: self._done > done, wait)

    def _block(self, actor: Actor, ready: Callable[[], bool], wait: Wait) -> bool:
        # Do not check for lost peers: the task that needs one fails, with the error to raise.
        return _waiting.block(self._process, actor, ready, wait, lambda: None)

    def _join(self, actor: Actor) -> None:
        actor.strand.join(self._after_done)
        error, self._error = self._error, None
        if error:
            raise error

    def _revoke(self, is_closed: Callable[[object], bool], error: Exception) -> None:
        """Fails the tasks that use a closed counter or segment, unless they get done soon."""
        with self._process.call(quiet=True) as actor:
            users = [task for task in self._tasks if any(map(is_closed, task.uses))]
            try:
                while users and users[-1] in self._tasks and actor is not self._actor:
                    if not self._moves_on(actor):
                        break
            finally:
                for task in users:
                    task.revoked = error
                if self._tasks and self._tasks[0].revoked and self._actor.wait:
                    self._actor.wait.error = error
                    self._actor.wake()

    def _add(
        self,
        work: Callable[[], object],
        uses: _Uses = (),
        watch: _waiting.WordWatch | None = None,
        at_end: Callable[[], None] | None = None,
    ) -> None:
        with self._process.call() as actor:
            self._tasks.append(
                _SimWork(work, actor.site, actor.strand.stamp(), uses, watch, at_end)
            )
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
        def work() -> None:
            issuer = self._make_issuer(self._actor.strand, self._actor.site, None)
            issuer.put(source, target, signal, None, reduction)

        name = "an accumulate" if reduction else "a put"
        hazard = "a source that was changed before its stream read it"
        self._add_transfer(work, name, hazard, source, target, signal, done)

    def _add_transfer(
        self,
        transfer: Callable[[], None],
        name: str,
        hazard: str,
        here: Local,
        there: Remote,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        """Queues a transfer, and reports a store to ``here`` that nothing orders before it."""
        process, strand = self._process, self._actor.strand

        def work() -> None:
            if buffer and buffer.change:
                store, changed, component, time = buffer.change
                if strand.clock[component] < time:
                    operation = Operation(name, strand.name, self._actor.site)
                    process.report(f"{changed} of {hazard}", operation, store)
            transfer()
            self._finish_transfer(there.rank, done)

        with process.call():
            buffer = process.watch_queued(here)
            uses = there.segment, signal, done
            self._add(work, uses, at_end=partial(process.unwatch_queued, buffer))

    def _finish_transfer(self, rank: int, done: Counter | None) -> None:
        """Raises ``done``, and completes transfers to this rank before the next task."""
        issuer = self._make_issuer(self._actor.strand, self._actor.site, None)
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
                    process.scheduler.yield_turn(
                        actor, ActorState.READY if self._tasks else ActorState.BLOCKED
                    )
        process.word_tests.remove(self._test_front)
        actor.strand.retire()
        process.end_actor(actor)

    def _do(self, task: _SimWork) -> None:
        actor = self._actor
        actor.strand.join(task.stamp)
        actor.begin_at(task.site)
        self._error = self._error or task.revoked
        skipped = bool(self._error) or actor.cancelled or self._process.scheduler.stopping
        try:
            if not skipped:
                task.work()
        except Cancelled:
            pass
        except BaseException as error:
            self._error = error
        if task.at_end:
            task.at_end()
        self._tasks.popleft()
        self._done += 1
        self._after_done = actor.strand.stamp()
        self._process.wake()
