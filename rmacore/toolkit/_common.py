"""Small helpers of the toolkit that this distribution's backends use too. None is public."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from rmacore import api
from rmacore.api import Await, Copy, Form, Leg, Put, Remote, Repeat, Segment, Signal, Step
from rmacore.toolkit._memory import local_bytes


def unrolled(steps: Iterable[Step]) -> Iterator[Await | Signal | Put | Copy]:
    """The steps, with each ``Repeat`` written out."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from step.unrolled()
        elif isinstance(step, Await | Signal | Put | Copy):
            yield step
        else:
            raise TypeError(f"{step!r} is no step of a schedule")


def by_peer(legs: Iterable[Leg]) -> dict[int, list[Leg]]:
    """Each peer's legs in their order."""
    grouped = defaultdict(list)
    for leg in legs:
        grouped[leg.peer].append(leg)
    return dict(grouped)


class BytesByTransfer(api.Operations):
    """``put_bytes`` and ``get_bytes``, for a transport that has its own ``put`` and ``get``."""

    def put_bytes(self, segment: Segment, rank: int, offset: int, data: memoryview) -> None:
        target = Remote(Form.run(data.nbytes, offset), segment, rank)
        self.put(local_bytes(data), target, None, None)

    def get_bytes(self, segment: Segment, rank: int, offset: int, out: memoryview) -> None:
        source = Remote(Form.run(out.nbytes, offset), segment, rank)
        self.get(source, local_bytes(out), None, None)


def swap_by_comparing(compare_swap: Callable[[int], int]) -> int:
    """A swap that is atomic with ``compare_swap``, which takes a guess and gives what it saw."""
    guess = 0
    while (seen := compare_swap(guess)) != guess:
        guess = seen
    return seen


class Refusal(Exception):
    """Marks the error of a call that a backend turned down before it had done any of it."""
