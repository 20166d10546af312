"""The memory that a node's ranks share for control: doorbells, mailboxes, and who is alive."""

import contextlib
import fcntl
import os
import struct
import time

from rmacore._native import core
from rmacore.api import PeerError
from rmacore.toolkit._node.tree import SocketTree

# Two cache lines, since processors fetch them in pairs.
_STRIDE = 128
_CULPRIT, _RANKS = 0, _STRIDE
# Within a rank's stride, after its doorbell.
_STATE, _PROCESS = 64, 72
_ACTIVE, _CLOSED, _ABANDONED = range(3)
# No power of two, or the heads of all boxes would compete for one cache set.
_MAILBOX = (256 << 10) + _STRIDE
# After the head of a Mailbox in _native/engine/mailboxes.h.
MAILBOX_ROOM = _MAILBOX - 16
_CHECK_SECONDS = 0.1
_FLOCK = struct.Struct("hhqqi4x")


class Board:
    """Each rank holds a record lock on its byte of the board. The kernel drops that when the
    process ends, and a forked child does not inherit it, so a missing lock means a death."""

    def __init__(self, name: str, rank: int, size: int, timeout: float) -> None:
        self._rank = rank
        self._size = size
        self._next_check = 0.0
        mailboxes = _RANKS + size * _STRIDE
        nbytes = mailboxes + 2 * size * _MAILBOX
        with contextlib.ExitStack() as self._resources:
            self.tree = self._resources.enter_context(SocketTree(name, rank, size, timeout))
            self._join(nbytes, timeout)
            self._resources = self._resources.pop_all()
        boxes, bells = self.memory.address + mailboxes, self.doorbell(0)
        self.mailboxes = core.Mailboxes(self.memory, rank, size, boxes, _MAILBOX, bells, _STRIDE)

    def doorbell(self, rank: int) -> int:
        return self.memory.address + _RANKS + rank * _STRIDE

    def check(self, now: bool = False) -> None:
        """Raises ``PeerError`` for the first rank that died or abandoned the team."""
        culprit = self.memory.address + _CULPRIT
        if not core.load(culprit) and (now or time.monotonic() >= self._next_check):
            self._next_check = time.monotonic() + _CHECK_SECONDS
            dead = next((peer for peer in range(self._size) if self._is_dead(peer)), None)
            if dead is not None:
                core.atomic(culprit, 8, "cas", dead + 1, 0)
        if (peer := core.load(culprit) - 1) >= 0:
            how = "abandoned the team" if self._read(peer, _STATE) == _ABANDONED else "died"
            raise PeerError(f"rank {peer} {how}", peer)

    def close(self, abandoned: bool) -> None:
        self._write(_STATE, _ABANDONED if abandoned else _CLOSED)
        if abandoned:
            core.atomic(self.memory.address + _CULPRIT, 8, "cas", self._rank + 1, 0)
            core.ring(self.doorbell(0), self._size, _STRIDE)
        self._resources.close()

    def _join(self, nbytes: int, timeout: float) -> None:
        made = None if self._rank else core.create_memory(nbytes)
        descriptor = self.tree.broadcast(made, timeout)
        if descriptor is None:
            raise MemoryError("a rank has too many open files to receive shared memory")
        self._descriptor = descriptor
        self._resources.callback(os.close, descriptor)
        self.memory = core.Mapping(descriptor, nbytes)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._rank)
        self._write(_PROCESS, this_process())
        # Nobody may look for a lock before all are taken; until then the sockets show a death.
        self.tree.barrier(timeout)

    def _is_dead(self, peer: int) -> bool:
        # A process cannot see its own locks.
        if self._read(peer, _PROCESS) == self._read(self._rank, _PROCESS):
            return False
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, peer, 1, 0)
        try:
            answer = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_GETLK, question))
        except OSError:
            return False  # Another thread has closed the board.
        gone = answer[0] == fcntl.F_UNLCK and self._read(self._rank, _STATE) < _CLOSED
        return bool(gone and self._read(peer, _STATE) < _CLOSED)

    def _read(self, rank: int, field: int) -> int:
        return core.load(self.doorbell(rank) + field)

    def _write(self, field: int, value: int) -> None:
        core.atomic(self.doorbell(self._rank) + field, 8, "swap", value)


# Process ids alone can repeat between containers.
_THIS_PROCESS = int.from_bytes(os.urandom(7))


def this_process() -> int:
    """A number that no other process of a job has."""
    return _THIS_PROCESS ^ os.getpid()
