"""What routers promise beyond their results: memory, scale, and interruption at any point."""

import itertools
import signal
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.traffic import Traffic

SOURCE = str(Path(rma.__file__).parent / "_team")
MIB = 1 << 20


class Injected(BaseException):
    pass


def raising_at(line_number, call):
    """Runs ``call``, and raises before that line of those that the router runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line_number:
            raise Injected
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("backend", ["shm", "sim"])
@pytest.mark.parametrize("name", ["send", "reply", "migrate"])
def test_an_exception_at_any_line_leaves_the_router_right_or_broken(backend, name):
    def main(team):
        peer, refusal = 1 - team.rank, [rma.PeerError, rma.ClosedError][team.rank]

        def step(router, delivery, number):
            rows = np.full((3, 2), 10 * number + team.rank)
            if name == "migrate":
                received, count = router.migrate(rows, [peer] * 3)
                assert count == 3
            else:
                received = (
                    router.send(rows, [peer] * 3).arrays if name == "send" else delivery.reply(rows)
                )
            np.testing.assert_array_equal(received, np.full((3, 2), 10 * number + peer))

        def attempt(line):
            outcome = "not reached"
            with team.router() as router:
                delivery = router.send(np.zeros(3), [peer] * 3)
                try:
                    try:
                        raising_at(line if team.rank else -1, lambda: step(router, delivery, 1))
                    except Injected:
                        outcome = "right"
                        step(router, delivery, 1)
                    step(router, delivery, 2)
                except refusal:
                    outcome = "broken"
            interrupted = team.allgather(outcome)[1]
            assert (outcome == "broken") == (interrupted == "broken")
            return interrupted

        return set(itertools.takewhile("not reached".__ne__, map(attempt, itertools.count())))

    assert rma.run(main, 2, backend=backend, timeout=30) == [{"right", "broken"}] * 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, rma.WaitTimeout])
def test_a_wait_that_is_cut_short_breaks_the_router_for_its_neighbour(error):
    def main(team):
        router, gave_up = team.router(), team.flag()

        def interrupt_once_begun(*_):
            if router._engine.calls:
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.02)

        if team.rank == 0:
            if error is KeyboardInterrupt:
                signal.signal(signal.SIGALRM, interrupt_once_begun)
                signal.setitimer(signal.ITIMER_REAL, 0.02)
            words = r"rank\(s\) 1 to take part in send" if error is rma.WaitTimeout else None
            with pytest.raises(error, match=words):
                router.send(np.ones(1), [1])
            with pytest.raises(rma.ClosedError, match="broken"):
                router.send(np.ones(1), [1])
            gave_up.add(rank=1)
        else:
            gave_up.wait(1, timeout=30)
            # What was sent before still counts.
            assert router.send(np.ones(1), [0]).arrays == 1
            with pytest.raises(rma.PeerError, match="rank 0"):
                router.send(np.ones(1), [0])
        router.close()

    rma.run(main, 2, timeout=2 if error is rma.WaitTimeout else 30)


def test_a_second_thread_is_refused_and_the_first_goes_on():
    def main(team):
        router, refused = team.router(), team.flag()
        if team.rank == 1:
            refused.wait(1)
            return router.send(np.ones(1), [0]).arrays.tolist()
        results = []
        first = threading.Thread(target=lambda: results.append(router.send(np.zeros(1), [1])))
        first.start()
        while not router._engine.calls:
            time.sleep(0.001)
        with pytest.raises(rma.RmaError, match="another thread"):
            router.send(np.zeros(1), [1])
        refused.add(rank=1)
        first.join()
        return results[0].arrays.tolist()

    assert rma.run(main, 2, timeout=30) == [[1.0], [0.0]]


def test_memory_is_given_back_after_a_burst():
    def main(team):
        burst, ranks = np.ones((4096, 1024)), np.full(4096, 1 - team.rank)
        with team.router() as router:
            tracemalloc.start()
            router.send(burst, ranks)
            peak = tracemalloc.get_traced_memory()[1]
            router.migrate(burst, ranks)
            return peak - burst.nbytes, tracemalloc.get_traced_memory()[0]

    for beyond_the_result, kept in rma.run(main, 2, timeout=30):
        assert beyond_the_result < MIB
        assert kept < MIB // 8


def test_large_results_share_no_memory_and_are_kept_only_while_they_recur():
    def main(team):
        rows, ranks = np.empty((64, 1024)), np.zeros(64, "i8")
        with team.router() as router:
            tracemalloc.start()
            held = []
            for number in range(12):
                rows[:] = number
                delivery = router.send(rows, ranks)
                if number % 3 == 0:
                    held.append(delivery.arrays[5:, ::2])
            assert [set(view.flat) for view in held] == [{0}, {3}, {6}, {9}]
            del held, delivery
            kept = tracemalloc.get_traced_memory()[0]
            for _ in range(6):
                router.send(rows, ranks[:1])
            return kept, tracemalloc.get_traced_memory()[0]

    [(kept, afterwards)] = rma.run(main, 1, timeout=30)
    assert afterwards < MIB // 8 < MIB // 2 < kept


def test_no_rows_take_the_quick_way_and_repeated_elements_do_not():
    def main(team):
        with team.router() as router:
            no_rows, slow_way = np.empty((0, 3)), router._copier.sources
            router._copier.sources = None
            assert router.send(no_rows, []).arrays.shape == (0, 3)
            ranks = [0] * team.rank
            rows, count = router.migrate(np.ones((1, 3)) if team.rank else no_rows, ranks)
            assert rows[:count].tolist() == [[1, 1, 1]] * (1 - team.rank)
            router._copier.sources = slow_way
            same_strides = np.broadcast_to(np.array([7.0, 8, 9])[0, ...], (2, 3))
            return router.send(same_strides, [team.rank] * 2).arrays.tolist()

    assert rma.run(main, 2, timeout=30) == [[[7] * 3] * 2] * 2


@pytest.mark.parametrize("swapping", [True, False])
def test_random_traffic_through_small_slots(swapping):
    """Six ranks, so that senders share rings, as mapped ones do if they have many neighbours."""

    def main(team):
        from rmacore._team.routers import inboxes

        inboxes._MAPPED_CHUNK, inboxes._LEAST_SWAPPED_BYTES = 256, 0 if swapping else MIB
        with team.router() as router:
            for seed in range(30):
                traffic = Traffic(
                    team, most=(4, 40, 400)[seed % 3], shape=(seed % 7 + 1,), seed=seed
                )
                delivery = router.send(traffic.rows, traffic.ranks)
                np.testing.assert_array_equal(delivery.arrays, traffic.received)
                answers = delivery.reply(delivery.arrays)
                np.testing.assert_array_equal(answers, traffic.answered(traffic.rows))
                ranks = traffic.ranks.astype("i4" if seed % 2 else "i8")
                traffic.check_migration(*router.migrate(traffic.rows.copy(), ranks))

    rma.run(main, 6, timeout=30)


def test_a_sender_cannot_run_ahead_of_its_receiver():
    def main(team):
        router, calls = team.router([1] if team.rank == 0 else []), team.window(1, "u8")
        if team.rank == 1:
            with pytest.raises(rma.WaitTimeout):
                calls.at(1)[0].wait_value(1, timeout=0.1)
        for number in range(1, 4):
            delivery = router.send(np.full(1, number), [1 if team.rank == 0 else -1])
            if team.rank == 0:
                calls.at(1)[0].write_value(number)
            else:
                assert delivery.arrays == number

    rma.run(main, 2, timeout=30)


def test_cost_and_memory_follow_the_neighbours_and_not_the_team():
    def main(team):
        transport, sent = team._transport, []
        right = (team.rank + 1) % team.size
        with team.router([right]) as router:
            put = transport.put
            transport.put = lambda source, *rest: (sent.append(source.nbytes), put(source, *rest))
            router.send(np.ones(5), [right] * 5)
            inboxes = router._inboxes
            return sorted(sent), inboxes._scratch.nbytes, len(inboxes._counters)

    small, large = (rma.run(main, size, backend="sim", timeout=30)[0] for size in (3, 24))
    assert small == large
    assert len(small[0]) == 2


def test_routers_that_are_closed_or_left_give_back_what_they_held():
    def main(team):
        held = []
        for turn in range(6):
            try:
                with team.router() as router:
                    inboxes = router._inboxes
                    held.append((inboxes._scratch[1:], sorted(c.slot for c in inboxes._counters)))
                    assert router.send(np.full(1, turn), [1 - team.rank]).arrays == turn
                    if turn % 2:
                        raise Injected
            except Injected:
                pass
        assert all(each == held[0] for each in held)

    rma.run(main, 2, timeout=30)
