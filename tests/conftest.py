"""Fixtures for tests that start programs as a user would."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

LIMIT = 60


class Shell:
    """Runs commands in an empty folder, each with a time limit."""

    python = (sys.executable,)
    rmacore = (sys.executable, "-m", "rmacore")

    def __init__(self, folder):
        self.folder = folder.resolve()
        self.started = []

    def mpiexec(self, size):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        program = shutil.which("mpiexec", path=path)
        if program is None:
            pytest.skip("no mpiexec is installed")
        return (program, "-n", str(size))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return str(path)

    def start(self, *command, env=None, **settings):
        environment = {
            **{name: text for name, text in os.environ.items() if not name.startswith("RMACORE_")},
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
            **(env or {}),
        }
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=self.folder,
            env=environment,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            | {"text": True}
            | settings,
        )
        self.started.append(process)
        return process

    def finish(self, process, input=None, limit=LIMIT):
        out, err = process.communicate(input, timeout=limit)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, *command, input=None, limit=LIMIT, **settings):
        return self.finish(self.start(*command, **settings), input, limit)

    def output(self, *command, **settings):
        """What a command printed, which must succeed."""
        done = self.run(*command, **settings)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def read_until(self, descriptor, wanted):
        """The bytes of a running process up to ``wanted``, with nothing read beyond it."""
        data = b""
        while not data.endswith(wanted):
            assert select.select([descriptor], [], [], LIMIT)[0], f"silent after {data}"
            byte = os.read(descriptor, 1)
            assert byte, f"ended after {data}"
            data += byte
        return data

    def read_lines(self, process, count):
        """The next lines of a running process, with nothing read beyond them."""
        lines = (self.read_until(process.stdout.fileno(), b"\n") for _ in range(count))
        return b"".join(lines).decode().splitlines()

    def processes(self):
        """The ids of the live processes that work in this folder, which only this test uses."""
        found = set()
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() == self.folder:
                    found.add(int(entry.name))
        return found - {os.getpid()}

    def leftovers(self, patience=10):
        deadline = time.monotonic() + patience
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return left

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self.started:
            with process:
                process.kill()


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture(autouse=True)
def as_in_a_terminal(monkeypatch):
    """A shell that runs the tests in the background makes its children ignore Ctrl-C."""
    # Unbuffered, the words of ranks that mpiexec or srun started would be shuffled.
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
