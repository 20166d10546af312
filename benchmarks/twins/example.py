"""Lends an example's arithmetic to its twin in mpi4py, so that only communication differs."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def functions_of(name: str) -> Any:
    """The example's functions. The twin never calls rmacore, so it is spared the import."""
    sys.modules["rmacore"] = SimpleNamespace(Team=None, Block=None)  # type: ignore[assignment]
    path = Path(__file__).resolve().parents[2] / "examples" / name
    return SimpleNamespace(**runpy.run_path(str(path)))
