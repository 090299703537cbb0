"""This process: its share of the machine's cores and memory, its limits, and the start of its workers."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import NamedTuple

import psutil

MAX_DEFAULT_WORKERS = 8

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def after_fork(reset: Callable[[], object]) -> None:
    """Run `reset` in every forked child, to drop the parent's handles and locks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def is_pickling_for_worker() -> bool:
    """Whether this pickle goes straight to a starting process, which can inherit descriptors."""
    return os.name == "posix" and get_spawning_popen() is not None


def count_local_ranks() -> int:
    """Count the training processes that share this machine, as torchrun, Open MPI or Slurm reports them."""
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    return next((max(int(value), 1) for name in names if (value := os.getenv(name, "")).isdigit()), 1)


def count_cores() -> int:
    """Count this rank's share of the cores that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // count_local_ranks(), 1)


def choose_num_workers() -> int:
    """Choose the number of workers for a caller who gave none."""
    return min(count_cores(), MAX_DEFAULT_WORKERS)


def allow_descriptors(count: int) -> None:
    """Raise the soft limit if it is lower. The usual 1,024 would not hold a mixture of hundreds of datasets."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


@contextmanager
def explain_descriptor_limit() -> Iterator[None]:
    """Add the limit, and how to raise it, to a "too many open files" error from the block."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE or sys.platform == "win32":
            raise
        raise OSError(
            errno.EMFILE,
            f"Too many open files: this process may have {os.sysconf('SC_OPEN_MAX')}. Each open dataset takes a few, "
            "and so does each batch that is kept from a worker. Raise the limit before you start Python, as with "
            "`ulimit -n 65536`.",
        ) from None


@contextmanager
def keep_priority() -> Iterator[None]:
    """Put this thread's scheduling back afterwards.

    Under root, SVT-AV1 makes its caller a real-time thread, whose spin-waits in torch can then hang the process.
    """
    if sys.platform != "linux":
        yield
        return
    policy = os.sched_getscheduler(0)
    parameters = os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, parameters)


class Memory(NamedTuple):
    available: int
    total: int


def measure_memory() -> Memory:
    """Measure the memory in bytes: the tightest of the machine and of each cgroup above this process."""
    machine = psutil.virtual_memory()
    return min([Memory(machine.available, machine.total), *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[Memory]:
    """Yield every memory limit, of cgroup v1 or v2, that applies to this process."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        # A container sees only the top of its path, so every level that exists is tried.
        for level in (Path(path), *Path(path).parents):
            inside = level.relative_to("/")
            if not controllers:
                yield from _read_limits(CGROUP_ROOT / inside, ("memory.max", "memory.high"), "memory.current", "")
            elif "memory" in controllers.split(","):
                folder = CGROUP_ROOT / "memory" / inside
                yield from _read_limits(folder, ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")


def _read_limits(folder: Path, limit_names: tuple[str, ...], usage_name: str, prefix: str) -> list[Memory]:
    """Read the limits of one cgroup. Its page cache counts as available, as the kernel can reclaim it."""
    try:
        limits = [(folder / name).read_text().strip() for name in limit_names if (folder / name).exists()]
        usage = int((folder / usage_name).read_text())
        counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except OSError:
        return []
    reclaimable = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return [Memory(int(limit) - usage + reclaimable, int(limit)) for limit in limits if limit.isdigit()]
