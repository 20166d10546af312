"""``plan_tensors``: each rank gets the parts that it names, whoever holds them."""

import re

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.floats import astype
from rmacore._conformance.cases.layout_models import KINDS, numbered, placed, random_boxes
from rmacore._conformance.helpers import assert_holds, own, read, write


def bytes_sent(schedule):
    return int(re.search(r"sends (\d+) bytes and", schedule.explain())[1])


def random_box(rng, shape):
    return tuple(slice(*sorted(rng.integers(length + 1, size=2).tolist())) for length in shape)


def start_of(box):
    return [each.start for each in box]


@pytest.mark.parametrize("cast", [False, True])
def test_random_parts_of_random_holdings(team, rng, cast):
    send, receive, checks = {}, {}, []
    for number in range(6):
        shape = tuple(rng.integers(1, 12, number % 3 + 1).tolist())
        whole = numbered(shape, rng.choice(["f4", "f8"] if cast else ["i2", "f4", "c16"]))
        held = random_boxes(rng, shape, team.size).slices(team.rank)
        source = placed(team, rng.choice(KINDS), whole[held])
        send[f"t{number}"], receive[f"t{number}"] = rma.Part(source, start_of(held)), []
        for _ in range(2):
            box = [random_box(rng, shape) for _ in range(team.size)][team.rank]
            kind, dtypes = rng.choice(KINDS), rng.choice(["f2", "bfloat16", "f4", "f8"], team.size)
            # The ranks' windows have one dtype, but their own arrays need not.
            dtype = dtypes[team.rank if kind == "own" else 0] if cast else whole.dtype
            target = placed(team, kind, np.zeros(whole[box].shape, dtype))
            receive[f"t{number}"].append(rma.Part(target, start_of(box)))
            checks.append((source, whole[held], target, whole[box], dtype))
    with rma.plan_tensors(team, send=send, receive=receive, cast=cast) as plan:
        for run in range(2):
            for source, given, *_ in checks:
                write(source, given + run)
            plan.run()
            for *_, target, wanted, dtype in checks:
                assert_holds(target, astype(wanted + run, dtype))


def test_fused_transposed_padded_and_tied_targets(team):
    wholes = {"qkv": numbered((5, 12), "f4"), "embedding": numbered((7, 5), "f4") / 3}
    send = {"unwanted": own(team, np.ones(99)), "scale": own(team, np.array(0.1, "f4"))}
    for name, whole in wholes.items():
        rows = rma.Block(whole.shape, (team.size, 1)).slices(team.rank)
        send[name] = rma.Part(own(team, whole[rows]), start_of(rows))
    fused, padded = (own(team, np.zeros(shape, "f2")) for shape in [(6, 5), (8, 5)])
    scale, half = own(team, np.zeros((), "f2")), team.rank % 2 * 2
    receive = {
        "qkv": [rma.Part(fused[2 * n : 2 * n + 2].T, (0, 4 * n + half)) for n in range(3)],
        "embedding": rma.Part(padded[:7], (0, 0)),
        "head, which nobody sends": padded[:7].T,
        "scale": scale,
    }
    plan = rma.plan_tensors(team, send=send, receive=receive, cast=True)
    plan.run()
    columns = np.add.outer([half, half + 4, half + 8], [0, 1]).ravel()
    assert_holds(fused, wholes["qkv"][:, columns].T.astype("f2"))
    assert_holds(padded, np.r_[wholes["embedding"], np.zeros((1, 5))].astype("f2"))
    assert_holds(scale, np.array(0.1, "f2"))
    assert team.allreduce(bytes_sent(plan)) == team.size * 2 * (30 + 35 + 1)


@pytest.mark.ranks(least=3)
@pytest.mark.parametrize(("count", "length"), [(1, 1 << 17), (6, 10)])
def test_replicas_share_the_work(team, count, length):
    wholes = {f"t{n}": numbered((length,), "f4") + n for n in range(count)}
    send = {name: own(team, whole) for name, whole in wholes.items() if team.rank < 2}
    receive = {name: own(team, 0 * whole) for name, whole in wholes.items() if team.rank == 2}
    plan = rma.plan_tensors(team, send=send, receive=receive)
    plan.run()
    assert bytes_sent(plan) == (team.rank < 2) * count * length * 2
    for name, target in receive.items():
        assert_holds(target, wholes[name])


def test_a_rank_takes_what_it_holds_from_itself(team):
    first = 0 if team.rank == 0 else 2
    send = {"w": rma.Part(own(team, np.full(4 - first, team.rank + 1.0)), (first,))}
    target = team.window(4, "f8")
    rma.plan_tensors(team, send=send, receive={"w": target}).run()
    assert read(target).tolist() == [1, 1, team.rank + 1, team.rank + 1]


def test_nothing_at_all(team):
    rma.plan_tensors(team).run()
    rma.plan_tensors(team, send={"w": []}, receive={"x": own(team, np.zeros((0, 3)))}).run()


def test_a_wrong_argument_on_one_rank_is_raised_on_all(team):
    def zeros(*shape, dtype="f4"):
        return own(team, np.zeros(shape, dtype))

    source, target, is_last = (
        zeros(4, 3),
        own(team, np.ones((4, 3), "f4")),
        team.rank == team.size - 1,
    )
    send = {"w": source, "cut": [rma.Part(zeros(2), (0,)), rma.Part(zeros(2), (3,))]}
    uneven = [rma.Part(zeros(2), (0,)), rma.Part(zeros(2, dtype="f8"), (2,))]
    for wrong, error, message in [
        ({"receive": {"w": target, "v": zeros(2)}}, ValueError, "'v', but no rank holds"),
        ({"receive": {"cut": zeros(5)}}, ValueError, r"element \(2,\) of 'cut'"),
        ({"receive": {"cut": zeros(4)}}, ValueError, r"'cut' has shape \(4,\)"),
        ({"receive": {"w": rma.Part(target, (1, 0))}}, ValueError, r"element \(4, 0\) of 'w'"),
        ({"receive": {"w": target[:3]}}, ValueError, r"'w' has shape \(4, 3\).*\(3, 3\)"),
        ({"receive": {"w": rma.Part(zeros(3), (0,))}}, ValueError, "'w' has 2 axes"),
        ({"receive": {"w": rma.Part(target, (0,))}}, ValueError, "'w'.*as many indices"),
        ({"receive": {"w": rma.Part(target, (-1, 0))}}, ValueError, "start of receive"),
        ({"receive": {"w": target, "v": target[1:]}}, ValueError, "'w'.*'v'.*overlap"),
        ({"receive": {"w": [rma.Part(target[:2], (n, 0)) for n in (0, 2)]}}, ValueError, "overlap"),
        ({"receive": {"w": source}}, ValueError, "overlap"),
        ({"receive": {"w": zeros(4, 3, dtype="f2")}}, TypeError, "'w'.*cast=True"),
        ({"receive": {"w": zeros(4, 3, dtype="i4")}, "cast": True}, TypeError, "'w'.*floating"),
        ({"send": {"v": uneven}, "receive": {"v": zeros(4)}}, TypeError, "'v' is sent as"),
        ({"receive": {"w": [target]}}, TypeError, "must be a Part"),
        ({"receive": {"w": 1.0}}, TypeError, "'w'.*must be a window or an array"),
        ({"receive": {0: target}}, TypeError, "must be strings"),
        ({"receive": [target]}, TypeError, "must map names"),
    ]:
        with pytest.raises(error, match=message):
            rma.plan_tensors(team, **({"send": send} | (wrong if is_last else {})))
    assert read(target).all()
    rma.plan_tensors(team, send=send, receive={"w": target}).run()
    assert not read(target).any()


@pytest.mark.parametrize("order", ["alike", "transposed"])
def test_bind_takes_other_tensors_of_the_same_names(team, order):
    whole, rows = numbered((3 * team.size, 4), "f4"), np.s_[3 * team.rank : 3 * team.rank + 3]

    def sent(shift):
        part = own(team, whole[rows] + shift)
        return {"w": rma.Part(part, (rows.start, 0)), "b": own(team, np.full(2, shift, "f4"))}

    def wanted(transposed=False):
        w = own(team, np.zeros(whole.shape[::-1] if transposed else whole.shape, "f2"))
        w = w.T if transposed else w
        return {"w": w, "tied": w, "b": own(team, np.zeros(2, "f8"))}

    def check(receive, shift):
        assert_holds(receive["w"], (whole + shift).astype("f2"))
        assert_holds(receive["b"], [shift] * 2)

    first, second = wanted(), wanted(order == "transposed")
    plan = rma.plan_tensors(team, send=sent(1), receive=first, cast=True)
    plan.bind(send=dict(reversed(sent(2).items()))).run()
    check(first, 2)
    for wrong, message in [
        ({"send": {"w": sent(3)["w"]}}, "lacks 'b'"),
        ({"send": sent(3) | {"c": first["b"]}}, "has 'c'"),
        ({"send": sent(3) | {"w": rma.Part(sent(3)["w"].array, (0, 1))}}, "starts at"),
        ({"receive": wanted() | {"tied": wanted()["w"]}}, "tied to 'w'"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan.bind(**(wrong if team.rank == team.size - 1 else {}))
    plan.bind(send=sent(4), receive=second).run()
    check(first, 2)
    check(second, 4)


@pytest.mark.needs("host_memory")
def test_bind_refuses_to_untie_a_reversed_view(team):
    target = np.zeros(4)
    plan = rma.plan_tensors(
        team, send={"w": np.arange(4.0)}, receive={"w": target, "tied": target[::-1]}
    )
    with pytest.raises(ValueError, match="tied to 'w'"):
        plan.bind(receive={"w": np.zeros(4), "tied": np.zeros(4)[::-1]})


def test_bind_takes_lists_of_other_parts_that_start_alike(team):
    def halves(*starts):
        arrays = [own(team, np.zeros(2)) for _ in starts]
        return arrays, {"w": [rma.Part(a, (s,)) for a, s in zip(arrays, starts, strict=True)]}

    (old, planned), (new, bound) = halves(0, 2), halves(0, 2)
    plan = rma.plan_tensors(team, send={"w": own(team, np.arange(1.0, 5))}, receive=planned)
    for starts, message in [((2, 0), "starts at"), ((0,), "1 array"), ((0, 2, 2), "3 array")]:
        with pytest.raises(ValueError, match=message):
            plan.bind(receive=halves(*starts)[1])
    plan.bind(receive=bound)
    bound["w"].clear()
    plan.bind().run()
    assert [read(each).tolist() for each in (*old, *new)] == [[0, 0], [0, 0], [1, 2], [3, 4]]


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "float8_e4m3fn"])
def test_a_window_exports_its_part_by_dlpack(team, dtype):
    class Exported:
        def __getattr__(self, name):
            return getattr(window, name if name.startswith("__dlpack") else "no such thing")

    window, copy = team.window((2, 3), dtype, order="F"), team.window((2, 3), dtype)
    write(window, numbered((2, 3)).astype(dtype))
    copy.at(team.rank).put(Exported())
    team.flush()
    assert_holds(copy, numbered((2, 3)).astype(dtype))
