"""The `Column` protocol, and columns held as one array, in memory or in a mapped file."""

import math
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from robowin.errors import Message, Option
from robowin.io.shared_memory import SharedFile
from robowin.types import Ints

Kind = Literal["numeric", "camera", "cells"]

NO_ROWS: Ints = np.empty(0, np.int64)

MAX_HEAP_BYTES = 32 << 20
CACHE_LINE_BYTES = 64
_ZEROS_BYTES = 1 << 20

_USUAL_NAMES = {"actions": "action", "observations/qpos": "observation.state"}
_OBSERVATIONS_PREFIX = re.compile(r"^(obs|observations?)/")
_IMAGES_PREFIX = re.compile(r"^(images|rgb_images)/")


class Column(Protocol):
    """Random access to one column, from any thread. No result shares memory with storage."""

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any] | list[Any]:
        """Gather the values at `rows`, which is `[B]` or `[B, T]`.

        Numbers and cameras give an array `[*rows.shape, *cell shape]`. Other cells give lists nested like `rows`.
        An array is written into the contiguous `out [rows.size, *cell shape]`, if that is given. Lists ignore it.
        """

    def cells(self, rows: Ints) -> list[Any]:
        """Return the Python cells as stored, such as numbers, lists or encoded bytes, at `rows [N]`."""


@dataclass(frozen=True, eq=False)
class ArrayColumn:
    """A column held as one array `[rows, *cell shape]`."""

    values: NDArray[Any]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        values = self.values.take(rows, axis=0)
        return values if out is None else copy_into(out, values)

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


def copy_into(out: NDArray[Any] | None, values: NDArray[Any]) -> NDArray[Any]:
    """Copy the result of a `take` into its `out`, if there is one, and return it from there."""
    if out is None:
        return values
    shaped = out.reshape(values.shape)
    shaped[...] = values
    return shaped


def is_dense(column: Column) -> bool:
    """Tell whether `take` gives arrays. A numeric column's does not, if its cells differ in length."""
    return isinstance(column.take(NO_ROWS), np.ndarray)


def select_names(argument: str, names: Iterable[str], columns: Collection[str]) -> list[str]:
    """List the `names` that were given for `argument`, and raise if one is not among `columns`."""
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in columns]:
        raise ValueError(Message(Option(argument), f" names unknown columns {unknown}. Choose from {list(columns)}."))
    return chosen


def flatten_names(kinds: Mapping[str, Kind]) -> dict[str, str]:
    """Map each column to its name in LeRobot. Nested names, as in HDF5, become the ones that policies look for."""
    is_nested = any("/" in name for name in kinds)
    return {name: _flatten_name(name, kind == "camera") if is_nested else name for name, kind in kinds.items()}


def _flatten_name(name: str, is_camera: bool) -> str:
    if name in _USUAL_NAMES:
        return _USUAL_NAMES[name]
    inner, is_observation = _OBSERVATIONS_PREFIX.subn("", name)
    if is_camera:
        name = f"observation/images/{_IMAGES_PREFIX.sub('', inner)}"
    elif is_observation:
        name = f"observation/{inner}"
    return name.replace("/", ".")


def flatten_dimension_names(names: Any, width: int) -> tuple[str, ...]:
    """Take `width` names from a list, nested lists, `{"motors": [...]}` or `{name: position}`, or else none."""
    if isinstance(names, Mapping) and all(isinstance(place, int) for place in names.values()):
        names = sorted(names, key=names.__getitem__)
    if not isinstance(names, Mapping | list | tuple):
        return ()
    groups = names.items() if isinstance(names, Mapping) else [("", group) for group in names]
    pairs = []
    for label, group in groups:
        pairs += [(label, name) for name in (group if isinstance(group, list | tuple) else [group])]
    if len(pairs) != width or not all(isinstance(name, str) for _, name in pairs):
        return ()
    # Two arms may list the same joints, each under its own label.
    is_distinct = len({name for _, name in pairs}) == width
    return tuple(name if is_distinct or not label else f"{label}.{name}" for label, name in pairs)


def nest_like(rows: Ints, cells: Sequence[Any]) -> list[Any]:
    """Nest the `cells` of `rows.ravel()`, as one list entry for each entry of `rows [B]` or `[B, T]`."""
    if rows.ndim == 1:
        return list(cells)
    width = rows.shape[1]
    return [list(cells[start : start + width]) for start in range(0, len(cells), width)]


class MappedColumn(ArrayColumn):
    """An `ArrayColumn` over a file, which a starting worker maps again."""

    file: SharedFile

    def __init__(self, file: SharedFile, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        super().__init__(np.ndarray(shape, dtype, file.map(writable=True)))
        self.file = file
        cells = self.values.reshape(len(self.values), -1)
        self._heads = cells[:, 0]
        self._rows_per_line = CACHE_LINE_BYTES // cells.strides[0]

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        if rows.ndim == 2 and rows.shape[1] > self._rows_per_line > 1:
            # One value from each cache line first: that loop is so short that its cache misses overlap.
            self._heads[rows[:, :: self._rows_per_line]]
        return super().take(rows, out)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedColumn, (self.file, self.values.shape, self.values.dtype)


def allocate_column(shape: tuple[int, ...], dtype: DTypeLike) -> ArrayColumn:
    """Make a column of zeros, to be filled through its `values`. A large one is a mapped temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAX_HEAP_BYTES:
        return ArrayColumn(np.zeros(shape, dtype))
    file = SharedFile.on_disk()
    # The blocks are claimed now, because writing through a map to a full disk kills the process.
    if hasattr(os, "posix_fallocate"):
        with explain_full_disk():
            os.posix_fallocate(file.descriptor, 0, size)
    else:
        for start in range(0, size, _ZEROS_BYTES):
            append(file, bytes(min(_ZEROS_BYTES, size - start)))
    return MappedColumn(file, shape, dtype)


def append(file: SharedFile, data: bytes | NDArray[np.uint8]) -> None:
    """Write `data` at the end of a column's file."""
    with explain_full_disk(), open(file.descriptor, "ab", closefd=False) as stream:
        stream.write(data)


@contextmanager
def explain_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"A column does not fit in the temporary folder {tempfile.gettempdir()} ({error.strerror}). "
            "Point TMPDIR at a larger disk, or choose fewer columns or episodes.",
        ) from error
