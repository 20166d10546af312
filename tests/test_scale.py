"""What calls cost in large teams, by counts: of rounds, bytes, Python calls and descriptors."""

import collections
import functools
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rmacore as rma
from rmacore import api, toolkit
from rmacore._native import core
from rmacore.toolkit._agreement import reduced, reducing_record

FLOATS = {"allreduce of a float": 1, "allreduce of 16 floats": 16}


@pytest.fixture
def scale(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import scale

    return scale


def python_calls(call):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call") and "mirror" not in frame.f_code.co_filename

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def test_a_hundredfold_team_costs_a_rank_at_most_three_times_as_much(scale):
    costs = collections.defaultdict(list)
    for size in 100, 10_000:
        team, link = scale.mirrored_team(size)
        with team:
            assert team.allreduce(0.5) == size / 2
            for name, call in scale.calls(team).items():
                call()
                before = link.nbytes
                count = python_calls(call)
                costs[name].append((count, link.nbytes - before, scale.peak_bytes(call)))
    for name, (small, large) in costs.items():
        # A fold in rank order carries up to 63 values that must wait, for each level of its tree.
        waiting = 3 * 63 * 8 * FLOATS.get(name, 0)
        allowed = np.multiply(small, 3) + np.array([0, 14, 4]) * waiting
        assert np.all(large <= allowed), (name, small, large)


def test_a_transpose_on_a_thousand_ranks_stages_what_the_manual_says(scale):
    team, _ = scale.mirrored_team(1000)
    shape = (32_000, 64_000)
    rows, columns = rma.Block(shape, (1000, 1)), rma.Block(shape, (1, 1000))
    source, target = (np.empty(each.local_shape(team.rank)) for each in (rows, columns))
    with team:
        text = rma.plan_reshard(team, source, rows, target, columns).explain()
    assert 0 < int(re.search(r"scratch: (\d+)", text)[1]) <= (2 << 20) + (999 - 128) * (8 << 10)


def fold_in_runs(values):
    while len(values) > 1:
        values = [functools.reduce(np.add, values[i : i + 64]) for i in range(0, len(values), 64)]
    return values[0]


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 130, 4096, 4097, 4300])
def test_the_bits_of_a_sum_do_not_depend_on_how_records_are_merged(size):
    rng = np.random.default_rng(size)
    values = (rng.normal(size=(size, 3)) * 10.0 ** rng.integers(-6, 6, (size, 3))).astype("f4")
    reduction = api.Reduction("sum", values.dtype)
    singles = [reducing_record("", 0, reduction, r, row.tobytes()) for r, row in enumerate(values)]
    for order in range(size), rng.permutation(size), np.argsort(np.arange(size) % 7, kind="stable"):
        records = [singles[rank] for rank in order]
        while len(records) > 1:
            width = rng.integers(2, 9)
            starts = range(0, len(records), width)
            records = [core.merge_records(records[i : i + width], size) for i in starts]
        assert reduced(records[0]) == fold_in_runs(list(values)).tobytes()


class QueueLink(toolkit.Link):
    """The least that a link is, between the threads of this process."""

    description = "queues"
    max_message_bytes = 4096 + 64

    def __init__(self, rank, queues, sent):
        self.rank, self.size, self.queues, self.sent = rank, len(queues), queues, sent

    def send(self, rank, message):
        self.sent[self.rank, rank].append(len(message))
        self.queues[rank].append(bytes(message))
        return lambda: True

    def receive(self):
        return memoryview(self.queues[self.rank][0]) if self.queues[self.rank] else None

    def release(self):
        self.queues[self.rank].popleft()

    def close(self, abandoned):
        assert abandoned or not self.queues[self.rank]


def on_threads(main, size, ranks_per_node):
    queues = [collections.deque() for _ in range(size)]
    sent = {(origin, target): [] for origin in range(size) for target in range(size)}
    posts, meeting = [None] * size, threading.Barrier(size, timeout=60)

    def rank_main(rank):
        def allgather(data):
            posts[rank] = data
            meeting.wait()
            return posts

        link, request = QueueLink(rank, queues, sent), api.Request(timeout=60)
        transport = toolkit.join_cluster(
            link, request, api.Capabilities(), allgather, ranks_per_node=ranks_per_node
        )
        with rma.Team(transport, None, "queues", request) as team:
            return main(team, sent, meeting)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank_main, range(size)))


def test_a_link_of_four_methods_carries_every_kind_of_call():
    def main(team, sent, meeting):
        left, right = (team.rank - 1) % team.size, (team.rank + 1) % team.size
        window, flag = team.window(3000, "i8"), team.flag()
        for _ in range(2):
            window.at(right)[:2].put(np.array([team.rank, 0]), flag=flag)
        window.at(right)[2::2].put(np.arange(1499), flag=flag)
        flag.wait(3)
        team.barrier()
        assert window.local[0] == left
        assert np.array_equal(window.at(left)[2::2].get(), np.arange(1499))
        assert sorted(team.allgather(window.at(0)[1].fetch_add(1))) == list(range(team.size))
        assert team.exchange({right: bytes(9000)}) == {left: bytes(9000)}
        array = np.full((3, 700), team.rank)
        rma.plan_halo(team, array, rma.Block((team.size,), (team.size,)), periodic=True).run()
        assert array.min(axis=1).tolist() == [left, team.rank, right]
        return team.allreduce(0.1 * team.rank)

    assert on_threads(main, 5, 2) == [0.0 + 0.1 + 0.2 + 0.1 * 3 + 0.4] * 5


@pytest.mark.parametrize("call", ["fetch_add", "swap", "compare_swap"])
def test_an_atomic_on_many_elements_takes_few_messages(call):
    """Places and operands share a message, unless they need more room."""

    def main(team, sent, meeting):
        window, counts = team.window(3000, "i8"), []
        for count in (50, 3000) * (team.rank == 0):
            region, before = (
                window.at(1)[np.random.default_rng(0).permutation(count)],
                len(sent[0, 1]),
            )
            getattr(region, call)(*[0, np.arange(count)][call != "compare_swap" :])
            counts.append(len(sent[0, 1]) - before)
        team.barrier()
        return counts

    few, many = on_threads(main, 2, 1)[0]
    # An element takes 8 bytes for its place and 16 for operands, and 3 KiB of a message are data.
    assert few == 1
    assert many <= 1 + 3000 * 24 // 3072


def test_the_bytes_between_two_hosts_do_not_grow_with_their_ranks(scale):
    def main(team, sent, meeting):
        def between_hosts():
            meeting.wait()
            half = team.size // 2
            total = sum(sum(lengths) for (a, b), lengths in sent.items() if a // half != b // half)
            meeting.wait()
            return total

        totals = {}
        for name, call in scale.calls(team).items():
            before = between_hosts()
            _kept = call()
            totals[name] = between_hosts() - before
        return totals

    few, many = (on_threads(main, 2 * each, each)[0] for each in (2, 8))
    for name, nbytes in few.items():
        # Whether a report of delivery needs a message of its own depends on timing.
        slack = 8 * 128 if name in ("exchange with 2 peers", "plan_halo") else 0
        assert 0 < many[name] <= nbytes + 6 * 8 * FLOATS.get(name, 0) + slack, name


def rounds_of(team, count):
    def counted(call):
        before = count()
        call()
        return count() - before

    window, own = team.window((4, 6), "f8"), np.zeros((4, 6), order="F")
    layout = rma.Block((2 * team.size, 4), (team.size, 1))
    team.private_flag() if team.rank else None
    return [
        counted(team.barrier),
        counted(lambda: team.allreduce(1.0)),
        counted(team.flag),
        counted(lambda: team.exchange({0: "hello"})),
        counted(lambda: team.window(5, "f8")),
        *(counted(lambda: rma.plan_halo(team, each, layout)) for each in (window, own, own)),  # noqa: B023
    ]


def test_rounds_on_a_node_and_between_nodes():
    def on_node(team):
        return rounds_of(team, team._transport._board.mailboxes.count_meetings)

    def between_nodes(team, *_):
        return rounds_of(team, lambda: team._transport._messenger.rounds)

    wanted = [[1, 1, 1, 1, 2, 4, 4, 4]] * 3
    assert rma.run(on_node, 3, backend="shm", timeout=60) == wanted
    assert on_threads(between_nodes, 3, 2) == wanted


def test_a_team_takes_a_few_descriptors_however_large_its_node():
    def main(team):
        before = len(os.listdir("/proc/self/fd"))
        teams = [team.split(0) for _ in range(2)]
        window = teams[1].window(1, "i8")
        window.at(0)[0].fetch_add(1)
        team.barrier()
        return (len(os.listdir("/proc/self/fd")) - before) // 2, int(window.at(0).get()[0])

    descriptors, counts = zip(*rma.run(main, 22, backend="shm", timeout=120), strict=True)
    assert max(descriptors) == 6
    assert set(counts) == {22}
