"""What cases share. They reach memory through these, so that one case serves host and GPU.

Of an array that is not NumPy's, they ask only for what CuPy's has: ``get()``, indexing, assignment
from its own kind, and an ``asarray`` in the module that defines its class.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def read(where: Any, index: Any = ...) -> NDArray[Any]:
    """A host copy of ``index`` of an array, or of this rank's part of a window."""
    part = _array(where)[index]
    return np.array(part if isinstance(part, np.ndarray | np.generic) else part.get())


def write(where: Any, values: ArrayLike, index: Any = ...) -> None:
    """Stores ``values`` at ``index`` of an array, or of this rank's part of a window."""
    array = _array(where)
    if isinstance(array, np.ndarray):
        array[index] = values
    else:
        array[index] = sys.modules[type(array).__module__].asarray(np.asarray(values, array.dtype))


def own(team: Any, array: ArrayLike) -> Any:
    """A copy in ``team.xp`` that belongs to the application, and lies in no window."""
    return team.xp.asarray(np.array(array))


def _array(where: Any) -> Any:
    return getattr(where, "local", where)
