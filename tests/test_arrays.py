"""``describe`` finds the same memory through every protocol, or refuses by name."""

import array
import ctypes
import gc
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from rmacore._memory import dlpack
from rmacore._memory.arrays import describe


class DLPack:
    """Speaks DLPack alone. ``edit`` changes the exported struct, to stand for other producers."""

    def __init__(self, source, device=1, edit=None):
        self.source, self.device, self.edit = source, device, edit

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, *, stream=None, **options):
        self.stream = stream
        capsule = self.source.__dlpack__(**options)
        if self.edit:
            address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
            self.edit(dlpack._DLManagedTensorVersioned.from_address(address))
        return capsule


class OldDLPack(DLPack):
    def __dlpack__(self, *, stream=None):
        return self.source.__dlpack__()


def interface(source):
    return SimpleNamespace(__array_interface__=source.__array_interface__, source=source)


def cuda_interface(source, **attributes):
    return SimpleNamespace(__cuda_array_interface__=source.__array_interface__, **attributes)


def tensor_fields(**values):
    def edit(managed):
        for name, value in values.items():
            setattr(managed.tensor, name, value)

    return edit


WHOLE = np.arange(24.0).reshape(2, 3, 4)
VIEWS = [WHOLE, WHOLE.T, WHOLE[::-1, 1:, ::2], WHOLE[1, 1, 1, ...], WHOLE.astype("c8")[:, ::2]]


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: str(view.strides))
@pytest.mark.parametrize(
    "wrap", [np.asarray, DLPack, OldDLPack, interface, cuda_interface, memoryview]
)
def test_every_protocol_gives_the_same_memory(wrap, view):
    given = wrap(view)
    found = describe(given)
    assert found[:5] == (view.ctypes.data, view.shape, view.strides, view.dtype, True)
    assert found.on_device == (wrap is cuda_interface)
    assert getattr(found.owner, "source", found.owner) is given


@pytest.mark.parametrize("wrap", [np.asarray, DLPack, interface, cuda_interface, memoryview])
def test_read_only_is_kept(wrap):
    assert not describe(wrap(np.frombuffer(bytes(8)))).writable


def test_old_dlpack_takes_read_only_from_the_buffer():
    class Frozen(bytes):
        __dlpack_device__ = staticmethod(lambda: (1, 0))
        __dlpack__ = staticmethod(lambda: WHOLE.__dlpack__())

    assert not describe(Frozen(8)).writable


def test_broadcast_arrays_are_read_only_without_a_warning():
    assert not describe(np.broadcast_arrays(np.zeros(3), np.zeros((2, 1)))[0]).writable


@pytest.mark.parametrize(
    ("given", "shape", "dtype", "writable"),
    [
        (b"abc", (3,), "u1", False),
        (bytearray(2), (2,), "u1", True),
        (array.array("i", [1, 2]), (2,), "i4", True),
        ((ctypes.c_double * 3 * 2)(), (2, 3), "f8", True),
        (np.zeros(2, "M8[s]"), (2,), "M8[s]", True),
        (np.zeros(2, "i1,f8").view(np.recarray), (2,), "i1,f8", True),
        (DLPack(np.zeros((0, 3), bool)), (0, 3), "?", True),
        (cuda_interface(np.zeros(2, "i1,>f8")), (2,), "i1,>f8", True),
    ],
)
def test_shape_and_dtype(given, shape, dtype, writable):
    found = describe(given)
    assert (found.shape, found.dtype, found.writable) == (shape, np.dtype(dtype), writable)


@pytest.mark.parametrize(
    "given", [1, 1.5, True, "ab", [1], (1,), None, np.float64(1), np.bytes_(b"a"), {}, np.ndarray]
)
def test_scalars_and_lists_are_no_arrays(given):
    assert describe(given) is None


def test_bfloat16_by_dlpack_and_by_cuda_interface():
    values = np.zeros(3, ml_dtypes.bfloat16)
    assert describe(DLPack(values.view("u2"), edit=tensor_fields(code=4))).dtype == values.dtype
    assert describe(cuda_interface(values, dtype=values.dtype)).dtype == values.dtype


def test_dlpack_byte_offset_and_absent_strides():
    found = describe(DLPack(WHOLE, edit=tensor_fields(byte_offset=16, strides=None)))
    assert (found.address, found.strides) == (WHOLE.ctypes.data + 16, WHOLE.strides)


@pytest.mark.parametrize(("device", "on_device"), [(1, False), (2, True), (3, False), (13, True)])
def test_only_gpu_producers_are_told_not_to_order_streams(device, on_device):
    producer = DLPack(WHOLE, device)
    assert describe(producer).on_device == on_device
    assert producer.stream == (-1 if on_device else None)


def test_the_owner_holds_an_exported_tensor_and_then_releases_it():
    producer = DLPack(np.zeros(4))
    alive, found = weakref.ref(producer.source), describe(producer)
    del producer.source
    gc.collect()
    assert alive() is not None
    del found
    assert alive() is None


def test_the_owner_keeps_a_buffer_from_moving():
    buffer = bytearray(8)
    found = describe(buffer)
    with pytest.raises(BufferError):
        buffer.extend(bytes(10**6))
    assert found.shape == (8,)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.array([None]), "objects"),
        (np.zeros(1, "i4,O"), "objects"),
        (np.array(["a"], np.dtypes.StringDType()), "objects"),
        (memoryview(np.array([None])), "objects"),
        (np.ma.masked_array([1.0]), "mask"),
        (SimpleNamespace(__cuda_array_interface__={"mask": WHOLE}), "mask"),
        (SimpleNamespace(__array_interface__={"mask": WHOLE}), "mask"),
        (DLPack(WHOLE, edit=tensor_fields(data=None)), "no memory"),
        (DLPack(WHOLE, device=10), "device type 10"),
        (DLPack(WHOLE, edit=tensor_fields(lanes=4)), "4 x 64 bits"),
        (DLPack(WHOLE, edit=lambda managed: setattr(managed, "flags", 2)), "a copy"),
        (DLPack(WHOLE, edit=lambda managed: setattr(managed, "major", 2)), "DLPack 2"),
        (DLPack(np.zeros(2, ">f8")), "byte order"),
    ],
)
def test_what_cannot_be_used_in_place_is_refused(given, message):
    with pytest.raises(TypeError, match=message):
        describe(given)
