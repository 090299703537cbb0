"""`compute_stats`: exact statistics of a table, or of what a dataset puts out."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.checks import check_count
from robowin.errors import DatasetError, Message, Option, Remedy
from robowin.media.frames import to_float
from robowin.parallel.parts import divide, map_parts, stop_if_cancelled
from robowin.stats.values import ColumnStats, Statistics, quantile_name
from robowin.tables.columns import is_dense
from robowin.tables.table import FrameTable, Table, with_named_images
from robowin.types import Floats, Ints, Mask, Names, as_names
from robowin.windows import Anchors

if TYPE_CHECKING:
    from robowin.datasets.base import BatchedDataset

QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)

VALUES_AT_ONCE = 1 << 20
SORTED_AT_ONCE = 1 << 20
# Past this, a column's values spill to a temporary file.
MAX_HELD_BYTES = 1 << 28
# How many pixels of a camera are measured.
MAX_PIXELS = 1 << 22


def compute_stats(
    source: "FrameTable | BatchedDataset",
    *,
    columns: Names | None = None,
    quantiles: Iterable[float] = QUANTILES,
    ddof: int = 0,
    camera_samples: int = 300,
    seed: int = 0,
) -> Statistics:
    """Compute each dimension's count, min, max, mean, std and exact quantiles, as float64 in a cell's shape.

    Args:
        source: A table gives its own frames. A dataset gives every step of every window, after its transforms and
            without the padding.
        columns: By default, all that are numeric. A camera is read only if named here, and gives `[C, 1, 1]`, with
            eight-bit pixels in [0, 1].
        quantiles: Numbers from 0 to 1.
        ddof: 1 gives the sample standard deviation.
        camera_samples: How many frames or windows of a camera are measured.
        seed: Chooses those, and fixes a dataset's random transforms.
    """
    shares = _check_quantiles(quantiles)
    check_count("ddof", ddof, least=0)
    check_count("camera_samples", camera_samples)
    check_count("seed", seed, least=0)
    wanted = None if columns is None else list(dict.fromkeys(as_names("columns", columns)))
    cell_source = _open_cells(source, wanted, seed)
    names = cell_source.numeric if wanted is None else _check_columns(cell_source, wanted)
    numeric = [name for name in names if name in cell_source.numeric]
    cameras = [name for name in names if name in cell_source.cameras]
    measured: dict[str, ColumnStats] = {}
    if isinstance(cell_source, TableCells):  # Exact quantiles need all of a column in one place.
        for part in map_parts(partial(_measure_column, shares, ddof), cell_source.table, numeric):
            measured |= part
    elif numeric:
        measured |= _measure_cells(map(_check_finite, cell_source.read_all(numeric)), shares, ddof)
    if cameras:
        measured |= _measure_cells(_sample_cameras(cell_source, cameras, camera_samples, seed), shares, ddof)
    return Statistics({name: measured[name] for name in names})


class Values(NamedTuple):
    """Finite `values [N, ...]` of a column, which stand for `frames` frames. NaN marks a dimension that is absent."""

    column: str
    values: NDArray[Any]
    frames: int


class Cells(NamedTuple):
    """`values [N, ...]` of a column, which stand for `frames` frames. `describe(n)` says where one is from.

    `absent`, if given, broadcasts to `values` and marks the dimensions that only fill out a width.
    """

    column: str
    values: NDArray[Any]
    frames: int
    describe: Callable[[int], str]
    absent: Mask | None = None


class CellSource(Protocol):
    """Gives the values to measure. The columns in `numeric` are read without decoding, and `cameras` are not."""

    numeric: list[str]
    cameras: list[str]

    def __len__(self) -> int: ...

    def read_all(self, names: Sequence[str]) -> Iterator[Cells]:
        """Yield all values of these numeric columns."""

    def read_chosen(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        """Yield the values of these cameras in the `chosen` samples: sample by sample, one camera at a time."""


class TableCells:
    """The `CellSource` of a table's frames. It opens only the `wanted` columns, if those are given."""

    def __init__(self, table: Table, wanted: Sequence[str] | None) -> None:
        table.verify(table.episodes.starts)
        table = with_named_images(table, wanted or ())
        self.table = table
        numeric = [name for name, kind in table.kinds.items() if kind == "numeric"]
        opened = table.open(name for name in numeric if wanted is None or name in wanted)
        ragged = [name for name, column in opened.items() if not is_dense(column)]
        self.numeric = [name for name in numeric if name not in ragged]
        self.cameras = [name for name, kind in table.kinds.items() if kind == "camera"]

    def __len__(self) -> int:
        return len(self.table)

    def read_all(self, names: Sequence[str]) -> Iterator[Cells]:
        return (cells for name in names for cells in _read_column(self.table, name))

    def read_chosen(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        return _read_frames(self.table, names, chosen)


def _read_column(table: Table, name: str) -> Iterator[Cells]:
    column = table.open([name])[name]
    width = np.size(column.take(table.episodes.starts[:1]))
    for rows in split_chunks(table.episodes.rows(), VALUES_AT_ONCE // max(width, 1)):
        stop_if_cancelled()
        yield Cells(name, np.asarray(column.take(rows)), len(rows), partial(_describe_row, table, rows))


def _read_frames(table: Table, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
    columns = table.open(names)
    episodes, positions = Anchors.scheduled(table.episodes.lengths).locate(chosen)
    for rows in split_chunks(table.episodes.starts[episodes] + positions, 1):
        for name, column in columns.items():
            yield Cells(name, np.asarray(column.take(rows)), 1, partial(_describe_row, table, rows))


def _describe_row(table: Table, rows: Ints, place: int) -> str:
    return table.episodes.describe(rows[place])


def split_chunks(items: Ints, size: int) -> list[Ints]:
    return np.split(items, range(max(size, 1), len(items), max(size, 1)))


class Tally:
    """Collects cells of one `shape`, then measures each dimension. NaN marks a dimension that a cell lacks.

    Cells are kept by dimension, in a temporary file once there are many, so that sorting them for exact
    quantiles needs memory for one dimension only.
    """

    def __init__(self, column: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.column = column
        self.shape = shape
        self.dtype = np.promote_types(dtype, np.float32)
        self.frames = 0
        self._file = tempfile.SpooledTemporaryFile(MAX_HELD_BYTES, prefix="robowin-")  # noqa: SIM115
        self._blocks: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return sum(length for _, length in self._blocks)

    def add(self, cells: NDArray[Any], frames: int) -> None:
        """Keep `cells [N, *shape]`, which count as `frames`."""
        if cells.shape[1:] != self.shape:
            raise ValueError(f"{self.column!r} has cells of two shapes, {self.shape} and {cells.shape[1:]}.")
        self.frames += frames
        self._blocks.append((self._file.tell(), len(cells)))
        by_dimension = cells.reshape(len(cells), math.prod(self.shape)).T
        self._file.write(np.ascontiguousarray(by_dimension, self.dtype).ravel().data)

    def summary(self, quantiles: Sequence[float], ddof: int) -> ColumnStats:
        if len(self) <= ddof:
            raise ValueError(f"{self.column!r} has {len(self)} values outside the padding: too few for ddof={ddof}.")
        parts = [_measure(values, quantiles, ddof) for values in self._read_dimensions()]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return ColumnStats(self.frames, **{name: value.reshape(self.shape) for name, value in joined.items()})

    def close(self) -> None:
        self._file.close()

    def _read_dimensions(self) -> Iterator[NDArray[Any]]:
        """Yield all the values, as `[a few dimensions, N]`."""
        width = math.prod(self.shape)
        total = len(self)
        step = max(SORTED_AT_ONCE // total, 1)
        for first in range(0, max(width, 1), step):
            values = np.empty((min(step, width - first), total), self.dtype)
            filled = 0
            for start, length in self._blocks:
                self._file.seek(start + first * length * values.itemsize)
                block = np.frombuffer(self._file.read(len(values) * length * values.itemsize), self.dtype)
                values[:, filled : filled + length] = block.reshape(len(values), length)
                filled += length
            yield values


def _measure(values: NDArray[Any], quantiles: Sequence[float], ddof: int) -> dict[str, Floats]:
    """Measure each row of `values [D, N]`, which this sorts in place. NaN is left out."""
    values.sort(axis=1)
    # NaN sorts last. A dimension that no cell has is given as the constant 0.
    values[np.isnan(values[:, 0]), 0] = 0
    present: Any = ~np.isnan(values) if np.isnan(values[:, -1]).any() else True
    counts = np.full(len(values), values.shape[1]) if present is True else present.sum(axis=1)
    lowest = find_quantile(values, counts, 0)
    # Measured from the lowest value, a constant has exactly no spread.
    deviations = np.subtract(values, lowest[:, None], dtype=np.float64)
    rise = deviations.sum(axis=1, where=present) / counts
    deviations -= rise[:, None]
    squares = np.square(deviations, out=deviations).sum(axis=1, where=present)
    return {
        "min": lowest,
        "max": find_quantile(values, counts, 1),
        "mean": lowest + rise,
        "std": np.sqrt(squares / np.maximum(counts - ddof, 1)),
    } | {quantile_name(share): find_quantile(values, counts, share) for share in quantiles}


def find_quantile(ordered: NDArray[Any], counts: NDArray[Any], share: float) -> Floats:
    """Interpolate each sorted row as NumPy's linear method does. `np.quantile` would partition it again."""
    weight, below = np.modf((counts - 1) * float(share))
    places = np.stack([below, below + (weight > 0)]).astype(np.int64)
    low, high = ordered[np.arange(len(ordered)), places].astype(np.float64)
    return np.where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))


def _open_cells(source: Any, wanted: list[str] | None, seed: int) -> CellSource:
    if isinstance(source, FrameTable):
        return TableCells(_check_has_frames(source.snapshot()), wanted)
    # These import torch, which takes longer than measuring most tables.
    from robowin.datasets.base import BatchedDataset
    from robowin.stats.dataset_outputs import DatasetCells

    if not isinstance(source, BatchedDataset):
        raise TypeError(
            f"compute_stats takes a table or a robowin dataset, not a {type(source).__name__}. "
            "Pass data through open_table first, and divide it with table.split or table.select."
        )
    return DatasetCells(_check_has_frames(source), seed)


def _check_has_frames(source: Any) -> Any:
    if not len(source):
        raise ValueError("There is nothing to measure: the source has no frames.")
    return source


def _check_quantiles(quantiles: Iterable[float]) -> list[float]:
    shares = list(quantiles) if isinstance(quantiles, Iterable) else [quantiles]
    if not all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares):
        raise ValueError(
            Message(Option("quantiles"), f" must be numbers from 0 to 1, such as [0.01, 0.99], not {quantiles!r}.")
        )
    return shares


def _check_columns(cell_source: CellSource, names: list[str]) -> list[str]:
    fitting = cell_source.numeric + cell_source.cameras
    if unfit := [name for name in names if name not in fitting]:
        cause = f" names {unfit}, which are absent, or not numbers of one shape. Choose from {fitting}."
        raise ValueError(Message(Option("columns"), cause))
    return names


def _measure_column(quantiles: Sequence[float], ddof: int, table: Table, name: str) -> dict[str, ColumnStats]:
    return _measure_cells(map(_check_finite, _read_column(table, name)), quantiles, ddof)


def _measure_cells(chunks: Iterable[Values], quantiles: Sequence[float], ddof: int) -> dict[str, ColumnStats]:
    tallies: dict[str, Tally] = {}
    with ExitStack() as stack:
        for name, values, frames in chunks:
            if name not in tallies:
                tallies[name] = stack.enter_context(closing(Tally(name, values.shape[1:], values.dtype)))
            tallies[name].add(values, frames)
        return {name: tally.summary(quantiles, ddof) for name, tally in tallies.items()}


def _sample_cameras(cell_source: CellSource, names: Sequence[str], count: int, seed: int) -> Iterator[Values]:
    """Yield pixels of `count` random samples. A table's are decoded in parts, side by side."""
    chosen = np.sort(np.random.default_rng(seed).choice(len(cell_source), min(count, len(cell_source)), replace=False))
    most = max(MAX_PIXELS // len(chosen), 1)
    if not isinstance(cell_source, TableCells):
        return _sample_chosen(cell_source.read_chosen(names, chosen), len(names), chosen, most, seed)
    parts = [chosen[run] for run in divide(np.ones_like(chosen))]
    return chain.from_iterable(map_parts(partial(_sample_table, names, most, seed), cell_source.table, parts))


def _sample_table(names: Sequence[str], most: int, seed: int, table: Table, chosen: Ints) -> list[Values]:
    return list(_sample_chosen(_read_frames(table, names, chosen), len(names), chosen, most, seed))


def _sample_chosen(read: Iterator[Cells], num_cameras: int, chosen: Ints, most: int, seed: int) -> Iterator[Values]:
    """Each sample has a generator of its own, so that its pixels do not depend on who draws them."""
    for sample in chosen.tolist():
        generator = np.random.default_rng([seed, sample])
        for cells in islice(read, num_cameras):
            yield _check_finite(_sample_pixels(cells, most, generator) if cells.values.ndim >= 4 else cells)


def _sample_pixels(cells: Cells, most: int, generator: np.random.Generator) -> Cells:
    """Turn one sample's pictures `[N, ..., C, H, W]` into pixels `[P, C, 1, 1]`: all, or `most` taken at random."""
    channels, height, width = cells.values.shape[-3:]
    frames = cells.values.reshape(-1, channels, height * width)
    total = len(frames) * height * width
    places = np.arange(total) if total <= most else generator.integers(total, size=most)
    pixels = to_float(frames[places // (height * width), :, places % (height * width)])[..., None, None]
    return Cells(cells.column, pixels, len(frames), lambda at: cells.describe(places[at] * cells.frames // total))


def _check_finite(cells: Cells) -> Values:
    """Refuse values that are not finite, and return them with NaN where a dimension is absent."""
    values = cells.values
    if not (finite := np.isfinite(values)).all():
        place, *inside = np.argwhere(~finite)[0]
        dimension = f" in dimension {', '.join(map(str, inside))}" if inside else ""
        cause = f"{cells.column!r} is {values[place][tuple(inside)]}{dimension} at {cells.describe(place)}. "
        remedy = Remedy("repair the value", Message("leave that episode out with ", Option("episodes")))
        raise DatasetError(Message(cause, remedy))
    marked = values if cells.absent is None else np.where(cells.absent, np.float32("nan"), values)
    return Values(cells.column, marked, cells.frames)
