"""Builds the extensions. Setuptools loads this file alone, so it imports nothing of rmacore."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

_HERE = Path("rmacore/_native")
_INCLUDE = Path("rmacore/include")
_FOLDERS = {
    "rmacore._native._core": (_HERE / "engine", _HERE / "binding"),
    "rmacore._native._slots": (_HERE / "slots",),
    "rmacore_mpi._native": (Path("backends/mpi/rmacore_mpi"),),
    "rmacore_ucx._native": (Path("backends/ucx/rmacore_ucx"),),
}
# It has no limited API. The extensions do not say that they can do without the GIL, so importing
# them turns that on.
_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


class BuildExtensions(build_ext):  # type: ignore[misc,unused-ignore]
    """Fills in what pyproject.toml cannot say: file patterns and NumPy's include path."""

    extensions: list[Any]

    def finalize_options(self) -> None:
        if not sys.platform.startswith("linux") or sys.maxsize < 2**32:
            raise SystemExit(
                f"rmacore needs 64-bit Linux (memfd and futex), and this is {sys.platform}. "
                "Use WSL 2 on Windows, or a Linux container on macOS."
            )
        for extension in self.distribution.ext_modules:
            extension.py_limited_api = not _FREE_THREADED
        super().finalize_options()
        for extension in self.extensions:
            folders = _FOLDERS[extension.name]
            extension.sources = _files(folders, "*.c")
            extension.depends = _files((*folders, _INCLUDE), "*.h")
            extension.include_dirs = [str(_HERE), str(_INCLUDE), numpy.get_include()]
            extension.define_macros = [] if _FREE_THREADED else [("Py_LIMITED_API", "0x030B0000")]
            extension.extra_compile_args = ["-std=c11", "-fvisibility=hidden", "-pthread"]
            if not re.search(r"(^|\s)-O", os.environ.get("CFLAGS", "")):
                extension.extra_compile_args.append("-O3")
            extension.extra_link_args = ["-pthread"]
        self.extensions = [extension for extension in self.extensions if extension.sources]


class BuildWheel(bdist_wheel):  # type: ignore[misc,unused-ignore]
    """Tags the wheel for every Python from 3.11 on, unless it is for a free-threaded one."""

    def initialize_options(self) -> None:
        super().initialize_options()
        self.py_limited_api = False if _FREE_THREADED else "cp311"


def _files(folders: tuple[Path, ...], pattern: str) -> list[str]:
    return sorted(str(path) for folder in folders for path in folder.rglob(pattern))
