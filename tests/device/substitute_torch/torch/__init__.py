"""A substitute for the little of PyTorch's CUDA side that torch_cases.py uses. For tests only.

A tensor is an array of the substitute for CuPy, whose work goes to PyTorch's current stream.
"""

import ctypes
from types import SimpleNamespace

import cupy

from torch import cuda

int64 = "i8"


class Tensor:
    dtype, layout, is_cpu, requires_grad = int64, "strided", False, False

    def __init__(self, array, index):
        self._array, self.device = array, SimpleNamespace(type="cuda", index=index)

    def is_conj(self):
        return False

    is_neg = is_conj

    def _stream(self):
        return cupy.cuda.Stream.from_external(cuda.current_stream(self.device.index))

    def fill_(self, value):
        with cuda.device(self.device.index), self._stream():
            self._array.fill(value)
        return self

    def cpu(self):
        with cuda.device(self.device.index), self._stream():
            host = self._array.get()
        return SimpleNamespace(numpy=lambda: host, tolist=host.tolist)

    @property
    def __cuda_array_interface__(self):
        return {**self._array.__cuda_array_interface__, "version": 2, "stream": None}

    def __dlpack_device__(self):
        return 2, self.device.index

    def __dlpack__(self, *, stream=-1, max_version=None, copy=None):
        if self.device.index != cuda.current_device():
            raise BufferError("the tensor is not on the current GPU")
        if stream in (0, 2):
            raise BufferError(f"stream {stream} is refused")
        with self._stream():
            return self._array.__dlpack__(stream=stream)


def zeros(size, *, dtype, device):
    assert device == "cuda"
    cuda.init()
    return Tensor(cupy.empty(size, dtype), cuda.current_device()).fill_(0)


def from_dlpack(exporter):
    """Of a vector of int64."""
    cuda.init()
    capsule = exporter.__dlpack__(stream=cuda.current_stream().cuda_stream or 1)
    tensor = cupy._capsule_pointer(capsule, b"dltensor")
    address, _, _, shape = (ctypes.c_uint64 * 4).from_address(tensor)
    length = ctypes.c_int64.from_address(shape).value
    memory = cupy.cuda.UnownedMemory(address, 8 * length, (exporter, capsule))
    array = cupy.ndarray(length, int64, cupy.cuda.MemoryPointer(memory, 0))
    return Tensor(array, exporter.__dlpack_device__()[1])
