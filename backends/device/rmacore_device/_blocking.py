"""Calls without ``stream=``: they run on CuPy's current stream, and return when it has done."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rmacore import api, toolkit
from rmacore_device import _interop, _transfers
from rmacore_device._cuda_stream import CHANGES, RESULT
from rmacore_device._driver import cu, finished
from rmacore_device._movers import HostStep, Mover, on_gpu
from rmacore_device._rank import RankContext


def drain(rank: RankContext, stream: int) -> None:
    """Waits, within the team's timeout, until a stream has done all that is on it."""
    _await(rank, lambda: finished(cu.cuStreamQuery, stream), "the current CUDA stream to finish")


def _await(rank: RankContext, ready: Callable[[], bool], what: str) -> None:
    """Polls. Blocking in the driver would be deaf to deadlines, peers and Ctrl-C."""
    if not rank.block(ready, rank.timeout, what):
        raise api.WaitTimeout(f"rank {rank.number} waited {rank.timeout:g} s for {what}")


class Call(Mover):
    """The state of one blocking call at a time."""

    def _in_turn(self, step: HostStep, *, always: bool = False) -> None:
        try:
            drain(self._rank, self._stream.handle)
        except BaseException:
            if always:
                step()
            raise
        _await(self._rank, lambda: step() is not False, "its turn at atomic updates")

    def write(self, word: api.Word, value: int) -> None:
        """Stores a word."""
        self._stream.write(self._address(word), value)

    def update(
        self, word: api.Word, width: int, change: str, operand: int = 0, expected: int = 0
    ) -> int:
        """Reads or changes a word, and returns what it held."""
        address = self._address(word)
        if change == "load":
            self._stream.update(address, width, change)
        else:
            with self._exclusive(word.rank):
                self._stream.update(address, width, change, operand, expected)
        drain(self._rank, self._stream.handle)
        return int(self._stream.words[RESULT])

    def fetch_elements(
        self,
        target: api.Remote,
        width: int,
        change: str,
        values: api.Local,
        expected: api.Local | None,
    ) -> None:
        """Changes each element. Its operand in ``values``, on the GPU, becomes its old value."""
        there, links = self._rank.segments.local(target), None
        if (table := _transfers.chains(there, width)) is not None:
            links = on_gpu(self._rank.gpu.memory.take(table.nbytes), table.nbytes)
            self.move(toolkit.local_bytes(table), links)
        operands = values, expected, links
        self._stream.held += there, operands
        launch = _transfers.fetch(there, width, CHANGES[change], operands, self._code_at)
        with self._exclusive(target.rank):
            self._stream.launch(launch)

    def await_word(self, word: api.Word, condition: api.Condition, timeout: float) -> None:
        """Waits by reading the word again and again, so that no wait stays on the GPU."""
        stream, address = self._stream, self._address(word)
        # Even a wait that only polls needs one reading.
        seen = self.update(word, 8, "load")

        def ready() -> bool:
            nonlocal seen
            if not finished(cu.cuStreamQuery, stream.handle):
                return False
            seen = stream.words[RESULT]
            if condition.holds(seen):
                return True
            stream.update(address, 8, "load")
            return False

        if not self._rank.block(ready, timeout, condition):
            raise condition.expired(seen, timeout)

    def begin(self, stream: int, *others: int) -> None:
        self._stream.handle = stream
        for other in others:
            _interop.follow(self._gpu, other, stream)

    def end(self) -> None:
        drain(self._rank, self._stream.handle)
        self._stream.held = []
        self._stream.backlog.clear()

    def retire(self, *, busy: bool) -> None:
        if busy:
            self._stream.mark()
        self._stream.retire(owned=False)


class Calls:
    """Lends each thread a ``Call``."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._spare: list[Call] = []

    @contextmanager
    def __call__(self) -> Iterator[Call]:
        """Whatever the block submits is complete when it ends."""
        with self._rank.gpu.current():
            streams = _interop.current_streams(self._rank.gpu)
            try:
                call = self._spare.pop()
            except IndexError:
                call = Call(self._rank, 0)
            try:
                call.begin(*streams)
                yield call
                call.end()
            except BaseException:
                call.retire(busy=True)
                raise
            self._spare.append(call)

    def close(self) -> None:
        while self._spare:
            self._spare.pop().retire(busy=False)
