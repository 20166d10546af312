"""Copies long, contiguous messages straight between the processes of a node.

That takes one copy where staging takes two, and both ends can share it. The system may forbid it
(Yama, seccomp), so the caller has another way.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal

import numpy as np

from rmacore._native import core
from rmacore._team.collectives.elements import Buffer, as_local
from rmacore._team.group import Group
from rmacore.api import Local

LEAST_BYTES = 1 << 20
"""Shorter messages do not repay three more rounds."""
MOST_RANKS = 64
"""Every rank learns the addresses of every pair."""

# A copy stops this often, for Ctrl-C.
_TURN_BYTES = 32 << 20
_PAGE = 4096
# Reading it back shows that a process id means the peer, and not a stranger in another container.
_TOKEN = np.frombuffer(os.urandom(8), np.int64)
# The words that a rank publishes. For each peer, the address of a source and of a target follow.
_CONTIGUOUS, _ALLOWED, _PROCESS, _TOKEN_ADDRESS, _TOKEN_VALUE, _ADDRESSES = range(6)

# The targets of calls that were cut short. A peer may still write them, so they are never freed.
_left_behind: list[object] = []

Outcome = Literal["done", "unsuitable", "refused"]


def copy(
    group: Group, sends: Mapping[int, Buffer], receives: Mapping[int, Buffer], pushed: float
) -> Outcome:
    """Collective, with the same outcome on all ranks. Unless "done", targets may be half written.

    Senders write the last share ``pushed`` of each message, and receivers read the rest.
    """
    sources, targets = (_filled(side) for side in (sends, receives))
    sides = [*sources.values(), *targets.values()]
    own = [
        all(side.form.is_run for side in sides),
        getattr(group.transport, "reads_processes", False),
    ]
    own += [os.getpid(), core.address_of(_TOKEN), int(_TOKEN[0]), *[0] * 2 * group.size]
    for column, by_peer in enumerate([sources, targets]):
        for peer, side in by_peer.items():
            own[_ADDRESSES + 2 * peer + column] = _start(side)
    allgather = group.transport.allgather
    try:
        everyone = [memoryview(data).cast("q") for data in allgather(np.array(own).tobytes())]
        if not all(words[_ALLOWED] for words in everyone):
            return "refused"
        if not all(words[_CONTIGUOUS] for words in everyone):
            return "unsuitable"
        copied = _copy_shares(group, everyone, sources, targets, pushed)
        if not all(allgather(b"." * copied)):
            return "refused"
        # A sender that was interrupted may have changed its array, and does not come here.
        allgather(b"")
    except BaseException:
        if pushed:
            _left_behind.append(targets)
        raise
    return "done"


def _filled(buffers: Mapping[int, Buffer]) -> dict[int, Local]:
    sides = {peer: as_local(buffer) for peer, buffer in buffers.items()}
    return {peer: side for peer, side in sides.items() if side and side.nbytes}


def _start(side: Local) -> int:
    return side.address + side.form.offset


def _copy_shares(
    group: Group,
    everyone: list[memoryview],
    sources: Mapping[int, Local],
    targets: Mapping[int, Local],
    pushed: float,
) -> bool:
    rank, copied = group.rank, True
    # Starting after this rank spreads the load over the peers.
    for peer in ((rank + distance) % group.size for distance in range(1, group.size)):
        words = everyone[peer]
        their_source, their_target = words[_ADDRESSES + 2 * rank :][:2]
        if side := sources.get(peer):
            read = _bytes_read(their_target, _start(side), side.nbytes, pushed)
            copied &= _copy(words, their_target, _start(side), range(read, side.nbytes), True)
        if side := targets.get(peer):
            read = _bytes_read(_start(side), their_source, side.nbytes, pushed)
            copied &= _copy(words, _start(side), their_source, range(read), False)
    if rank in targets:
        source, target = sources[rank], targets[rank]
        if _crawls(_start(target), _start(source)):
            group.transport.copy(source, target)
        else:
            # The C library's copy does not read the target first, and leaves it in the cache.
            into, out_of = (core.view(_start(side), side.nbytes) for side in (target, source))
            np.copyto(np.asarray(into), np.asarray(out_of))
    return copied


def _crawls(target: int, source: int) -> bool:
    """Whether the system's copies may be many times slower: see _native/engine/long_runs.c."""
    return 0 < (target - source) % _PAGE < 32


def _bytes_read(target: int, source: int, nbytes: int, pushed: float) -> int:
    # Only a read has a way round that.
    return nbytes if _crawls(target, source) else nbytes - int(nbytes * pushed)


def _copy(words: memoryview, target: int, source: int, span: range, writes: bool) -> bool:
    process = words[_PROCESS]
    for start in span[::_TURN_BYTES]:
        nbytes = min(_TURN_BYTES, span.stop - start)
        if core.read_word_of(process, words[_TOKEN_ADDRESS]) != words[_TOKEN_VALUE] % 2**64:
            return False
        if not core.copy_with_process(process, target + start, source + start, nbytes, writes):
            return False
    return True
