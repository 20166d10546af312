"""Finding and loading UCX. ``UCX_HEADERS`` names those of a UCX that is not the wheel's."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import rmacore as rma

HERE = Path(__file__).parent


def test_our_declarations_are_those_of_the_headers(shell):
    headers = os.environ.get("UCX_HEADERS") or Path(find_spec("libucx").origin).parent / "include"
    ours = HERE.parents[1] / "backends" / "ucx" / "rmacore_ucx"
    shell.output("cc", "-fsyntax-only", f"-I{headers}", f"-I{ours}", HERE / "declarations.c")


def test_without_ucx_the_error_has_the_remedy(monkeypatch):
    from rmacore_ucx import _library

    monkeypatch.setattr(_library, "_NAME", "libabsent.so.0")
    monkeypatch.setitem(sys.modules, "libucx", None)
    with pytest.raises(rma.BackendUnavailable, match=r"libabsent.*pip install.*\[ucx\]"):
        _library.load.__wrapped__()


def test_a_job_on_one_host_listens_on_loopback_and_leaves_the_process_as_it_was(shell):
    script = """
        import os, signal, sys
        import rmacore as rma

        def caught():
            mask = int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16)
            return [mask >> number - 1 & 1 for number in (signal.SIGHUP, signal.SIGSEGV)]

        def listening():
            own = {os.path.realpath(f"/proc/self/fd/{n}").rpartition("[")[2][:-1]
                   for n in os.listdir("/proc/self/fd")}
            rows = [line.split() for v in ("tcp", "tcp6") for line in open(f"/proc/net/{v}")]
            return {row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in own}

        before = caught(), dict(os.environ)
        with rma.init() as team:
            assert listening() == {"0100007F"}, listening()
            assert team.allreduce(1) == 2
        assert (caught(), dict(os.environ)) == before
        assert not listening() and "mpi4py" not in sys.modules
    """
    done = shell.run(*shell.rmacore, "run", "--backend=ucx:messages", shell.write("a.py", script))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"devices": 1}, TypeError),
        ({"devices": "absent0"}, rma.BackendUnavailable),
        ({"peer_timeout": 0}, ValueError),
        ({"ranks_per_node": 0}, ValueError),
    ],
)
def test_a_wrong_option_is_named(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        rma.init("ucx", options=options)
