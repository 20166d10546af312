"""Finds UCX, loads it and starts it."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from rmacore import api
from rmacore_ucx import _native

CAPABILITIES = api.Capabilities(async_progress=True, detects_peer_failure=True)

_NAME = "libucp.so.0"
_OLDEST = (1, 13)
# Where the user has not set them.
_DEFAULTS = {
    # Otherwise loading takes over SIGHUP, and the signals of a crash.
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
    # The toolkit maps memory by itself, and all of it is the host's.
    "UCX_TLS": "^sm,self",
    "UCX_MODULES": "^cuda,rocm",
    # A piece of _link.c and its headers fit a segment, and leave with no copy.
    "UCX_ZCOPY_THRESH": "8k",
    "UCX_TCP_TX_SEG_SIZE": "516k",
    "UCX_TCP_RX_SEG_SIZE": "516k",
    # These would write where a sender says.
    "UCX_TCP_PUT_ENABLE": "n",
    "UCX_RNDV_THRESH": "inf",
    # Two would not keep the order of messages.
    "UCX_MAX_EAGER_RAILS": "1",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}
_changing = threading.Lock()


@contextlib.contextmanager
def _configured(**settings: str) -> Iterator[None]:
    """Variables are the one way to set all of UCX's layers, in every version."""
    with _changing:
        settings = {name: os.environ.get(name, text) for name, text in _DEFAULTS.items()} | settings
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


@functools.cache
def load() -> None:
    """The machine's own UCX comes first, since the wheel's has no RDMA."""
    wheel = importlib.util.find_spec("libucx")
    folders = wheel and wheel.submodule_search_locations
    try:
        with _configured():
            try:
                library = ctypes.CDLL(_NAME)
            except OSError:
                if not folders:
                    raise
                library = ctypes.CDLL(str(Path(folders[0], "lib", _NAME)))
        major, minor, release = (ctypes.c_uint() for _ in range(3))
        library.ucp_get_version(*map(ctypes.byref, (major, minor, release)))
        if (major.value, minor.value) < _OLDEST:
            raise OSError(f"this machine's is {major.value}.{minor.value}, and comes first")
        _native.bind_library(library._handle)
    except OSError as error:
        raise api.BackendUnavailable(
            f"the ucx backend needs UCX 1.13 or later ({error}). Install the system's or "
            "conda-forge's, which have RDMA, or for TCP alone run "
            'pip install ".[ucx]" in a clone of rmacore'
        ) from None


def start(rank: int, size: int, token: bytes, patience: float, devices: str) -> tuple[int, bytes]:
    """A network on those devices, and its address."""
    load()
    try:
        with _configured(UCX_NET_DEVICES=devices):
            return _native.open_network(rank, size, token, patience)
    except OSError as error:
        raise api.BackendUnavailable(
            f"UCX could not start on {devices!r} for rank {rank} ({error}): "
            "check the option devices, and any UCX_ variables"
        ) from None
