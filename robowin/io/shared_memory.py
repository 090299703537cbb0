"""Memory that processes share: files with no name on disk, which vanish with their last user, however it ends."""

import mmap
import os
import socket
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from pathlib import Path
from typing import Any

import xxhash
from typing_extensions import Self

from robowin.io.system import after_fork, call_when_freed, count_local_ranks, explain_descriptor_limit

# The variables by which launchers tell one job from another.
JOB_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
CONNECT_ATTEMPTS = 50

_thread_lock = threading.Lock()


class SharedFile:
    """A memfd or an unlinked temporary file. Forked workers inherit it, and spawned ones receive its descriptor.

    It belongs in no other pickle: its owner leaves it out unless `is_pickling_for_worker()`, and rebuilds it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        call_when_freed(self, os.close, descriptor)

    @classmethod
    def on_disk(cls) -> Self:
        """An empty file in the temporary folder (`TMPDIR`), which may grow past the size of memory."""
        with explain_descriptor_limit(), tempfile.TemporaryFile(prefix="robowin-") as file:
            return cls(os.dup(file.fileno()))

    @classmethod
    def in_memory(cls, label: str = "robowin") -> Self:
        """An empty memfd, which `/dev/shm` and its limit do not apply to; on disk where the system has none."""
        with explain_descriptor_limit():
            return cls(os.memfd_create(label)) if hasattr(os, "memfd_create") else cls.on_disk()

    @classmethod
    def among_ranks(cls, key: str) -> Self:
        """The memfd that all of this job's ranks on this machine get for `key`, or a private one if that fails.

        The first rank to ask listens on an abstract socket, which tells the others its process id. They open its
        descriptor through `/proc`, which the kernel allows only to the same user.
        """
        job = [os.getuid(), *(os.environ.get(name) for name in JOB_VARIABLES)]
        label = "robowin-" + xxhash.xxh3_128_hexdigest(ascii((job, key)).encode())
        own = cls.in_memory(label)
        os.fchmod(own.descriptor, 0o600)
        with suppress(OSError):
            if listener := _listen(label):
                weakref.finalize(own, listener.close)
            elif (descriptor := _open_listeners_file(label)) is not None:
                return cls(descriptor)
        return own

    def map(self, writable: bool = False) -> mmap.mmap:
        """The whole file, which must not be empty, as a buffer."""
        with explain_descriptor_limit():
            return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and processes. The kernel releases the lock of a process that is killed."""
        import fcntl

        # One lock for all files, since the kernel takes two threads that hold and await two files for a deadlock.
        with _thread_lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.descriptor),)


class SharedCounters:
    """Integers that workers add to. No lock guards them: one addition in very many is lost, and none can hang."""

    def __init__(self, count: int, file: SharedFile | None = None) -> None:
        self.file = file or SharedFile.in_memory()
        os.ftruncate(self.file.descriptor, count * 8)
        self.values = memoryview(self.file.map(writable=True)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCounters, (len(self.values), self.file)


def can_share_among_ranks() -> bool:
    """Whether this machine has other ranks that `SharedFile.among_ranks` can reach."""
    return sys.platform == "linux" and count_local_ranks() > 1


def _listen(label: str) -> socket.socket | None:
    """Take the abstract address `label`, unless another process has it. No connection is ever accepted."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{label}")
    except OSError:
        listener.close()
        return None
    listener.listen(socket.SOMAXCONN)
    return listener


def _open_listeners_file(label: str) -> int | None:
    """Open the memfd `label` of the process that listens at that address, if that belongs to this user."""
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        for _ in range(CONNECT_ATTEMPTS):  # It may have taken the address and not be listening yet.
            if not client.connect_ex(f"\0{label}"):
                break
            time.sleep(0.01)
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    process, user, _ = struct.unpack("3i", credentials)
    if user != os.getuid():
        return None
    expected = f"/memfd:{label} (deleted)"
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link) == expected:
                descriptor = os.open(link, os.O_RDWR)
                # The other process may have reused that number meanwhile.
                if os.readlink(f"/proc/self/fd/{descriptor}") == expected:
                    return descriptor
                os.close(descriptor)
    return None


def _adopt(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


def _reset_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()


after_fork(_reset_thread_lock)
