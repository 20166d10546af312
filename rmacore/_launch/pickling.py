"""Pickles functions, results and exceptions for another process of the same Python."""

import linecache
import marshal
import pkgutil
import sys
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from rmacore._launch import generators

# cloudpickle's list of modules to pickle by value is global.
_by_value_lock = threading.RLock()


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the definitions of ``__main__`` by value, but for those ``known`` to the reader."""

    def __init__(self, file: IO[bytes], known: Container[str] = ()) -> None:
        super().__init__(file)
        self._known = known
        self.definitions: dict[str, object] = {}
        """The classes and functions of ``__main__`` that have been pickled by value."""
        self.captured_generators: set[str] = set()
        """The variables of those that hold a generator of random numbers."""

    def reducer_override(self, obj: object) -> Any:
        if name := generators.name_if_global(obj):
            return pkgutil.resolve_name, (name,)
        if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
            name = obj.__qualname__
            if vars(sys.modules["__main__"]).get(name) is obj:
                if name in self._known:
                    return NotImplemented
                self.definitions[name] = obj
        if not isinstance(obj, CodeType):
            reduced = super().reducer_override(obj)
            if isinstance(obj, type | FunctionType) and reduced is not NotImplemented:
                self.captured_generators.update(generators.captured_by(obj))
            return reduced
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


def dump(obj: object, file: IO[bytes], known: Container[str] = ()) -> None:
    JobPickler(file, known).dump(obj)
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
