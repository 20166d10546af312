"""What compiled kernels are lent: views of the ranks' windows, and handles of their flags."""

import ctypes
import shutil
import subprocess
import tempfile
import time

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read, write

RELAY = """
#include <rmacore.h>

#ifdef __cplusplus
extern "C" __global__
#endif
void relay(long long *there, const long long *here, long long value, rmacore_word theirs,
           rmacore_word ours, long long *seen)
{
    *there = value;
    rmacore_flag_add(theirs, 2);
    seen[0] = rmacore_flag_wait(ours, 3, 30.0);
    seen[1] = *here;
    seen[2] = rmacore_flag_wait(ours, 4, 0.01);
}
"""


def relay(team, *arguments):
    include = f"-I{rma.get_include()}"
    if not team.capabilities.host_memory:
        given = tuple(np.uint64(each) if isinstance(each, int) else each for each in arguments)
        team.xp.RawKernel(RELAY, "relay", options=(include,))((1,), (1,), given)
        return
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = "cc", "-shared", "-fPIC", include, "-x", "c", "-", "-o", library.name
        subprocess.run(command, input=RELAY, text=True, check=True, timeout=60)
        kernel = ctypes.CDLL(library.name).relay
    kernel(*(ctypes.c_uint64(x if isinstance(x, int) else x.ctypes.data) for x in arguments))


def test_a_view_is_that_ranks_part_or_none(team):
    def part(rank):
        return np.arange(6 * rank, dtype="i2").reshape(2 * rank, 3) + rank

    window = filled(team, part(team.rank), "F" if team.rank % 2 else "C")
    assert window.view(team.rank) is not None
    for rank in range(team.size):
        if (view := window.view(rank)) is not None:
            assert isinstance(view, team.xp.ndarray)
            assert_holds(view, part(rank))


def test_stores_through_a_view_are_ordered_by_a_flag(team):
    left, right = neighbours(team)
    window, arrived = team.window(3, "i8"), team.flag()
    if (view := window.view(right)) is None:
        window.at(right)[1].put(team.rank + 1)
    else:
        write(view, team.rank + 1, 1)
    arrived.add(rank=right)
    arrived.wait(1)
    assert_holds(window, [0, left + 1, 0])


def test_a_view_may_overlap_the_other_end_of_a_transfer(team):
    _, right = neighbours(team)
    expected = np.arange(6000)
    window = filled(team, expected)
    if (view := window.view(right)) is not None:
        window.at(right)[::-1].put(view)
        window.at(right)[:-2:2].get(view[2::2])
        expected = expected[::-1].copy()
        expected[2::2] = expected[:-2:2].copy()
    team.barrier()
    assert_holds(window.at(right).get(), expected)


def test_a_view_outlives_its_window(team):
    _, right = neighbours(team)
    window = filled(team, [team.rank + 1] * 4)
    view = window.view(right)
    window.close()
    del window
    filled(team, [-1] * 4)
    assert view is None or read(view).tolist() == [right + 1] * 4


def test_views_and_handles_need_a_rank_of_the_team_and_an_open_owner(team):
    window, flag, private = team.window(1, "i8"), team.flag(), team.private_flag()
    assert (private.handle(team.rank) is None) == (flag.handle(team.rank) is None)
    if team.size > 1:
        with pytest.raises(ValueError, match="alone"):
            private.handle(neighbours(team)[1])
    for owner, lend in (window, window.view), (flag, flag.handle):
        for rank, error in (team.size, IndexError), (-1, IndexError), (0.0, TypeError):
            with pytest.raises(error):
                lend(rank)
        owner.close()
        with pytest.raises(rma.ClosedError):
            lend(team.rank)


def test_a_kernel_stores_signals_and_waits(team):
    left, right = neighbours(team)
    window, flag, seen = team.window(1, "i8"), team.flag(), own(team, [-1] * 3)
    view, theirs, ours = window.view(right), flag.handle(right), flag.handle(team.rank)
    assert theirs == flag.handle(right)
    assert theirs is None or (type(theirs) is type(ours) is int and 0 < theirs < 2**63)
    # A rank whose kernel cannot reach the next one does the same from Python.
    has_compiler = shutil.which("cc") or not team.capabilities.host_memory
    by_kernel = has_compiler and theirs is not None and view is not None
    if not by_kernel:
        window.at(right).put(team.rank + 1)
    flag.add(1 if by_kernel else 3, rank=right)
    team.barrier()
    if by_kernel:
        relay(team, view, window.local, team.rank + 1, theirs, ours, seen)
        assert_holds(seen, [1, left + 1, 0])
    flag.wait(3)
    assert flag.value == 3
    assert_holds(window, [left + 1])


@pytest.mark.ranks(least=2)
@pytest.mark.needs("async_progress")
def test_a_waiting_kernel_sees_a_put_from_any_rank(team):
    window, flag, seen = team.window(2, "i8"), team.flag(), own(team, [-1] * 3)
    ours = flag.handle(team.rank)
    has_compiler = shutil.which("cc") or not team.capabilities.host_memory
    if team.rank == team.size - 1:
        # The kernel's own store says that rank 0 has left Python.
        while not window.at(0)[0].fetch_add(0):
            time.sleep(0.002)
        window.at(0)[1].put(7, flag=flag)
    elif team.rank == 0:
        if ours is None or not has_compiler:
            window.at(0)[0].put(1)
            flag.wait(1)
        else:
            relay(team, window.local, window.local[1:], 1, ours, ours, seen)
            assert_holds(seen, [1, 7, 0])
        assert_holds(window, [1, 7])
    team.barrier()
