"""The ``mpi`` backend: mapped memory within a node, and MPI between nodes."""

from rmacore import api
from rmacore_mpi._backend import MpiBackend

__all__ = ["rmacore_backend"]


@api.hookimpl
def rmacore_backend() -> api.Backend:
    """The backend. Neither mpi4py nor an MPI library is loaded until a rank joins."""
    return MpiBackend()
