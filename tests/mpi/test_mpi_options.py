"""What the backend decides before MPI starts."""

import subprocess
import sys

import pytest

import rmacore as rma
from rmacore_mpi import _library, _options


def test_options_may_be_text():
    given = {"route": "rma", "progress_thread": "yes", "staging": "4096", "ranks_per_node": 2}
    assert _options.parse(None, given) == ("rma", True, 4096, 2, None)


def test_a_variant_fixes_the_route_and_maps_no_peer():
    assert _options.parse("messages", {"ranks_per_node": 2}) == ("messages", False, None, 1, None)


@pytest.mark.parametrize(
    ("variant", "given", "message"),
    [
        (None, {"route": "tcp"}, "'tcp'; wanted 'auto', 'rma' or 'messages'"),
        ("rma", {"route": "messages"}, "contradicts the backend mpi:rma"),
        (None, {"progress_thread": "often"}, "wanted true or false"),
        (None, {"staging": 1}, "staging is 1; wanted an integer, 64 to"),
        (None, {"staging": 4096.0}, "wanted an integer"),
        (None, {"ranks_per_node": True}, "wanted an integer"),
        (None, {"ranks_per_node": 0}, "wanted an integer"),
    ],
)
def test_a_bad_option_is_named(variant, given, message):
    with pytest.raises(ValueError, match=message):
        _options.parse(variant, given)


@pytest.mark.parametrize(("on_this_host", "excluded"), [("4", True), ("2", False)])
def test_open_mpi_is_kept_off_the_network_only_on_one_host(monkeypatch, on_this_host, excluded):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", on_this_host)
    assert ("OMPI_MCA_btl" in _library._settings()) == excluded


def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(rma.BackendUnavailable, match="pip install mpi4py"):
        rma.init("mpi")


def test_loading_the_plugin_imports_no_mpi4py():
    code = (
        "import sys, rmacore_mpi; rmacore_mpi.rmacore_backend(); assert 'mpi4py' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
