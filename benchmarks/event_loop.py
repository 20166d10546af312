"""How soon ``wait_async`` resumes its task. Its peer is a pipe that wakes the same kind of loop.

The time is half of a round trip between two event loops. The notes have what that cannot show: the
delay from a flag's rise to the task's resuming in a loop that was asleep, and an idle loop's load.
"""

from __future__ import annotations

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.case import Case, Method

_PAUSE_SECONDS = 0.013


def cases(quick: bool) -> list[Case]:
    wakings = 2 if quick else 40
    return [
        Case(
            name="latency/async",
            title="A flag that resumes an asyncio task, one way",
            rmacore=partial(_flag, wakings),
            baseline=partial(_pipe, wakings),
            must=1 / 1.5,
        )
    ]


def _flag(wakings: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    flag, loop = stack.enter_context(team.flag()), _loop(stack)
    signal = partial(flag.add, rank=1 - team.rank)
    return {"add and wait_async": _method(team, loop, signal, flag.wait_async, wakings)}


def _pipe(wakings: int, team: Any, stack: ExitStack) -> dict[str, Method]:
    reader, writer = os.pipe()
    theirs = os.open(team.allgather(f"/proc/{os.getpid()}/fd/{writer}")[1 - team.rank], os.O_WRONLY)
    for descriptor in reader, writer, theirs:
        stack.callback(os.close, descriptor)
    loop, count = _loop(stack), 0
    pending: list[asyncio.Future[None]] = []

    def on_readable() -> None:
        nonlocal count
        count += len(os.read(reader, 64))
        if pending:
            pending.pop().set_result(None)

    async def wait(n: int) -> None:
        while count < n:
            pending.append(loop.create_future())
            await pending[0]

    loop.add_reader(reader, on_readable)
    return {"a pipe": _method(team, loop, partial(os.write, theirs, b"."), wait, wakings)}


def _loop(stack: ExitStack) -> asyncio.AbstractEventLoop:
    return stack.enter_context(asyncio.Runner()).get_loop()


def _method(
    team: Any,
    loop: asyncio.AbstractEventLoop,
    signal: Callable[[], object],
    wait: Callable[[int], Awaitable[None]],
    wakings: int,
) -> Method:
    """``signal`` raises the other rank's count by 1, and ``wait`` awaits this rank's."""
    reached = before = 0

    async def trips(times: int) -> None:
        nonlocal reached
        for trip in range(times):
            # A rank signals only once its own wait is pending, so that every wait needs a waking.
            if team.rank == 0 or trip:
                loop.call_soon(signal)
            await wait(reached := reached + 1)
        if team.rank == 1:
            signal()

    async def wake_from_sleep() -> list[float]:
        """On rank 1 when it signalled, and on rank 0 when its task resumed."""
        nonlocal reached
        times = []
        for _ in range(wakings):
            if team.rank == 0:
                await wait(reached := reached + 1)
                times.append(time.monotonic())
            else:
                time.sleep(_PAUSE_SECONDS)
                times.append(time.monotonic())
                signal()
                team.flush()
        return times

    def reset() -> None:
        nonlocal before
        before = reached

    team.barrier()
    began, used = time.monotonic(), time.process_time()
    times = loop.run_until_complete(wake_from_sleep())
    load = (time.process_time() - used) / (time.monotonic() - began)
    delays = [1e6 * (end - start) for end, start in zip(*team.allgather(times), strict=True)]
    notes = {
        "from sleep, median us": round(statistics.median(delays)),
        "longest us": round(max(delays)),
        "share of a core meanwhile": round(load, 3),
    }
    return Method(
        lambda times: loop.run_until_complete(trips(times)),
        reset,
        lambda: reached == before + 1,
        2,
        notes,
    )
