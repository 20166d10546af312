"""System calls that ``os`` lacks, always or in some builds of Python, such as conda-forge's."""

import contextlib
import ctypes
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import IO, Any, NoReturn

PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file() -> IO[bytes]:
    """A file in memory. It has no name, so it cannot be left behind."""
    descriptor = _libc.memfd_create(b"rmacore-job", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def fork() -> int:
    flush_output()
    with warnings.catch_warnings():
        # The only other threads are those of NumPy's BLAS, which prepares for a fork by itself.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """Has this process get a signal when its parent dies, or now if that has happened."""
    _libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def open_closed_standard_streams() -> None:
    """Opens the null device on descriptors 0 to 2 if they are free, or a socket would get them."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def write_all(write: Callable[[Any], int | None], data: Any) -> int:
    """Goes on where the ``write`` of a raw file has taken only a part of ``data``."""
    done, view = write(data) or 0, memoryview(data)
    while done < view.nbytes:
        done += write(view.cast("B")[done:]) or 0
    return done


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The program may have closed or removed them.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def exit_now(status: int) -> NoReturn:
    """Ends the process without unwinding, and without its exit handlers."""
    flush_output()
    os._exit(status)
