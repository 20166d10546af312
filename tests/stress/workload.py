"""A job to disturb: ``workload.py PHASE`` says when it reaches the phase, and checks all data.

It stays in the phases "puts" and "schedule" for ever. It exits with status 99 on wrong data.
"""

import itertools
import os
import sys

import numpy as np

import rmacore as rma

LENGTH = 20_000


def rounds(phase):
    if phase != sys.argv[1]:
        return range(1, 4)
    print("reached", os.getpid(), flush=True)
    return itertools.count(1)


def check(seen, expected):
    if not np.array_equal(seen, expected):
        print("WRONG DATA", flush=True)
        os._exit(99)


def puts(team):
    window, arrived, taken = team.window(LENGTH, "i8"), team.flag(), team.flag()
    right, left = (team.rank + 1) % team.size, (team.rank - 1) % team.size
    for step in rounds("puts"):
        window.at(right)[:].put(np.arange(LENGTH) + step, flag=arrived)
        arrived.wait(step)
        check(window.local, np.arange(LENGTH) + step)
        taken.add(rank=left)
        taken.wait(step)


def schedule(team):
    whole = np.arange(200 * 200).reshape(200, 200)
    rows, columns = rma.Block(whole.shape, (team.size, 1)), rma.Block(whole.shape, (1, team.size))
    source = whole[rows.slices(team.rank)].copy()
    target = np.zeros(columns.local_shape(team.rank), whole.dtype)
    plan = rma.plan_reshard(team, source, rows, target, columns)
    for step in rounds("schedule"):
        source += 1
        plan.run()
        check(target, whole[columns.slices(team.rank)] + step)


if __name__ == "__main__":
    if sys.argv[1] == "start-up":
        print("reached", os.getpid(), flush=True)
    team = rma.init()
    puts(team)
    schedule(team)
    print("checked", flush=True)
    rounds("shutdown")
