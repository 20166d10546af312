"""The routes at their limits, alone and mixed with mapped memory."""

import time
from unittest import mock

import numpy as np
import pytest
from route_arguments import BRIEF, CASES

import rmacore as rma
from rmacore.toolkit._shortcuts import messenger_address
from rmacore_mpi import _library

pytest.importorskip("mpi4py")


@pytest.mark.parametrize("route", ["messages", "rma"])
def test_routes_mixed_in_one_team(shell, route):
    options = "--option", "ranks_per_node=2", "--option", f"route={route}"
    command = *shell.rmacore, "conformance", "mpi", "-n", 3, *options, CASES, *BRIEF[route]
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


def test_the_one_sided_route_with_a_library_that_is_short_of_something():
    def main(team):
        from mpi4py import MPI

        from rmacore_mpi import _atomics, _windows

        with mock.patch.object(_atomics, "_has_sound_atomics", return_value=False):
            pair = team.split(0)
        words, arrived = pair.window(3, "u8"), pair.flag()
        theirs = words.at(1 - pair.rank)
        for count in range(1, 30):
            theirs[0].put(count, flag=arrived)
            arrived.wait(count)
            assert words.local[0] >= count
            words.at(0)[1].fetch_add(2)
            assert theirs[2].compare_swap(count - 1, count) == count - 1
        pair.barrier()
        assert words.at(0)[1].read_value() == 2 * 2 * 29

        with mock.patch.object(_windows, "MPI", mock.Mock(wraps=MPI)) as library:
            library.Exception, library.ERR_NO_MEM = MPI.Exception, MPI.ERR_NO_MEM
            for code, error in (MPI.ERR_WIN, rma.BackendUnavailable), (MPI.ERR_NO_MEM, MemoryError):
                library.Win.Create.side_effect = MPI.Exception(code)
                with pytest.raises(error, match="mpi:messages"):
                    team.window(1, "i8")
            assert team.split(team.rank).window(1, "i8").at(0)[0].fetch_add(1) == 0

    rma.run(main, 2, backend="mpi:rma", timeout=30)


def test_small_schedules_on_the_one_sided_route_outlast_their_run_numbers():
    def main(team):
        window = team.window((4, 2), "i8")
        pairs = [(window.local[:, 0], window.at(1)[:, 1])] if team.rank == 0 else []
        plan = rma.plan_exchange(team, pairs, op="sum")
        assert "packed and got" in plan.explain()
        for number in range(300):
            window.local[:, 0] = number
            plan.run()
        return window.local[:, 1].tolist()

    assert rma.run(main, 2, backend="mpi:rma", timeout=30) == [[0] * 4, [sum(range(300))] * 4]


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

    rma.run(main, 2, backend="mpi:messages", options={"progress_thread": False}, timeout=30)


def test_a_traced_rank_works_beside_those_that_call_the_messenger_natively(tmp_path):
    def use(team):
        left, right = (team.rank - 1) % 3, (team.rank + 1) % 3
        window, arrived, array = team.window(1, "i8"), team.flag(), np.full((3, 4), team.rank)
        window.at(right).put(team.rank, flag=arrived)
        arrived.wait(1)
        team.barrier()
        assert window.local[0] == left
        for count in 1, 40, 100_000:
            assert np.all(team.allreduce(np.ones(count)) == 3)
        with rma.plan_halo(team, array, rma.Block((3,), (3,)), periodic=True) as halo:
            for _ in range(3):
                halo.run()
        assert array[:, 0].tolist() == [left, team.rank, right]
        with team.router() as router:
            got = router.send(np.full(3, team.rank), [0, 1, 2]).arrays
        assert sorted(got.tolist()) == [0, 1, 2]

    def main(world):
        from mpi4py import MPI

        from rmacore._launch.placement import current_placement
        from rmacore._launch.trace.events import Recorder

        # A leader, its neighbour, and a rank that has a node to itself.
        for traced in range(3):
            recorder = Recorder(str(tmp_path), world.rank) if world.rank == traced else None
            with mock.patch.object(current_placement(), "recorder", recorder):
                team = rma.init(comm=MPI.COMM_WORLD, options={"ranks_per_node": 2}, timeout=20)
            with team:
                assert bool(messenger_address(team._transport)) == (world.rank != traced)
                use(team)

    (tmp_path / "origin").write_text("0")
    rma.run(main, 3, backend="mpi", timeout=30)
