"""What the mpi4py peers share. They use nothing of rmacore."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import numpy as np

from benchmarks.case import NumPyArray, Work, fastest

Handle = TypeVar("Handle")

may_share_memory = True
"""False while a case is set up on the fast link, which a peer may not go around."""


def freed(stack: ExitStack, handle: Handle) -> Handle:
    """An MPI object, to be freed with the stack."""
    stack.callback(handle.free)  # type: ignore[attr-defined]
    return handle


def subarray(stack: ExitStack, shape: Sequence[int], box: Sequence[slice], dtype: Any) -> Any:
    """The committed datatype of ``box`` in an array of ``shape``."""
    from mpi4py import MPI

    spans = [range(length)[part] for length, part in zip(shape, box, strict=True)]
    base = MPI.Datatype.fromcode(np.dtype(dtype).char)
    made = base.Create_subarray(shape, [len(s) for s in spans], [s.start for s in spans])
    return freed(stack, made.Commit())


def window(stack: ExitStack, comm: Any, shape: Sequence[int], dtype: Any) -> tuple[Any, NumPyArray]:
    """A window that MPI allocates, which is its fastest kind, and an array over it."""
    from mpi4py import MPI

    if not may_share_memory:
        # Within a host, the libraries would map what they allocate into every rank.
        array = np.zeros(shape, dtype)
        return freed(stack, MPI.Win.Create(array, comm=comm)), array
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    made = freed(stack, MPI.Win.Allocate(nbytes, comm=comm))
    return made, np.asarray(made.tomemory())[:nbytes].view(dtype).reshape(shape)


def shared_window(
    stack: ExitStack, comm: Any, shape: Sequence[int], dtype: Any
) -> tuple[Any, list[NumPyArray]]:
    """A window in shared memory, open to loads and stores, and an array over each rank's part."""
    from mpi4py import MPI

    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    made = freed(stack, MPI.Win.Allocate_shared(nbytes, comm=comm))
    made.Lock_all(MPI.MODE_NOCHECK)
    stack.callback(made.Unlock_all)
    parts = (np.asarray(made.Shared_query(rank)[0])[:nbytes] for rank in range(comm.size))
    return made, [part.view(dtype).reshape(shape) for part in parts]


def shared_array(stack: ExitStack, comm: Any, shape: Sequence[int], dtype: Any) -> NumPyArray:
    """Collective. One array of zeros for all ranks, which starts on a cache line."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = shared_window(stack, comm, (nbytes + 64,), np.uint8)[1][0]
    memory[:] = 0
    comm.Barrier()
    return memory[-memory.ctypes.data % 64 :][:nbytes].view(dtype).reshape(shape)


def swap(stack: ExitStack, comm: Any, peer: int, out: NumPyArray, back: NumPyArray) -> list[Any]:
    """Persistent requests that send ``out`` to a peer, and receive ``back`` from it."""
    return [freed(stack, comm.Recv_init(back, peer)), freed(stack, comm.Send_init(out, peer))]


def summing(stack: ExitStack, comm: Any, persistent: bool) -> Callable[[float], float]:
    """Collective. A function that sums a number over the ranks."""
    # A memoryview is indexed in half of NumPy's time.
    mine, result, allreduce = np.zeros(1).data, np.zeros(1).data, comm.Allreduce
    request = freed(stack, comm.Allreduce_init(mine, result))

    def by_request(own: Any) -> float:
        mine[0] = own
        request.Start()
        request.Wait()
        return result[0]

    def by_call(own: Any) -> float:
        mine[0] = own
        allreduce(mine, result)
        return result[0]

    return by_request if persistent else by_call


def assignment(target: NumPyArray, source: NumPyArray) -> Work:
    """``target[...] = source``, with no Python frame around it."""
    return partial(target.__setitem__, ..., source)


def copier(target: NumPyArray, source: NumPyArray) -> Work:
    """NumPy's quickest copy between two views."""
    candidates: list[Work] = [assignment(target, source), partial(np.positive, source, target)]
    if source.ndim > 1 and source.strides[-1] == target.strides[-1] == source.itemsize:
        # NumPy pays for every row, unless rows pass for elements.
        row = f"V{source.shape[-1] * source.itemsize}"
        candidates.append(assignment(target.view(row), source.view(row)))
    return fastest(*candidates)
