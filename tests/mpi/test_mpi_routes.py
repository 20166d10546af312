"""The routes at their limits, alone and mixed with mapped memory."""

import time
from pathlib import Path

import pytest

import rmacore as rma
from rmacore import api
from rmacore_mpi import _library

pytest.importorskip("mpi4py")

CASES = Path(__file__).with_name("route_cases.py")


@pytest.mark.parametrize("route", ["messages", "rma"])
def test_routes_mixed_in_one_team(shell, route):
    options = "--option", "ranks_per_node=2", "--option", f"route={route}"
    # These take thousands of round trips on that route, and aim at nothing of its own.
    brief = ["-k", "not (layouts or many_schedules or 35000)"] if route == "rma" else []
    command = *shell.rmacore, "conformance", "mpi", "-n", 3, *options, CASES, *brief
    shell.output(*command, limit=180)


def test_a_router_with_mapped_neighbours_and_others(shell):
    options = "--option", "ranks_per_node=2", "--option", "route=messages"
    cases = "test_routers.py", "-k", "staging or only_for or break or test_migrate"
    shell.output(*shell.rmacore, "conformance", "mpi", "-n", 3, *options, *cases, limit=180)


def test_running_out_of_windows_is_an_error_and_plans_and_flags_need_none():
    if _library.vendor() != "MPICH":
        pytest.skip("only MPICH has a fixed number of windows and communicators")

    def main(team):
        from mpi4py import MPI

        taken = []
        with pytest.raises(MPI.Exception):
            while True:
                taken.append(MPI.COMM_SELF.Dup())
        with pytest.raises(MemoryError, match="run out of windows"):
            team.window(1, "f8")
        with pytest.raises(MemoryError, match="run out of communicators"):
            team.split(0)
        for _ in range(4):
            taken.pop().Free()
        window = team.window(2, "f8")
        for _ in range(20):
            team.flag()
            rma.plan_exchange(team, [(window.local[:1], window.at(1 - team.rank)[1:])]).run()
        for comm in taken:
            comm.Free()

    rma.run(main, 2, backend="mpi:rma", timeout=30)


@pytest.mark.parametrize("call", ["run", "wait"])
def test_calls_that_never_have_to_wait_still_serve_every_team(call):
    def main(team):
        other = team.split(0)
        inbox, own, flag = other.window(1, "i8"), team.window(2, "i8"), team.flag()
        plan = rma.plan_exchange(team, [(own.local[:1], own.at(team.rank)[1:])])
        team.barrier()
        if team.rank == 1:
            time.sleep(0.1)
            inbox.at(0).put(7)
        deadline = time.monotonic() + 10
        while team.rank == 0 and not inbox.local[0]:
            assert time.monotonic() < deadline
            plan.run() if call == "run" else flag.wait(0)

    rma.run(main, 2, backend="mpi:messages", timeout=30)


@pytest.mark.parametrize(("peers", "largest"), [(1, 512 << 10), (26, 16 << 10), (999, 0)])
def test_the_buffers_of_persistent_messages_fit_the_staging_of_a_schedule(peers, largest):
    def main(team):
        from rmacore_mpi import _pipes

        rows = api.Local(api.Form.run(8).repeated(1 << 20, 16), 0, None)
        legs = [api.Leg(peer, rows, None, False) for peer in range(peers)]
        size = _pipes.LARGEST_MESSAGE >> _pipes.halvings(api.Exchange("", legs, legs), 2 << 20)
        # Below the least, the schedule goes through the toolkit's staging instead.
        return size * (size >= _pipes.LEAST_MESSAGE)

    assert rma.run(main, 1, backend="mpi", timeout=30) == [largest]
