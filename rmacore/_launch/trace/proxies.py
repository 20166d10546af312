"""Stand-ins for a backend's objects, which record the calls that matter and pass on all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

from rmacore import api
from rmacore._launch.trace.events import Recorder
from rmacore.toolkit._shortcuts import is_extended, shortcut

# The category and the name of each one's span.
# With these the core would go past the trace.
_NATIVE_SHORTCUTS = ("_counter_table", "_own_mailboxes", "_node_mailboxes", "_get_messenger")
_TRACED_SHORTCUTS = {
    "_merge_records": ("collective", "collective"),
    "_swap_messages": ("collective", "exchange"),
    "_allocate_sizes": ("collective", "allocate"),
    "_fetch_elements": ("atomic", "atomic"),
    "_accumulate_any": ("put", "accumulate"),
}


def traced(backend: api.Backend, recorder: Recorder) -> api.Backend:
    """``backend``, with every team that it joins or splits off recorded."""
    return cast(api.Backend, _Backend(backend, recorder))


class _Proxy:
    __slots__ = ("_inner", "_recorder")

    def __init__(self, inner: Any, recorder: Recorder) -> None:
        self._inner = inner
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __repr__(self) -> str:
        return f"<traced {self._inner!r}>"


class _Backend(_Proxy):
    def join(self, request: api.Request) -> _Transport:
        with self._recorder.span("collective", "join"):
            return _Transport(self._inner.join(request), self._recorder)

    def split(
        self, parent: _Transport, members: Sequence[int], request: api.Request
    ) -> _Transport | None:
        with self._recorder.span("collective", "split"):
            child = self._inner.split(parent._inner, members, request)
        return None if child is None else _Transport(child, self._recorder)


class _Run(_Proxy):
    def __init__(self, inner: api.Run, recorder: Recorder, name: str) -> None:
        super().__init__(inner, recorder)
        self.name = name

    def start(self) -> None:
        with self._recorder.span("schedule", f"start {self.name}"):
            self._inner.start()

    def finish(self, timeout: float) -> None:
        with self._recorder.span("schedule", f"wait {self.name}"):
            self._inner.finish(timeout)

    def run(self, timeout: float) -> None:
        with self._recorder.span("schedule", f"run {self.name}"):
            self._inner.run(timeout)


class _Operations(_Proxy):
    def put(self, source: api.Local, target: api.Remote, *counters: Any, **named: Any) -> None:
        with self._span("put", "put", target=target.rank, bytes=target.nbytes):
            self._inner.put(source, target, *counters, **named)

    def get(self, source: api.Remote, *rest: Any, **named: Any) -> None:
        with self._span("get", "get", source=source.rank, bytes=source.nbytes):
            self._inner.get(source, *rest, **named)

    def accumulate(self, source: api.Local, target: api.Remote, *rest: Any, **named: Any) -> None:
        with self._span("put", "accumulate", target=target.rank, bytes=target.nbytes):
            self._inner.accumulate(source, target, *rest, **named)

    def signal(self, counter: api.Counter, amount: int) -> None:
        with self._span("signal", "signal", target=counter.rank, amount=amount):
            self._inner.signal(counter, amount)

    def write_value(self, word: api.Word, value: int) -> None:
        with self._span("signal", "write_value", target=word.rank, value=value):
            self._inner.write_value(word, value)

    def wait(self, condition: api.Condition, timeout: float) -> None:
        with self._span("wait", f"wait {condition.name}", until=str(condition)):
            self._inner.wait(condition, timeout)

    def start(self, run: _Run) -> None:
        with self._span("schedule", f"start {run.name}"):
            self._inner.start(run._inner)

    def finish(self, run: _Run, timeout: float) -> None:
        with self._span("schedule", f"wait {run.name}"):
            self._inner.finish(run._inner, timeout)

    def _span(self, category: str, name: str, **details: object) -> AbstractContextManager[None]:
        return self._recorder.span(category, name, **details)


class _Queue(_Operations):
    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        with self._span("kernel", f"launch {getattr(function, '__name__', 'kernel')}"):
            self._inner.launch(function, args)

    def synchronize(self, timeout: float) -> None:
        with self._recorder.span("wait", "synchronize"):
            self._inner.synchronize(timeout)

    def _span(self, category: str, name: str, **details: object) -> AbstractContextManager[None]:
        # What is timed is the queueing: a backend does not say when the work itself is done.
        return self._recorder.span(category, f"{name} (queued)", **details)


class _Transport(_Operations):
    @property
    def timeout(self) -> Any:
        return self._inner.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._inner.timeout = seconds

    @property
    def _takes_extended_ops(self) -> bool:
        return is_extended(self._inner)

    def _find_shortcut(self, name: str) -> Any:
        """All ranks must take the same short cuts in a collective call, traced or not."""
        if name == "_get_untraced":
            return lambda: self._inner
        inner = None if name in _NATIVE_SHORTCUTS else shortcut(self._inner, name)
        if name not in _TRACED_SHORTCUTS or inner is None:
            return inner

        def traced_call(*args: Any) -> Any:
            with self._span(*_TRACED_SHORTCUTS[name]):
                return inner(*args)

        return traced_call

    def mapped(self, segment: api.Segment, rank: int) -> None:
        """Nothing is mapped, so that the core calls ``put`` instead of copying by itself."""

    def mapped_counter(self, counter: api.Counter) -> None:
        """Likewise for ``signal`` and ``wait``."""

    def sender(self, target: api.Remote, signal: api.Counter | None) -> None:
        """Nor is there a short cut past ``put``."""

    def fetch(self, word: api.Word, *rest: Any, **named: Any) -> Any:
        with self._span("atomic", "atomic", target=word.rank):
            return self._inner.fetch(word, *rest, **named)

    def flush(self, rank: int | None = None) -> None:
        with self._span("wait", "flush"):
            self._inner.flush(rank)

    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> Any:
        with self._span("wait", "wait", until=str(what)):
            return self._inner.block(ready, timeout, what)

    def allgather(self, data: bytes) -> Any:
        with self._span("collective", "collective", bytes=len(data)):
            return self._inner.allgather(data)

    def exchange(self, messages: Mapping[int, bytes]) -> Any:
        with self._span("collective", "exchange", bytes=sum(map(len, messages.values()))):
            return self._inner.exchange(messages)

    def plan_exchange(self, exchange: api.Exchange) -> _Run:
        with self._span("collective", f"plan {exchange.name}"):
            return _Run(self._inner.plan_exchange(exchange), self._recorder, exchange.name)

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> _Run:
        return _Run(self._inner.plan_steps(name, steps), self._recorder, name)

    def stream(self, foreign: object = None) -> _Queue:
        return _Queue(self._inner.stream(foreign), self._recorder)
