"""What the backend decides before MPI starts."""

import os
import subprocess
import sys

import pytest

import rmacore as rma
from rmacore_mpi import _defaults, _options


def test_options_may_be_text():
    given = {"route": "rma", "progress_thread": "yes", "staging": "4096", "ranks_per_node": 2}
    assert _options.parse(None, given) == ("rma", True, 4096, 2, None)


def test_a_variant_fixes_the_route_and_maps_no_peer():
    assert _options.parse("messages", {"ranks_per_node": 2}) == ("messages", None, None, 1, None)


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
    assert ("OMPI_MCA_btl" in _defaults.for_rank()) == excluded


def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(rma.BackendUnavailable, match="pip install mpi4py"):
        rma.init("mpi")


def test_loading_the_plugin_imports_no_mpi4py():
    code = (
        "import sys, rmacore_mpi; rmacore_mpi.rmacore_backend(); assert 'mpi4py' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize(("spare_cores", "yields"), [(0, False), (-1, True)])
def test_open_mpi_yields_only_on_a_crowded_host(monkeypatch, spare_cores, yields):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "100000")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", str(os.cpu_count() - spare_cores))
    assert ("OMPI_MCA_mpi_yield_when_idle" in _defaults.for_rank()) == yields


def test_the_files_of_the_site_and_the_user_are_not_overridden(shell, monkeypatch):
    monkeypatch.setenv("HOME", str(shell.folder))
    monkeypatch.delenv("OPAL_PREFIX", raising=False)
    mpiexec, mapping = shell.write("mpi/bin/mpiexec", ""), "PRTE_MCA_rmaps_default_mapping_policy"
    shell.write("mpi/etc/prte-mca-params.conf", "# rmaps_default_mapping_policy = numa")
    assert mapping in _defaults.for_open_mpi_launcher(mpiexec, 4096, [])
    shell.write("mpi/etc/prte-mca-params.conf", "rmaps_default_mapping_policy = numa")
    assert mapping not in _defaults.for_open_mpi_launcher(mpiexec, 4096, [])
    assert "OMPI_MCA_osc_ucx_verbose" in _defaults.for_rank()
    shell.write(".openmpi/mca-params.conf", "osc_ucx_verbose=5")
    assert "OMPI_MCA_osc_ucx_verbose" not in _defaults.for_rank()


@pytest.mark.parametrize(
    ("size", "arguments", "oversubscribes"),
    [
        (1, "", False),
        (4096, "", True),
        (3, "--host a,b", True),
        (128, "-H a:64,b:64", False),
        (4096, "--hostfile hosts", False),
    ],
)
def test_open_mpi_oversubscribes_only_when_it_must(tmp_path, size, arguments, oversubscribes):
    settings = _defaults.for_open_mpi_launcher(str(tmp_path / "mpiexec"), size, arguments.split())
    assert ("OMPI_MCA_rmaps_base_oversubscribe" in settings) == oversubscribes
