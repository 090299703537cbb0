"""This process: its share of the machine's cores and memory, its limits, and the start of its workers."""

import errno
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import starmap
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

import psutil

MAX_DEFAULT_WORKERS = 8

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def find_version() -> str:
    """Find robowin's version. A checkout that is on the path, and not installed, has none."""
    try:
        return version("robowin")
    except PackageNotFoundError:
        return "(not installed)"


def after_fork(reset: Callable[[], object]) -> None:
    """Run `reset` in every forked child, to drop the parent's handles and locks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


class _Watcher(weakref.ref[Any]):
    """A weak reference that can be a key, even to an object that has no hash."""

    __hash__ = object.__hash__


_pending_calls: dict[_Watcher, weakref.ref[Any]] = {}


def call_when_freed(owner: object, builtin: Callable[..., object], *arguments: object) -> None:
    """Call `builtin(*arguments)`, which must be written in C, once `owner` is freed.

    Unlike `weakref.finalize`, it runs no Python code then. Python would raise a pending Ctrl-C inside such code, and
    it discards a finalizer's exceptions.
    """
    # A callback is passed its reference, which `next` takes as a default that it never needs.
    call = partial(next, starmap(builtin, [arguments]))
    _pending_calls[_Watcher(owner, _pending_calls.pop)] = weakref.ref(owner, call)


def is_pickling_for_worker() -> bool:
    """Whether this pickle goes straight to a starting process, which can inherit descriptors."""
    return os.name == "posix" and get_spawning_popen() is not None


def count_local_ranks() -> int:
    """Count the training processes that share this machine, under torchrun, Open MPI, Slurm or Lightning."""
    if count := _read_count("LOCAL_WORLD_SIZE") or _read_count("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return count
    num_tasks = _count_slurm_tasks()
    return num_tasks if num_tasks > 1 else _count_lightning_ranks()


def count_cores() -> int:
    """Count this rank's share of the cores that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    num_ranks = count_local_ranks()
    share = max(cores // num_ranks, 1)
    if num_ranks != _count_slurm_tasks():
        return share
    # Slurm may have bound this task to cores of its own, which are not to be divided again.
    allotted = _read_count("SLURM_CPUS_PER_TASK") or _read_count("SLURM_CPUS_ON_NODE") // num_ranks
    return max(share, min(cores, allotted))


def read_setting(variable: str, unit: str) -> int | None:
    """Read a whole number of `unit` from one of robowin's environment variables, or None if that is not set."""
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of {unit}, not {text!r}.")
    return int(text) if text else None


def _read_count(variable: str) -> int:
    """Read a number from the environment, or 0 if there is none."""
    value = os.getenv(variable, "")
    return int(value) if value.isdecimal() else 0


def _count_slurm_tasks() -> int:
    """Count Slurm's tasks on this node, or 0 outside Slurm. `srun` lists those of all nodes, as in `8(x2),4`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    node = _read_count("SLURM_NODEID")
    return by_node[node] if node < len(by_node) else _read_count("SLURM_NTASKS_PER_NODE")


def _count_lightning_ranks() -> int:
    """Count the local ranks of a launcher that sets `LOCAL_RANK` and not their number. It starts one for each GPU."""
    if "LOCAL_RANK" not in os.environ:
        return 1
    world_size = _read_count("WORLD_SIZE")
    # Commands that need no torch do not import it, and a rank that trains has it loaded.
    if torch := sys.modules.get("torch"):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            world_size = torch.distributed.get_world_size()
        if os.getenv("MASTER_ADDR") not in ("127.0.0.1", "localhost"):
            world_size = min(world_size, torch.cuda.device_count() or world_size)
    return max(world_size, 1)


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
    # Under cgroup v1, this is the tightest limit of the levels above, which a container cannot see.
    limits.append(counts.get("hierarchical_memory_limit", "max"))
    reclaimable = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return [Memory(int(limit) - usage + reclaimable, int(limit)) for limit in limits if limit.isdigit()]
