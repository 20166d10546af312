"""Pickles functions, results and exceptions for another process of the same Python."""

import linecache
import marshal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import IO, Any

import cloudpickle

# cloudpickle's list of modules to pickle by value is global.
_by_value_lock = threading.RLock()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, CodeType):
            return super().reducer_override(obj)
        # cloudpickle drops the file's name, which tracebacks need. The lines of a notebook's cell
        # are in no file, only in linecache, where they have no time of modification.
        entry: Any = linecache.cache.get(obj.co_filename, ())
        in_memory = len(entry) == 4 and entry[1] is None
        return _load_code, (marshal.dumps(obj), entry if in_memory else None)


def _load_code(data: bytes, source: Any) -> CodeType:
    code: CodeType = marshal.loads(data)
    if source:
        linecache.cache.setdefault(code.co_filename, source)
    return code


def dump(obj: object, file: IO[bytes]) -> None:
    _Pickler(file).dump(obj)
    file.flush()


@contextmanager
def by_value_unless_importable(function: object) -> Iterator[None]:
    """cloudpickle names a function's module, which is wrong if ranks cannot safely import it."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    with _by_value_lock:
        if (
            module is None
            or _is_importable(module)
            or module.__name__ in cloudpickle.list_registry_pickle_by_value()
        ):
            yield
            return
        cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    # A module that starts a job while it is being imported would start another in each rank.
    if spec is None or getattr(spec, "_initializing", False):
        return False
    top = module.__name__.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return any(finder.find_spec(top, None) for finder in finders)
