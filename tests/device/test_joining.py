"""Starting on the stand-in driver, and each reason why the backend cannot start."""

import ctypes.util

import pytest
import standin
from cuda.bindings import driver

TRIES = """
    import sys
    import rmacore as rma

    sys.modules.update(dict.fromkeys(sys.argv[2:]))
    try:
        rma.run(print, int(sys.argv[1]), backend="device")
    except rma.BackendUnavailable as error:
        print(error)
"""


def refusal(shell, *hidden, size=1, env):
    message = shell.output(*shell.python, shell.write("tries.py", TRIES), size, *hidden, env=env)
    assert "The same stream code runs on the shm backend" in message
    return message


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has a driver")
def test_without_a_driver_and_cupy_both_are_named(shell):
    message = refusal(shell, "cupy", env={})
    assert "no NVIDIA driver" in message
    assert 'CuPy is missing (run pip install ".[cuda]" in a clone of rmacore' in message


@pytest.mark.parametrize(
    ("hidden", "variables", "cause"),
    [
        (["cuda.bindings"], {}, "cuda-bindings is missing"),
        ([], {"STANDIN_GPUS": "0"}, "sees no GPU"),
        ([], {"STANDIN_DRIVER": "11080"}, "is for CUDA 11.8"),
        ([], {"STANDIN_MAJOR": "6"}, "GPU 0 is sm_60"),
    ],
)
def test_what_is_missing_is_named(shell, hidden, variables, cause):
    assert cause in refusal(shell, *hidden, env=standin.environment() | variables)


def test_gpus_without_peer_access_are_refused(shell):
    message = refusal(shell, size=2, env=standin.environment(lacks=["peer"]))
    assert "rank 0 (0000:01:00.0) has no peer access to that of rank 1" in message


SIGNALS = """
import rmacore as rma

with rma.init("device") as team, team.stream() as stream:
    window, arrived = team.window(2, "i8"), team.flag()
    window.at(0).put(team.xp.arange(2), flag=arrived, stream=stream)
    arrived.wait(1, stream=stream)
    stream.synchronize()
    assert window.local.tolist() == [0, 1]
"""


def test_a_driver_for_cuda_12_needs_the_packages_for_it(shell):
    env = standin.environment() | {"STANDIN_DRIVER": "12020"}
    if driver.CUDA_VERSION < 13000:
        shell.output(*shell.python, "-c", SIGNALS, env=env)
    else:
        assert 'for CUDA 13 (in a new environment, run pip install ".[cuda12]")' in refusal(
            shell, env=env
        )


BY_NAME = """
    import os
    import sys

    import cupy
    import torch

    import rmacore as rma

    rank = int(sys.argv[1])
    exec(sys.argv[2])
    try:
        team = rma.init("device", name=os.getcwd(), rank=rank, size=2)
    except rma.BackendUnavailable as error:
        sys.exit(print(error))
    with team:
        window, stream = team.window(2, "i8"), team.stream()
        window.local[0] = rank + 1
        rma.plan_exchange(team, [(window.local[:1], window.at(1 - rank)[1:])]).run(stream=stream)
        stream.synchronize()
        team.barrier()
        window.at(0)[0].fetch_add(10)
        team.barrier()
        held = window.at(rank).get(), team.window(2, "i8")
        held[1].at(rank).put(window.view(1 - rank))
        gpus = team.allgather((team._transport.gpu_ordinal, cupy.cuda.Device().id))
        print(gpus, held[0].tolist(), held[1].local.tolist())
"""
HIDES = "os.environ['CUDA_VISIBLE_DEVICES'] = str(rank + 1)"


def two_ranks(shell, prelude, **machine):
    command, env = (*shell.python, shell.write("job.py", BY_NAME)), standin.environment(**machine)
    other = shell.start(*command, 1, prelude, env=env)
    output = shell.output(*command, 0, prelude, env=env)
    assert shell.finish(other).returncode == 0
    return output


@pytest.mark.parametrize(
    ("prelude", "gpus"),
    [
        (HIDES, [0, 0]),
        ("cupy.cuda.Device(3 - rank).use()", [3, 2]),
        ("torch.cuda.set_device(2 - 2 * rank)", [2, 0]),
    ],
    ids=["each sees only its own", "chosen by CuPy", "chosen by PyTorch"],
)
def test_a_rank_takes_the_gpu_that_was_chosen_for_it(shell, prelude, gpus):
    expected = f"{[(gpu, gpu) for gpu in gpus]} [21, 2] [2, 1]\n"
    assert two_ranks(shell, prelude, torch=True) == expected


def test_a_hidden_gpu_whose_memory_does_not_open_is_refused_at_the_start(shell):
    assert "cannot open the GPU memory of rank" in two_ranks(
        shell, HIDES, torch=True, lacks=["peer"]
    )


UNDER_MPI = """
    import socket
    from unittest import mock

    import cupy
    import pytest
    from mpi4py import MPI

    import rmacore as rma

    world = MPI.COMM_WORLD
    with rma.init("device") as team:
        assert (team.rank, team.size, cupy.cuda.Device().id) == (world.rank, 2, world.rank)
        with team.split(0, key=-team.rank) as reversed_team:
            assert cupy.cuda.Device().id == world.rank != reversed_team.rank

    with rma.init("device", comm=world.Split(0, -world.rank), options={"gpu": [3, 2]}) as team:
        assert (team.rank, cupy.cuda.Device().id) == (1 - world.rank, 3 - team.rank)
        window = team.window(1, "i8")
        window.at(1 - team.rank).put(team.rank + 1)
        team.barrier()
        assert window.local.get() == 2 - team.rank

        cupy.cuda.Device(0).use()
        elsewhere = cupy.empty(1, "i8")
        with pytest.raises(ValueError, match="is on GPU 0, but this rank uses GPU"):
            window.at(0).put(elsewhere)

    for options, error, text in (
        ({"gpu": 4 * world.rank}, ValueError, "sees GPUs 0 to 3"),
        ({"gpus": 0} if world.rank else {}, ValueError, "no option 'gpus'"),
        ({"gpu": "0"}, TypeError, "a number or a list"),
        ({"waits": "spin"}, ValueError, "auto, kernel, memop"),
    ):
        with pytest.raises(error, match=text):
            rma.init("device", comm=world, options=options)

    with mock.patch.object(socket, "gethostname", lambda: f"node{world.rank}"):
        with pytest.raises(rma.BackendUnavailable, match="one node, but .* node0, node1"):
            rma.init("device", comm=world)
    print("done")
"""


def test_mpiexec_communicators_and_options(shell):
    pytest.importorskip("mpi4py")
    command = *shell.mpiexec(2), *shell.python, "-m", "mpi4py", shell.write("job.py", UNDER_MPI)
    assert shell.output(*command, env=standin.environment()).count("done") == 2


def test_the_real_cupy_has_the_names_that_the_backend_uses():
    cupy = pytest.importorskip("cupy")
    signatures = {
        cupy.cuda.UnownedMemory: "ptr, size_t size, owner, int device_id",
        cupy.cuda.MemoryPointer: "mem, ptrdiff_t offset",
        cupy.cuda.alloc: "alloc(size)",
        cupy.cuda.get_current_stream: "get_current_stream(int device_id=-1)",
        cupy.cuda.Device.use: "use(self)",
        cupy.cuda.Stream.from_external: "from_external(cls, obj)",
        cupy.ndarray: "shape, dtype=float, memptr=None, strides=None, order=",
    }
    for function, signature in signatures.items():
        assert signature in function.__doc__.strip().splitlines()[0]
