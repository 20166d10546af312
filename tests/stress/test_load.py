"""Many puts, many objects, and more memory than there is."""

import gc
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rmacore as rma

TIMEOUT = 60
KINDS = [
    ("window", "flag", "private_flag", "stream"),
    ("split", "init"),
    ("exchange", "halo", "ghosts"),
    ("reshard", "blocks"),
]


def test_flagged_puts_from_several_threads_on_two_cores(backend, count, chance):
    size, threads, slots, words = count(6, 16), 2, count(50, 625), 4
    batches = count(30_000, 10_000_000) // (size * threads * slots)
    salt, cores = chance.getrandbits(20), sorted(os.sched_getaffinity(0))[:2]

    def payloads(rank, thread, batch):
        first = ((salt + batch) * size + rank) * threads + thread
        return first * slots * words + np.arange(slots * words).reshape(slots, words)

    def lane(team, thread, window, arrived, taken):
        right, left = (team.rank + 1 + thread) % size, (team.rank - 1 - thread) % size
        targets = [window.at(right)[slot] for slot in range(slots)]
        good = 0
        for batch in range(batches):
            taken.wait(batch)
            for target, payload in zip(targets, payloads(team.rank, thread, batch), strict=True):
                target.put(payload, flag=arrived)
            for slot, expected in enumerate(payloads(left, thread, batch).tolist()):
                arrived.wait(batch * slots + slot + 1)
                good += window.local[slot].tolist() == expected
            taken.add(rank=left)
        return good

    def main(team):
        os.sched_setaffinity(0, cores)
        lanes = [
            (team, thread, team.window((slots, words), "i8"), team.flag(), team.flag())
            for thread in range(threads)
        ]
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda args: lane(*args), lanes))

    good = rma.run(main, size, backend=backend, timeout=TIMEOUT)
    assert good == [threads * batches * slots] * size


def makers(team):
    """For each kind of object, a function that makes one, uses it and closes it."""
    peer, layout = 1 - team.rank, rma.Block((8, 8), (2, 1))
    columns, kept = rma.Block((8, 8), (1, 2)), team.window(8, "f8")

    def window():
        with team.window(1000, "f8") as window:
            window.at(peer)[::2].put(1.0)

    def flag():
        with team.flag() as flag:
            flag.add(rank=peer)
            flag.wait(1)

    def stream():
        with team.stream() as stream:
            stream.launch(int)
            stream.synchronize()

    def use(plan):
        with plan:
            plan.run()

    return {
        "window": window,
        "flag": flag,
        "private_flag": lambda: team.private_flag().close(),
        "stream": stream,
        "split": lambda: team.split(0).close(),
        "init": lambda: rma.init().close(),
        "exchange": lambda: use(rma.plan_exchange(team, [(kept.local[:4], kept.at(peer)[4:])])),
        "halo": lambda: use(rma.plan_halo(team, np.zeros((6, 10)), layout, periodic=True)),
        "ghosts": lambda: use(rma.plan_ghosts(team, np.zeros(2), [team.rank], [peer], [peer])),
        "reshard": lambda: use(
            rma.plan_reshard(team, np.zeros((4, 8)), layout, np.zeros((8, 4)), columns)
        ),
        "blocks": lambda: use(rma.plan_blocks(team, np.zeros((2, 8)), [peer, peer])),
    }


def usage():
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "objects": sys.getallocatedblocks(),
        "KiB": pages * resource.getpagesize() // 1024,
    }


def growth_over_cycles(team, kinds, cycles):
    growth, made = {}, makers(team)
    for kind in kinds:
        cycle = made[kind]
        for _ in range(max(20, cycles // 10)):  # Pools and caches fill first.
            cycle()
        before = usage()
        for _ in range(cycles):
            cycle()
        growth[kind] = {name: now - before[name] for name, now in usage().items()}
    return growth


@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_making_and_closing_leaves_memory_and_descriptors_flat(backend, count, kinds):
    cycles = count(100, 10_000)
    # Each allowance is less than one for each cycle, so the smallest steady leak exceeds it.
    allowed = {
        "descriptors": 2,
        "threads": 2,
        "mappings": 16,
        "objects": min(0.9 * cycles, 500),
        "KiB": 2048,
    }
    args = kinds, cycles
    for growth in rma.run(growth_over_cycles, 2, backend=backend, args=args, timeout=TIMEOUT):
        leaks = {
            (kind, name): amount
            for kind, amounts in growth.items()
            for name, amount in amounts.items()
            if amount > allowed[name]
        }
        assert not leaks


def test_live_windows_hold_no_descriptors(backend, count):
    number, limit = count((200, 128), (1000, 1024))

    def main(team):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        windows = [team.window(3, "i8") for _ in range(number)]
        for index, window in enumerate(windows):
            window.at((team.rank + 1) % team.size)[:].put(index)
        team.barrier()
        return [int(window.local[2]) for window in windows]

    assert rma.run(main, 3, backend=backend, timeout=TIMEOUT) == [list(range(number))] * 3


def available_bytes():
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def refused_and_usable(team, *requests):
    outcomes = []
    for nbytes in requests:
        try:
            team.window(nbytes[team.rank], "u1").close()
            outcomes.append("made")
        except MemoryError:
            outcomes.append("refused")
    return outcomes, team.allreduce(1)


def test_a_window_beyond_the_machines_memory_is_a_memory_error(backend):
    huge = 4 * os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()
    requests = (huge, huge), (8, huge), (2**60, 0), (8, 8)
    results = rma.run(refused_and_usable, 2, backend=backend, args=requests, timeout=TIMEOUT)
    assert results == [(["refused", "refused", "refused", "made"], 2)] * 2


@pytest.mark.parametrize(
    "files", [("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")]
)
def test_a_window_beyond_the_cgroups_memory_is_a_memory_error(backend, tmp_path, files):
    """The cgroup is a stand-in, since making a real one would change the machine."""
    for name, mebibytes in zip(files, (96, 32), strict=True):
        (tmp_path / name).write_text(f"{mebibytes * 2**20}\n")
    # The second fits for each rank alone, and not for both.
    requests = (8, 80 * 2**20), (40 * 2**20,) * 2, (2**20,) * 2

    def main(team):
        from rmacore.toolkit import _capacity

        _capacity._cgroup_folders = lambda: [tmp_path]
        return refused_and_usable(team, *requests)

    results = rma.run(main, 2, backend=backend, timeout=TIMEOUT)
    # On a route of its own each rank counts as a node, whose memory is its alone.
    both = "made" if backend.startswith("mpi:") else "refused"
    assert results == [(["refused", both, "made"], 2)] * 2


def test_huge_transfers(backend, count):
    nbytes, period = count(2**25, 2**31 + 2**20) + 13, 251
    if available_bytes() < 2.5 * nbytes:
        pytest.skip("there is too little memory for two copies")

    def pieces(array):
        """A pattern whose period divides no power of two, so that a wrapped offset shows."""
        pattern = np.tile(np.arange(period, dtype="u1"), 2**14)
        for start in range(0, len(array), len(pattern)):
            piece = array[start : start + len(pattern)]
            yield piece, pattern[: len(piece)]

    def is_right(array):
        return all(np.array_equal(*pair) for pair in pieces(array))

    def main(team):
        window, arrived = team.window(nbytes * team.rank, "u1"), team.flag()
        if team.rank == 1:
            arrived.wait(1)
            return is_right(window.local)
        own = np.empty(nbytes, "u1")
        for piece, pattern in pieces(own):
            piece[:] = pattern
        window.at(1).put(own, flag=arrived)
        own[:] = 0
        team.flush()
        return is_right(window.at(1).get(out=own))

    assert rma.run(main, 2, backend=backend, timeout=5 * TIMEOUT) == [True, True]
