"""How much memory can still be had. The kernel promises any amount, and kills on first touch."""

import functools
from collections.abc import Iterator
from pathlib import Path

# Looking costs more than a small allocation does.
_WORTH_CHECKING = 1 << 20
_CGROUPS = Path("/sys/fs/cgroup")
# For each version of cgroups: the limit, the usage, and the line for cache that can be dropped.
_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def require_memory(nbytes: int) -> None:
    """Raises ``MemoryError`` unless the machine and this process's cgroups have room."""
    if nbytes < _WORTH_CHECKING:
        return
    for room, where in _rooms():
        # Page tables take their share too.
        if nbytes + nbytes // 256 > room:
            raise MemoryError(
                f"{nbytes / 2**20:,.0f} MiB are needed; {where} has {room / 2**20:,.0f} MiB free"
            )


def _rooms() -> Iterator[tuple[int, str]]:
    machine = _numbers(Path("/proc/meminfo"))
    if "MemAvailable" in machine:
        yield 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0)), "this machine"
    for folder in _cgroup_folders():
        for limit, usage, cache in _FILES:
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            except (OSError, ValueError):
                continue  # The other version, or no limit.
            statistics = _numbers(folder / "memory.stat")
            reclaimable = statistics.get(cache, 0) + statistics.get(cache.replace("in", "", 1), 0)
            yield room + reclaimable, "this process's cgroup"


@functools.cache
def _cgroup_folders() -> list[Path]:
    """This process's memory cgroups and their ancestors."""
    folders: list[Path] = []
    for line in _lines(Path("/proc/self/cgroup")):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [_CGROUPS / controllers / level for level in (own, *own.parents)]
    return folders


def _numbers(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, _lines(path))}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
