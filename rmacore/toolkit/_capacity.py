"""How much memory can still be had. The kernel promises any amount, and kills on first touch."""

import functools
from collections.abc import Iterator

# Looking costs more than a small allocation does.
_WORTH_CHECKING = 1 << 20
_CGROUPS = "/sys/fs/cgroup"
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
    machine = _numbers("/proc/meminfo")
    if "MemAvailable" in machine:
        yield 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0)), "this machine"
    for folder in _cgroup_folders():
        for limit, usage, cache in _FILES:
            try:
                room = int(_text(f"{folder}/{limit}")) - int(_text(f"{folder}/{usage}"))
            except ValueError:
                continue  # The other version, or no limit.
            statistics = _numbers(f"{folder}/memory.stat")
            reclaimable = statistics.get(cache, 0) + statistics.get(cache.replace("in", "", 1), 0)
            yield room + reclaimable, "this process's cgroup"


@functools.cache
def _cgroup_folders() -> list[str]:
    """This process's memory cgroups and their ancestors."""
    folders: list[str] = []
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            names = path.rstrip("/").split("/")
            levels = ("/".join(names[:depth]) for depth in range(len(names), 0, -1))
            folders += [f"{_CGROUPS}/{controllers}{level}" for level in levels]
    return folders


def _numbers(path: str) -> dict[str, int]:
    lines = map(str.split, _text(path).splitlines())
    return {name.rstrip(":"): int(value) for name, value, *_ in lines}


def _text(path: str) -> str:
    """Empty if there is no such file. Importing pathlib would slow the start of every rank."""
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
