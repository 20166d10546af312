"""The C engine without Python: warnings, and data races."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "rmacore" / "_native"
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-Wno-missing-field-initializers"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    flags = [*STRICT, "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{NATIVE}"]

    def cc(*arguments):
        subprocess.run(["cc", *flags, *arguments], cwd=folder, check=True, timeout=300)

    cc("-c", *NATIVE.glob("engine/**/*.c"))
    for source in HERE.glob("*.c"):
        cc(source, *folder.glob("*.o"), "-o", source.stem)

    def run(program, *arguments):
        # Older sanitizers cannot cope with the address randomisation of newer kernels.
        command = ["setarch", "-R", folder / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    return run


@pytest.mark.parametrize("program", ["threads", "messengers"])
def test_puts_and_programs_are_free_of_races(sanitized, program):
    result = sanitized(program)
    assert (result.returncode, result.stderr) == (0, "")
    assert "all payloads were right" in result.stdout


def test_the_sanitizer_sees_a_flag_that_overtakes_its_data(sanitized):
    assert "ThreadSanitizer: data race" in sanitized("threads", "overtake").stderr


def test_long_runs_of_a_strided_array_cross_a_link_in_place(sanitized):
    result = sanitized("messengers", "runs")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_receive_that_the_link_could_not_begin_raises_no_flag(sanitized):
    result = sanitized("messengers", "fail")
    assert (result.returncode, result.stderr) == (0, "")
