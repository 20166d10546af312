"""Runs every Python block of the manual and the README as a script of its own.

Comments on the lines above a block say what it needs, and how to start it::

    <!-- needs: mpi4py torch gpu -->
    <!-- run: -n 4 --backend sim -->
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"(?P<notes>(?:^ *<!--.*-->\n+)*)^ *```python\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE
)
BACKEND_HEADINGS = [
    "Requirements",
    "Starting",
    "How data moves",
    "Options",
    "Capabilities",
    "Failure",
    "Limits",
    "What has been tested",
]


def blocks():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start("code"))
            notes = dict(re.findall(r"<!-- (needs|run): (.*?) -->", block["notes"]))
            code = textwrap.dedent(block["code"])
            yield pytest.param(code, notes, id=f"{page.relative_to(ROOT)}:{line}")


def is_available(need):
    return (
        Path("/dev/nvidiactl").exists() and find_spec("cupy") if need == "gpu" else find_spec(need)
    )


@pytest.mark.parametrize(("code", "notes"), list(blocks()))
def test_a_block_runs(code, notes, tmp_path):
    compile(code, "example.py", "exec")
    for need in notes.get("needs", "").split():
        if not is_available(need):
            pytest.skip(f"needs {need}")
    (tmp_path / "example.py").write_text(code)
    launcher = ["-m", "rmacore", "run", *shlex.split(notes["run"])] if "run" in notes else []
    done = subprocess.run(
        [sys.executable, *launcher, "example.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONWARNINGS": "error"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["shm", "mpi", "ucx", "device", "sim"])
def test_backends_pages_have_the_same_headings(backend):
    page = (ROOT / "docs" / "backends" / f"{backend}.md").read_text()
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == BACKEND_HEADINGS
