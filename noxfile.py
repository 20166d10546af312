"""Every check of the project. Sessions test the installed package, from outside the clone.

``nox`` runs the sessions that need only Python and a C compiler, and .ci/run the tagged ones
too. All use short forms: set ``RMACORE_FULL=1`` for the whole matrices.
"""

import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "conformance(shm)"]
nox.options.default_venv_backend = "uv|virtualenv"
# Every rank would otherwise compile the conformance cases and the examples anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent
TESTS = ROOT / "tests"
# Its own, since CI runs several noxes side by side. It goes when this process ends.
_work = tempfile.TemporaryDirectory(prefix="rmacore-nox-")
WORK = Path(_work.name)
FULL = bool(os.environ.get("RMACORE_FULL"))
SHORT = [] if FULL else ["--quick"]

PYTEST_OPTIONS = ["-q", "-p", "no:cacheprovider", "-c", ROOT / "pyproject.toml"]
# For tests that mostly sleep, or wait for a process to start.
SIDE_BY_SIDE = ["-n", "3", "--dist", "worksteal"]

MPI_LIBRARIES = ["mpich", "openmpi"]
MPI_BACKENDS = ["mpi", "mpi:rma", "mpi:messages"]
OTHER_TARGETS = ["sim", "socket", "device", *MPI_LIBRARIES]
OPEN_MPI_ON_UCX = {
    **dict.fromkeys(["OMPI_MCA_pml", "OMPI_MCA_osc"], "ucx"),
    **dict.fromkeys(["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_opal_common_ucx_devices"], "any"),
}
# Where each comes from, its packages, and the variables that it runs with.
OTHER_LIBRARIES = {
    "debian-mpich": ("Debian", ["mpich"], {}),
    "debian-openmpi": ("Debian", ["openmpi-bin"], {}),
    "intel": ("PyPI", ["impi_rt"], {}),
    "mpich-ucx": ("conda-forge", ["mpich", "ucx"], {"MPIR_CVAR_CH4_NETMOD": "ucx"}),
    "openmpi-ucx": ("conda-forge", ["openmpi", "ucx"], OPEN_MPI_ON_UCX),
}
SLURM = ["slurmctld", "slurmd", "slurm-client", "munge", "libpmix-dev"]
CUDA = ["cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14", "nvidia-cuda-runtime>=13,<14"]
# These have sessions of their own.
SPECIAL = ["mpi", "ucx", "mpi_oracle", "device", "pytorch", "stress", "sim", "native"]
ON_EVERY_ROUTE = ["test_finishing.py", "test_interruptions.py", "test_dropping.py"]
MANUAL = ["test_docs.py", "test_embedded.py"]
# These need mpi4py and PyTorch, so the sessions docs and torch run them.
EMBEDDINGS = {"embed_mpi4py.py", "reshard_weights.py"}


def fresh_folder(name: str) -> Path:
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def copy_sources(name: str) -> Path:
    """Builds go in a copy, since a stale build/ would ship modules that have been deleted."""
    folder = fresh_folder(name)
    for tree in "rmacore", "backends":
        ignore = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info")
        shutil.copytree(ROOT / tree, folder / tree, ignore=ignore)
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, folder)
    return folder


def build_wheel(flags: str = "") -> Path:
    """It is kept under a hash of its inputs, so every nox that needs it shares one build."""
    source = copy_sources("wheel")
    environment = {**os.environ, **dict.fromkeys(["CFLAGS", "LDFLAGS"] if flags else [], flags)}
    files = sorted(path for path in source.rglob("*") if path.is_file())
    inputs = [(path.relative_to(source), path.read_bytes()) for path in files]
    settings = [sys.version, *map(environment.get, ["CC", "CFLAGS", "LDFLAGS"])]
    folder = ROOT / ".nox" / "wheels" / hashlib.sha256(repr(inputs + settings).encode()).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            command = [
                sys.executable,
                "-m",
                "pip",
                "wheel",
                "-q",
                "--no-deps",
                "-w",
                folder,
                source,
            ]
            subprocess.run(command, check=True, env=environment)
    return next(folder.glob("*.whl"))


def install(session: nox.Session, *packages: str, flags: str = "") -> None:
    """Installs the package, and leaves the clone."""
    session.install(str(build_wheel(flags)), "pytest", *packages)
    session.chdir(fresh_folder("cwd"))


def pytest(session: nox.Session, *args: str | Path, **environment: str) -> None:
    session.run("pytest", *PYTEST_OPTIONS, *args, *session.posargs, env=environment)


def conform(session: nox.Session, backend: str, *args: str | Path) -> None:
    session.run("rmacore", "conformance", backend, "-q", *args, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on everything, mypy on the source, and the layers of imports."""
    install(session, "ruff", "mypy", "import-linter", "mpi4py")
    # As a user's would, this run sees only the types that the wheel ships.
    examples = [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*/rmacore_*.py")]
    Path("mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nignore_missing_imports = True\n")
    session.run("mypy", "--strict", *examples)
    session.chdir(ROOT)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    folders = os.pathsep.join(map(str, sorted((ROOT / "backends").iterdir())))
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": folders})


@nox.session
def tests(session: nox.Session) -> None:
    """The tests that need no MPI, CUDA or PyTorch."""
    install(session, "pytest-xdist")
    others = (f"--ignore={TESTS / name}" for name in SPECIAL + MANUAL)
    pytest(session, TESTS, *others, *SIDE_BY_SIDE)


@nox.session
@nox.parametrize(
    "target",
    [
        nox.param("shm", id="shm"),
        *(nox.param(name, id=name, tags=["extended"]) for name in OTHER_TARGETS),
    ],
)
def conformance(session: nox.Session, target: str) -> None:
    """The conformance suite, on a backend or on every route of an MPI library."""
    if target in MPI_LIBRARIES:
        install(session, "mpi4py", target)
        for backend in MPI_BACKENDS:
            # The short form runs a route on 2 ranks with one library, and on 3 with the other.
            # MPICH's one-sided calls spin, so they get no more ranks than CI has cores.
            size = "2" if (target == "mpich") == (backend == "mpi:rma") else "3"
            conform(session, backend, *([] if FULL else ["--quick", "-n", size]))
    elif target == "device":
        install(session, *CUDA)
        ordering = ["streams", "values", "schedules", "closing", "ordering", "blocks"]
        drivers = {"": SHORT, "--one-queue": []}
        if FULL:
            drivers["--lacks atomics --lacks memops"] = drivers["--flush"] = []
        else:
            drivers["--one-queue"] = [*SHORT, "-n", "2", *(f"test_{name}.py" for name in ordering)]
        for driver, cases in drivers.items():
            standin = ["python", TESTS / "device" / "standin.py", *driver.split(), "-m", "rmacore"]
            session.run(*standin, "conformance", target, "-q", *cases, *session.posargs)
    elif target == "socket":
        install(session)
        example = ROOT / "examples" / "socket_backend"
        # The example and the released plugin, in one run for as long as they are the same.
        folders = example, TESTS / "released" / "socket_backend"
        for folder in {(f / "rmacore_socket.py").read_bytes(): f for f in folders}.values():
            plugin = shutil.copytree(folder, fresh_folder("plugin"), dirs_exist_ok=True)
            session.install("--no-deps", "--force-reinstall", str(plugin))
            conform(session, target, f"--xfails={example / 'xfails.txt'}", *SHORT)
    elif target == "sim":
        install(session)
        # Odd seeds also land operations early; tests/sim has the even ones.
        for seed in range(4) if FULL else [1]:
            conform(session, target, "--option", f"seed={seed}", *SHORT)
    else:
        install(session)
        # In short, team_sizes has the other sizes.
        conform(session, target, *([] if FULL else ["-n", "3"]))


@nox.session(tags=["extended"])
def team_sizes(session: nox.Session) -> None:
    """The conformance suite on other teams. 5 and 8 ranks, and 70 on sim, make deep trees."""
    install(session, "mpi4py", "mpich")
    both, patient = ["-n", "5", "-n", "8"], ["--case-timeout", "600"]
    conform(session, "shm", *both, *SHORT)
    if FULL:
        for backend in MPI_BACKENDS:
            conform(session, backend, *both, *patient)
        conform(session, "sim", "-n", "70", *patient)
    else:
        conform(session, "shm", "-n", "1", "-n", "2", "-n", "4")
        conform(session, "mpi:messages", *both, "--quick", "test_team.py")
        conform(session, "sim", "-n", "70", "--quick", "test_team.py", "test_windows.py")


@nox.session(tags=["extended"])
def sim(session: nox.Session) -> None:
    """The simulator, and every schedule and example on it over several seeds."""
    install(session)
    pytest(session, TESTS / "sim")


@nox.session(tags=["extended"])
@nox.parametrize("library", MPI_LIBRARIES, ids=MPI_LIBRARIES)
def mpi(session: nox.Session, library: str) -> None:
    """The MPI backend on one host, and datatypes against MPI's own."""
    install(session, "mpi4py", library)
    pytest(session, TESTS / "mpi", TESTS / "mpi_oracle")
    chosen = [] if FULL else ["-k", "checkpoint or left_open or cores or binary or input"]
    pytest(session, TESTS / "starting", *chosen, RMACORE_BACKEND="mpi")
    # The short form gives each library a route of its own.
    for route in ("messages", "rma") if FULL else ["messages" if library == "mpich" else "rma"]:
        pytest(session, *(TESTS / name for name in ON_EVERY_ROUTE), RMACORE_BACKEND=f"mpi:{route}")
        if FULL:
            mixed = json.dumps({"ranks_per_node": 2, "route": route})
            pytest(session, TESTS / ON_EVERY_ROUTE[0], RMACORE_BACKEND="mpi", RMACORE_OPTIONS=mixed)


@nox.session(tags=["extended"])
@nox.parametrize("library", MPI_LIBRARIES, ids=MPI_LIBRARIES)
def slurm(session: nox.Session, library: str) -> None:
    """The examples, and signals, under a real Slurm of one node. It needs root and Debian's apt."""
    install(session, "mpi4py", library)
    cluster = [TESTS / "with-debian", *SLURM, "--", TESTS / "one-slurm-node"]
    tests = ["pytest", *PYTEST_OPTIONS, TESTS / "mpi" / "under_slurm.py", *session.posargs]
    session.run(*cluster, *tests, external=True)


def conda_environment(session: nox.Session, *packages: str, builds: bool = True) -> Path:
    """Packages of conda-forge, with rmacore built by their Python or else our wheel.

    Returns its ``bin``.
    """
    if not shutil.which("micromamba"):
        (session.error if os.environ.get("CI") else session.skip)("it needs micromamba on PATH")
    prefix = fresh_folder("conda") / "prefix"
    create = ["create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge"]
    session.run("micromamba", *create, "pip", *packages, external=True, silent=True)
    python, flags = prefix / "bin" / "python", {} if FULL else {"CFLAGS": "-O0"}
    package = copy_sources("conda-sources") if builds else build_wheel()
    pip = [python, "-m", "pip", "install", "-q", "--no-compile", package, "pytest"]
    session.run(*pip, env=flags, external=True, silent=True)
    session.chdir(fresh_folder("cwd"))
    return python.parent


@nox.session(tags=["extended"], venv_backend="none")
@nox.parametrize("package", ["python", "python-freethreading"], ids=["newest", "free-threaded"])
def conda(session: nox.Session, package: str) -> None:
    """Starting and ending on conda-forge's Pythons, which lack some of ``os``."""
    programs = conda_environment(session, package, builds=FULL or package != "python")
    heat = ["run", "-n", "4", "--timeout", "60", ROOT / "examples" / "heat.py"]
    session.run(programs / "rmacore", *heat)
    if package == "python":
        tests = [TESTS / name for name in ("test_launch.py", "test_cli.py", "starting")]
        chosen = [] if FULL else ["-k", "results_come or joined_by_name or definitions or any_fail"]
        session.run(programs / "pytest", *PYTEST_OPTIONS, *tests, *chosen, *session.posargs)
    else:
        chosen = [] if FULL else ["--quick", "-n", "2", "test_threads.py", "test_streams.py"]
        session.run(programs / "rmacore", "conformance", "shm", "-q", *chosen)


@nox.session
@nox.parametrize("library", list(OTHER_LIBRARIES), ids=list(OTHER_LIBRARIES))
def libraries(session: nox.Session, library: str) -> None:
    """The short conformance suite on further MPI libraries. Debian's need root and apt."""
    source, packages, variables = OTHER_LIBRARIES[library]
    around: list[str | Path] = []
    if source == "conda-forge":
        programs = conda_environment(session, "mpi4py", "numpy", *packages)
    else:
        install(session, "mpi4py", *(packages if source == "PyPI" else []))
        programs = Path(session.bin)
    if source == "Debian":
        around = [TESTS / "with-debian", *packages, "--"]
    if library == "debian-mpich":
        # mpi4py cannot find it, and the error must give a command that cures that.
        said = session.run(*around, programs / "rmacore", "backends", silent=True, external=True)
        remedy = re.search(r"run `(ln -s.*?)`", str(said)) or session.error(said)
        around += ["bash", "-c", f'{remedy[1]}; exec "$@"', "bash"]
    for backend in MPI_BACKENDS:
        suite = [programs / "rmacore", "conformance", backend, "-q", "--quick", *session.posargs]
        session.run(*around, *suite, env=variables, external=True)


@nox.session(tags=["extended"])
@nox.parametrize("library", MPI_LIBRARIES, ids=MPI_LIBRARIES)
def two_hosts(session: nox.Session, library: str) -> None:
    """Two hosts of two ranks, made of network namespaces. It needs root and iproute2."""
    install(session, "mpi4py", library)
    pytest(session, TESTS / "mpi" / "two_hosts.py", *([] if FULL else ["-k", "not everything"]))


@nox.session(tags=["extended"], venv_backend="virtualenv")
def ucx(session: nox.Session) -> None:
    """The newest UCX and Debian's 1.13, on one host and two. It needs root, iproute2 and apt."""
    install(session, "--no-compile", "libucx-cu12", "torch==2.13.0")
    folder, oldest = TESTS / "ucx", (TESTS / "with-debian", "libucx-dev", "--")
    # By name, since beside its folder pytest would pass over two_hosts.py.
    files = sorted(folder.glob("*.py"))
    pytest(session, *files)
    pytest(session, TESTS / "test_docs.py", "-k", "ucx")
    cases = [] if FULL else ["--quick", "test_failure.py", "test_ordering.py", "test_closing.py"]
    for backend in ["ucx", "ucx:messages"] if FULL else ["ucx:messages"]:
        conform(session, backend, *cases)
    checks = files if FULL else [folder, "-k", "library or token"]
    both = '"$0" -m pytest "$@" && exec "$0" -m rmacore conformance ucx:messages -q '
    both += "" if FULL else "--quick test_sources.py"
    command = "sh", "-c", both, Path(session.bin, "python"), *PYTEST_OPTIONS, *checks
    session.run(*oldest, *command, env={"UCX_HEADERS": "/usr/include"}, external=True)


@nox.session(tags=["extended"])
def device(session: nox.Session) -> None:
    """The CUDA backend on a stand-in driver, which is no GPU, and its kernels through NVRTC."""
    install(session, *CUDA, "cupy-cuda13x>=14.0.1", "mpi4py", "mpich")
    pytest(session, TESTS / "device")


@nox.session(tags=["extended"])
def cuda12(session: nox.Session) -> None:
    """The same with the oldest packages for CUDA 12; in short, only compiling and starting."""
    oldest = "cuda-bindings==12.9.4", "nvidia-cuda-nvrtc-cu12==12.4.*"
    install(session, *oldest, "nvidia-cuda-runtime-cu12>=12.9")
    pytest(session, TESTS / "device", *([] if FULL else ["-k", "machine_code or cuda_12"]))


@nox.session(tags=["extended"])
@nox.parametrize("backend", ["shm", "mpi"], ids=["shm", "mpi"])
def stress(session: nox.Session, backend: str) -> None:
    """Faults and limits. RMACORE_STRESS_SEED chooses another seed."""
    install(session, *(["mpi4py", "mpich"] if backend == "mpi" else []))
    length = "long" if FULL else "short"
    pytest(session, TESTS / "stress", RMACORE_BACKEND=backend, RMACORE_STRESS=length)


@nox.session(tags=["extended"])
def sanitizers(session: nox.Session) -> None:
    """The C code under AddressSanitizer, UBSan and ThreadSanitizer."""
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -g -O1"
    install(session, "mpi4py", "mpich", flags=flags)
    pytest(session, TESTS / "native")
    runtime = session.run("cc", "-print-file-name=libasan.so", silent=True, external=True)
    # C++ is loaded too, or the first exception of an extension would find no handler.
    preload = f"{str(runtime).strip()} libstdc++.so.6"
    session.env.update(LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")
    names = ["test_engine.py", "test_scalars.py", "test_datatypes.py", "test_blocks_planners.py"]
    names.append("test_native_regions.py")
    pytest(session, *(TESTS / name for name in names), TESTS / "mpi_oracle")
    conform(session, "shm", *(["-n", "3"] if FULL else ["--quick"]))
    # The link, beside mapped memory.
    mixed = ["-n", "3", "--option", "ranks_per_node=2"]
    conform(session, "mpi", *mixed, TESTS / "mpi" / "route_cases.py")
    brief = ["--quick", "test_ordering.py", "test_atomics.py", "test_failure.py"]
    conform(session, "mpi", *mixed, *([] if FULL else brief))


# With pip, whose settings say where PyTorch's small CPU build is found.
@nox.session(tags=["extended"], venv_backend="virtualenv")
def torch(session: nox.Session) -> None:
    """PyTorch tensors and JAX arrays on the CPU."""
    install(
        session, "--no-compile", "torch==2.13.0", "jax", "transformers", *["libucx-cu12"] * FULL
    )
    pytest(session, TESTS / "pytorch")
    pytest(session, TESTS / "test_docs.py", "-k", "tensors.md")


@nox.session(tags=["extended"])
def docs(session: nox.Session) -> None:
    """Builds the manual into build/docs, and runs its code and the embedding examples."""
    install(session, "sphinx", "myst-parser", "furo", "mpi4py", "mpich", "ipykernel", "numba")
    session.run("sphinx-build", "-W", "-q", "-E", ROOT / "docs", ROOT / "build" / "docs")
    pytest(session, *(TESTS / name for name in MANUAL))


def make_environment(session: nox.Session, name: str, python: str, *packages: str | Path) -> Path:
    """A clean environment beside the session's own. Returns its folder of programs."""
    programs = fresh_folder(name) / "bin"
    session.run(python, "-m", "venv", programs.parent, external=True)
    session.run(programs / "pip", "install", "-q", "--no-compile", *packages, external=True)
    return programs


def newest_python() -> str:
    """On the path, or among pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in range(20, sys.version_info.minor, -1):
        name = f"python3.{minor}"
        for found in filter(None, [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]):
            if subprocess.run([found, "-c", "import venv"], capture_output=True).returncode == 0:
                return str(found)
    return sys.executable


@nox.session(tags=["extended"])
def packages(session: nox.Session) -> None:
    """Builds an sdist and an abi3 wheel into dist/. Those, and a git URL, must run the examples."""
    session.install("build")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    session.run("python", "-m", "build", "-o", ROOT / "dist", copy_sources("dist"), silent=True)
    (sdist,), (wheel,) = ROOT.glob("dist/*.tar.gz"), ROOT.glob("dist/*-cp311-abi3-*.whl")
    url = f"git+{ROOT.as_uri()}"
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = next(line for line in required if line.startswith("numpy")).replace(">=", "==")
    here, newest = sys.executable, newest_python()
    matrix = [(wheel, newest, "numpy"), (sdist, here, oldest), (url, here, "numpy")]
    if FULL:
        # The oldest NumPy has no build for the newest Python.
        settings = [(here, oldest), (here, "numpy"), (newest, "numpy")]
        matrix = [(a, *b) for a, b in itertools.product([wheel, sdist, url], settings)]
    session.chdir(fresh_folder("cwd"))
    if not FULL:
        session.env["CFLAGS"] = "-O0"  # The wheel above is optimised; these need only build.
    for source, python, numpy in matrix:
        programs = make_environment(session, "user", python, source, numpy)
        # The wheel was built from the sdist, so in short one example does for that.
        run_examples(session, programs, "heat.py" if source == sdist and not FULL else "*.py")


def run_examples(session: nox.Session, programs: Path, pattern: str) -> None:
    """Those that match the pattern, and need nothing but rmacore."""
    signal = "import numpy; numpy.save('in.npy', numpy.ones((4, 5, 6)))"
    session.run(programs / "python", "-c", signal, external=True)
    for example in sorted((ROOT / "examples").glob(pattern)):
        if example.name not in EMBEDDINGS:
            files = ["in.npy", "out.npy"] if example.name == "fft3d.py" else []
            launcher = programs / "rmacore", "run", "-n", "4" if FULL else "2", "--timeout", "60"
            session.run(*launcher, example, *files, external=True)


@nox.session
def bench(session: nox.Session) -> None:
    """Speed beside mpi4py on both libraries. It writes build/bench/; arguments go to the runner."""
    run_benchmarks(session, *session.posargs)


@nox.session(tags=["extended"])
def bench_smoke(session: nox.Session) -> None:
    """Every benchmark once, on small data, for its result and not for its time."""
    run_benchmarks(session, "--quick")


def run_benchmarks(session: nox.Session, *arguments: str) -> None:
    install(session, "mpi4py", "mpich", "matplotlib", "numba", "libucx-cu12", "uv")
    other = fresh_folder("openmpi") / "bin"
    session.run("uv", "venv", "-q", "-p", sys.executable, other.parent)
    packages = build_wheel(), "mpi4py", "openmpi", "numba"
    session.run("uv", "pip", "install", "-q", "-p", other / "python", *packages)
    results = ROOT / "build" / "bench"
    results.mkdir(parents=True, exist_ok=True)
    session.chdir(ROOT)
    peers = ["--mpich", Path(session.bin) / "python", "--openmpi", other / "python"]
    outputs = ["--json", results / "results.json", "--plots", results]
    session.run("python", "-m", "benchmarks", *peers, *outputs, *arguments)
