"""``rmacore backends``."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator

from rmacore._errors import BackendUnavailable
from rmacore._launch import plugins


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "list each installed backend with its capabilities, or why it cannot run here"
    add_parser("backends", help=summary, description=summary).set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    for name in plugins.installed():
        for line in _lines(name):
            print(line)
    return 0


def _lines(name: str) -> Iterator[str]:
    try:
        backend = plugins.load(name).backend
    except BackendUnavailable as error:
        yield f"{name}: unavailable: {error}"
        return
    for each in (name, *(f"{name}:{variant}" for variant in backend.variants)):
        plugin = plugins.load(each)
        try:
            capabilities = dataclasses.asdict(plugin.probe())
            description = plugin.describe()
        except BackendUnavailable as error:
            yield f"{each}: unavailable: {error}"
            continue
        yield f"{each}: {description or 'available'}"
        yield "    " + " ".join(f"{key}={value}" for key, value in capabilities.items())
        if each == name:
            yield from (f"    option {key}: {text}" for key, text in backend.options.items())
