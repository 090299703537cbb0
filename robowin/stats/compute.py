"""Exact statistics of a table, or of what a dataset puts out."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.checks import check_count
from robowin.errors import DatasetError
from robowin.media.frames import to_float
from robowin.stats.values import ColumnStats, Floats, Statistics, quantile_name
from robowin.tables.columns import is_dense
from robowin.tables.table import FrameTable, Table, with_named_images
from robowin.types import Ints, Mask, Names, as_names

if TYPE_CHECKING:
    from robowin.datasets.base import BatchedDataset

VALUES_AT_ONCE = 1 << 20

MAX_HELD_BYTES = 1 << 28
SORTED_AT_ONCE = 1 << 20

QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
MAX_PIXELS = 1 << 22


class Cells(NamedTuple):
    """`values [N, ...]` of a column, which stand for `frames` frames. `describe(n)` says where one is from.

    `absent`, if given, broadcasts to `values` and marks the dimensions that only fill out a width.
    """

    column: str
    values: NDArray[Any]
    frames: int
    describe: Callable[[int], str]
    absent: Mask | None = None


class Survey(Protocol):
    """`numeric` can be read without decoding a picture, and `cameras` cannot."""

    numeric: list[str]
    cameras: list[str]

    def __len__(self) -> int: ...

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        """All values of these numeric columns."""

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        """The values of these cameras in the `chosen` samples, one sample at a time."""


class TableSurvey:
    """Opens only the `wanted` columns, if those are given."""

    def __init__(self, table: Table, wanted: Sequence[str] | None) -> None:
        table.verify(table.episodes.starts)
        self.table = table = with_named_images(table, wanted or ())
        self.rows = table.episodes.rows()
        numeric = [name for name, kind in table.kinds.items() if kind == "numeric"]
        opened = table.open(name for name in numeric if wanted is None or name in wanted)
        ragged = [name for name, column in opened.items() if not is_dense(column)]
        self.numeric = [name for name in numeric if name not in ragged]
        self.cameras = [name for name, kind in table.kinds.items() if kind == "camera"]

    def __len__(self) -> int:
        return len(self.rows)

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        for name, column in self.table.open(names).items():
            width = np.size(column.take(self.rows[:1]))
            for rows in chunks(self.rows, VALUES_AT_ONCE // max(width, 1)):
                yield Cells(name, np.asarray(column.take(rows)), len(rows), partial(self._describe, rows))

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        for name, column in self.table.open(names).items():
            for rows in chunks(self.rows[chosen], 1):
                yield Cells(name, np.asarray(column.take(rows)), 1, partial(self._describe, rows))

    def _describe(self, rows: Ints, place: int) -> str:
        return self.table.episodes.describe(rows[place])


def chunks(items: Ints, size: int) -> list[Ints]:
    return np.split(items, range(max(size, 1), len(items), max(size, 1)))


class Tally:
    """Collects cells of one `shape`, then measures each dimension. NaN marks a dimension that a cell lacks.

    Cells are kept by dimension, in a temporary file once there are many, so that sorting them for exact
    quantiles needs memory for one dimension only.
    """

    def __init__(self, column: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.column, self.shape, self.dtype = column, shape, np.promote_types(dtype, np.float32)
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
        groups = [_measured(values, quantiles, ddof) for values in self._dimensions()]
        joined = {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
        return ColumnStats(self.frames, **{name: value.reshape(self.shape) for name, value in joined.items()})

    def close(self) -> None:
        self._file.close()

    def _dimensions(self) -> Iterator[NDArray[Any]]:
        """All the values, as `[a few dimensions, N]`."""
        width, total = math.prod(self.shape), len(self)
        step = max(SORTED_AT_ONCE // total, 1)
        for first in range(0, max(width, 1), step):
            values, filled = np.empty((min(step, width - first), total), self.dtype), 0
            for start, length in self._blocks:
                self._file.seek(start + first * length * values.itemsize)
                block = np.frombuffer(self._file.read(len(values) * length * values.itemsize), self.dtype)
                values[:, filled : filled + length] = block.reshape(len(values), length)
                filled += length
            yield values


def _measured(values: NDArray[Any], quantiles: Sequence[float], ddof: int) -> dict[str, Floats]:
    values.sort(axis=1)
    # NaN sorts last. A dimension that no cell has is given as the constant 0.
    values[np.isnan(values[:, 0]), 0] = 0
    present: Any = ~np.isnan(values) if np.isnan(values[:, -1]).any() else True
    counts = np.full(len(values), values.shape[1]) if present is True else present.sum(axis=1)
    lowest = _quantile(values, counts, 0)
    # Measured from the lowest value, a constant has exactly no spread.
    deviations = np.subtract(values, lowest[:, None], dtype=np.float64)
    rise = deviations.sum(axis=1, where=present) / counts
    deviations -= rise[:, None]
    squares = np.square(deviations, out=deviations).sum(axis=1, where=present)
    return {
        "min": lowest,
        "max": _quantile(values, counts, 1),
        "mean": lowest + rise,
        "std": np.sqrt(squares / np.maximum(counts - ddof, 1)),
    } | {quantile_name(share): _quantile(values, counts, share) for share in quantiles}


def _quantile(ordered: NDArray[Any], counts: NDArray[Any], share: float) -> Floats:
    """NumPy's linear method, which would search again through values that are already in order."""
    weight, below = np.modf((counts - 1) * float(share))
    places = np.stack([below, below + (weight > 0)]).astype(np.int64)
    low, high = ordered[np.arange(len(ordered)), places].astype(np.float64)
    return np.where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))


def compute_stats(
    source: "FrameTable | BatchedDataset",
    *,
    columns: Names | None = None,
    quantiles: Iterable[float] = QUANTILES,
    ddof: int = 0,
    camera_samples: int = 300,
    seed: int = 0,
) -> Statistics:
    """Count, min, max, mean, std and exact `quantiles` of each dimension, as float64 in a cell's shape.

    A table gives its own frames. A dataset gives every step of every window, after its transforms and without
    the padding. `columns` defaults to all that are numeric. A camera is read only if named there: it gives
    `[C, 1, 1]` over `camera_samples` frames or windows chosen by `seed`, with eight-bit pixels in [0, 1].
    `ddof=1` gives the sample standard deviation.
    """
    shares = _checked_shares(quantiles)
    check_count("ddof", ddof, least=0)
    check_count("camera_samples", camera_samples)
    check_count("seed", seed, least=0)
    wanted = None if columns is None else list(dict.fromkeys(as_names("columns", columns)))
    survey = _survey(source, wanted, seed)
    names = survey.numeric if wanted is None else _checked_columns(survey, wanted)
    tallies: dict[str, Tally] = {}
    with ExitStack() as stack:
        for cells in _all_cells(survey, names, camera_samples, seed):
            if cells.column not in tallies:
                tally = Tally(cells.column, cells.values.shape[1:], cells.values.dtype)
                tallies[cells.column] = stack.enter_context(closing(tally))
            tallies[cells.column].add(_finite_values(cells), cells.frames)
        return Statistics({name: tallies[name].summary(shares, ddof) for name in names})


def _survey(source: Any, wanted: list[str] | None, seed: int) -> Survey:
    if hasattr(source, "snapshot"):
        return TableSurvey(_with_frames(source.snapshot()), wanted)
    # These import torch, which takes longer than measuring most tables.
    from robowin.datasets.base import BatchedDataset
    from robowin.stats.dataset_outputs import DatasetSurvey

    if not isinstance(source, BatchedDataset):
        raise TypeError(
            f"compute_stats takes a table or a robowin dataset, not a {type(source).__name__}. "
            "Pass data through open_table first, and divide it with table.split or table.select."
        )
    return DatasetSurvey(_with_frames(source), seed)


def _with_frames(source: Any) -> Any:
    if not len(source):
        raise ValueError("There is nothing to measure: the source has no frames.")
    return source


def _checked_shares(quantiles: Iterable[float]) -> list[float]:
    shares = list(quantiles) if isinstance(quantiles, Iterable) else [quantiles]
    if not all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares):
        raise ValueError(f"quantiles must be numbers from 0 to 1, such as [0.01, 0.99], not {quantiles!r}.")
    return shares


def _checked_columns(survey: Survey, names: list[str]) -> list[str]:
    fitting = survey.numeric + survey.cameras
    if unfit := [name for name in names if name not in fitting]:
        raise ValueError(
            f"columns names {unfit}, which are absent, or not numbers of one shape. Choose from {fitting}."
        )
    return names


def _all_cells(survey: Survey, names: Sequence[str], camera_samples: int, seed: int) -> Iterator[Cells]:
    if numeric := [name for name in names if name in survey.numeric]:
        yield from survey.every(numeric)
    if cameras := [name for name in names if name in survey.cameras]:
        generator = np.random.default_rng(seed)
        chosen = np.sort(generator.choice(len(survey), min(camera_samples, len(survey)), replace=False))
        most = max(MAX_PIXELS // len(chosen), 1)
        for cells in survey.some(cameras, chosen):
            yield _as_pixels(cells, most, generator) if cells.values.ndim >= 4 else cells


def _as_pixels(cells: Cells, most: int, generator: np.random.Generator) -> Cells:
    """One sample's pictures `[N, ..., C, H, W]` as pixels `[P, C, 1, 1]`: all, or `most` taken at random."""
    channels, height, width = cells.values.shape[-3:]
    frames = cells.values.reshape(-1, channels, height * width)
    total = len(frames) * height * width
    places = np.arange(total) if total <= most else generator.integers(total, size=most)
    pixels = to_float(frames[places // (height * width), :, places % (height * width)])[..., None, None]
    return Cells(cells.column, pixels, len(frames), lambda at: cells.describe(places[at] * cells.frames // total))


def _finite_values(cells: Cells) -> NDArray[Any]:
    """The values, with NaN where a dimension is absent and nowhere else."""
    values = cells.values
    if not (finite := np.isfinite(values)).all():
        place, *inside = np.argwhere(~finite)[0]
        dimension = f" in dimension {', '.join(map(str, inside))}" if inside else ""
        raise DatasetError(
            f"{cells.column!r} is {values[place][tuple(inside)]}{dimension} at {cells.describe(place)}. "
            "Repair the value, or leave that episode out with episodes=."
        )
    return values if cells.absent is None else np.where(cells.absent, np.float32("nan"), values)
