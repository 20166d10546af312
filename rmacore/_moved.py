"""Keeps the modules that pickles of version 0.1 name importable, under their old names."""

import sys

from rmacore import _errors, api

# Each target has the picklable classes that the old module had. `_regions` is only a parent.
sys.modules.update(
    {
        "rmacore._checks": _errors,
        "rmacore._flags": _errors,
        "rmacore._forms": api,
        "rmacore._regions": _errors,
        "rmacore._regions.typed": _errors,
    }
)
