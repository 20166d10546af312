"""What all the teams of a process share on one GPU: its context, the kernels, memory, streams.

Allocating, freeing, loading and making a stream can each wait for every stream of the context.
Behind a pending wait that is a deadlock, so all of them go through ``unblocked`` or ``later``.
"""

from __future__ import annotations

import threading
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from rmacore import api
from rmacore_device import _compile
from rmacore_device._driver import attribute, call, cu, failure
from rmacore_device._heap import ALIGNMENT, Heap

PATIENCE = 30.0
"""How long an allocation lets pending waits finish before it gives up, in seconds."""
_SPARE_STREAMS = 16
# Each kernel, with the size in words of its one argument.
_KERNELS = {
    "copy": 109,
    "copy_batch": 4,
    "reduce": 109,
    "cast": 114,
    "signal": 20,
    "wait": 44,
    "update": 7,
    "fetch": 58,
}

_UNCHANGED = nullcontext()

_gpus: dict[int, Gpu] = {}
_gpus_lock = threading.Lock()


def open_gpu(ordinal: int) -> Gpu:
    """The GPU of that number, set up once."""
    with _gpus_lock:
        if ordinal not in _gpus:
            _gpus[ordinal] = Gpu(ordinal)
        return _gpus[ordinal]


def architecture(device: object) -> int:
    """The compute capability, such as 90."""
    major, minor = (attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


class Launch:
    """A kernel with its argument, which is 64-bit words. The first is left for a status."""

    __slots__ = ("_pointers", "blocks", "kernel", "threads", "words")

    def __init__(self, kernel: str, words: list[int], blocks: int = 1, threads: int = 1) -> None:
        self.kernel = kernel
        self.blocks = blocks
        self.threads = threads
        self.words = array("q", [0, *words])
        self.words.frombytes(bytes(8 * (_KERNELS[kernel] - len(self.words))))
        self._pointers = array("Q", self.words.buffer_info()[:1])

    def submit(self, gpu: Gpu, stream: int, status: int) -> None:
        self.words[0] = status
        blocks = min(self.blocks, gpu.most_blocks)
        kernel, arguments = gpu.kernels[self.kernel], self._pointers.buffer_info()[0]
        (result,) = cu.cuLaunchKernel(
            kernel, blocks, 1, 1, self.threads, 1, 1, 0, stream, arguments, 0
        )
        if result:
            raise failure(cu.cuLaunchKernel, result)


class WaitingStream(Protocol):
    def idle(self) -> bool:
        """Whether all that was submitted to it is done."""


class StartedRun(Protocol):
    def commit_one(self) -> bool:
        """Submits one more phase. False if none is left that a peer could be waiting for."""


class _Pushed(AbstractContextManager[None]):
    def __init__(self, context: object) -> None:
        self._context = context

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *exception: object) -> None:
        call(cu.cuCtxPopCurrent)


class Gpu:
    """One GPU's primary context, which CuPy and PyTorch use too. It lasts as the process does."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = call(cu.cuDeviceGet, ordinal)
        context = call(cu.cuDevicePrimaryCtxRetain, self.device)
        self._context_address = int(context)
        self._pushed = _Pushed(context)
        self.most_blocks = 8 * attribute(self.device, "MULTIPROCESSOR_COUNT")
        self.has_memops = bool(attribute(self.device, "CAN_USE_64_BIT_STREAM_MEM_OPS"))
        self.has_nor = bool(attribute(self.device, "CAN_USE_STREAM_WAIT_VALUE_NOR"))
        self.can_flush = bool(attribute(self.device, "CAN_FLUSH_REMOTE_WRITES"))
        self.lock = threading.RLock()
        """Held to submit a wait, and to do what must not happen behind one."""
        self.waiting: set[WaitingStream] = set()
        """The streams that may have a wait pending."""
        self.started: dict[StartedRun, None] = {}
        """The runs that are not yet wholly submitted, oldest first."""
        self.abandoned: list[object] = []
        """Memory that a lost peer may still have open, and that so may never be freed."""
        self.viewed: weakref.WeakKeyDictionary[object, list[range]] = weakref.WeakKeyDictionary()
        """The addresses of peers' parts that the application has views of, by their owner."""
        self._deferred: deque[Callable[[], object]] = deque()
        self._retiring: deque[tuple[Callable[[], bool], Callable[[], object]]] = deque()
        self._events: list[Any] = []
        self._streams: list[int] = []
        with self.current():
            self.memory = Heap(self, 32 << 20, pinned=False)
            self.pinned = Heap(self, 16 << 20, pinned=True)
            self.rescue_stream = self.take_stream()
            self.zeros = self.memory.take(ALIGNMENT)
            call(cu.cuMemsetD8Async, self.zeros.address, 0, ALIGNMENT, self.rescue_stream)
            self._load_kernels()

    def _load_kernels(self) -> None:
        module = call(cu.cuModuleLoadData, _compile.kernels(architecture(self.device)))
        self.kernels = {
            name: call(cu.cuModuleGetFunction, module, f"rmacore_{name}".encode())
            for name in _KERNELS
        }
        # Launch each kernel once to finish lazy loading, with a failed status so that it is idle.
        failed = self.memory.take(ALIGNMENT)
        call(cu.cuMemsetD8Async, failed.address, 1, ALIGNMENT, self.rescue_stream)
        for name in _KERNELS:
            Launch(name, []).submit(self, self.rescue_stream, failed.address)
            call(cu.cuStreamSynchronize, self.rescue_stream)

    def current(self) -> AbstractContextManager[None]:
        """Makes the context current within a ``with`` block, and leaves the caller's as it was."""
        is_current = int(call(cu.cuCtxGetCurrent)) == self._context_address
        return _UNCHANGED if is_current else self._pushed

    def synchronize(self) -> None:
        """Waits for all the work of the context. No wait may be pending."""
        call(cu.cuCtxSynchronize)

    def blocked(self) -> bool:
        """Whether a wait may be pending. Call it with the lock held."""
        self.waiting = {stream for stream in self.waiting if not stream.idle()}
        return bool(self.waiting)

    @contextmanager
    def unblocked(self, what: str) -> Iterator[None]:
        """Lets pending waits finish, and holds new ones back. Raises ``RmaError`` if they stay."""
        deadline = time.monotonic() + PATIENCE
        while True:
            with self.lock:
                if not self.blocked():
                    yield
                    return
            if time.monotonic() > deadline:
                raise api.RmaError(
                    f"cannot {what}: a stream of GPU {self.ordinal} has been waiting for "
                    f"{PATIENCE:g} s, and CUDA could deadlock behind it. Make teams, windows and "
                    "plans before queueing a wait"
                )
            time.sleep(0.001)

    def later(self, work: Callable[[], object]) -> None:
        """Defers work to ``tidy``. A finaliser may call this."""
        self._deferred.append(work)

    def retire_when(self, drained: Callable[[], bool], give_back: Callable[[], object]) -> None:
        """Defers the end of a stream that is still busy to ``reap``."""
        self._retiring.append((drained, give_back))

    def reap(self) -> None:
        """Takes back the closed streams that have drained since. It waits for nothing."""
        if not self._retiring:
            return
        with self.lock:
            for _ in range(len(self._retiring)):
                drained, give_back = self._retiring.popleft()
                if drained():
                    give_back()
                else:
                    self._retiring.append((drained, give_back))

    def tidy(self) -> None:
        """Does the deferred work and frees unused memory, unless a wait is pending.

        It may wait for the application's kernels, whose own waits cannot be seen. So only
        allocating and closing a team call it.
        """
        with self.lock:
            self.reap()
            if self.blocked():
                return
            while self._deferred:
                self._deferred.popleft()()
            self.memory.free_unused()

    def take_stream(self) -> int:
        """A stream that does not synchronise with the default one. Spares are made ahead."""
        with self.lock:
            if len(self._streams) <= _SPARE_STREAMS and not self.blocked():
                self._make_streams()
            if self._streams:
                return self._streams.pop()
        with self.unblocked("make a stream"):
            self._make_streams()
            return self._streams.pop()

    def _make_streams(self) -> None:
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        while len(self._streams) <= 2 * _SPARE_STREAMS:
            self._streams.append(int(call(cu.cuStreamCreate, flags)))

    def return_stream(self, stream: int) -> None:
        self._streams.append(stream)

    def take_event(self) -> Any:
        """An event that keeps no time."""
        try:
            return self._events.pop()
        except IndexError:
            return call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def return_event(self, event: object) -> None:
        self._events.append(event)

    def order(self, earlier: int, later: int) -> None:
        """Makes what comes next on one stream follow what is now on another."""
        event = self.take_event()
        call(cu.cuEventRecord, event, earlier)
        call(cu.cuStreamWaitEvent, later, event, 0)
        self.return_event(event)


class _HasGpu(Protocol):
    @property
    def _gpu(self) -> Gpu: ...


S = TypeVar("S", bound=_HasGpu)
R = TypeVar("R")
P = ParamSpec("P")


def in_context(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """For a method that calls the driver, and that any thread may call with any GPU current."""

    @wraps(method)
    def entered(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._gpu.current():
            return method(self, *args, **kwargs)

    return entered
