"""The memory that a process and its workers use between them."""

from contextlib import suppress

import psutil

CACHE_MAPPING = "/memfd:robowin"


def tree_memory(pid: int, cache_bytes: int = 0) -> int:
    """Bytes, with each shared page counted once on Linux. Elsewhere this adds up resident sizes.

    A process is charged only for the cached frames that it has read, so the cache counts by `cache_bytes`.
    """
    root, total = psutil.Process(pid), 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += _own_bytes(process)
    return total + cache_bytes if psutil.LINUX else total


def _own_bytes(process: psutil.Process) -> int:
    if not psutil.LINUX:
        return process.memory_info().rss
    return sum(mapping.pss for mapping in process.memory_maps() if not mapping.path.startswith(CACHE_MAPPING))
