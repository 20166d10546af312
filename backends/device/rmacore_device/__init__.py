"""The ``device`` backend: ranks are processes with a CUDA GPU, and windows are CuPy arrays."""

from __future__ import annotations

from collections.abc import Sequence

from rmacore import api
from rmacore_device import _joining

__all__ = ["rmacore_backend"]


class _DeviceBackend(api.Backend):
    api_version = 1
    joins_mpi_jobs = True
    options = _joining.OPTIONS

    def probe(self, variant: str | None) -> api.Capabilities:
        _joining.count_gpus()
        return _joining.CAPABILITIES

    def describe(self, variant: str | None) -> str:
        return "copy kernels and stream memory operations, over CUDA IPC"

    def join(self, request: api.Request) -> api.Transport:
        gpu_count = _joining.count_gpus()
        # It needs CuPy and cuda-bindings, whose absence has a better error by now.
        from rmacore_device._transport import DeviceTransport

        return DeviceTransport(_joining.named(request), gpu_count)

    def _join_with_error(self, request: api.Request, error: Exception) -> None:
        """The core calls this instead of ``join`` on a rank of an MPI job with a wrong argument."""
        _joining.named(request, error)

    def split(
        self, parent: api.Transport, members: Sequence[int], request: api.Request
    ) -> api.Transport | None:
        from rmacore_device._transport import DeviceTransport

        assert isinstance(parent, DeviceTransport)
        # A rank keeps its GPU, whatever its number in the new team.
        gpu = parent.gpu_ordinal
        return DeviceTransport(request, _joining.count_gpus(), gpu) if members else None


@api.hookimpl
def rmacore_backend() -> api.Backend:
    """The plugin's hook."""
    return _DeviceBackend()
