"""A script under ``rmacore run`` behaves as it does under ``python``."""

import gzip
import os
import zipapp

import pytest

WRITER = """
    import csv, gzip
    team = rma.init()
    def row(n):
        return [n, team.rank]
    writer = csv.writer(open(f"{team.rank}.csv", "w"))
    packed = gzip.open(f"{team.rank}.gz", "wb")
    writer.writerows(map(row, range(3000)))
    packed.write(b"all of it")
"""

SHOW_MAIN = """
import os, sys, rmacore
rank = rmacore.init().rank if "ranks" in os.environ else 0
if rank == 0:
    print(__name__, __package__, __spec__ and __spec__.name, os.path.realpath(__file__))
    print(os.path.realpath(sys.path[0]), sys.argv)
"""


def test_files_left_open_are_written_to_the_end(shell, job):
    shell.output(*job(WRITER))
    for rank in range(2):
        assert len((shell.folder / f"{rank}.csv").read_text().splitlines()) == 3000
        assert gzip.decompress((shell.folder / f"{rank}.gz").read_bytes()) == b"all of it"


def test_a_failing_script_loses_none_of_its_file(shell, job):
    assert shell.run(*job(WRITER + "    raise KeyError", "-n", 1)).returncode == 1
    assert len((shell.folder / "0.csv").read_text().splitlines()) == 3000


@pytest.mark.parametrize("target", ["-m tool", "-m tool.part", "tool", "tool.pyz", "tool/part.py"])
def test_modules_folders_and_archives_start_as_under_python(shell, launcher, target):
    for name in "__main__", "part":
        shell.write(f"tool/{name}.py", SHOW_MAIN)
    zipapp.create_archive(shell.folder / "tool")
    shell.write("tool/__init__.py", "")
    words = [*target.split(), "-n", "--", "-m", "a b"]
    expected = shell.output(*shell.python, *words)
    assert shell.output(*launcher, *words, env={"ranks": ""}) == expected


def test_a_missing_module_is_named(shell, launcher):
    done = shell.run(*launcher, "-m", "no_such_module")
    assert done.returncode != 0
    assert "No module named no_such_module" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("target", ["-m tool", "use.py"])
def test_an_import_that_joins_gets_the_team_or_the_reason(shell, launcher, backend, target):
    shell.write("tool/__init__.py", "import rmacore; team = rmacore.init()")
    for name in "tool/__main__.py", "use.py":
        shell.write(name, "from tool import team; print(team.size)")
    done = shell.run(*launcher, *target.split(), limit=20)
    if backend == "sim":
        assert (done.returncode, done.stdout) == (1, "")
        assert "call init in the script" in done.stderr
    else:
        assert (done.returncode, done.stdout) == (0, "2\n2\n")


def test_thousands_of_arguments(shell, job, backend):
    if backend.startswith("mpi"):
        pytest.skip("mpiexec has limits of its own")
    names = [f"data/file number {n}.npy" for n in range(10_000)]
    assert shell.output(*job("print(len(sys.argv))"), *names) == "10001\n" * 2


def test_an_exit_handler_from_before_init_can_use_the_team(shell, job, processes):
    script = """
        import atexit
        atexit.register(lambda: print(team.allreduce(1)))
        team = rma.init()
    """
    assert shell.output(*job(script)) == "2\n2\n"


def test_workers_of_multiprocessing_find_the_scripts_functions(shell, job, processes):
    script = """
        import multiprocessing
        def square(n):
            return n * n
        if __name__ == "__main__":
            rma.init()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [2, 3]))
    """
    assert shell.output(*job(script)) == "[4, 9]\n" * 2


def test_a_script_may_set_the_threads_of_blas(shell, job, processes):
    script = """
        assert "numpy" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "7"
        rma.init()
    """
    shell.output(*job(script))


def test_ranks_share_the_cores_unless_the_user_has_chosen(shell, job, driver, processes):
    show = "print(os.environ['OMP_NUM_THREADS'], len(os.sched_getaffinity(0)))"
    for command in job(show), driver(f"rma.run(lambda team: {show}, 2)"):
        for line in shell.output(*command).splitlines():
            threads, own_cores = map(int, line.split())
            assert threads == min(own_cores, max(1, len(os.sched_getaffinity(0)) // 2))
    assert shell.output(*job(show), env={"OMP_NUM_THREADS": "5"}).startswith("5 ")


def test_a_users_pmi_settings_reach_the_ranks(shell, job):
    assert shell.output(*job("print(os.environ['PMI_TIME'])"), env={"PMI_TIME": "9"}) == "9\n9\n"


def test_the_subprocess_of_a_rank_is_alone_whatever_started_the_job(shell, job, processes):
    script = """
        subprocess.run([sys.executable, "-c", "import rmacore; print(rmacore.init().size)"])
        print(rma.init().size)
    """
    worker = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "4"}
    assert sorted(shell.output(*job(script), env=worker).split()) == ["1", "1", "2", "2"]


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("exit(3)", 3, "rank 1 exited with status 3"),
        ("raise SystemExit(1)", 1, "rank 1 exited with status 1"),
        ("sys.exit('a reason')", 1, "a reason"),
    ],
)
def test_any_failing_exit_ends_the_job(shell, job, ending, status, message):
    script = f"""
        team = rma.init()
        never = team.flag()
        if team.rank == 1:
            {ending}
        never.wait(1)
    """
    done = shell.run(*job(script), limit=20)
    assert done.returncode == status
    assert message in done.stderr
