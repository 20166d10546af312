"""How soon ``wait_async`` resumes its task. Its peer is a pipe that wakes the same kind of loop.

The time runs from just before one rank signals until the other's task resumes. The notes are of
longer spells with nothing to do: the loop's load, and the longest delay after one.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.case import Case, Method

# Before each signal, so that the loop is asleep.
_PAUSE_SECONDS = 1e-3
_IDLE_SPELLS = 7


def cases(quick: bool) -> list[Case]:
    idle_seconds = 0.02 if quick else 1.0
    return [
        Case(
            name="latency/async",
            title="A flag that resumes an asyncio task that is asleep",
            rmacore=partial(_flag, idle_seconds),
            baseline=partial(_pipe, idle_seconds),
            must=1 / 1.5,
        )
    ]


def _flag(idle_seconds: float, team: Any, stack: ExitStack) -> dict[str, Method]:
    flag, loop = stack.enter_context(team.flag()), _loop(stack)
    signal = partial(flag.add, rank=1 - team.rank)
    return {"add and wait_async": _method(team, loop, signal, flag.wait_async, idle_seconds)}


def _pipe(idle_seconds: float, team: Any, stack: ExitStack) -> dict[str, Method]:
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
    return {"a pipe": _method(team, loop, partial(os.write, theirs, b"."), wait, idle_seconds)}


def _loop(stack: ExitStack) -> asyncio.AbstractEventLoop:
    return stack.enter_context(asyncio.Runner()).get_loop()


def _method(
    team: Any,
    loop: asyncio.AbstractEventLoop,
    signal: Callable[[], object],
    wait: Callable[[int], Awaitable[None]],
    idle_seconds: float,
) -> Method:
    """``signal`` raises the other rank's count by 1, and ``wait`` awaits this rank's."""
    count, stamps = 0, list[float]()

    async def resume(times: int) -> None:
        nonlocal count
        for _ in range(times):
            await wait(count := count + 1)
            stamps.append(time.monotonic())

    def run(times: int, pause: float = _PAUSE_SECONDS) -> None:
        stamps.clear()
        if team.rank == 0:
            loop.run_until_complete(resume(times))
            return
        for _ in range(times):
            time.sleep(pause)
            stamps.append(time.monotonic())
            signal()
        team.flush()

    def delays() -> list[float]:
        return [end - start for end, start in zip(*team.allgather(stamps), strict=True)]

    team.barrier()
    began, used = time.monotonic(), time.process_time()
    run(_IDLE_SPELLS, idle_seconds / _IDLE_SPELLS)
    load = (time.process_time() - used) / (time.monotonic() - began)
    notes = {"idle, share of a core": round(load, 3), "longest us": round(1e6 * max(delays()))}
    return Method(
        run, stamps.clear, lambda: delays()[0] > 0, notes=notes, own_seconds=lambda: sum(delays())
    )
