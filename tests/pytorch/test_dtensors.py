"""``plan_tensors`` on DTensors, against PyTorch's own sharding. Needs PyTorch.

Its fake process group plays each rank of a mesh in turn, and a team of one holds all their shards.
"""

import itertools
import math
from contextlib import contextmanager

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import rmacore as rma

PLACEMENTS = [
    Replicate(),
    Shard(0),
    Shard(-1),
    _StridedShard(0, split_factor=2),
    _StridedShard(1, split_factor=3),
]
# Even shards, uneven ones, and empty ones.
SHAPES = [(12, 18), (10, 7), (1, 2)]


@pytest.fixture
def team():
    with rma.init("shm", timeout=30) as team:
        yield team


@contextmanager
def playing(rank, size):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        distributed.destroy_process_group()
        # Or an operation on the next rank's tensor would give it this rank's place in the mesh.
        _clear_sharding_prop_cache()


def numbered(shape):
    return torch.arange(1.0, 1 + math.prod(shape)).reshape(shape)


def check_both_ways(team, wholes, by_rank):
    """All ranks' shards make up the wholes, and the wholes fill each rank's shards."""
    send = {
        name: [rma.Part(each[name], [0] * w.ndim) for each in by_rank] for name, w in wholes.items()
    }
    gathered = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
    rma.plan_tensors(team, send=send, receive=gathered).run()
    for name, whole in wholes.items():
        assert torch.equal(gathered[name], whole), name
    for shards in by_rank:
        expected = {name: -shard.to_local().detach() for name, shard in shards.items()}
        rma.plan_tensors(team, send={name: -w for name, w in wholes.items()}, receive=shards).run()
        for name, shard in shards.items():
            assert torch.equal(shard.to_local(), expected[name]), name


@pytest.mark.parametrize("grid", [(4,), (2, 3), (2, 2, 2)], ids=str)
def test_every_placement(team, grid):
    choices = list(itertools.product(PLACEMENTS, repeat=len(grid)))[:: 4 if len(grid) > 2 else 1]
    cases = {f"{shape} {each}": (shape, each) for shape in SHAPES for each in choices}
    by_rank = []
    for rank in range(math.prod(grid)):
        with playing(rank, math.prod(grid)):
            mesh = init_device_mesh("cpu", grid)
            by_rank.append(
                {
                    name: distribute_tensor(numbered(shape), mesh, each, src_data_rank=None)
                    for name, (shape, each) in cases.items()
                }
            )
    check_both_ways(team, {name: numbered(shape) for name, (shape, _) in cases.items()}, by_rank)


@pytest.mark.parametrize("width", [8, 6])
def test_fsdp2_over_tensor_parallelism(team, width):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, width), nn.Linear(width, 5))

    by_rank = []
    for rank in range(4):
        with playing(rank, 4):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            sharded = parallel.parallelize_module(model(), mesh["tp"], styles, src_data_rank=None)
            by_rank.append(fully_shard(sharded, mesh=mesh["dp"]).state_dict(keep_vars=True))
    assert isinstance(by_rank[0]["0.weight"].placements[0], _StridedShard)
    check_both_ways(team, model().state_dict(), by_rank)


def test_a_mesh_of_some_of_the_ranks(team):
    by_rank, whole = [], numbered((5, 2))
    for rank in range(4):
        with playing(rank, 4):
            mesh = DeviceMesh("cpu", [1, 3])
            by_rank.append({"w": distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)})
    check_both_ways(team, {"w": whole}, by_rank)


def test_shards_that_are_not_the_values_are_refused(team):
    with playing(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        terms = DTensor.from_local(torch.ones(3), mesh, [Partial()])
        uneven = DTensor.from_local(torch.ones(3), mesh, [Shard(0)], shape=(5,), stride=(1,))
        half = DTensor.from_local(torch.ones(3), mesh, [Shard(0)])
    for tensor, words in [
        (terms, r"'w'.*Partial\(sum\).*redistribute"),
        (uneven, r"'w'.*shape \(3,\).*give this rank \(2,\)"),
        (half, r"'w' has shape \(6,\) on rank 0, but \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            rma.plan_tensors(team, send={"w": tensor}, receive={"w": torch.zeros(3)})


def test_parameters_and_dtensors_whose_memory_moves(team):
    with playing(0, 1):
        sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    source, target = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    other = torch.zeros(4)
    send, receive = {"p": source, "d": sharded}, {"p": target, "d": other}
    plan = rma.plan_tensors(team, send=send, receive=receive, cast=True)
    source.data = torch.full((4,), 2.0)
    with pytest.raises(rma.RmaError, match=r"send\['p'\].*bind"):
        plan.run()
    plan.bind(send=send).run()
    assert target.tolist() == [2] * 4

    storage = sharded.to_local().untyped_storage()
    storage.resize_(0)
    with pytest.raises(rma.RmaError, match=r"send\['d'\].*bind"):
        plan.run()
    storage.resize_(16)
    sharded.to_local().fill_(3)
    plan.bind().run()
    assert other.tolist() == [3] * 4


def test_bind_takes_another_dtensor_and_watches_that(team):
    def half(rank, value):
        with playing(rank, 2):
            mesh = init_device_mesh("cpu", (2,))
            return DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)])

    target, new = torch.zeros(2), half(1, 2.0)
    plan = rma.plan_tensors(team, send={"w": half(1, 1.0)}, receive={"w": rma.Part(target, (2,))})
    with pytest.raises(ValueError, match="starts at"):
        plan.bind(send={"w": half(0, 3.0)})
    plan.bind(send={"w": new}).run()
    assert target.tolist() == [2, 2]
    new._local_tensor = torch.zeros(2)  # As FSDP2 does.
    with pytest.raises(rma.RmaError, match=r"send\['w'\].*bind"):
        plan.run()


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int16", "bool", "complex64"]
)
def test_a_window_of_a_pytorch_dtype_is_a_tensor(team, dtype):
    window = team.window((2, 3), getattr(torch, dtype), order="F")
    tensor, values = torch.from_dlpack(window), numbered((2, 3)).to(getattr(torch, dtype))
    assert (window.dtype.name, tensor.dtype, tensor.stride()) == (dtype, values.dtype, (1, 2))
    window.at(0).put(values)
    team.flush()
    window.close()
    assert tensor.tolist() == values.tolist()
