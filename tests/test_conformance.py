"""The conformance suite itself: it catches broken backends, and its runner outlives its ranks."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

TESTS = Path(__file__).resolve().parent


@pytest.fixture
def conformance(tmp_path):
    """Runs the command, and returns its status, its output, and each case's outcome and text."""
    plugin = tmp_path / "rmacore_broken-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: rmacore-broken\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[rmacore]\nbroken = rmacore_broken\n")
    paths = [tmp_path, TESTS / "broken_backends", TESTS.parent / "examples" / "socket_backend"]

    def run(*arguments, cases=None):
        if cases:
            (tmp_path / "test_own.py").write_text(textwrap.dedent(cases))
            arguments += ("test_own.py",)
        report = tmp_path / "report.xml"
        done = subprocess.run(
            [sys.executable, "-m", "rmacore", "conformance", *arguments, f"--junit-xml={report}"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        found = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        outcomes = {
            case.get("name"): (case[0].tag, case[0].text) if len(case) else ("passed", "")
            for case in found
        }
        return done.returncode, done.stdout, outcomes

    return run


def failures(outcomes):
    return {name: text for name, (outcome, text) in outcomes.items() if outcome == "failure"}


# For each fault, a case that must catch it, and how.
FAULTS = {
    "flag-before-data": (
        "test_ordering.py::test_rule_2_a_flag_follows_every_byte_once[word-n2]",
        "AssertionError",
    ),
    "early-completion": (
        "test_ordering.py::test_rule_1_a_source_is_free_when_local_flag_says_so[word-n2]",
        "AssertionError",
    ),
    "wrong-stride": (
        "test_indexing.py::test_put_writes_what_numpy_would_and_nothing_else[basic-n2]",
        "wrong data",
    ),
    "lost-signal": (
        "test_ordering.py::test_rule_2_empty_transfers_raise_their_flags[n2]",
        "did not finish",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches_a_broken_backend(conformance, fault):
    case, symptom = FAULTS[fault]
    limit = "--case-timeout=1" if symptom == "did not finish" else "--case-timeout=60"
    status, output, outcomes = conformance(f"broken:{fault}", "-n", "2", limit, case)
    assert status == 1, output
    assert symptom in failures(outcomes)[case.partition("::")[2]]


def test_the_same_cases_pass_without_the_faults(conformance):
    cases = [case for case, _ in FAULTS.values()]
    status, output, outcomes = conformance("broken:sound", "-n", "2", *cases)
    assert (status, len(outcomes)) == (0, len(FAULTS)), output


def test_a_hang_a_crash_and_a_failure_each_cost_one_case(conformance):
    status, output, outcomes = conformance(
        *("shm", "-n", "2", "--case-timeout=2"),
        cases="""
            import ctypes, faulthandler, pytest

            def stuck_in_c():
                while True:
                    ctypes.PyDLL(None).pause()  # holds the GIL

            def waiting(team):
                # Returns on rank 1, once rank 0 is here to stay.
                flag = team.flag()
                if team.rank == 0:
                    flag.add(rank=1)
                flag.wait(1)

            def test_hang(team):
                waiting(team)
                stuck_in_c()

            def test_crash(team):
                waiting(team)
                faulthandler._sigsegv()

            def test_failure(team):
                waiting(team)
                assert team.rank * 7 == 0

            def test_skip(team):
                pytest.skip("no reason")

            def test_after(team):
                assert team.allreduce(1) == 2
        """,
    )
    failed = failures(outcomes)
    assert status == 1
    assert set(outcomes) - set(failed) == {"test_after[n2]"}, output
    for case, wanted in {
        "test_hang[n2]": ["within 2 s", "in stuck_in_c", "in waiting"],
        "test_crash[n2]": ["rank 1 ended", "Segmentation fault", "in waiting"],
        "test_failure[n2]": ["assert (1 * 7) == 0", "in waiting"],
    }.items():
        for words in wanted:
            assert words in failed[case]
        for stack in failed[case].split("--- rank ")[1:]:
            assert "test_own.py" in stack


def test_sizes_seeds_and_skips(conformance, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the conftest was loaded')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k nothing")
    status, output, outcomes = conformance(
        *("broken:sound", "-n", "1", "-n", "2"),
        cases="""
            import pytest

            @pytest.mark.ranks(least=2)
            def test_seed(team, rng):
                assert len(set(team.allgather(rng.random()))) == 1

            @pytest.mark.needs("async_progress")
            def test_absent(team): ...

            @pytest.mark.needs("threads")
            def test_present(team): ...
        """,
    )
    assert status == 0, output
    assert {name: outcome for name, (outcome, _) in outcomes.items()} == {
        "test_seed[n2]": "passed",
        "test_absent[n1]": "skipped",
        "test_absent[n2]": "skipped",
        "test_present[n1]": "passed",
        "test_present[n2]": "passed",
    }


def test_expected_failures_are_strict(conformance, tmp_path):
    xfails = tmp_path / "xfails.txt"
    xfails.write_text("# known\ntest_own.py::test_bad  # why\ntest_own.py::test_mended[n1]\n")
    cases = "def test_bad(team): assert False\ndef test_mended(team): ..."
    status, output, outcomes = conformance("shm", "-n", "1", f"--xfails={xfails}", cases=cases)
    assert (status, list(failures(outcomes))) == (1, ["test_mended[n1]"]), output

    status, output, _ = conformance("shm", "-n", "1", f"--xfails={xfails}")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "cases that do not exist: test_own.py::test_bad" in output


def test_a_custom_launcher_starts_the_ranks(conformance):
    status, output, outcomes = conformance(
        *("shm", "-n", "1", "--launcher=env RANKS={size}"),
        cases="import os\ndef test_launched(team): assert os.environ['RANKS'] == '1'",
    )
    assert (status, list(outcomes)) == (0, ["test_launched[n1]"]), output


def test_a_backend_that_cannot_start_ends_the_run(conformance):
    status, output, _ = conformance("shm", "--option", "colour=red", "test_team.py")
    assert status != 0
    assert "colour" in output
