"""Two streams and two running C kernels meet on one word of ordinary memory.

    python examples/handshake.py

Stream one waits for 1, which a kernel on stream two writes. Then a kernel on stream one waits in
mid-run for 2, which stream two writes. It needs a C compiler, and streams that are host threads.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import rmacore as rma

ROUNDS = 100
KERNELS = """
#include <rmacore.h>

void produce(rmacore_word *word, int64_t *data, int64_t number)
{
    *data = number;
    rmacore_write_value(word, 1);
}

void consume(rmacore_word *word, int64_t *data)
{
    int64_t doubled = 2 * *data;
    *data = rmacore_wait_value(word, 2, RMACORE_EQ, 30.0) ? doubled : -1;
}
"""


def compile_kernels() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "kernels.c"), Path(directory, "kernels.so")
        source.write_text(KERNELS)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O2", "-shared", "-fPIC", f"-I{rma.get_include()}"]
        subprocess.run([*compiler, *flags, str(source), "-o", str(library)], check=True)
        # A CDLL releases the GIL in each call, so a waiting kernel stops no other stream.
        kernels = ctypes.CDLL(str(library))
    kernels.produce.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    kernels.consume.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    kernels.produce.restype = kernels.consume.restype = None
    return kernels


def main(team: rma.Team) -> None:
    if not team.capabilities.host_memory:
        raise SystemExit(f"these kernels run on the host, but {team.backend} has GPU memory")
    kernels = compile_kernels()
    words, data = team.window(ROUNDS, "u8"), np.zeros(ROUNDS, np.int64)
    one, two = team.stream(), team.stream()

    for n in range(ROUNDS):
        word, item = words.at(team.rank)[n], data[n:].ctypes.data
        word.wait_value(1, "eq", stream=one)
        two.launch(kernels.produce, word.address, item, n + 1)
        one.launch(kernels.consume, word.address, item)
        word.write_value(2, stream=two)
        one.synchronize(timeout=60)
        two.synchronize(timeout=60)

    if not np.array_equal(data, 2 * np.arange(1, ROUNDS + 1)):
        raise SystemExit(f"rank {team.rank}: wrong results: {data}")
    print(f"rank {team.rank}: {ROUNDS} handshakes ok")


if __name__ == "__main__":
    with rma.init() as team:
        main(team)
