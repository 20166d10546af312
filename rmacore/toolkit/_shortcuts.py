"""Private methods by which the toolkit's transports do in one step what the API does in many."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def is_extended(transport: object) -> bool:
    """Whether it has asked for more than API version 1. Wrapping one that has is not asking."""
    try:
        return bool(object.__getattribute__(transport, "_takes_extended_ops"))
    except AttributeError:
        return False


def instead_of(*bypassed: str) -> Callable[[F], F]:
    """Marks a short cut past some public methods. It is lost to a subclass that overrides one."""

    def mark(method: F) -> F:
        method.__dict__["bypassed"] = bypassed
        return method

    return mark


def shortcut(transport: object, name: str) -> Any:
    """The transport's short cut of that name, or None. Every rank of a team gets the same."""
    find = getattr(type(transport), "_find_shortcut", None)
    return find and find(transport, name)


def messenger_address(transport: object) -> int:
    """That of the messenger by which native code may reach the transport's distant ranks, or 0."""
    get_messenger = shortcut(transport, "_get_messenger")
    return get_messenger().address if get_messenger else 0


def own_shortcut(transport: object, name: str) -> Any:
    """``shortcut``, for a transport that wraps no other."""
    classes = [vars(each) for each in type(transport).__mro__]
    for depth, names in enumerate(classes):
        if (bypassed := getattr(names.get(name), "bypassed", None)) is not None:
            overridden = any(method in later for later in classes[:depth] for method in bypassed)
            return None if overridden else getattr(transport, name)
    return None
