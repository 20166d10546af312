"""The compiled core: ``engine`` is C11 with no Python in it, and ``binding`` connects the two."""

import os
import sys
import warnings

# Python started in a clone finds these sources first, and the extension only in the installed copy.
__path__ += [os.path.join(entry, "rmacore", "_native") for entry in sys.path]

_INTERFACE = 5
_REMEDY = "install rmacore from these sources first, with `pip install .`"

try:
    with warnings.catch_warnings():
        # Free-threaded Python turns the GIL on for it, and would say so on every rank.
        warnings.filterwarnings("ignore", "The global interpreter lock", RuntimeWarning)
        from rmacore._native import _core as core
except ImportError as error:
    raise ImportError(f"rmacore's compiled core cannot be loaded: {_REMEDY}") from error
if core.INTERFACE != _INTERFACE:
    raise ImportError(f"rmacore's compiled core is from another version: {_REMEDY}")

__all__ = ["core"]
