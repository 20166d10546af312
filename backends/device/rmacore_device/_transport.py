"""One rank of a team on GPUs. The host's side of it is the same as that of ranks on ``shm``."""

from __future__ import annotations

import math
import pickle
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from rmacore import api, toolkit
from rmacore.toolkit._common import BytesByTransfer
from rmacore.toolkit._shortcuts import instead_of, own_shortcut
from rmacore_device import _cupy, _exchanges, _interop, _joining, _phases
from rmacore_device._blocking import Calls, drain
from rmacore_device._counters import Counters
from rmacore_device._foreign import ForeignStreams
from rmacore_device._gpu import Gpu, in_context, open_gpu
from rmacore_device._heap import Piece
from rmacore_device._movers import on_gpu
from rmacore_device._rank import RankContext
from rmacore_device._runs import DeviceRun
from rmacore_device._segments import Segments
from rmacore_device._streams import DeviceQueue
from rmacore_device._watcher import Watcher

T = TypeVar("T")


class DeviceTransport(BytesByTransfer, toolkit.BaseTransport):
    """Its own operations follow CuPy's current stream, and are complete on return."""

    xp = _cupy.xp
    _takes_extended_ops = True

    def __init__(self, request: api.Request, gpu_count: int, gpu: int | None = None) -> None:
        """``gpu`` is that of the team from which this one is split."""
        self._host = toolkit.MappedTransport(request)
        super().__init__(self._host.rank, self._host.size, _joining.CAPABILITIES, request.timeout)
        self._options = request.options
        self._gpu_count, self._inherited_gpu = gpu_count, gpu
        self._watcher = Watcher(partial(self._host.progress, 0))
        self._opened = self._skipped_work = False
        self._late_error: Exception | None = None

    # Setting up and closing

    def open(self) -> None:
        self._host.open()
        self._gpus = self._together(self._take_gpu)
        self._set_up()

    @in_context
    def _set_up(self) -> None:
        gpu, gpus, waits = self._gpu, self._gpus, self._waits
        reaches = self._together(lambda: _joining.check_peers(gpu.device, self.rank, gpus))
        _joining.warn_if_shared(self.rank, gpus)
        counters = Counters(self._host)
        try:
            self._together(lambda: counters.pin(gpu))
        except BaseException:
            gpu.later(counters.unpin)
            raise
        # Wait by memory operations only where a signal cannot overtake another GPU's data.
        one_gpu = len({info.uuid for info in gpus}) == 1
        parks = gpu.has_memops and (one_gpu or gpu.can_flush) and waits != "kernel"
        self._here = RankContext(
            number=self.rank,
            timeout=self.timeout,
            gpu=gpu,
            counters=counters,
            segments=Segments(gpu, counters, self.rank, self.size),
            watcher=self._watcher,
            engine=self.engine,
            block=self._host.block,
            parks_schedules=parks,
            parks_values=parks and waits == "memop",
            flushes=gpu.can_flush and not one_gpu,
            has_atomics=all(reach.has_atomics for reach in reaches),
        )
        self._calls = Calls(self._here)
        self._foreign = ForeignStreams(self._here)
        self._opened = True
        self._watcher.start()
        if not all(reach.sees_all for reach in reaches):
            # Only opening a handle shows whether a hidden GPU can be reached.
            self.free(self.allocate(1))

    def _take_gpu(self) -> _joining.GpuInfo:
        self._waits = _joining.choose_waits(self._options.get("waits", "auto"))
        option, ordinal = self._options.get("gpu"), self._inherited_gpu
        if ordinal is None and option is None:
            ordinal = _interop.chosen_gpu()
        is_new = ordinal is None
        if ordinal is None:
            ordinal = _joining.choose_gpu(option, self.rank, self._gpu_count)
        _joining.check_architecture(ordinal)
        self._gpu: Gpu = open_gpu(ordinal)
        if is_new:
            _cupy.use_device(ordinal)
        return _joining.describe_gpu(self._gpu.device)

    @property
    def gpu_ordinal(self) -> int:
        return self._gpu.ordinal

    def _together(self, work: Callable[[], T]) -> list[T]:
        """Collective. Every rank's result; but if one rank's work raises, every rank raises."""
        result = toolkit.together(self._host, work)
        return list(map(pickle.loads, self._host.allgather(pickle.dumps(result))))

    @in_context
    def announce_close(self) -> None:
        try:
            self._skipped_work = not self._foreign.close()
        except api.RmaError as error:
            self._late_error = error
        self._here.counters.announce_close()
        self._host.announce_close()

    def close(self, abandoned: bool) -> None:
        try:
            if self._opened:
                self._leave_gpu(abandoned)
        finally:
            self._watcher.stop()
            self._host.retire()
            self._host.close(abandoned)
            self._staging.clear()
        if self._late_error and not abandoned:
            raise self._late_error
        if self._skipped_work and not abandoned:
            warnings.warn(
                f"rank {self.rank} closed a team while a CUDA stream was blocked in one of its "
                "waits, so that wait and any work behind it were skipped: synchronize it first",
                RuntimeWarning,
                stacklevel=2,
            )

    @in_context
    def _leave_gpu(self, abandoned: bool) -> None:
        here, gpu = self._here, self._gpu
        users = tuple(self._watcher.watched)
        for user in users:
            user.abort()
        for user in users:
            user.close(True)
        self._calls.close()
        unmapped = threading.Event()

        def unmap() -> None:
            gpu.synchronize()
            here.segments.close_imports()
            here.counters.unpin()
            unmapped.set()

        gpu.later(unmap)
        everyone = False
        try:
            # Skip this when abandoning, which must be quick and must not hide its cause.
            if not abandoned:
                gpu.tidy()
                everyone = all(self._host.allgather(b"." * unmapped.is_set()))
        finally:
            here.segments.close_exports(unused=everyone or self.size == 1)
        if not abandoned:
            gpu.tidy()

    # The host's side

    def allgather(self, data: bytes) -> list[bytes]:
        self._drain()
        return self._host.allgather(data)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        self._drain()
        return self._host.exchange(messages)

    @in_context
    def flush(self, rank: int | None = None) -> None:
        self._drain()
        self._foreign.report()
        self._gpu.reap()

    def _drain(self) -> None:
        """Waits for the caller's GPU work, which must precede a signal or a collective."""
        if self._opened:
            with self._gpu.current():
                for stream in _interop.current_streams(self._gpu):
                    drain(self._here, stream)

    def progress(self, pause: float) -> None:
        self._host.progress(pause)

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        return self._host.block(ready, timeout, what)

    def _get_notices(self) -> Any:
        """The host's, so that a rank whose GPU is idle counts as blocked."""
        notices = self._host._get_notices()
        assert notices
        notices.backend_activity = self._activity
        return notices

    def _find_shortcut(self, name: str) -> Any:
        return self._get_notices if name == "_get_notices" else own_shortcut(self, name)

    @in_context
    def _activity(self) -> int | None:
        counts = [each.activity() for each in tuple(self._watcher.watched)]
        return None if None in counts else sum(count or 0 for count in counts)

    def route(self, rank: int) -> str:
        if rank == self.rank:
            return "copy kernels"
        where = "the same" if self._gpus[rank].uuid == self._gpus[self.rank].uuid else "a peer"
        return f"copy kernels over CUDA IPC, on {where} GPU"

    # Memory

    @in_context
    def allocate(self, nbytes: int) -> api.Segment:
        return self._here.segments.allocate(nbytes, self._clear, self._together)

    def _clear(self, piece: Piece) -> None:
        zeros = self._gpu.zeros
        repeated = api.Form.run(zeros.nbytes).repeated(piece.nbytes // zeros.nbytes, 0)
        self.copy(api.Local(repeated, zeros.address, zeros, True), on_gpu(piece, piece.nbytes))

    def free(self, segment: api.Segment) -> None:
        self._here.segments.free(segment)

    def array(
        self, segment: api.Segment, shape: tuple[int, ...], dtype: np.dtype[Any], order: str
    ) -> Any:
        return _cupy.array_over(segment.owner, self._gpu.ordinal, shape, dtype, order)

    @instead_of("array")
    def _view_part(
        self,
        segment: api.Segment,
        rank: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        order: str,
    ) -> tuple[int, Any]:
        """It is said to be on this GPU, so that CuPy launches its kernels here."""
        part = self._here.segments.lend(segment, rank, math.prod(shape) * dtype.itemsize)
        return part.address, _cupy.array_over(part, self._gpu.ordinal, shape, dtype, order)

    @in_context
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        gpu = self._gpu
        with gpu.lock:
            if not gpu.blocked():
                return _cupy.empty(shape, dtype)
        # Use our own heap: CuPy's pool might call the driver, and deadlock behind the wait.
        piece = gpu.memory.take(math.prod(shape) * dtype.itemsize, lent=True)
        return _cupy.array_over(piece, gpu.ordinal, shape, dtype, "C")

    # Counters and words

    def new_counter(self, name: str) -> api.Counter:
        return self._here.counters.new()

    def free_counter(self, counter: api.Counter) -> None:
        self._here.counters.free(counter)

    def generation(self, counter: api.Counter) -> int:
        return self._here.counters.generation(counter)

    @instead_of("signal")
    @in_context
    def _new_handle(self, counter: api.Counter) -> Piece:
        return self._here.counters.new_handle(self._gpu, counter)

    def read(self, place: api.Counter | api.Word) -> int:
        if isinstance(place, api.Counter):
            return self._here.counters.read(place)
        with self._calls() as call:
            return call.update(place, 8, "load")

    def atomic(
        self, word: api.Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        with self._calls() as call:
            return call.update(word, 8, op, operand, expected)

    def fetch(
        self, word: api.Word, width: int, op: Literal["add", "cas"], operand: int, expected: int = 0
    ) -> int:
        with self._calls() as call:
            return call.update(word, width, op, operand, expected)

    @instead_of("fetch")
    def _fetch_elements(
        self, target: api.Remote, width: int, op: str, values: api.Local, expected: api.Local | None
    ) -> None:
        with self._calls() as call:
            call.fetch_elements(target, width, op, values, expected)

    def signal(self, counter: api.Counter, amount: int) -> None:
        if queue := self._here.thread.launching:
            return queue.signal(counter, amount)
        self._drain()
        return self._here.counters.add(counter, amount)

    def write_value(self, word: api.Word, value: int) -> None:
        if queue := self._here.thread.launching:
            return queue.write_value(word, value)
        with self._calls() as call:
            return call.write(word, value)

    def wait(self, condition: api.Condition, timeout: float) -> None:
        place = condition.place
        if queue := self._here.thread.launching:
            queue.wait(condition, timeout)
        elif isinstance(place, api.Word):
            with self._calls() as call:
                call.await_word(place, condition, timeout)
        else:
            with self._gpu.current():
                _interop.current_streams(self._gpu)  # No replay of a graph would wait.
            if not self.block(lambda: condition.holds(self.read(place)), timeout, condition):
                raise condition.expired(self.read(place), timeout)

    # Transfers

    def put(
        self,
        source: api.Local,
        target: api.Remote,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        if queue := self._here.thread.launching:
            return queue.put(source, target, signal, done)
        self.copy(source, self._here.segments.local(target))
        return self._count(signal, done)

    def get(
        self,
        source: api.Remote,
        target: api.Local,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        if queue := self._here.thread.launching:
            return queue.get(source, target, signal, done)
        self.copy(self._here.segments.local(source), target)
        return self._count(signal, done)

    def accumulate(
        self,
        source: api.Local,
        target: api.Remote,
        reduction: api.Reduction,
        signal: api.Counter | None,
        done: api.Counter | None,
    ) -> None:
        if queue := self._here.thread.launching:
            return queue.accumulate(source, target, reduction, signal, done)
        with self._calls() as call:
            call.reduce_into(source, target, reduction)
        return self._count(signal, done)

    def copy(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None = None
    ) -> None:
        if queue := self._here.thread.launching:
            return queue.copy(source, target, reduction)
        with self._calls() as call:
            return call.move(source, target, reduction)

    def _count(self, *counters: api.Counter | None) -> None:
        for counter in filter(None, counters):
            self._here.counters.add(counter, 1)

    # Schedules and streams

    @in_context
    def plan_exchange(self, exchange: api.Exchange) -> api.Run:
        return _exchanges.plan(self, self._here, self._calls, self._together, exchange)

    @in_context
    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> api.Run:
        phases = _phases.phases_of(self._here, steps)
        return DeviceRun(self._here, self._calls, name, phases, self.route)

    def start(self, run: api.Run) -> None:
        run.start()

    def finish(self, run: api.Run, timeout: float) -> None:
        run.finish(timeout)

    def _revoke(self, is_closed: Callable[[object], bool], error: Exception) -> None:
        self._foreign.revoke(is_closed, error)

    @in_context
    def stream(self, foreign: object = None) -> api.Queue:
        return DeviceQueue(self._here) if foreign is None else self._foreign.queue(foreign)
