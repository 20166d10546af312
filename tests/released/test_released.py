"""What was released goes on working. ``nox -s "conformance(socket)"`` runs the frozen plugin."""

import copy
import hashlib
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import samples

import rmacore as rma

RELEASED = pickle.loads(samples.STORE.read_bytes())
FROZEN = {
    "socket_backend/pyproject.toml": "4f941d9b23e32d8d72ecaef7f0db9a70",
    "socket_backend/rmacore_socket.py": "27119a15e9230035d2fe1d3a238e86a5",
    "samples.pickle": "7aaed383af71acd33ac2f11004b6b3c2",
}
PRIVATE_ERRORS = ("out of range", "outside the buffer", "stale flag", "deadlock with a timeout")


@pytest.fixture(scope="module")
def made():
    return samples.samples()


def behaviour(value):
    """What can be seen of a value."""
    if isinstance(value, rma.Layout):
        parts = [[axis.tolist() for axis in value.indices(rank)] for rank in range(21)]
        owners = np.asarray(value.owner(*np.indices(value.shape))).tolist()
        # Ranks compare fingerprints, so one that was cached in a pickle must still be right.
        return value, hash(value), repr(value), parts, owners, value.svg(), value._fingerprint
    if isinstance(value, rma.Datatype):
        packed = rma.pack(rma.typed(np.arange(1024).astype("u1"), value, 2)).tolist()
        return value, hash(value), repr(value), packed
    return type(value), vars(value), getattr(value, "rank", None), getattr(value, "needed", None)


@pytest.mark.parametrize("name", FROZEN)
def test_the_released_files_are_unchanged(name):
    content = (Path(__file__).parent / name).read_bytes()
    assert hashlib.sha256(content).hexdigest()[:32] == FROZEN[name]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_pickle_loads_whole(made, name):
    for data in RELEASED[name]:
        loaded = pickle.loads(data)
        assert behaviour(loaded) == behaviour(made[name])
        assert behaviour(pickle.loads(pickle.dumps(loaded))) == behaviour(loaded)
        if isinstance(loaded, Exception):
            assert loaded.args[0].splitlines()[0].encode() in data


@pytest.mark.parametrize("name", PRIVATE_ERRORS)
def test_loading_an_error_imports_rmacore_by_itself(shell, name):
    (shell.folder / "error").write_bytes(RELEASED[name][4])
    program = "import pickle; print(pickle.load(open('error', 'rb')).__notes__)"
    assert "a note" in shell.output(*shell.python, "-c", program)


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module == "rmacore" or not module.startswith("rmacore"), (module, name)
        return super().find_class(module, name)


@pytest.mark.parametrize("name", [name for name in RELEASED if name not in PRIVATE_ERRORS])
def test_a_new_pickle_names_public_classes_and_their_arguments(made, name):
    value = made[name]
    for protocol in samples.PROTOCOLS:
        data = pickle.dumps(value, protocol)
        loaded = PublicNamesOnly(io.BytesIO(data)).load()
        assert behaviour(loaded) == behaviour(value)
        assert b"_shape" not in data
    assert behaviour(copy.deepcopy(value)) == behaviour(value)


class Slabs(rma.Block):
    def __init__(self, rows):
        super().__init__((rows, 3), (2, 1))
        self._rows = rows


def test_what_an_application_adds_to_a_layout_is_pickled():
    slabs, named = Slabs(5), rma.Block(4, 2)
    named.name = "rows"
    loaded = pickle.loads(pickle.dumps([slabs, named]))
    assert loaded == [slabs, named]
    assert (type(loaded[0]), loaded[0]._rows, loaded[1].name) == (Slabs, 5, "rows")
