"""These tests run on shm and sim or, if ``RMACORE_BACKEND`` is set, on that backend."""

import os
import textwrap

import pytest

BACKENDS = [name] if (name := os.environ.get("RMACORE_BACKEND")) else ["shm", "sim"]
PRELUDE = "import os, signal, subprocess, sys, time, rmacore as rma\n"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        in_processes = "processes" in metafunc.fixturenames
        names = [name for name in BACKENDS if name != "sim" or not in_processes]
        metafunc.parametrize("backend", names)


@pytest.fixture
def processes():
    """Asked for by the tests that do not apply where ranks are threads."""


@pytest.fixture
def launcher(shell, backend):
    return (*shell.rmacore, "run", "--backend", backend, "--timeout", 30)


@pytest.fixture
def job(shell, launcher):
    """The command that runs a script, after PRELUDE, on two ranks or as the flags say."""

    def command(script, *flags):
        return (*launcher, *flags, shell.write("job.py", PRELUDE + textwrap.dedent(script)))

    return command


@pytest.fixture
def driver(shell, backend):
    """The command that runs a script, after PRELUDE, in which ``rma.run`` takes the backend."""

    def command(script):
        path = shell.write("driver.py", PRELUDE + textwrap.dedent(script))
        return ("env", f"RMACORE_BACKEND={backend}", "RMACORE_TIMEOUT=30", *shell.python, path)

    return command
