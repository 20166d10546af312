"""Round trips with PyTorch's tensors and streams, on a GPU or on the substitute."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cupy
import pytest
import torch

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours


def zeros(size):
    return torch.zeros(size, dtype=torch.int64, device="cuda")


def fill_late(tensor, value):
    """Queues a fill on PyTorch's current stream that happens only after a while."""
    handle = torch.cuda.current_stream().cuda_stream
    stream = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    stream.launch_host_func(time.sleep, 0.05)
    tensor.fill_(value)


@pytest.mark.parametrize(
    "sent_by", ["barrier", "flag", "queued flag", "put", "queued put", "plan", "queued plan"]
)
def test_what_is_on_pytorchs_side_stream_comes_first(team, sent_by):
    left, right = neighbours(team)
    written, copy, arrived = team.window(1, "i8"), team.window(1, "i8"), team.flag()
    plan = rma.plan_exchange(team, [(written.local, copy.at(right))])
    tensor, side, stream = torch.from_dlpack(written), torch.cuda.Stream(), team.stream()
    tensor.fill_(0)  # A kernel's first launch would wait for the stream, and hide a race.
    team.barrier()
    queued = {"stream": stream} if sent_by.startswith("queued") else {}
    with torch.cuda.stream(side):
        fill_late(tensor, team.rank + 1)
        if sent_by == "barrier":
            team.barrier()
        elif sent_by.endswith("flag"):
            arrived.add(rank=right, **queued)
        elif sent_by.endswith("put"):
            copy.at(right).put(written, flag=arrived, **queued)
        else:
            plan.run(**queued)
    stream.synchronize()
    arrived.wait(int(sent_by.endswith(("flag", "put"))))
    place = copy.at(team.rank) if sent_by.endswith(("put", "plan")) else written.at(left)
    assert_holds(place.get(), [left + 1])


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["a tensor", "a wrapper"])
@pytest.mark.parametrize("way", ["the per-thread stream", "PyTorch's stream"])
def test_a_tensor_goes_there_and_back_on_other_streams(team, way, is_wrapped):
    _, right = neighbours(team)
    window, source, out, side = team.window(4, "i8"), zeros(4), zeros(4), torch.cuda.Stream()
    stream = side if way == "PyTorch's stream" else cupy.cuda.Stream.ptds
    names = "__dlpack__", "__dlpack_device__"
    wrapper = SimpleNamespace(**{name: getattr(source, name) for name in names})
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(side):
        fill_late(source, 7)
        window.at(right).put(wrapper if is_wrapped else source, stream=stream)
        window.at(right).get(out, stream=stream)
    stream.synchronize()
    assert out.cpu().tolist() == [7] * 4


def test_a_new_thread_puts_a_tensor_of_the_ranks_gpu(team):
    window, source = team.window(4, "i8"), zeros(4).fill_(3)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(window.at(team.rank).put, source).result()
    assert_holds(window, [3] * 4)


def test_a_tensor_indexes(team):
    window = filled(team, [5, 6, 7])
    assert_holds(window.at(0)[zeros(2).fill_(2)].get(), [7, 7])
