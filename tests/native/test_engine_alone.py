"""The C engine without Python: warnings, and data races."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "rmacore" / "_native"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-Wno-missing-field-initializers"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    program = tmp_path_factory.mktemp("native") / "threads"
    sources = [HERE / "threads.c", *NATIVE.glob("engine/**/*.c")]
    flags = [*STRICT, "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{NATIVE}"]
    subprocess.run(["cc", *flags, *sources, "-o", program], check=True, timeout=300)

    def run(*arguments):
        # Older sanitizers cannot cope with the address randomisation of newer kernels.
        command = ["setarch", "-R", program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    return run


def test_puts_and_programs_are_free_of_races(sanitized):
    result = sanitized()
    assert (result.returncode, result.stderr) == (0, "")
    assert "all payloads were right" in result.stdout


def test_the_sanitizer_sees_a_flag_that_overtakes_its_data(sanitized):
    assert "ThreadSanitizer: data race" in sanitized("overtake").stderr
