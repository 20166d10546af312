def bind_library(handle: int, /) -> None:
    """Finds UCX's functions in a loaded library."""

def open_network(rank: int, size: int, token: bytes, patience: float, /) -> tuple[int, bytes]:
    """A network, and the address at which peers reach it."""

def connect(network: int, rank: int, address: bytes, /) -> None:
    """Begins to connect. The links report a failure."""

def close_network(network: int, /) -> None:
    """For one that never got a link. Otherwise it goes with the last."""

def open_link(network: int, team: int, members: bytes, max_message_bytes: int, /) -> int:
    """A table. ``members`` are the network's ranks, as 32-bit integers."""

def close_link(table: int, has_failed: bool, /) -> None:
    """With ``has_failed``, the other members count this rank as lost."""

def find_interface(ip: str, /) -> str:
    """The name of the interface that has this address, if any."""
