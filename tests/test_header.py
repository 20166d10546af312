"""The header for running kernels, compiled for the host, and the example that uses it."""

import ctypes
import math
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import rmacore as rma
from rmacore._native import core
from rmacore.api import Condition

SOURCE = """
#include <rmacore.h>
#ifdef __cplusplus
extern "C" {
#endif
void write_word(rmacore_word *word, rmacore_word value) { rmacore_write_value(word, value); }
void add_to_flag(rmacore_word handle, rmacore_word n) { rmacore_flag_add(handle, n); }
int wait_word(rmacore_word *word, rmacore_word value, int cmp, double timeout)
{
    const rmacore_comparison all[] = {RMACORE_GEQ, RMACORE_EQ, RMACORE_AND, RMACORE_NOR};
    return rmacore_wait_value(word, value, all[cmp], timeout);
}
#ifdef __cplusplus
}
#endif
"""
COMPARISONS = ["geq", "eq", "and", "nor"]
COMPILERS = {
    "c11": ["cc", "-x", "c", "-std=c11"],
    "c++11": ["c++", "-x", "c++", "-std=c++11"],
}


@pytest.fixture(scope="module", params=COMPILERS)
def kernels(request, tmp_path_factory):
    compiler = COMPILERS[request.param]
    if not shutil.which(compiler[0]):
        pytest.skip(f"no {compiler[0]} on the path")
    library = tmp_path_factory.mktemp("header") / "kernels.so"
    strict = ["-O2", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
    command = [*compiler, *strict, f"-I{rma.get_include()}", "-shared", "-fPIC", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True, timeout=60)
    kernels = ctypes.CDLL(str(library))
    kernels.write_word.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
    kernels.wait_word.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int, ctypes.c_double]
    kernels.add_to_flag.argtypes = [ctypes.c_uint64, ctypes.c_uint64]
    return kernels


@pytest.mark.parametrize("cmp", COMPARISONS)
def test_comparisons_agree_with_pythons(kernels, cmp):
    edges = [0, 1, 2, 6, 2**32, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1]
    word = ctypes.c_uint64()
    for seen in edges:
        kernels.write_word(ctypes.byref(word), seen)
        for value in edges:
            held = kernels.wait_word(ctypes.byref(word), value, COMPARISONS.index(cmp), 0)
            assert held == Condition(None, cmp, value, "").holds(seen), (seen, value)


def test_a_wait_gives_up_at_its_deadline(kernels):
    word, began = ctypes.c_uint64(), time.monotonic()
    assert kernels.wait_word(ctypes.byref(word), 1, 0, 0.02) == 0
    assert time.monotonic() - began >= 0.02
    assert kernels.wait_word(ctypes.byref(word), 1, 0, math.nan) == 0


def test_a_sleeping_wait_sees_a_kernels_write(kernels):
    def write_late(address):
        time.sleep(0.05)
        kernels.write_word(address, 1)

    with rma.init("shm") as team, team.stream() as stream:
        word = team.window(1, "u8").at(0)[0]
        stream.launch(write_late, word.address)
        word.wait_value(1, timeout=30)


def test_a_kernels_signal_wakes_a_sleeper(kernels):
    with rma.init("shm") as team:
        flag, doorbell = team.flag(), team._transport.doorbell(0)
        ticket, began = core.arm(doorbell), time.monotonic()
        kernel = threading.Timer(0.05, kernels.add_to_flag, [flag.handle(0), 3])
        kernel.start()
        core.sleep_on(doorbell, ticket, 40)
        kernel.join()
        assert (flag.value, time.monotonic() - began < 30) == (3, True)


@pytest.mark.parametrize("lend", ["view", "handle"])
def test_a_kernel_that_was_lent_something_may_yet_signal(lend):
    with rma.init("shm") as team:
        owner = team.window(1, "u8") if lend == "view" else team.flag()
        assert not team._group.monitor.has_lent_addresses
        assert getattr(owner, lend)(0) is not None
        assert team._group.monitor.has_lent_addresses


def test_sim_lends_only_a_ranks_own_part():
    def lent(team):
        window, flag = team.window(1, "u8"), team.flag()
        return [(window.view(rank) is None, flag.handle(rank)) for rank in range(2)]

    assert rma.run(lent, 2, backend="sim")[0] == [(False, None), (True, None)]


@pytest.mark.parametrize("options", [[], ["--trace", "trace.json"]], ids=["plain", "traced"])
def test_the_fused_ring_example(shell, options):
    example = Path(__file__).resolve().parents[1] / "examples" / "fused_ring.py"
    assert "launch: ok" in shell.output(*shell.rmacore, "run", "-n", 3, *options, example)


def test_the_handshake_example(tmp_path):
    example = Path(__file__).resolve().parents[1] / "examples" / "handshake.py"
    command = [sys.executable, "-m", "rmacore", "run", "-n", "2", example]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.count("handshakes ok")) == (0, 2), done.stderr
