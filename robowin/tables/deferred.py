"""Columns of bytes, such as encoded images, that are copied to a temporary file part by part, as they are read."""

import errno
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import DatasetError
from robowin.io.shared_memory import SharedCounters, SharedFile
from robowin.io.system import after_fork
from robowin.media.frames import DecodeJob
from robowin.media.images import ImageSource, Origins
from robowin.tables.columns import Column, allocate_column, explain_full_disk, nest_like
from robowin.types import Ints
from robowin.windows import Episodes, Rows, as_array

# Windows has neither positioned writes nor locks on a range of a file.
CAN_DEFER = hasattr(os, "pwrite")
# A reader takes on about this much at a time, so that small remote parts are fetched together.
CLAIM_BYTES = 16 << 20
POLL_S = 0.002

# The reader in this process that has claimed each part, by the descriptor of the copy and the part's number.
_claims: dict[tuple[int, int], int] = {}
after_fork(_claims.clear)


class Part(Protocol):
    """Cells that can only be read together, such as those of a Parquet row group. It pickles."""

    @property
    def table_rows(self) -> Rows: ...

    @property
    def nbytes(self) -> int:
        """How much there is to read."""

    def prefetch(self) -> None:
        """Start fetching it, if it is remote."""

    def read(self) -> Iterable[tuple[Ints, pa.Array]]:
        """Yield some of the table's rows at a time, with their binary cells."""


class DeferredCells:
    """The cells of `parts`. The first thread or worker that needs a part copies it, and all others read that copy."""

    def __init__(self, parts: Sequence[Part], num_rows: int, is_remote: bool) -> None:
        self.is_remote = is_remote
        self._parts = parts
        self._owners = allocate_column((num_rows,), np.int32)
        for number, part in enumerate(parts):
            self._owners.values[as_array(part.table_rows)] = number
        self._file = SharedFile.on_disk()
        self._num_rows = num_rows
        # Each row's offset in the file, each row's size plus 1 (0 is a null), each part's flag, and the file's size.
        self._index = SharedCounters(2 * num_rows + len(parts) + 1)
        # Why a part could not be read. Another try would take as long, and add as much to the file.
        self._failures: dict[int, tuple[Any, ...]] = {}

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> list[Any]:
        return nest_like(rows, self.cells(rows.ravel()))

    def cells(self, rows: Ints) -> list[Any]:
        wanted = rows.tolist()
        self.load(wanted)
        index = self._index.values
        spans = ((index[row], index[self._num_rows + row]) for row in wanted)
        return [os.pread(self._file.descriptor, size - 1, offset) if size else None for offset, size in spans]

    def load(self, rows: list[int]) -> None:
        """Copy the parts that hold `rows`, or wait for the readers that are doing so."""
        numbers = list(dict.fromkeys(map(self._owners.values.item, rows)))
        while numbers := [number for number in numbers if not self._is_copied(number)]:
            if not self._copy_some(numbers):
                time.sleep(POLL_S)

    def _is_copied(self, number: int) -> bool:
        return bool(self._index.values[2 * self._num_rows + number])

    def _copy_some(self, numbers: list[int]) -> bool:
        """Copy the first few of these parts that no other reader has claimed, and tell whether there were any."""
        claimed = []
        room = CLAIM_BYTES if self.is_remote else 1
        with ExitStack() as stack:
            for number in numbers:
                if room > 0 and stack.enter_context(self._claim(number)) and not self._is_copied(number):
                    if number in self._failures:
                        raise DatasetError(*self._failures[number])
                    claimed.append(number)
                    room -= self._parts[number].nbytes
                    self._parts[number].prefetch()
            for number in claimed:
                self._copy(number)
        return bool(claimed)

    def _copy(self, number: int) -> None:
        """Copy a claimed part. None of its cells is served until all were read without an error."""
        index = np.asarray(self._index.values)
        try:
            for rows, cells in self._parts[number].read():
                offsets, sizes = self._append(cells.cast(pa.large_binary()))
                index[rows] = offsets
                index[self._num_rows + rows] = sizes
        except DatasetError as error:
            self._failures[number] = error.args
            raise
        index[2 * self._num_rows + number] = 1

    @contextmanager
    def _claim(self, number: int) -> Iterator[bool]:
        """Try to lock a part against other threads and processes. The kernel releases the lock of one that dies."""
        import fcntl

        descriptor = self._file.descriptor
        if _claims.setdefault((descriptor, number), threading.get_ident()) != threading.get_ident():
            yield False
            return
        with ExitStack() as stack:
            stack.callback(_claims.pop, (descriptor, number), None)
            stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN, 1, number)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
                is_free = True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                is_free = False
            yield is_free

    def _append(self, cells: pa.LargeBinaryArray) -> tuple[Ints, Ints]:
        """Write `cells` at the end of the file, and return their offsets and sizes as the index has them."""
        _, offsets, data = cells.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
        unwritten = memoryview(data or b"")[bounds[0] : bounds[-1]]
        with self._index.file.lock():
            start = self._index.values[-1]
            end = start + len(unwritten)
            self._index.values[-1] = end
        with explain_full_disk():
            while unwritten:
                unwritten = unwritten[os.pwrite(self._file.descriptor, unwritten, end - len(unwritten)) :]
        return bounds[:-1] + (start - bounds[0]), np.where(cells.is_valid(), np.diff(bounds) + 1, 0)


@dataclass(frozen=True, eq=False)
class DeferredImages(ImageSource):
    """Images that load a batch at a time. They are not prefetched, as each worker would then fetch the same part."""

    stored: DeferredCells

    @property
    def is_remote(self) -> bool:
        return self.stored.is_remote

    def jobs(self, rows: list[int]) -> list[DecodeJob]:
        self.stored.load(rows)
        return super().jobs(rows)


def make_image_source(name: str, cells: Column, origins: Origins, episodes: Episodes) -> ImageSource:
    """Make the source of a column of encoded images."""
    if isinstance(cells, DeferredCells):
        return DeferredImages(name, cells, origins, episodes)
    return ImageSource(name, cells, origins, episodes)
