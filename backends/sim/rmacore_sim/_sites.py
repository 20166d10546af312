"""Where in the application a call was made."""

import contextlib
import functools
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

from rmacore import api

_CORE = os.path.dirname(api.__file__) + os.sep
_LIBRARY = (_CORE, os.path.dirname(__file__) + os.sep, contextlib.__file__, threading.__file__)
_CASES = os.path.join(_CORE, "_conformance", "cases") + os.sep


class Site(NamedTuple):
    """A line of the application. With no ``line``, ``file`` describes the place in words."""

    file: str
    line: int = 0
    call: str = ""
    """The function of rmacore that the line calls."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


PROGRAM_START = Site("the start of its program", call="init")
PROGRAM_END = Site("the end of its program", call="close")


def calling_site(otherwise: Site) -> Site:
    """The innermost frame that is not rmacore's own."""
    frame: FrameType | None = sys._getframe(1)
    call = ""
    while frame is not None:
        code = frame.f_code
        if not _is_library(code.co_filename):
            return Site(code.co_filename, frame.f_lineno, "close" if call == "__exit__" else call)
        if code.co_name == "init":
            otherwise = PROGRAM_START
        call, frame = code.co_name, frame.f_back
    return otherwise


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY) and not file.startswith(_CASES)
