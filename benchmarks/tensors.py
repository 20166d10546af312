"""A model's weights, from two trainers in float32 to two tensor-parallel servers in bfloat16.

The shapes are those of distilgpt2, cut as in ``examples/reshard_weights.py``. The trainers write
nothing between transfers, since the weights are far larger than any cache. The servers read theirs.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import Case, Method, NumPyArray, Work, looped, one_copy
from benchmarks.touching import reading

_TRAINERS, _SERVERS = (0, 1), (2, 3)
_MESSAGE_ELEMENTS = 1 << 20

Box = tuple[slice, ...]


class Weight(NamedTuple):
    """Trainers divide its rows. A server takes its share of each of ``fused`` runs of ``axis``."""

    shape: tuple[int, ...]
    axis: int | None = None
    fused: int = 1
    transposed: bool = False

    def held(self, trainer: int) -> Box:
        return self._with(0, _share(0, self.shape[0], trainer))

    def wanted(self, server: int) -> list[Box]:
        if self.axis is None:
            return [self._with(0, slice(0, self.shape[0]))]
        run = self.shape[self.axis] // self.fused
        return [self._with(self.axis, _share(n * run, run, server)) for n in range(self.fused)]

    def values(self, box: Box) -> NumPyArray:
        index = np.ix_(*(np.arange(each.start, each.stop, dtype="f4") for each in box))
        return np.asarray(sum(at * np.float32(0.37 + axis) for axis, at in enumerate(index)))

    def _with(self, axis: int, part: slice) -> Box:
        return tuple(part if n == axis else slice(0, length) for n, length in enumerate(self.shape))


def cases(quick: bool) -> list[Case]:
    model = _model(*((1, 64, 501) if quick else (6, 768, 50257)))
    elements = sum(math.prod(weight.shape) for weight in model.values())
    return [
        Case(
            name="tensors/distilgpt2",
            title=f"{elements / 1e6:.0f} million weights, 2 trainers to 2 servers, to bfloat16",
            rmacore=partial(_rmacore, model),
            torch=partial(_gloo, model),
            # Reading 4 bytes and writing 2 is the traffic of copying 3, which 4 ranks share.
            limit=one_copy(elements * 3 // 4),
            ranks=4,
            must=3,
            must_on_ucx=1.3,
        )
    ]


def _model(layers: int, width: int, vocabulary: int) -> dict[str, Weight]:
    model = {"wte": Weight((vocabulary, width), 0), "wpe": Weight((1024, width))}
    model |= {f"ln_f.{n}": Weight((width,)) for n in range(2)}
    for layer in range(layers):
        model |= {f"{layer}.whole.{n}": Weight((width,)) for n in range(6)}
        model |= {
            f"{layer}.c_attn": Weight((width, 3 * width), 1, 3, True),
            f"{layer}.c_attn.bias": Weight((3 * width,), 0, 3),
            f"{layer}.attn.c_proj": Weight((width, width), 0, 1, True),
            f"{layer}.c_fc": Weight((width, 4 * width), 1, 1, True),
            f"{layer}.c_fc.bias": Weight((4 * width,), 0),
            f"{layer}.mlp.c_proj": Weight((4 * width, width), 0, 1, True),
        }
    return model


def _share(start: int, length: int, index: int) -> slice:
    half = -(-length // 2)
    return slice(start + index * half, start + min((index + 1) * half, length))


class _Rank:
    """A trainer's shards or a server's weights, which are the bits of bfloat16 in one buffer."""

    def __init__(self, model: dict[str, Weight], rank: int) -> None:
        self.model, self.trains, self.index = model, rank in _TRAINERS, rank % 2
        self.shards: dict[str, NumPyArray] = {}
        self.targets: dict[str, list[tuple[Box, NumPyArray]]] = {}
        if self.trains:
            self.shards = {name: w.values(w.held(self.index)) for name, w in model.items()}
        boxes = {} if self.trains else {name: w.wanted(self.index) for name, w in model.items()}
        self.buffer = np.ones(sum(_size(box) for each in boxes.values() for box in each), np.int16)
        used = 0
        for name, each in boxes.items():
            for box in each:
                order: Any = "F" if model[name].transposed else "C"
                view = self.buffer[used : used + _size(box)].reshape(_shape(box), order=order)
                self.targets.setdefault(name, []).append((box, view))
                used += view.size

    def method(self, transfer: Work, **notes: object) -> Method:
        read = reading(self.buffer)
        return Method(looped(transfer, read), partial(self.buffer.fill, -1), self._check, 1, notes)

    def _check(self) -> bool:
        def bfloat16_bits(values: NumPyArray) -> NumPyArray:
            bits = values.view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.int16)

        return all(
            np.array_equal(view, bfloat16_bits(self.model[name].values(box)))
            for name, each in self.targets.items()
            for box, view in each
        )


def _rmacore(model: dict[str, Weight], team: Any, stack: ExitStack) -> dict[str, Method]:
    from ml_dtypes import bfloat16

    import rmacore as rma

    rank = _Rank(model, team.rank)
    send = {
        name: rma.Part(shard, _start(model[name].held(rank.index)))
        for name, shard in rank.shards.items()
    }
    receive = {
        name: [rma.Part(view.view(bfloat16), _start(box)) for box, view in each]
        for name, each in rank.targets.items()
    }
    before = _resident_mib()
    plan = stack.enter_context(rma.plan_tensors(team, send=send, receive=receive, cast=True))
    plan.run()
    extra = team.allreduce(_resident_mib() - before, "max")
    return {"plan_tensors": rank.method(plan.run, **{"most extra MiB": round(extra, 1)})}


def _gloo(model: dict[str, Weight], distributed: Any, stack: ExitStack) -> dict[str, Method]:
    """Only the wanted elements travel, as bfloat16, through buffers that are made once.

    Receives are posted first, and land in place where they can. Each send starts as soon as its
    piece is cast. Either end may be the one to transpose.
    """
    import torch

    rank = _Rank(model, distributed.get_rank())

    def planned(sender_transposes: bool, most: float) -> Work:
        ends = []
        for peer, name, array in _pieces(rank):
            tensor = torch.from_numpy(array)
            tensor = tensor if rank.trains else tensor.view(torch.bfloat16)
            tensor = tensor.T if model[name].transposed and sender_transposes else tensor
            for piece in tensor.chunk(max(math.ceil(tensor.numel() / most), 1)):
                is_in_place = not rank.trains and piece.is_contiguous()
                wire = piece if is_in_place else torch.zeros(piece.shape, dtype=torch.bfloat16)
                ends.append((peer, piece, wire))

        def send() -> None:
            for request in [distributed.isend(wire.copy_(piece), to) for to, piece, wire in ends]:
                request.wait()

        def receive() -> None:
            requests = [distributed.irecv(wire, peer) for peer, _, wire in ends]
            for request, (_, piece, wire) in zip(requests, ends, strict=True):
                request.wait()
                if wire is not piece:
                    piece.copy_(wire)

        return send if rank.trains else receive

    return {
        f"gloo sends{pieces}, the {end} transposes": rank.method(planned(end == "sender", most))
        for end in ("sender", "receiver")
        for pieces, most in (("", math.inf), (" of 2 MiB", _MESSAGE_ELEMENTS))
    }


def _pieces(rank: _Rank) -> Iterator[tuple[int, str, NumPyArray]]:
    """Each peer, and the views of this rank's arrays that the two have in common."""
    for name, weight in rank.model.items():
        for other, peer in enumerate(_SERVERS if rank.trains else _TRAINERS):
            trainer, server = (rank.index, other) if rank.trains else (other, rank.index)
            held = weight.held(trainer)
            for number, wanted in enumerate(weight.wanted(server)):
                own, array = (
                    (held, rank.shards[name]) if rank.trains else rank.targets[name][number]
                )
                common = [
                    slice(max(a.start, b.start) - at.start, min(a.stop, b.stop) - at.start)
                    for a, b, at in zip(held, wanted, own, strict=True)
                ]
                if all(each.start < each.stop for each in common):
                    yield peer, name, array[tuple(common)]


def _start(box: Box) -> list[int]:
    return [each.start for each in box]


def _shape(box: Box) -> list[int]:
    return [each.stop - each.start for each in box]


def _size(box: Box) -> int:
    return math.prod(_shape(box))


def _resident_mib() -> float:
    """Private and shared memory, but not that of mapped files, such as code."""
    status = Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))) / 1024
