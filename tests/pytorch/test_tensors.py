"""CPU tensors as sources, as ``out`` and in plans, with no copy between. Needs PyTorch.

Most tests use a team of one, in this process: PyTorch takes seconds to import.
"""

import numpy as np
import pytest
import torch

import rmacore as rma

DTYPES = ["float32", "bfloat16", "float16", "float64", "complex64", "int64", "uint8", "bool"]
VIEWS = {
    "contiguous": lambda tensor: tensor[:4],
    "transposed": lambda tensor: tensor.reshape(6, 8).T[2:6],
    "stepped": lambda tensor: tensor[1::2],
}


@pytest.fixture
def team():
    with rma.init("shm", timeout=30) as team:
        yield team


def numbers(dtype):
    return (torch.arange(48).reshape(8, 6) % 7).to(getattr(torch, dtype))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [*DTYPES, "float8_e4m3fn"])
def test_a_tensor_as_source_and_as_out(team, dtype, view):
    window, source = team.window((4, 6), dtype), view(numbers(dtype))
    window.at(0).put(source)
    team.flush()
    assert window.local.tolist() == source.tolist()

    whole, expected = torch.zeros_like(numbers(dtype)), torch.zeros_like(numbers(dtype))
    view(expected).copy_(source)
    out = view(whole)
    assert window.at(0).get(out) is out
    assert whole.tolist() == expected.tolist()


def test_expanded_and_0d_tensors_as_sources(team):
    window = team.window((2, 3), "f4")
    window.at(0).put(torch.arange(3.0).expand(2, 3))
    team.flush()
    window.at(0)[1].accumulate(torch.tensor(10.0))
    team.flush()
    assert window.local.tolist() == [[0, 1, 2], [10, 11, 12]]


def test_indexed_and_typed_tensors(team):
    window, tensor = team.window(3, "bfloat16"), numbers("bfloat16")
    window.at(0).put(rma.local(tensor.T)[[5, 0, 2], 1])
    team.flush()
    assert window.local.tolist() == tensor[1, [5, 0, 2]].tolist()
    column = rma.Datatype.vector(3, 1, 6, "bfloat16")
    assert rma.Datatype.from_array(tensor[:3, 0]) == column
    window.at(0).get(rma.typed(tensor, column, offset=2 * 30))
    assert tensor[5:, 0].tolist() == window.local.tolist()


def test_a_region_keeps_its_tensor_alive(team):
    window, source = team.window(10**5, "f4"), rma.local(torch.ones(10**5))
    others = [torch.zeros(10**5) for _ in range(4)]
    window.at(0).put(source)
    team.flush()
    assert window.local.all()
    assert not any(other.any() for other in others)


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.ones(2, requires_grad=True), r"detach\(\)"),
        (torch.nn.Parameter(torch.ones(2)), r"detach\(\)"),
        (torch.tensor([1j, 2j]).conj(), r"resolve_conj\(\)"),
        (torch.tensor([1j, 2j]).conj().imag, r"resolve_neg\(\)"),
        (torch.ones(2).to_sparse(), "in place"),
        (torch.ones(2, device="meta"), "in place"),
        (torch._efficientzerotensor(3)[1:], "no memory"),
        (torch.ones(2, dtype=torch.float64), "float64"),
    ],
    ids=["grad", "parameter", "conjugate", "negative", "sparse", "meta", "zero", "dtype"],
)
def test_a_tensor_that_would_give_wrong_data_is_refused(team, tensor, words):
    window = team.window(2, "f4")
    for call in window.at(0).put, window.at(0).get:
        with pytest.raises(TypeError, match=words):
            call(tensor)
    assert not window.local.any()


def test_an_expanded_tensor_is_no_target(team):
    out = torch.ones(1).expand(2)
    with pytest.raises(ValueError, match=r"overlap|twice|more than once"):
        team.window(2, "f4").at(0).get(out)
    assert out.all()


def test_plans_on_tensors_between_two_ranks():
    def main(team):
        whole = torch.arange(35).reshape(5, 7).to(torch.bfloat16)
        rows, columns = rma.Block((5, 7), (2, 1)), rma.Block((5, 7), (1, 2))
        source = whole[rows.slices(team.rank)].clone()
        target = torch.zeros(columns.local_shape(team.rank)[::-1], dtype=torch.bfloat16).T
        reshard = rma.plan_reshard(team, source, rows, target, columns)
        resharded = []
        for factor in 1, 2:
            source *= factor
            reshard.run()
            resharded.append(torch.equal(target, factor * whole[columns.slices(team.rank)]))

        line = torch.full((4, 2), float(team.rank))[:, 1]
        rma.plan_halo(team, line, rma.Block((4,), (2,)), periodic=True).run()
        blocks = torch.arange(4).reshape(2, 2) + 10 * team.rank
        rma.plan_blocks(team, blocks, np.full(2, 1 - team.rank), [1, 0]).run()
        return resharded, line.tolist(), blocks.tolist()

    assert rma.run(main, 2, timeout=60) == [
        ([True, True], [1, 0, 0, 1], [[12, 13], [10, 11]]),
        ([True, True], [0, 1, 1, 0], [[2, 3], [0, 1]]),
    ]
