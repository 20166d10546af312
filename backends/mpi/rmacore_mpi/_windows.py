"""Makes MPI windows without running the library out of them."""

from __future__ import annotations

from mpi4py import MPI

from rmacore.api import BackendUnavailable


def expose(comm: MPI.Intracomm, memory: memoryview) -> MPI.Win:
    """Collective and blocking. A window on ``memory``, open to passive-target access.

    Raises ``MemoryError``, on every rank, if the library has room for no more, and
    ``BackendUnavailable`` if it fails for another reason, such as a network that it cannot use.
    """
    try:
        # MPICH crashes in MPI_Win_create when it has no context left, but a duplicate just fails.
        comm.Dup().Free()
    except MPI.Exception as error:
        raise MemoryError(
            "MPI has run out of windows and communicators: close some windows or teams, "
            "or use mpi:messages, which needs no MPI window"
        ) from error
    try:
        window = MPI.Win.Create(memory, 1, comm=comm)
    except MPI.Exception as error:
        kind = MemoryError if error.Get_error_class() == MPI.ERR_NO_MEM else BackendUnavailable
        raise kind(
            f"MPI could not make a window of {len(memory)} bytes ({error}): "
            "use plain mpi or mpi:messages, which need no MPI window"
        ) from error
    if window.model != MPI.WIN_UNIFIED:
        window.Free()
        raise BackendUnavailable(
            "this MPI library keeps separate public and private copies of a window: "
            "use mpi:messages"
        )
    window.Lock_all(MPI.MODE_NOCHECK)
    return window


def withdraw(window: MPI.Win) -> None:
    """Collective and blocking. Frees a window made by ``expose``."""
    window.Unlock_all()
    window.Free()
