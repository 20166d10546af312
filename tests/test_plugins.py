"""Choosing and loading backends, with plugins installed in a temporary folder."""

import itertools
import os
import sys

import numpy as np
import pytest

import rmacore as rma
from rmacore._cli import main
from rmacore._launch import plugins

PLUGIN = """
from rmacore import api

class Backend(api.Backend):
    api_version = 1
    variants = ("fast",)
    options = {"depth": "how deep"}

    def probe(self, variant):
        return api.Capabilities(async_progress=variant == "fast")

    def join(self, request):
        raise LookupError(request)

@api.hookimpl
def rmacore_backend():
    return Backend()
"""

BROKEN = {
    "import fails": ("import no_such_module", "No module named 'no_such_module'"),
    "bad syntax": ("def (", "SyntaxError"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "no hook": (PLUGIN.replace("@api.hookimpl", ""), "hookimpl"),
    "hook fails": (PLUGIN.replace("return Backend()", "1 / 0"), "ZeroDivisionError"),
    "hook takes arguments": (PLUGIN.replace("rmacore_backend()", "rmacore_backend(x)"), "hookspec"),
    "returns the class": (PLUGIN.replace("return Backend()", "return Backend"), "not an instance"),
    "other version": (PLUGIN.replace("version = 1", "version = 99"), "api_version 99.*needs 1"),
    "no version": (PLUGIN.replace("api_version = 1", ""), "api_version None"),
    "probe fails": (PLUGIN.replace("return api.Cap", "return no.Cap"), "NameError"),
}

numbers = itertools.count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, source=PLUGIN):
        module = f"plugin_{next(numbers)}"
        info = tmp_path / module / f"{module}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rmacore]\n{name} = {module}\n")
        (info.parent / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        return module

    monkeypatch.delenv("RMACORE_BACKEND", raising=False)
    monkeypatch.delenv("RMACORE_TIMEOUT", raising=False)
    monkeypatch.setattr(plugins, "_loaded", {})
    return install


def request_of(*args, **kwargs):
    with pytest.raises(LookupError) as caught:
        rma.init(*args, **kwargs)
    return caught.value.args[0]


def test_only_the_chosen_plugin_is_imported(install):
    chosen, other = install("chosen"), install("other")
    plugins.load("chosen")
    assert chosen in sys.modules
    assert other not in sys.modules


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_unavailable_and_disturbs_no_other(install, fault):
    source, message = BROKEN[fault]
    install("bad", source)
    install("good")
    with pytest.raises(rma.BackendUnavailable, match=f"(?s)'bad'.*{message}"):
        rma.init("bad")
    with pytest.raises(rma.BackendUnavailable, match="'bad'"):
        rma.run(print, 2, backend="bad")
    assert request_of("good").size == 1


def test_a_duplicate_names_both_packages(install):
    first, second = install("twin"), install("twin")
    with pytest.raises(rma.BackendUnavailable, match="more than once") as caught:
        rma.init("twin")
    assert first in str(caught.value)
    assert second in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("nope", "'nope'.*good.*shm"), ("good:slow", "'slow'.*good:fast"), ("good:", "variant ''")],
)
def test_an_unknown_name_lists_the_known(install, name, message):
    install("good")
    with pytest.raises(rma.BackendUnavailable, match=message):
        rma.init(name)


def test_the_argument_outranks_the_environment(install, monkeypatch):
    install("good")
    assert plugins.choose(None).name == "shm"
    monkeypatch.setenv("RMACORE_BACKEND", "good:fast")
    monkeypatch.setenv("RMACORE_TIMEOUT", "2.5")
    request = request_of()
    assert (request.variant, request.timeout) == ("fast", 2.5)
    request = request_of("good", timeout=0, options={"depth": 3})
    assert (request.variant, request.timeout, request.options) == (None, 0, {"depth": 3})


def test_an_unknown_option_is_refused(install):
    install("good")
    with pytest.raises(ValueError, match=r"no option 'dept'.*depth"):
        rma.init("good", options={"dept": 3})
    with pytest.raises(ValueError, match="no option 'dept'"):
        rma.run(print, 2, backend="good", options={"dept": 3})
    with pytest.raises(TypeError, match="mapping"):
        rma.init("good", options=["depth"])


STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
ONE_TASK = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "0"}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALNRANKS": "3"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "4"}


@pytest.fixture
def launched(install, monkeypatch):
    """Sets a launcher's variables. One backend joins MPI jobs, and one cannot."""
    install("plain")
    install("joiner", PLUGIN.replace("api_version = 1", "api_version = 1; joins_mpi_jobs = True"))

    def launched(variables):
        for name, text in {"RMACORE_CLAIM": "", **variables}.items():
            monkeypatch.setenv(name, text)

    return launched


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3", "PMIX_RANK": "2"}, (2, 3)),
        ({"PMIX_RANK": "2"}, (2, None)),
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "3", "SLURM_STEP_ID": "0"}, (2, 3)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        ({**STEP, "PMIX_RANK": "1"}, (1, 2)),
        ({**ONE_TASK, **MPICH}, (2, 3)),
        ({**STEP, "SLURM_PTY_PORT": "1", **MPICH}, (2, 3)),
        ({**STEP, "RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),
        ({"MV2_COMM_WORLD_RANK": "2", "MV2_COMM_WORLD_SIZE": "3"}, (2, 3)),
        ({"FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "3"}, (2, 3)),
        ({"PALS_RANKID": "2"}, (2, None)),
        ({"ALPS_APP_PE": "0"}, (0, None)),
        # A batch script, and the shell of salloc, are one process whatever was allocated.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3", "SLURM_STEP_ID": "4294967290"}, None),
        (ONE_TASK, None),
        ({**ONE_TASK, "PMI_RANK": "0", "PMI_SIZE": "1"}, None),
        ({**ONE_TASK, "PMIX_RANK": "0"}, None),
        ({**STEP, "SLURM_PTY_PORT": "1", "PMI_RANK": "1", "PMI_SIZE": "2"}, None),
        ({**STEP, **TORCHRUN, "WORLD_SIZE": "1"}, None),
        ({"RANK": "3"}, None),
    ],
)
def test_mpi_launchers_are_recognised(launched, variables, place):
    launched(variables)
    request = request_of("joiner")
    if place is None:
        assert request.name
        assert (request.rank, request.size) == (0, 1)
        with rma.init() as team:
            assert team.backend == "shm"
    else:
        assert (request.name, request.rank, request.size) == (None, *place)
        with pytest.raises(rma.BackendUnavailable, match="MPI launcher"):
            rma.init("plain")
    assert request_of("plain", name="job", rank=1, size=2).name == "job"


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        {**ONE_TASK, **TORCHRUN},
        {**STEP, **TORCHRUN},
        {**MPICH, **TORCHRUN},
        {**ONE_TASK, "RANK": "3", "WORLD_SIZE": "4"},
    ],
)
def test_one_of_several_workers_never_gets_a_team_of_one(launched, variables):
    launched(variables)
    for backend in None, "plain", "joiner":
        with pytest.raises(ValueError, match=r"started 4 workers.*name="):
            rma.init(backend)


def test_a_name_may_be_in_capitals(install):
    install("good")
    assert plugins.choose("GOOD:Fast").name == "good:fast"


def test_a_communicator_needs_a_backend_that_joins_mpi_jobs(install):
    install("plain")
    with pytest.raises(rma.BackendUnavailable, match="communicator"):
        rma.init("plain", comm=object())


def test_backends_lists_the_good_and_the_bad(install, capsys):
    install("good")
    install("bad", "import no_such_module")
    assert main(["backends"]) == 0
    out = capsys.readouterr().out
    assert "bad: unavailable: backend 'bad' is broken: ModuleNotFoundError" in out
    assert "good: available\n    async_progress=False" in out
    assert "good:fast: available\n    async_progress=True" in out
    assert "option depth: how deep" in out
    assert "\nshm: " in out


def test_importing_rmacore_loads_nothing_heavy(shell):
    heavy = {
        "mpi4py",
        "cupy",
        "pytest",
        "ml_dtypes",
        "cloudpickle",
        "rmacore_shm",
        "rmacore._launch.trace",
    }
    loaded = shell.output(*shell.python, "-c", "import rmacore, sys; print(*sys.modules)")
    assert "rmacore" in loaded.split()
    assert not heavy.intersection(loaded.split())


def test_a_subclass_keeps_its_overrides_and_may_refuse_an_exchange():
    from rmacore import api, toolkit

    calls = []

    class Picky(toolkit.MappedTransport):
        def allgather(self, data):
            calls.append("allgather")
            return super().allgather(data)

        def allocate(self, nbytes):
            calls.append("allocate")
            return super().allocate(nbytes)

        def plan_exchange(self, exchange):
            raise ValueError("no exchanges here")

    request = api.Request(name=f"picky {os.getpid()}", rank=0, size=1, timeout=10)
    with rma.Team(Picky(request), None, "picky", request) as team:
        calls.clear()
        team.barrier()
        assert calls == ["allgather"]
        team.window(1, "f8")
        assert "allocate" in calls
        with pytest.raises(ValueError, match="no exchanges here"):
            rma.plan_exchange(team, [])
        assert team.allreduce(1) == 1


def test_a_plugin_that_wraps_one_of_our_transports_is_handed_only_version_1():
    def main(team):
        handed = []

        class Wrapper:
            def __init__(self, inner):
                self.inner = inner

            def __getattr__(self, name):
                return getattr(self.inner, name)

            def fetch(self, word, width, op, *operands):
                handed.append(op)
                return self.inner.fetch(word, width, op, *operands)

        team._group.transport = Wrapper(team._group.transport)
        with team.window(2, "i8") as window:
            word = window.at(0)[0]
            assert (word.swap(5), word.fetch_add(1), word.get()) == (0, 5, 6)
        return set(handed)

    assert rma.run(main, 1, timeout=30) == [{"cas", "add"}]


STRICT = """
from rmacore import api, toolkit

class Transport(toolkit.MappedTransport):
    exchanges = 0

    def plan_exchange(self, exchange):
        self.exchanges += 1
        for leg in (*exchange.sends, *exchange.receives):
            assert type(leg.here) is api.Local, leg
            assert not leg.reduction or leg.reduction.dtype.kind != "m", leg
        return super().plan_exchange(exchange)

class Backend(api.Backend):
    api_version = 1

    def probe(self, variant):
        return Transport.capabilities

    def join(self, request):
        return Transport(request)

@api.hookimpl
def rmacore_backend():
    return Backend()
"""


def test_a_plugins_exchanges_have_no_casts_and_reduce_no_timedeltas(install):
    install("strict", STRICT)
    with rma.init("strict", timeout=30) as team:
        for dtype in "m8[s]", "i8":
            array = np.array([1, 10, 100], dtype)
            rma.plan_halo(team, array, rma.Block(1, 1), periodic=True, reverse="sum").run()
            assert array.astype(int).tolist() == [1, 111, 100]
        narrow = np.zeros(3, "f2")
        rma.plan_tensors(team, send={"w": np.arange(3.0)}, receive={"w": narrow}, cast=True).run()
        assert narrow.tolist() == [0, 1, 2]
        assert team._group.transport.exchanges == 1
