"""Plans an exchange so that all of a round's puts are one launch.

A receiver says that it is ready, the sender copies and says that the data has arrived. What cannot
go straight into a window goes into the receiver's staging, in as many such rounds as it takes.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rmacore import api
from rmacore.toolkit._common import by_peer
from rmacore.toolkit._memory import round_up
from rmacore_device._blocking import Calls
from rmacore_device._phases import Count, Phase
from rmacore_device._rank import RankContext
from rmacore_device._runs import DeviceRun
from rmacore_device._segments import Together
from rmacore_device._tiling import WIDEST
from rmacore_device._transfers import GpuTransfer

STAGING_BYTES = 4 << 20
"""What a receiver may hold for one sender, unless that would take too many rounds."""
# A round is six launches, and CUDA's launch queue is short.
_MOST_ROUNDS = 8


class PeerSetup(NamedTuple):
    """What a rank tells each peer: its two counters, and how it takes that peer's legs."""

    ready: api.Counter
    arrived: api.Counter
    staged: list[bool]
    offset: int


def plan(
    transport: api.Transport,
    rank: RankContext,
    calls: Calls,
    together: Together,
    exchange: api.Exchange,
) -> DeviceRun:
    """Collective. If it fails, it does so on every rank."""
    sends, receives = by_peer(exchange.sends), by_peer(exchange.receives)
    sends.pop(rank.number, None)
    receives.pop(rank.number, None)
    scratch = transport.reserve(sum(map(_staging_needed, receives.values())))
    counters: list[api.Counter] = []
    runs: list[DeviceRun] = []

    def give_back() -> None:
        for counter in counters:
            transport.free_counter(counter)
        transport.release(scratch)

    def route(peer: int) -> str:
        staged = any(peer in setup and any(setup[peer].staged) for setup in (ours, theirs))
        return transport.route(peer) + (", through staging" if staged else "")

    def build() -> None:
        phases = _phases_of(rank, exchange, scratch.segment, ours, theirs)
        runs.append(DeviceRun(rank, calls, exchange.name, phases, route))

    try:
        together(lambda: counters.extend(rank.counters.new() for _ in range(2)))
        ours = _setups(sends, receives, scratch, counters)
        mail = transport.exchange({peer: pickle.dumps(setup) for peer, setup in ours.items()})
        theirs = {peer: pickle.loads(data) for peer, data in mail.items()}
        together(build)
    except BaseException:
        for run in runs:
            run.close(abandoned=True)
        give_back()
        raise
    run = runs.pop()
    run.scratch_bytes += scratch.nbytes
    run.cleanup = give_back
    return run


def _is_staged(receive: api.Leg) -> bool:
    # Stage reductions too, so that the receiver applies them in the same order on every run.
    return not receive.exposed or receive.reduction is not None


def _staging_needed(receives: Sequence[api.Leg]) -> int:
    """For the legs from one sender."""
    return _staging_for([leg for leg in receives if _is_staged(leg)])


def _staging_for(legs: Sequence[api.Leg]) -> int:
    """The sender and the receiver of these staged legs find the same."""
    nbytes = sum(round_up(leg.here.nbytes, WIDEST) for leg in legs)
    return min(nbytes, max(STAGING_BYTES, round_up(-(-nbytes // _MOST_ROUNDS), WIDEST)))


def _setups(
    sends: dict[int, list[api.Leg]],
    receives: dict[int, list[api.Leg]],
    scratch: api.Scratch,
    counters: Sequence[api.Counter],
) -> dict[int, PeerSetup]:
    """This rank's setup for each of its peers."""
    setup = {}
    offset = scratch.offset
    for peer in sorted({*sends, *receives}):
        legs = receives.get(peer, [])
        setup[peer] = PeerSetup(counters[0], counters[1], [_is_staged(leg) for leg in legs], offset)
        offset += _staging_needed(legs)
    return setup


def _phases_of(
    rank: RankContext,
    exchange: api.Exchange,
    staging: api.Segment,
    ours: dict[int, PeerSetup],
    theirs: dict[int, PeerSetup],
) -> list[Phase]:
    """This rank's part, once it has exchanged setups with its peers."""
    me, counters = rank.number, rank.counters
    sends, receives = by_peer(exchange.sends), by_peer(exchange.receives)
    own = zip(sends.pop(me, []), receives.pop(me, []), strict=True)
    # Phase 2k + 1 sends round k, and phase 2k + 2 takes it in.
    phases: defaultdict[int, Phase] = defaultdict(Phase)
    work: defaultdict[int, list[GpuTransfer]] = defaultdict(list)
    work[1] = [GpuTransfer(send.here, receive.here, receive.reduction) for send, receive in own]

    def in_staging(owner: int, offset: int, nbytes: int) -> api.Local:
        return rank.segments.local(api.Remote(api.Form.run(nbytes, offset), staging, owner))

    for peer, legs in sorted(sends.items()):
        setup = theirs[peer]
        for leg, staged in zip(legs, setup.staged, strict=True):
            if not staged:
                assert leg.there
                work[1].append(GpuTransfer(leg.here, rank.segments.local(leg.there)))
        rounds = _rounds([leg for leg, staged in zip(legs, setup.staged, strict=True) if staged])
        for turn, cuts in enumerate(rounds):
            ready = counters.word(ours[peer].ready, peer)
            phases[2 * turn + 1].waits.append(Count(ready, 1, turn + 1, len(rounds), peer))
            work[2 * turn + 1] += [
                GpuTransfer(leg.here, in_staging(peer, setup.offset + offset, leg.here.nbytes))
                for leg, offset in cuts
            ]
            phases[2 * turn + 1].signals.append(counters.signal_address(setup.arrived))
    for peer, legs in sorted(receives.items()):
        setup = ours[peer]
        rounds = _rounds([leg for leg in legs if _is_staged(leg)])
        for turn, cuts in enumerate(rounds):
            phases[2 * turn].signals.append(counters.signal_address(theirs[peer].ready))
            arrived = counters.word(setup.arrived, peer)
            phases[2 * turn + 2].waits.append(Count(arrived, 1, turn + 1, len(rounds), peer))
            work[2 * turn + 2] += [
                GpuTransfer(
                    in_staging(me, setup.offset + offset, leg.here.nbytes), leg.here, leg.reduction
                )
                for leg, offset in cuts
            ]
    for number, transfers in work.items():
        phases[number].add(transfers)
    return [phases[number] for number in sorted(phases)]


def _rounds(legs: Sequence[api.Leg]) -> list[list[tuple[api.Leg, int]]]:
    """Staged legs, cut to fit, with their offsets in the staging. There is at least one round."""
    rounds: list[list[tuple[api.Leg, int]]] = [[]]
    used, room = 0, _staging_for(legs)
    for leg in legs:
        done = 0
        while done < leg.here.nbytes:
            if used == room:
                rounds.append([])
                used = 0
            nbytes = min(leg.here.nbytes - done, room - used)
            rounds[-1].append((leg._replace(here=leg.here.cut(done, nbytes)), used))
            done += nbytes
            used += round_up(nbytes, WIDEST)
    return rounds
