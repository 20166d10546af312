"""Runs the plans of a team's immediate collectives, and keeps the latest for the next calls.

Plans name their buffers by number. Where the engine runs steps, a plan is compiled once, for a
class of lengths, and each call points it at its own arrays. Elsewhere each call lowers it afresh.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, cast

from rmacore._planners.collectives.copies import Parcel, add_pairwise
from rmacore._planners.collectives.steps import STAGING_BYTES, CollectivePlan
from rmacore._team.collectives import direct
from rmacore._team.collectives.elements import Buffer, Elements, as_local
from rmacore._team.collectives.wiring import Wiring, plan_run
from rmacore._team.group import Group, Member
from rmacore.api import Form, Local, Reduction, Scratch
from rmacore.toolkit._node.program import NativeRun
from rmacore.toolkit._shortcuts import is_extended, messenger_address, shortcut

# A plan may have two counters for every rank, so a large team keeps few.
_MOST_PLANS, _MOST_COUNTERS = 32, 8192
_LEAST_CLASS = 4 << 10
# Longer than any buffer. It stands for one until the program is pointed at it.
_ANY_LENGTH = Form.run(1 << 60)


class KeptPlan:
    """A plan that is wired to the peers', and can be run on any buffers that fit it."""

    def __init__(
        self, group: Group, call: str, wiring: Wiring, reductions: Sequence[Reduction]
    ) -> None:
        self._group, self._call, self._wiring, self._reductions = group, call, wiring, reductions
        self._runs = 0
        self.divisors: Buffer = None
        """A buffer that a mean keeps with its plan."""

    def run(self, buffers: list[Buffer]) -> None:
        steps = self._wiring.steps([*map(as_local, buffers)], self._reductions, self._runs)
        run = plan_run(self._group.transport, self._call, steps, self._reductions)
        self._runs += 1
        try:
            run.run(self._group.timeout)
        except BaseException:
            run.close(abandoned=True)
            raise
        run.close(abandoned=False)

    def close(self) -> None:
        self._wiring.release()


class _CompiledPlan(KeptPlan):
    """Its buffers may be shorter than planned."""

    def compile(self, count: int) -> None:
        numbered = [Local(_ANY_LENGTH, number + 1, None) for number in range(count)]
        steps = self._wiring.steps(numbered, self._reductions)
        self._run = cast(NativeRun, self._group.transport.plan_steps(self._call, steps))
        self._wiring.tune(self._run)
        self._buffers = self._run.numbered_buffers(count)

    def run(self, buffers: list[Buffer]) -> None:
        try:
            self._buffers.point(buffers)
            self._run.run(self._group.timeout)
        except BaseException:
            self._run.refer_to((self._buffers, buffers))
            self._run.close(abandoned=True)
            raise
        finally:
            self._buffers.release()


class Runner(Member):
    """Every rank asks for the same keys in the same order, so all keep and drop the same plans."""

    def __init__(self, group: Group, make_router: Callable[[], Any]) -> None:
        self.group = group
        self.router = functools.cache(make_router)
        """Collective the first time. A router to all ranks, for ``alltoallv`` on a link."""
        self.settled: dict[bytes, Any] = {}
        """Merged records of recent opening rounds, each with the statement that counted."""
        self._plans: OrderedDict[Hashable, KeptPlan] = OrderedDict()
        self._most_plans = max(min(_MOST_PLANS, _MOST_COUNTERS // (2 * group.size)), 1)
        self.mapped: bool | None = None
        """What ``is_mapped`` has found."""
        self.on_link = False
        """Whether it has found that the engine reaches all ranks, and not all by mapping."""
        self._reaches_processes = group.size <= direct.MOST_RANKS
        self._staging: Scratch | None = None
        self._enrol(group, "the plans of collectives")

    def is_mapped(self) -> bool:
        """Collective the first time. Whether every rank takes the ways of mapped memory.

        A rank that is traced does not, and then none may.
        """
        if self.mapped is None:
            transport = self.group.transport
            mapped = is_extended(transport) and shortcut(transport, "_own_mailboxes")
            marks = {"unmapped": not mapped, "slow": not (mapped or messenger_address(transport))}
            _, team = self.group.agree("planning", lambda own: own.marks.update(marks))
            self.mapped = not team.marks["unmapped"]
            self.on_link = not (self.mapped or team.marks["slow"])
        return self.mapped

    def copy_directly(
        self,
        longest: int,
        sends: Iterable[tuple[int, Buffer]],
        receives: Iterable[tuple[int, Buffer]],
        pushed: float = 0,
    ) -> bool:
        """Collective. Tries ``direct.copy``, if the team's ``longest`` message is long enough."""
        if longest < direct.LEAST_BYTES or not (self._reaches_processes and self.is_mapped()):
            return False
        outcome = direct.copy(self.group, dict(sends), dict(receives), pushed)
        self._reaches_processes = outcome != "refused"
        return outcome == "done"

    def length_class(self, nbytes: int, fineness: int = 0) -> int:
        """The length to plan for. There are ``2**fineness`` classes to each power of two."""
        if not (self.mapped or self.is_mapped() or self.on_link):
            return nbytes
        shift = max(nbytes - 1, _LEAST_CLASS - 1).bit_length() - 1 - fineness
        return max(-(-nbytes >> shift) << shift, _LEAST_CLASS)

    def find(self, key: Hashable) -> KeptPlan | None:
        if plan := self._plans.get(key):
            self._plans.move_to_end(key)
        return plan

    def keep(
        self,
        key: Hashable,
        call: str,
        write: Callable[[CollectivePlan], None],
        buffer_count: int,
        reductions: Sequence[Reduction] = (),
    ) -> KeptPlan:
        """Collective. The plan that ``write`` fills in, in place of the one longest unused."""
        if len(self._plans) == self._most_plans:
            self._plans.popitem(last=False)[1].close()
        kind = _CompiledPlan if self.is_mapped() or self.on_link else KeptPlan
        plan = self._plans[key] = kind(self._group, call, self._wired(call, write), reductions)
        if isinstance(plan, _CompiledPlan):
            plan.compile(buffer_count)
        return plan

    def swap_once(
        self,
        call: str,
        sends: Iterable[tuple[int, Elements]],
        receives: Iterable[tuple[int, Elements]],
    ) -> None:
        """Collective. The n-th array sent to a peer fills that peer's n-th from this rank."""
        group, buffers = self.group, list[Buffer]()

        def parcel(peer: int, array: Elements) -> Parcel:
            buffers.append(array)
            return Parcel(peer, len(buffers) - 1, array.nbytes)

        sides = [[parcel(*each) for each in side] for side in (sends, receives)]
        wiring = self._wired(call, lambda plan: add_pairwise(plan, group.rank, group.size, *sides))
        KeptPlan(group, call, wiring, ()).run(buffers)
        wiring.release()

    def _wired(self, call: str, write: Callable[[CollectivePlan], None]) -> Wiring:
        if self._staging is None:
            self._staging = self.group.transport.reserve(STAGING_BYTES)
        write(plan := CollectivePlan())
        return Wiring(self._group, call, plan, self._staging)

    def _shut(self, because: str) -> None:
        super()._shut(because)
        self._plans.clear()
        self.router.cache_clear()
        self._staging = None


def nodes_of(group: Group) -> Sequence[int]:
    """Each rank's node. A transport that does not say has one, as far as plans care."""
    nodes = getattr(group.transport, "nodes", None) if is_extended(group.transport) else None
    return nodes or [0] * group.size
