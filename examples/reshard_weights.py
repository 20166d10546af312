"""Sends PyTorch weights from three trainers, which hold rows, to two servers, which hold columns.

    python examples/reshard_weights.py
    torchrun --nproc-per-node 5 examples/reshard_weights.py

rmacore starts none of these processes: they find each other by name.
"""

import multiprocessing
import os
import sys

import torch

import rmacore as rma

TRAINERS, SERVERS = (0, 1, 2), (3, 4)
SIZE = len(TRAINERS) + len(SERVERS)
SHAPES = [(250, 64), (64, 129)]
STEPS = 3


def whole_weights(step: int) -> list[torch.Tensor]:
    """Stands in for training, and lets the servers check what they get."""
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in SHAPES]


def worker(name: str, rank: int) -> None:
    by_rows = [rma.Block(shape, (len(TRAINERS), 1), ranks=TRAINERS) for shape in SHAPES]
    by_columns = [rma.Block(shape, (1, len(SERVERS)), ranks=SERVERS) for shape in SHAPES]
    trains = rank in TRAINERS
    layouts = by_rows if trains else by_columns
    shards = [torch.zeros(layout.local_shape(rank), dtype=torch.bfloat16) for layout in layouts]

    with rma.init("shm", name=name, rank=rank, size=SIZE, timeout=60) as team:
        # Planned once. Each run reads and writes the tensors in place.
        update = rma.plan_reshard(
            team, shards if trains else None, by_rows, None if trains else shards, by_columns
        )
        for step in range(STEPS):
            wholes = whole_weights(step)
            mine = [whole[each.slices(rank)] for whole, each in zip(wholes, layouts, strict=True)]
            if trains:
                for shard, trained in zip(shards, mine, strict=True):
                    shard.copy_(trained)
            update.run()
            if not all(map(torch.equal, shards, mine)):
                raise AssertionError(f"rank {rank} has the wrong weights after step {step}")
    if not trains:
        sys.stdout.write(f"server {rank} got all {STEPS} updates\n")


def main() -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # No other job on this machine can have torchrun's port.
        worker(f"weights-{os.environ['MASTER_PORT']}", int(os.environ["RANK"]))
        return 0
    name = f"weights-{os.getpid()}"
    workers = [multiprocessing.Process(target=worker, args=(name, rank)) for rank in range(SIZE)]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
    return 1 if any(process.exitcode for process in workers) else 0


if __name__ == "__main__":
    sys.exit(main())
