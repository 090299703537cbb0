"""Loaded data too large for the heap, in a mapped temporary file that workers share."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from robowin.storage.shared import SharedFile
from robowin.tables.columns import ArrayColumn

MAX_HEAP_BYTES = 32 << 20
_ZEROS_BYTES = 1 << 20


class MappedColumn(ArrayColumn):
    """An `ArrayColumn` over a file, which a starting worker maps again."""

    file: SharedFile

    def __init__(self, file: SharedFile, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        super().__init__(np.ndarray(shape, dtype, file.map(writable=True)))
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedColumn, (self.file, self.values.shape, self.values.dtype)


def zeroed_column(shape: tuple[int, ...], dtype: DTypeLike) -> ArrayColumn:
    """A column of zeros, to be filled through its `values`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAX_HEAP_BYTES:
        return ArrayColumn(np.zeros(shape, dtype))
    file = SharedFile.on_disk()
    # The blocks are claimed now, because writing through a map to a full disk kills the process.
    if hasattr(os, "posix_fallocate"):
        with _explaining_failure():
            os.posix_fallocate(file.descriptor, 0, size)
    else:
        for start in range(0, size, _ZEROS_BYTES):
            append(file, bytes(min(_ZEROS_BYTES, size - start)))
    return MappedColumn(file, shape, dtype)


def append(file: SharedFile, data: bytes | NDArray[np.uint8]) -> None:
    with _explaining_failure(), open(file.descriptor, "ab", closefd=False) as stream:
        stream.write(data)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"A column does not fit in the temporary folder {tempfile.gettempdir()} ({error.strerror}). "
            "Point TMPDIR at a larger disk, or choose fewer columns or episodes.",
        ) from error
