"""Streams: in-order queues of operations and kernels."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, cast

from rmacore import api
from rmacore._errors import ClosedError, MismatchError, PeerError, checks
from rmacore._team.group import Group, Member


class Stream(Member):
    """An in-order queue, from ``team.stream()``: a CUDA stream on ``device``, else a thread.

    Any call given ``stream=`` returns at once and takes effect in its turn.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._label = group, "the stream"
        self._queue = group.transport.stream()
        self._queued = self._drained = 0
        group.streams.append(self)

    def launch(self, fn: Callable[..., object], /, *args: Any) -> None:
        """Queues the kernel ``fn(*args)``, and returns at once.

        A host stream calls it in its turn. A CUDA stream calls it now, as the current stream, so
        it may only enqueue work.
        """
        if not callable(fn):
            raise TypeError(f"a kernel must be callable, not {fn!r}")
        self._take_queue().launch(fn, args)

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits until all that is queued has taken effect.

        Raises the first error on the stream, after which the queued work was skipped. After a
        ``WaitTimeout`` of its own it may be tried again.
        """
        self._check_open()
        queued = self._queued
        try:
            self._queue.synchronize(checks.timeout(timeout, self._group.timeout))
        except MismatchError:
            self._drained = queued  # The rest was skipped, and ``bind`` may come next.
            raise
        self._drained = queued
        self._group.free_leftovers()

    def close(self) -> None:
        """Finishes the queued work and frees the stream. Not collective.

        A wait that stays blocked is released and what follows it is skipped, with a
        ``RuntimeWarning``, so ``synchronize`` first where a peer may be slow. Raises an error
        that ``synchronize`` has not yet reported.
        """
        if self._end(abandoned=False):
            warn_of_skipped_work(self._group)

    def _stop(self) -> None:
        self._end(abandoned=True)

    def _end(self, abandoned: bool) -> bool:
        """Whether a wait was given up."""
        if self._closed_because:
            return False
        self._shut("is closed")
        self._group.streams.remove(self)
        return not self._queue.close(abandoned) and self._is_running()

    def _is_running(self) -> bool:
        return self._queued != self._drained

    def _is_under_way(self) -> bool:
        """Some queues can tell that they have done their work, though nobody has waited for it."""
        return self._is_running() and not getattr(self._queue, "_is_idle", bool)()

    def _take_queue(self) -> api.Queue:
        self._check_open()
        self._queued += 1
        return self._queue

    @property
    def __cuda_stream__(self) -> Any:
        """The CUDA stream protocol, on a backend whose streams have it."""
        return self._queue.__cuda_stream__  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        state = "closed" if self._closed_because else "busy" if self._is_running() else "idle"
        return f"<rmacore.Stream of rank {self._group.rank}, {state}>"


def operations(group: Group, stream: object) -> api.Operations:
    """Where a call with this ``stream=`` goes."""
    if stream is None:
        return group.transport
    if not isinstance(stream, Stream):
        return group.transport.stream(stream)
    if stream._group is not group:
        raise ValueError("this stream belongs to another team: use one from the same team")
    return stream._take_queue()


class WhileOpen(api.Condition):
    """A thread's condition, which also holds once its flag or window is closed."""

    check_open: Callable[[], None]

    def holds(self, seen: int) -> bool:
        try:
            self.check_open()
        except ClosedError:
            return True
        return super().holds(seen)


def wait_while_open(
    group: Group, condition: tuple[Any, ...], check_open: Callable[[], None], timeout: float
) -> None:
    """Waits in this thread. Raises ``ClosedError`` if another closes the place meanwhile."""
    watched = tuple.__new__(WhileOpen, condition)
    watched.check_open = check_open
    try:
        group.transport.wait(watched, timeout)
    except Exception:
        check_open()
        raise
    check_open()


def revoke(group: Group, label: str, is_closed: Callable[[object], bool]) -> None:
    """Tells the backend of a closed flag or window, whose counters or segment ``is_closed``.

    Queued operations on it are completed, or fail with ``ClosedError`` if their stream stays
    blocked. A backend takes part by a ``_revoke`` method on its queues, its transport or both.
    """
    if group.closed_because:
        return
    queues = [stream._queue for stream in group.streams if isinstance(stream, Stream)]
    for holder in *queues, group.transport:
        if tell := getattr(holder, "_revoke", None):
            tell(
                is_closed, ClosedError(f"{label} was closed while a stream still had a use for it")
            )


def expect_generation(
    group: Group, stream: object, counter: api.Counter, generation: int, error: Exception
) -> None:
    """Fails the stream with ``error`` if, when it gets here, the counter has been freed."""

    def check() -> None:
        if group.transport.generation(counter) != generation:
            raise error

    if on_device := getattr(operations(group, stream), "_expect_generation", None):
        on_device(counter, generation, error)
    else:
        check_in_turn(group, stream, check)


def check_in_turn(group: Group, stream: object, check: Callable[[], object]) -> None:
    """Fails a host stream if ``check`` raises when it gets here. A GPU cannot call it."""
    if group.transport.capabilities.host_memory:
        cast(api.Queue, operations(group, stream)).launch(check, ())


def warn_of_skipped_work(group: Group, stacklevel: int = 3) -> None:
    warnings.warn(
        f"rank {group.rank} closed a stream that was blocked in a wait, so that wait and any work "
        "behind it were skipped: synchronize() first, to wait for slow peers",
        RuntimeWarning,
        stacklevel=stacklevel,
    )


def close_streams(group: Group) -> bool:
    """Whether a wait was given up."""
    lost = False
    for stream in list(group.streams):
        assert isinstance(stream, Stream)
        with contextlib.suppress(PeerError):
            lost |= stream._end(abandoned=False)
    return lost
