"""Joining by address, on loopback. Every connection here goes to a socket of the test's own job."""

import contextlib
import ctypes
import errno
import os
import pickle
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rmacore as rma
from rmacore import toolkit
from rmacore._launch import meeting
from rmacore.toolkit._cluster.topology import Location
from rmacore_ucx import _joining, _library, _native

SECRET = "the secret of this test"


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("RMACORE_SECRET", SECRET)
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def begin(port):
    """Joins from a thread, and gives the future of a sum over the team."""

    def main(rank, size, backend, timeout):
        address = f"127.0.0.1:{port}"
        with rma.init(backend, address=address, rank=rank, size=size, timeout=timeout) as team:
            return team.backend, team.allreduce(team.rank + 1)

    with ThreadPoolExecutor(4) as pool:
        yield lambda rank, size, backend=None, timeout=30: pool.submit(
            main, rank, size, backend, timeout
        )


def connect(port):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), 30)
        time.sleep(0.01)
    raise TimeoutError


def assert_all_raise(futures, kind, message):
    for future in futures:
        with pytest.raises(kind, match=message):
            future.result()


def test_ranks_come_in_any_order_and_the_address_serves_again(begin):
    for order in (2, 1, 0), (0, 1, 2):
        assert {f.result() for f in [begin(rank, 3) for rank in order]} == {("ucx", 6)}


def test_stray_silent_and_wrong_connections_change_nothing(begin, port):
    first = begin(0, 2)
    with contextlib.ExitStack() as stack:
        noise = random.Random(0).randbytes(4096)
        for data in [b""] * (meeting._MOST_STRANGERS + 5) + [b"GET / HTTP/1.0\r\n\r\n", noise]:
            stack.enter_context(connect(port)).sendall(data)
        connect(port).close()
        with (
            contextlib.closing(meeting.Meeting(1, 2, 30)) as outsider,
            pytest.raises(rma.MismatchError, match="RMACORE_SECRET"),
        ):
            outsider.dial("127.0.0.1", port, b"another secret")
        assert begin(1, 2).result() == first.result() == ("ucx", 3)


def test_rank_0_must_prove_the_secret_too_and_never_sees_it(begin, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        rank = begin(1, 2)
        with listener.accept()[0] as link:
            link.sendall(meeting._MAGIC + bytes(32))
            answer = link.recv(4096)
            link.sendall(answer[-32:])
            assert_all_raise([rank], rma.MismatchError, "RMACORE_SECRET")
    assert SECRET.encode() not in answer


def test_a_secret_is_needed(begin, monkeypatch):
    monkeypatch.setenv("RMACORE_SECRET", "")
    assert_all_raise([begin(0, 2), begin(1, 2)], ValueError, "RMACORE_SECRET")


def test_a_port_that_another_program_has(begin, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        assert_all_raise([begin(0, 2)], rma.BackendUnavailable, f"{port}.*already in use")
        rank = begin(1, 2)
        with listener.accept()[0] as link:
            link.sendall(b"220 a mail server\r\n")
            assert_all_raise([rank], rma.BackendUnavailable, "is not rmacore")


def test_a_missing_rank_is_named(begin):
    assert_all_raise([begin(1, 3, timeout=0.1)], rma.WaitTimeout, "rank 0 to listen")
    assert_all_raise([begin(1, 3), begin(0, 3, timeout=2)], rma.WaitTimeout, r"rank\(s\) \[2\]")


def test_ranks_that_disagree_are_all_told(begin, monkeypatch):
    assert_all_raise([begin(0, 3), begin(1, 3), begin(1, 3)], rma.MismatchError, "as rank 1")
    assert_all_raise([begin(0, 3), begin(1, 2)], rma.MismatchError, "team of 2.*team of 3")
    assert_all_raise([begin(0, 2), begin(1, 2, "ucx:messages")], rma.MismatchError, "messages")
    monkeypatch.setattr(meeting, "_get_version", lambda: str(threading.get_ident()))
    assert_all_raise([begin(0, 2), begin(1, 2)], rma.MismatchError, "rank 1 has rmacore")


@pytest.mark.parametrize("knows_token", [True, False])
def test_a_message_without_the_jobs_token_is_dropped(knows_token):
    class Table(ctypes.Structure):
        _fields_ = (
            ("head", ctypes.c_int64 * 4),
            ("send", ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4, ctypes.c_char_p, ctypes.c_int64)),
            ("receive", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int64)),
            ("receive_into", ctypes.c_void_p),
            ("has_ended", ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_int64)),
        )

    tokens = bytes(16), bytes(15) + bytes([not knows_token])
    ends = [_library.start(rank, 2, tokens[rank], 60, "lo") for rank in (0, 1)]
    _native.connect(ends[1][0], 0, ends[0][1])
    links = [_joining._UcxLink(ends[rank][0], range(2), rank, "") for rank in (0, 1)]
    table, message, arrived = Table.from_address(links[0].table), b"message\0", set()
    request = table.send(links[1].table, 0, 0, message, len(message))
    for _ in range(100):
        while request and not table.has_ended(links[1].table, request):
            arrived |= {table.receive(link.table) for link in links}
        request = 0
        arrived |= {table.receive(link.table) for link in links}
        time.sleep(0.001)
    for link in links:
        link.close(abandoned=True)
    assert arrived - {None} == ({b"message"} if knows_token else set())


@pytest.mark.parametrize(("number", "limit"), [(signal.SIGKILL, 2), (signal.SIGSTOP, 6)])
def test_a_lost_rank_is_named_in_time_on_its_node_and_beyond(shell, port, number, limit):
    script = f"""
        import sys, time, rmacore as rma

        options = {{"ranks_per_node": 2, "peer_timeout": 3}}
        team = rma.init(address="127.0.0.1:{port}", rank=int(sys.argv[1]), size=3, options=options)
        flag = team.flag()
        print("ready", flush=True)
        try:
            flag.wait(1, timeout=30)
        except rma.PeerError as error:
            print(error.rank, time.monotonic())
    """
    command = *shell.python, shell.write("job.py", script)
    ranks = [shell.start(*command, rank, env={"RMACORE_SECRET": SECRET}) for rank in range(3)]
    assert [shell.read_lines(rank, 1) for rank in ranks] == [["ready"]] * 3
    os.kill(ranks.pop(1).pid, number)
    began = time.monotonic()
    for done in map(shell.finish, ranks):
        lost, when = done.stdout.split()
        assert (done.returncode, done.stderr, lost) == (0, "", "1")
        assert float(when) - began < limit


def test_a_rank_that_fails_at_the_end_of_joining_is_lost_to_the_others(begin, monkeypatch):
    def join_cluster(link, request, capabilities, allgather, **settings):
        if link.rank:
            allgather(pickle.dumps(("name", Location.here())))
            raise MemoryError
        return original(link, request, capabilities, allgather, **settings)

    original = toolkit.join_cluster
    monkeypatch.setattr(toolkit, "join_cluster", join_cluster)
    ranks = [begin(rank, 2, "ucx:messages") for rank in (0, 1)]
    assert_all_raise(ranks[:1], rma.PeerError, "rank 1")
    assert_all_raise(ranks[1:], MemoryError, None)


def test_a_rank_that_comes_after_the_team_has_formed_is_told_so(begin, monkeypatch, capsys):
    assert {f.result() for f in [begin(0, 2), begin(1, 2)]} == {("ucx", 3)}
    monkeypatch.setenv("RMACORE_STALL", "0")
    assert_all_raise([begin(1, 2, timeout=0.1)], rma.WaitTimeout, "another process as rank 1")
    assert capsys.readouterr().err.count("another process as rank 1") == 1


@pytest.mark.parametrize("failing", [0, 1])
def test_all_learn_why_one_rank_cannot_start(begin, monkeypatch, failing):
    def start(rank, size, token, patience, devices):
        return original(rank, size, token, patience, "none" if rank == failing else devices)

    original = _library.start
    monkeypatch.setattr(_library, "start", start)
    ranks = [begin(rank, 3) for rank in range(3)]
    assert_all_raise(ranks, rma.BackendUnavailable, f"'none' for rank {failing}")


def test_rank_0_says_when_it_is_out_of_files(begin, port, monkeypatch):
    def accept(listener):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket.socket, "accept", accept)
    first = begin(0, 2, timeout=10)
    with contextlib.suppress(ConnectionResetError):
        connect(port).close()
    assert_all_raise([first], rma.BackendUnavailable, "ulimit")


def test_a_rank_that_holds_the_gil_is_not_lost():
    def main(team):
        from rmacore.toolkit._tasks import LOCK

        team.barrier()
        if team.rank:
            with LOCK:  # As when a waiting thread has lost the GIL to one that keeps it.
                ctypes.PyDLL(None).sleep(4)
        return team.allreduce(1)

    assert rma.run(main, 2, backend="ucx:messages", options={"peer_timeout": 2}, timeout=60) == [
        2,
        2,
    ]
