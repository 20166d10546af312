"""``rmacore run``."""

import argparse
import errno
import gc
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from rmacore._launch import plugins, signals, system
from rmacore._launch.failures import RankFailure
from rmacore._launch.programs import PythonScript
from rmacore._launch.running import run_script


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "run",
        help="run a script on several ranks",
        description="Runs a script on each rank, where rmacore.init() gives the team. "
        "The exit status is that of the first rank to fail.",
        usage="%(prog)s [-n RANKS] [--backend NAME] [options] (script.py | -m MODULE) [ARGS...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", "-np", dest="size", type=int, default=2, metavar="RANKS", help="2 by default")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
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
        "--grace",
        type=float,
        default=signals.GRACE_SECONDS,
        metavar="SECONDS",
        help="how long ranks may go on after SIGTERM or Ctrl-C (default: %(default)g)",
    )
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
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.trace is not None:
        from rmacore._launch.trace.events import check_destination

        check_destination(arguments.trace)
    if not arguments.grace >= 0:
        raise ValueError(f"--grace must be 0 or more seconds, not {arguments.grace}")
    script = _script(arguments.program, arguments.is_module)

    def run(options: dict[str, Any]) -> int:
        return run_script(
            script,
            arguments.size,
            backend=arguments.backend,
            timeout=arguments.timeout,
            options=options,
            launcher_args=arguments.launcher_args,
            trace=arguments.trace,
            grace=arguments.grace,
        )

    gc.freeze()  # What has been imported need not be searched for garbage, now or at exit.
    options = dict(map(plugins.parse_option, arguments.option))
    return run(options) if arguments.seeds is None else _sweep(arguments, options, run)


def _script(words: list[str], is_module: bool) -> PythonScript:
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise ValueError("name the script to run, as in `rmacore run -n 4 script.py`")
    target, *args = words
    is_program = os.sep not in target or os.access(target, os.X_OK)
    if not is_module and is_program and re.fullmatch(r"python[\d.]*t?", os.path.basename(target)):
        raise ValueError(
            f"leave out {target!r}, as in `rmacore run -n 4 script.py`; to choose the interpreter "
            f"or its flags, type `{target} -m rmacore run -n 4 script.py`"
        )
    if not (is_module or os.path.exists(target)):
        raise FileNotFoundError(errno.ENOENT, "there is no such script", target)
    return PythonScript(target, tuple(args), is_module)


def _sweep(
    arguments: argparse.Namespace, options: dict[str, Any], run: Callable[[dict[str, Any]], int]
) -> int:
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
    from rmacore._launch import threads

    threads.import_public_names()
    for seed in range(first, first + arguments.seeds):
        # Each run has a process of its own, and so starts and ends as its replay will.
        status, stopped_by = _run_in_fork(partial(run, {**options, "seed": seed}))
        if stopped_by:
            print(f"rmacore: stopped at seed {seed}", file=sys.stderr)
            return status or 128 + stopped_by
        if status:
            print(f"rmacore: seed {seed} failed; replay it with --option seed={seed}")
            return status
    print(f"rmacore: all {arguments.seeds} seeds passed", file=sys.stderr)
    return 0


def _run_in_fork(run: Callable[[], int]) -> tuple[int, int]:
    """Passes signals on. Returns the fork's status, and the signal that asked it to stop or 0."""
    parent, stopped_by = os.getpid(), 0
    if not (pid := system.fork()):
        os.setsid()  # It gets each Ctrl-C once, from its parent.
        system.die_with(parent, signal.SIGTERM)
        sys.exit(run())

    def pass_on(number: int) -> None:
        nonlocal stopped_by
        if number in signals.STOPPING:
            stopped_by = number
        if number == signal.SIGTSTP:
            signals.suspend(pass_on)
        else:
            os.kill(pid, number)

    with signals.handling([*signals.PASSED_ON, signal.SIGTSTP], pass_on):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Its id stays valid for pass_on.
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code and RankFailure.of_exit(0, code).status, stopped_by
