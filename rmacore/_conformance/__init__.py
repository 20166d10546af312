"""The conformance suite: what every backend owes, as tests that run on each rank.

One pytest process (``plugin``) collects the cases and sends them, one at a time, to ranks that
start once for each team size (``jobs`` on this side, ``ranks`` on theirs). It never opens a
backend itself, so it outlives whatever happens to them.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec


def main(backend: str, sizes: Sequence[int] | None = None, pytest_args: Sequence[str] = ()) -> int:
    """Runs the suite on teams of ``sizes`` (by default 1 to 4), and returns pytest's status."""
    if find_spec("pytest") is None:
        print("rmacore: the conformance suite needs pytest: pip install pytest", file=sys.stderr)
        return 2

    # Here, since every rank imports this package too.
    from unittest import mock

    import pytest

    from rmacore._conformance.plugin import CASES, Controller

    # Neither the caller's settings nor their plugins may change what passing means.
    isolation = ["-c", str(CASES / "pytest.ini"), "--noconftest", "-p", "no:cacheprovider"]
    environment = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_PLUGINS": "",
    }
    # An interrupt is what makes pytest end the ranks, and report what it has so far.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with mock.patch.dict(os.environ, environment):
            return int(pytest.main([*isolation, *pytest_args], [Controller(backend, sizes)]))
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
