"""The signals that a launcher passes on to its ranks."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

# These ask a job to end, and start its period of grace.
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
# A terminal sends these to a program's children too.
FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)

GRACE_SECONDS = 30.0


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Handles those that the program neither handles nor ignores, if this is its main thread."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous = signal.getsignal(number)
                if previous in (signal.SIG_DFL, signal.default_int_handler):
                    signal.signal(number, lambda number, frame: handler(number))
                    restore.callback(signal.signal, number, previous)
        yield


def suspend(pass_on: Callable[[int], None]) -> None:
    """Does what Ctrl-Z asks, also for processes that the terminal cannot reach."""
    pass_on(signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    pass_on(signal.SIGCONT)
