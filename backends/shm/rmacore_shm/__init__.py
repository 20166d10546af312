"""The ``shm`` backend: processes of one machine that store directly into each other's memory."""

from types import MappingProxyType

from rmacore import api

__all__ = ["rmacore_backend"]


class _SharedMemory(api.Backend):
    api_version = 1
    options = MappingProxyType(
        {
            "read_peers": "whether a schedule may read a peer's own arrays out of its process, "
            "where the system allows that, instead of staging them (default: True)"
        }
    )

    def probe(self, variant: str | None) -> api.Capabilities:
        return api.Capabilities(async_progress=True, detects_peer_failure=True)

    def describe(self, variant: str | None) -> str:
        return "direct stores to mapped memory, between processes of one machine"

    def join(self, request: api.Request) -> api.Transport:
        from rmacore.toolkit import MappedTransport  # It loads NumPy, which the launcher skips.

        transport = MappedTransport(request)
        transport._takes_extended_ops = True
        return transport


@api.hookimpl
def rmacore_backend() -> api.Backend:
    return _SharedMemory()
