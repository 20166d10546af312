"""Which end of a transfer casts: that of the wider type, so that the narrower one travels."""

from __future__ import annotations

from typing import Any

import numpy as np

from rmacore._memory.casts import cast_between
from rmacore.api import Local
from rmacore.toolkit._memory import Converted


def checked_cast(cast: Any) -> bool:
    if not isinstance(cast, bool | np.bool_):
        raise TypeError(f"cast must be True or False, not {cast!r}: the targets say which dtype")
    return bool(cast)


def sent_as(side: Local, own: np.dtype[Any], theirs: np.dtype[Any]) -> Local:
    """A source of dtype ``own``, for a target of dtype ``theirs``."""
    return _converted(side, own, theirs) if own.itemsize > theirs.itemsize else side


def received_from(side: Local, own: np.dtype[Any], theirs: np.dtype[Any]) -> Local:
    """A target of dtype ``own``, for a source of dtype ``theirs``."""
    casts = own != theirs and own.itemsize >= theirs.itemsize
    return _converted(side, theirs, own) if casts else side


def _converted(side: Local, source: np.dtype[Any], target: np.dtype[Any]) -> Converted:
    cast = cast_between(source, target)
    return Converted(side.form, side.address, side.owner, side.on_device, cast=cast)
