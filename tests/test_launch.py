"""``rma.run`` and ``rma.init``. The ranks' functions are closures, so ranks never import pytest."""

import contextlib
import io
import math
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rmacore as rma


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("RMACORE_BACKEND", raising=False)
    monkeypatch.setenv("RMACORE_TIMEOUT", "30")


def failure_of(fn, size, **settings):
    with pytest.raises(rma.RankError) as caught:
        rma.run(fn, size, **settings)
    return caught.value


def test_results_come_in_rank_order_and_nothing_stays():
    factor = 10

    def main(team, offset):
        time.sleep(0.02 * (team.size - team.rank))
        return team.rank * factor + offset, team.backend, os.getpid()

    descriptors = os.listdir("/proc/self/fd")
    values, backends, pids = zip(*rma.run(main, 4, args=(1,)), strict=True)
    assert values == (1, 11, 21, 31)
    assert set(backends) == {"shm"}
    assert len({*pids, os.getpid()}) == 5
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    assert os.listdir("/proc/self/fd") == descriptors


def test_ranks_are_fresh_but_have_the_callers_path_and_folder(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_here.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(math, "set_by_the_caller", True, raising=False)

    def main(team):
        import only_here

        seen = only_here.VALUE, os.getcwd(), hasattr(math, "set_by_the_caller")
        return seen, np.random.random()

    (first, one), (second, other) = rma.run(main, 2)
    assert first == second == (7, str(tmp_path), False)
    assert one != other


def test_large_arguments_and_results():
    data = np.arange(5_000_000)
    results = rma.run(lambda team, data: data + team.rank, 2, args=(data,))
    assert np.array_equal(results[0], data)
    assert np.array_equal(results[1], data + 1)


def test_functions_and_classes_of_main_and_of_a_module_being_imported(shell):
    shell.write(
        "eager.py",
        """
        import rmacore as rma
        def main(team):
            return team.rank
        RANKS = rma.run(main, 2)
        """,
    )
    script = """
        import dataclasses, eager, rmacore as rma
        @dataclasses.dataclass
        class Point:
            x: int
        def main(team):
            return team.allgather(Point(team.rank))
        print(eager.RANKS, rma.run(main, 2) == [[Point(0), Point(1)]] * 2)
        """
    assert shell.output(*shell.python, shell.write("unguarded.py", script)) == "[0, 1] True\n"


def test_the_first_cause_is_reported_and_survivors_see_peer_error(tmp_path):
    class Trouble(Exception):
        pass

    def main(team):
        never = team.flag()
        if team.rank == 2:
            try:
                with team:
                    raise Trouble("the cause", 5)
            finally:
                time.sleep(0.3)  # The survivors report first.
        try:
            never.wait(1)
        except rma.PeerError as error:
            (tmp_path / f"{team.rank} blames {error.rank}").touch()
            raise RuntimeError("wrapped") from error

    error = failure_of(main, 3)
    assert error.rank == 2
    assert type(error.__cause__) is Trouble
    assert error.__cause__.args == ("the cause", 5)
    assert __file__ in str(error)
    assert 'raise Trouble("the cause", 5)' in str(error)
    assert sorted(os.listdir(tmp_path)) == ["0 blames 2", "1 blames 2"]


@pytest.mark.parametrize(
    ("leave", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9 (SIGKILL)"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: os._exit(7), "exited with status 7"),
        (lambda: sys.exit(0), "exited with status 0"),
        (lambda: sys.exit(7), "exited with status 7"),
    ],
)
def test_a_rank_that_leaves_is_the_failure(leave, message):
    error = failure_of(lambda team: leave() if team.rank == 1 else team.barrier(), 3)
    assert error.rank == 1
    assert message in str(error)


def test_a_survivor_that_never_looks_is_killed(tmp_path):
    def main(team):
        (tmp_path / str(os.getpid())).touch()
        team.barrier()
        if team.rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(60)
            (tmp_path / "woke").touch()
        raise KeyError

    assert failure_of(main, 2).rank == 1
    pids = os.listdir(tmp_path)
    assert len(pids) == 2
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_the_death_of_the_ranks_parent_is_a_failure():
    def main(team):
        if team.rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    assert "killed" in str(failure_of(main, 2))


def test_what_cannot_be_pickled():
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def raises(team, with_lock):
        raise ValueError(threading.Lock()) if with_lock else Picky(1, 2)

    lock = threading.Lock()
    with pytest.raises(TypeError, match="picklable"):
        rma.run(lambda team: lock, 1)
    assert "must be picklable" in str(failure_of(lambda team: threading.Lock(), 1))
    assert "cannot be unpickled" in str(failure_of(lambda team: Picky(1, 2), 1))
    assert "raised ValueError" in str(failure_of(raises, 1, args=(True,)).__cause__)
    assert "Picky: 1 and 2" in str(failure_of(raises, 1, args=(False,)).__cause__)


def test_output_goes_to_the_callers_streams_in_whole_lines():
    def main(team):
        for piece in ("é", str(team.rank), "\n", "unfinished"):
            os.write(1, piece.encode())
            team.barrier()
        print("complaint", file=sys.stderr)

    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        rma.run(main, 2)
    assert sorted(out.getvalue().splitlines()) == ["unfinished", "unfinished", "é0", "é1"]
    assert err.getvalue() == "complaint\n" * 2


def test_a_ranks_children_do_not_take_its_place():
    def main(team):
        again = rma.init()
        sizes = [again.size, again.allreduce(1)]
        if team.rank == 1:
            sizes += rma.run(lambda inner: inner.size, 3)
            code = "import rmacore; print(rmacore.init().size)"
            sizes.append(int(subprocess.check_output([sys.executable, "-c", code])))
            if (pid := os.fork()) == 0:
                sys.exit(rma.init().size)
            sizes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        team.barrier()
        return sizes

    assert rma.run(main, 2) == [[2, 2], [2, 2, 3, 3, 3, 1, 1]]


def test_jobs_run_side_by_side_from_threads():
    def job(token):
        return rma.run(lambda team: team.allgather(token), 2)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, "ab")) == [[["a", "a"]] * 2, [["b", "b"]] * 2]


def test_a_rank_may_finish_more_than_the_timeout_after_another():
    def main(team):
        team.split(0)
        time.sleep(1.5 * team.rank)
        return team.rank

    assert rma.run(main, 2, timeout=1) == [0, 1]


def test_the_timeout_is_the_default_of_each_wait():
    error = failure_of(lambda team: team.flag("never").wait(1), 1, timeout=0.1)
    assert isinstance(error.__cause__, rma.WaitTimeout)
    assert "never" in str(error.__cause__)


def test_init_alone_gives_a_team_of_one():
    with rma.init() as one, rma.init() as other:
        assert (one.rank, one.size, one.backend) == (0, 1, "shm")
        assert other is not one


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"size": 0}, ValueError, "size must be from 1"),
        ({"size": 10**6}, ValueError, "not 1000000"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"size": True}, TypeError, "size must be an integer"),
        ({"fn": 3}, TypeError, "function"),
        ({"args": "text"}, TypeError, "tuple"),
        ({"args": np.zeros(3)}, TypeError, "tuple"),
        ({"timeout": -1}, ValueError, "0 or more"),
        ({"timeout": math.nan}, ValueError, "nan"),
        ({"timeout": "5"}, TypeError, "number of seconds"),
        ({"backend": 3}, TypeError, "name"),
        ({"launcher_args": ["-x"]}, ValueError, "no outside launcher"),
    ],
)
def test_run_refuses(settings, kind, message):
    with pytest.raises(kind, match=message):
        rma.run(**{"fn": print, "size": 2, **settings})


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"name": "job"}, ValueError, "go together"),
        ({"rank": 0, "size": 2}, ValueError, "go together"),
        ({"name": "job", "rank": 2, "size": 2}, ValueError, "rank must be from 0 to 1, not 2"),
        ({"name": "job", "rank": "0", "size": 2}, TypeError, "rank must be an integer"),
        ({"name": "", "rank": 0, "size": 1}, ValueError, "empty"),
        ({"name": 5, "rank": 0, "size": 1}, TypeError, "str"),
        ({"name": "job", "rank": 0, "size": 1, "comm": object()}, ValueError, "not both"),
        ({"address": "host:1", "name": "job", "rank": 0, "size": 1}, ValueError, "not both"),
        ({"address": "host:1", "rank": 0}, ValueError, "address, rank and size"),
        ({"address": ("host", 1), "rank": 0, "size": 1}, TypeError, "str"),
        *(
            ({"address": address, "rank": 0, "size": 1}, ValueError, "host:port")
            for address in ("", "host", ":1", "host:0", "host:65536", "tcp://host:1", "::1:1")
        ),
        (
            {"backend": "shm", "address": "localhost:1", "rank": 0, "size": 1},
            rma.BackendUnavailable,
            "by address.*'ucx'",
        ),
        ({"group": "world"}, TypeError, "ProcessGroup"),
        ({"group": "world", "rank": 0}, ValueError, "none of"),
    ],
)
def test_init_refuses(settings, kind, message):
    with pytest.raises(kind, match=message):
        rma.init(**settings)


def test_init_refuses_a_wrong_environment(monkeypatch):
    monkeypatch.setenv("RMACORE_TIMEOUT", "soon")
    with pytest.raises(ValueError, match=r"RMACORE_TIMEOUT.*'soon'"):
        rma.init()
    monkeypatch.setenv("RMACORE_CLAIM", "")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match=r"torchrun.*MASTER_ADDR.*name="):
        rma.init(timeout=1)


JOINED_BY_NAME = """
    import contextlib, multiprocessing, os, sys, threading
    import rmacore as rma

    def main(rank, ending):
        team = rma.init("shm", name=os.getcwd(), rank=rank, size=2, timeout=30)
        never = team.flag()
        if rank == 1:
            exec(ending)
            return
        try:
            never.wait(1) if sys.argv[1] == "abandons" else team.close()
            print("closed")
        except rma.PeerError as error:
            print("lost", error.rank)

    if __name__ == "__main__":
        _, _, ending, how = sys.argv
        if how.isdigit():
            main(int(how), ending)
        else:
            context = multiprocessing.get_context(how)
            for rank in range(2):
                context.Process(target=main, args=(rank, ending)).start()
"""


@pytest.mark.parametrize(
    ("starter", "ending", "verdict"),
    [
        ("python", "pass", "closes"),
        ("python", "sys.exit(0)", "closes"),
        ("python", "with contextlib.suppress(SystemExit): sys.exit(2)", "closes"),
        ("python", "os.fork() or sys.exit(1); os.wait()", "closes"),
        ("python", "raise SystemExit", "closes"),
        ("python", "threading.Thread(target=sys.exit, args=(1,)).start()", "closes"),
        ("python", "sys.exit(3)", "abandons"),
        ("python", "exit(3)", "abandons"),
        ("python", "raise SystemExit(1)", "abandons"),
        ("python", "threading.Thread(target=never.wait, args=(1,)).start(); 1 / 0", "abandons"),
        ("fork", "pass", "closes"),
        ("fork", "1 / 0", "abandons"),
        ("spawn", "pass", "closes"),
        ("spawn", "raise SystemExit(3)", "abandons"),
    ],
)
def test_the_end_of_a_process_that_joined_by_name(shell, starter, ending, verdict):
    command = (*shell.python, shell.write("job.py", JOINED_BY_NAME), verdict, ending)
    if starter == "python":
        watcher = shell.start(*command, 0)
        errors = shell.run(*command, 1).stderr
        out = shell.finish(watcher).stdout
    else:
        done = shell.run(*command, starter)
        out, errors = done.stdout, done.stderr
    assert out == {"closes": "closed\n", "abandons": "lost 1\n"}[verdict], errors
    assert ("ZeroDivisionError" in errors) == ("1 / 0" in ending)
    assert verdict == "abandons" or not errors
