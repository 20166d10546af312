"""What only the shm backend does: who copies, and what a rank that has left can no longer give."""

import ctypes
import mmap
import time

import numpy as np
import pytest

import rmacore as rma

SHAPE = (4, 1 << 17)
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


def shift_right(team, length):
    """From rank 0 to every second element of rank 1's window."""
    source, target = np.zeros(length), team.window((length, 2), "f8")
    pairs = [(rma.local(source), target.at(1)[:, 0])] if team.rank == 0 else []
    return rma.plan_exchange(team, pairs), source, target.local[:, 0]


def test_a_sender_that_packs_runs_one_ahead_and_no_further():
    def main(team):
        plan, source, target = shift_right(team, 1000)
        assert "packed" in plan.explain()
        if team.rank == 0:
            source[:] = 1
            plan.run()
            source[:] = 2
            with pytest.raises(rma.WaitTimeout, match=r"rank\(s\) 1 have not"):
                plan.run(timeout=0.05)
            team.barrier()
            for value in range(3, 2000):
                plan.run()
                source[:] = value
            return
        team.barrier()
        assert not target.any()
        for value in range(1, 1999):
            plan.run()
            assert np.all(target == value)

    rma.run(main, 2, backend="shm", timeout=60)


def test_ranks_that_swap_short_legs_never_overwrite_a_buffer_in_use():
    def main(team):
        u = team.window((3, 512), "f8").local
        halo = rma.plan_halo(team, u, rma.Block((2,), (2,)))
        assert "packed" in halo.explain()
        for value in range(2000):
            u[1] = value
            halo.start()
            if value % 100 == team.rank:
                time.sleep(0.001)
            halo.wait()
            assert np.all(u[0 if team.rank else 2] == value)

    rma.run(main, 2, backend="shm", timeout=60)


def test_a_long_leg_by_any_route_holds_back_the_sender_of_a_short_one():
    length = 1 << 17
    halves = slice(4), slice(4, length)
    before, after = (rma.Boxes((length,), [(part,) for part in halves[::way]]) for way in (1, -1))

    def main(team):
        for in_windows in np.ndindex(2, 2):
            shapes = before.local_shape(team.rank), after.local_shape(team.rank)
            source, target = (
                team.window(shape, "f8").local if in_window else np.zeros(shape)
                for shape, in_window in zip(shapes, in_windows, strict=True)
            )
            plan = rma.plan_reshard(team, source, before, target, after)
            assert "packed" in plan.explain()
            for value in range(20):
                source[:] = value
                plan.start()
                if value % 4 == team.rank:
                    time.sleep(0.001)
                plan.wait()
                assert np.all(target == value)

    rma.run(main, 2, backend="shm", timeout=60)


def test_beyond_a_page_only_small_legs_of_short_runs_are_packed_between_windows():
    def main(team):
        square, peer = team.window((2, 40, 40), "f8"), 1 - team.rank
        routes = [shift_right(team, length)[0].explain() for length in (1 << 16, (1 << 16) + 1)]
        for turned in square.local[1], square.local[1].T:
            layouts = (rma.Block((80, 40), (2, 1), ranks=ranks) for ranks in ([0, 1], [1, 0]))
            plan = rma.plan_reshard(team, square.local[0], next(layouts), turned, next(layouts))
            routes.append(plan.explain())
        pairs = [(square.local[0, :, :3], square.at(peer)[1, :, :3])]
        return ["packed" in text for text in (*routes, rma.plan_exchange(team, pairs).explain())]

    assert rma.run(main, 2, backend="shm", timeout=60)[0] == [True, False, False, False, True]


def test_packed_and_staged_legs_share_one_budget():
    def main(team):
        lengths = [1 << 16, 1 << 22]
        sources = [np.full(length, team.rank + 1.0) for length in lengths]
        targets = [np.zeros(length) for length in lengths]
        before, after = (
            [rma.Block((2 * length,), (2,), ranks=ranks) for length in lengths]
            for ranks in ([0, 1], [1, 0])
        )
        plan = rma.plan_reshard(team, sources, before, targets, after)
        plan.run()
        assert all(np.all(target == 2 - team.rank) for target in targets)
        return plan.explain()

    text = rma.run(main, 2, backend="shm", timeout=60, options={"read_peers": False})[0]
    assert "packed and staged" in text
    assert f"scratch: {2 << 20} bytes" in text


def test_a_staged_transpose_whose_rows_do_not_divide_the_chunks():
    whole = np.arange(1001 * 998, dtype="f4").reshape(1001, 998)
    rows, columns = rma.Block(whole.shape, (2, 1)), rma.Block(whole.shape, (1, 2))

    def main(team):
        source = whole[rows.slices(team.rank)].copy()
        target = np.zeros(columns.local_shape(team.rank), "f4", order="F")
        plan = rma.plan_reshard(team, source, rows, target, columns)
        assert "staged" in plan.explain()
        for sign in -1, 1:
            source *= -1
            plan.run()
            assert np.array_equal(target, sign * whole[columns.slices(team.rank)])

    rma.run(main, 2, backend="shm", timeout=60)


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

    assert rma.run(main, 2, backend="shm", timeout=60) == [(4, 1 << 16)] * 2


def test_a_failed_read_is_an_error_on_both_ranks_and_bind_mends_the_plan():
    def main(team):
        first, second = (rma.Block((1 << 20,), (1,), ranks=[rank]) for rank in range(2))
        array = np.frombuffer(mmap.mmap(-1, 1 << 20), "u1")
        arrays = (None, array) if team.rank else (array, None)
        plan = rma.plan_reshard(team, arrays[0], first, arrays[1], second)
        if "read by the receiver" not in plan.explain():
            return None
        if team.rank == 0:
            # To a reader it is now as memory that has been freed.
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(array.ctypes.data), array.nbytes, 0)
        with pytest.raises(rma.PeerError, match="cannot read" if team.rank else "rank 1"):
            plan.run()
        team.barrier()
        plan.bind(None if team.rank else np.ones(1 << 20, "u1")).run()
        return not team.rank or bool(array.all())

    results = rma.run(main, 2, backend="shm", timeout=60)
    if None in results:
        pytest.skip("this system lets no process read another")
    assert results == [True, True]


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
