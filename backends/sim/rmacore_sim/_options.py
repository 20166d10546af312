"""The backend's settings."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

MEANINGS = {
    "seed": "the integer that decides the order of a run (default: 0)",
    "races": "whether to look for races, and raise RaceError (default: True)",
    "watch_bytes": "the largest window part, source or out in which local stores are found "
    "(default: 16 MiB)",
}


@dataclass(frozen=True)
class SimOptions:
    seed: int = 0
    races: bool = True
    watch_bytes: int = 16 << 20

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        options = cls(**given)
        if not isinstance(options.races, bool):
            raise TypeError(f"the option 'races' must be True or False, not {options.races!r}")
        watch_bytes = _integer("watch_bytes", options.watch_bytes)
        if watch_bytes < 0:
            raise ValueError(f"the option 'watch_bytes' must be 0 or more, not {watch_bytes}")
        return cls(_integer("seed", options.seed), options.races, watch_bytes)

    def watches(self, nbytes: int) -> bool:
        return self.races and 0 < nbytes <= self.watch_bytes


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"the option {name!r} must be an integer, not {value!r}") from None
