"""Moves bytes in a stream's order, between any of GPU and host memory."""

from __future__ import annotations

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from rmacore import api, toolkit
from rmacore_device import _interop, _transfers
from rmacore_device._cuda_stream import CudaStream
from rmacore_device._gpu import Launch
from rmacore_device._heap import Piece
from rmacore_device._rank import RankContext
from rmacore_device._segments import PeerAddresses
from rmacore_device._transfers import GpuTransfer

_STAGE_BYTES = 1 << 20
_MOST_KEPT = 256
_holders = itertools.count(1)

HostStep = Callable[[], bool | None]
"""Work for the CPU. It returns False to be called again later."""


def on_gpu(piece: Piece, nbytes: int, offset: int = 0) -> api.Local:
    """Adjacent bytes of a piece, as kernels address them."""
    return api.Local(api.Form.run(nbytes, offset), piece.address, piece, True)


class Mover(ABC):
    """A stream, with a pinned buffer through which host memory travels."""

    def __init__(self, rank: RankContext, handle: int) -> None:
        self._rank = rank
        self._gpu = rank.gpu
        self._stream = CudaStream(rank.gpu, handle, rank.await_room)
        self._stage: Piece | None = None
        self._codes: weakref.WeakKeyDictionary[api.Form, Piece] = weakref.WeakKeyDictionary()
        self._kept: dict[Hashable, list[Launch]] = {}

    @abstractmethod
    def _in_turn(self, step: HostStep, *, always: bool = False) -> None:
        """Has the CPU do a step after what is on the stream, and before what comes next.

        A failure skips it, unless it is ``always`` due.
        """

    def move(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None = None
    ) -> None:
        """Copies, or reduces."""
        if not source.nbytes:
            return
        stream = self._stream
        for side in (source, target):
            if side.on_device and type(side.owner) is not PeerAddresses:
                _interop.check_reachable(self._gpu, side)
                if (array := _interop.foreign_array(side)) is not None:
                    _interop.follow_producer(self._gpu, array, stream.handle)
                    stream.count(1)
        stream.held += source, target
        if source.on_device and target.on_device:
            stream.launch(*self._kept_launches(source, target, reduction))
        elif target.on_device:
            self._upload(source, target, reduction)
        elif source.on_device:
            self._download(source, target, reduction)
        else:
            self._in_turn(partial(toolkit.copy, source, target, reduction))

    def reduce_into(self, source: api.Local, target: api.Remote, reduction: api.Reduction) -> None:
        """Accumulates in a window."""
        _transfers.element(reduction)
        with self._exclusive(target.rank) if reduction._is_atomic else nullcontext():
            self.move(source, self._rank.segments.local(target), reduction)

    @contextmanager
    def _exclusive(self, rank: int) -> Iterator[None]:
        """Takes turns with the other ranks at atomics on ``rank``, if the GPUs cannot."""
        if self._rank.has_atomics:
            yield
            return
        holder = self._rank.number << 48 | next(_holders)
        self._in_turn(partial(self._rank.counters.lock, rank, holder))
        try:
            yield
        finally:
            self._in_turn(partial(self._rank.counters.unlock, rank, holder), always=True)

    def _address(self, word: api.Word) -> int:
        address, parts = self._rank.segments.word(word)
        self._stream.held.append(parts)
        return address

    def _kept_launches(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None
    ) -> list[Launch]:
        """Building them is most of the host's work, and a solver repeats its transfers."""
        key = (
            (source.address, source.form, source.start, source.nbytes),
            (target.address, target.form, target.start, reduction),
        )
        if (launches := self._kept.get(key)) is None:
            parts = _transfers.parts(GpuTransfer(source, target, reduction))
            launches = [_transfers.single(part, self._code_at) for part in parts]
            # A long form lies in GPU memory, which must be held anew for each transfer.
            forms = [source.form, target.form, *(side.form for part in parts for side in part[:2])]
            if all(form.code.size <= _transfers.INLINE_WORDS for form in forms):
                self._keep(key, launches)
        return launches

    def _keep(self, key: Hashable, launches: list[Launch]) -> None:
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        self._kept[key] = launches

    def _launch(self, transfer: GpuTransfer, before: HostStep | None = None) -> None:
        # Build the launches first: uploading a long form uses the stage that ``before`` fills.
        launches = [_transfers.single(part, self._code_at) for part in _transfers.parts(transfer)]
        if before:
            self._in_turn(before)
        self._stream.launch(*launches)

    def _code_at(self, form: api.Form) -> int:
        piece = self._codes.get(form)
        if piece is None:
            piece = self._rank.gpu.memory.take(form.code.nbytes)
            self.move(toolkit.local_bytes(form.code), on_gpu(piece, form.code.nbytes))
            self._codes[form] = piece
        self._stream.held.append(piece)
        return piece.address

    def _upload(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None
    ) -> None:
        form = source.form
        span = form.high - form.low
        if form.is_regular and span < source.nbytes and span <= _STAGE_BYTES:
            # A broadcast crosses the bus once, and is repeated on the GPU.
            staged, stage = self._staged(span)
            span_here = api.Local(api.Form.run(span, form.low), source.address, source.owner)
            there = replace(source, address=staged.address - form.low, on_device=True)
            self._launch(
                GpuTransfer(there, target, reduction), partial(toolkit.copy, span_here, stage)
            )
            return
        for start, nbytes in _chunks(source.nbytes):
            staged, stage = self._staged(nbytes)
            fill = partial(toolkit.copy, source.cut(start, nbytes), stage)
            self._launch(GpuTransfer(staged, target.cut(start, nbytes), reduction), fill)

    def _download(
        self, source: api.Local, target: api.Local, reduction: api.Reduction | None
    ) -> None:
        for start, nbytes in _chunks(source.nbytes):
            staged, stage = self._staged(nbytes)
            self._launch(GpuTransfer(source.cut(start, nbytes), staged))
            self._in_turn(partial(toolkit.copy, stage, target.cut(start, nbytes), reduction))

    def _staged(self, nbytes: int) -> tuple[api.Local, api.Local]:
        """The start of the stage, for the GPU and for the CPU. Stream order lets one serve all."""
        stage = self._stage = self._stage or self._rank.gpu.pinned.take(_STAGE_BYTES)
        self._stream.held.append(stage)
        return on_gpu(stage, nbytes), api.Local(api.Form.run(nbytes), stage.host, stage)


def _chunks(nbytes: int) -> Iterator[tuple[int, int]]:
    for start in range(0, nbytes, _STAGE_BYTES):
        yield start, min(_STAGE_BYTES, nbytes - start)
