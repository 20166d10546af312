"""An exception at any point of a blocking call leaves its object right, or refusing further use.

``RMACORE_BACKEND`` chooses the backend. The exception is raised where Python may run a signal
handler: as a function begins, and as one that is written in C returns.
"""

import contextlib
import os
import random
import signal
import sys
import time
from fractions import Fraction

import numpy as np
import pytest

import rmacore as rma

BACKEND = os.environ.get("RMACORE_BACKEND", "shm")
TRIALS = 200 if os.environ.get("RMACORE_FULL") else 12


class Injected(ValueError):
    """Like an error in an argument, which would leave a team usable."""


class Interrupt(BaseException):
    """Like Ctrl-C."""


class InjectedMemoryError(Injected, MemoryError):
    """Like an error that a backend raises on every rank."""


class InjectedRmaError(Injected, rma.RmaError):
    """Likewise."""


ERRORS = Injected, Interrupt, InjectedRmaError


def ring(team):
    return rma.Block((team.size,), (team.size,))


# Each makes what it needs, and returns a step that says whether its result is right.


def allreduce(team):
    return lambda i: team.allreduce(100.0 * i) == 200 * i


def allreduce_of_fractions(team):
    return lambda i: team.allreduce(Fraction(i, 2)) == i


def large_allreduce(team):
    return lambda i: np.all(team.allreduce(np.full(20_000, i)) == 2 * i)


def barrier(team):
    window = team.window(3, "i8")

    def step(i):
        window.at(1 - team.rank)[i].put(i + 1)
        team.barrier()
        return window.local[i] == i + 1

    return step


def allgather(team):
    return lambda i: team.allgather(i) == [i, i]


def exchange(team):
    return lambda i: team.exchange({1 - team.rank: i}) == {1 - team.rank: i}


def window(team):
    return lambda i: team.window(i + 1, "f8").at(1 - team.rank).shape == (i + 1,)


def flag(team):
    return lambda i: team.flag().value == 0


def close(team):
    windows = [team.window(1, "f8") for _ in range(3)]
    return lambda i: windows[i].close() is None


def plan_halo(team):
    array = np.zeros(3)
    return lambda i: (
        "sends 16 bytes" in rma.plan_halo(team, array, ring(team), periodic=True).explain()
    )


def schedule(team):
    array = np.zeros((3, 3000))
    plan = rma.plan_halo(team, array, ring(team), periodic=True)

    def step(i):
        array[1] = i + 1
        plan.run(timeout=30)  # With no argument it has no such point.
        return np.all(array == i + 1)

    return step


def start_and_wait(team):
    array = np.zeros(3)
    plan = rma.plan_halo(team, array, ring(team), periodic=True)

    def step(i):
        array[1] = i + 1
        plan.start(stream=None)
        plan.wait(timeout=30)
        return np.all(array == i + 1)

    return step


def put_get_and_wait(team):
    window, flags = team.window((3, 2000), "i8"), [team.flag() for _ in range(3)]

    def step(i):
        region = window.at(1 - team.rank)[i]
        region.put(np.full(2000, i + 1), flag=flags[i])
        team.flush()
        flags[i].wait(1)
        rma.wait_all([(flags[i], 1)])
        return np.all(window.local[i] == i + 1) and np.all(region.get() == i + 1)

    return step


def small_put_and_atomics(team):
    window, flags = team.window((3, 2), "u8"), [team.flag() for _ in range(3)]
    regions = [window.at(1 - team.rank)[i, :1] for i in range(3)]

    def step(i):
        for _ in range(3):
            regions[i].put(np.array([i + 1], "u8"), flag=flags[i])
        flags[i].wait(3)
        word = window.at(1 - team.rank)[i, 1]
        old = word.compare_swap(0, 7)
        window.at(team.rank)[i, 1].wait_value(7)
        return window.local[i, 0] == i + 1 and old in (0, 7)

    return step


def stream(team):
    window, queue = team.window(3, "i8"), team.stream()

    def step(i):
        window.at(team.rank)[i : i + 1].put(np.array([i + 1]), stream=queue)
        queue.synchronize()
        return window.local[i] == i + 1

    return step


def broadcast(team):
    return lambda i: np.all(team.broadcast(np.full(20_000, i + team.rank), root=1) == i + 1)


def alltoallv(team):
    return lambda i: team.alltoallv(np.full(2, i), [1, 1])[0].tolist() == [i, i]


def router(team):
    made = team.router()
    return lambda i: made.send(np.full(5, i), [1 - team.rank] * 5).arrays.tolist() == [i] * 5


CALLS = [
    *(allreduce, large_allreduce, barrier, allgather, exchange, window, flag, close, plan_halo),
    *(allreduce_of_fractions, broadcast, alltoallv),
    *(schedule, start_and_wait, put_get_and_wait, small_put_and_atomics, stream, router),
]
if BACKEND == "mpi:rma":
    # A peer that is making or freeing an MPI window is in a blocking call of MPI's: see its page.
    CALLS = [make for make in CALLS if make not in (window, close)]
# Steps call these after their collective call, which must not be made again if one of them fails.
AFTERWARDS = {"at", "local", "shape", "value", "explain", "arrays"}


class Injector:
    """Raises ``error`` at the point numbered ``point``, and counts the points."""

    def __init__(self, point=-1, error=None):
        self.point, self.error, self.count = point, error, 0

    def __call__(self, frame, event, argument):
        if event not in ("call", "c_return"):
            return
        while frame.f_back and frame.f_back.f_code.co_filename != __file__:
            if frame.f_code.co_name in (
                "__del__",
                "remove",
                "_remove",
            ):  # Python would ignore it there.
                return
            frame = frame.f_back
        if (
            frame.f_globals["__name__"].startswith("rmacore")
            and frame.f_code.co_name not in AFTERWARDS
        ):
            self.count += 1
            if self.count - 1 == self.point:
                raise self.error


def trial(parent, make, injector):
    """Whether every step was done. Rank 0 is interrupted in the second, and tries it again."""
    try:
        with parent.split(0) as team:
            step, done, is_retrying = make(team), 0, False
            while done < 3:
                try:
                    sys.setprofile(injector if (team.rank, done) == (0, 1) else None)
                    is_right = step(done)
                except (Injected, Interrupt):
                    if is_retrying:
                        raise  # What an RmaError has broken goes on raising that.
                    is_retrying = True
                    continue
                finally:
                    sys.setprofile(None)
                assert is_right, f"{make.__name__} is wrong after point {injector.point}"
                done += 1
    except rma.RmaError as error:
        assert not isinstance(error, rma.WaitTimeout), f"{make.__name__}, point {injector.point}"
        return False
    return True


@pytest.mark.parametrize("seed", [int(os.environ.get("RMACORE_STRESS_SEED", 0))])
def test_an_exception_anywhere_leaves_things_right_or_refusing(seed):
    def main(parent):
        rng, outcomes = random.Random(seed), set()
        for make in CALLS:
            counter = Injector()
            assert trial(parent, make, counter)
            # Most points of a long wait are alike, and whether it is long depends on timing.
            points = range(min(parent.allreduce(counter.count, "max"), 3000))
            assert points or make in (allreduce, barrier)  # The next test has those that are all C.
            for number in range(TRIALS if points else 0):
                # In a call that allocates, a MemoryError is rightly taken for what it says.
                errors = ERRORS + (InjectedMemoryError,) * (make in (allreduce, barrier, schedule))
                error = errors[number % len(errors)]
                outcomes.add(trial(parent, make, Injector(rng.choice(points), error)))
        return outcomes

    assert rma.run(main, 2, backend=BACKEND, timeout=30)[0] == {True, False}


@pytest.mark.parametrize("call", ["run", "start and wait", "barrier", "allreduce"])
def test_a_signal_during_a_native_call_never_passes_for_one_after_it(call):
    def interrupt(*_):
        raise Interrupt

    def main(team):
        array = np.zeros(3)
        plan = rma.plan_halo(team, array, ring(team), periodic=True)
        plan.run()
        array[1] = 1
        signal.signal(signal.SIGUSR1, interrupt)
        first, ready = team.allgather(os.getpid())[0], team.flag()
        step = {
            "run": plan.run,
            "start and wait": lambda: (plan.start(), plan.wait()),
            "barrier": team.barrier,
            "allreduce": lambda: team.allreduce(1.0),
        }[call]
        if team.rank == 1:
            ready.wait(1)
            time.sleep(0.02)
            os.kill(first, signal.SIGUSR1)
            with contextlib.suppress(rma.PeerError):
                step()
            return
        ready.add(rank=1)
        with pytest.raises(Interrupt):
            step()
        # Another call would be one too many, and wait for ever.
        with pytest.raises(rma.RmaError, match=r"interrupted|broken"):
            step()

    rma.run(main, 2, backend=BACKEND, timeout=30)
