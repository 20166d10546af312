"""The part of ``cupy.cuda`` that rmacore, its examples and its benchmark use."""

import atexit
import ctypes
import itertools
import os
import threading
import time
import traceback
from collections import defaultdict
from types import SimpleNamespace

from cuda.bindings import driver as cu

_standin = ctypes.CDLL("libcuda.so.1")
_ARENA_BYTES = 4 << 20


def _call(function, *args):
    if _standin.standin_current_device() < 0:
        Device(0).use()
    result, *values = function(*args)
    if result:
        raise RuntimeError(f"{function.__name__} failed with {result.name}")
    return values[0] if values else None


class Device:
    def __init__(self, device=None):
        self.id = max(_standin.standin_current_device(), 0) if device is None else device

    def use(self):
        cu.cuInit(0)
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(self.id)[1])

    def __enter__(self):
        self._outer = Device()
        self.use()
        return self

    def __exit__(self, *exception):
        self._outer.use()

    def synchronize(self):
        _call(cu.cuCtxSynchronize)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else int(_call(cu.cuStreamCreate, int(non_blocking)))

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        _thread.streams[Device().id].append(self)
        return self

    def __exit__(self, *exception):
        _thread.streams[Device().id].pop()

    def synchronize(self):
        _call(cu.cuStreamSynchronize, self.ptr)

    def begin_capture(self):
        _call(cu.cuStreamBeginCapture, self.ptr, cu.CUstreamCaptureMode(2))

    def end_capture(self):
        _call(cu.cuStreamEndCapture, self.ptr)

    def wait_event(self, event):
        _call(cu.cuStreamWaitEvent, self.ptr, event._event, 0)

    def launch_host_func(self, callback, arg):
        key = next(_keys)
        _queued[key] = callback, arg
        _call(cu.cuCtxGetCurrent)
        if _standin.cuLaunchHostFunc(ctypes.c_void_p(self.ptr), _run, ctypes.c_void_p(key)):
            del _queued[key]
            raise RuntimeError("cuLaunchHostFunc failed")


Stream.null = Stream(null=True)
Stream.ptds = Stream(null=True)
Stream.ptds.ptr = 2
_keys = itertools.count(1)
_queued = {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run(key):
    callback, arg = _queued[key]
    try:
        callback(arg)
    except Exception:
        # Nobody could catch it, and the test must not pass.
        traceback.print_exc()
        os._exit(70)
    del _queued[key]


@atexit.register
def _finish_callbacks():
    deadline = time.monotonic() + 1
    while _queued and time.monotonic() < deadline:
        time.sleep(0.001)


class _Thread(threading.local):
    def __init__(self):
        self.streams = defaultdict(lambda: [Stream.null])  # By GPU.


_thread = _Thread()


def get_current_stream():
    return _thread.streams[max(_standin.standin_current_device(), 0)][-1]


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._event = _call(cu.cuEventCreate, 0)

    def record(self, stream=None):
        _call(cu.cuEventRecord, self._event, (stream or get_current_stream()).ptr)

    def synchronize(self):
        _call(cu.cuEventSynchronize, self._event)


class Memory:
    def __init__(self, size):
        self.ptr, self.size = int(_call(cu.cuMemAlloc, size)), size


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def copy_from_device_async(self, src, size, stream=None):
        _call(cu.cuMemcpyDtoDAsync, self.ptr, src.ptr, size, (stream or get_current_stream()).ptr)


class _Pooled:
    """As in CuPy's pool, it is reused at once, by the stream that was current when it was taken."""

    def __init__(self, ptr, size, spare):
        self.ptr, self.size, self._spare = ptr, size, spare

    def __del__(self):
        self._spare.append(self.ptr)


_spare = defaultdict(list)
_arenas = defaultdict(lambda: [0, 0])
_pool_lock = threading.Lock()


def alloc(size):
    size = max(512, 1 << (size - 1).bit_length())
    device = Device().id
    with _pool_lock:
        spare, arena = _spare[device, get_current_stream().ptr, size], _arenas[device]
        if spare:
            ptr = spare.pop()
        elif size >= _ARENA_BYTES:
            ptr = Memory(size).ptr
        else:
            if arena[1] < size:
                arena[:] = Memory(_ARENA_BYTES).ptr, _ARENA_BYTES
            ptr = arena[0]
            arena[:] = ptr + size, arena[1] - size
    return MemoryPointer(_Pooled(ptr, size, spare), 0)


def _export(devPtr):
    handle = _call(cu.cuIpcGetMemHandle, devPtr)
    return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)


def _open(handle):
    opened = cu.CUipcMemHandle()
    ctypes.memmove(opened.getPtr(), handle, len(handle))
    return int(_call(cu.cuIpcOpenMemHandle, opened, 1))


runtime = SimpleNamespace(
    ipcGetMemHandle=_export,
    ipcOpenMemHandle=_open,
    ipcCloseMemHandle=lambda devPtr: _call(cu.cuIpcCloseMemHandle, devPtr),
)
