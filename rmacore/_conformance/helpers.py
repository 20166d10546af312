"""What cases share. They reach memory through these, so that one case serves host and GPU.

Of an array that is not NumPy's, they ask only for what CuPy's has: ``get()``, indexing, assignment
from its own kind, and an ``asarray`` in the module that defines its class.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def read(where: Any, index: Any = ...) -> NDArray[Any]:
    """A host copy of ``index`` of an array, or of this rank's part of a window."""
    array = _array(where)
    part = (np.asarray(array) if isinstance(array, np.generic) else array)[index]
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


def filled(team: Any, values: ArrayLike, order: str = "C") -> Any:
    """Collective. A window that holds ``values`` on this rank, ready for peers to use."""
    values = np.asarray(values)
    window = team.window(values.shape, values.dtype, order=order)
    write(window, values)
    team.barrier()
    return window


def neighbours(team: Any) -> tuple[int, int]:
    """The ranks to the left and to the right, in a ring."""
    return (team.rank - 1) % team.size, (team.rank + 1) % team.size


def assert_holds(where: Any, expected: ArrayLike, note: object = "") -> None:
    """Checks shape and values. A NumPy ``expected`` must match in dtype and bit for bit."""
    actual = read(where)
    if not isinstance(expected, np.ndarray | np.generic):
        expected = np.asarray(expected, actual.dtype)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"got {actual.dtype} of shape {actual.shape}, "
            f"wanted {expected.dtype} of shape {expected.shape} {note}"
        )
    if actual.dtype.names:
        # Field by field, since NumPy does not copy the padding between them.
        for name in actual.dtype.names:
            assert_holds(actual[name], np.asarray(expected)[name], f"in field {name!r} {note}")
    elif actual.tobytes() != expected.tobytes():
        raise AssertionError(f"wrong data {note}\ngot:\n{actual}\nwanted:\n{expected}")


def interrupt(
    call: Callable[[], object], error: type[BaseException], is_due: Callable[[FrameType, str], bool]
) -> bool:
    """Raises ``error`` in ``call()`` at the first profiling event that ``is_due``, if any."""

    def profile(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is not interrupt.__code__ and is_due(frame, event):
            raise error

    sys.setprofile(profile)
    try:
        call()
    except error:
        return True
    finally:
        sys.setprofile(None)
    return False


def _array(where: Any) -> Any:
    return getattr(where, "local", where)
