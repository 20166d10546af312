"""How the main program ended, which Python does not tell its exit handlers."""

import dis
import functools
import sys
import threading
import traceback
from types import CodeType, FrameType

from rmacore._launch.failures import exit_status

# The ids of sys.monitoring that no kind of tool is assigned.
_SPARE_TOOLS = (4, 3)

_exit_request: SystemExit | None = None


class Ending:
    """Make it while the program runs, and ask it once that is over."""

    def __init__(self) -> None:
        _watch_system_exit()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = [each for each, _ in traceback.walk_stack(frame)] if frame else []
        self._outermost = stack[-1] if stack else None
        self.multiprocessing_frame = next(filter(_is_multiprocessing_bootstrap, stack), None)

    def error(self) -> BaseException | None:
        """The exception that ended the program, unless its status is 0."""
        if self.multiprocessing_frame is not None:
            status = self.multiprocessing_frame.f_locals.get("exitcode", 1)
            return SystemExit(status) if status else None
        if _exit_request is not None:
            return _exit_request if exit_status(_exit_request.code) else None
        # An error that a test runner showed leaves the same traces as a fatal one. But then the
        # program's outermost frame goes on to return.
        if self._outermost is None or _has_returned(self._outermost):
            return None
        return getattr(sys, "last_value", None)


@functools.cache
def _watch_system_exit() -> None:
    """Has ``_remember`` called with the code of a ``SystemExit`` that nothing catches."""
    if sys.version_info >= (3, 12):
        monitoring = sys.monitoring
        for tool in _SPARE_TOOLS:
            if monitoring.get_tool(tool) is None:
                monitoring.use_tool_id(tool, "rmacore")
                monitoring.register_callback(tool, monitoring.events.PY_UNWIND, _on_unwind)
                monitoring.set_events(tool, monitoring.events.PY_UNWIND)
                return
    else:
        from rmacore._native import core

        core.watch_system_exit(_remember)


def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if isinstance(error, SystemExit) and sys._getframe(1).f_back is None:
        _remember(error.code)


def _remember(code: object) -> None:
    global _exit_request
    if threading.current_thread() is threading.main_thread():
        _exit_request = SystemExit(code)


def _is_multiprocessing_bootstrap(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return (module, frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap")


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
