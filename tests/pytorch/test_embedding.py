"""GPT-2 goes from FSDP2 trainers to servers, in processes that rmacore did not start.

It is a tiny one in a folder, or with ``RMACORE_FULL`` distilgpt2 from the hub.
"""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "reshard_weights.py"
FULL = bool(os.environ.get("RMACORE_FULL"))
TINY = {"model_type": "gpt2", "n_layer": 2, "n_embd": 40, "n_head": 2, "vocab_size": 201}


@pytest.fixture
def tiny(tmp_path):
    """Loading draws the weights that the file lacks, which spares this process the import."""
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    save_file({"wte.weight": torch.randn(201, 40)}, tmp_path / "model.safetensors")
    return tmp_path


def expected(tensors):
    moments = "after it", "before the optimiser's step"
    return [f"server {n} has all {tensors} tensors {each}: ok" for n in (0, 1) for each in moments]


def test_under_multiprocessing(shell, tiny):
    model, tensors = ([], 77) if FULL else ([tiny], 29)
    output = shell.output(*shell.python, EXAMPLE, *model, limit=600)
    assert sorted(output.splitlines()) == expected(tensors)


@pytest.mark.skipif(not FULL, reason="five imports of PyTorch take half a minute")
def test_under_torchrun(shell, tiny):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
    torchrun = *shell.python, "-m", "torch.distributed.run", "--nproc-per-node=4", *loopback
    assert sorted(shell.output(*torchrun, EXAMPLE, tiny, limit=300).splitlines()) == expected(29)


def test_rmacore_itself_imports_neither_library(shell):
    script = """
        import sys
        import numpy as np
        import rmacore as rma

        with rma.init("shm") as team:
            target = team.window(2, "bfloat16")
            rma.plan_tensors(team, send={"w": np.ones(2)}, receive={"w": target}, cast=True).run()
        print(sys.modules.keys() & {"torch", "jax"})
    """
    assert shell.output(*shell.python, shell.write("script.py", script)) == "set()\n"


@pytest.mark.skipif(not FULL, reason="it needs root, and six imports of PyTorch")
def test_under_torchrun_on_two_hosts(shell, tiny):
    pytest.importorskip("libucx")
    launcher = (
        EXAMPLE.parents[1] / "tests" / "two-hosts",
        Path(sys.executable).with_name("torchrun"),
    )
    output = shell.output(*launcher, 2, *shell.python, EXAMPLE, tiny, limit=300)
    assert sorted(output.splitlines()) == expected(29)
