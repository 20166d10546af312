"""What a backend implements: datatypes, puts, completion flags and redistribution schedules.

==========================  ===============================================================
The user's word             The backend's
==========================  ===============================================================
team                        :class:`Transport`, one rank's end of it
window                      :class:`Segment`
datatype, slice or index    :class:`Form`
region                      :class:`Remote` in a window; :class:`Local` in this process
put, get, accumulate        :class:`Operations`
flag                        :class:`Counter` on each rank; a wait is for a :class:`Condition`
value word                  :class:`Word`
schedule                    :class:`Run`, planned from an :class:`Exchange` or from steps
stream                      :class:`Queue`
==========================  ===============================================================

A plugin is a module in the entry-point group ``rmacore`` whose hook ``rmacore_backend()`` returns
a :class:`Backend`. Its ``join`` gives each rank a :class:`Transport`. Derive that from
``rmacore.toolkit.BaseTransport``, which has a reference version of every method but the nine
marked *required*, or give ``rmacore.toolkit.join_cluster`` a ``Link``.

The core checks every argument before it calls a backend. Transfers arrive as bytes in normal form:
in bounds, equal in length, with no target byte named twice and no source overlapping its target.
They may be empty. Times are in seconds; ``0`` polls and ``math.inf`` never expires.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias, cast

import pluggy

from rmacore._errors import (
    BackendUnavailable,
    ClosedError,
    DeadlockError,
    MismatchError,
    PeerError,
    RaceError,
    RmaError,
    WaitTimeout,
)
from rmacore._lazy import on_first_use as _on_first_use

# The launcher loads backends, and so this module, and must not wait for NumPy to load.
if TYPE_CHECKING:
    import numpy as np

    from rmacore._memory.forms import Form, Runs, Stride
else:
    __getattr__, __dir__ = _on_first_use(globals(), {"_memory.forms": ("Form", "Runs", "Stride")})


class _LazyNumPy:
    """A class attribute whose value is the module ``numpy``."""

    def __get__(self, instance: object, owner: type) -> ModuleType:
        return sys.modules.get("numpy") or import_module("numpy")


__all__ = [
    "API_VERSION",
    "Await",
    "Backend",
    "BackendUnavailable",
    "Capabilities",
    "ClosedError",
    "Condition",
    "Copy",
    "Counter",
    "DeadlockError",
    "Exchange",
    "Form",
    "Job",
    "Leg",
    "Local",
    "MappedCounter",
    "MismatchError",
    "Operations",
    "PeerError",
    "Put",
    "Queue",
    "RaceError",
    "Reduction",
    "Remote",
    "Repeat",
    "Request",
    "RmaError",
    "Run",
    "Runs",
    "Scratch",
    "Segment",
    "Signal",
    "Step",
    "Stride",
    "Transport",
    "WaitTimeout",
    "Word",
    "hookimpl",
]

API_VERSION = 1

hookimpl = pluggy.HookimplMarker("rmacore")
_hookspec = pluggy.HookspecMarker("rmacore")


@_hookspec(firstresult=True)
def rmacore_backend() -> Backend:
    """Returns the plugin's backend. It must be quick, and start neither MPI nor CUDA."""
    raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """How a backend behaves. No operation may be absent, so none is listed here."""

    async_progress: bool = False
    """Operations complete while their target makes no rmacore call."""
    detects_peer_failure: bool = False
    """A peer's death raises ``PeerError``. Otherwise it ends the job."""
    threads: bool = True
    """The application's own threads may put and wait at the same time."""
    processes: bool = True
    """Each rank is a process. Otherwise ranks are threads of one."""
    host_memory: bool = True
    """Windows are NumPy arrays, and streams are threads that run Python."""


# Datatypes
#
# A datatype, a slice or an index array says which bytes take part, and in which order. Each reaches
# a backend as a ``Form``: a run of adjacent bytes within nested strides and lists of offsets. The
# two ends of a transfer have equally many bytes, and may have different forms.


@dataclass(eq=False)
class Segment:
    """This rank's part of an allocation that the whole team made together."""

    key: int
    """The same on every rank, and shared by no other live segment of the team."""
    address: int
    nbytes: int
    owner: Any
    """Keeps the memory valid while it is referenced, even after ``Transport.free``."""


@dataclass(slots=True)
class _Bytes:
    form: Form
    start: int = field(default=0, kw_only=True)
    nbytes: int = field(default=-1, kw_only=True)

    def __post_init__(self) -> None:
        if self.nbytes < 0:
            self.nbytes = self.form.nbytes - self.start

    def cut(self, start: int, nbytes: int) -> Self:
        """``nbytes`` of these bytes, from position ``start`` in their sequence."""
        return replace(self, start=self.start + start, nbytes=nbytes)


@dataclass(slots=True)
class Local(_Bytes):
    """A local buffer: its address, its layout, and the range of its packed bytes to use.

    Hold on to ``owner`` for as long as the bytes are in use. ``on_device`` is true of GPU memory.
    """

    address: int
    owner: Any
    on_device: bool = False


@dataclass(slots=True)
class Remote(_Bytes):
    """Bytes of a segment on ``rank``, which may be this one; otherwise like :class:`Local`."""

    segment: Segment
    rank: int


# Puts
#
# A put copies a ``Local`` to a ``Remote``, with no call by the target. A get does the reverse, an
# accumulate combines by a ``Reduction``, and an atomic updates one ``Word``. The calls themselves
# are in ``Operations``, below.


class Reduction(NamedTuple):
    """How arriving elements combine with their targets, which are aligned and may repeat."""

    op: Literal["sum", "min", "max", "prod", "and", "or", "xor"]
    """A plugin is handed only the first three, and no timedelta. The core does the rest."""
    dtype: np.dtype[Any]

    @property
    def _is_atomic(self) -> bool:
        return True


class Word(NamedTuple):
    """An aligned integer, ``offset`` bytes into a segment on ``rank``."""

    segment: Segment
    rank: int
    offset: int


# Completion flags
#
# A flag is a ``Counter`` on each rank, which only grows. A transfer may name one on its target,
# raised once the data is there, and one on its own rank, raised once its buffer is free. A rank
# learns of either by waiting for a ``Condition``.


class Counter(NamedTuple):
    """The 64-bit counter that ``Transport.new_counter`` numbered ``slot`` on ``rank``."""

    rank: int
    slot: int


class MappedCounter(NamedTuple):
    """The addresses, in this process, of a counter and of the doorbell that its owner sleeps on.

    A doorbell is two aligned 32-bit words, at first 0: a count of rings, which is a shared futex,
    and a mark that a sleeper sets. Whoever adds to the counter and finds the mark set clears it,
    adds 1 to the count and wakes the futex.
    """

    address: int
    doorbell: int
    owner: Any


class Condition(NamedTuple):
    """What a wait is for: a counter or a 64-bit word of this rank, compared with ``value``."""

    place: Counter | Word
    comparison: Literal["geq", "eq", "and", "nor"]
    value: int
    name: str
    """The place as people know it, such as ``flag 'arrived'``."""

    def holds(self, seen: int) -> bool:
        """Whether the place's content ``seen`` ends the wait."""
        match self.comparison:
            case "geq":
                return (seen - self.value) % 2**64 < 2**63
            case "eq":
                return seen == self.value
            case "and":
                return bool(seen & self.value)
            case "nor":
                return seen | self.value != 2**64 - 1

    def expired(self, seen: int, timeout: float) -> WaitTimeout:
        """The error for a wait that gave up when the place held ``seen``."""
        return WaitTimeout(
            f"rank {self.place.rank} waited {timeout:g} s for {self}: its value is {seen}"
        )

    def __str__(self) -> str:
        if isinstance(self.place, Counter):
            return f"{self.name} to reach {self.value}"
        return f"{self.name} to be {self.comparison!r} {self.value}"


# Redistribution schedules
#
# A schedule is a fixed set of transfers, planned once and run many times. A halo or a reshard
# reaches a backend as an ``Exchange``, which the toolkit can lower to steps. A redistribution in
# place, or a collective, arrives as steps. Either becomes a ``Run``.


class Leg(NamedTuple):
    """One transfer of an exchange, as one of its two ranks sees it. It is never empty."""

    peer: int
    here: Local
    there: Remote | None
    """The peer's end, if that lies in a window."""
    exposed: bool
    """Whether ``here`` lies in a window, so that the peer has it as ``there``."""
    reduction: Reduction | None = None


class Exchange(NamedTuple):
    """This rank's share of a fixed set of transfers.

    The n-th send to a peer, which may be this rank, is that peer's n-th receive from this rank.
    No source overlaps a target. Targets overlap only with a reduction, and those are applied
    in the same order on every run.
    """

    name: str
    sends: Sequence[Leg]
    receives: Sequence[Leg]


class Await(NamedTuple):
    """Waits until this rank's counter reaches ``reach + period * r`` in run ``r``, from 0."""

    counter: Counter
    reach: int
    period: int
    peer: int
    """The rank that is waited for, to name in a timeout."""
    lane: int = 0


class Signal(NamedTuple):
    """Adds 1 to a counter."""

    counter: Counter
    lane: int = 0


class Put(NamedTuple):
    """Copies to a peer, then adds 1 to ``signal``. The next step may overwrite the source."""

    source: Local
    target: Remote
    signal: Counter | None = None
    lane: int = 0


class Copy(NamedTuple):
    """Copies, or reduces, within this rank."""

    source: Local
    target: Local
    reduction: Reduction | None = None
    lane: int = 0


class Repeat(NamedTuple):
    """Runs ``steps`` ``times`` times, so that a long plan stays small.

    After each turn the source and the target of ``steps[i]`` move on in their sequences by the two
    byte counts ``advances[i]``, which may be negative. An ``Await``'s reach grows by the first.
    """

    times: int
    steps: Sequence[Await | Signal | Put | Copy]
    advances: Sequence[tuple[int, int]]
    lane: int = 0

    def unrolled(self) -> Iterator[Await | Signal | Put | Copy]:
        """The steps of every turn, one after another."""
        for turn in range(self.times):
            for step, (first, second) in zip(self.steps, self.advances, strict=True):
                if isinstance(step, Await):
                    yield step._replace(reach=step.reach + turn * first)
                elif isinstance(step, Signal):
                    yield step
                else:
                    source = step.source.cut(turn * first, step.source.nbytes)
                    target: Any = step.target.cut(turn * second, step.target.nbytes)
                    yield step._replace(source=source, target=target)


Step: TypeAlias = Await | Signal | Put | Copy | Repeat
"""Steps of one lane run in order. Lanes may run side by side, or all in the order listed."""


class Scratch(NamedTuple):
    """Memory of this rank that peers can write: ``nbytes`` from ``offset`` in ``segment``."""

    segment: Segment
    offset: int
    nbytes: int


class Run(ABC):
    """A planned schedule. The core calls ``start`` and ``finish`` strictly in turn."""

    scratch_bytes: int = 0
    """The staging memory that it holds on this rank."""

    @abstractmethod
    def start(self) -> None:
        """Begins a run, and does what needs no waiting. Every blocking call serves the rest."""

    @abstractmethod
    def finish(self, timeout: float) -> None:
        """Waits for the run to end. After ``WaitTimeout`` it may be called again."""

    def run(self, timeout: float) -> None:
        """``start`` and ``finish`` in one call."""
        self.start()
        self.finish(timeout)

    @abstractmethod
    def moved(self) -> int:
        """The bytes that the ``Put`` and ``Copy`` steps of the latest run have moved so far."""

    @abstractmethod
    def route(self, peer: int) -> str:
        """A few words on how data reaches ``peer`` or comes from it."""

    @abstractmethod
    def close(self, abandoned: bool) -> None:
        """Stops serving. Unless ``abandoned``, no peer uses it any more and all can be reused."""


# The calls on all four


class Operations(ABC):
    """What can be done at once, on a :class:`Transport`, or in turn, on a :class:`Queue`.

    ``signal`` is a counter on the remote rank, raised by 1 once the transfer is complete there.
    ``done`` is one on this rank, raised once the local buffer is free or filled; without it, that
    is so when the operation ends. Whoever sees a signal or a written word also sees what the same
    thread or queue sent to that rank before.
    """

    @abstractmethod
    def put(
        self, source: Local, target: Remote, signal: Counter | None, done: Counter | None
    ) -> None:
        """Copies to a rank."""

    @abstractmethod
    def get(
        self, source: Remote, target: Local, signal: Counter | None, done: Counter | None
    ) -> None:
        """Copies from a rank."""

    @abstractmethod
    def accumulate(
        self,
        source: Local,
        target: Remote,
        reduction: Reduction,
        signal: Counter | None,
        done: Counter | None,
    ) -> None:
        """Reduces into a rank, atomically for each 32- or 64-bit element."""

    @abstractmethod
    def copy(self, source: Local, target: Local, reduction: Reduction | None = None) -> None:
        """Copies, or reduces, within this rank."""

    @abstractmethod
    def signal(self, counter: Counter, amount: int) -> None:
        """Adds to a counter."""

    @abstractmethod
    def write_value(self, word: Word, value: int) -> None:
        """Stores a 64-bit word. On this rank it is visible when the operation ends."""

    @abstractmethod
    def wait(self, condition: Condition, timeout: float) -> None:
        """Waits for the condition, or fails with ``condition.expired(...)``."""

    @abstractmethod
    def start(self, run: Run) -> None:
        """Starts a run. Calls for one run take effect in order, whichever queue they come by."""

    @abstractmethod
    def finish(self, run: Run, timeout: float) -> None:
        """Waits for a run's end."""


class Queue(Operations):
    """A stream. Its operations return at once and take effect in order."""

    @abstractmethod
    def launch(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        """Queues a kernel."""

    @abstractmethod
    def synchronize(self, timeout: float) -> None:
        """Waits for what is queued. Raises the first error, after which work was skipped, once."""

    @abstractmethod
    def close(self, abandoned: bool) -> bool:
        """Frees the stream. A blocked wait is released, and what follows it is skipped.

        Unless ``abandoned``, work that is not blocked is done first, as by ``synchronize``.
        Returns whether all of it was.
        """


class Transport(Operations):
    """One rank's end of a team. Methods are not collective unless they say so."""

    rank: int
    size: int
    capabilities: Capabilities
    timeout: float
    """The limit of each wait inside a method that takes none."""
    xp: ModuleType = cast(ModuleType, _LazyNumPy())

    # The team

    @abstractmethod
    def open(self) -> None:
        """Collective. Called once, before anything else, to set up what needs communication."""

    @abstractmethod
    def allgather(self, data: bytes) -> list[bytes]:
        """*Required*, collective. Every rank's ``data``, which may differ in length."""

    @abstractmethod
    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        """Collective. Delivers each message to its rank, and returns those received, by sender."""

    @abstractmethod
    def progress(self, pause: float) -> None:
        """*Required*. Serves this team's peers, and may sleep up to ``pause`` if none asks.

        Raises ``PeerError``, every time, once a peer has died or abandoned the team.
        """

    @abstractmethod
    def serve(self) -> None:
        """Makes progress once, without sleeping, on every team and started run of this rank."""

    @abstractmethod
    def block(self, ready: Callable[[], bool], timeout: float, what: object) -> bool:
        """Serves until ``ready()``; false if time ran out. ``str(what)`` says what is awaited.

        ``ready`` is not called again once it was true. Closing a stream releases the wait, unless
        ``what`` is itself a string.
        """

    @abstractmethod
    def route(self, rank: int) -> str:
        """A few words on how data reaches ``rank``."""

    @abstractmethod
    def announce_close(self) -> None:
        """This rank will send nothing more, and is about to wait for the others to close."""

    @abstractmethod
    def retire(self) -> None:
        """Called once, just before ``close``, to undo ``open`` without communication."""

    @abstractmethod
    def close(self, abandoned: bool) -> None:
        """*Required*. Frees everything, segments included.

        It is collective, after an ``allgather``, unless ``abandoned``. Then it waits for nobody,
        and peers must get ``PeerError`` or be ended.
        """

    # Windows

    @abstractmethod
    def allocate(self, nbytes: int) -> Segment:
        """*Required*, collective. Zeroed memory, aligned to 64 bytes; sizes differ, and may be 0.

        It may raise ``MemoryError``, on some ranks or all, once its communication is over.
        """

    @abstractmethod
    def free(self, segment: Segment) -> None:
        """*Required*. Every rank that has the segment calls it, once none is using it."""

    @abstractmethod
    def array(
        self, segment: Segment, shape: tuple[int, ...], dtype: np.dtype[Any], order: str
    ) -> Any:
        """An ``xp`` array over the start of a segment, which keeps its memory valid."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """A new ``xp`` array in row-major order."""

    @abstractmethod
    def mapped(self, segment: Segment, rank: int) -> int | None:
        """The address of a rank's part, if the core may copy to and from it by itself."""

    # Puts

    @abstractmethod
    def put_bytes(self, segment: Segment, rank: int, offset: int, data: memoryview) -> None:
        """*Required*. Writes adjacent bytes. ``data`` may be reused on return."""

    @abstractmethod
    def get_bytes(self, segment: Segment, rank: int, offset: int, out: memoryview) -> None:
        """*Required*. Reads adjacent bytes."""

    @abstractmethod
    def atomic(
        self, word: Word, op: Literal["add", "swap", "cas"], operand: int, expected: int = 0
    ) -> int:
        """*Required*. Updates an unsigned 64-bit word, wrapping, and returns its old value."""

    @abstractmethod
    def fetch(
        self, word: Word, width: int, op: Literal["add", "cas"], operand: int, expected: int = 0
    ) -> int:
        """Like ``atomic``, on ``width`` (4 or 8) bytes, and atomic with ``accumulate`` too."""

    @abstractmethod
    def sender(self, target: Remote, signal: Counter | None) -> Callable[[Any], None] | None:
        """A quicker ``put``, if there is one, from a contiguous NumPy array to this target."""

    @abstractmethod
    def flush(self, rank: int | None = None) -> None:
        """*Required*. Completes what this rank has issued, at ``rank`` or at every target."""

    @abstractmethod
    def stream(self, foreign: object = None) -> Queue:
        """A new stream, or a queue onto the application's ``foreign`` one (else ``TypeError``)."""

    # Completion flags

    @abstractmethod
    def new_counter(self, name: str) -> Counter:
        """A counter of this rank, at 0. Raises ``MemoryError`` if there is none left."""

    @abstractmethod
    def free_counter(self, counter: Counter) -> None:
        """Lets the slot be reused, and raises its generation."""

    @abstractmethod
    def generation(self, counter: Counter) -> int:
        """How many times the slot, on any rank, has been freed."""

    @abstractmethod
    def read(self, place: Counter | Word) -> int:
        """A counter of this rank, or a 64-bit word of any, with all that was sent before it."""

    @abstractmethod
    def mapped_counter(self, counter: Counter) -> MappedCounter | None:
        """Where a counter is, if the core may add to it (and read it, if it is this rank's)."""

    # Redistribution schedules

    @abstractmethod
    def reserve(self, nbytes: int) -> Scratch:
        """Collective. Staging memory, aligned to 64 bytes, in the same segment on every rank."""

    @abstractmethod
    def release(self, scratch: Scratch) -> None:
        """Gives staging memory back, once no peer uses it."""

    @abstractmethod
    def plan_exchange(self, exchange: Exchange) -> Run:
        """Collective. If it fails, it fails on every rank."""

    @abstractmethod
    def plan_steps(self, name: str, steps: Sequence[Step]) -> Run:
        """A run of exactly these steps."""


# Starting


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a rank knows when it joins a team."""

    variant: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = float("inf")
    name: str | None = None
    """Shared by the team's ranks alone. None under a foreign launcher and with ``comm``."""
    rank: int | None = None
    size: int | None = None
    comm: Any = None
    """The application's mpi4py communicator."""
    allgather: Callable[[bytes], Sequence[bytes]] | None = None
    """For a backend that ``joins_addresses``, until its ``join`` returns: gathers bytes from all
    ranks, and from nobody else. It raises any ``RmaError`` that another rank's ``join`` has."""
    ip: str | None = None
    """With ``allgather``, this rank's address on a network that all reach, or else 127.0.0.1."""


class Job(ABC):
    """Ranks waiting to be started. The core supplies it, and collects what the ranks report."""

    size: int
    variant: str | None
    options: Mapping[str, Any]
    launcher_args: Sequence[str]
    """What the user wants passed to an outside launcher."""

    @abstractmethod
    def run_processes(self) -> None:
        """Runs each rank as a child process, which joins by name, until all have ended."""

    @abstractmethod
    def run_launcher(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Runs ``command`` followed by the ranks' own, until it ends. Ranks join with no name."""

    @abstractmethod
    def run_rank(self, name: str, rank: int) -> bool:
        """Runs one rank in the calling thread, from joining by ``name`` to closing.

        It returns whether the rank succeeded. The first failure that it records is the job's.
        """


class Backend(ABC):
    """What a plugin's hook returns. The entry point's name is the backend's."""

    api_version: int
    """Write the number, not ``API_VERSION``, so that a mismatch shows."""
    variants: Sequence[str] = ()
    options: Mapping[str, str] = {}
    """Each option that it takes, with its meaning. The core refuses others."""
    joins_mpi_jobs: bool = False
    """Whether ``join`` takes a request with ``comm``, or with no name under an MPI launcher."""
    joins_addresses: bool = False
    """Whether ``join`` connects ranks on any hosts, by the request's ``allgather`` and ``ip``."""

    @abstractmethod
    def probe(self, variant: str | None) -> Capabilities:
        """*Required*. Raises ``BackendUnavailable``, with the remedy, if it cannot run here."""

    @abstractmethod
    def join(self, request: Request) -> Transport:
        """*Required*, collective."""

    def describe(self, variant: str | None) -> str:
        """One line on how data moves, for ``rmacore backends``."""
        return ""

    def abort(self, status: int) -> None:  # noqa: B027
        """This process is about to exit with ``status``, which is not 0, and has said why.

        A backend whose peers would otherwise wait for it for ever arranges to end the job.
        """

    def launch(self, job: Job) -> None:
        """Runs a job's ranks, by one of its three methods."""
        job.run_processes()

    def split(
        self, parent: Transport, members: Sequence[int], request: Request
    ) -> Transport | None:
        """Collective over ``parent``. Joins the team of ``members``, which are ranks of it.

        ``request`` has a fresh name and the rank and size in the new team. A rank that joins
        none has no ``members``, and returns None.
        """
        return self.join(request) if members else None
