"""Layouts, datatypes and errors, made and used through the public names of version 0.1.

``samples.pickle`` holds their pickles in every protocol. It was written by running this file with
commit 03d8065 installed, and must never be written by a later one.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import rmacore as rma
from rmacore import Datatype

STORE = Path(__file__).with_suffix(".pickle")
PROTOCOLS = range(6)


def layouts():
    return {
        "block": rma.Block((7, 6), (2, 1)),
        "block of no axes": rma.Block((), ()),
        "block with counts": rma.Block((7, 6), (1, 2), counts=[None, [0, 6]], ranks=[1, 0]),
        "long block": rma.Block((40,), (20,), ranks=range(19, -1, -1)),
        "cyclic": rma.BlockCyclic((9, 5), (2, 1), 2),
        "cyclic with ranks": rma.BlockCyclic((9, 5), (1, 2), (2, 3), ranks=[1, 0]),
        "boxes": rma.Boxes((4, 5), [np.s_[:3, :], np.s_[1:, -5:]]),
        "boxes with gaps": rma.Boxes((4,), [None, slice(3, 1), slice(2, None)]),
    }


def datatypes():
    vector = Datatype.vector(3, 2, 4, "f8")
    record = np.dtype([("a", "i1"), ("b", ">f4", (2,))], align=True)
    return {
        "contiguous": Datatype.contiguous(3, record),
        "bfloat16": Datatype.contiguous(3, "bfloat16"),
        "vector": vector,
        "hvector": Datatype.hvector(2, 1, 200, vector),
        "indexed": Datatype.indexed([2, 1, 3], [7, 0, 2], "i4"),
        "hindexed": Datatype.hindexed([1, 2], [300, 0], vector),
        "struct": Datatype.struct([1, 2], [0, 96], [vector, "i2"]),
        "subarray": Datatype.subarray([4, 5], [2, 3], [1, 1], "c8", "F"),
        "resized": Datatype.resized(vector, -8, 128),
        "from array": Datatype.from_array(np.zeros((4, 6), "u2")[::2, ::3]),
    }


def caught(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def private_errors(team):
    """Those whose classes have no public name."""
    window, private = team.window(1, "i1"), team.private_flag()
    stale = private.id
    private.close()
    return {
        "out of range": caught(lambda: window.at(0).put(300)),
        "outside the buffer": caught(lambda: rma.typed(window.at(0), "f8")),
        "stale flag": caught(lambda: window.at(0).put(1, flag=stale)),
        "deadlock with a timeout": caught(lambda: team.flag().wait(1)),
    }


def errors():
    plain = ["RmaError", "WaitTimeout", "MismatchError", "ClosedError", "BackendUnavailable"]
    made = {name: getattr(rma, name)("text") for name in [*plain, "RaceError", "DeadlockError"]}
    made["PeerError"], made["RankError"] = rma.PeerError("text", 3), rma.RankError("text", 4)
    made["CapacityError"] = rma.CapacityError("text", [5, 6])
    with rma.init("sim", timeout=1) as team:
        made |= private_errors(team)
    for error in made.values():
        error.add_note("a note")
    return made


def plan_with(team, layout):
    source, target = np.zeros((2, *layout.local_shape(team.rank)))
    rma.plan_reshard(team, source[...], layout, target[...], layout).close()


def used(value):
    """The value, after calls that fill its caches."""
    if isinstance(value, rma.Layout):
        if value.shape:
            rma.run(lambda team: plan_with(team, value), 20, backend="sim", timeout=30)
        value.svg()
    else:
        assert value == Datatype.struct([1], [0], [value])
        rma.pack(rma.typed(np.zeros(1024, "u1"), value))
    return value


def samples():
    fresh = layouts() | datatypes()
    worn = {f"used {name}": used(value) for name, value in (layouts() | datatypes()).items()}
    return fresh | worn | errors()


if __name__ == "__main__":
    if sys.argv[1:] != ["--write"]:
        sys.exit(__doc__)
    pickles = {name: [pickle.dumps(v, p) for p in PROTOCOLS] for name, v in samples().items()}
    STORE.write_bytes(pickle.dumps(pickles))
