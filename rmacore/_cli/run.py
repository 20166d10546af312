"""``rmacore run``."""

import argparse
import contextlib
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from rmacore._launch import plugins, run_script
from rmacore._launch.supervisor import Terminated


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "run",
        help="run a script on several ranks",
        description="Runs a script on each rank, where rmacore.init() gives the team. "
        "The exit status is that of the first rank to fail.",
        usage="%(prog)s [-n RANKS] [--backend NAME] [options] script.py [ARGS...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", dest="size", type=int, default=2, metavar="RANKS", help="how many (default: 2)")
    add("--backend", metavar="NAME", help="NAME or NAME:VARIANT (default: RMACORE_BACKEND or shm)")
    add(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the backend, as `rmacore backends` lists them; may be repeated",
    )
    add("--timeout", type=float, metavar="SECONDS", help="the default limit of each wait")
    add(
        "--launcher-args",
        type=shlex.split,
        action="extend",
        default=[],
        metavar="ARGS",
        help="arguments for mpiexec, as in --launcher-args='-hosts a,b'",
    )
    add("--seeds", type=int, metavar="N", help="run with N seeds, and stop at the first failure")
    add("--trace", metavar="FILE", help="write a timeline of all ranks that Perfetto opens")
    add("program", nargs=argparse.REMAINDER, help="the script and its own arguments")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        raise ValueError("name the script to run, as in `rmacore run -n 4 script.py`")
    options = dict(map(plugins.parse_option, arguments.option))
    with _sigterm_as_interrupt():
        if arguments.seeds is None:
            return _run_once(arguments, options)
        return _sweep(arguments, options)


def _run_once(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    with contextlib.ExitStack() as scope:
        trace = None
        if arguments.trace is not None:
            from rmacore._launch.trace import collecting

            trace = scope.enter_context(collecting(arguments.trace))
        return run_script(
            arguments.program[0],
            arguments.program[1:],
            arguments.size,
            backend=arguments.backend,
            timeout=arguments.timeout,
            options=options,
            launcher_args=arguments.launcher_args,
            trace=trace,
        )


def _sweep(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    plugin = plugins.choose(arguments.backend)
    if "seed" not in plugin.backend.options:
        raise ValueError(
            f"--seeds needs a backend with a seed, such as sim; {plugin.name!r} has none"
        )
    if arguments.seeds < 1:
        raise ValueError(f"--seeds must be at least 1, not {arguments.seeds}")
    first = options.get("seed", 0)
    if not isinstance(first, int):
        raise TypeError(f"the first seed must be an integer, not {first!r}")
    for seed in range(first, first + arguments.seeds):
        if status := _run_once(arguments, {**options, "seed": seed}):
            print(f"rmacore: seed {seed} failed; replay it with --option seed={seed}")
            return status
    print(f"rmacore: all {arguments.seeds} seeds passed", file=sys.stderr)
    return 0


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    def terminate(*_: object) -> NoReturn:
        raise Terminated

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, terminate)
            restore.callback(signal.signal, signal.SIGTERM, previous)
        yield
