"""Plans an exchange so that all of a round's puts are one launch.

A receiver says that it is ready, the sender copies and says that the data has arrived. What cannot
go straight into a window goes into the receiver's staging, in as many such rounds as it takes.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rmacore import api
from rmacore_device._blocking import Calls
from rmacore_device._heap import rounded
from rmacore_device._phases import Count, Phase
from rmacore_device._rank import Rank
from rmacore_device._runs import DeviceRun
from rmacore_device._segments import Together
from rmacore_device._tiling import WIDEST
from rmacore_device._transfers import Transfer

STAGING_BYTES = 4 << 20
"""The most that a receiver holds for one sender."""


class Terms(NamedTuple):
    """What a rank tells each peer: its two counters, and how it takes that peer's legs."""

    ready: api.Counter
    arrived: api.Counter
    staged: list[bool]
    offset: int


def plan(
    transport: api.Transport, rank: Rank, calls: Calls, together: Together, exchange: api.Exchange
) -> DeviceRun:
    """Collective. If it fails, it does so on every rank."""
    sends, receives = _by_peer(exchange.sends), _by_peer(exchange.receives)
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
        staged = any(peer in terms and any(terms[peer].staged) for terms in (ours, theirs))
        return transport.route(peer) + (", through staging" if staged else "")

    def build() -> None:
        phases = _phases_of(rank, exchange, scratch.segment, ours, theirs)
        runs.append(DeviceRun(rank, calls, exchange.name, phases, route))

    try:
        together(lambda: counters.extend(rank.counters.new() for _ in range(2)))
        ours = _offer(sends, receives, scratch, counters)
        mail = transport.exchange({peer: pickle.dumps(terms) for peer, terms in ours.items()})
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


def _by_peer(legs: Iterable[api.Leg]) -> dict[int, list[api.Leg]]:
    grouped = defaultdict(list)
    for leg in legs:
        grouped[leg.peer].append(leg)
    return dict(sorted(grouped.items()))


def _is_staged(receive: api.Leg) -> bool:
    # A receiver does its own sums, so that they come in the same order on every run.
    return not receive.exposed or receive.reduction is not None


def _staging_needed(receives: Sequence[api.Leg]) -> int:
    """For the legs from one sender."""
    nbytes = sum(rounded(leg.here.nbytes, WIDEST) for leg in receives if _is_staged(leg))
    return min(nbytes, STAGING_BYTES)


def _offer(
    sends: dict[int, list[api.Leg]],
    receives: dict[int, list[api.Leg]],
    scratch: api.Scratch,
    counters: Sequence[api.Counter],
) -> dict[int, Terms]:
    """This rank's terms for each of its peers."""
    terms = {}
    offset = scratch.offset
    for peer in sorted({*sends, *receives}):
        legs = receives.get(peer, [])
        terms[peer] = Terms(counters[0], counters[1], [_is_staged(leg) for leg in legs], offset)
        offset += _staging_needed(legs)
    return terms


def _phases_of(
    rank: Rank,
    exchange: api.Exchange,
    staging: api.Segment,
    ours: dict[int, Terms],
    theirs: dict[int, Terms],
) -> list[Phase]:
    """This rank's part, once it and its peers have stated their terms."""
    me, counters = rank.number, rank.counters
    sends, receives = _by_peer(exchange.sends), _by_peer(exchange.receives)
    own = zip(sends.pop(me, []), receives.pop(me, []), strict=True)
    # Phase 2k + 1 sends round k, and phase 2k + 2 takes it in.
    phases: defaultdict[int, Phase] = defaultdict(Phase)
    work: defaultdict[int, list[Transfer]] = defaultdict(list)
    work[1] = [Transfer(send.here, receive.here, receive.reduction) for send, receive in own]

    def in_staging(owner: int, offset: int, nbytes: int) -> api.Local:
        return rank.segments.local(api.Remote(api.Form.run(nbytes, offset), staging, owner))

    for peer, legs in sends.items():
        terms = theirs[peer]
        for leg, staged in zip(legs, terms.staged, strict=True):
            if not staged:
                assert leg.there
                work[1].append(Transfer(leg.here, rank.segments.local(leg.there)))
        rounds = _rounds([leg for leg, staged in zip(legs, terms.staged, strict=True) if staged])
        for turn, cuts in enumerate(rounds):
            ready = counters.word(ours[peer].ready, peer)
            phases[2 * turn + 1].waits.append(Count(ready, 1, turn + 1, len(rounds), peer))
            work[2 * turn + 1] += [
                Transfer(leg.here, in_staging(peer, terms.offset + offset, leg.here.nbytes))
                for leg, offset in cuts
            ]
            phases[2 * turn + 1].signals.append(counters.signal_address(terms.arrived))
    for peer, legs in receives.items():
        terms = ours[peer]
        rounds = _rounds([leg for leg in legs if _is_staged(leg)])
        for turn, cuts in enumerate(rounds):
            phases[2 * turn].signals.append(counters.signal_address(theirs[peer].ready))
            arrived = counters.word(terms.arrived, peer)
            phases[2 * turn + 2].waits.append(Count(arrived, 1, turn + 1, len(rounds), peer))
            work[2 * turn + 2] += [
                Transfer(
                    in_staging(me, terms.offset + offset, leg.here.nbytes), leg.here, leg.reduction
                )
                for leg, offset in cuts
            ]
    for number, transfers in work.items():
        phases[number].add(transfers)
    return [phases[number] for number in sorted(phases)]


def _rounds(legs: Sequence[api.Leg]) -> list[list[tuple[api.Leg, int]]]:
    """Staged legs, cut to fit, with their offsets in the staging. There is at least one round."""
    rounds: list[list[tuple[api.Leg, int]]] = [[]]
    used = 0
    for leg in legs:
        done = 0
        while done < leg.here.nbytes:
            if used == STAGING_BYTES:
                rounds.append([])
                used = 0
            nbytes = min(leg.here.nbytes - done, STAGING_BYTES - used)
            rounds[-1].append((leg._replace(here=leg.here.cut(done, nbytes)), used))
            done += nbytes
            used += rounded(nbytes, WIDEST)
    return rounds
