"""Streams. Cases that need no ``host_memory`` keep to what CUDA promises: signals come first."""

import threading

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import (
    assert_holds,
    filled,
    interrupt,
    neighbours,
    own,
    read,
    write,
)

host_streams = pytest.mark.needs("host_memory")


def assign(target, source):
    """A kernel for either kind of stream."""
    target[...] = source


def test_puts_gets_and_accumulates_take_effect_in_order(team):
    _, right = neighbours(team)
    first, inbox = filled(team, np.arange(50) + team.rank), team.window((2, 50), "i8")
    relay, arrived, done = own(team, np.zeros(50, "i8")), team.flag(), team.flag()
    with team.stream() as stream:
        first.at(right).get(relay, stream=stream)
        inbox.at(right)[0].put(relay, flag=arrived, local_flag=done, stream=stream)
        inbox.at(right)[1, ::-1].accumulate(relay, flag=arrived, stream=stream)
        arrived.wait(2)
        assert_holds(inbox, [np.arange(50) + team.rank, np.arange(50)[::-1] + team.rank])
        stream.synchronize()
    assert done.value == 1


def test_kernels_and_transfers_take_turns(team):
    left, right = neighbours(team)
    window, arrived, stream = team.window((4, 20), "i8"), team.flag(), team.stream()
    steps = own(team, np.arange(80).reshape(4, 20) + 100 * team.rank)
    source, results = own(team, np.zeros(20, "i8")), own(team, np.zeros((4, 20), "i8"))
    assign(source, steps[0])
    for step in range(4):
        stream.launch(assign, source, steps[step])
        window.at(right)[step].put(source, flag=arrived, stream=stream)
        arrived.wait(step + 1, stream=stream)
        stream.launch(assign, results[step], window.local[step])
    stream.synchronize()
    assert_holds(results, np.arange(80).reshape(4, 20) + 100 * left)


def test_a_stream_follows_the_stores_before_it_and_signals_after_its_puts(team):
    left, right = neighbours(team)
    window, arrived, stream = team.window(30_000, "i8"), team.flag(), team.stream()
    source = own(team, np.zeros(30_000, "i8"))
    write(source, team.rank + 1)
    window.at(right).put(source, stream=stream)
    arrived.add(rank=right, stream=stream)
    arrived.wait(1)
    assert_holds(window, np.full(30_000, left + 1))
    stream.synchronize()


@pytest.mark.parametrize("in_halves", [False, True], ids=["run", "start-wait"])
def test_many_runs_of_a_schedule_can_be_queued_ahead(team, in_halves):
    _, right = neighbours(team)
    window, stream = filled(team, np.full((2, 30), team.rank)), team.stream()
    plan = rma.plan_exchange(team, [(window.local[0], window.at(right)[1])])
    assign(window.local[1], window.local[0])
    for _ in range(7):
        if in_halves:
            plan.start(stream=stream)
            plan.wait(stream=stream)
        else:
            plan.run(stream=stream)
        stream.launch(assign, window.local[0], window.local[1])
    stream.synchronize()
    assert_holds(window, np.full((2, 30), (team.rank - 7) % team.size))
    plan.run()
    assert_holds(read(window, 1), np.full(30, (team.rank - 8) % team.size))


@pytest.mark.ranks(least=2)
def test_a_blocked_stream_holds_its_own_work_and_nothing_else(team):
    window, go, arrived = team.window(1, "i8"), team.flag(), team.flag()
    source, stream = own(team, [5]), team.stream()
    # On a GPU, the put's wait for a source still being made could get stuck behind the flag's.
    team.flush()
    if team.rank == 0:
        go.wait(1, stream=stream)
        window.at(1).put(source, flag=arrived, stream=stream)
        with pytest.raises(rma.WaitTimeout):
            stream.synchronize(timeout=0.01)
        team.flush()
    team.barrier()
    if team.rank == 1:
        assert arrived.value == 0
        assert_holds(window, [0])
        go.add(rank=0)
        arrived.wait(1)
        assert_holds(window, [5])
    stream.synchronize()


def test_a_queued_wait_that_expires_is_raised_by_synchronize(team):
    flag, stream = team.flag("never"), team.stream()
    flag.wait(1, timeout=0.01, stream=stream)
    with pytest.raises(rma.WaitTimeout, match="never"):
        stream.synchronize()


def test_wrong_arguments_are_raised_at_once(team):
    window, stream = team.window(2, "i8"), team.stream()
    with pytest.raises(TypeError):
        window.at(0).put(np.ones(2, "f8"), stream=stream)
    with pytest.raises(TypeError):
        stream.launch("kernel")
    stream.synchronize()


def test_closing_finishes_the_queued_work(team):
    left, right = neighbours(team)
    window, arrived = team.window(30_000, "i8"), team.flag()
    with team.stream() as stream:
        window.at(right).put(team.rank + 1, flag=arrived, stream=stream)
    arrived.wait(1)
    assert_holds(window, np.full(30_000, left + 1))


# Closing is patient with a blocked stream, so each way to close is tried at some sizes only.
@pytest.mark.parametrize(
    "closed",
    [
        pytest.param("stream", marks=pytest.mark.ranks(most=2)),
        pytest.param("team", marks=pytest.mark.ranks(least=3)),
    ],
)
def test_closing_releases_a_blocked_stream(team, closed):
    window, never, stream = team.window(1, "i8"), team.flag(), team.stream()
    local, source = window.local, own(team, [1])
    never.wait(1, stream=stream)
    window.at(team.rank).put(source, stream=stream)
    # The put is lost, which must not pass in silence. The suite turns warnings into errors.
    with pytest.raises(RuntimeWarning, match="skipped"):
        (stream if closed == "stream" else team).close()
    assert_holds(local, [0])


@pytest.mark.ranks(least=2, most=3)
def test_a_wait_that_closing_gives_up_is_reported_even_with_nothing_behind_it(team):
    never = team.flag()
    with pytest.raises(RuntimeWarning, match="skipped"), team.stream() as stream:
        never.wait(1, stream=stream)


@pytest.mark.ranks(most=3)
def test_work_that_an_interrupt_cancelled_never_passes_for_done(team):
    def blocks(frame, event):
        return frame.f_code.co_name in ("block", "serve")

    window, go, stream = team.window(1, "i8"), team.flag(), team.stream()
    source = own(team, [1])
    team.flush()
    go.wait(1, stream=stream)
    window.at(team.rank).put(source, stream=stream)
    assert interrupt(stream.synchronize, KeyboardInterrupt, blocks)
    go.add(rank=team.rank)
    try:
        stream.synchronize()
    except rma.RmaError as error:
        assert "skipped" in str(error)
    else:
        assert_holds(window, [1])


@host_streams
def test_synchronize_raises_the_first_error_and_the_rest_is_skipped(team):
    window, go, stream, ran = team.window(1, "i8"), team.flag(), team.stream(), []
    go.wait(1, stream=stream)
    stream.launch(ran.append, "before")
    stream.launch({}.pop, "first")
    stream.launch([].pop)
    stream.launch(ran.append, "after")
    window.at(team.rank).put(1, stream=stream)
    go.add(rank=team.rank)
    with pytest.raises(KeyError, match="first"):
        stream.synchronize()
    stream.launch(ran.append, "again")
    stream.synchronize()
    assert ran == ["before", "again"]
    assert_holds(window, [0])


@host_streams
def test_a_queued_scalar_is_taken_at_the_call_and_an_array_in_its_turn(team):
    window, go, stream = team.window((2, 1), "i8"), team.flag(), team.stream()
    numbers, array = [1], np.array([1])
    go.wait(1, stream=stream)
    window.at(team.rank)[0].put(numbers, stream=stream)
    window.at(team.rank)[1].put(array, stream=stream)
    numbers[0] = array[0] = 2
    go.add(rank=team.rank)
    stream.synchronize()
    team.flush()
    assert_holds(window, [[1], [2]])


@host_streams
def test_the_two_stream_handshake_finishes_every_time(team):
    window = team.window(30, "u8")
    one, two = team.stream(), team.stream()
    for attempt in range(30):
        word = window.at(team.rank)[attempt]
        word.wait_value(1, "eq", stream=one)
        two.launch(word.write_value, 1)
        one.launch(word.wait_value, 2, "eq")
        word.write_value(2, stream=two)
        one.synchronize()
        two.synchronize()
    assert_holds(window, [2] * 30)


@host_streams
def test_a_kernel_synchronises_with_a_peer_in_mid_run(team):
    left, right = neighbours(team)
    words, data, seen = team.window(1, "u8"), team.window(3, "i8"), []

    def kernel():
        for step in range(3):
            data.at(right)[step].put(10 * team.rank + step)
            words.at(right)[0].write_value(step + 1)
            words.at(team.rank)[0].wait_value(step + 1)
            seen.append(int(data.local[step]))

    with team.stream() as stream:
        stream.launch(kernel)
        stream.synchronize()
    assert seen == [10 * left + step for step in range(3)]


@pytest.mark.needs("host_memory", "threads")
def test_a_stream_runs_while_its_caller_makes_no_call(team):
    window, stream, copied = team.window(1, "i8"), team.stream(), threading.Event()
    window.at(team.rank).put(7, stream=stream)
    stream.launch(copied.set)
    assert copied.wait(30)
    stream.synchronize()
