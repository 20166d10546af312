"""A team whose data goes between nodes by MPI's one-sided calls. Its rounds go by the link."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rmacore import api
from rmacore.api import Counter, Local, Reduction, Remote, Segment, Word
from rmacore.toolkit._agreement import agreed
from rmacore.toolkit._cluster.messenger import NO_SLOT
from rmacore.toolkit._common import swap_by_comparing
from rmacore.toolkit._memory import FetchOp, load
from rmacore.toolkit._node.segments import reach
from rmacore.toolkit._schedule.executor import ServedRun, StepRun
from rmacore.toolkit._schedule.lowering import STAGING_BYTES, Lowering
from rmacore.toolkit._shortcuts import instead_of
from rmacore.toolkit._tasks import ACTIVITY, LOCK, Ready, Task, Work
from rmacore_mpi import _exit
from rmacore_mpi._atomics import open_one_sided
from rmacore_mpi._owner import NETWORK_WORD
from rmacore_mpi._pulls import plan_pulls
from rmacore_mpi._runs import TwoRuns
from rmacore_mpi._transport import MpiTransport

# A wait does not sleep until nothing has moved for this long.
_QUIET_SECONDS = 2e-3


class OneSidedTransport(MpiTransport):
    """Every operation ends with its local buffers free, so ``done`` is raised at once."""

    def open(self) -> None:
        self.barrier()
        with LOCK:
            self._route = open_one_sided(self.link.comm, self._messenger.stay_awake)
        self.description, self._steps_seen = self._route.description, 0
        self._messenger.also_poll, self._notices.also_settle = self._poll, self._settle
        super().open()
        self._route.counters = self._counters

    def _poll(self) -> bool:
        moved = self._route.poll()
        if moved or self._steps_seen != ACTIVITY.steps:
            self._steps_seen = ACTIVITY.steps
            self._messenger.stay_awake(_QUIET_SECONDS)
        return moved

    def _settle(self, rank: int | None) -> bool:
        with LOCK:
            return self._route.settle(rank)

    def _submit(self, rank: int, work: Work[Any]) -> Task:
        """Begins work of the route's, in its turn."""
        with LOCK:
            self._messenger.raise_if_closed_or_broken()
            return self._route.submit(rank, work)

    def _ask(self, rank: int, work: Work[Any]) -> Any:
        """The same, and waits for its result."""
        task = self._submit(rank, work)
        if not task.done:
            self._messenger.await_end(task.is_done, f"rank {rank} to take part in a transfer")
        return task.result

    def flush(self, rank: int | None = None) -> None:
        route = self._route
        with LOCK:
            self._messenger.raise_if_closed_or_broken()
            ranks = [peer for peer in route.incomplete() if rank in (None, peer)]
            tasks = [route.submit(peer, route.complete(peer)) for peer in ranks]
        for peer, task in zip(ranks, tasks, strict=True):
            if not task.done:
                what = f"rank {peer} to complete what was sent to it"
                self._messenger.await_end(task.is_done, what)

    # Ending

    def _close_link(self, what: str) -> None:
        closing = Task(self._route.close())

        def is_closed() -> bool:
            with LOCK:
                return closing.advance()

        self._messenger.await_end(is_closed, what)
        self._messenger.also_poll = None
        super()._close_link(what)

    def _abandon_link(self) -> None:
        if _exit.is_running() and hasattr(self, "_route"):  # It may have failed while opening.
            self._route.abandon()
        super()._abandon_link()

    # Memory

    def _attach(self, segment: Segment) -> None:
        with LOCK:
            self._route.attach(segment)

    def _allocate(self, sizes: Sequence[int], populate: bool) -> Segment:
        segment = super()._allocate(sizes, populate)
        try:
            with LOCK:
                self._route.expose(segment)
        except (MemoryError, api.BackendUnavailable) as error:
            self.free(segment)
            raise agreed(error) from error.__cause__
        return segment

    def free(self, segment: Segment) -> None:
        with LOCK:
            self._messenger.raise_if_closed_or_broken()
            self._route.detach(segment)

    # Transfers

    def _write(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction | None,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        rank, route = target.rank, self._route
        if rank not in self._node.index:
            self._ask(
                rank, route.put(source, target, reduction, signal.slot if signal else NO_SLOT)
            )
            signal = None
        elif not route.leaves_to_network(reduction):
            super()._write(source, target, reduction, None, None)
        elif rank == self.rank:
            with LOCK:
                self._messenger.raise_if_closed_or_broken()
                route.deliver(source, reach(target), target.segment, reduction)
        else:
            self._ask(rank, route.put(source, target, reduction, NO_SLOT))
            # A later signal to a neighbour goes by mapped memory, and would overtake this.
            self.flush(rank)
        self._complete(signal, done)

    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        if source.rank in self._node.index:
            super().get(source, target, signal, done)
        else:
            self._ask(
                source.rank, self._route.get(source, target, signal.slot if signal else NO_SLOT)
            )
            self._complete(None, done)

    # Counters and words

    def signal(self, counter: Counter, amount: int) -> None:
        if counter.rank in self._node.index:
            super().signal(counter, amount)
        else:
            self._ask(counter.rank, self._route.signal(counter, amount))

    def mapped_counter(self, counter: Counter) -> api.MappedCounter | None:
        # This rank's counters have a word that MPI updates, so the core cannot wait for them.
        return None if counter.rank == self.rank else super().mapped_counter(counter)

    @instead_of("mapped_counter", "counter_word", "signal", "flush")
    def _counter_table(self) -> tuple[NDArray[np.int64], object]:
        return super()._counter_table()

    def free_counter(self, counter: Counter) -> None:
        if self._route.owns_words and self.read(counter):
            word = self.counter_word(counter)
            self.atomic(word._replace(offset=word.offset + NETWORK_WORD), "swap", 0)
        super().free_counter(counter)

    def read(self, place: Counter | Word) -> int:
        if place.rank == self.rank:
            with LOCK:
                self._messenger.raise_if_closed_or_broken()
                if isinstance(place, Counter):
                    return self._route.count(place.slot)
                return self._route.read_own(place.segment, place.offset)
        assert isinstance(place, Word)
        if self._is_for_cpu(place.rank):
            return load((self.mapped(place.segment, place.rank) or 0) + place.offset)
        return int(self._ask(place.rank, self._route.atomic(place, 8, "read", 0, 0)))

    def fetch(self, word: Word, width: int, op: FetchOp, operand: int, expected: int = 0) -> int:
        if op == "swap" and self._route.owns_words:
            # MPI does not promise that different operations are atomic with each other.
            return swap_by_comparing(partial(super().fetch, word, width, "cas", operand))
        return super().fetch(word, width, op, operand, expected)

    @instead_of("fetch")
    def _fetch_elements(
        self, target: Remote, width: int, op: FetchOp, values: Local, expected: Local | None
    ) -> None:
        operation = width, op, values, expected
        if self._is_for_cpu(target.rank):
            super()._fetch_elements(target, *operation)
        elif target.rank == self.rank:
            self._messenger.serve()
            with LOCK:
                self._messenger.raise_if_closed_or_broken()
                self._route.update_elements(reach(target), target.segment, *operation)
        else:
            self._ask(target.rank, self._route.fetch_elements(target, *operation))

    def _doorbell_for_atomics(self, rank: int) -> int:
        return 0

    def _is_for_cpu(self, rank: int) -> bool:
        """Whether this rank's CPU may update that one's words."""
        return rank in self._node.index and not self._route.owns_words

    def _update(self, word: Word, width: int, op: FetchOp, operand: int, expected: int) -> int:
        if self._is_for_cpu(word.rank):
            return super()._update(word, width, op, operand, expected)
        return int(self._ask(word.rank, self._route.atomic(word, width, op, operand, expected)))

    # Schedules. No step blocks, so ``start`` never waits for a peer.

    @instead_of("put", "signal")
    def _get_issuer(self) -> OneSidedTransport:
        return self

    def is_far(self, rank: int) -> bool:
        return rank not in self._node.index

    def start_puts(self, puts: Sequence[api.Put]) -> Ready:
        return self._submit(puts[0].target.rank, self._route.put_many(puts)).is_done

    def start_signal(self, counter: Counter) -> Ready:
        return self._submit(counter.rank, self._route.signal(counter, 1)).is_done

    def plan_exchange(self, exchange: api.Exchange) -> ServedRun:
        name, *sides = exchange
        inner, outer = (
            api.Exchange(name, *([x for x in legs if self.is_far(x.peer) == far] for legs in sides))
            for far in (False, True)
        )
        near = self._plan_natively(inner, STAGING_BYTES // (2 if any(outer[1:]) else 1))
        try:
            between = self._plan_between_nodes(outer, max(STAGING_BYTES - near.scratch_bytes, 0))
        except MemoryError:
            near.close(False)
            raise
        if any(inner[1:]):
            return TwoRuns(self, name, near, between, self.is_far)
        near.close(False)
        return between

    def _plan_between_nodes(self, exchange: api.Exchange, budget: int) -> ServedRun:
        if pulls := plan_pulls(self, self._route, exchange, budget):
            return pulls
        lowered = Lowering(self, exchange, budget).lower(compact=True)
        return StepRun(self, exchange.name, lowered.steps, lowered)

    def plan_steps(self, name: str, steps: Sequence[api.Step]) -> api.Run:
        return StepRun(self, name, steps)
