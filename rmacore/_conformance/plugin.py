"""The pytest plugin that runs each collected case on ranks, instead of in this process.

A case that takes ``team`` runs on every rank, once for each team size. One that takes ``job`` runs
here, once, and calls ``job(fn, timeout=...)`` to have what ``rma.run(fn, job.size)`` gives.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import random
import shlex
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pytest

from rmacore._conformance.jobs import JobFailed, RunningJob
from rmacore._conformance.ranks import Case, JobSettings
from rmacore._launch.plugins import parse_option
from rmacore.api import Capabilities

CASES = Path(__file__).parent / "cases"
_SIZES = (1, 2, 3, 4)
# The smallest team in which a rank has two different neighbours.
_QUICK_SIZES = (3,)
_QUICK_PARAMETER_SETS = 4


@dataclasses.dataclass
class OwnJob:
    """The ``job`` fixture, for cases that end their ranks."""

    settings: JobSettings
    capabilities: Capabilities

    @property
    def size(self) -> int:
        return self.settings.size

    def __call__(self, function: Callable[[Any], Any], timeout: float = math.inf) -> Any:
        job = RunningJob(dataclasses.replace(self.settings, launcher=(), team_timeout=timeout))
        try:
            return job.finish(function)
        finally:
            job.kill()


class Controller:
    """Keeps one job running, and replaces it after a failure and for the next team size."""

    def __init__(self, backend: str, sizes: Sequence[int] | None) -> None:
        self._backend = backend
        self._sizes = sorted(set(sizes or ()))
        self._job: RunningJob | None = None

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        add = parser.getgroup("rmacore", "rmacore conformance").addoption
        add("--quick", action="store_true", help="3 ranks, no slow cases, a sample of parameters")
        add("--seed", type=int, default=0, help="for the random cases (default: 0)")
        add(
            "--option",
            action="append",
            default=[],
            type=parse_option,
            metavar="KEY=VALUE",
            help="a setting of the backend's own; may be repeated",
        )
        add("--xfails", type=Path, metavar="FILE", help="cases that must fail, one on each line")
        add(
            "--case-timeout",
            type=float,
            default=60.0,
            metavar="SECONDS",
            help="after which a case counts as hung (default: 60)",
        )
        add(
            "--launcher",
            type=shlex.split,
            default=[],
            metavar="COMMAND",
            help="starts the ranks in place of rma.run, as in 'mpiexec -n {size}'",
        )
        add(
            "--launcher-args",
            type=shlex.split,
            default=[],
            metavar="ARGS",
            help="for the launcher that the backend uses",
        )

    def pytest_configure(self, config: pytest.Config) -> None:
        self._option = config.option
        self._sizes = self._sizes or list(_QUICK_SIZES if config.option.quick else _SIZES)
        if self._sizes[0] < 1:
            raise pytest.UsageError(f"a team's size must be at least 1, not {self._sizes[0]}")
        if config.option.seed < 0:
            raise pytest.UsageError(f"--seed must not be negative, got {config.option.seed}")
        if not 0 < config.option.case_timeout < 1e6:
            raise pytest.UsageError("--case-timeout must be a positive, finite number of seconds")
        named = config.option.file_or_dir
        config.args = [_among_cases(name) for name in named] or [str(CASES)]

    def pytest_report_header(self) -> str:
        return f"backend: {self._backend}, team sizes: {self._sizes}, seed: {self._option.seed}"

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "team" in metafunc.fixturenames:
            metafunc.parametrize("team", self._sizes, ids="n{}".format)
        elif "job" in metafunc.fixturenames:
            suitable = [size for size in self._sizes if _suits(metafunc.definition, size)]
            sizes = suitable[-1:] or self._sizes[:1]
            metafunc.parametrize("job", sizes, ids="n{}".format, indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._option.xfails:
            _expect_failures(items, self._option.xfails, is_whole=not self._option.file_or_dir)
        items[:] = [item for item in items if _suits(item, _size(item))]
        if self._option.quick:
            items[:] = _sample(items, random.Random(self._option.seed))
        items.sort(key=_size)

    @pytest.fixture
    def rng(self, request: pytest.FixtureRequest) -> np.random.Generator:
        """Each rank gets a copy, so all draw the same numbers."""
        return np.random.default_rng([self._option.seed, zlib.crc32(request.node.name.encode())])

    @pytest.fixture
    def job(self, request: pytest.FixtureRequest) -> OwnJob:
        running = self._running(request.param)
        return OwnJob(running.settings, running.capabilities)

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        # By value, so that the ranks get pytest's rewritten assertions, from any file.
        cloudpickle.register_pickle_by_value(pyfuncitem.module)
        if not (size := _size(pyfuncitem)):
            return None
        job = self._running(size)
        for mark in pyfuncitem.iter_markers("needs"):
            for capability in mark.args:
                if not getattr(job.capabilities, capability):
                    pytest.skip(f"{self._backend} declares no {capability}")
        names = inspect.signature(pyfuncitem.obj).parameters.keys() & pyfuncitem.funcargs.keys()
        if "team" not in names:
            return None
        # The marks have been read, and would carry every set of parameters to the ranks.
        vars(pyfuncitem.obj).pop("pytestmark", None)
        arguments = {name: pyfuncitem.funcargs[name] for name in names - {"team"}}
        try:
            job.run(Case(pyfuncitem.obj, arguments))
        except JobFailed as failure:
            self._job = None
            raise pytest.fail.Exception(str(failure), pytrace=False) from None
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if self._job and (nextitem is None or _size(nextitem) != _size(item)):
            job, self._job = self._job, None
            try:
                job.finish()
            finally:
                job.kill()

    def pytest_unconfigure(self) -> None:
        if self._job:
            self._job.kill()

    def _running(self, size: int) -> RunningJob:
        if self._job is None:
            settings = JobSettings(
                backend=self._backend,
                size=size,
                case_timeout=self._option.case_timeout,
                options=dict(self._option.option),
                launcher=self._option.launcher,
                launcher_args=self._option.launcher_args,
            )
            try:
                self._job = RunningJob(settings)
            except JobFailed as failure:
                pytest.exit(f"{self._backend}: {failure}", pytest.ExitCode.TESTS_FAILED)
        return self._job


def _among_cases(name: str) -> str:
    """Lets the suite's own files be named without their directory."""
    path = name.partition("::")[0]
    return name if Path(path).exists() or not (CASES / path).exists() else str(CASES / name)


def _size(item: pytest.Item) -> int:
    """The size of the case's team, or 0 if it has none."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return int(parameters.get("team", parameters.get("job", 0)))


def _suits(item: pytest.Item, size: int) -> bool:
    def within(least: int = 1, most: float = math.inf) -> bool:
        return least <= size <= most

    return all(within(*mark.args, **mark.kwargs) for mark in item.iter_markers("ranks"))


def _names(item: pytest.Item) -> tuple[str, str]:
    """The name of the case's function, and its own, which adds the parameters."""
    name = f"{item.path.name}::{item.name}"
    return name.partition("[")[0], name


def _sample(items: list[pytest.Item], chooser: random.Random) -> list[pytest.Item]:
    groups = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            groups[_names(item)[0], _size(item)].append(item)
    chosen = {
        item
        for group in groups.values()
        for item in chooser.sample(group, min(len(group), _QUICK_PARAMETER_SETS))
    }
    return [item for item in items if item in chosen]


def _expect_failures(items: list[pytest.Item], file: Path, is_whole: bool) -> None:
    """Marks the cases that ``file`` lists. One that passes is a failure, and so is a stale line."""
    try:
        lines = [line.partition("#") for line in file.read_text().splitlines()]
    except OSError as error:
        raise pytest.UsageError(f"--xfails: {error}") from None
    reasons = {name.strip(): reason.strip() for name, _, reason in lines if name.strip()}
    functions = {_names(item)[0] for item in items}
    stale = [name for name in reasons if name.partition("[")[0] not in functions]
    if stale and is_whole:
        raise pytest.UsageError(f"{file} lists cases that do not exist: {', '.join(stale)}")
    for item in items:
        for name in reasons.keys() & _names(item):
            item.add_marker(pytest.mark.xfail(reason=reasons[name] or str(file), strict=True))
