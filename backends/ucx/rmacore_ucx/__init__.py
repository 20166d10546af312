"""The ``ucx`` backend: mapped memory within a node, and UCX between nodes, with no MPI."""

from collections.abc import Sequence
from types import MappingProxyType

from rmacore import api
from rmacore_ucx import _library

__all__ = ["rmacore_backend"]


class _Ucx(api.Backend):
    api_version = 1
    variants = ("messages",)
    options = MappingProxyType(
        {
            "devices": "the devices that UCX uses, such as 'mlx5_0:1' or 'all' (default: "
            "UCX_NET_DEVICES, else the interface that reaches rank 0)",
            "peer_timeout": "the seconds of silence after which a rank is lost (default: 10)",
            "ranks_per_node": "the most ranks of one host that map each other (default: all)",
        }
    )
    joins_addresses = True

    def probe(self, variant: str | None) -> api.Capabilities:
        _library.load()
        return _library.CAPABILITIES

    def describe(self, variant: str | None) -> str:
        if variant:
            return "puts carried in UCX's active messages"
        return "mapped memory within a node; UCX's active messages between nodes"

    def join(self, request: api.Request) -> api.Transport:
        from rmacore_ucx import _joining  # It loads NumPy, which the launcher skips.

        return _joining.join(request)

    def split(
        self, parent: api.Transport, members: Sequence[int], request: api.Request
    ) -> api.Transport | None:
        from rmacore_ucx import _joining

        return _joining.split(parent, members, request)


@api.hookimpl
def rmacore_backend() -> api.Backend:
    return _Ucx()
