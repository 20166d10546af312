"""Tensors whose memory moves or is freed while rmacore has their address. Needs PyTorch."""

import threading
import weakref

import numpy as np
import pytest
import torch

import rmacore as rma

MOVED = "has moved or been freed"


@pytest.fixture
def team():
    with rma.init("shm", timeout=30) as team:
        yield team


def parameter(values):
    return torch.nn.Parameter(torch.as_tensor(values, dtype=torch.float32), requires_grad=False)


def replace(tensor):
    tensor.data = tensor.data + 100


def free(tensor):
    tensor.untyped_storage().resize_(0)


def free_and_grow(tensor):
    """Returns other tensors, one of which may well have its old memory."""
    nbytes, address = tensor.untyped_storage().nbytes(), tensor.data_ptr()
    others = []
    while tensor.data_ptr() == address:
        free(tensor)
        others.append(torch.full((nbytes // 4,), 7.0))
        tensor.untyped_storage().resize_(nbytes)
    return others


def transpose(tensor):
    tensor.data = tensor.data.T


moves = pytest.mark.parametrize("move", [replace, free, free_and_grow, transpose])
WHOLE = rma.Block((2,), (1,))
PLANS = {
    "array": lambda team, t: rma.plan_halo(team, t, rma.Block((0,), (1,))),
    r"array\[1\]": lambda team, t: rma.plan_allreduce(team, [torch.ones(2), t]),
    "out": lambda team, t: rma.plan_allreduce(team, torch.ones(2, 2), out=t),
    "source": lambda team, t: rma.plan_reshard(team, rma.local(t), WHOLE, t + 0, WHOLE),
    "target": lambda team, t: rma.plan_reshard(team, t + 0, WHOLE, t, WHOLE),
    "blocks": lambda team, t: rma.plan_blocks(team, t, [0, 0], [1, 0]),
    r"send\['w'\]": lambda team, t: rma.plan_tensors(team, send={"w": t}, receive={"w": t + 0}),
    "a tensor": lambda team, t: rma.plan_exchange(
        team, [(rma.local(t), team.window((2, 2), "f4").at(0))]
    ),
}


@moves
@pytest.mark.parametrize("name", PLANS)
def test_a_plan_refuses_to_start_and_names_the_array(team, name, move):
    tensor = parameter([[1, 2], [3, 4]])
    plan = PLANS[name](team, tensor)
    plan.run()
    move(tensor)
    for call in plan.run, plan.start:
        with pytest.raises(rma.RmaError, match=f"{name}.*{MOVED}.*bind"):
            call()


@pytest.mark.parametrize("again", [False, True], ids=["omitted", "given"])
def test_bind_follows_a_tensor_and_lets_its_old_memory_go(team, again):
    values = np.ones(2, "f4")
    source, target, old = parameter(values), parameter([0, 0]), weakref.ref(values)
    plan = rma.plan_reshard(team, source, WHOLE, target, WHOLE)
    del values
    replace(source)
    assert old() is None
    free_and_grow(target)
    plan.bind(*([source, target] * again)).run()
    assert target.tolist() == [101, 101]


@pytest.mark.parametrize("nbytes", [0, 8])
def test_a_tensor_whose_storage_is_too_small_is_refused(team, nbytes):
    tensor = torch.ones(6)[2:]
    plan, window = rma.plan_allreduce(team, tensor), team.window(4, "f4")
    tensor.untyped_storage().resize_(nbytes)
    for call in plan.bind, window.at(0).put, window.at(0).get:
        with pytest.raises(TypeError, match=r"no memory|too small"):
            call(tensor)


def test_a_view_keeps_its_old_storage_but_is_watched_for_a_resize(team):
    tensor, target = parameter([1, 2, 3]), torch.zeros(2)
    view = tensor[1:]
    plan = rma.plan_reshard(team, view, WHOLE, target, WHOLE)
    replace(tensor)
    plan.run()
    assert target.tolist() == [2, 3]
    free(view)
    with pytest.raises(rma.RmaError, match=MOVED):
        plan.run()


@moves
def test_a_kept_region_refuses_every_use(team, move):
    tensor, window = parameter([[1, 2], [3, 4]]), team.window((2, 2), "f4")
    there, local = window.at(0), rma.local(tensor)
    regions = local, local[:, ::-1], local[[1, 0]], rma.typed(tensor, "f4", 4)
    for region in regions:
        there.put(region)
        there.get(region)
    move(tensor)
    for region in regions:
        uses = there.put, there.get, there.accumulate, rma.pack, team.allreduce, team.broadcast
        for use in *uses, rma.Region.get, lambda region: region.put(np.float32(1)):
            with pytest.raises(rma.RmaError, match=MOVED):
                use(region)


@moves
@pytest.mark.parametrize("call", ["put", "get", "accumulate", "run"])
def test_a_queued_operation_fails_its_stream_and_touches_nothing(team, call, move):
    tensor, window = parameter([[1, 2], [3, 4]]), team.window((2, 2), "f4")
    plan, gate = rma.plan_reshard(team, tensor, WHOLE, window, WHOLE), threading.Event()
    with team.stream() as stream:
        stream.launch(gate.wait, 30)
        if call == "run":
            plan.run(stream=stream)
        else:
            getattr(window.at(0), call)(tensor, stream=stream)
        others = move(tensor) or []
        gate.set()
        with pytest.raises(rma.RmaError, match=MOVED):
            stream.synchronize()
    assert not window.local.any()
    assert all((other == 7).all() for other in others)
    if call == "run" and move is replace:
        plan.bind().run()
        assert window.local.tolist() == tensor.tolist()


def test_between_two_ranks():
    def main(team):
        n = 1 << 20
        here, there = rma.Block((2 * n,), (2,)), rma.Block((2 * n,), (2,), ranks=[1, 0])
        source, target = parameter(np.full(n, team.rank + 1)), parameter(np.zeros(n))
        plan, seen = rma.plan_reshard(team, source, here, target, there), []

        def bind_and_run():
            plan.bind().run()
            seen.append(target.unique().tolist())

        # The refusal is local, and the other rank learns of the bind that follows it.
        others = free_and_grow(target) if team.rank else []
        with pytest.raises(rma.RmaError, match=MOVED if team.rank else "rank 1 is in bind"):
            plan.run()
        bind_and_run()
        assert all((other == 7).all() for other in others)

        replace(source)
        bind_and_run()

        # Memory that moves during a run is kept for that run, which then fails.
        plan.start()
        replace(source)
        with pytest.raises(rma.RmaError, match=MOVED):
            plan.wait()
        bind_and_run()
        return seen

    assert rma.run(main, 2, timeout=60) == [[[2], [102], [202]], [[1], [101], [201]]]


def test_named_tensors_are_bound_in_any_order_and_parameters_stay_watched(team):
    def weights(first):
        return {
            name: torch.nn.Parameter(torch.full((2,), first + n)) for n, name in enumerate("ab")
        }

    targets = {name: torch.zeros(2, dtype=torch.bfloat16) for name in "ab"}
    plan = rma.plan_tensors(team, send=weights(1.0), receive=targets, cast=True)
    for first, wrap in (3.0, lambda t: t), (5.0, lambda t: rma.Part(t, (0,))), (7.0, lambda t: t):
        sources = weights(first)
        plan.bind(send={name: wrap(sources[name]) for name in "ba"}).run()
        assert [targets[name].tolist() for name in "ab"] == [[first] * 2, [first + 1] * 2]
    sources = weights(9.0)
    plan.bind(send=sources)
    replace(sources["b"])
    with pytest.raises(rma.RmaError, match=rf"send\['b'\] {MOVED}"):
        plan.run()
    plan.bind(send=sources).run()
    assert targets["b"].tolist() == [110, 110]
