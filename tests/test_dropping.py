"""What every rank has dropped, or left by an exception, is freed. ``RMACORE_BACKEND`` chooses."""

import os
from pathlib import Path

import numpy as np
import pytest

import rmacore as rma

BACKEND = os.environ.get("RMACORE_BACKEND", "shm")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(step, times):
    for _ in range(5):
        step()
    before = resident_bytes()
    for _ in range(times):
        step()
    return resident_bytes() - before


def test_memory_stays_flat_and_counters_are_reused():
    def main(team):
        rows, columns = rma.Block((600, 600), (2, 1)), rma.Block((600, 600), (1, 2))

        # Neither a stream that nobody waits for nor a schedule that one rank broke off matters.
        team.flag().add(rank=team.rank, stream=team.stream())
        kept = rma.plan_reshard(team, np.ones((300, 600)), rows, np.ones((600, 300)), columns)
        if team.rank == 0:
            with pytest.raises(rma.WaitTimeout), kept:
                kept.run(timeout=0.01)

        def reshard():
            source, target = np.ones((300, 600)), np.zeros((600, 300))
            rma.plan_reshard(team, source, rows, target, columns).run()
            assert target.all()

        def leave_window():
            with pytest.raises(KeyError), team.window(1 << 17, "f8") as window, team.flag() as flag:
                window.at(1 - team.rank).put(1.0, flag=flag)
                flag.wait(1)
                raise KeyError

        grown = growth(reshard, 60), growth(leave_window, 60)
        return max(grown), team.private_flag().id % (1 << 16)

    for grown, slot in rma.run(main, 2, backend=BACKEND, timeout=60):
        assert grown < 16 << 20
        assert slot < 30
