"""``rmacore conformance``."""

import argparse
from collections.abc import Callable

from rmacore._launch import plugins


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "conformance",
        help="run the conformance suite against a backend",
        description="Runs the conformance suite. Other arguments go to pytest.",
        usage="%(prog)s BACKEND [-n SIZE] [pytest args]",
        allow_abbrev=False,
    )
    parser.add_argument("backend", metavar="BACKEND", help="NAME or NAME:VARIANT")
    parser.add_argument(
        "-n",
        dest="sizes",
        type=int,
        action="append",
        metavar="SIZE",
        help="the number of ranks; may be repeated (default: 1, 2, 3 and 4)",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from rmacore._conformance import main

    plugins.load(arguments.backend).probe()  # One clear error, instead of one from every case.
    return main(arguments.backend, arguments.sizes, arguments.unknown)
