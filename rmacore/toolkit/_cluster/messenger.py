"""How a team that spans nodes sends, waits, serves its peers, and breaks.

The messages themselves are made and applied in ``_native/engine/cluster/``.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from rmacore import api
from rmacore._native import core
from rmacore.api import Form, Local, Remote
from rmacore.toolkit._cluster.link import Link
from rmacore.toolkit._engine import Engine
from rmacore.toolkit._tasks import LOCK, Ready, interrupted, keep_for_ever
from rmacore.toolkit._waiting import MEETING, WaitLoop, mark_idle

# As in _native/engine/cluster/messenger.h.
WRITE, READ, FETCH = range(3)
MAIL, NOTICE = 1, 2
SENT, ENDED = 2, 3
NO_SLOT = ANY_RANK = -1

PIECE_BYTES = 1 << 20
"""What is packed at a time, unless a backend chooses. Each piece costs MPI a handshake."""

_POLLS = range(100)
_SHORTEST_SLEEP = 200e-6
# Short enough that a peer has its answer in 20 ms, and long enough to cost under 1% of a core.
_LONGEST_THREAD_PAUSE = 15e-3


class Messenger(core.MessengerBase):
    """``steps`` are this rank's in a round between nodes: see ``doubling_steps``."""

    def __init__(
        self,
        transport: api.Transport,
        link: Link,
        engine: Engine,
        doorbell: int,
        steps: Iterable[tuple[int, bool, bool]],
        *,
        crowded: bool,
        piece_bytes: int,
    ) -> None:
        self._transport, self._link, self._engine = transport, link, engine
        self.address = id(self)
        """For native code, which whoever stores it must keep alive."""
        self.failure: api.RmaError | None = None
        self.loop = WaitLoop(
            engine, self._pass_time, self.serve, poll=self._poll_all_once, crowded=crowded
        )
        self.also_poll: Callable[[], bool] | None = None
        """Advances a way of the backend's own, with the lock. True if data was seen to move."""
        self._pump = None if link.table else _Pump(self, link)
        self.is_in_python = not link.table
        self._awake_until = 0.0
        self._owners: dict[int, object] = {}
        self._held: list[object] = []
        self._control: defaultdict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
        self._stops_thread = False
        sizes = link.max_message_bytes, link.rank, link.size, piece_bytes
        table = np.array(list(steps), np.int64).tobytes()
        self._open(link.table, *sizes, doorbell, transport.timeout, table)

    def start_serving(self, with_thread: bool) -> None:
        """Has every wait of this process serve the peers; and threads, whatever it does."""
        # The native thread advances started schedules, whichever link takes what they send.
        self._serve_peers(with_thread)
        if not (self._pump or self.also_poll):
            return
        # With the thread too, which cannot run while another holds the GIL, and answers later.
        self._engine.add(self.serve)
        if with_thread:
            thread = threading.Thread(
                target=self._keep_serving, name="rmacore progress", daemon=True
            )
            mark_idle(thread)
            thread.start()

    def stop_serving(self) -> None:
        """Ends the threads' part in that, as the team closes."""
        self._stops_thread = True
        self._engine.remove(self.serve)
        self._serve_peers(False)

    # Memory

    def attach(self, key: int, address: int, owner: object) -> None:
        """Lets peers reach memory. Negative keys are for arrays that are no windows."""
        self._owners[key] = owner
        self._attach(key, address)

    def detach(self, key: int) -> None:
        self._attach(key, 0)
        self._owners.pop(key, None)

    def hold(self, owner: object) -> None:
        """Keeps the memory of abandoned transfers, for as long as the link may touch it."""
        self._held.append(owner)

    # Operations

    def perform(
        self,
        kind: int,
        here: Local,
        there: Remote,
        *,
        detail: int = 0,
        slot: int = NO_SLOT,
        done: int = 0,
        expected: Local | None = None,
    ) -> None:
        """A whole operation or, with the address of a ``done`` counter, its beginning."""
        if here.on_device:
            raise TypeError(
                "this array is in GPU memory, which only the 'device' backend can reach"
            )
        code = there.form.code
        digest = form_digest(there.form) if code.size > self.inline_words else None
        self._perform(
            *(kind, there.rank, there.nbytes),
            (here.address, here.form.code, here.start),
            (there.segment.key, code, there.start, digest),
            expected.address + expected.form.offset + expected.start if expected else 0,
            *(detail, slot, 1, done),
            (here, expected),
        )

    def signal(self, counter: api.Counter, amount: int) -> None:
        nowhere = (0, None, 0), (0, None, 0, None)
        self._perform(WRITE, counter.rank, 0, *nowhere, 0, 0, counter.slot, amount, 0, None)

    def send_queued(self) -> None:
        """Gives a link in Python what native code has left for it, where no wait follows."""
        if self._pump:
            self.serve()

    def received(self, topic: int, number: int) -> dict[int, bytes]:
        """What has come by ``send_control``, by sender. Only the latest from each is kept."""
        with LOCK:
            while control := self._take_control():
                self._control[control[:2]][control[2]] = control[3]
            return self._control[topic, number]

    def take_mail(self, number: int) -> dict[int, bytes]:
        """``received``, and forgets it, with what ranks in other calls sent for earlier rounds."""
        with LOCK:
            mail = self.received(MAIL, number)
            for topic, other in list(self._control):
                if topic == MAIL and (number - other) % 2**32 < 2**31:
                    del self._control[topic, other]
        return mail

    # Waiting

    def raise_if_closed_or_broken(self) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)

    def poll(self) -> bool:
        """Does all that needs no waiting. Raises ``PeerError`` once a peer is lost."""
        turns = next((turn for turn in _POLLS if not self._poll_all_once()), True)
        if lost := self._pump and self._pump.lost:
            raise api.PeerError(str(lost), lost.rank)
        if self._lost >= 0:
            how = self._stopped_by or "abandoned the team"
            raise api.PeerError(f"rank {self._lost} {how}", self._lost)
        if self._stopped_by:
            self.raise_if_closed_or_broken()
            raise api.RmaError(f"the team is broken: {self._stopped_by}")
        return bool(turns)

    def serve(self) -> None:
        """``poll``, for another team's wait, which must not raise this one's errors."""
        with contextlib.suppress(api.RmaError):
            self.poll()

    def pass_time(self, pause: float) -> None:
        """``Transport.progress``."""
        self.poll()
        if not pause:
            return
        if pause < _SHORTEST_SLEEP or time.monotonic() < self._awake_until or not core.link_pause():
            os.sched_yield()
        else:
            self._link.sleep(pause)

    def stay_awake(self, seconds: float) -> None:
        """Keeps waits from sleeping, while data may be moving that this does not see."""
        self._awake_until = max(self._awake_until, time.monotonic() + seconds)

    def await_end(self, ended: Ready, what: object) -> None:
        """Serves until ``ended()``. Giving up breaks the team."""
        transport = self._transport

        def ready() -> bool:
            if self.failure:
                self.raise_if_closed_or_broken()
            return ended()

        try:
            if not self.loop.until(ready, transport.timeout, what):
                raise api.WaitTimeout(
                    f"rank {transport.rank} waited {transport.timeout:g} s for {what}"
                )
        except BaseException as error:
            if self.also_poll:
                keep_for_ever(ended)
            if not isinstance(error, api.PeerError):
                cause = f"the team is broken: {type(error).__name__} ended a wait for {what}"
                self.fail(api.ClosedError(cause))
            raise

    def fail(self, error: api.RmaError) -> None:
        """Nothing more is sent or applied, and every call raises the first such error."""
        self.failure = self.failure or error
        self._halt()

    # What the native calls leave to Python

    def _await_ticket(self, rank: int, ticket: int, stage: int) -> None:
        reached = partial(self.has_reached, rank, ticket, stage)
        self.await_end(reached, f"rank {rank} to take part in a transfer")

    def _await_flush(self, rank: int) -> None:
        if self._stopped_by:
            self.poll()  # It raises the cause.
        while (late := self._unflushed(rank)) >= 0:
            what = f"rank {late} to complete what was sent to it"
            self.await_end(lambda: self._unflushed(late) < 0, what)

    def _await_round(self) -> None:
        self.await_end(self._advance_round, MEETING)

    def _poll_all_once(self) -> bool:
        if self.failure:
            self.raise_if_closed_or_broken()
        moved = self._poll_once()
        if self._pump or self.also_poll:
            with LOCK:
                self.raise_if_closed_or_broken()
                moved |= bool(self._pump and self._pump.turn())
                moved |= bool(self.also_poll and self.also_poll())
        return moved

    def _pass_time(self, ready: Ready, pause: float) -> None:
        self.pass_time(pause)

    def _keep_serving(self) -> None:
        pause = _LONGEST_THREAD_PAUSE
        with contextlib.suppress(api.RmaError):
            while not self._stops_thread:
                has_moved = self._poll_all_once()
                is_busy = has_moved or time.monotonic() < self._awake_until
                is_busy |= len(self._engine.servers) > 1 and self._engine.serve(self.serve)
                pause = _SHORTEST_SLEEP if is_busy else min(1.5 * pause, _LONGEST_THREAD_PAUSE)
                time.sleep(0 if has_moved else pause)

    # Ending

    def close(self, what: object) -> None:
        """Collective, once every rank is known to have settled."""
        self.await_end(self._close_step, what)
        self._end(abandoned=False)

    def abandon(self) -> None:
        """Tells the peers, without waiting for any."""
        with LOCK:
            if not (self._pump and self._pump.lost):  # Otherwise they have all been told.
                self._abandon()
            if self._pump:
                self._pump.send()
            self._end(abandoned=True)

    def _end(self, abandoned: bool) -> None:
        with LOCK:
            self.failure = self.failure or api.ClosedError("the team is closed")
            if self._stop():
                keep_for_ever((self._owners.copy(), self._held.copy(), self._kept.copy()))
            for owners in self._owners, self._held, self._kept:
                owners.clear()
            self._link.close(abandoned)


class _Pump:
    """Carries a messenger's messages over a link that is written in Python."""

    def __init__(self, messenger: Messenger, link: Link) -> None:
        self._messenger, self._link = messenger, link
        self._leaving: defaultdict[int, deque[Ready]] = defaultdict(deque)
        self._is_turning = False
        self.lost: api.PeerError | None = None

    def turn(self) -> bool:
        """With the lock. Whether anything moved."""
        if self._is_turning:
            raise interrupted()
        self._is_turning = True
        try:
            message = self._link.receive()
        except api.PeerError as error:
            self.lost, message = self.lost or error, None
        if message:
            self._messenger._deliver(message)
        moved = self.send()
        if message:
            self._link.release()
        self._is_turning = False
        return moved or bool(message)

    def send(self) -> bool:
        messenger, moved = self._messenger, False
        while outgoing := messenger._take_outgoing():
            rank, message = outgoing
            self._leaving[rank].append(self._link.send(rank, memoryview(message)))
        for rank, tests in list(self._leaving.items()):
            while tests and tests[0]():
                tests.popleft()
                messenger._note_sent(rank)
                moved = True
            if not tests:
                del self._leaving[rank]
        return moved


_digests: WeakKeyDictionary[Form, bytes] = WeakKeyDictionary()


def form_digest(form: Form) -> bytes:
    """Equal for forms that differ by their offset alone, such as the columns of one window."""
    if (digest := _digests.get(form)) is None:
        digest = _digests[form] = hashlib.blake2b(form.code[1:].data, digest_size=32).digest()
    return digest
