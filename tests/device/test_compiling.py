"""NVRTC compiles the kernels and the header, and the Python side agrees with the kernels."""

import re
import runpy
from pathlib import Path

import pytest
import standin
from cuda.bindings import nvrtc

import rmacore as rma
from rmacore_device import _compile, _gpu

USES_THE_HEADER = """
extern "C" __global__ void handshake(rmacore_word *word, int *held) {
    rmacore_write_value(word, rmacore_read_value(word) + 1);
    *held += rmacore_wait_value(word, 2, RMACORE_GEQ, 1.0);
    *held += rmacore_wait_value(word, 2, RMACORE_EQ, 1.0);
    *held += rmacore_wait_value(word, 2, RMACORE_AND, 1.0);
    *held += rmacore_wait_value(word, 2, RMACORE_NOR, 1.0);
    rmacore_flag_add(word[1], 1);
    *held += rmacore_flag_wait(word[2], 1, 1.0);
}
"""


@pytest.mark.parametrize("architecture", [70 if 70 in _compile.architectures() else 80, 90])
def test_the_kernels_and_the_header_compile_to_machine_code(architecture):
    kernels = _compile.compile_cubin(_compile.kernel_source(), architecture)
    assert kernels.startswith(b"\x7fELF")
    for name in _gpu._KERNELS:
        assert f".text.rmacore_{name}\0".encode() in kernels
    header = Path(rma.get_include(), "rmacore.h").read_text()
    assert b".text.handshake\0" in _compile.compile_cubin(header + USES_THE_HEADER, architecture)


def test_the_examples_kernel_compiles_as_cuda():
    kernel = runpy.run_path(str(Path(__file__).parents[2] / "examples/fused_ring.py"))["KERNEL"]
    header = Path(rma.get_include(), "rmacore.h").read_text()
    source = kernel.replace("#include <rmacore.h>", header)
    assert b".text.solve\0" in _compile.compile_cubin(source, 90)


def test_every_atomic_has_the_scope_of_the_system():
    header = Path(rma.get_include(), "rmacore.h").read_text()
    source = _compile.kernel_source() + header + USES_THE_HEADER
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"all.cu", 0, [], [])[1]
    assert not nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_90"])[0]
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    atomics = set(re.findall(r"\s((?:atom|red)\.\S+)", ptx.decode()))
    assert "red.release.sys.add.u64" in atomics
    assert not [each for each in atomics if ".sys" not in each]


def test_a_wrong_instruction_does_not_compile():
    source = 'extern "C" __global__ void wrong() { asm volatile("membar.everything;"); }'
    with pytest.raises(rma.BackendUnavailable, match="sm_90"):
        _compile.compile_cubin(source, 90)


def test_a_damaged_cache_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    results = iter([b"first", b"second"])
    monkeypatch.setattr(_compile, "compile_cubin", lambda *_: next(results))
    assert _compile.kernels(90) == _compile.kernels(90) == b"first"
    (cached,) = (tmp_path / "rmacore").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    assert _compile.kernels(90) == b"second"


def test_arguments_have_the_sizes_of_the_kernels_structures(shell):
    script = """
import ctypes, sys
size = ctypes.CDLL("libcuda.so.1").standin_argument_bytes
print(*(size(f"rmacore_{name}".encode()) // 8 for name in sys.argv[1:]))
"""
    sizes = shell.output(*shell.python, "-c", script, *_gpu._KERNELS, env=standin.environment())
    assert list(map(int, sizes.split())) == list(_gpu._KERNELS.values())
