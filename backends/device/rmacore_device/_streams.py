"""``team.stream()``, and the application's own CUDA streams."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

from rmacore import api
from rmacore_device import _counters, _cupy, _interop
from rmacore_device._cuda_stream import (
    COMPARISONS,
    FLUSH,
    PASSED,
    WordTest,
    signal_launches,
)
from rmacore_device._driver import call, cu
from rmacore_device._runs import DeviceRun, commit_started
from rmacore_device._supervision import QueuedWait, SupervisedStream

P = ParamSpec("P")

# Seconds past its deadline after which a wait kernel is taken not to have started.
_OVERDUE = 1.0
# The launches that an application's function is taken to make, since they cannot be counted.
_LAUNCHES_OF_A_FUNCTION = 4


def _queued(
    operation: Callable[Concatenate[DeviceQueue, P], None],
) -> Callable[Concatenate[DeviceQueue, P], None]:
    """Submits an operation after the caller's own GPU work, unless the stream has failed."""

    @wraps(operation)
    def submit(self: DeviceQueue, /, *args: P.args, **kwargs: P.kwargs) -> None:
        gpu, stream = self._gpu, self._stream
        with self._lock, gpu.current():
            producers = _interop.current_streams(gpu)
            if self._accepts():
                for producer in producers:
                    if _interop.follow(gpu, producer, self.handle):
                        stream.count(1)
                try:
                    operation(self, *args, **kwargs)
                finally:
                    stream.mark()

    return submit


class DeviceQueue(SupervisedStream, api.Queue):
    """Submits each operation to the GPU at once."""

    @_queued
    def put(
        self,
        source: api.Local,
        target: api.Remote,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        self._note_use(target.segment)
        self.move(source, self._rank.segments.local(target))
        self._signal(signal, done)

    @_queued
    def get(
        self,
        source: api.Remote,
        target: api.Local,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        self._note_use(source.segment)
        self.move(self._rank.segments.local(source), target)
        self._signal(signal, done)

    @_queued
    def accumulate(
        self,
        source: api.Local,
        target: api.Remote,
        reduction: api.Reduction,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        self._note_use(target.segment)
        self.reduce_into(source, target, reduction)
        self._signal(signal, done)

    @_queued
    def copy(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None = None
    ) -> None:
        self.move(source, target, reduction)

    @_queued
    def signal(self, counter: api.Counter, amount: int) -> None:
        self._signal(counter, amount=amount)

    def _signal(
        self, first: api.Counter | None, second: api.Counter | None = None, amount: int = 1
    ) -> None:
        if not (first or second):
            return
        key = first, second, amount
        if (launches := self._kept.get(key)) is None:
            addresses = [self._rank.counters.signal_address(each) for each in key[:2] if each]
            self._keep(key, launches := signal_launches(addresses, amount))
        for counter in first, second:
            if counter:
                self._note_use(counter)
        self._stream.launch(*launches)

    @_queued
    def write_value(self, word: api.Word, value: int) -> None:
        self._note_use(word.segment)
        self._stream.write(self._address(word), value)

    @_queued
    def wait(self, condition: api.Condition, timeout: float) -> None:
        rank, stream, place = self._rank, self._stream, condition.place
        condition = api.Condition(*condition)  # As the GPU sees it, whatever a subclass adds.
        commit_started(rank.gpu)
        expired = partial(condition.expired, timeout=timeout)
        comparison = COMPARISONS[condition.comparison]
        if isinstance(place, api.Counter):
            counters = rank.counters
            column = counters.word(place).address, counters.terms, _counters.STEP
            wait = QueuedWait(condition, expired, lambda: condition.holds(counters.read(place)))
            stream.wait(
                [WordTest(*column, comparison, condition.value)], timeout, self._ticket(wait)
            )
            self._note_use(place)
            return
        test = WordTest(self._address(place), 1, 0, comparison, condition.value)
        ticket: int = self._ticket(
            QueuedWait(condition, expired, lambda: stream.words[PASSED] >= ticket)
        )
        self._note_use(place.segment)
        parks = rank.parks_values and (condition.comparison != "nor" or rank.gpu.has_nor)
        if parks and timeout == math.inf:
            self._park_on_value(test, ticket)
        else:
            stream.wait([test], timeout, ticket)
        stream.note(PASSED, ticket)

    @_queued
    def _expect_generation(self, counter: api.Counter, generation: int, error: Exception) -> None:
        """Fails the stream with ``error`` if, when it gets here, the counter has been freed."""
        address = self._rank.counters.generation_word(counter).address
        ticket = self._ticket(QueuedWait(counter, lambda _: error, lambda: True))
        self._stream.wait([WordTest(address, 1, 0, COMPARISONS["eq"], generation)], 0, ticket)

    def _park_on_value(self, test: WordTest, ticket: int) -> None:
        flags = test.comparison | FLUSH * self._rank.flushes
        satisfying = 0 if test.comparison == COMPARISONS["nor"] else test.value
        self._rescues.append((ticket, test.address, satisfying))
        self._stream.block_by(
            partial(call, cu.cuStreamWaitValue64, self.handle, test.address, test.value, flags)
        )

    def start(self, run: api.Run) -> None:
        assert isinstance(run, DeviceRun)
        run.order.skip_unless_started()
        self._start(run)

    @_queued
    def _start(self, run: DeviceRun) -> None:
        run.check()
        run.admit()
        if run.in_flight and self._awaited.get(run) != run.number:
            self._join(run, math.inf)
        with run.lock:
            for source, target in run.mirrors.uploads:
                self.move(source, target)
            run.begin(self.handle, self._stream.status if self._stream.guarded else 0)
            self._stream.held.append(run)
            self._stream.count(run.opening_entries)

    @_queued
    def finish(self, run: api.Run, timeout: float) -> None:
        assert isinstance(run, DeviceRun)
        run.check_started()
        self._finishes[run] = run.number, self._join(run, timeout)
        run.order.state = "finished"
        for source, target in run.mirrors.downloads:
            self.move(source, target)

    def _join(self, run: DeviceRun, timeout: float) -> int:
        """Queues a wait for the run, and returns its ticket. A run that is late still goes on."""
        number = self._awaited[run] = run.number
        is_over, raise_if_peer_finished = (
            partial(run.has_passed, number),
            partial(run.raise_if_peer_finished, number),
        )
        wait = QueuedWait(
            run.name, lambda _: run.expired(number, timeout), is_over, raise_if_peer_finished
        )
        wait.run, wait.patience = run, timeout + _OVERDUE
        ticket = self._ticket(wait)
        commit_started(self._rank.gpu, run)
        with run.lock:
            run.commit()
        if timeout == math.inf:
            self._joined[run] = number
            self._stream.block_by(
                partial(call, cu.cuStreamWaitEvent, self.handle, run.stream.tail, 0)
            )
        else:
            self._stream.wait([run.passed(number)], timeout, ticket)
        self._stream.signal([], upstream=run.stream.status)
        return ticket

    @_queued
    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        thread = self._rank.thread
        outer, thread.launching = thread.launching, self
        try:
            with _cupy.as_current(self.handle):
                function(*args)
        except Exception as error:
            self._error = self._error or error
        finally:
            thread.launching = outer
            self._stream.count(_LAUNCHES_OF_A_FUNCTION)
