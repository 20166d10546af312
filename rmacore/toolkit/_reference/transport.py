"""The reference version of every optional method of a transport."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rmacore import api
from rmacore._native import core
from rmacore.api import Condition, Counter, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit import _memory
from rmacore.toolkit._engine import PROCESS, Engine
from rmacore.toolkit._reference import piecewise, run_order, streams
from rmacore.toolkit._reference.notices import NOTICE_BYTES, Notices, NoticesInMemory
from rmacore.toolkit._reference.pools import COUNTERS, SlotPool, Staging, allocate_together
from rmacore.toolkit._reference.watch import Watch, Watchers
from rmacore.toolkit._schedule.executor import StepRun
from rmacore.toolkit._schedule.lowering import lower_exchange
from rmacore.toolkit._shortcuts import instead_of, own_shortcut
from rmacore.toolkit._waiting import POLL_SECONDS, WaitLoop

# A counter has a cache line to itself. These are the offsets of its words.
_GENERATION, _CLAIMS = 8, 16
_COUNTER_BYTES = COUNTERS * _memory.LINE


class BaseTransport(api.Transport):
    """A transport that needs only the required methods. Replace the others one at a time.

    ``engine`` is for ranks that share a process, which need one each.
    """

    _longest_pause = POLL_SECONDS
    _takes_extended_ops: bool
    """Set by a backend that takes what API version 1 lacks: see _team/regions/extensions.py."""

    def __init__(
        self,
        rank: int,
        size: int,
        capabilities: api.Capabilities,
        timeout: float,
        *,
        engine: Engine = PROCESS,
    ) -> None:
        self.rank = rank
        self.size = size
        self.capabilities = capabilities
        self.timeout = timeout
        self.engine = engine
        self._wait_loop = WaitLoop(
            engine, self._pass_time, self._serve_peers, longest_pause=self._longest_pause
        )
        self._team_notices: Notices | None = None
        self._slots = SlotPool()
        self._staging = Staging(self)
        self._watchers = Watchers()

    _find_shortcut = own_shortcut

    @instead_of()
    def _get_notices(self) -> Notices | None:
        return self._team_notices

    def open(self) -> None:
        self._counters = self._allocate_control(_COUNTER_BYTES + self.size * NOTICE_BYTES)
        if self._team_notices is None and self.capabilities.host_memory:
            self._team_notices = NoticesInMemory(
                self, self._wait_loop, self._counters, _COUNTER_BYTES
            )
        self._accumulate_lock = self.counter_word(self.new_counter("the lock of accumulates"))
        if not self.capabilities.async_progress:
            self.engine.add(self._serve_peers)

    def announce_close(self) -> None:
        pass

    def retire(self) -> None:
        self._wait_loop.closed = True
        self.engine.remove(self._serve_peers)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        sent = map(pickle.loads, self.allgather(pickle.dumps(dict(messages))))
        return {rank: mail[self.rank] for rank, mail in enumerate(sent) if self.rank in mail}

    # Waiting

    def serve(self) -> None:
        self.engine.serve(self._serve_peers)
        self.progress(0)

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        return self._wait_loop.until(ready, timeout, what)

    def wait(self, condition: Condition, timeout: float) -> None:
        watch = Watch(self, condition)
        if isinstance(condition.place, Counter):
            watch.wait(timeout)
            return
        with self._watchers.including(watch.test):
            watch.wait(timeout)

    def _pass_time(self, ready: Callable[[], bool], pause: float) -> bool | None:
        self.progress(pause)
        return None

    def _serve_peers(self) -> None:
        # This team's own calls raise its errors; another team's wait must not.
        with contextlib.suppress(api.RmaError):
            self.progress(0)

    # Memory

    def array(
        self, segment: Segment, shape: tuple[int, ...], dtype: np.dtype[Any], order: str
    ) -> Any:
        return _memory.host_array(segment, shape, dtype, order)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def reserve(self, nbytes: int) -> api.Scratch:
        return self._staging.reserve(nbytes)

    def release(self, scratch: api.Scratch) -> None:
        self._staging.release(scratch)

    def mapped(self, segment: Segment, rank: int) -> int | None:
        return None

    def route(self, rank: int) -> str:
        return "local copies" if rank == self.rank else "contiguous puts"

    # Counters and words

    def counter_word(self, counter: Counter) -> Word:
        """Where a counter is. The last 32 bytes of its 64-byte line are the backend's to use."""
        return Word(self._counters, counter.rank, counter.slot * _memory.LINE)

    def new_counter(self, name: str) -> Counter:
        return Counter(self.rank, self._slots.take())

    @instead_of("new_counter")
    def _new_shared_counter(self, name: str) -> Counter:
        """``new_counter``, in the same slot on all ranks if all make and free these alike."""
        return Counter(self.rank, self._slots.take_shared())

    def free_counter(self, counter: Counter) -> None:
        word = self.counter_word(counter)
        self.atomic(word._replace(offset=word.offset + _GENERATION), "add", 1)
        self.atomic(word._replace(offset=word.offset + _CLAIMS), "swap", 0)
        self.atomic(word, "swap", 0)
        self._slots.give_back(counter.slot)

    def generation(self, counter: Counter) -> int:
        word = self.counter_word(counter)
        return self.read(word._replace(offset=word.offset + _GENERATION))

    def mapped_counter(self, counter: Counter) -> api.MappedCounter | None:
        return None

    def read(self, place: Counter | Word) -> int:
        return self.atomic(
            self.counter_word(place) if isinstance(place, Counter) else place, "add", 0
        )

    def signal(self, counter: Counter, amount: int) -> None:
        self.flush(counter.rank)
        self.atomic(self.counter_word(counter), "add", amount)

    def write_value(self, word: Word, value: int) -> None:
        self.flush(word.rank)
        with self.overwriting(word):
            self.atomic(word, "swap", value)

    def overwriting(self, word: Word) -> contextlib.AbstractContextManager[None]:
        """Enclose a write to ``word`` in this, so that no wait of this rank misses a value."""
        return self._watchers.testing() if word.rank == self.rank else contextlib.nullcontext()

    def fetch(
        self, word: Word, width: int, op: Literal["add", "cas"], operand: int, expected: int = 0
    ) -> int:
        buffer = np.zeros(1, f"u{width}")
        with self._locked(word.rank):
            self.flush(word.rank)
            self.get_bytes(*word, buffer.data.cast("B"))
            old = _memory.atomic(core.address_of(buffer), width, op, operand, expected)
            if buffer[0] != old:
                self.put_bytes(*word, buffer.data.cast("B"))
                self.flush(word.rank)
        return old

    @instead_of("fetch")
    def _fetch_elements(
        self, target: Remote, width: int, op: _memory.FetchOp, values: Local, expected: Local | None
    ) -> None:
        """``fetch``, or a swap, on each element of ``target``, which is not empty, in order.

        ``values`` is one run that has the operands, and receives the old values. ``expected`` is
        another, for a compare-and-swap.
        """
        with self._locked(target.rank):
            self.flush(target.rank)
            for some, copies in piecewise.working_copies(self, values, target, width):
                wanted = expected and expected.cut(some.start - values.start, some.nbytes)
                _memory.atomics(copies, width, op, some, wanted)

    def _doorbell_for_atomics(self, rank: int) -> int:
        return 0

    def _allocate_control(self, nbytes: int) -> Segment:
        """Collective. The segment of the counters and notices. Little of it is ever touched."""
        return allocate_together(self, nbytes)

    @contextlib.contextmanager
    def _locked(self, rank: int) -> Iterator[None]:
        """Keeps every other ``accumulate`` and ``fetch`` away from a rank."""
        lock = self._accumulate_lock._replace(rank=rank)
        what = f"rank {rank} to take an atomic update"
        if not self.block(lambda: self.atomic(lock, "cas", 1, 0) == 0, self.timeout, what):
            raise api.WaitTimeout(f"rank {self.rank} waited {self.timeout:g} s for {what}")
        try:
            yield
        finally:
            self.atomic(lock, "swap", 0)

    # Transfers

    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        piecewise.put(self, source, target)
        self._complete(signal, done)

    def sender(self, target: Remote, signal: Counter | None) -> Callable[[Any], None] | None:
        return None

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        piecewise.get(self, source, target)
        self._complete(signal, done)

    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        with self._locked(target.rank):
            piecewise.accumulate(self, source, target, reduction)
        self._complete(signal, done)

    @instead_of("accumulate")
    def _accumulate_any(self, source: Local, target: Remote, reduction: Reduction) -> None:
        """``accumulate`` with any reduction, which a subclass sees only as bytes."""
        BaseTransport.accumulate(self, source, target, reduction, None, None)

    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        _memory.copy(source, target, reduction)

    def _complete(self, signal: Counter | None, done: Counter | None) -> None:
        for counter in signal, done:
            if counter is not None:
                self.signal(counter, 1)

    # Schedules and streams

    def plan_exchange(self, exchange: api.Exchange) -> api.Run:
        lowered = lower_exchange(self, exchange, compact=True)
        return StepRun(self, exchange.name, lowered.steps, lowered)

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> api.Run:
        return StepRun(self, name, steps)

    def start(self, run: api.Run) -> None:
        run_order.order_of(run).start(self, run)

    def finish(self, run: api.Run, timeout: float) -> None:
        run_order.order_of(run).finish(self, run, timeout)

    def stream(self, foreign: object = None) -> api.Queue:
        if foreign is not None:
            raise TypeError(f"stream must come from team.stream(), not be {foreign!r}")
        return streams.HostQueue(self, self._watchers)
