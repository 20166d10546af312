"""Starting and ending: ``init``, failures, Ctrl-C, the application's threads, and sweeps."""

import ctypes
import signal
import threading
import time

import pytest

import rmacore as rma


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_init_alone_gives_a_team_of_one():
    for seed in range(3):
        with rma.init("sim", options={"seed": seed}) as team, rma.init("sim") as other:
            window, flag, stream = team.window(1, "i8"), team.flag(), team.stream()
            window.at(0).put(7, flag=flag, stream=stream)
            flag.wait(1)
            assert (team.size, window.local[0], other.split(0).allreduce(2)) == (1, 7, 2)
            with pytest.raises(rma.DeadlockError):
                flag.wait(2)


def test_threads_of_something_else_cannot_join():
    with pytest.raises(rma.BackendUnavailable, match="by name"):
        rma.init("sim", name="job", rank=0, size=2)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"seed": 1.5}, TypeError),
        ({"races": "no"}, TypeError),
        ({"watch_bytes": -1}, ValueError),
        ({"sead": 1}, ValueError),
    ],
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        rma.run(print, 2, backend="sim", options=options)


SURVIVORS = {
    "waits": lambda team, word, flag: flag.wait(1),
    "tests": lambda team, word, flag: flag.test(1),
    "reads": lambda team, word, flag: word.read_value(),
    "spins": lambda team, word, flag: word.compare_swap(1, 2),
}


@pytest.mark.parametrize("survivor", SURVIVORS)
def test_a_failure_releases_the_other_ranks(survivor):
    lost = []

    def main(team):
        word, flag = team.window(1, "u8").at(1)[0], team.flag()
        if team.rank == 1:
            raise KeyError("first")
        try:
            while True:
                SURVIVORS[survivor](team, word, flag)
        except rma.PeerError as error:
            lost.append(error.rank)
            raise

    with pytest.raises(rma.RankError, match="rank 1 raised KeyError"):
        rma.run(main, 3, backend="sim")
    assert lost == [1, 1]


def test_a_survivor_that_never_calls_again_is_ended():
    def main(team):
        flag = team.flag()
        if team.rank == 1:
            raise KeyError("first")
        with pytest.raises(rma.PeerError):
            flag.wait(1)
        while True:
            time.sleep(0.01)

    with pytest.raises(rma.RankError, match="rank 1 raised KeyError"):
        rma.run(main, 2, backend="sim")


def test_another_ranks_object_is_refused():
    teams = {}

    def main(team):
        teams[team.rank] = team
        team.barrier()
        teams[0].flush()

    with pytest.raises(rma.RankError, match="rank 1 used an object of rank 0"):
        rma.run(main, 2, backend="sim")


def test_a_thread_that_has_yet_to_signal_is_no_deadlock():
    def main(team):
        flag = team.flag()
        threading.Timer(0.05, lambda: flag.add(rank=1 - team.rank)).start()
        flag.wait(1)
        return flag.value

    assert rma.run(main, 2, backend="sim") == [1, 1]


def test_a_rank_that_sleeps_until_its_kernel_has_run_loses_its_turn():
    def main(team):
        ran = []
        team.stream().launch(ran.append, True)
        while not ran:
            time.sleep(0.01)
        return ran

    assert rma.run(main, 1, backend="sim") == [[True]]


def test_a_kernels_direct_store_releases_a_stream_and_orders_its_data():
    def main(team):
        word, data = team.window(1, "u8").at(0)[0], team.window(1, "i8")
        one, two = team.stream(), team.stream()

        def kernel():
            data.local[0] = 7
            ctypes.c_uint64.from_address(word.address).value = 1

        word.wait_value(1, stream=one)
        got = data.at(0).get(stream=one)
        two.launch(kernel)
        one.synchronize()
        return got.tolist()

    for seed in range(4):
        assert rma.run(main, 1, backend="sim", options={"seed": seed}) == [[7]]


def test_a_rank_that_never_joins_ends_the_job(shell):
    script = shell.write(
        "job.py",
        """
        import sys
        import rmacore as rma

        if vars(sys).setdefault("first", globals()) is globals():
            rma.init()
        """,
    )
    done = shell.run(*shell.rmacore, "run", "--backend", "sim", script)
    assert done.returncode == 1
    assert "ended without joining" in done.stderr


@pytest.mark.parametrize("loop", ["flag.test(1)", "pass"])
def test_ctrl_c_ends_the_job(shell, loop):
    script = shell.write(
        "job.py",
        f"""
        import rmacore as rma

        team = rma.init()
        flag = team.flag()
        flag.wait(1, stream=team.stream())
        if team.rank == 0:
            print("running", flush=True)
            while True:
                {loop}
        flag.wait(1)
        """,
    )
    process = shell.start(*shell.rmacore, "run", "--backend", "sim", script)
    shell.read_lines(process, 1)
    process.send_signal(signal.SIGINT)
    done = shell.finish(process)
    assert done.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
    assert "Exception in thread" not in done.stderr


def test_a_sweep_prints_the_first_seed_that_fails_and_that_replays(shell):
    script = shell.write(
        "job.py",
        """
        import rmacore as rma

        team = rma.init()
        ticket = team.window(1, "i8").at(0)[0].fetch_add(1)
        assert team.allgather(ticket) != [2, 1, 0], "the last rank came first"
        """,
    )
    run = (*shell.rmacore, "run", "-n", 3, "--backend", "sim")
    sweep = shell.run(*run, "--seeds", 50, script)
    assert sweep.returncode == 1
    seed = int(sweep.stdout.rpartition("seed=")[2])
    assert "came first" in shell.run(*run, "--option", f"seed={seed}", script).stderr
    assert shell.run(*run, "--seeds", seed, script).returncode == 0
