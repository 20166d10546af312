"""What only the shm backend does: who copies, and what a rank that has left can no longer give."""

import time

import numpy as np
import pytest

import rmacore as rma

SHAPE = (4, 1 << 16)
ROWS, COLUMNS = rma.Block(SHAPE, (2, 1)), rma.Block(SHAPE, (1, 2))
WHOLE = np.arange(np.prod(SHAPE), dtype="f8").reshape(SHAPE)


def reshard(team, in_windows=(False, False)):
    source, target = (
        team.window(shape, "f8").local if in_window else np.zeros(shape)
        for shape, in_window in zip(
            (ROWS.local_shape(team.rank), COLUMNS.local_shape(team.rank)), in_windows, strict=True
        )
    )
    source[...] = WHOLE[ROWS.slices(team.rank)]
    return rma.plan_reshard(team, source, ROWS, target, COLUMNS), source, target


@pytest.mark.parametrize("read_peers", [True, False])
def test_a_rank_that_starts_and_goes_computing_holds_nobody_up(read_peers, tmp_path):
    def main(team):
        ways = []
        for number, in_windows in enumerate(np.ndindex(2, 2)):
            plan, _, target = reshard(team, in_windows)
            finished = tmp_path / str(number)
            if team.rank == 0:
                plan.start()
                team.barrier()
                deadline = time.monotonic() + 30
                while not finished.exists() and time.monotonic() < deadline:
                    time.sleep(0.005)
                assert finished.exists()
                plan.wait()
            else:
                team.barrier()
                plan.run()
                finished.touch()
            assert np.array_equal(target, WHOLE[COLUMNS.slices(team.rank)])
            ways.append("staged" in plan.explain())
        return ways

    staged = rma.run(main, 2, backend="shm", timeout=60, options={"read_peers": read_peers})[0]
    assert staged[1:] == [False] * 3
    assert staged[0] or read_peers


def test_own_arrays_arrive_wherever_they_lie_in_their_pages():
    def placed(shape, offset):
        memory = np.zeros(8 * np.prod(shape) + 8192, "u1")
        start = -memory.ctypes.data % 4096 + offset
        return memory[start : start + 8 * np.prod(shape)].view("f8").reshape(shape)

    def main(team):
        # A target 8 or 16 bytes further in is read through a buffer on some processors.
        for offset in 0, 8, 16, 32, 4088:
            source = placed(ROWS.local_shape(team.rank), 0)
            target = placed(COLUMNS.local_shape(team.rank), offset)
            source[...] = WHOLE[ROWS.slices(team.rank)]
            with rma.plan_reshard(team, source, ROWS, target, COLUMNS) as plan:
                plan.run()
            assert np.array_equal(target, WHOLE[COLUMNS.slices(team.rank)])

    rma.run(main, 2, backend="shm", timeout=60)


def test_nothing_is_read_from_a_rank_that_gave_its_run_up():
    def main(team):
        plan, source, target = reshard(team)
        if team.rank == 0:
            with pytest.raises(KeyError), plan:
                plan.start()
                raise KeyError
            source[...] = -1
        team.barrier()
        if team.rank == 1:
            with pytest.raises(rma.WaitTimeout):
                plan.run(timeout=0.2)
        team.barrier()
        return target.shape

    assert rma.run(main, 2, backend="shm", timeout=60) == [(4, 1 << 15)] * 2


@pytest.mark.parametrize("wait", ["flag", "any", "schedule"])
def test_waiting_for_a_rank_that_has_returned_raises_instead_of_hanging(wait):
    def main(team):
        flag, (plan, _, _) = team.flag(), reshard(team)
        calls = {"flag": flag.wait, "any": lambda n: rma.wait_any([(flag, n)])}
        if team.rank == 0:
            with pytest.raises(rma.PeerError, match="rank 1 has finished"):
                plan.run() if wait == "schedule" else calls[wait](1)

    rma.run(main, 2, backend="shm", timeout=60)


def test_an_option_of_the_wrong_type_is_refused():
    with pytest.raises(TypeError, match="read_peers must be True or False"):
        rma.init("shm", options={"read_peers": "no"})
