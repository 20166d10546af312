"""The names by which pickles refer to rmacore's classes."""

from typing import TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    """Makes pickles and tracebacks call it ``rmacore.Name``, so that its module is free to move."""
    definition.__module__ = "rmacore"
    return definition
