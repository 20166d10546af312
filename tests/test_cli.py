"""The ``rmacore`` command."""

import json
import signal

import pytest

from rmacore._cli import main

PRELUDE = "import os, signal, subprocess, sys, time, rmacore as rma\n"


@pytest.fixture
def job(shell):
    """The command that runs lines of Python, after PRELUDE, on ranks."""

    def command(flags, *lines):
        script = shell.write("job.py", PRELUDE + "\n".join(lines))
        return (*shell.rmacore, "run", "--timeout", "30", *flags.split(), script)

    return command


@pytest.mark.parametrize("backend", ["shm", "sim"])
def test_a_script_runs_as_python_would_run_it(shell, backend):
    shell.write("app/beside.py", "WORD = 'beside'")
    shell.write(
        "app/main.py",
        """
        import dataclasses, os, sys, beside, rmacore as rma
        @dataclasses.dataclass
        class Point:
            x: int
        team, second = rma.init(), rma.init()
        mine = team.rank
        total = sum(point.x for point in second.allgather(Point(mine)))
        print(mine, total, team.backend, __name__, os.path.isabs(__file__), beside.WORD, sys.argv)
        sys.exit()
        """,
    )
    argv = ["app/main.py", "-n", "--", "--help", "a b", ":", "'\""]
    done = shell.run(*shell.rmacore, "run", "-n", 3, "--backend", backend, *argv)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == [
        f"{rank} 3 {backend} __main__ True beside {argv}" for rank in range(3)
    ]


def test_lines_stay_whole_and_rank_0_has_the_input(shell, job):
    command = job(
        "-n 4",
        "team = rma.init()",
        "print(team.rank, repr(sys.stdin.read()), file=sys.stderr)",
        "for piece in 10 * [str(team.rank) * 50_000, str(team.rank), '\\n']:",
        "    print(piece, end='', flush=True)",
    )
    done = shell.run(*command, input="text")
    assert sorted(done.stdout.splitlines()) == [str(n // 10) * 50_001 for n in range(40)]
    assert sorted(done.stderr.splitlines()) == ["0 'text'", "1 ''", "2 ''", "3 ''"]


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("1 / 0", 1, 'job.py", line 4, in <module>'),
        ("raise SystemExit(7)", 7, "rmacore: rank 1 exited with status 7"),
        ("sys.exit('a reason')", 1, "a reason\n"),
        ("os._exit(0)", 1, "rmacore: rank 1 exited with status 0"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rmacore: rank 1 was killed"),
    ],
)
def test_the_status_is_the_failing_ranks(shell, job, ending, status, message):
    lines = "team = rma.init()", "never = team.flag()", f"if team.rank == 1: {ending}"
    done = shell.run(*job("-n 3", *lines, "never.wait(1)"))
    assert done.returncode == status
    assert message in done.stderr
    assert done.stderr.count("Traceback") == (ending == "1 / 0")
    assert not shell.leftovers()


def test_a_rank_that_never_joins_ends_the_job(shell, job):
    command = job("-n 2", "if not sys.stdin.read(): rma.init(timeout=float('inf'))")
    done = shell.run(*command, input="only rank 0 gets this")
    assert done.returncode == 1
    assert "rank 0 exited without joining" in done.stderr


def test_teams_stay_open_for_a_scripts_threads_and_exit_handlers(shell, job):
    command = job(
        "-n 2",
        "import atexit, threading",
        "team = rma.init()",
        "atexit.register(lambda: print('handler', team.allreduce(1)))",
        "threading.Timer(0.1, lambda: print('thread', team.allreduce(1))).start()",
    )
    assert sorted(shell.output(*command).splitlines()) == 2 * ["handler 2"] + 2 * ["thread 2"]


def test_ranks_may_all_leave_by_os_exit_after_closing(shell, job):
    assert shell.run(*job("-n 2", "rma.init().close()", "os._exit(0)")).returncode == 0


@pytest.mark.parametrize(
    ("number", "status", "unwound"),
    [(signal.SIGINT, 130, 2), (signal.SIGTERM, 143, 0), (signal.SIGKILL, -9, 0)],
)
def test_a_signal_to_the_launcher_ends_everything(shell, job, number, status, unwound):
    command = job(
        "-n 3 --grace 1",
        "team = rma.init()",
        "never = team.flag()",
        "if team.rank == 0:",
        "    subprocess.Popen(['sleep', '100'])",
        "    signal.signal(signal.SIGINT, signal.SIG_IGN)",
        "try:",
        "    print('ready')",
        "    never.wait(1) if team.rank else time.sleep(100)",
        "finally:",
        "    if team.rank: print('unwound')",
    )
    # A shell that runs the tests in the background makes its children ignore Ctrl-C.
    launcher = shell.start(*command)
    shell.read_lines(launcher, 3)
    launcher.send_signal(number)
    done = shell.finish(launcher)
    assert done.returncode == status
    assert done.stdout.count("unwound") >= unwound
    assert not shell.leftovers()


def test_a_closed_output_ends_the_job(shell, job):
    launcher = shell.start(*job("-n 2", "while True: print('again')"))
    shell.read_lines(launcher, 1)
    launcher.stdout.close()
    assert launcher.wait(timeout=30) == 128 + signal.SIGPIPE
    assert not shell.leftovers()


def test_seeds_stops_at_the_first_that_fails(shell, job):
    count = "with open('runs', 'a') as runs: runs.write('x')", "rma.init()"
    command = job("-n 1 --backend sim --seeds 9", *count, "assert os.path.getsize('runs') != 3")
    done = shell.run(*command)
    assert done.returncode == 1
    assert "seed 2 failed" in done.stdout
    assert done.stderr.count("Traceback") == 1
    assert "all 9 seeds passed" in shell.run(*command).stderr
    assert (shell.folder / "runs").read_text() == 12 * "x"


def test_the_launchers_backend_holds_for_a_script_that_calls_run(shell, job):
    command = job("-n 1 --backend sim", "print(rma.run(lambda team: team.backend, 2))")
    assert shell.output(*command) == "['sim', 'sim']\n"


def test_a_script_cannot_swap_threads_for_processes(shell, job):
    done = shell.run(*job("-n 2 --backend sim", "rma.init('shm')"))
    assert done.returncode == 1
    assert "cannot join ranks that were started for 'sim'" in done.stderr


@pytest.mark.parametrize("backend", ["shm", "sim"])
def test_a_trace_has_the_puts_waits_and_schedules_of_every_rank(shell, job, backend):
    command = job(
        f"-n 2 --backend {backend} --trace out.json",
        "team = rma.init().split(0)",
        "w, flag, stream = team.window(4, 'f8'), team.flag('a \"quoted\" <name>'), team.stream()",
        "peer = w.at(1 - team.rank)",
        "peer[:1].put(team.rank + 1.0, flag=flag)",
        "flag.wait(1)",
        "plan = rma.plan_exchange(team, [(w.local[:1], peer[1:2])])",
        "plan.run()",
        "plan.run(stream=stream)",
        "stream.synchronize()",
        "print(w.local[:2].tolist())",
        "team.barrier()",
        "if team.rank: raise KeyError",
    )
    done = shell.run(*command)
    assert done.returncode == 1
    assert sorted(done.stdout.splitlines()) == ["[1.0, 2.0]", "[2.0, 1.0]"], done.stderr
    assert sorted(path.name for path in shell.folder.iterdir()) == ["job.py", "out.json"]
    events = json.loads((shell.folder / "out.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
    for rank in range(2):
        mine = [span for span in spans if span["pid"] == rank]
        (put,) = (span for span in mine if span["cat"] == "put")
        assert put["args"] == {"target": 1 - rank, "bytes": 8}
        wait = next(span for span in mine if 'a "quoted" <name>' in span["name"])
        schedule = next(span for span in mine if span["cat"] == "schedule")
        assert put["ts"] <= wait["ts"] <= schedule["ts"]
        assert any(span["name"].endswith("(queued)") for span in mine)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "name the script"),
        ("run missing.py", "no such script: 'missing.py'"),
        ("run -n 0 job.py", "size must be from 1"),
        ("run -n two job.py", "invalid int"),
        ("run --backend nope job.py", "no backend named 'nope'"),
        ("run --option nope=1 job.py", "no option 'nope'"),
        ("run --option nope job.py", "KEY=VALUE"),
        ("run --timeout -1 job.py", "0 or more"),
        ("run --seeds 3 job.py", "needs a backend with a seed"),
        ("run --backend sim --seeds 0 job.py", "at least 1"),
        ("run --launcher-args=-x job.py", "no outside launcher"),
        ("run --trace no/folder.json job.py", "No such file"),
        ("run --grace -1 job.py", "--grace must be 0 or more"),
        ("run -n 2 python job.py", "leave out 'python'"),
        ("run --nope job.py", "unrecognized arguments: --nope"),
        ("", "required"),
    ],
)
def test_a_wrong_command_gets_one_clear_message(shell, monkeypatch, capsys, words, message):
    shell.write("job.py", "")
    monkeypatch.chdir(shell.folder)
    monkeypatch.delenv("RMACORE_BACKEND", raising=False)
    try:
        status = main(words.split())
    except SystemExit as usage:
        status = usage.code
    assert status == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["-np 3", "-n3 --backend SHM", "-n 3 --option read_peers=FALSE"])
def test_flags_as_people_type_them(shell, job, flags):
    command = job(flags, "team = rma.init()", "print(team.size, team.backend)")
    assert shell.output(*command) == "3 shm\n" * 3


@pytest.mark.parametrize(
    "words",
    [
        "--trace job.py 100",
        "--trace job.py job.py",
        "--trace old.json missing.py",
        "--trace old.json -n 0 job.py",
        "--trace old.json --backend nope job.py",
        "--trace old.json --launcher-args=-x job.py",
        "--trace new.json --backend sim --option seed=x job.py",
    ],
)
def test_a_wrong_command_with_a_trace_writes_nothing(shell, job, words):
    shell.output(*job("--trace old.json", "rma.init().barrier()"))
    before = {path: path.read_bytes() for path in shell.folder.iterdir()}
    done = shell.run(*shell.rmacore, "run", *words.split())
    assert done.returncode == 2
    assert ("is not a trace" in done.stderr) == words.startswith("--trace job.py")
    assert {path: path.read_bytes() for path in shell.folder.iterdir()} == before


def test_a_trace_replaces_an_earlier_one(shell, job):
    for size in 3, 1:
        shell.output(*job(f"-n {size} --trace out.json", "rma.init().barrier()"))
        events = json.loads((shell.folder / "out.json").read_text())["traceEvents"]
        assert {event["pid"] for event in events} == set(range(size))


def test_the_launcher_imports_no_numpy(shell):
    code = "import sys, rmacore._cli as c; assert c.main() == 0; assert 'numpy' not in sys.modules"
    script = shell.write("job.py", "import rmacore; rmacore.init()")
    shell.output(*shell.python, "-c", code, "run", script)


def test_an_empty_script_loads_only_what_a_team_needs(shell):
    code = "import sys, rmacore; rmacore.init().close(); print(*sys.modules)"
    loaded = shell.output(*shell.rmacore, "run", shell.write("job.py", code)).split()
    ours = ["_cli", "_conformance", "_layouts", "_planners", "_plans", "toolkit._cluster"]
    ours += ["_launch.supervisor", "_launch.trace", "_team.collectives", "_team.routers"]
    others = ["cloudpickle", "importlib.metadata", "ml_dtypes", "mpi4py", "subprocess"]
    assert "rmacore._team.team" in loaded
    assert not {*(f"rmacore.{name}" for name in ours), *others} & {*loaded}


def test_conformance_gets_the_other_arguments_untouched(monkeypatch):
    calls = []
    monkeypatch.setattr("rmacore._conformance.main", lambda *args: calls.append(args) or 5)
    assert main(["conformance", "shm", "-n", "2", "-k", "put and not get", "-n3", "-x"]) == 5
    assert calls == [("shm", [2, 3], ["-k", "put and not get", "-x"])]
