"""How much more memory this process may take, inside or outside a container."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CONTROL_GROUPS = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    available: int
    total: int


def memory() -> Memory:
    """The tightest of the machine and of each control group above this process."""
    machine = psutil.virtual_memory()
    return min([Memory(machine.available, machine.total), *_group_limits()])


def _group_limits() -> Iterator[Memory]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        # A container sees only the top of its path, so every level that exists is tried.
        for level in (Path(path), *Path(path).parents):
            inside = level.relative_to("/")
            if not controllers:
                yield from _limits(CONTROL_GROUPS / inside, ("memory.max", "memory.high"), "memory.current", "")
            elif "memory" in controllers.split(","):
                folder = CONTROL_GROUPS / "memory" / inside
                yield from _limits(folder, ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")


def _limits(folder: Path, limit_names: tuple[str, ...], usage_name: str, prefix: str) -> list[Memory]:
    try:
        limits = [(folder / name).read_text().strip() for name in limit_names if (folder / name).exists()]
        usage = int((folder / usage_name).read_text())
        counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except OSError:
        return []
    reclaimable = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return [Memory(int(limit) - usage + reclaimable, int(limit)) for limit in limits if limit.isdigit()]
