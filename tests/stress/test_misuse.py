"""Ranks that disagree, objects that are gone, and processes that do not belong."""

import contextlib
import itertools
import os
import pickle
import re
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rmacore as rma

TIMEOUT = 30
NOBODY = 65534


def outcome(call):
    try:
        call()
    except Exception as error:
        return error
    return None


def collectives(team):
    layout, peer = rma.Block((4,), (2,)), 1 - team.rank
    return {
        "barrier": team.barrier,
        "allgather": lambda: team.allgather(1),
        "allreduce": lambda: team.allreduce(1),
        "exchange": lambda: team.exchange({peer: 1}),
        "window": lambda: team.window(1, "f8"),
        "flag": team.flag,
        "split": lambda: team.split(0),
        "plan_exchange": lambda: rma.plan_exchange(team, []),
        "plan_halo": lambda: rma.plan_halo(team, np.zeros(4), layout),
        "plan_reshard": lambda: rma.plan_reshard(team, np.zeros(2), layout, np.zeros(2), layout),
        "plan_ghosts": lambda: rma.plan_ghosts(team, np.zeros(2), [team.rank], [peer], [peer]),
        "plan_blocks": lambda: rma.plan_blocks(team, np.zeros((1, 8)), [peer]),
        "close": team.close,
    }


def every_mismatch(team):
    errors = {}
    for pair in itertools.permutations(collectives(team), 2):
        with contextlib.suppress(rma.RmaError), team.split(0) as inner:
            errors[pair] = outcome(collectives(inner)[pair[team.rank]])
            if "close" not in pair:
                assert inner.allreduce(1) == 2
    return errors


def test_different_collectives_give_mismatch_error_naming_both(backend):
    for errors in rma.run(every_mismatch, 2, backend=backend, timeout=TIMEOUT):
        assert len(errors) == 13 * 12
        for pair, error in errors.items():
            assert isinstance(error, rma.MismatchError), (pair, error)
            assert all(name in str(error) for name in pair), (pair, error)


def things_to_use(team):
    """Objects, and calls that use them, in an order in which they can be closed."""
    window, flag, stream = team.window(4, "u8"), team.flag(), team.stream()
    peer = 1 - team.rank
    region, word = window.at(peer)[:2], window.at(team.rank)[3]
    plan = rma.plan_exchange(team, [(window.local[:1], window.at(peer)[2:3])])
    data = np.zeros(2, "u8")
    region.put(data, flag=flag)  # Whatever is cached on first use must not outlive its object.
    flag.wait(1)
    plan.run()
    return {
        plan: {"run": plan.run, "start": plan.start},
        stream: {"launch": lambda: stream.launch(int)},
        flag: {
            "value": lambda: flag.value,
            "test": lambda: flag.test(1),
            "wait": lambda: flag.wait(1),
            "add": lambda: flag.add(rank=peer),
            "flagged put": lambda: region.put(data, flag=flag),
            "wait_any": lambda: rma.wait_any([(flag, 1)]),
        },
        window: {
            "put": lambda: region.put(data),
            "new put": lambda: window.at(peer)[0].put(1),
            "get": region.get,
            "accumulate": lambda: region.accumulate(data),
            "fetch_add": lambda: word.fetch_add(1),
            "write_value": lambda: word.write_value(1),
            "read_value": word.read_value,
        },
        team: {"barrier": team.barrier, "flush": team.flush, "flag": team.flag},
    }


def not_refused(uses):
    outcomes = {name: outcome(call) for name, call in uses.items()}
    return {name: repr(e) for name, e in outcomes.items() if not isinstance(e, rma.ClosedError)}


def use_after_close(team):
    missed = {}
    for thing, uses in things_to_use(team.split(0)).items():
        thing.close()
        missed |= not_refused(uses)
    with team.split(0) as inner:
        things = things_to_use(inner)
    for uses in things.values():
        missed |= {f"{name}, by its team": e for name, e in not_refused(uses).items()}
    return missed


def test_use_after_close(backend):
    assert rma.run(use_after_close, 2, backend=backend, timeout=TIMEOUT) == [{}, {}]


def in_forked_child(work):
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(write, repr(work()).encode())
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as answer:
        text = answer.read()
    os.waitpid(pid, 0)
    return text


def use_after_fork(team):
    things = things_to_use(team)

    def child():
        missed = {name: e for uses in things.values() for name, e in not_refused(uses).items()}
        for thing in things:
            outcome(thing.close)
        return missed

    answer = in_forked_child(child)
    for uses in things.values():
        for call in uses.values():
            call()
        if "start" in uses:
            next(iter(things)).wait()
    return answer


def test_a_forked_child_is_refused_and_disturbs_nothing(backend):
    assert rma.run(use_after_fork, 2, backend=backend, timeout=TIMEOUT) == ["{}", "{}"]


def test_a_stale_flag_id_raises_no_other_flag(backend):
    def main(team):
        window, old = team.window(1, "i8"), team.private_flag()
        stale = team.allgather(old.id)[1]
        old.close()
        new = team.private_flag()  # It may well take the old one's place.
        team.barrier()
        try:
            if team.rank == 0:
                window.at(1).put(1, flag=stale)
            team.barrier()
            new.wait(1, timeout=0.05)
        except rma.WaitTimeout:
            return "unnoticed"
        except (rma.ClosedError, ValueError) as error:
            if team.rank == 0:
                team.barrier()
            return str(error)
        return "raised the wrong flag"

    results = rma.run(main, 2, backend=backend, timeout=TIMEOUT)
    assert "raised the wrong flag" not in results
    assert any("flag" in result for result in results)


def test_two_jobs_never_meet(backend, count):
    def main(team, token):
        seen = set()
        for _ in range(10):
            with team.split(0) as inner:
                window = inner.window(1, "i8")
                window.at(1 - inner.rank).put(token)
                seen.update(inner.allgather(token))
                inner.barrier()
                seen.add(int(window.local[0]))
        return seen

    def job(token):
        return rma.run(main, 2, backend=backend, args=(token,), timeout=TIMEOUT)

    tokens = range(1, 1 + count(2, 12))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, tokens)) == [[{token}] * 2 for token in tokens]


def own_listeners(pid):
    """The address and type of each rmacore socket on which the test's own process listens."""
    inodes = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            inodes.update(re.findall(r"socket:\[(\d+)", os.readlink(link)))
    rows = (line.split() for line in Path("/proc/net/unix").read_text().splitlines())
    return {
        ("\0" + row[7][1:], int(row[4], 16))
        for row in rows
        if row[6] in inodes and row[3] == "00010000" and row[-1].startswith("@rmacore")
    }


class Tripwire:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def as_a_stranger(listeners, owner, tripwire):
    """What another user gets from a job's sockets and from its process: nothing, it is hoped."""
    os.setuid(NOBODY)
    got = []
    for address, kind in listeners:
        with socket.socket(socket.AF_UNIX, kind) as line:
            line.connect(address)
            with contextlib.suppress(ConnectionError):
                line.send(tripwire)
                got.append(line.recv(100) if select.select([line], [], [], TIMEOUT)[0] else None)
    with contextlib.suppress(PermissionError):
        got.append([os.readlink(link) for link in Path(f"/proc/{owner}/fd").iterdir()])
    return [each for each in got if each != b""]


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@needs_root
def test_another_user_gets_nothing_from_the_launcher(backend, tmp_path):
    launcher, tripwire = os.getpid(), pickle.dumps(Tripwire(tmp_path / "unpickled"))

    def main(team):
        listeners, me = own_listeners(launcher), os.getpid()
        return len(listeners), in_forked_child(lambda: as_a_stranger(listeners, me, tripwire))

    assert rma.run(main, 1, backend=backend, timeout=TIMEOUT) == [(1, "[]")]
    assert not os.listdir(tmp_path)


@needs_root
def test_another_user_cannot_join_by_name(tmp_path):
    name, tripwire = str(tmp_path), pickle.dumps(Tripwire(tmp_path / "unpickled"))

    def join(rank, timeout):
        return rma.init("shm", name=name, rank=rank, size=2, timeout=timeout)

    def impostor(listeners, owner):
        got = as_a_stranger(listeners, owner, tripwire)
        return got, isinstance(outcome(lambda: join(1, 0.3)), rma.RmaError | PermissionError)

    def main(team):
        owner, answer = team.allgather(os.getpid())[0], None
        if team.rank == 1:
            deadline = time.monotonic() + TIMEOUT
            while not (listeners := own_listeners(owner)):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            answer = in_forked_child(lambda: impostor(listeners, owner))
        return join(team.rank, TIMEOUT).allgather(os.geteuid()), answer

    results = rma.run(main, 2, backend="shm", timeout=TIMEOUT)
    assert results == [([0, 0], None), ([0, 0], "([], True)")]
    assert not os.listdir(tmp_path)
