"""A substitute for CuPy, which cannot run on the stand-in driver. For tests only.

Arrays lie in the stand-in's GPU memory, and NumPy does their arithmetic. As in CuPy, assignments
and elementwise operations are queued on the current stream, and host arrays do not mix with them.
Everything else waits for that stream first.
"""

import ctypes
import math
import subprocess
import tempfile
from functools import partial
from types import ModuleType

import numpy as np

from cupy import cuda

_DEVICE_BIT = 1 << 55
_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Backing:
    def __init__(self, address, nbytes):
        self.__array_interface__ = {
            "version": 3,
            "data": (address ^ _DEVICE_BIT, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def _queue(function, *args, **kwargs):
    """The arguments are bare views, so, as on a GPU, queued work keeps no array alive."""

    def kernel(_):
        with np.errstate(all="ignore"):
            function(*args, **kwargs)

    cuda.get_current_stream().launch_host_func(kernel, None)


def _bare(value, host_allowed=False):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, tuple | list):
        return type(value)(_bare(each, host_allowed) for each in value)
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value.copy() if isinstance(value, np.ndarray) else value


def _at_once(function, *args, **kwargs):
    cuda.get_current_stream().synchronize()
    result = function(*_bare(args), **{name: _bare(each) for name, each in kwargs.items()})
    return _uploaded(result)


def _uploaded(result):
    if isinstance(result, tuple | list):
        return type(result)(map(_uploaded, result))
    return array(result) if isinstance(result, np.ndarray | np.generic) else result


def _is_basic(index):
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(part, ndarray | np.ndarray | list | bool) for part in parts)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        nbytes = math.prod(np.atleast_1d(shape).astype(int).tolist()) * np.dtype(dtype).itemsize
        memptr = memptr or cuda.alloc(nbytes)
        backing = np.asarray(_Backing(memptr.ptr, nbytes))
        self._host = np.ndarray(shape, dtype, backing, 0, strides, order)
        self._memory = memptr.mem

    def _view(self, host):
        view = object.__new__(ndarray)
        view._host, view._memory = host, self._memory
        return view

    @property
    def data(self):
        address = self._host.__array_interface__["data"][0] | _DEVICE_BIT
        return cuda.MemoryPointer(self._memory, address - self._memory.ptr)

    @property
    def __cuda_array_interface__(self):
        return {
            **self._host.__array_interface__,
            "data": (self.data.ptr if self.size else 0, False),
            "stream": cuda.get_current_stream().ptr or 1,
        }

    def __dlpack_device__(self):
        return _DLPACK_CUDA, cuda.Device().id

    def __dlpack__(self, *, stream=None):
        if stream != -1 and (stream or 1) != (cuda.get_current_stream().ptr or 1):
            consumer, produced = cuda.Stream(null=True), cuda.Event()
            consumer.ptr = stream or 0
            produced.record()
            consumer.wait_event(produced)
        capsule = self._host.__dlpack__()
        tensor = _capsule_pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value = self.data.ptr
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule

    def __getattr__(self, name):
        if name in ("shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize", "flags"):
            return getattr(self._host, name)
        if name in ("T", "real", "imag"):
            return self._view(getattr(self._host, name))
        if name in ("view", "transpose", "swapaxes", "squeeze"):
            return lambda *args: self._view(getattr(self._host, name)(*args))
        if name in ("sum", "min", "max", "all", "any", "mean", "dot", "astype", "ravel"):
            return partial(_at_once, getattr(self._host, name))
        if name in ("item", "tolist"):
            return getattr(self.get(), name)
        raise AttributeError(name)

    def reshape(self, *shape, order="C"):
        host = self._host.reshape(*shape, order=order)
        if host.size and not np.may_share_memory(host, self._host):
            return self.copy(order).reshape(*shape, order=order)
        return self._view(host)

    def copy(self, order="C"):
        copy = ndarray(self.shape, self.dtype, order=order)
        copy[...] = self
        return copy

    def fill(self, value):
        self[...] = value

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._host.copy()

    def __getitem__(self, index):
        if isinstance(index, str):
            return self._view(self._host[index])
        if not _is_basic(index):
            return _at_once(lambda: self._host[_bare(index, host_allowed=True)])
        parts = index if isinstance(index, tuple) else (index,)
        return self._view(self._host[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index, value):
        value = _bare(value)
        if _is_basic(index):
            np.broadcast_shapes(self[index].shape, np.shape(value))
        _queue(self._host.__setitem__, _bare(index, host_allowed=True), value)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **kwargs):
        if method == "at":
            return _queue(ufunc.at, *_bare(inputs))
        if method != "__call__" or ufunc.signature or ufunc.nout > 1:
            return _at_once(getattr(ufunc, method), *inputs, **kwargs)
        bare = _bare(inputs)
        if out is None:
            samples = [np.empty(0, x.dtype) if isinstance(x, np.ndarray) else x for x in bare]
            shape = np.broadcast_shapes(*map(np.shape, bare))
            out = (ndarray(shape, ufunc(*samples, **kwargs).dtype),)
        _queue(ufunc, *bare, out=_bare(out), **kwargs)
        return out[0]

    def __array_function__(self, function, types, args, kwargs):
        return _at_once(function, *args, **kwargs)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return repr(self.get())


class RawKernel:
    """A kernel of one block, built for the host, where one thread must do the block's work.

    Its arguments are 64-bit integers or arrays.
    """

    def __init__(self, code, name, options=()):
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            flags = "-shared", "-fPIC", "-D__global__=", *options
            command = "g++", *flags, "-x", "c++", "-", "-o", library.name
            subprocess.run(command, input=code, text=True, check=True, timeout=60)
            self._function = ctypes.CDLL(library.name)[name]

    def __call__(self, grid, block, args):
        assert math.prod(grid) == 1
        words = (each.data.ptr if isinstance(each, ndarray) else int(each) for each in args)
        _queue(self._function, *(ctypes.c_uint64(word & ~_DEVICE_BIT) for word in words))


def array(obj, dtype=None, order="K"):
    host = np.array(obj.get() if isinstance(obj, ndarray) else obj, dtype, order=order)
    result = ndarray(host.shape, host.dtype, order="C" if host.flags.c_contiguous else "F")
    _queue(np.copyto, result._host, host)
    return result


def asarray(a, dtype=None, order="K"):
    return a if isinstance(a, ndarray) and dtype in (None, a.dtype) else array(a, dtype, order)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def _from_numpy(module, name):
    """The rest of NumPy, by its name."""
    found = getattr(module, name)
    if isinstance(found, ModuleType):
        inner = ModuleType(f"cupy.{name}")
        inner.__getattr__ = partial(_from_numpy, found)
        return inner
    if callable(found) and not isinstance(found, type | np.ufunc):
        return partial(_at_once, found)
    return found


def __getattr__(name):
    if name.startswith("_") or not hasattr(np, name):
        raise AttributeError(f"the substitute for CuPy has no {name}")
    return _from_numpy(np, name)
