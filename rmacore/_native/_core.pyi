# Addresses are raw and trusted. "One slice" is a wait of at most 50 ms, after which Python
# looks for signals and dead peers.

from collections.abc import Callable
from typing import Any, Literal, Self

from numpy.typing import NDArray

INTERFACE: int

def watch_system_exit(listener: Callable[[object], None], /) -> None: ...
def address_of(array: NDArray[Any], /) -> int: ...
def view(address: int, nbytes: int, /) -> memoryview: ...
def transfer(
    target: int,
    target_code: NDArray[Any],
    target_start: int,
    source: int,
    source_code: NDArray[Any],
    source_start: int,
    nbytes: int,
    reduction: int,
    /,
) -> None: ...
def list_runs(
    code: NDArray[Any],
    start: int,
    nbytes: int,
    offsets: NDArray[Any],
    lengths: NDArray[Any],
    capacity: int,
    /,
) -> int: ...
def meets_marks(
    address: int,
    code: NDArray[Any],
    start: int,
    bits: NDArray[Any],
    origin: int,
    shift: int,
    mark: bool,
    test: bool,
    /,
) -> bool: ...
def load(address: int, /) -> int: ...
def atomic(address: int, width: int, op: str, operand: int, expected: int = 0, /) -> int: ...
def atomics(
    target: int,
    code: NDArray[Any],
    start: int,
    nbytes: int,
    width: int,
    op: str,
    values: int,
    expected: int,
    /,
) -> None: ...
def ring(doorbell: int, count: int = 1, step: int = 0, /) -> None: ...
def arm(doorbell: int, /) -> int: ...
def arm_socket(doorbell: int, name: int, /) -> None: ...
def sleep_on(doorbell: int, ticket: int, seconds: float, /) -> None: ...

# One slice; false at once while Python has something to serve.
def wait_counter(counter: int, value: int, doorbell: int, timeout: float, /) -> bool: ...

# One turn for each started program; whether any advanced.
def serve() -> bool: ...

# Grows whenever a program of this process advances.
def count_advances() -> int: ...
def yield_cpu() -> None: ...

# How long a wait may sleep between polls of a link: 0 while messages are moving.
def link_pause() -> float: ...
def add_python_servers(change: int, /) -> None: ...
def set_crowded(crowded: bool, /) -> None: ...

# One rank's agreement record, and the merging of some ranks' in a team of `size`: see record.h.
def make_record(
    call: int, label: int, bits: int, reduction: int, rank: int, value: bytes | memoryview, /
) -> bytes: ...
def merge_records(records: list[bytes], size: int, /) -> bytes: ...

# The record `bare`, with a value to reduce. None unless that is a plain number or a small array.
def allreduce_record(bare: bytes, rank: int, value: Any, op: Any, out: Any, /) -> bytes | None: ...

# The reduced value, like this rank's. None unless all ranks gave such values, of one kind.
def allreduce_result(merged: bytes, value: Any, out: Any, size: int, /) -> Any: ...

# None if the system does not let this process read that one.
def read_word_of(process: int, address: int, /) -> int | None: ...

# The target is in that process if this one `writes`, and else the source. False if it may not.
def copy_with_process(
    process: int, target: int, source: int, nbytes: int, writes: bool, /
) -> bool: ...
def count_mappings() -> int: ...
def create_memory(nbytes: int, /) -> int: ...

class Mapping:
    address: int
    def __new__(cls, descriptor: int, nbytes: int, /) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def populate(self, offset: int, nbytes: int, /) -> bool: ...

class Mailboxes:
    def __new__(
        cls,
        memory: Mapping,
        rank: int,
        size: int,
        boxes: int,
        box_step: int,
        bells: int,
        bell_step: int,
        /,
    ) -> Self: ...
    # Begins a meeting, with the data's length and as much of it as fits.
    def post(self, data: bytes | memoryview, /) -> None: ...
    def count_meetings(self) -> int: ...
    # Waits one slice for every rank's post.
    def have_met(self, timeout: float, /) -> bool: ...
    # The same, and returns the posts. None also if one of them did not fit.
    def collect(self, timeout: float, /) -> list[bytes] | None: ...
    # The same, and returns the merging of the records with which the posts begin.
    def merge(self, timeout: float, team_size: int, /) -> bytes | None: ...
    # Those bytes of a rank's post that lie in this range and did fit, and its whole length.
    def read(self, rank: int, start: int, end: int, /) -> tuple[bytes, int]: ...

class Program:
    def __new__(
        cls,
        table: NDArray[Any],
        lane_ends: list[int],
        doorbell: int,
        referenced: object,
        messenger: int = 0,
        piece_bytes: int = 0,
        sends_on_request: bool = False,
        /,
    ) -> Self: ...
    def start(self) -> None: ...
    # These two wait one slice, and say whether the run has ended.
    def run(self, timeout: float, /) -> bool: ...
    def wait(self, timeout: float, /) -> bool: ...
    def moved(self) -> int: ...
    def is_done(self) -> bool: ...
    # The rows of the waits at which lanes are held up.
    def failed_row(self) -> int | None: ...
    def blocked(self) -> list[int]: ...
    def stop(self) -> None: ...

# The rows that must move into holes, and the places that they and the arrivals fill.
def fill_holes(
    holes: NDArray[Any], before: int, after: int, /
) -> tuple[NDArray[Any], NDArray[Any]]: ...

class RouterEngine:
    calls: int
    culprit: int
    def __new__(
        cls,
        inboxes: Any,
        ranks: NDArray[Any],
        allowed: NDArray[Any],
        pairs: NDArray[Any],
        own_bin: int,
        outbox: int,
        events: int,
        doorbell: int,
        messenger: int,
        key: int,
        on_gpu: bool,
        timeout: float,
        /,
    ) -> Self: ...
    # The order, the bins' starts and the holes; a bad rank's row; or None for other arrays.
    def sort(self, ranks: Any, leaving_only: bool, /) -> tuple[Any, Any, Any, int] | int | None: ...
    # Returns new arrays, and where each bin's rows start. The rows sent are `order`, and those
    # received go to `places`; None is all in turn. Without a label, it declines unless the arrays
    # are plain.
    def transfer(
        self,
        router: Any,
        call: int,
        delivery: int,
        label: bytes | None,
        arrays: Any,
        order: NDArray[Any] | None,
        starts: NDArray[Any],
        places: NDArray[Any] | None,
        /,
    ) -> tuple[tuple[Any, ...], NDArray[Any]] | None: ...
    # It declines unless the arrays are plain, and either `checked` or contiguous and apart.
    def migrate(
        self,
        router: Any,
        arrays: Any,
        count: int,
        order: NDArray[Any],
        starts: NDArray[Any],
        holes: NDArray[Any],
        checked: bool,
        /,
    ) -> tuple[tuple[Any, ...], int] | None: ...
    def can_advance(self) -> bool: ...
    def awaited(self) -> list[int]: ...
    # The call, the delivery and the label of a bin's latest message.
    def head(self, bin: int, /) -> tuple[int, int, bytes]: ...

class CallsBase:
    closed_because: str | None
    caller: int
    _lost_peer: Any
    # Goes on with a wait that one slice did not end.
    _meet_slowly: Callable[[], None]
    def _use_mailboxes(
        self,
        mailboxes: Mailboxes,
        messenger: int,
        timeout: float,
        barrier: bytes,
        allreduce: bytes,
        /,
    ) -> None: ...
    # Each makes one round with the record `bare`, and returns the call's result if all the arrays
    # rode in it. If not it returns the merged record.
    def broadcast_by_post(self, bare: bytes, value: Any, root: Any, out: Any, /) -> Any: ...
    def alltoallv_by_post(self, bare: bytes, array: Any, counts: Any, /) -> Any: ...
    # `stacking` is a label and this rank's shape, if the layout has the parts one after another.
    def gather_by_post(
        self, bare: bytes, part: Any, stacking: tuple[int, tuple[int, ...]] | None, root: Any, /
    ) -> Any: ...

class TeamBase:
    _group_address: int
    def barrier(self) -> None: ...
    def allreduce(
        self,
        value: Any,
        op: Literal["sum", "min", "max", "prod", "and", "or", "xor", "mean"] = "sum",
        *,
        out: Any = None,
    ) -> Any: ...

class LinkLock:
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

# See engine/cluster/messenger.h. A ticket is 0 once the messenger has failed.
class MessengerBase:
    counters_address: int
    inline_words: int
    rounds: int
    _lost: int
    _stopped_by: str | None
    _kept: list[object]
    # `table` is the address of a Link, or 0 for one in Python. `steps` are DoublingSteps.
    def _open(
        self,
        table: int,
        max_message_bytes: int,
        rank: int,
        size: int,
        piece_bytes: int,
        doorbell: int,
        timeout: float,
        steps: bytes,
        /,
    ) -> None: ...
    # Has every native wait poll it, and perhaps the background thread.
    def _serve_peers(self, with_thread: bool, /) -> None: ...
    def _halt(self) -> None: ...
    def _close_step(self) -> bool: ...
    def _abandon(self) -> None: ...
    def _stop(self) -> bool: ...
    # An address of 0 detaches.
    def _attach(self, key: int, address: int, /) -> None: ...
    def forget_counter(self, address: int, /) -> None: ...
    # The fields of an Operation, and what keeps their memory. A long wait goes on in _await_ticket.
    def _perform(
        self,
        kind: int,
        rank: int,
        nbytes: int,
        here: tuple[int, Any, int],
        there: tuple[int, Any, int, bytes | None],
        expected: int,
        detail: int,
        slot: int,
        amount: int,
        done: int,
        owner: object,
        /,
    ) -> None: ...
    def send_control(self, rank: int, topic: int, number: int, data: bytes, /) -> int: ...
    # Its topic, number, sender and data.
    def _take_control(self) -> tuple[int, int, int, bytes] | None: ...
    # The ticket ends once the rank has applied all before it.
    def ask_for_report(self, rank: int, /) -> int: ...
    def has_reached(self, rank: int, ticket: int, stage: int, /) -> bool: ...
    # A long wait goes on in _await_flush.
    def flush(self, rank: int, /) -> None: ...
    def _unflushed(self, rank: int, /) -> int: ...
    def settle(self, rank: int, /) -> bool: ...
    def _poll_once(self) -> bool: ...
    # Returns the round's number.
    def begin_round(self) -> int: ...
    # A leader's part of it. A long wait goes on in _await_round.
    def combine(self, data: bytes, joins: bool, /) -> bytes: ...
    def _advance_round(self) -> bool: ...
    # For a link in Python: a rank and a message for it; that the oldest has left; and an arrival.
    def _take_outgoing(self) -> tuple[int, bytes] | None: ...
    def _note_sent(self, rank: int, /) -> None: ...
    def _deliver(self, message: memoryview, /) -> None: ...

class Buffers:
    # The table is a program's, and names buffer n by the address n + 1.
    def __new__(cls, table: NDArray[Any], count: int, /) -> Self: ...
    # Each is a contiguous array, a tuple that begins with an address and a form's code, or None.
    # The list is held until the next call or release().
    def point(self, buffers: list[Any], /) -> None: ...
    def release(self) -> None: ...

class FlagBase:
    _team_number: int
    _rank: int
    _table_address: int
    _first_rank: int
    _table_rows: int
    _counter_offset: int
    _default_timeout: float
    _adds_natively: bool
    _messenger_address: int
    def add(self, n: int = 1, *, rank: int, stream: Any = None) -> None: ...
    def wait(self, n: int, *, timeout: float | None = None, stream: Any = None) -> None: ...

class ScheduleBase:
    _program: Program | None
    _state: int
    _runs: int
    _default_timeout: float
    def run(self, *, timeout: float | None = None, stream: Any = None) -> None: ...
    def start(self, *, stream: Any = None) -> None: ...
    def wait(self, *, timeout: float | None = None, stream: Any = None) -> None: ...

class StorageBase:
    team_number: int
    rank: int
    mapped_address: int
    doorbell: int
    messenger_address: int
    key: int
    here: bool
    writable: bool
    closed: bool

class RegionBase:
    _storage: Any
    _element: Any
    _known_selection: Any
    _lacks_code: bool
    _checked: dict[Any, Any] | None
    _distinct: bool
    _sender: tuple[Any, Any]
    def __new__(
        cls, storage: StorageBase, element: Any, selection: Any, dense: bool, /
    ) -> Self: ...
    def __getitem__(self, index: Any, /) -> Self: ...
    def put(
        self,
        source: Any,
        *,
        flag: FlagBase | int | None = None,
        local_flag: FlagBase | int | None = None,
        stream: Any = None,
    ) -> None: ...
    def get(
        self,
        out: Any = None,
        *,
        flag: FlagBase | int | None = None,
        local_flag: FlagBase | int | None = None,
        stream: Any = None,
    ) -> Any: ...
    def accumulate(
        self,
        source: Any,
        op: Literal["sum", "min", "max", "prod", "and", "or", "xor"] = "sum",
        *,
        flag: FlagBase | int | None = None,
        local_flag: FlagBase | int | None = None,
        stream: Any = None,
        atomic: bool = True,
    ) -> None: ...
    def fetch_add(self, n: Any) -> Any: ...
    def swap(self, new: Any) -> Any: ...
    def compare_swap(self, expected: Any, new: Any) -> Any: ...
    def _set_strides(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, /
    ) -> None: ...
    # The arguments of its Selection.
    def _describe(self) -> tuple[Any, Any, int, Any, Any]: ...
    def _set_code(
        self, shape: tuple[int, ...] | None, code: NDArray[Any], low: int, high: int, grain: int, /
    ) -> None: ...
