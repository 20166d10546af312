"""The Fourier transform of a 3-d array, in pencils: a spectral code on ``plan_reshard``.

    rmacore run -n 4 examples/fft3d.py IN.npy OUT.npy

IN holds any real or complex 3-d array. OUT gets its ``fftn``, in at least double precision, once
that has been checked against serial NumPy. Only rank 0 opens the files.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rmacore as rma


class Failure(Exception):
    """Something to tell the user in one line."""


def transform(team: rma.Team, signal: Any, shape: tuple[int, ...]) -> Any:
    """The transform of ``signal``. Only rank 0 gives the one, and gets the other."""
    rows, columns = rma.balanced_grid(shape[:2], team.size)
    # Each rank gets whole lines along one axis after another, and transforms those by itself.
    pencils = {
        2: rma.Block(shape, (rows, columns, 1)),
        1: rma.Block(shape, (rows, 1, columns)),
        0: rma.Block(shape, (1, rows, columns)),
    }
    lines = rma.scatter(team, signal, pencils[2])
    for axis, pencil in pencils.items():
        if axis < 2:
            turned = team.window(pencil.local_shape(team.rank), lines.dtype).local
            with rma.plan_reshard(team, lines, pencils[axis + 1], turned, pencil) as reshard:
                reshard.run()
            lines = turned
        if lines.size:
            lines[...] = team.xp.fft.fft(lines, axis=axis)
    return rma.gather(team, lines, pencils[0])


def load(path: Path) -> NDArray[Any]:
    """The file's array, as complex numbers in this machine's byte order."""
    try:
        with path.open("rb") as file:
            if file.read(6) != np.lib.format.MAGIC_PREFIX:
                raise Failure(f"{path} is not a .npy file, as numpy.save writes them")
            file.seek(0)
            array: NDArray[Any] = np.load(file)
    except (OSError, ValueError, MemoryError) as error:
        raise Failure(f"cannot read {path}: {error}") from error
    if array.dtype.kind not in "biufc":
        raise Failure(f"{path} must hold real or complex numbers, not {array.dtype}")
    if array.ndim != 3 or not array.size:
        raise Failure(f"{path} must hold a 3-d array with no empty axis, not shape {array.shape}")
    return array.astype(np.promote_types(array.dtype, np.complex128))


def check_destination(path: Path, source: Path) -> None:
    if not os.path.isdir(path.parent):
        raise Failure(f"cannot write {path}: there is no directory {path.parent}")
    if os.path.exists(path) and (not path.is_file() or path.samefile(source)):
        raise Failure(f"cannot write {path}: it is {'the input' if path.is_file() else 'no file'}")


def check(result: NDArray[Any], signal: NDArray[Any]) -> None:
    expected = np.fft.fftn(signal)
    finite = np.isfinite(expected)
    error = np.abs(result - expected)[finite].max(initial=0)
    allowed = 1e-12 * np.abs(expected[finite]).max(initial=0)
    if not error <= allowed or np.isfinite(result[~finite]).any():
        raise Failure(f"WRONG: the result is off serial NumPy by {error:.1e}")


def save(path: Path, array: NDArray[Any]) -> None:
    """Writes beside ``path`` and then renames, so that a failure leaves an old file whole."""
    final = path.resolve()
    partial = final.with_name(f".fft3d-{os.getpid()}.partial")
    try:
        try:
            with partial.open("wb") as file:
                np.save(file, array)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror or error}") from error


def lead(team: rma.Team, source: Path, destination: Path) -> None:
    """Rank 0 reads, tells the others what there is to do, takes part, checks and writes."""
    try:
        signal = load(source)
        check_destination(destination, source)
    except Failure:
        team.broadcast(None)
        raise
    data = transform(team, signal, team.broadcast(signal.shape))
    result = data if isinstance(data, np.ndarray) else data.get()
    check(result, signal)
    save(destination, np.ascontiguousarray(result))
    print(f"fft3d: {signal.shape} on {team.size} ranks of {team.backend} matches serial NumPy: ok")


def main() -> int:
    parser = argparse.ArgumentParser(description="Writes the fftn of a 3-d array.")
    parser.add_argument("source", metavar="IN.npy", type=Path)
    parser.add_argument("destination", metavar="OUT.npy", type=Path)
    options = parser.parse_args()

    # An infinity or a NaN in the input spreads over the result, as it does in NumPy.
    with rma.init() as team, np.errstate(all="ignore"):
        if team.rank == 0:
            try:
                lead(team, options.source, options.destination)
            except Failure as failure:
                print(f"fft3d: {failure}", file=sys.stderr)
                return 1
        elif (shape := team.broadcast(None)) is not None:
            transform(team, None, shape)
    return 0


if __name__ == "__main__":
    sys.exit(main())
