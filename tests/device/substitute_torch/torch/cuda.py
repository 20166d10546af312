"""As in PyTorch, the current GPU is the runtime's, and the current stream is not CuPy's."""

import contextlib
import threading

import cupy

_is_initialized = False


class _Thread(threading.local):
    def __init__(self):
        self.streams = {}  # By GPU.


_thread = _Thread()


def init():
    global _is_initialized
    _is_initialized = True


def is_initialized():
    return _is_initialized


def is_available():
    return True


def current_device():
    return cupy.cuda.Device().id


def set_device(index):
    init()
    if index != current_device():  # So choosing GPU 0 makes no context.
        cupy.cuda.Device(index).use()


def device(index):
    return contextlib.nullcontext() if index == current_device() else cupy.cuda.Device(index)


class Stream:
    def __init__(self, *, _is_default=False):
        init()
        self.cuda_stream = cupy.cuda.Stream(null=_is_default, non_blocking=True).ptr

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def synchronize(self):
        cupy.cuda.Stream.from_external(self).synchronize()


def current_stream(device=None):
    index = current_device() if device is None else device
    return _thread.streams.get(index) or Stream(_is_default=True)


@contextlib.contextmanager
def stream(chosen):
    outer, _thread.streams[current_device()] = current_stream(), chosen
    try:
        yield
    finally:
        _thread.streams[current_device()] = outer
