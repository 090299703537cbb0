"""This process: its share of the machine, and what happens to its handles when a worker starts."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.context import get_spawning_popen

MAX_DEFAULT_WORKERS = 8


def after_fork(reset: Callable[[], object]) -> None:
    """Run `reset` in every forked child, to drop the parent's handles and locks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def pickling_for_worker() -> bool:
    """Whether this pickle goes straight to a starting process, which can inherit descriptors."""
    return os.name == "posix" and get_spawning_popen() is not None


def local_ranks() -> int:
    """How many training processes share this machine, as torchrun, Open MPI or Slurm announces it."""
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    return next((max(int(value), 1) for name in names if (value := os.getenv(name, "")).isdigit()), 1)


def own_cores() -> int:
    """This rank's share of the cores that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // local_ranks(), 1)


def default_workers() -> int:
    return min(own_cores(), MAX_DEFAULT_WORKERS)


def allow_descriptors(count: int) -> None:
    """Raise the soft limit if it is lower. The usual 1,024 would not hold a mixture of hundreds of datasets."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


@contextmanager
def keeping_priority() -> Iterator[None]:
    """Put this thread's scheduling back afterwards.

    Under root, SVT-AV1 makes its caller a real-time thread, whose spin-waits in torch can then hang the process.
    """
    if sys.platform != "linux":
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, parameters)
