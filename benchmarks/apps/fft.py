"""A 3-D FFT of complex128 on slabs. A step transforms a cube, and transforms it back.

A rank holds whole planes of the signal, and whole lines along the first axis of the spectrum.
"""

from __future__ import annotations

import importlib.util
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import rmacore as rma
from benchmarks import peers, shared_memory
from benchmarks.apps.application import Application
from benchmarks.case import Method, NumPyArray, Work, in_turn, looped


def half(rank: int, side: int) -> slice:
    return slice(rank * side // 2, (rank + 1) * side // 2)


def checked(rank: int, planes: NumPyArray, forward: Work, backward: Work, lines: Any) -> Method:
    side = planes.shape[1]
    signal = np.random.default_rng(0).random((side, side, 2 * side)).view(complex)
    own = half(rank, side)

    def check() -> bool:
        returned = np.allclose(planes, signal[own])
        forward()
        # mpi4py-fft may share out the last axis.
        part = np.s_[:, own] if lines.shape[1] < side else np.s_[..., own]
        transformed = np.allclose(lines, np.fft.fftn(signal)[part])
        backward()
        return returned and transformed

    return Method(looped(forward, backward), peers.assignment(planes, signal[own]), check)


def solving(rank: int, planes: NumPyArray, lines: NumPyArray, there: Work, back: Work) -> Method:
    """``there`` moves ``planes`` to ``lines``, and ``back`` the other way."""
    passes = (planes, 2), (planes, 1), (lines, 0)
    forward: list[Work] = [partial(np.fft.fft, u, axis=axis, out=u) for u, axis in passes]
    backward: list[Work] = [partial(np.fft.ifft, u, axis=axis, out=u) for u, axis in passes[::-1]]
    forward.insert(2, there)
    backward.insert(1, back)
    return checked(rank, planes, in_turn(forward), in_turn(backward), lines)


def parts(side: int) -> tuple[NumPyArray, NumPyArray]:
    return np.zeros((side // 2, side, side), complex), np.zeros((side, side // 2, side), complex)


def by_reshards(team: Any, stack: ExitStack, side: int) -> Method:
    slabs = [rma.Block((side,) * 3, grid) for grid in ((team.size, 1, 1), (1, team.size, 1))]
    windows = [team.window(layout.local_shape(team.rank), complex) for layout in slabs]
    planes, lines = (stack.enter_context(window).local for window in windows)
    there = stack.enter_context(rma.plan_reshard(team, planes, slabs[0], lines, slabs[1]))
    back = stack.enter_context(rma.plan_reshard(team, lines, slabs[1], planes, slabs[0]))
    return solving(team.rank, planes, lines, there.run, back.run)


def by_view(team: Any, stack: ExitStack, side: int) -> Method:
    cube = stack.enter_context(team.window(0 if team.rank else (side,) * 3, complex)).view(0)
    own = half(team.rank, side)
    return solving(team.rank, cube[own], cube[:, own], team.barrier, team.barrier)


def by_alltoallw(comm: Any, stack: ExitStack, side: int) -> Method:
    (planes, lines), halves = parts(side), [half(rank, side) for rank in range(2)]
    by_line = [peers.subarray(stack, planes.shape, np.s_[:, own, :], complex) for own in halves]
    by_plane = [peers.subarray(stack, lines.shape, np.s_[own, :, :], complex) for own in halves]
    there = partial(comm.Alltoallw, [planes, by_line], [lines, by_plane])
    back = partial(comm.Alltoallw, [lines, by_plane], [planes, by_line])
    return solving(comm.rank, planes, lines, there, back)


def by_requests(comm: Any, stack: ExitStack, side: int) -> Method:
    from mpi4py import MPI

    (planes, lines), peer = parts(side), 1 - comm.rank
    own, other = half(comm.rank, side), half(peer, side)
    packed = np.zeros_like(lines[other])

    def swapping(out: NumPyArray, back: NumPyArray, meanwhile: Work) -> list[Work]:
        requests = peers.swap(stack, comm, peer, out, back)
        start, wait = MPI.Prequest.Startall, MPI.Request.Waitall
        return [partial(start, requests), meanwhile, partial(wait, requests)]

    there = swapping(packed, lines[other], peers.copier(lines[own], planes[:, own]))
    back = swapping(lines[other], packed, peers.copier(planes[:, own], lines[own]))
    pack, unpack = peers.copier(packed, planes[:, other]), peers.copier(planes[:, other], packed)
    return solving(comm.rank, planes, lines, in_turn([pack, *there]), in_turn([*back, unpack]))


def by_pencils(comm: Any, stack: ExitStack, side: int) -> Method:
    from mpi4py_fft.pencil import Pencil, Subcomm

    (planes, lines), grid = parts(side), Subcomm(comm, [0, 1, 1])
    stack.callback(grid.destroy)
    pencil = Pencil(grid, (side,) * 3, axis=1)
    transfer = pencil.transfer(pencil.pencil(0), complex)
    stack.callback(transfer.destroy)
    there, back = (
        partial(transfer.forward, planes, lines),
        partial(transfer.backward, lines, planes),
    )
    return solving(comm.rank, planes, lines, there, back)


def by_pfft(comm: Any, stack: ExitStack, side: int) -> Method:
    from mpi4py_fft import PFFT

    fft = PFFT(comm, (side,) * 3, dtype=complex, grid=(-1,), collapse=True, backend="numpy")
    stack.callback(fft.destroy)
    forward, backward = partial(fft.forward, normalize=False), partial(fft.backward, normalize=True)
    return checked(comm.rank, fft.forward.input_array, forward, backward, fft.forward.output_array)


def by_shared_array(comm: Any, stack: ExitStack, side: int) -> Method:
    cube, own = peers.shared_array(stack, comm, (side,) * 3, complex), half(comm.rank, side)
    meet = shared_memory.counts(stack, comm, [1 - comm.rank]).meet
    return solving(comm.rank, cube[own], cube[:, own], meet, meet)


def alone(team: Any, stack: ExitStack, side: int) -> Method:
    return solving(team.rank, *parts(side), int, int)


MPI4PY_FFT = {"mpi4py-fft's Transfer": by_pencils, "mpi4py-fft's PFFT": by_pfft}
APPLICATION = Application(
    rmacore={"plan_reshard": by_reshards},
    rmacore_on_a_node={"one array, barrier": by_view},
    mpi4py={"Alltoallw": by_alltoallw, "NumPy packing, persistent": by_requests}
    | (MPI4PY_FFT if importlib.util.find_spec("mpi4py_fft") else {}),
    mpi4py_on_a_node={"one shared array": by_shared_array},
    computing=alone,
)
