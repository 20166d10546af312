"""The ``rmacore`` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import rmacore
from rmacore._cli import backends, conformance, run
from rmacore._errors import RmaError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="rmacore", description="One-sided communication for NumPy and CuPy."
    )
    parser.add_argument("--version", action="version", version=f"rmacore {rmacore.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (run, backends, conformance):
        module.add_command(commands.add_parser)

    arguments, unknown = parser.parse_known_args(argv)
    if unknown and arguments.command != "conformance":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.unknown = unknown
    try:
        status: int = arguments.execute(arguments)
        if sys.stdout and not sys.stdout.closed:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Otherwise Python would complain again when it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except (RmaError, OSError, TypeError, ValueError) as error:
        print(f"rmacore: {error}", file=sys.stderr)
        return 2
    return status
