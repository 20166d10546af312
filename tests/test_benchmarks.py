"""The benchmark harness must not flatter: it fails wrong results, and finds the best peer."""

import json
import shutil
from pathlib import Path

CASES = """
import time
from benchmarks.case import Case, Method, looped

def sleeper(seconds, right=True):
    return Method(looped(lambda: time.sleep(seconds)), lambda: None, lambda: right)

def broken(team, stack):
    if team.rank == 1:
        raise RuntimeError("on purpose")
    team.barrier()

def all_cases(quick):
    ours = lambda team, stack: {"ours": sleeper(0.002)}
    peers = lambda team, stack: {
        "one": sleeper(0.001), "other": sleeper(0.004), "cheat": sleeper(0, team.rank == 0)
    }
    return [
        Case(name="test/broken", title="", rmacore=broken),
        Case(name="test/race", title="", rmacore=ours, baseline=peers, must=1e9),
    ]
"""


def test_failures_are_reported_and_a_wrong_peer_does_not_count(shell):
    shutil.copytree(Path(__file__).parents[1] / "benchmarks", shell.folder / "benchmarks")
    shell.write("benchmarks/catalogue.py", CASES)
    command = "-m", "benchmarks", "--quick", "--only", "test", "--json", "out.json"
    done = shell.run(*shell.python, *command)
    assert (done.returncode, done.stderr.strip()) == (1, "Failed: test/broken, test/race")

    broken, race = json.loads((shell.folder / "out.json").read_text())["cases"]
    assert "on purpose" in broken["timings"][0]["error"]
    ours, one, other, cheat = race["timings"]
    assert (cheat["error"], cheat["seconds"]) == ("its result is wrong", [])
    best = min(one["median"], other["median"])
    assert ours["ratio_to_best_peer"]["median"] == best / ours["median"]
    assert ours["verdict"] == "MISSED"
    assert not shell.leftovers()
