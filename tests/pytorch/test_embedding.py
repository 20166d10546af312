"""PyTorch weights go from three ranks to two others, in processes that rmacore did not start."""

import socket
from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "reshard_weights.py"
EXPECTED = ["server 3 got all 3 updates", "server 4 got all 3 updates"]


def test_under_multiprocessing(shell):
    assert sorted(shell.output(*shell.python, EXAMPLE).splitlines()) == EXPECTED


def test_under_torchrun(shell):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
    torchrun = *shell.python, "-m", "torch.distributed.run", "--nproc-per-node=5", *loopback
    assert sorted(shell.output(*torchrun, EXAMPLE, limit=120).splitlines()) == EXPECTED
