"""Runs Python with a stand-in for NVIDIA's driver and a substitute for CuPy. Neither is a GPU.

python tests/device/standin.py [--one-queue] -m rmacore conformance device
"""

import argparse
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FEATURES = ("peer", "atomics", "memops", "nor", "mps")
_MACHINE = ("one_queue", "gpus", "lacks", "flush", "torch")


def build():
    """The folder of a libcuda.so.1 built from the installed kernels. It is kept between runs."""
    kernels = Path(importlib.util.find_spec("rmacore_device").origin).parent
    is_cuda12 = importlib.metadata.version("cuda-bindings").startswith("12.")
    wheel = importlib.metadata.files("nvidia-cuda-runtime" + "-cu12" * is_cuda12)
    header = Path(next(file for file in wheel if file.name == "cuda.h").locate())
    sources = sorted((HERE / "libcuda").glob("*.cpp"))
    inputs = [*sources, HERE / "libcuda/standin.h", *sorted(kernels.glob("*.cuh")), header]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    # Within the environment, which is this user's own and on no library path.
    root = Path(sys.prefix) if os.access(sys.prefix, os.W_OK) else Path(tempfile.mkdtemp())
    folder = root / "rmacore-standin" / digest
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libcuda.so.1"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            flags = "-std=c++20 -O2 -shared -fPIC -pthread -fno-strict-aliasing -Wall -Werror"
            flags += " -Wno-unknown-pragmas -fno-semantic-interposition -Wl,-soname,libcuda.so.1"
            includes = ["-isystem", header.parent, "-I", kernels]
            # As one unit, so that the kernels' bounds checks are inlined.
            unit = "".join(f'#include "{source}"\n' for source in sources)
            command = ["g++", *flags.split(), *includes, "-x", "c++", "-", "-o", folder / "draft"]
            subprocess.run(command, input=unit, text=True, check=True, timeout=300)
            (folder / "draft").rename(library)
    return folder


def environment(*, one_queue=False, gpus=4, lacks=(), flush=False, torch=False):
    """The variables under which a process finds the stand-in, and the substitutes.

    Few machines can ``flush`` remote writes, so by default it cannot.
    """
    folder = build()
    variables = {
        **os.environ,
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "XDG_CACHE_HOME": str(folder.parent),
        "STANDIN_GPUS": str(gpus),
        "STANDIN_LACKS": " ".join([*lacks, *["flush"] * (not flush)]),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "PYTHONPATH": _before("PYTHONPATH", HERE / "substitute"),
    }
    if torch:
        variables["PYTHONPATH"] += f"{os.pathsep}{HERE / 'substitute_torch'}"
    if one_queue:
        variables["STANDIN_ONE_QUEUE"] = "1"
    return variables


def _before(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--one-queue", action="store_true", help="all streams share one queue")
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--lacks", action="append", choices=FEATURES, default=[])
    parser.add_argument("--flush", action="store_true", help="it can flush remote writes")
    parser.add_argument("--torch", action="store_true", help="with a substitute for PyTorch too")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="or a script")
    options = parser.parse_args()
    arguments = ["-m", *options.module] if options.module else options.script
    variables = environment(**{name: getattr(options, name) for name in _MACHINE})
    os.execve(sys.executable, [sys.executable, *arguments], variables)


if __name__ == "__main__":
    main()
