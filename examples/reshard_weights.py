"""Sends GPT-2 from two FSDP2 trainers in float32 to two tensor-parallel servers in bfloat16.

    python examples/reshard_weights.py [MODEL]
    torchrun --nproc-per-node 4 examples/reshard_weights.py [MODEL]
    torchrun --nproc-per-node 2 --nnodes 2 --node-rank N --master-addr HOST examples/...

MODEL is a name on the Hugging Face hub, or a folder. It needs torch and transformers. The servers
check what they get against the full state dict, before and after an optimiser step.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from typing import Any

import torch
from torch import distributed

import rmacore as rma

TRAINERS, SERVERS = 2, 2
MOMENTS = "before the optimiser's step", "after it"
VOCABULARIES = "wte.weight", "lm_head.weight"
PADDING = 128


def share_of(name: str, whole: torch.Tensor, server: int) -> torch.Tensor:
    """What a server keeps of a tensor. GPT-2's matrices are [in, out], and a server's [out, in]."""
    if name.endswith(VOCABULARIES):
        padded = torch.nn.functional.pad(whole, (0, 0, 0, -len(whole) % PADDING))
        return padded.chunk(SERVERS)[server]
    if ".c_attn." in name or ".c_fc." in name:
        runs = whole.t().chunk(3 if ".c_attn." in name else 1)  # q, k and v lie side by side.
        return torch.cat([run.chunk(SERVERS)[server] for run in runs])
    return whole.T.chunk(SERVERS, 1)[server] if name.endswith("c_proj.weight") else whole


def parts_of(name: str, weight: torch.Tensor, server: int, vocabulary: int) -> Any:
    """Where a server's weight lies in the trainers' tensor. This is all that rmacore is told."""
    if name.endswith(VOCABULARIES):
        first = server * len(weight)
        return rma.Part(weight[: max(vocabulary - first, 0)], (first, 0))
    if ".c_attn." in name or ".c_fc." in name:
        runs, row = weight.chunk(3 if ".c_attn." in name else 1), (0,) * (weight.ndim - 1)
        return [
            rma.Part(r.t(), (*row, (n * SERVERS + server) * len(r))) for n, r in enumerate(runs)
        ]
    is_cut = name.endswith("c_proj.weight")
    return rma.Part(weight.T, (server * weight.shape[1], 0)) if is_cut else weight


def train(team: rma.Team, source: str, folder: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2LMHeadModel  # type: ignore[import-not-found,unused-ignore]

    store = distributed.FileStore(f"{folder}/store", TRAINERS)
    distributed.init_process_group("gloo", store=store, rank=team.rank, world_size=TRAINERS)
    mesh = init_device_mesh("cpu", (TRAINERS,))
    model: Any = GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32)
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    team.broadcast({name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})

    plan = rma.plan_tensors(team, send=model.state_dict(keep_vars=True))
    for moment in MOMENTS:
        if moment != MOMENTS[0]:
            tokens = torch.randint(model.config.vocab_size, (1, 16))
            model(tokens, labels=tokens).loss.backward()
            optimiser.step()
        plan.run()
        for tensor in model.state_dict().values():  # Only for the check.
            team.broadcast(tensor.full_tensor())
    distributed.destroy_process_group()


def serve(team: rma.Team, server: int) -> None:
    shapes = team.broadcast(None)
    weights = {
        name: torch.zeros(share_of(name, torch.empty(shape), server).shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }
    weights["lm_head.weight"] = weights["transformer.wte.weight"]

    vocabulary = shapes["lm_head.weight"][0]
    receive = {name: parts_of(name, w, server, vocabulary) for name, w in weights.items()}
    plan = rma.plan_tensors(team, receive=receive, cast=True)
    for moment in MOMENTS:
        last = weights["transformer.h.0.attn.c_attn.weight"].clone()
        plan.run()
        for name, weight in weights.items():
            whole = team.broadcast(None, out=torch.empty(shapes[name]))
            if not torch.equal(weight, share_of(name, whole, server).bfloat16()):
                raise AssertionError(f"server {server} has the wrong {name} {moment}")
        if torch.equal(last, weights["transformer.h.0.attn.c_attn.weight"]):
            raise AssertionError(f"server {server} has no new weights {moment}")
        sys.stdout.write(f"server {server} has all {len(weights)} tensors {moment}: ok\n")


def work(team: rma.Team, source: str) -> None:
    if team.size != TRAINERS + SERVERS:
        raise SystemExit(f"this needs {TRAINERS + SERVERS} ranks, not {team.size}")
    with team, tempfile.TemporaryDirectory() as own_folder:
        folder = team.broadcast(
            own_folder
        )  # The trainers share a host, and their group meets here.
        if team.rank < TRAINERS:
            train(team, source, folder)
        else:
            serve(team, team.rank - TRAINERS)
        team.barrier()


def worker(name: str, rank: int, source: str) -> None:
    work(rma.init("shm", name=name, rank=rank, size=TRAINERS + SERVERS, timeout=600), source)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    source = parser.parse_args().model
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        work(rma.init(), source)
        return 0
    # Forked workers need not each import these again, which takes seconds.
    from transformers import GPT2LMHeadModel  # type: ignore[import-not-found,unused-ignore]  # noqa: F401

    name, process = f"weights-{os.getpid()}", multiprocessing.get_context("fork").Process
    workers = [process(target=worker, args=(name, n, source)) for n in range(TRAINERS + SERVERS)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()
    return 1 if any(each.exitcode for each in workers) else 0


if __name__ == "__main__":
    sys.exit(main())
