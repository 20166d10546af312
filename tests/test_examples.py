"""The examples, through ``rmacore run``, on the backend that ``RMACORE_BACKEND`` names."""

import io
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def launch(ranks, script, *arguments):
    """Runs a script on ``ranks`` ranks, or plainly if that is None."""
    launcher = ["-m", "rmacore", "run", "-n", str(ranks)] if ranks else []
    command = [sys.executable, *launcher, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def saved(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


@pytest.fixture(scope="module")
def fft3d():
    return runpy.run_path(str(EXAMPLES / "fft3d.py"))


@pytest.mark.parametrize(
    ("ranks", "script", "arguments"),
    [
        (4, "heat.py", []),
        (None, "heat.py", ["--size", "9", "--steps", "3"]),
        (3, "heat.py", ["--size", "2"]),
        (3, "mesh.py", []),
        (4, "pic.py", []),
        (3, "pic.py", ["--size", "2", "--particles", "9"]),
    ],
)
def test_a_solver_agrees_with_the_serial_one(ranks, script, arguments):
    done = launch(ranks, script, *arguments)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(": ok\n")


def test_particles():
    done = launch(3, "particles.py")
    assert done.returncode == 0, done.stderr


def test_a_wrong_result_fails_the_job(tmp_path):
    broken = tmp_path / "heat.py"
    broken.write_text((EXAMPLES / "heat.py").read_text().replace("(False, True)", "False"))
    done = launch(2, broken, "--size", "8")
    assert done.returncode == 1
    assert done.stdout.endswith("WRONG\n")


@pytest.mark.parametrize(
    ("ranks", "shape", "dtype", "order"), [(4, (6, 5, 7), ">c8", "F"), (3, (2, 1, 4), "<i2", "C")]
)
def test_fft3d(tmp_path, ranks, shape, dtype, order):
    real, imaginary = np.random.default_rng(0).integers(-99, 99, (2, *shape))
    signal = real + 1j * imaginary if "c" in dtype else real
    np.save(tmp_path / "in.npy", signal.astype(dtype, order=order))
    done = launch(ranks, "fft3d.py", tmp_path / "in.npy", tmp_path / "out put")
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out put"), np.fft.fftn(signal), atol=1e-9)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "out put"]


def test_fft3d_reports_a_bad_file_once_and_keeps_the_old_output(tmp_path):
    np.save(tmp_path / "in.npy", np.zeros((4, 4)))
    (tmp_path / "out.npy").write_text("precious")
    done = launch(2, "fft3d.py", tmp_path / "in.npy", tmp_path / "out.npy")
    assert done.returncode == 1
    assert done.stderr.count("not shape (4, 4)") == 1
    assert "Traceback" not in done.stderr
    assert (tmp_path / "out.npy").read_text() == "precious"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"", "not a .npy file", id="empty"),
        pytest.param(b"1,2,3\n", "not a .npy file", id="text"),
        pytest.param(saved(np.ones((2, 2, 2)), np.savez), "not a .npy file", id="archive"),
        pytest.param(saved(np.ones((2, 2, 2)))[:-9], "cannot read", id="short data"),
        pytest.param(saved(np.ones((2, 2, 2)))[:20], "cannot read", id="short header"),
        pytest.param(saved(np.ones((2, 2, 2), object)), "cannot read", id="objects"),
        pytest.param(saved(np.ones((2, 2, 2), "U1")), "not <U1", id="strings"),
        pytest.param(saved(np.ones((2, 0, 2))), "no empty axis", id="no elements"),
    ],
)
def test_fft3d_names_what_is_wrong_with_a_file(fft3d, tmp_path, content, message):
    if content is not None:
        (tmp_path / "in.npy").write_bytes(content)
    with pytest.raises(fft3d["Failure"], match=message):
        fft3d["load"](tmp_path / "in.npy")


@pytest.mark.parametrize(
    ("name", "message"), [("in.npy", "the input"), (".", "no file"), ("a/b.npy", "no directory")]
)
def test_fft3d_refuses_a_bad_destination(fft3d, tmp_path, name, message):
    (tmp_path / "in.npy").touch()
    with pytest.raises(fft3d["Failure"], match=message):
        fft3d["check_destination"](tmp_path / name, tmp_path / "in.npy")
